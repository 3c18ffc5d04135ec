"""The task of the stored runs with several masked choices. Importing this registers it."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete


class Depot(gym.Env):
    """Three choices of unequal sizes, with a mask for each unless `masked` is off, and a speed that all share."""

    observation_space = Box(-1, 1, (3,))
    action_space = Dict(bay=MultiDiscrete([2, 4, 3]), speed=Box(0, 1, (1,)))

    def __init__(self, masked=True):
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        self.open = [self.np_random.permutation(size) >= self.masked * (size // 2) for size in (2, 4, 3)]
        return self.cue, {"action_mask": tuple(self.open)} if self.masked else {}

    def step(self, action):
        assert all(row[bay] for row, bay in zip(self.open, action["bay"], strict=True))
        return self.cue.copy(), float(self.cue @ action["bay"] + self.cue[0] * action["speed"][0]), True, False, {}


class TiedDepot(Depot):
    """Its reset gives a mask for each choice, and its steps one that forbids the first two choices to be equal."""

    def reset(self, *, seed=None, options=None):
        self.allowed = np.ones((2, 4, 3), bool)
        return super().reset(seed=seed)

    def step(self, action):
        assert self.allowed[tuple(action["bay"])]
        self.allowed[[0, 1], [0, 1]] = False
        return self.cue.copy(), 0.0, False, False, {"action_mask": self.allowed.copy()}


gym.register("Depot-v0", Depot)
gym.register("TiedDepot-v0", TiedDepot, max_episode_steps=5)
