"""A replay of two copies' numbered transitions."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from wrappers.actions import ActionLayout
from wrappers.training import Replay, Step, Task

TASK = Task(Box(0, 1000, (1,)), ActionLayout(Tuple((Discrete(500), Box(-1, 1, (2,))))))


def make(size, device="cpu"):
    return Replay(TASK, size, num_envs=2, device=torch.device(device), extra_size=1)


def add(replay, times, terminated=(), truncated=()):
    """Copy c's transition at time t is numbered 100 c + t, and each of its fields follows from that number."""
    for time in times:
        n = np.array([time, 100 + time])
        ends = np.isin(n, terminated), np.isin(n, truncated)
        replay.add(Step(n[:, None], n + 1, np.c_[n + 2, n + 3], n + 4, n[:, None] + 5, *ends, n + 6.5), n[:, None] + 7)
    return replay
