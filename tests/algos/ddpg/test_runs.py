"""Whole runs of DDPG: schedules, presets, saved policies and bad input."""

import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from algos import ddpg
from algos.ddpg import Args, load_policy, train
from tests.algos.ddpg.support import BRIEF, Aim
from wrappers import UsageError
from wrappers.training import Run, load_run, parse_args, read_metrics

COUNTER = "tests.tasks:Counter-v0"  # every episode lasts three steps


def run_briefly(folder, **settings):
    return train(Args(**{**BRIEF, "run_dir": folder, "cuda": False, **settings}))


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def recorded(self, *args, **kwargs):
        calls.append((self, args, kwargs))
        return method(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize(
    ("env_id", "preset"),
    [(env_id, "paper") for env_id in ddpg.PRESETS["paper"] if env_id != "*"]
    + [("Pendulum-v1", "default"), ("Platform-v0", "default")],
)
def test_it_runs_with_each_preset(env_id, preset, tmp_path):
    summary = run_briefly(tmp_path, env_id=env_id, preset=preset, num_envs=16, train_frequency=32)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["global_step"], summary["updates"]) == (400, 6)
    env = gym.make(env_id)
    assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


TD3 = {
    **{"twin_critics": True, "policy_noise": 0.2, "noise_clip": 0.5, "policy_frequency": 2, "tau": 0.005, "n_step": 1},
    **{"num_envs": 1, "train_frequency": 1, "gradient_steps": 1, "exploration_noise": 0.1, "random_choice_share": 0},
    **dict.fromkeys(("anneal_lr", "scale_rewards", "linear_actor", "invert_gradients"), False),
    **dict.fromkeys(("actor_learning_rate", "exploration_noise_start", "max_grad_norm", "stop_return")),
    **{"loss": "squared", "observation_scaling": "none", "gamma": 0.99, "learning_rate": 3e-4, "batch_size": 256},
    **{"hidden_size": 256, "second_hidden_size": None, "candidate_choices": 1},
}
PUBLISHED = {
    "HalfCheetah-v5": {"total_timesteps": 10**6, "buffer_size": 10**6, "learning_starts": 25_000},
    "Pendulum-v1": {
        **{"total_timesteps": 20_000, "buffer_size": 200_000, "learning_starts": 10_000, "gamma": 0.98},
        **{"hidden_size": 400, "second_hidden_size": 300, "learning_rate": 1e-3},
    },
    "Platform-v0": {
        **{"total_timesteps": 200_000, "buffer_size": 100_000, "learning_starts": 128, "batch_size": 128},
        **{"invert_gradients": True, "max_grad_norm": 10, "observation_scaling": "bounds"},
        **{"exploration_noise_start": 1, "noise_decay_episodes": 1000},
    },
}


@pytest.mark.parametrize("env_id", PUBLISHED)
def test_the_paper_preset_has_the_published_settings(env_id):
    args, published = parse_args(Args, ["--env-id", env_id, "--preset", "paper"]), TD3 | PUBLISHED[env_id]
    assert {name: getattr(args, name) for name in published} == published


@pytest.mark.parametrize(("num_envs", "delay"), [(1, 1), (20, 3)])
def test_updates_follow_the_step_count_even_before_a_batch_is_stored(num_envs, delay, tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, ddpg.Learner, "update")
    settings = {"total_timesteps": 100, "learning_starts": 20, "train_frequency": 8, "gradient_steps": 3}
    summary = run_briefly(tmp_path, env_id=COUNTER, num_envs=num_envs, policy_frequency=delay, **settings)
    assert summary["updates"] == 3 * len(range(24, 101, 8)) == 30
    assert [kwargs["with_actor"] for _, _, kwargs in calls] == ([False] * (delay - 1) + [True]) * (30 // delay)


def test_actions_are_uniform_at_first_and_then_noisy_by_a_share_of_each_half_range(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Aim, "step")
    settings = {"total_timesteps": 1600, "learning_starts": 800, "train_frequency": 10**6}  # the actor stays near 0
    run_briefly(tmp_path, env_id="Aim-v0", exploration_noise=0.1, **settings)
    before, after = np.array([action for _, (action,), _ in calls[:1600]]).reshape(2, 800, 2)
    half_range = np.array([0.5, 200])
    assert before.std(axis=0) == pytest.approx(half_range / 3**0.5, rel=0.1)
    assert after.std(axis=0) == pytest.approx(0.1 * half_range, rel=0.1)
    assert (after.mean(axis=0) - [0.5, 100]) / half_range == pytest.approx(0, abs=0.03)


def test_the_schedules_reach_the_policy_and_both_optimisers(tmp_path, monkeypatch):
    explored = record_calls(monkeypatch, ddpg.Agent, "explore")
    updated = record_calls(monkeypatch, ddpg.Learner, "update")
    settings = {"total_timesteps": 30, "learning_starts": 0, "learning_rate": 0.01, "actor_learning_rate": 0.001}
    settings |= {"exploration_noise_start": 1.0, "exploration_noise": 0.2}
    run_briefly(
        tmp_path, env_id=COUNTER, num_envs=3, random_choice_share_start=1.0, random_choice_share=0.05, **settings
    )
    assert_close(explored[0][1][1:], (torch.tensor(1.0), torch.tensor(1.0)))
    assert_close(explored[-1][1][1:], (torch.tensor(0.2), torch.tensor(0.05)))
    optimisers = updated[0][0].critic_optimiser, updated[0][0].actor_optimiser
    # The last step begins at 0.9 of the run, where a fifth of each rate is left.
    assert [optimiser.param_groups[0]["lr"] for optimiser in optimisers] == pytest.approx([0.002, 0.0002])


def test_rewards_are_clipped_for_training_only(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, ddpg.Learner, "update")
    assert run_briefly(tmp_path, env_id=COUNTER, reward_max=0.25)["eval_return"] == 3
    assert set(calls[0][0].replay.sample(50).reward.tolist()) == {0.25}
    assert read_metrics(tmp_path)[-1]["charts/episodic_return"] == 3


def test_the_loaded_policy_is_the_trained_one_with_its_statistics(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Run, "finish")
    run_briefly(tmp_path, env_id=COUNTER, num_envs=4, total_timesteps=240)
    run, (trained,), _ = calls[0]
    assert trained.__self__.scale.centre.item() == pytest.approx(1)  # it acted on 0, 1 and 2 equally often
    for observation in np.float32([[0], [1], [2]]):
        np.testing.assert_equal(load_policy(tmp_path)(observation), run.task.user_policy(trained)(observation))


def test_a_seed_decides_the_weights_whether_or_not_it_is_validated(tmp_path):
    def weights(name, **settings):
        run_briefly(tmp_path / name, preset="general", **settings)
        return load_run(tmp_path / name, Args)[2]["agent"]

    first = weights("first", seed=1)
    assert_close(weights("again", seed=1, eval_frequency=50), first, atol=0, rtol=0)
    assert not torch.equal(weights("other", seed=2)["actor.0.weight"], first["actor.0.weight"])


def test_a_resumed_run_goes_on_with_its_replay_and_optimisers_and_no_second_warm_up(tmp_path, monkeypatch):
    first = run_briefly(tmp_path, env_id=COUNTER, train_frequency=16)
    at_random = record_calls(monkeypatch, ddpg.Agent, "act_at_random")
    second = train(Args(resume=tmp_path, total_timesteps=800))
    assert (first["updates"], second["updates"], at_random) == (13, 38, [])
    parts = load_run(tmp_path, Args)[2]
    assert parts["replay"]["added"] == 800
    assert [parts[f"{name}_optimiser"]["state"][0]["step"] for name in ("critic", "actor")] == [38, 19]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "CartPole-v1"}, "CartPole-v1 has no continuous parameters.* algos/dqn.py or algos/ppo.py"),
        ({"linear_actor": True, "invert_gradients": False}, "Add --invert-gradients"),
        ({"reward_min": 1.0, "reward_max": 0.0}, "--reward-min must be below --reward-max"),
        ({"buffer_size": 10**11}, "GiB"),
        ({"exploration_noise": -0.1}, "--exploration-noise must be at least 0"),
        ({"policy_frequency": 0}, "--policy-frequency must be at least 1"),
    ],
)
def test_bad_input_stops_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_briefly(tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())


def test_a_renamed_copy_runs_from_another_folder(tmp_path):
    shutil.copy(ddpg.__file__, tmp_path / "my_idea.py")
    flags = [*(f"--{name}={value}" for name, value in BRIEF.items()), "--env-id=Pendulum-v1", "--no-twin-critics"]
    result = subprocess.run([sys.executable, "my_idea.py", *flags, "--run-dir=run"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    files = {path.name for path in (tmp_path / "run").iterdir()}
    assert files == {"config.json", "metrics.jsonl", "episodes.csv", "checkpoint.pt", "summary.json", "curves.png"}
