"""An environment whose spaces are drawn from a seed. It shows random observations, and pays nothing of use."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Sequence, Space, Tuple

from wrappers.actions import ActionLayout

SHAPES = (1,), (3,), (2, 2), ()
DTYPES: list[Any] = [np.float32, np.float32, np.float64, np.int32]


def box(random: np.random.Generator) -> Box:
    low, width = random.integers(-50, 50), 10 ** random.integers(4)
    return Box(low, low + width, SHAPES[random.integers(len(SHAPES))], DTYPES[random.integers(len(DTYPES))])


def choice(random: np.random.Generator) -> Space:
    size, start = int(random.integers(2, 5)), int(random.integers(-2, 3))
    return [Discrete(size, start=start), MultiDiscrete([size, 2], start=[start, 1]), MultiBinary(2)][random.integers(3)]


def nest(random: np.random.Generator, parts: list[Space]) -> Space:
    if len(parts) > 2 and random.random() < 0.5:
        parts = [parts[0], nest(random, parts[1:])]
    return Tuple(parts) if random.random() < 0.5 else Dict(dict(zip("abcd", parts, strict=False)))


def action_space(random: np.random.Generator, kind: str) -> Space:
    if kind == "discrete":
        return nest(random, [choice(random), choice(random)]) if random.random() < 0.5 else choice(random)
    if kind == "continuous":
        return nest(random, [box(random), box(random)])
    if kind == "units":
        return Dict(mode=MultiDiscrete([3] * 5, start=[-1] * 5), amount=Box(2, 9, (5, random.integers(1, 3))))
    return [
        nest(random, [choice(random), box(random), choice(random)]),
        Tuple([Discrete(3), Tuple([box(random) for _ in range(3)])]),
        nest(random, [OneOf([choice(random), box(random), Tuple([Discrete(2), box(random)])]), box(random)]),
    ][random.integers(3)]


class Generated(gym.Env):
    """`kind` is that of the actions: discrete, continuous, hybrid or units. An odd `number` has masks."""

    def __init__(self, number: int, kind: str) -> None:
        random = np.random.default_rng(number)
        unusual = [OneOf([box(random), choice(random)]), Sequence(choice(random)), box(random)][number % 3]
        own = Box(0, 5, (5, 2)) if kind == "units" else box(random)
        self.observation_space = nest(random, [own, choice(random), unusual])
        self.action_space = action_space(random, kind)
        self.sizes = ActionLayout(self.action_space).choice_sizes if number % 2 else ()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observe()

    def observe(self) -> tuple[Any, dict[str, Any]]:
        rows = [self.np_random.permutation(size) <= self.np_random.integers(size) for size in self.sizes]
        return self.observation_space.sample(), {"action_mask": tuple(rows)} if rows else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        observation, info = self.observe()
        return observation, self.np_random.random(), self.steps == 10, False, info
