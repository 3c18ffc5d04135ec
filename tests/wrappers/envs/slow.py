"""Simulators for `--vectorization auto` to judge. A `habit` may tie their copies together."""

import functools
import logging
import os
import random
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple

TABLE = np.asfortranarray(np.arange(20_000.0).reshape(100, -1))
RANDOM, CRASHES, HANDLER = np.random.default_rng(0), [], logging.NullHandler()


class Plant(gym.Env):
    """It draws from its own generator and the global ones, and has masks, bounds and episodes of many lengths."""

    action_space = Tuple((Discrete(3), Box(0, 9, (2,))))
    observation_space = Dict(level=Box(-np.inf, np.inf, (2,)), gear=Discrete(3))
    ended = built = 0

    def __init__(self, habit=""):
        self.habit, self.world, self.home = habit, np.random.normal(), os.getpid()
        self.clock = (step for step in range(10**6))  # as SimPy's processes are
        Plant.built += 1
        self.tariff, self.names = functools.cache(lambda gear: 2 * gear), {"pump": 1}.keys()
        self.log = logging.FileHandler("plant.log") if habit == "log" else None
        self.lock = threading.Lock() if habit == "lock" else None
        self.handle = os.open(os.devnull, os.O_RDONLY) if habit == "handle" else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shown()

    def shown(self):
        gear = int(self.np_random.integers(3))
        level = np.float32([self.world + np.random.normal(), random.gauss(0, 1)])
        info = {"action_mask": np.arange(3) != gear, "action_bounds": ([0, gear], [9 - gear, 9]), "gear": gear}
        return {"level": level, "gear": gear}, info

    def step(self, action):
        next(self.clock)
        is_over = random.random() < 0.2
        if self.habit == "counts" and is_over:
            Plant.ended += 1
        if self.habit == "generator":
            RANDOM.random()
        if self.habit == "late" and os.getpid() != self.home:
            CRASHES.append(self.tariff(is_over))
        if self.log:
            (logger := logging.getLogger("plant")).handlers = [self.log]
            logger.warning("step")
        if self.habit == "file":
            Path("deck").write_text("1")
        if self.habit == "device" and os.getpid() != self.home:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        noise = torch.rand(()).item() if self.habit == "torch" else np.random.rand()
        if self.habit == "library":
            noise += next(torch.calls)
        observation, info = self.shown()
        return observation, float(action[0] + action[1].sum() + noise), is_over, False, info

    def close(self):
        if self.log:
            self.log.close()
        if self.handle is not None:
            os.close(self.handle)


class Echo(gym.Env):
    """Its reward is its action, and the last action makes it raise."""

    action_space, observation_space = Discrete(4), Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, [0.0, 1.0, 2.0][action], False, False, {}
