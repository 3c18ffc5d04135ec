"""Why a policy should not be trusted on an observation, so that its caller can fall back to a rule."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wrappers.actions.structure import entry_names
from wrappers.errors import UsageError
from wrappers.observations.layout import ObservationLayout
from wrappers.observations.nesting import parts
from wrappers.observations.offsets import boxes, map_readings
from wrappers.observations.ranges import Ranges


class Guard:
    """Holds each reading of a vector to its space and its `ranges`: from `low` to `high`, and 0 or `smallest` in size.

    A Box inside a `Sequence` or a `OneOf` has no places of its own in the vector, so it is checked as it is given.
    """

    def __init__(self, task: ObservationLayout, ranges: Ranges) -> None:
        self._task, self.ranges = task, ranges
        (self.low, self.high, self.smallest), self.faint = ranges.trusted(), ranges.faint()
        outer = dict(parts(task.declared_space))
        self._inner = {name: box for name, box in boxes(task.declared_space) if name not in outer}

    def doubt(self, observation: Any, info: Mapping[str, Any] | None) -> str | None:
        try:
            vector, _ = self._task.read_user(observation, info)
            if self._inner:
                map_readings(self._require_inside, self._task.declared_space, observation)
        except UsageError as error:
            return str(error)
        readings = vector[: len(self.low)]
        is_tiny = (readings != 0) & (np.abs(readings) < self.smallest)
        outside = np.flatnonzero((readings < self.low) | (readings > self.high) | is_tiny)
        if len(outside):
            return self._reason(outside[0], readings[outside[0]])
        for places, size in self.faint:
            if 0 < np.abs(readings[places]).max() < size:
                name = next(name for name, each in self.ranges.places.items() if places[0] in each)
                return f"Every reading of {name} is under {size:.3g} in size. In training, one was always far larger."
        return None

    def _require_inside(self, name: str, reading: Any) -> None:
        if (box := self._inner.get(name)) is not None:
            with np.errstate(over="ignore"):
                low, values, high = (np.asarray(each, np.float32) for each in (box.low, reading, box.high))
            values = values.reshape(-1, *box.shape) if values.size else low
            if ((values < low) | (values > high)).any():
                raise UsageError(f"{name} is {reading!s:.200}, which is outside its space, {box!s:.200}.")

    def _reason(self, place: int, value: float) -> str:
        offset = self.ranges.offsets()[place]
        found, low, high = (
            f"{each + offset:.{13 if offset else 6}g}" for each in (value, self.low[place], self.high[place])
        )
        for part, places in self.ranges.places.items():
            if place in places:
                name = entry_names(part, places.shape)[int(np.argmax(places == place))]
                gap = f", if it is 0 or at least {self.smallest[place]:.3g} in size" * bool(
                    self.low[place] <= value <= self.high[place]
                )
                return f"{name} is {found}, and by its space and training it is trusted from {low} to {high}{gap}."
        return f"A reading is {found}, and its space runs from {low} to {high}."
