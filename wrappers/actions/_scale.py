"""Parameters from [-1, 1] to the task's units, and back."""

import numpy as np

from wrappers.actions.structure import Structure

_ROUNDING = 1e-6  # of a Box's size: clipping in float64 may pass a float32 bound, and capacity - stored may be -1e-15
_MINUS_ONE, _ONE = np.array(-1.0), np.array(1.0)  # NumPy converts a float anew at each call


class Scale:
    """Each table has an entry for each slot, then one that the slot -1 of an unused column reads.

    A step's own `bounds` [..., 2, D] take the place of the Boxes'.
    """

    def __init__(self, structure: Structure) -> None:
        self.low, self.high = np.append(structure.low, 0.0), np.append(structure.high, 0.0)
        self.integer, self.any_integer = np.append(structure.integer, False), bool(structure.integer.any())
        self.half_span = (self.high - self.low + self.integer) / 2  # n integers get n even shares of [-1, 1]
        self.filler = np.append(structure.filler, 0.0)
        self.slack = _ROUNDING * np.maximum(np.abs(self.low), np.abs(self.high))

    def to_units(
        self, slots: np.ndarray | slice, parameters: np.ndarray, bounds: np.ndarray | None = None
    ) -> np.ndarray:
        """A cast to the Box's dtype stays inside it: its bounds are exact there, and rounding never passes them."""
        low, high, half_span = self._of(slots, bounds)
        values = low + (np.minimum(np.maximum(parameters, _MINUS_ONE), _ONE) + _ONE) * half_span
        if self.any_integer:
            values = np.where(self.integer[slots], np.floor(values), values)
        return np.minimum(values, high)

    def from_units(self, slots: np.ndarray, values: np.ndarray, bounds: np.ndarray | None = None) -> np.ndarray:
        """An integer goes to the middle of its share, and a fixed or unused slot to 0."""
        low, _, half_span = self._of(slots, bounds)
        offsets = values - low + self.integer[slots] / 2
        ratios = np.divide(offsets, half_span, out=np.ones_like(offsets), where=half_span > 0)
        return np.clip(ratios - 1.0, -1.0, 1.0).astype(np.float32)

    def is_outside(self, slots: np.ndarray, values: np.ndarray, bounds: np.ndarray | None = None) -> np.ndarray:
        """Where values are NaN, or pass their bounds by more than rounding. The slot -1 holds 0."""
        low, high, _ = self._of(slots, bounds)
        return ~((low - self.slack[slots] <= values) & (values <= high + self.slack[slots]))

    def _of(self, slots: np.ndarray | slice, bounds: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if bounds is None:
            return self.low[slots], self.high[slots], self.half_span[slots]
        table = np.concatenate([bounds, np.zeros_like(bounds[..., :1])], axis=-1)
        own = table[..., slots] if isinstance(slots, slice) else np.take_along_axis(table, slots[..., None, :], -1)
        low, high = own[..., 0, :], own[..., 1, :]
        return low, high, (high - low + self.integer[slots]) / 2
