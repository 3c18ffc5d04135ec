"""Whole runs of DQN: schedules, presets, real environments, saved policies and bad input."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from algos import dqn
from algos.dqn import Args, load_policy, load_q_values, train
from tests.algos.dqn.support import BRIEF, MODULE, run_briefly
from wrappers import UsageError
from wrappers.envs import make_env
from wrappers.training import Run, load_run, read_metrics

FOREVER = f"{MODULE}:Forever-v0"


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "MinAtar/Breakout-v0", "ALE/Breakout-v5"])
def test_it_runs_on_every_family_with_discrete_actions(env_id, preset, tmp_path):
    settings = {"num_envs": 1, "total_timesteps": 80, "train_frequency": 8, "gradient_steps": 1, "eval_episodes": 1}
    summary = run_briefly(
        tmp_path, env_id=env_id, preset=preset, max_episode_steps=30, validation_episodes=1, **settings
    )
    assert (summary["global_step"], summary["updates"]) == (80, 2)
    env = make_env(env_id)
    observation, _ = env.reset(seed=0)
    action, values = load_policy(tmp_path)(observation), load_q_values(tmp_path)(observation)
    assert (action, values.shape) == (values.argmax(), (env.action_space.n,))
    assert env.observation_space.contains(env.step(action)[0])


@pytest.mark.parametrize(
    ("env_id", "published"),
    [
        ("ALE/Pong-v5", (50_000_000, "graves", 2.5e-4, 32, 1_000_000, 50_000, 1, 4, 10_000, 0.1, 1_000_000, 0.05)),
        ("MinAtar/Freeway-v1", (5_000_000, "rmsprop", 2.5e-4, 32, 100_000, 5000, 1, 1, 1000, 0.1, 100_000, 0)),
        ("CartPole-v1", (50_000, "adam", 2.3e-3, 64, 100_000, 1000, 128, 256, 10, 0.04, 8000, 0)),
        ("Acrobot-v1", (100_000, "adam", 6.3e-4, 128, 50_000, 0, 4, 4, 250, 0.1, 12_000, 0)),
    ],
)
def test_the_paper_preset_has_the_published_settings(env_id, published):
    args = Args(env_id=env_id, preset="paper")
    assert published == (
        *(args.total_timesteps, args.optimiser, args.learning_rate, args.batch_size, args.buffer_size),
        *(args.learning_starts, args.gradient_steps, args.train_frequency, args.target_network_frequency),
        *(args.end_e, args.exploration_fraction * args.total_timesteps, args.eval_e),
    )
    assert (args.double, args.anneal_lr, args.centre_errors, args.action_gap, args.gamma) == (False,) * 3 + (0, 0.99)
    assert args.n_step == args.num_envs == args.kappa == 1


@pytest.mark.parametrize(
    ("num_envs", "updates", "copies"), [(1, [8, 8, 12, 12, 16, 16], [6, 12, 18]), (9, [9, 9, 18, 18, 18, 18], [9, 18])]
)
def test_updates_and_target_copies_each_follow_the_step_count(num_envs, updates, copies, tmp_path, monkeypatch):
    steps, calls, step = [], {"update": [], "copy_to_target": []}, Run.step
    monkeypatch.setattr(Run, "step", lambda *arguments: steps.append(num_envs) or step(*arguments))
    for name, moments in calls.items():
        monkeypatch.setattr(dqn.Learner, name, lambda _, moments=moments: moments.append(sum(steps)) or {})
    settings = {"learning_starts": 4, "train_frequency": 4, "gradient_steps": 2, "target_network_frequency": 6}
    assert run_briefly(tmp_path, env_id=FOREVER, num_envs=num_envs, total_timesteps=18, **settings)["updates"] == 6
    assert calls == {"update": updates, "copy_to_target": copies}


def test_actions_are_uniform_until_learning_starts_and_then_epsilon_greedy(tmp_path):
    settings = {"total_timesteps": 1600, "learning_starts": 800, "train_frequency": 10**6, "buffer_size": 1600}
    run_briefly(tmp_path, env_id=FOREVER, start_e=0.2, end_e=0.2, observation_scaling="none", **settings)
    choices = load_run(tmp_path, Args)[2]["replay"]["rows"][:, 1]
    greedy = (choices == load_policy(tmp_path)(0)).float()
    assert greedy.view(2, -1).mean(dim=1).tolist() == pytest.approx([0.5, 0.9], abs=0.05)


def test_rewards_are_clipped_for_training_only(tmp_path):
    assert run_briefly(tmp_path, env_id=FOREVER, reward_max=0.25)["eval_return"] == 3
    assert set(load_run(tmp_path, Args)[2]["replay"]["rows"][:, 2].tolist()) == {0.25}
    assert read_metrics(tmp_path)[-1]["charts/episodic_return"] == 3


def test_a_seed_decides_the_weights_whether_or_not_it_is_validated(tmp_path):
    def weights(name, **settings):
        run_briefly(tmp_path / name, validation_episodes=2, eval_e=0.1, **settings)
        return load_run(tmp_path / name, Args)[2]["agent"]

    first = weights("first", seed=1)
    assert_close(weights("again", seed=1, eval_frequency=50), first, atol=0, rtol=0)
    assert not torch.equal(weights("other", seed=2)["q_network.output.weight"], first["q_network.output.weight"])


@pytest.mark.parametrize(("form", "optimiser"), [("box", "adam"), ("image", "graves")])
def test_a_run_resumes_and_is_evaluated_again(form, optimiser, tmp_path):
    settings = {"env_kwargs": {"observation": form}, "optimiser": optimiser, "eval_e": 0.5, "eval_episodes": 200}
    first = run_briefly(tmp_path, env_id=f"{MODULE}:Quiz-v0", train_frequency=16, **settings)
    assert train(Args(evaluate=tmp_path)) == first
    assert train(Args(resume=tmp_path, total_timesteps=320))["updates"] == first["updates"] + 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "Pendulum-v1"}, "continuous parameters.*ppo.py or ddpg.py.*GridAction"),
        ({"env_id": "tests.tasks:Detour-v0"}, "continuous parameters"),
        ({"env_id": f"{MODULE}:Switches-v0"}, "131,072. Use ppo.py"),
        ({"reward_min": 1.0, "reward_max": 0.0}, "--reward-min must be below --reward-max"),
        ({"batch_size": 1}, "--no-centre-errors"),
        ({"end_e": 1.5}, "--end-e must be at least 0 and at most 1"),
        ({"learning_starts": -1}, "--learning-starts must be at least 0"),
        ({"buffer_size": 10**11}, "GiB.*memory available"),
    ],
)
def test_bad_input_stops_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_briefly(tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())


def test_a_renamed_copy_runs_from_another_folder(tmp_path):
    shutil.copy(dqn.__file__, tmp_path / "my_idea.py")
    command = [sys.executable, "my_idea.py", *(f"--{name}={value}" for name, value in BRIEF.items()), "--run-dir=run"]
    result = subprocess.run([*command, "--no-double"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("dqn on CartPole-v1")
    files = {path.name for path in (tmp_path / "run").iterdir()}
    assert files == {"config.json", "metrics.jsonl", "episodes.csv", "checkpoint.pt", "summary.json", "curves.png"}
