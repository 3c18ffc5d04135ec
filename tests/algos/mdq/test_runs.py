"""Whole runs of MDQ: its warm-up, rates and temperature."""

import numpy as np
import pytest
import torch

from algos import mdq
from algos.mdq import Args, load_policy, train
from tests.algos.mdq.support import EVERY_STAGE, shaken
from tests.algos.support import record_calls, trainer
from tests.algos.tasks import Salary
from wrappers.training import Run, load_run

run_briefly = trainer(mdq, total_timesteps=400, learning_starts=200, batch_size=32, eval_episodes=2, env_id="Salary-v0")


def test_the_critics_rate_is_annealed_and_the_temperatures_is_not(tmp_path):
    run_briefly(tmp_path, num_envs=20, train_frequency=100, learning_rate=0.01, alpha_learning_rate=0.03)
    parts = load_run(tmp_path, Args)[2]
    rates = [parts[name]["param_groups"][0]["lr"] for name in ("optimiser", "alpha_optimiser")]
    assert rates == pytest.approx([0.001, 0.03])  # the last step begins at 0.95 of the run


def test_actions_are_uniform_at_first_then_sampled_bins_and_greedy_in_evaluation(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Salary, "step")
    settings = {"total_timesteps": 320, "learning_starts": 160, "train_frequency": 10**6, "eval_episodes": 10}
    run_briefly(tmp_path, env_kwargs={"low": 0, "high": 8}, bins=4, **settings)
    before, after, evaluated, _ = np.split(np.array([action[0] for _, (action,), _ in calls]), [160, 320, 350])
    assert len(set(before)) == 160
    assert before.std() == pytest.approx(8 / 12**0.5, rel=0.15)
    assert set(after) == {1, 3, 5, 7}
    assert (len(evaluated), len(set(evaluated))) == (30, 1)


def test_a_policy_loaded_afresh_takes_the_same_greedy_actions_through_every_stage(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Run, "finish")
    monkeypatch.setattr(mdq, "Agent", lambda *args, build=mdq.Agent: shaken(build(*args)))  # so that actions vary
    run_briefly(tmp_path, env_id="Pendulum-v1", **EVERY_STAGE)
    run, (trained,), _ = calls[0]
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
