"""Whole runs of PPO: schedules, presets, saved policies and bad input."""

import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from algos import ppo
from algos.ppo import Args, load_policy, train
from tests.algos.ppo.support import BRIEF
from wrappers import UsageError
from wrappers.training import Run, load_run, parse_args, read_metrics

COUNTER = "tests.tasks:Counter-v0"  # every episode lasts three steps


def run_briefly(folder, **settings):
    return train(Args(**{**BRIEF, "run_dir": folder, "cuda": False, **settings}))


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def recorded(*args):
        calls.append(args)
        return method(*args)

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize(
    "env_id", ["Platform-v0", "Goal-v0", "HardGoal-v0", "CatchPoint-v0", "HardMove-v0", "CartPole-v1", "Pendulum-v1"]
)
def test_it_runs_on_every_benchmark_task(env_id, preset, tmp_path):
    summary = run_briefly(tmp_path, env_id=env_id, preset=preset, max_episode_steps=20)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["global_step"], summary["updates"]) == (64, 8)
    env = gym.make(env_id)
    assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


@pytest.mark.parametrize(
    ("env_id", "package"), [("ALE/Pong-v5", "ale_py"), ("MinAtar/Breakout-v0", "minatar"), ("Hopper-v5", "mujoco")]
)
def test_the_published_preset_runs_on_its_family(env_id, package, tmp_path):
    pytest.importorskip(package)
    settings = {"num_envs": 1, "total_timesteps": 8, "eval_episodes": 1, "validation_episodes": 1}
    assert run_briefly(tmp_path, env_id=env_id, preset="paper", max_episode_steps=100, **settings)["updates"] == 4


@pytest.mark.parametrize(
    ("env_id", "published"),
    [  # steps, copies, rollout, minibatch, epochs, rate, clip, entropy, width, annealed, value clipping, normalised
        ("CartPole-v1", (500_000, 4, 128, 128, 4, 2.5e-4, 0.2, 0.01, 64, True, True, False)),
        ("ALE/Pong-v5", (10**7, 8, 128, 256, 4, 2.5e-4, 0.1, 0.01, 512, True, True, False)),
        ("Hopper-v5", (10**6, 1, 2048, 64, 10, 3e-4, 0.2, 0, 64, True, True, True)),
        ("MinAtar/Breakout-v0", (2 * 10**7, 4096, 128, 4096, 3, 3e-4, 0.2, 0.01, 128, False, False, False)),
        ("HardMove-v0", (10**6, 8, 400, 320, 10, 3e-4, 0.2, 0.03, 256, False, False, False)),
    ],
)
def test_the_paper_presets_are_the_published_settings(env_id, published):
    args = parse_args(Args, ["--env-id", env_id, "--preset", "paper"])
    sizes = args.total_timesteps, args.num_envs, args.num_steps, args.num_envs * args.num_steps / args.num_minibatches
    rates = args.update_epochs, args.learning_rate, args.clip_coef, args.ent_coef, args.hidden_size
    assert (*sizes, *rates, args.anneal_lr, args.clip_vloss, args.scale_rewards) == published
    assert (args.gamma, args.gae_lambda, args.vf_coef, args.max_grad_norm) == (0.99, 0.95, 0.5, 0.5)
    assert (args.observation_scaling == "standardise") == args.scale_rewards
    assert not any((args.joint_ratio, args.anneal_entropy, args.target_kl, args.stop_return, args.reward_min))


@pytest.mark.parametrize(
    ("total", "steps", "minibatches"),
    [
        (64, 64, [16] * 8),
        (84, 84, [16] * 10),  # the last 20 steps fill one minibatch in each epoch
        (70, 72, [16] * 8),  # the last 8 fill none
        (12, 12, [6] * 4),  # the only rollout
        (1, 4, [2] * 4),
    ],
)
def test_a_run_that_ends_in_mid_rollout_stops_on_time_and_learns_from_whole_minibatches(
    total, steps, minibatches, tmp_path, monkeypatch
):
    calls = record_calls(monkeypatch, ppo.Learner, "update")
    summary = run_briefly(tmp_path, env_id=COUNTER, total_timesteps=total)
    assert [len(state) for _, state, *_ in calls] == minibatches
    assert (summary["global_step"], summary["updates"]) == (steps, len(minibatches))


def test_one_copy_and_one_step_make_a_rollout(tmp_path):
    settings = {"num_envs": 1, "num_steps": 1, "num_minibatches": 1, "total_timesteps": 5, "log_frequency": 1}
    assert run_briefly(tmp_path, env_id=COUNTER, **settings)["updates"] == 10


def test_each_epoch_sees_every_step_once_in_a_new_order(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, ppo.Learner, "update")
    run_briefly(tmp_path, env_id=COUNTER, total_timesteps=32)
    first, second = torch.cat([ppo.Samples(*columns).parameters for _, *columns in calls]).view(2, 32).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == sorted(set(first))


def test_a_rollout_holds_only_true_steps_and_clipping_leaves_reported_returns_alone(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, ppo.Learner, "samples")
    assert run_briefly(tmp_path, env_id=COUNTER, reward_max=0.25)["eval_return"] == 3
    pairs = [(step.observation[0, 0], step.next_observation[0, 0]) for _, steps, _ in calls for step in steps]
    assert pairs == [(0, 1), (1, 2), (2, 3)] * 5 + [(0, 1)]
    assert read_metrics(tmp_path)[-1]["charts/episodic_return"] == 3


@pytest.mark.parametrize(("target_kl", "updates"), [(1e-9, 4), (10.0, 20)])
def test_the_kl_limit_ends_the_epochs_early(target_kl, updates, tmp_path):
    assert run_briefly(tmp_path, env_id=COUNTER, update_epochs=5, target_kl=target_kl)["updates"] == updates


def test_the_metrics(tmp_path):
    run_briefly(tmp_path, env_id=COUNTER, log_frequency=32, learning_rate=0.01)
    rows = read_metrics(tmp_path)
    assert [row["charts/learning_rate"] for row in rows] == [0.01, 0.005]
    names = {"policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "explained_variance"}
    assert {name.removeprefix("losses/") for name in rows[0] if name.startswith("losses/")} == names
    assert rows[0]["losses/approx_kl"] > 0


def test_nothing_is_learned_after_the_validation_that_stops_a_run(tmp_path):
    summary = run_briefly(tmp_path, env_id=COUNTER, eval_frequency=56, stop_return=3.0)
    assert (summary["global_step"], summary["updates"]) == (56, 4)


def test_the_loaded_policy_is_the_trained_one_with_statistics_that_evaluation_leaves_alone(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Run, "finish")
    run_briefly(tmp_path, env_id="tests.tasks:Market-v0", eval_frequency=16)
    (run, trained), policy, env = calls[0], load_policy(tmp_path), gym.make("tests.tasks:Market-v0")
    assert load_run(tmp_path, Args)[2]["agent"]["scale.count"] == 64
    for seed in range(5):
        seen = env.reset(seed=seed)  # prices are near 1000
        np.testing.assert_equal(policy(*seen), run.task.user_policy(trained)(*seen))


def test_a_seed_decides_the_weights_whether_or_not_it_is_validated(tmp_path):
    def weights(name, **settings):
        run_briefly(tmp_path / name, preset="general", **settings)
        return load_run(tmp_path / name, Args)[2]["agent"]

    first = weights("first", seed=1)
    assert_close(weights("again", seed=1, eval_frequency=20), first, atol=0, rtol=0)
    assert not torch.equal(weights("other", seed=2)["value_head.weight"], first["value_head.weight"])


def test_a_run_interrupted_in_mid_rollout_resumes_its_counts_schedule_and_statistics(tmp_path, monkeypatch):
    def interrupt(run, policy):
        if run.global_step == 44:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Run, "validate", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_briefly(tmp_path, env_id=COUNTER, total_timesteps=72, checkpoint_seconds=0.0, learning_rate=0.072)
    assert train(Args(resume=tmp_path))["updates"] == 8  # steps 32 to 40 were lost with their rollout
    parts = load_run(tmp_path, Args)[2]
    assert (parts["optimiser"]["state"][0]["step"], parts["scale_return"]["count"]) == (8, 64)
    assert read_metrics(tmp_path)[-1]["charts/learning_rate"] == pytest.approx(0.032)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_minibatches": 33}, "A rollout of 32 steps cannot fill 33 minibatches"),
        ({"num_steps": 10**9}, "GiB.*Lower --num-steps"),
        ({"reward_min": 1.0, "reward_max": 0.0}, "--reward-min must be below --reward-max"),
        ({"gae_lambda": 1.5}, "--gae-lambda must be at least 0 and at most 1"),
        ({"clip_coef": 0.0}, "--clip-coef must be above 0"),
    ],
)
def test_bad_input_stops_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_briefly(tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())


def test_a_renamed_copy_runs_from_another_folder(tmp_path):
    shutil.copy(ppo.__file__, tmp_path / "my_idea.py")
    flags = [*(f"--{name}={value}" for name, value in BRIEF.items()), "--env-id=CartPole-v1", "--run-dir=run"]
    result = subprocess.run([sys.executable, "my_idea.py", *flags], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    files = {path.name for path in (tmp_path / "run").iterdir()}
    assert files == {"config.json", "metrics.jsonl", "episodes.csv", "checkpoint.pt", "summary.json", "curves.png"}
