"""The two leaf distributions that the heads need and torch lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal, TanhTransform, constraints


class OffsetCategorical(Distribution):
    """A categorical over ``start``, ``start + 1`` and so on."""

    def __init__(self, categorical: Categorical, start: Tensor) -> None:
        self.categorical, self.start = categorical, start
        super().__init__(categorical.batch_shape, validate_args=False)  # the categorical checks for itself

    def __repr__(self) -> str:
        return f"OffsetCategorical({self.categorical}, start={self.start})"

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self.start, self.start + self.categorical.param_shape[-1] - 1)

    @property
    def mode(self) -> Tensor:
        return self.categorical.mode + self.start

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.categorical.sample(sample_shape) + self.start

    def log_prob(self, value: Tensor) -> Tensor:
        return self.categorical.log_prob(value - self.start)

    def entropy(self) -> Tensor:
        return self.categorical.entropy()


class SquashedNormal(Distribution):
    """A normal passed through tanh and stretched to ``[low, high]``, with a finite density on the bounds themselves."""

    has_rsample = True

    def __init__(self, normal: Normal, low: Tensor, high: Tensor) -> None:
        self.normal, self.low, self.high = normal, low, high
        self._latest: tuple[Tensor, Tensor] | None = None
        super().__init__(normal.batch_shape, validate_args=False)

    def __repr__(self) -> str:
        return f"SquashedNormal({self.normal})"

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # Not remembered, so that a stored copy of this action gets the same log-probability later.
        with torch.no_grad():
            return tanh_into(self.normal.rsample(sample_shape), self.low, self.high)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        # Remembered, because where tanh saturates its inverse loses the value and the gradient.
        raw = self.normal.rsample(sample_shape)
        self._latest = tanh_into(raw, self.low, self.high), raw
        return self._latest[0]

    def log_prob(self, value: Tensor) -> Tensor:
        centre, radius = _centre_and_radius(self.low, self.high)
        if self._latest is not None and value is self._latest[0]:
            raw = self._latest[1]
        else:
            unit = (value - centre) / radius
            inside = 1 - torch.finfo(unit.dtype).eps
            raw = unit.clamp(-inside, inside).atanh()
        return self.normal.log_prob(raw) - TanhTransform().log_abs_det_jacobian(raw, value) - radius.log()


def tanh_into(raw: Tensor, low: Tensor, high: Tensor) -> Tensor:
    centre, radius = _centre_and_radius(low, high)
    return (centre + radius * raw.tanh()).clamp(low, high)  # rounding can land just outside


def _centre_and_radius(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    return high / 2 + low / 2, high / 2 - low / 2
