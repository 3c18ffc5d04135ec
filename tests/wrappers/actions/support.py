"""Generated action spaces and small environments for the tests of this folder."""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(low, high, size=1):
    return spaces.Box(low, high, (size,))


def pair(first, second):
    return spaces.Tuple((first, second))


def box_per_choice(*boxes, start=0):
    return pair(spaces.Discrete(len(boxes), start=start), spaces.Tuple(boxes))


def gym_hybrid():
    return pair(spaces.Discrete(3), spaces.Box(np.float32([0, -1]), np.float32([1, 1])))


def random_box(rng):
    shape = [(), (0,), (1,), (2,), (3,), (2, 2)][rng.integers(6)]
    dtype = np.dtype(rng.choice(["float16", "float32", "float32", "float64", "int8", "uint8", "int64", "bool"]))
    if dtype.kind == "b":
        low, high = np.zeros(shape), np.ones(shape)
    elif dtype.kind == "f":
        low = rng.normal(size=shape) * 10.0 ** rng.integers(-2, 3)
        high = low + rng.uniform(0.5, 50, shape) * (rng.random(shape) > 0.1)
    else:
        low = rng.integers(0 if dtype.kind == "u" else -128, 100, shape)
        high = np.minimum(low + rng.choice([0, 1, 3, 255], shape), np.iinfo(dtype).max)
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), shape, dtype.type)


def random_choice(rng):
    kind, dtype = rng.integers(4), [np.int64, np.int32, np.int8][rng.integers(3)]
    if kind < 2:
        return spaces.Discrete(int(rng.integers(1, 5)), start=int(rng.integers(-3, 4)), dtype=dtype)
    shape = [(1,), (2,), (2, 1)][rng.integers(3)]
    if kind == 2:
        return spaces.MultiDiscrete(rng.integers(1, 4, shape), start=rng.integers(-3, 4, shape), dtype=dtype)
    return spaces.MultiBinary(shape)


def _random_tree(rng, depth, unused_boxes):
    kind = rng.integers(2 if depth == 0 else 7)
    if kind < 2:
        return [random_box, random_choice][kind](rng)
    if kind == 2 and unused_boxes:
        parts = box_per_choice(*[random_box(rng) for _ in range(rng.integers(1, 4))], start=int(rng.integers(-1, 2)))
        return spaces.Tuple(parts.spaces[:: rng.choice([1, -1])])
    children = [_random_tree(rng, depth - 1, unused_boxes) for _ in range(rng.integers(1, 4))]
    if kind == 3:
        return spaces.OneOf(children)
    if kind == 4:
        return spaces.Dict(list(zip(rng.permutation(["turn", "p10", "p2"]).tolist(), children, strict=False)))
    return spaces.Tuple(children)


def count_choices(space):
    if isinstance(space, spaces.OneOf):
        return sum(map(count_choices, space.spaces))
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return math.prod(map(count_choices, space.values() if isinstance(space, spaces.Dict) else space.spaces))
    if isinstance(space, spaces.MultiBinary):
        return 2 ** math.prod(space.shape)
    return math.prod(np.ravel(getattr(space, "nvec", getattr(space, "n", 1))).tolist())


def random_space(seed, unused_boxes=True):
    """A seeded space, nested up to three deep, with 2 to 200 joint choices. `unused_boxes` allows a Box per choice."""
    rng = np.random.default_rng(seed)
    while not 2 <= count_choices(space := _random_tree(rng, 3, unused_boxes)) <= 200:
        pass
    space.seed(seed)
    return space


def assert_same(actual, expected, atol=0.0):
    """Equal in structure, dtype, shape and value."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = tuple(actual[key] for key in expected), tuple(expected.values())
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, atol)
    else:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)


class Recorder(gym.Env):
    """Keeps the actions it is sent. `masks[t]` is the mask after t steps, and the episode ends at the last one."""

    def __init__(self, action_space, masks=(None,) * 100, source="info", ending="terminated"):
        self.action_space, self.masks, self.source, self.ending = action_space, masks, source, ending
        self.observation_space = spaces.Discrete(100)
        if source == "observation":
            mask_space = spaces.MultiBinary(len(masks[0]))
            self.observation_space = spaces.Dict(time=self.observation_space, action_mask=mask_space)
        if source == "method":
            self.action_masks = lambda: self.masks[self.time]
        self.sent = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe()

    def step(self, action):
        self.sent.append(action)
        self.time += 1
        ended = self.time == len(self.masks) - 1
        observation, info = self._observe()
        return observation, 0.0, ended and self.ending == "terminated", ended and self.ending == "truncated", info

    def _observe(self):
        mask = self.masks[self.time]
        if self.source == "observation":
            return {"time": self.time, "action_mask": np.int8(mask)}, {}
        return self.time, {"action_mask": mask} if self.source == "info" and mask is not None else {}


def started(env):
    env.reset(seed=0)
    return env


def sync(*envs, mode=gym.vector.AutoresetMode.NEXT_STEP):
    return gym.vector.SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=mode)
