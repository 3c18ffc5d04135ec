"""Whole runs of MPC: its warm-up, rounds of updates and known rewards."""

import json
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiBinary, Tuple

from algos import mpc
from algos.mpc import Args, check_settings, load_policy, train
from benchmark.known_rewards import pendulum
from tests.algos.mpc import support
from tests.algos.mpc.support import Linear
from tests.algos.support import record_calls, trainer
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.training import Task, read_metrics

BRIEF = {"total_timesteps": 48, "num_envs": 4, "learning_starts": 16, "train_frequency": 8, "batch_size": 8}
BRIEF |= {"hidden_size": 8, "num_plans": 8, "horizon": 2, "max_episode_steps": 4, "eval_episodes": 2}
run_briefly = trainer(mpc, **BRIEF, env_id="Linear-v0")


def test_no_preset_is_given_the_reward():
    """Its scores would not compare with those of the scripts that must learn it."""
    entries = [settings for by_env in mpc.PRESETS.values() for settings in by_env.values()]
    assert {Args().reward_function, *(settings.get("reward_function") for settings in entries)} == {None}


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({"replay_passes": 2.0}, 2 * (24 + 32 + 40 + 48) // 8),  # rounds at 24, 32, 40 and 48
        ({"replay_passes": 0.5, "buffer_size": 20}, 4 * 2),
    ],
)
def test_a_round_can_be_passes_over_the_replay(settings, updates, tmp_path):
    assert run_briefly(tmp_path, **settings)["updates"] == updates


@pytest.mark.parametrize(("share", "low", "high"), [(0.0, 1, 1), (0.25, 0.68, 0.82), (1.0, 0, 0)])
def test_actions_are_uniform_until_the_first_update_and_then_in_a_share(share, low, high, tmp_path, monkeypatch):
    sent, step = [], Linear.step
    monkeypatch.setattr(Linear, "step", lambda self, action: sent.append(action[0]) or step(self, action))
    monkeypatch.setattr(mpc.Agent, "act", lambda self, s, *_: (torch.zeros(len(s), dtype=int), torch.ones(len(s), 1)))
    run_briefly(
        tmp_path, total_timesteps=440, num_envs=20, learning_starts=20, train_frequency=40, random_action_share=share
    )
    planned = np.array(sent[:440]) == 2
    assert not planned[:40].any()
    assert low <= planned[40:].mean() <= high


def test_a_dict_of_one_box_is_the_same_as_the_box(tmp_path):
    bare, nested = (run_briefly(tmp_path / str(each), env_kwargs={"nested": each}) for each in (False, True))
    assert bare["eval_return"] == nested["eval_return"]
    assert load_policy(tmp_path / "True")(np.ones(2)) == {"push": load_policy(tmp_path / "False")(np.ones(2))}


@pytest.mark.learning
def test_a_known_reward_steers_and_its_error_is_logged(tmp_path):
    settings = {"total_timesteps": 160, "train_frequency": 2, "eval_episodes": 8, "num_plans": 32}
    true, opposite = (
        run_briefly(tmp_path / name, reward_function=f"{support.__name__}:{name}_reward", **settings)
        for name in ("linear", "opposite")
    )
    assert true["eval_return"] > opposite["eval_return"] + 5
    assert read_metrics(tmp_path / "linear")[-1]["charts/reward_function_error"] < 1e-6
    assert read_metrics(tmp_path / "opposite")[-1]["charts/reward_function_error"] > 1
    assert train(Args(evaluate=tmp_path / "opposite"))["eval_return"] == opposite["eval_return"]
    # A function given at loading sets a new goal for the same model.
    assert load_policy(tmp_path / "opposite", support.linear_reward)(np.zeros(2)) > 1
    assert load_policy(tmp_path / "linear", support.opposite_reward)(np.zeros(2)) < -1


def test_pendulums_known_reward_is_the_environments(tmp_path):
    run_briefly(tmp_path, env_id="Pendulum-v1", reward_function=f"{pendulum.__module__}:pendulum", batch_size=64)
    assert read_metrics(tmp_path)[-1]["charts/reward_function_error"] < 1e-5


def test_loading_a_run_never_imports_its_reward_function(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_reward.py").write_text("def pay(s, k, x, next_s):\n    return next_s[:, 0]\n")
    run_briefly("run", reward_function="my_reward:pay")
    pay = sys.modules.pop("my_reward").pay
    assert json.loads((tmp_path / "run/config.json").read_text())["reward_function"] == "my_reward:pay"

    with pytest.raises(UsageError, match=r"'my_reward:pay'.*load_policy\(run_dir, reward_function="):
        load_policy("run")
    with pytest.raises(UsageError, match="cannot be called"):
        load_policy("run", "my_reward:pay")
    assert Linear().action_space.contains(load_policy("run", reward_function=pay)(np.zeros(2)))
    assert "my_reward" not in sys.modules


@pytest.mark.parametrize("space", [MultiBinary(11), Tuple((MultiBinary(16), Box(0, 1)))])
def test_too_many_choices_are_refused_naming_a_script(space):
    with pytest.raises(UsageError, match=r"up to 1,024. Use algos/ppo.py"):
        check_settings(Args(), Task(Box(0, 1), ActionLayout(space)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (True, 1)),
        ({"terminal_value": False}, (False, 15)),
        ({"reward_function": "my:pay"}, (False, 15)),
        ({"reward_function": "my:pay", "terminal_value": True, "horizon": 3}, (True, 3)),
    ],
)
def test_plans_are_long_where_no_value_ends_them(settings, expected):
    args = Args(**settings)
    assert (args.terminal_value, args.horizon) == expected


def test_a_new_goal_is_planned_for_without_the_old_goals_value(tmp_path, monkeypatch):
    run_briefly(tmp_path)
    searches = record_calls(monkeypatch, mpc.Agent, "search")
    for function in None, support.opposite_reward:
        load_policy(tmp_path, function)(np.zeros(2))
    assert [(agent.critic is None, agent.args.horizon) for agent, _, _ in searches] == [(False, 2), (True, 15)]


def test_curiosity_fades_in_training_and_has_no_part_in_a_score(tmp_path, monkeypatch):
    acts = record_calls(monkeypatch, mpc.Agent, "act")
    run_briefly(tmp_path, total_timesteps=40, learning_starts=0, train_frequency=4, curiosity=3.0)
    given = [inputs[1].item() for _, inputs, _ in acts if len(inputs) == 2]
    assert given == pytest.approx([3, 3, 2, 1, 0, 0, 0, 0, 0])
    assert len(acts[-1][1]) == 1


def test_observations_too_large_to_remember_are_refused():
    task = Task(Box(0, 1, (2**16 + 1,)), ActionLayout(Box(0, 1)))
    check_settings(Args(recall=False), task)
    with pytest.raises(UsageError, match=r"65,537 numbers .* Pass --no-recall"):
        check_settings(Args(), task)
