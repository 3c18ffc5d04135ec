"""Whole runs of MDQ: schedules, presets, saved policies and bad input."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from algos import mdq
from algos.mdq import Args, load_policy, train
from tests.algos.mdq.support import BRIEF, EVERY_STAGE, Salary, shaken
from wrappers import UsageError
from wrappers.training import Run, load_run, parse_args, read_metrics

SALARY = "MdqSalary-v0"  # every episode lasts three steps


def run_briefly(folder, **settings):
    return train(Args(**{**BRIEF, "env_id": SALARY, "run_dir": folder, "cuda": False, **settings}))


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def recorded(self, *args):
        calls.append((self, *args))
        return method(self, *args)

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize("preset", mdq.PRESETS)
def test_it_runs_with_each_preset(preset, tmp_path):
    summary = run_briefly(tmp_path, env_id="Pendulum-v1", preset=preset, num_envs=16, train_frequency=32)
    assert (summary["global_step"], summary["updates"]) == (400, 6)
    env = gym.make("Pendulum-v1")
    assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


ALF = {
    **{"bins": 21, "grid": "centre", "replicas": 2, "advantage_replicas": 2, "hidden_size": 256, "hidden_layers": 2},
    **{"encoder_layers": 0, "pre_layers": 0, "shared_layers": 0, "post_layers": 2},
    **{"learning_rate": 1e-3, "gamma": 0.99, "tau": 0.005, "batch_size": 1024, "learning_starts": 1000},
    **{"num_envs": 1, "train_frequency": 1, "gradient_steps": 1, "distill_noise": 0.01, "distill_uniform_share": 0},
    **{"alpha": 1, "autotune": True, "target_entropy_scale": None, "stop_return": None},
    **{"observation_scaling": "none", "scale_rewards": False, "anneal_lr": False},
}


@pytest.mark.parametrize(("env_id", "steps", "rate"), [("Pendulum-v1", 10_000, 1e-3), ("HalfCheetah-v5", 10**6, 5e-4)])
def test_the_paper_preset_has_alfs_settings(env_id, steps, rate):
    args = parse_args(Args, ["--env-id", env_id, "--preset", "paper"])
    published = ALF | {"total_timesteps": steps, "buffer_size": steps, "alpha_learning_rate": rate}
    assert {name: getattr(args, name) for name in published} == published


@pytest.mark.parametrize("num_envs", [1, 20])
def test_updates_follow_the_step_count_and_the_critics_rate_is_annealed(num_envs, tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, mdq.Learner, "update")
    settings = {"total_timesteps": 100, "learning_starts": 20, "train_frequency": 8, "gradient_steps": 3}
    summary = run_briefly(tmp_path, num_envs=num_envs, learning_rate=0.01, alpha_learning_rate=0.03, **settings)
    assert summary["updates"] == len(calls) == 3 * len(range(24, 101, 8))
    rates = [optimiser.param_groups[0]["lr"] for optimiser in (calls[0][0].optimiser, calls[0][0].alpha_optimiser)]
    assert rates == pytest.approx([0.01 * num_envs / 50, 0.03])  # the last step begins `num_envs` before the end


def test_actions_are_uniform_at_first_then_sampled_bins_and_greedy_in_evaluation(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Salary, "step")
    settings = {"total_timesteps": 320, "learning_starts": 160, "train_frequency": 10**6, "eval_episodes": 10}
    run_briefly(tmp_path, env_kwargs={"low": 0, "high": 8}, bins=4, **settings)
    before, after, evaluated = np.split(np.array([action[0] for _, action in calls]), [160, 320])
    assert len(set(before)) == 160
    assert before.std() == pytest.approx(8 / 12**0.5, rel=0.15)
    assert set(after) == {1, 3, 5, 7}
    assert (len(evaluated), len(set(evaluated))) == (30, 1)


def test_rewards_are_clipped_for_training_only(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, mdq.Learner, "update")
    assert run_briefly(tmp_path, reward_max=0.25)["eval_return"] == 3
    assert set(calls[0][0].replay.sample(50).reward.tolist()) == {0.25}
    assert read_metrics(tmp_path)[-1]["charts/episodic_return"] == 3


@pytest.mark.parametrize("scaling", ["standardise", "bounds"])
def test_m1_a_policy_loaded_afresh_takes_the_same_greedy_actions(scaling, tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Run, "finish")
    monkeypatch.setattr(mdq, "Agent", lambda *args, build=mdq.Agent: shaken(build(*args)))  # so that actions vary
    run_briefly(tmp_path, env_id="Pendulum-v1", observation_scaling=scaling, **EVERY_STAGE)
    run, trained = calls[0]
    assert trained.__self__.scale.spread[2] > 1  # the speed, which is within ±8
    observations, random_state = np.random.default_rng(0).uniform(-8, 8, (50, 3)), torch.get_rng_state()
    actions = [*map(load_policy(tmp_path), observations)]
    np.testing.assert_equal(actions, [*map(run.task.user_policy(trained), observations)])
    assert len(np.unique(actions)) > 1
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_resumed_run_goes_on_with_its_temperature_and_both_optimisers(tmp_path):
    settings = {"train_frequency": 16, "alpha": 100.0, "alpha_learning_rate": 0.01}  # so hot that α falls at full rate
    assert run_briefly(tmp_path, **settings)["updates"] == 13
    assert train(Args(resume=tmp_path, total_timesteps=800))["updates"] == 38
    parts = load_run(tmp_path, Args)[2]
    assert [parts[name]["state"][0]["step"] for name in ("optimiser", "alpha_optimiser")] == [38, 38]
    assert parts["agent"]["log_alpha"].item() == pytest.approx(np.log(100) - 0.38, abs=0.005)


@pytest.mark.filterwarnings("ignore:.*maximum and minimum values are equal")
def test_alfs_target_entropy_is_not_checked_if_nothing_aims_at_it(tmp_path):
    settings = {"env_kwargs": {"low": 1, "high": 1}, "target_entropy_scale": None, "autotune": False}
    assert run_briefly(tmp_path, **settings)["updates"] == 25


ALFS_ENTROPY = {"target_entropy_scale": None}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "CartPole-v1"}, "CartPole-v1 include a choice.* algos/dqn.py or algos/ppo.py"),
        ({"env_id": "Detour-v0"}, "Detour-v0 include a choice.* algos/pdqn.py or algos/hyar.py"),
        ({"env_kwargs": {"dimensions": 257}}, "takes up to 256.* have 257. Use algos/ddpg.py"),
        ({"bins": 4096, "batch_size": 2**17}, "536,870,912 numbers.* Lower --batch-size, --bins"),
        ({"env_kwargs": {"low": -100, "high": 100}} | ALFS_ENTROPY, "is -3.25, .* Set --target-entropy-scale"),
        ({"env_kwargs": {"low": 0, "high": 0.1}} | ALFS_ENTROPY, "is 4.35, .* outside 0 to 3.04"),
        ({"env_kwargs": {"low": 1, "high": 1}} | ALFS_ENTROPY, "is inf, "),
        ({"target_entropy_scale": 0.0}, "--target-entropy-scale above 0 and below 1"),
        ({"target_entropy_scale": 1.0}, "--target-entropy-scale above 0 and below 1"),
        ({"reward_min": 1.0, "reward_max": 0.0}, "--reward-min must be below --reward-max"),
        ({"bins": 1}, "--bins must be"),
        ({"alpha": 0.0}, "--alpha must be"),
        ({"buffer_size": 10**11}, "GiB"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*maximum and minimum values are equal")
def test_bad_input_stops_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_briefly(tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())
