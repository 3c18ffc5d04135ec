"""Data in memory as an environment's arguments."""

import json
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

from tests.scripts import script, tiny_flags
from tests.wrappers.training.toy import Args, load_policy, train
from wrappers import UsageError
from wrappers.commands.export import export
from wrappers.envs.objects import own_copy
from wrappers.training import parse_args


class Prices(gym.Env):
    """Pays the next three prices in euros, to which it converts the table in place."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, table, **others):
        table["price"] /= 100
        self.prices, self.others = table["price"].to_numpy(np.float32), others

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return self.prices[:1].copy(), {}

    def step(self, action):
        self.day += 1
        return self.prices[[self.day]], float(self.prices[self.day]), self.day == 3, False, {}


def table(cents=100.0, days=4):
    return pd.DataFrame({"price": [cents] * days})


def loaded():
    return Prices(table(300.0))


@pytest.fixture
def run():
    assert train(Args(env_id=Prices, env_kwargs={"table": table()}, run_dir="run"))["eval_return"] == 3
    return "run"


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_any_object_is_passed_on_and_recorded_as_not_saved(vectorization, capsys):
    objects = {"table": table(), "lock": threading.Lock(), "by_hour": {1: 2}, "secret": np.ones(2), "fee": np.int64(2)}
    train(args := Args(env_id=Prices, env_kwargs=objects, run_dir="run", vectorization=vectorization))
    assert all(args.env_kwargs[name] is objects[name] for name in ("table", "lock", "by_hour"))
    assert objects["table"].equals(table())
    assert json.loads(Path("run/config.json").read_text())["env_kwargs"] == {
        "table": "<not saved: DataFrame (4, 1)>",
        "lock": "<not saved: lock>",
        "by_hour": "<not saved: dict>",
        "secret": "REDACTED",
        "fee": 2,
    }
    assert "Not saved with the run: table, lock, by_hour" in capsys.readouterr().out


def test_the_policy_loads_without_the_data(run):
    policy = load_policy(run)
    env = policy.make_env(table=table(200.0, days=9))
    assert env.step(policy(*env.reset()))[1] == 2
    with pytest.raises(UsageError, match=r"needs table <not saved: DataFrame \(4, 1\)>.*make_env\(table="):
        policy.make_env()


@pytest.mark.parametrize("command", ["resume", "evaluate", "init_from"])
def test_a_saved_run_asks_for_the_data_again(run, command, disk):
    before, settings = disk(), {command: run, "total_timesteps": 40 if command == "evaluate" else 60}
    with pytest.raises(UsageError, match=r"needs table.*env_kwargs=\{'table': \.\.\.\}"):
        train(Args(**settings))
    assert {path: now for path, now in disk().items() if now} == {path: was for path, was in before.items() if was}
    summary = train(Args(**settings, env_kwargs={"table": table(200.0)}))
    assert (summary["eval_return"], summary["global_step"]) == (6, settings["total_timesteps"])


def test_only_an_evaluation_takes_data_of_another_shape(run):
    other = {"table": table(200.0, days=9)}
    assert train(Args(evaluate=run, env_kwargs=other))["eval_return"] == 6
    assert train(Args(evaluate=run, env_id=loaded))["eval_return"] == 9
    with pytest.raises(UsageError, match=r"DataFrame \(4, 1\).*cannot change now.*--init-from"):
        train(Args(resume=run, env_kwargs=other))


@pytest.mark.slow
def test_a_factory_stands_in_for_the_data_in_an_export():
    dqn = script("dqn")
    args = parse_args(dqn.Args, [*tiny_flags("dqn"), "--env-id", f"{__name__}:Prices", "--run-dir", "run"])
    args.env_kwargs = {"table": table()}
    dqn.train(args)
    with pytest.raises(UsageError, match=r"needs table.*--env-id"):
        export(Path("run"), Path("policy.onnx"))
    assert export(Path("run"), Path("policy.onnx"), env_id=f"{__name__}:loaded")[1].differing == 0


def test_large_arrays_are_shared():
    small, large = np.zeros(1000), np.zeros((1001, 1000), bool)
    copied = own_copy({"data": [small, large]})["data"]
    assert (copied[0] is small, copied[1] is large) == (False, True)
