"""Whole runs: schedules, presets, known rewards, saved policies and bad input."""

import json
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiBinary, Tuple

from algos import mpc
from algos.mpc import Args, check_settings, load_policy, train
from benchmark.known_rewards import pendulum
from tests.algos.mpc import support
from tests.algos.mpc.support import BRIEF, Linear
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.training import Task, read_metrics


def run_briefly(folder, **settings):
    return train(Args(**{"env_id": "Linear-v0", **BRIEF, "run_dir": folder, **settings}))


@pytest.mark.parametrize(
    ("env_id", "preset"), [*((env_id, "default") for env_id in mpc.PRESETS["default"]), ("Pendulum-v1", "paper")]
)
def test_it_runs_with_each_preset_and_none_is_given_the_reward(env_id, preset, tmp_path):
    env, args = gym.make(env_id), Args(env_id=env_id, preset=preset)
    assert args.reward_function is None
    check_settings(args, Task(env.observation_space, ActionLayout(env.action_space)))
    assert run_briefly(tmp_path, env_id=env_id, preset=preset)["updates"] > 0
    assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


def test_the_paper_preset_is_alfs_example():
    published = {
        **{"hidden_size": 500, "hidden_layers": 3, "learning_rate": 1e-3, "weight_decay": 1e-4, "batch_size": 32},
        **{"replay_passes": 5, "train_frequency": 200, "total_timesteps": 10_000, "anneal_lr": False},
        **{"planner": "shooting", "num_plans": 5000, "horizon": 25, "hold_probability": 0, "random_action_share": 0},
    }
    args = Args(env_id="Pendulum-v1", preset="paper")
    assert {name: getattr(args, name) for name in published} == published


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({"gradient_steps": 3}, 12),  # rounds at 24, 32, 40 and 48
        ({"num_envs": 1}, 4),
        ({"num_envs": 24}, 4),
        ({"replay_passes": 2.0}, 2 * (24 + 32 + 40 + 48) // 8),
        ({"replay_passes": 0.5, "buffer_size": 20}, 4 * 2),
    ],
)
def test_the_number_of_updates(settings, updates, tmp_path):
    assert run_briefly(tmp_path, **settings)["updates"] == updates


@pytest.mark.parametrize(("share", "low", "high"), [(0.0, 1, 1), (0.25, 0.68, 0.82), (1.0, 0, 0)])
def test_actions_are_uniform_until_the_first_update_and_then_in_a_share(share, low, high, tmp_path, monkeypatch):
    sent, step = [], Linear.step
    monkeypatch.setattr(Linear, "step", lambda self, action: sent.append(action[0]) or step(self, action))
    monkeypatch.setattr(mpc.Agent, "act", lambda self, s: (torch.zeros(len(s), dtype=int), torch.ones(len(s), 1)))
    run_briefly(
        tmp_path, total_timesteps=440, num_envs=20, learning_starts=20, train_frequency=40, random_action_share=share
    )
    planned = np.array(sent[:440]) == 2
    assert not planned[:40].any()
    assert low <= planned[40:].mean() <= high


def test_m3_a_dict_of_one_box_is_the_same_as_the_box(tmp_path):
    bare, nested = (run_briefly(tmp_path / str(each), env_kwargs={"nested": each}) for each in (False, True))
    assert bare["eval_return"] == nested["eval_return"]
    assert load_policy(tmp_path / "True")(np.ones(2)) == {"push": load_policy(tmp_path / "False")(np.ones(2))}


def test_validation_does_not_change_training(tmp_path):
    often, never = (run_briefly(tmp_path / str(each), eval_frequency=each, validation_episodes=1) for each in (16, 0))
    assert often["eval_return"] == never["eval_return"]


def test_a_loaded_policy_repeats_itself_and_leaves_the_callers_random_numbers_alone(tmp_path):
    run_briefly(tmp_path, probabilistic=True)
    state = torch.get_rng_state()
    first, second = ([policy(np.ones(2))[0] for _ in range(5)] for policy in map(load_policy, [tmp_path] * 2))
    assert first == second
    assert torch.equal(state, torch.get_rng_state())


def test_a_known_reward_steers_and_its_error_is_logged(tmp_path):
    settings = {"total_timesteps": 160, "train_frequency": 2, "eval_episodes": 8}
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
    monkeypatch.chdir(tmp_path)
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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_plans": 2**16 + 1}, "--num-plans must be at least 1 and at most 65,536"),
        ({"num_plans": 2**16, "horizon": 1000}, "plans for one action .* limit is 134,217,728. Lower --num-plans"),
        ({"hidden_size": 8192, "hidden_layers": 16}, "weights .* Lower --hidden-size"),
        ({"hidden_size": 1024, "batch_size": 2**18}, "update .* Lower --batch-size"),
        ({"horizon": 0}, "--horizon must be at least 1"),
        ({"elite_share": 1.0}, "lower --elite-share"),
        ({"num_plans": 1}, "Raise --num-plans"),
        ({"reward_function": ""}, "my_module:my_function"),
        ({"reward_function": "rewards/mine.py"}, "my_module:my_function"),
        ({"reward_function": "no_such_module:pay"}, "No module named 'no_such_module'"),
        ({"reward_function": f"{support.__name__}:pay"}, "no attribute 'pay'"),
        ({"reward_function": support.__name__}, "cannot be called"),
        ({"reward_function": f"{support.__name__}:short_reward"}, r"cannot be called .* \(observation, choice"),
        ({"reward_function": f"{support.__name__}:column_reward"}, r"returned shape \(3, 1\)"),
        ({"reward_function": f"{support.__name__}:numpy_reward"}, "returned ndarray"),
        ({"reward_function": f"{support.__name__}:bool_reward"}, r"torch.bool. Convert it with .float\(\)"),
        ({"reward_function": support.linear_reward}, "--reward-function must be text"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_briefly(tmp_path, **settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("space", "script"), [(MultiBinary(11), "dqn"), (Tuple((MultiBinary(40), Box(0, 1))), "hyar")])
def test_too_many_choices_are_refused_naming_a_script(space, script):
    with pytest.raises(UsageError, match=f"up to 1,024. Use algos/{script}.py or algos/ppo.py"):
        check_settings(Args(), Task(Box(0, 1), ActionLayout(space)))
