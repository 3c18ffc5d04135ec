"""Tiny environments with known answers, written as a user would write them. Importing this registers them."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Tuple


def box(low, high, shape=(1,), dtype=np.float32):
    return Box(low, high, shape, dtype)


def closeness(value, best, span):
    """1 at the best value, falling to 0 at half the parameter's span from it."""
    return max(0.0, 1 - 2 * float(np.abs(np.asarray(value, float) - best).max()) / span)


# For each layout: its space, and the reward of an action when the cue is 0 or 1. The best reward is always 1, and
# ignoring the cue earns at most half of that.
LAYOUTS = {
    "nested": (
        Tuple((Discrete(3), Tuple((box(0, 30), box(-5, 5, (2,)), box(0, 0, (0,)))))),
        lambda a, cue: (a[0] == cue) * (closeness(a[1][1], [-3, 2], 10) if cue else closeness(a[1][0], 24, 30)),
    ),
    "flat": (
        Tuple((Discrete(3), box(0, 1, (2,)))),
        lambda a, cue: (a[0] == 2 * cue) * closeness(a[1][cue], 0.8 - 0.5 * cue, 1),
    ),
    "reversed": (
        Tuple((box(-1, 1), Discrete(3, start=-1))),
        lambda a, cue: (a[1] == 2 * cue - 1) * closeness(a[0], 0.5 - cue, 2),
    ),
    "several_boxes": (
        Tuple((Discrete(4), box(0, 1), box(0, 1, (2,)), box(0, 1, (2,)))),
        lambda a, cue: (a[0] == 1 + 2 * cue) * closeness(a[3][1] if cue else a[1], 0.25 + 0.5 * cue, 1),
    ),
    "dict": (
        Dict(action_type=Discrete(2), action_args=Dict(turn=box(-90, 90), accelerate=box(0, 1))),
        lambda a, cue: (
            (a["action_type"] == cue)
            * (
                closeness(a["action_args"]["turn"], -45, 180)
                if cue
                else closeness(a["action_args"]["accelerate"], 0.7, 1)
            )
        ),
    ),
    "one_of": (
        OneOf((box(0, 10), Discrete(1), box(-1, 1, (2,)))),
        lambda a, cue: (a[0] == 1) if cue else (a[0] == 0) and closeness(a[1], 7, 10),
    ),
    "two_choices": (
        Tuple((Discrete(4), Discrete(4), box(0, 50))),
        lambda a, cue: (a[:2] == ((2, 0) if cue else (1, 3))) * closeness(a[2], 10 if cue else 40, 50),
    ),
    "multi_discrete": (
        Tuple((MultiDiscrete([2, 3], start=[1, -1]), box(0, 1))),
        lambda a, cue: (a[0].tolist() == [1 + cue, 1 - 2 * cue]) * closeness(a[1], 0.3 + 0.4 * cue, 1),
    ),
    "multi_binary": (
        Dict(switches=MultiBinary(3), level=box(0, 1)),
        lambda a, cue: (a["switches"].tolist() == [cue, 1, 1 - cue]) * closeness(a["level"], 0.8 - 0.6 * cue, 1),
    ),
    "odd_boxes": (
        Tuple((Discrete(2), box(0, 9, (), np.int64), box(-1, 1, (1, 2), np.float64))),
        lambda a, cue: (a[0] == cue) * (closeness(a[2][0, 1], -0.4, 2) if cue else closeness(a[1], 7, 10)),
    ),
    "at_the_bounds": (
        Tuple((Discrete(2), box(0, 0.3))),
        lambda a, cue: (a[0] == cue) * closeness(a[1], 0.3 * cue, 0.3),
    ),
}

# For each form: its space, and the observation that shows a cue.
OBSERVATIONS = {
    "box": (box(0, 1), lambda cue: np.array([cue], np.float32)),
    "discrete": (Discrete(2, start=5), lambda cue: 5 + cue),
    "float64_far": (box(-np.inf, np.inf, (1, 2), np.float64), lambda cue: np.array([[1000.0 + cue, -3e6]])),
    "tiny": (box(0, 1), lambda cue: np.array([cue * 1e-6], np.float32)),
    "tuple": (Tuple((MultiBinary(2), Discrete(3))), lambda cue: (np.array([1, 0], np.int8), 2 * cue)),
    "dict": (
        Dict(z=Dict(cue=box(0, 2000)), a=Discrete(2)),
        lambda cue: {"a": 1, "z": {"cue": np.array([1000 + cue], np.float32)}},
    ),
}


class Cue(gym.Env):
    """One step: see a cue, and answer with the right choice and the right parameter."""

    def __init__(self, layout="nested", observation="box", reward_scale=1.0):
        self.action_space, self.reward = LAYOUTS[layout]
        self.observation_space, self.show = OBSERVATIONS[observation]
        self.reward_scale = reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.show(self.cue), self.reward_scale * float(self.reward(action, self.cue)), True, False, {}


class Cliff(Cue):
    """The cue task, with a penalty of 1000 for a parameter at the very top of its range."""

    def __init__(self):
        super().__init__(layout="reversed")

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, -1000.0 if action[0][0] > 0.97 else reward, *rest


class Market(gym.Env):
    """Dict actions, an offset, a changing mask and Dict observations near 1000, over three steps.

    Each step, one of the stalls -1, 0 and 1 is shut. The highest open one pays best, and each wants its own bid, which
    follows the price. The best return is 3. Visiting the shut stall is an error.
    """

    def __init__(self, mask_source="info"):
        self.mask_source = mask_source
        self.action_space = Dict(stall=Discrete(3, start=-1), bid=box(0, 100))
        self.observation_space = Dict(price=box(0, 2000, dtype=np.float64), day=Discrete(4))
        if mask_source == "observation":
            self.observation_space["action_mask"] = MultiBinary(3)
        if mask_source == "method":
            self.action_masks = lambda: self.open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self.new_day()

    def new_day(self):
        self.price = self.np_random.uniform(990, 1010)
        self.open = (np.arange(3) != self.np_random.integers(3)).astype(np.int8)
        observation, info = {"price": np.array([self.price]), "day": self.day}, {}
        if self.mask_source != "method":
            (info if self.mask_source == "info" else observation)["action_mask"] = self.open
        return observation, info

    def step(self, action):
        assert self.action_space.contains(action), action
        stall = action["stall"]
        assert self.open[stall + 1], f"stall {stall} is shut"
        worth = 1.0 if stall == np.flatnonzero(self.open)[-1] - 1 else 0.3
        reward = worth * closeness(action["bid"], 40 + 25 * stall + (self.price - 1000), 100)
        self.day += 1
        observation, info = self.new_day()
        return observation, reward, self.day == 3, False, info


class Detour(gym.Env):
    """Take 0.5 now, or walk on and get 1. The walk lasts ten time units."""

    observation_space = Discrete(2)
    action_space = Tuple((Discrete(2), box(-1, 1)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        if self.place == 1:
            return 1, 1.0, True, False, {"is_success": True}
        if action[0] == 0:
            return 0, 0.5, True, False, {"is_success": False}
        self.place = 1
        return 1, 0.0, False, False, {"steps": 10}


class Counter(gym.Env):
    """Counts its steps in one array that it overwrites, and pays 1 for each. Registered with a limit of 3."""

    observation_space = box(0, np.inf)
    action_space = Tuple((Discrete(2), box(-1, 1)))

    def __init__(self, reward=1.0):
        self.count, self.reward = np.zeros(1, np.float32), float(reward)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, self.reward, False, False, {}


for env in (Cue, Cliff, Market, Detour):
    gym.register(f"{env.__name__}-v0", entry_point=env)
gym.register("Counter-v0", entry_point=Counter, max_episode_steps=3, disable_env_checker=True)
