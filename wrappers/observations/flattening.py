"""Gymnasium's flat form of an observation. The space is read once, not at every step, and no one-hot wraps round."""

import dataclasses
import math
import operator
from typing import Any

import numpy as np
from gymnasium import spaces

from wrappers.errors import UsageError

Path = tuple[Any, ...]  # the keys that lead to a part of the observation
_ARRAY = np.ndarray  # a name in a module is quicker than one in NumPy's


class ReadingError(UsageError):
    """An observation has the right form, and a value that the scripts cannot take."""


@dataclasses.dataclass(slots=True)
class Slate:
    """A vector to write observations to, again and again, and the path, view, dtype and shape of each array in it."""

    vector: np.ndarray
    arrays: list[tuple[Path, np.ndarray, Any, tuple[int, ...]]]


class Flattener:
    """Writes what `spaces.flatten` would give. A wrong form raises a LookupError, a TypeError or a ValueError.

    >>> flattener = Flattener(spaces.Dict(gear=spaces.Discrete(3), speed=spaces.Box(0, 9)))
    >>> flattener.write({"gear": 1, "speed": 7}, slate := flattener.slate(np.zeros(4)))
    >>> slate.vector
    array([0., 1., 0., 7.])
    """

    def __init__(self, space: spaces.Space) -> None:
        self.size = 0
        self._tuples: list[tuple[Path, int]] = []
        self._arrays: list[tuple[Path, slice, Any, tuple[int, ...]]] = []
        self._one_hots: list[tuple[Path, int, range, spaces.Discrete]] = []
        self._others: list[tuple[Path, slice, spaces.Space]] = []
        self._add(space, ())

    def slate(self, vector: np.ndarray) -> Slate:
        arrays = [(path, vector[places].reshape(shape), dtype, shape) for path, places, dtype, shape in self._arrays]
        return Slate(vector, arrays)

    def write(self, observation: Any, slate: Slate) -> None:
        """Into the start of its vector. This runs for every step of every copy, so it calls little."""
        vector = slate.vector
        for path, length in self._tuples:
            if len(_part(observation, path)) != length:
                raise ValueError(f"A tuple must have {length} parts.")
        for path, view, dtype, shape in slate.arrays:
            part = observation
            for key in path:
                part = part[key]
            if type(part) is not _ARRAY or part.dtype is not dtype:
                part = np.asarray(part, dtype)
            view[...] = part if part.shape == shape else part.reshape(shape)  # one number must not broadcast
        for path, offset, values, space in self._one_hots:
            part = observation
            for key in path:
                part = part[key]
            value = part if type(part) is int else operator.index(np.asarray(part).item())
            if value not in values:
                raise _outside(space, value)
            vector[offset + values.start : offset + values.stop] = 0
            vector[offset + value] = 1
        for path, places, other in self._others:
            vector[places] = flatten(other, _part(observation, path)).reshape(places.stop - places.start)

    def _add(self, space: spaces.Space, path: Path) -> None:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            if isinstance(space, spaces.Tuple):
                self._tuples.append((path, len(space)))
            for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
                self._add(child, (*path, key))
            return
        first, size = self.size, int(spaces.flatdim(space))
        self.size += size
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            self._arrays.append((path, slice(first, self.size), np.dtype(space.dtype.type), space.shape))
        elif isinstance(space, spaces.Discrete):
            start = int(space.start)
            self._one_hots.append((path, first - start, range(start, start + size), space))
        else:
            self._others.append((path, slice(first, self.size), space))


def flatten(space: spaces.Space, value: Any) -> Any:
    """`spaces.flatten`, which by itself would take a reading of -1 for the last value of a Discrete."""
    _require_known_values(space, value)
    return spaces.flatten(space, value)


def flat_rows(space: Any, batch: Any, count: int) -> np.ndarray:
    """The same for a vector environment's observations, all at once. Every part must have a fixed shape."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.concatenate([np.empty((count, 0), bool), *(flat_rows(x, batch[key], count) for key, x in inner)], 1)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.reshape(batch, (count, math.prod(space.shape)))
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
    values = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes - np.ravel(space.start), sizes)
    one_hots = np.reshape(batch, (count, -1)).repeat(sizes, axis=1) == values
    if (wrong := one_hots.sum(axis=1) < len(sizes)).any():
        raise _outside(space, batch[wrong.argmax()])
    return one_hots


def _require_known_values(space: spaces.Space, value: Any) -> None:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        offsets = np.subtract(value, space.start, dtype=float)
        if np.count_nonzero(
            (offsets < 0) | (offsets >= (space.n if isinstance(space, spaces.Discrete) else space.nvec))
        ):
            raise _outside(space, value)
    elif isinstance(space, spaces.OneOf):
        if value[0] not in range(len(space.spaces)):
            raise _outside(space, value)
        _require_known_values(space.spaces[value[0]], value[1])
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            _require_known_values(child, value[key])


def _outside(space: spaces.Space, value: Any) -> ReadingError:
    return ReadingError(
        f"The reading {value!s:.200} does not fit {space!s:.200}. Keep the observation to the declared values, or "
        "declare them all: Discrete(3, start=-1) holds -1, 0 and 1."
    )


def _part(observation: Any, path: Path) -> Any:
    for key in path:
        observation = observation[key]
    return observation
