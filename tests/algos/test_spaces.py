"""Every script meets every layout of actions, form of observation and source of masks: it trains, or names the cure."""

import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Tuple

from tests.scripts import SCRIPTS, script, skip_pictures, tiny_flags
from tests.tasks import LAYOUTS, OBSERVATIONS, box
from wrappers import UsageError
from wrappers.training import parse_args

HYBRID = {name: space for name, (space, _) in LAYOUTS.items()}
DISCRETE = {"offset": Discrete(3, start=-1), "several": MultiDiscrete([2, 3], start=[1, -1]), "bits": MultiBinary(2)}
CONTINUOUS = {"box": box(-3, 0.3, (2,)), "odd_box": box(0, 1, (1, 2), np.float64)}
SPACES = HYBRID | DISCRETE | CONTINUOUS | {"unbounded": Tuple((Discrete(2), box(-np.inf, np.inf)))}
# What a script must take. It may take more, but then its actions must be valid.
TAKES = {
    "hyar": HYBRID,
    "pdqn": HYBRID,
    "ddpg": HYBRID | CONTINUOUS,
    "mdq": CONTINUOUS,
    "dqn": DISCRETE,
    "iqn": DISCRETE,
    "option_critic": DISCRETE,
}
CURE = re.compile("|".join([*SCRIPTS, "GridAction", "FlatAction"]))


class Witness(gym.Env):
    """Checks and keeps each action over episodes of two steps. With masks, one of three choices is shut at each."""

    def __init__(self, actions, observation="box", masks=None):
        self.action_space, self.masks = SPACES[actions], masks
        self.observation_space, self.show = OBSERVATIONS[observation]
        if masks == "observation":
            self.observation_space = gym.spaces.Dict(seen=self.observation_space, action_mask=MultiBinary(3))
        if masks == "method":
            self.action_masks = lambda: self.open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def look(self):
        self.open = (np.arange(3) != self.np_random.integers(3)).astype(np.int8)
        seen = self.show(int(self.np_random.integers(2)))
        if self.masks == "observation":
            return {"seen": seen, "action_mask": self.open}, {}
        return seen, {"action_mask": self.open} if self.masks == "info" else {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masks or self.open[offset_choice(action) + 1], f"{action} is shut"
        self.sent.append(action)
        self.steps += 1
        observation, info = self.look()
        return observation, float(self.np_random.random()), self.steps == 2, False, info


def offset_choice(action):
    return int(action[1] if isinstance(action, tuple) else action)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains a script on a Witness, lets its loaded policy act, and returns every action sent."""
    skip_pictures(monkeypatch)
    monkeypatch.setattr(Witness, "sent", [], raising=False)
    monkeypatch.setitem(gym.registry, "Witness-v0", gym.envs.registration.EnvSpec("Witness-v0", Witness))

    def train(name, **settings):
        module, flags = script(name), ["--env-id", "Witness-v0", f"--env-kwargs={settings}", "--run-dir", str(tmp_path)]
        assert module.train(parse_args(module.Args, [*tiny_flags(name), *flags]))["updates"] > 0
        env = Witness(**settings)
        observation, info = env.reset(seed=0)
        env.step(module.load_policy(tmp_path)(observation, {**info, "action_mask": env.open} if env.masks else info))
        return Witness.sent

    return train


def takes(name):
    return TAKES.get(name, HYBRID | DISCRETE | CONTINUOUS)


def with_an_offset(name):
    return next((each for each in ("reversed", "offset") if each in takes(name)), None)


@pytest.mark.parametrize("actions", SPACES)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_layout_trains_or_is_refused_at_the_start_with_the_cure(name, actions, train, tmp_path):
    try:
        sent, refusal = train(name, actions=actions), None
    except UsageError as error:
        sent, refusal = Witness.sent, str(error)
    if refusal is None:
        assert actions != "unbounded"
        if actions in ("reversed", "offset"):
            assert set(map(offset_choice, sent)) == {-1, 0, 1}
    else:
        assert actions not in takes(name), refusal
        assert (sent, list(tmp_path.iterdir())) == ([], [])
        assert "bound" in refusal if actions == "unbounded" else CURE.search(refusal), refusal


@pytest.mark.parametrize("observation", ["dict", "tuple"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_nested_observations_need_no_edit(name, observation, train):
    assert train(name, actions=next(iter(takes(name))), observation=observation)


@pytest.mark.parametrize("masks", ["info", "observation", "method"])
@pytest.mark.parametrize("name", [name for name in SCRIPTS if with_an_offset(name)])
def test_no_shut_choice_is_sent_in_warm_up_training_or_evaluation(name, masks, train):
    assert set(map(offset_choice, train(name, actions=with_an_offset(name), masks=masks))) == {-1, 0, 1}
