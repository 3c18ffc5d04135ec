"""Whole runs of P-DQN: presets, the starting policy, schedules and bad input."""

import json

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, Tuple
from torch.testing import assert_close

from algos import pdqn
from algos.pdqn import Args, check_settings, load_policy, train
from tests.algos.pdqn.support import BRIEF
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.training import Task, load_run, parse_args, read_metrics

COUNTER = "tests.tasks:Counter-v0"  # every episode lasts three steps
HARD_MOVE = {"env_id": "HardMove-v0", "env_kwargs": {"n_actuators": 10}}


def run_briefly(folder, **settings):
    return train(Args(**{**BRIEF, "run_dir": folder, "cuda": False, **settings}))


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def recorded(self, *args, **kwargs):
        calls.append((self, args, kwargs))
        return method(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("env_id", ["Platform-v0", "Goal-v0", COUNTER])
def test_each_preset_runs_and_says_whether_the_starting_policy_was_on(env_id, preset, tmp_path, capsys):
    on = preset == "paper" and env_id != COUNTER
    summary = run_briefly(tmp_path, env_id=env_id, preset=preset, num_envs=16, train_frequency=32)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["global_step"], summary["updates"], summary["starting_policy"]) == (400, 6, on)
    assert f"MP-DQN, with the hand-made starting policy {'on' if on else 'off'}" in capsys.readouterr().out
    env = gym.make(env_id)
    assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


def test_the_starting_policy_never_learns_and_stays_with_a_saved_run(tmp_path, capsys):
    settings = {"starting_policy": True, "multi_pass": False, "actor_learning_rate": 0.01}
    first = run_briefly(tmp_path, preset="general", observation_scaling="bounds", **settings)
    capsys.readouterr()
    assert train(Args(evaluate=tmp_path)) == first
    assert "is P-DQN, with the hand-made starting policy on" in capsys.readouterr().out
    assert train(Args(resume=tmp_path, total_timesteps=480))["starting_policy"] is True
    weights = load_run(tmp_path, Args)[2]["agent"]
    assert_close(weights["actor.start.bias"], torch.tensor([-0.8, -0.9722, 0.8605]), atol=1e-4, rtol=0)
    assert not weights["actor.start.weight"].any()
    assert weights["actor.output.bias"].all()


PUBLISHED = {
    "Platform-v0": (128, 0.9, 1e-4, 10_000, 500, 10, 1),
    "Goal-v0": (256, 0.95, 1e-5, 20_000, 128, 1, 0.02),
}


@pytest.mark.parametrize("env_id", PUBLISHED)
def test_the_paper_preset_has_the_published_settings(env_id):
    names = "hidden_size gamma actor_learning_rate buffer_size learning_starts max_grad_norm reward_factor"
    published = dict(zip(names.split(), PUBLISHED[env_id], strict=True)) | {
        **{"hidden_layers": 1, "batch_size": 128, "learning_rate": 1e-3, "tau": 0.1, "actor_tau": 0.001, "n_step": 1},
        **{"random_choice_share_start": 1, "random_choice_share": 0.01, "noise_decay_episodes": 1000},
        **dict.fromkeys(("num_envs", "train_frequency", "gradient_steps", "policy_frequency"), 1),
        **dict.fromkeys(("anneal_lr", "scale_rewards", "random_parameters", "exploration_noise"), False),
        **dict.fromkeys(("reward_min", "stop_return")),
    }
    args = parse_args(Args, ["--env-id", env_id, "--preset", "paper"])
    assert {name: getattr(args, name) for name in published} == published


@pytest.mark.parametrize(("num_envs", "delay"), [(1, 1), (20, 3)])
def test_updates_follow_the_step_count(num_envs, delay, tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, pdqn.Learner, "update")
    settings = {"total_timesteps": 100, "learning_starts": 20, "train_frequency": 16, "gradient_steps": 3}
    summary = run_briefly(tmp_path, env_id=COUNTER, num_envs=num_envs, policy_frequency=delay, **settings)
    assert summary["updates"] == 3 * len(range(32, 101, 16)) == 15
    assert [kwargs["with_actor"] for _, _, kwargs in calls] == ([False] * (delay - 1) + [True]) * (15 // delay)


@pytest.mark.parametrize(("ladder", "rungs"), [(True, [0, 0.75, 3]), (False, [1.0, 1, 1])])
def test_the_schedules_reach_the_policy_and_both_optimisers(ladder, rungs, tmp_path, monkeypatch):
    explored = record_calls(monkeypatch, pdqn.Agent, "explore")
    updated = record_calls(monkeypatch, pdqn.Learner, "update")
    settings = {"total_timesteps": 30, "learning_starts": 6, "learning_rate": 0.01, "actor_learning_rate": 0.001}
    settings |= {"exploration_noise_start": 1.0, "exploration_noise": 0.2, "noise_ladder": ladder}
    settings |= {"random_choice_share_start": 0.9, "random_choice_share": 0.1}
    run_briefly(tmp_path, env_id=COUNTER, num_envs=3, **settings)
    rungs = torch.tensor(rungs)[:, None, None]
    assert_close(explored[0][1][1:], (0.6 * rungs, torch.tensor(0.5)))  # step 6 is half-way through the fall
    assert_close(explored[-1][1][1:], (0.2 * rungs, torch.tensor(0.1)))
    optimisers = updated[0][0].critic_optimiser, updated[0][0].actor_optimiser
    # The last step begins at 0.9 of the run, where a fifth of each rate is left.
    assert [optimiser.param_groups[0]["lr"] for optimiser in optimisers] == pytest.approx([0.002, 0.0002])


def test_rewards_are_clipped_for_training_only(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, pdqn.Learner, "update")
    assert run_briefly(tmp_path, env_id=COUNTER, reward_max=0.25)["eval_return"] == 3
    assert set(calls[0][0].replay.sample(50).reward.tolist()) == {0.25}
    assert read_metrics(tmp_path)[-1]["charts/episodic_return"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "CartPole-v1"}, "CartPole-v1 has no continuous parameters.* algos/dqn.py"),
        ({"env_id": "Pendulum-v1"}, "Pendulum-v1 has no discrete choice.* algos/ddpg.py"),
        (HARD_MOVE | {"batch_size": 513}, "1,024 choices in 513 states.*--batch-size.*--no-multi-pass.*hyar.py"),
        (HARD_MOVE | {"num_envs": 513}, "limit is 33,554,432. Lower --num-envs"),
        ({"env_id": COUNTER, "starting_policy": True}, "published for Platform-v0 and Goal-v0"),
        ({"preset": "paper", "observation_scaling": "none"}, "Set --observation-scaling bounds"),
        ({"preset": "paper", "ownership": {}}, "no --ownership"),
        ({"reward_min": 1.0, "reward_max": 0.0}, "--reward-min must be below --reward-max"),
        ({"buffer_size": 10**11}, "GiB"),
        ({"hidden_layers": 0}, "--hidden-layers must be"),
    ],
)
def test_bad_input_stops_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_briefly(tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())


def test_too_many_proposals_are_refused_before_they_are_listed():
    task = Task(Discrete(2), ActionLayout(Tuple((MultiBinary(40), Box(-1, 1, (2,))))))
    with pytest.raises(UsageError, match=r"limit is 65,536\. Use algos/ppo\.py"):
        check_settings(Args(multi_pass=False), task)


def test_a_single_pass_takes_the_batch_that_many_passes_refuse(tmp_path):
    settings = {"multi_pass": False, "batch_size": 513, "train_frequency": 128, "buffer_size": 400}
    assert run_briefly(tmp_path, **HARD_MOVE | settings)["updates"] == 2
