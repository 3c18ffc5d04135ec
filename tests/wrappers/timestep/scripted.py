"""A scripted environment whose every transition is known in advance."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv


class Counter(gym.Env):
    """Counts from 0 to ``length``, then ends in the given way. The reward is the action."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(100)

    def __init__(self, length=3, ending="truncated", info=None):
        self.length, self.ending, self.extra_info = length, ending, info or {}

    def observe(self):
        return np.array([self.count], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {"count": 0, "fresh": True}

    def step(self, action):
        self.count += 1
        ended = self.count == self.length
        terminated, truncated = ended and self.ending != "truncated", ended and self.ending != "terminated"
        info = {"count": self.count, **self.extra_info} | ({"last": {"count": self.count}} if ended else {})
        return self.observe(), float(action), terminated, truncated, info


class NestedCounter(Counter):
    observation_space = spaces.Dict(
        z=spaces.Box(0, 100, (1,)), a=spaces.Tuple((spaces.Discrete(100), spaces.Box(-100, 0, (2, 2))))
    )

    def observe(self):
        return {"a": (self.count, np.full((2, 2), -self.count, np.float32)), "z": super().observe()}


def counters(mode, vector=SyncVectorEnv, env=Counter, **kwargs):
    """Three counters that end after 2, 3 and 1 steps: terminated, truncated and both."""
    scripts = [(2, "terminated"), (3, "truncated"), (1, "both")]
    return vector([partial(env, *script) for script in scripts], autoreset_mode=mode, **kwargs)
