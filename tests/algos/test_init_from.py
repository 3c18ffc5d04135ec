"""`--init-from`: a new run that starts from a saved policy, in every script."""

import copy
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from tests.algos.support import (
    every_script,
    having,
    identical,
    known,
    record_calls,
    saved,
    train_tiny,
    witness,
)
from tests.scripts import ROOT, script
from tests.tasks import box
from wrappers import UsageError
from wrappers.training import ObservationScaler, Run, parse_args, read_metrics

STORED = ROOT / "tests" / "released"
RELEASED = [*sorted(STORED.glob("format1/*")), STORED / "format2" / "hyar", STORED / "joint_choices" / "ppo-masked"]


class Dial(gym.Env):
    """One step: pick `mode`, and set its dial to the reading. A second reading, `label`, never changes."""

    observation_space, action_space = box(0, 100, (2,)), Tuple((Discrete(2), Tuple((box(0, 1), box(0, 1)))))

    def __init__(self, mode=1, label=0.0):
        self.mode, self.label = mode, label

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32([self.np_random.random(), self.label])
        return self.seen, {}

    def step(self, action):
        mode, dials = action
        return self.seen.copy(), float(mode == self.mode) - abs(dials[mode][0] - self.seen[0]), True, False, {}


class Lamps(gym.Env):
    """One step: each lamp earns 1 in `mode`."""

    def __init__(self, mode=1, lamps=2):
        self.mode, self.observation_space, self.action_space = mode, box(0, 1, (lamps,)), MultiDiscrete([2] * lamps)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(self.observation_space.shape, np.float32), {}

    def step(self, action):
        return self.reset()[0], float(np.mean(action == self.mode)), True, False, {}


def go_on(name, old="old", folder="new", **changes):
    return script(name).train(script(name).Args(init_from=old, run_dir=folder, **changes))


def files(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


@every_script
def test_a_new_run_takes_the_networks_skips_warm_up_and_outlives_the_old_one(name, monkeypatch):
    module, old = script(name), train_tiny(name, "old", **witness(name))
    before, start, at_start = files("old"), Run.start, {}

    def recorded_start(run, **parts):
        start(run, **parts)
        run.envs.random_actions = None  # so that calling it fails
        for key, part in parts.items():
            if isinstance(part, torch.nn.Module):
                at_start[key] = identical(dict(part.state_dict()), dict(saved("old")["parts"][key]))
            elif isinstance(part, torch.optim.Adam):
                at_start[key] = not part.state
            elif key.endswith("replay"):
                at_start[key] = not len(part)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "start", recorded_start)
        if hasattr(getattr(module, "Agent", None), "act_at_random"):
            patch.delattr(module.Agent, "act_at_random")
        new = go_on(name, seed=2, **known(name, start_e=0.0, end_e=0.0, random_action_share=0.0))
    assert "agent" in at_start
    assert all(at_start.values()), at_start
    assert not identical(saved("new")["parts"]["agent"], saved("old")["parts"]["agent"])
    assert (new["init_from"], new["init_from_step"]) == (str(Path("old").absolute()), old["global_step"])
    assert new["global_step"] == old["global_step"]
    assert not json.loads(Path("new/config.json").read_text()).get("fade_penalties")
    assert files("old") == before

    shutil.rmtree("old")
    resumed = module.train(module.Args(resume="new", total_timesteps=2 * new["global_step"]))
    assert resumed["updates"] > new["updates"]
    assert resumed["init_from"] == new["init_from"]
    assert callable(module.load_policy("new"))


@pytest.mark.parametrize("stored", RELEASED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_run_of_an_earlier_release_can_be_started_from(stored):
    name = json.loads((stored / "config.json").read_text())["algorithm"]
    assert go_on(name, shutil.copytree(stored, "old"), eval_episodes=1, eval_frequency=0)["updates"] > 0


@pytest.mark.parametrize("name", having("anneal_lr"))
def test_the_learning_rate_is_eased_in(name):
    train_tiny(name, "old", **witness(name))
    settings = known(name, anneal_lr=False, learning_starts=0, num_steps=1, num_minibatches=1, episodes_per_update=1)
    go_on(name, total_timesteps=160, num_envs=4, log_frequency=8, eval_frequency=0, **settings)
    rates = [row["charts/learning_rate"] for row in read_metrics("new") if "charts/learning_rate" in row]
    assert 0 < rates[0] <= rates[-1] / 2
    assert rates[-1] == pytest.approx(saved("new")["settings"]["learning_rate"])


LOOSENED = {"ppo": "choice_head.layer.bias", "ppo_units": "head.layer.bias", "reinforce": "network.4.bias"}


@pytest.mark.parametrize("name", LOOSENED)
def test_a_choice_that_was_never_drawn_is_learned_once_it_is_right(name):
    sizes = known(
        name, num_envs=16, num_steps=4, update_epochs=4, num_minibatches=1, hidden_layers=2, episodes_per_update=16
    )
    train_tiny(name, "old", env_id=Lamps, env_kwargs={}, **sizes)
    checkpoint = saved("old")
    checkpoint["parts"]["agent"][LOOSENED[name]][1:4:2] += 30  # as after a long run
    torch.save(checkpoint, "old/checkpoint.pt")
    settings = {"total_timesteps": 2048, "learning_rate": 0.03, "eval_frequency": 64, "eval_episodes": 10}
    assert go_on(name, env_kwargs={"mode": 0}, **settings)["eval_return"] == 1
    assert next(row["eval/return"] for row in read_metrics("new") if "eval/return" in row) == 0  # the old policy


def test_a_reading_that_was_constant_may_be_another_constant(monkeypatch):
    train_tiny("ppo", "old", env_id=Dial, env_kwargs={"label": 4.0})
    starts = record_calls(monkeypatch, Run, "start")
    go_on("ppo", env_kwargs={"label": 30.0})
    (scale,) = (each for each in starts[0][2]["agent"].modules() if isinstance(each, ObservationScaler))
    assert scale(torch.tensor([[0.5, 30.0]]))[0].tolist() == pytest.approx([0, 0], abs=0.2)


class PricedLamps(Lamps):
    """Each lamp has a rating that never changes, and all see one price that never does."""

    def __init__(self, rating, price):
        super().__init__()
        self.observation_space = Dict(price=box(0, 100, (1,)), rating=box(0, 100, (2,)))
        self.seen = {"price": np.float32([price]), "rating": np.float32([rating] * 2)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return copy.deepcopy(self.seen), {}


def test_like_units_may_have_other_constants_too(monkeypatch):
    train_tiny("ppo_units", "old", env_id=PricedLamps, env_kwargs={"rating": 4.0, "price": 1.0})
    explored = record_calls(monkeypatch, script("ppo_units").Agent, "choose")
    go_on("ppo_units", env_kwargs={"rating": 30.0, "price": 9.0})
    assert max(features.abs().max() for _, (state, *_), _ in explored for features in state if features.numel()) < 1e-6


def test_like_units_may_change_in_number():
    train_tiny("ppo_units", "old", env_id=Lamps, env_kwargs={})
    go_on("ppo_units", env_kwargs={"lamps": 5})
    assert script("ppo_units").load_policy("new")(np.zeros(5, np.float32)).shape == (5,)


def test_settings_come_from_the_old_run_unless_they_are_given_or_derived():
    module, kwargs = script("ppo"), {"mode": 0, "label": 2.0}
    own = {"seed": 7, "stop_return": 9.0, "total_timesteps": 64, "eval_episodes": 1, "run_dir": "old"}
    module.train(module.Args(env_id=Dial, env_kwargs=kwargs, hidden_size=8, gamma=0.5, **own))

    def args(*flags):
        return parse_args(module.Args, ["--init-from", "old", *flags])

    new = args("--total-timesteps", "1e6", "--env-kwargs", "mode=1")
    assert (new.hidden_size, new.gamma, new.env_kwargs) == (8, 0.5, {"mode": 1, "label": 2.0})
    assert (new.seed, new.stop_return, new.run_dir, new.num_steps, new.fade_penalties) == (1, None, None, 64, False)
    assert args("--fade-penalties", "--gamma", "0.99").fade_penalties
    assert args("--gamma", "0.99").gamma == 0.99
    assert args("--env-id", new.env_id).env_kwargs == {}
    other = args("--preset", "general")
    assert (other.env_kwargs, other.hidden_size, other.gamma) == (kwargs, 64, None)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ppo", {"old": "nowhere"}, "Cannot read a run's settings from .*nowhere"),
        ("ppo", {"old": ""}, "--init-from is empty"),
        ("hyar", {}, "holds a run of ppo, not of hyar"),
        ("ppo", {"env_id": "CartPole-v1"}, r"does not fit CartPole-v1: observation was Box\(0.0, 1.0, \(1,\).*now Box"),
        ("ppo", {"env_kwargs": {"actions": "flat"}}, r"action\[1\] was Tuple\(.*, and is now Box"),
        ("ppo", {"env_kwargs": {"masks": "info"}}, "whether there are action masks was False, and is now True"),
        ("ppo", {"hidden_size": 9}, "(?s)The agent saved in .*That run differed in: .*--hidden-size 8"),
        ("ppo", {"activation": "relu"}, "trained with --activation tanh"),
        ("ppo", {"folder": "old"}, "already holds a run"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_differs(name, changes, message):
    train_tiny("ppo", "old", **witness("ppo"), total_timesteps=8, eval_frequency=0)
    before = files("old")
    with pytest.raises(UsageError, match=message):
        go_on(name, **changes)
    assert not Path("new").exists()
    assert {path: data for path, (data, _) in files("old").items()} == {
        path: data for path, (data, _) in before.items()
    }


@every_script
def test_a_script_declares_settings_that_it_has_and_fixes_its_scaling(name):
    args = script(name).Args
    declared = {*args.fixed_settings, *args.uninherited_settings, *args.free_settings}
    assert known(name, **dict.fromkeys(declared)).keys() == declared
    assert known(name, observation_scaling=None, scale_rewards=None).keys() <= set(args.fixed_settings)


def test_a_saved_run_cannot_be_given_another_origin():
    train_tiny("ppo", total_timesteps=8, eval_frequency=0)
    with pytest.raises(UsageError, match="has --init-from None, which cannot change now"):
        script("ppo").train(script("ppo").Args(resume="run", init_from="run"))


class ColdLamps(Lamps):
    """They must stay off for two steps, which earn nothing."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)[0], {"action_mask": ((1, 0), (1, 0))}

    def step(self, action):
        self.steps += 1
        if self.steps > 2:
            return super().step(action)
        return np.float32([0.5, 0.5]), 0.0, False, False, {"action_mask": ((1, self.steps == 2),) * 2}


class ColdDimmers(ColdLamps):
    """Whether on or off, each has a level to set."""

    def __init__(self):
        super().__init__()
        self.action_space = Dict(on=self.action_space, level=box(0, 1, (2,)))

    def step(self, action):
        return super().step(action["on"])


@pytest.mark.parametrize("env", [ColdLamps, ColdDimmers])
@pytest.mark.parametrize("name", LOOSENED)
def test_choices_are_loosened_where_there_first_is_one(name, env, monkeypatch):
    train_tiny(name, env_id=env, env_kwargs={}, num_envs=2)
    seen, module = [], script(name)
    monkeypatch.setattr(module, "loosen_choices", lambda _, observation: seen.append(observation[:, -4:].tolist()))
    assert module.train(module.Args(init_from="run", total_timesteps=64))["global_step"] == 64
    assert seen == [[[1, 1, 1, 1]] * 2]


def test_a_planner_with_a_new_goal_leaves_the_old_goals_values_behind():
    train_tiny("mpc", env_id="Pendulum-v1", env_kwargs={}, preset="general", horizon=1, max_episode_steps=3)
    args = script("mpc").Args(init_from="run", reward_function="benchmark.known_rewards:pendulum", run_dir="new")
    assert (args.terminal_value, args.horizon) == (False, 15)
    assert script("mpc").train(args)["updates"] > 0
