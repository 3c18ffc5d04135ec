"""The range of each reading in training, and from it the observations on which a policy can be trusted."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from wrappers.observations.layout import ObservationLayout
from wrappers.observations.nesting import parts

_MARGIN, _ROUNDING = 0.5, 1e-5  # by which a range widens on each side: shares of its width, and of its size
_CLEAR_OF_ZERO, _SMALLER = 0.01, 10  # of the largest size; together they catch a unit that is 1,000 times too large
_QUIET, _FAINT = 0.04, 0.002  # of a part's largest size; see `faint`
_MOST_WAITING = 2**16  # numbers, which are reduced together because that is quicker than at every step
_PICKS = np.minimum, np.maximum, np.minimum, np.minimum
_LARGEST = float(np.finfo(np.float32).max)


class Ranges:
    """Follows each entry of a task's vectors: its least, its most, and its smallest size but for 0.

    A fourth figure is the same for all entries of a part: the least, but for 0, that their largest size has been.

    Attributes:
        places: Where in the vector each part lies that has a range, in its shape. Discrete parts and images have none.
        alike: Tables of places whose rows share their ranges, as the items of a `Sequence` do, or like units.

    >>> from wrappers.actions import ActionLayout
    >>> ranges = Ranges(ObservationLayout(spaces.Box(-50, 1000, (2,)), ActionLayout(spaces.Discrete(2))))
    >>> ranges.add(np.float32([[-40, 40], [0, 200]]))
    >>> ranges.trusted().round().tolist()
    [[-50.0, 4.0], [20.0, 280.0], [4.0, 4.0]]
    """

    def __init__(self, task: ObservationLayout) -> None:
        self._task, self._followed = task, slice(task.num_pixels, task.num_readings)
        self._seen = np.tile(np.array([[np.inf], [-np.inf], [np.inf], [np.inf]], np.float32), task.num_readings)
        self._waiting: list[np.ndarray] = []
        self.places: dict[str, np.ndarray] = {}
        self.alike: list[np.ndarray] = []
        in_vector, end = np.arange(task.num_readings)[task.reading_order].argsort(), 0
        for (name, part), (_, fixed) in zip(parts(task.declared_space), parts(task.reading_space), strict=True):
            places = in_vector[end : (end := end + spaces.flatdim(fixed))]
            is_image = part.dtype in (np.uint8, bool) and len(part.shape or ()) > 1
            if places.size and isinstance(part, spaces.Box | spaces.Sequence | spaces.OneOf) and not is_image:
                self.places[name] = places.reshape(-1 if fixed.shape is None else fixed.shape)
                self.alike += [self.places[name]] * isinstance(part, spaces.Sequence)
        for name, slots in task.action_bounds.boxes.items() if task.action_bounds else ():
            for side, places in zip(("low", "high"), task.bound_places, strict=True):
                self.places |= {f"action_bounds.{name}.{side}": places[slots]} if slots.size else {}

    def add(self, vectors: np.ndarray) -> None:
        """Widen the ranges by a batch [N, S]."""
        self._waiting.append(readings := vectors[:, self._followed].copy())
        if len(self._waiting) * readings.size >= _MOST_WAITING:
            self.seen()

    def seen(self) -> np.ndarray:
        """The figures [4, num_readings], less any offsets. They are infinite until there are any."""
        if self._waiting:
            readings, self._waiting = np.concatenate(self._waiting), []
            sizes = np.where(readings == 0, np.inf, np.abs(readings))
            for row, pick, values in zip(self._seen, _PICKS, (readings, readings, sizes), strict=False):
                row[self._followed] = pick(row[self._followed], pick.reduce(values, axis=0))
            for places in self._wide_parts():
                peaks = np.abs(readings[:, places - self._followed.start]).max(axis=1)
                self._seen[3, places] = peaks.min(where=peaks > 0, initial=self._seen[3, places[0]])
        return self._seen

    def to_data(self) -> dict[str, Any]:
        """The figures of each part that has been seen."""
        seen = {name: self.seen()[:, places] for name, places in self.places.items()}
        return {name: rows.tolist() for name, rows in seen.items() if np.isfinite(rows[0]).all()}

    def take(self, data: Mapping[str, Any]) -> None:
        """Widen the ranges by saved ones, which may be of another number of units or things.

        Along an axis of another length, every entry gets the range of them all. A part that is new, such as van_9,
        gets that of the parts whose names differ from its own only in their numbers.
        """
        numbered: dict[str, list[Any]] = {}
        for name, rows in data.items():
            numbered.setdefault(_unnumbered(name), []).append(rows)
        for name, places in self.places.items():
            for saved in map(np.array, [data[name]] if name in data else numbered.get(_unnumbered(name), ())):
                if saved.ndim == 1 + places.ndim:
                    axes = tuple(axis for axis, length in enumerate(places.shape) if length != saved.shape[1 + axis])
                    for row, pick, values in zip(self._seen, _PICKS, saved, strict=False):
                        row[places] = pick(row[places], pick.reduce(values, axes, keepdims=True))

    def trusted(self) -> np.ndarray:
        """The first three figures for the values that lie in the space and not far outside training.

        Where the environment itself left its space in training, twice as much is let pass.
        """
        least, most, smallest = seen = self.seen()[:3].astype(float)
        low, high = np.clip(self._task.observation_bounds(declared=True), -_LARGEST, _LARGEST)[:, : len(least)]
        low, high = low - 2 * np.maximum(low - least, 0), high + 2 * np.maximum(most - high, 0)
        for rows in self.alike:
            for row, pick in zip(seen, _PICKS, strict=False):
                row[rows] = pick.reduce(row[rows], axis=0)
        known = np.concatenate([np.empty(0, int), *self.places.values()], axis=None)
        known = known[least[known] <= most[known]]
        least, most, smallest = seen[:, known]
        largest, gap = np.maximum(most, -least), np.zeros_like(low)
        margin = _MARGIN * (most - least) + _ROUNDING * largest
        is_clear = (smallest >= _CLEAR_OF_ZERO * largest) & (largest > 0) & (self.offsets()[known] == 0)
        gap[known] = near = np.where(is_clear, smallest / _SMALLER, 0)
        low[known] = np.max([low[known], least - margin, np.where(is_clear & (least > 0), near, -np.inf)], axis=0)
        high[known] = np.min([high[known], most + margin, np.where(is_clear & (most < 0), -near, np.inf)], axis=0)
        return np.clip([low, high, gap], -_LARGEST, _LARGEST).astype(np.float32)

    def faint(self) -> list[tuple[np.ndarray, float]]:
        """The places of some parts, each with a size that one of its readings must reach unless all are 0.

        Each reading of a part may pass through 0, as a sine and a cosine do, and yet never all at once.
        """
        (least, most, _, quietest), offsets, found = self.seen(), self.offsets(), []
        for places in self._wide_parts():
            largest = np.maximum(most[places], -least[places]).max()
            if _QUIET * largest <= quietest[places[0]] <= largest and not offsets[places].any():
                found.append((places, float(np.float32(_FAINT * largest))))
        return found

    def _wide_parts(self) -> list[np.ndarray]:
        return [places.ravel() for places in self.places.values() if places.size > 1]

    def offsets(self) -> np.ndarray:
        """What each reading of a vector has lost."""
        task = self._task
        return np.concatenate([task.flat_offsets(), *[task.bound_offsets] * 2 * task.bounded])[task.reading_order]

    def in_units(self, trusted: bool) -> dict[str, dict[str, Any]]:
        """For people: the ranges that were seen, or those that are trusted, with their offsets back."""
        low, high, smallest = self.trusted() if trusted else self.seen()[:3]
        rows = {"low": low + self.offsets(), "high": high + self.offsets(), "smallest": smallest}
        return {name: {key: row[self.places[name]].tolist() for key, row in rows.items()} for name in self.to_data()}


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)
