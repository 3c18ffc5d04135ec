"""Layers that turn features into distributions over an action space."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import optree
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from wrappers.errors import UsageError
from wrappers.nested._leaves import OffsetCategorical, SquashedNormal, tanh_into
from wrappers.nested._nests import named_leaves, space_as_nest

_MAX_LOGITS = 2**20
_NEVER = -1e9  # with -inf, the gradient of a scaled entropy is NaN


class CategoricalHead(nn.Module):
    """One categorical for each entry of a Discrete, MultiDiscrete, MultiBinary or integer Box.

    >>> head = CategoricalHead(8, spaces.MultiDiscrete([2, 5]))
    >>> head(torch.zeros(3, 8)).sample().shape
    torch.Size([3, 2])
    """

    start: Tensor
    padding: Tensor

    def __init__(self, in_features: int, space: Space) -> None:
        super().__init__()
        start, counts = _choices(space)
        # Every entry gets as many logits as the largest, so that one batched categorical serves them all.
        width = int(counts.max(initial=1))
        if counts.size * width > _MAX_LOGITS:
            raise UsageError(f"{space} needs over {_MAX_LOGITS} logits. Use fewer choices, or a float Box.")
        self.logits = _linear(in_features, counts.size * width, gain=0.1)
        self.register_buffer("start", torch.tensor(start, dtype=torch.int64), persistent=False)
        self.register_buffer("padding", torch.tensor(np.arange(width) >= counts[..., None]), persistent=False)
        self._has_offset = bool(start.any())

    def forward(self, features: Tensor) -> Distribution:
        logits = self.logits(features).reshape(features.shape[:-1] + self.padding.shape)
        categorical = Categorical(logits=logits.masked_fill(self.padding, _NEVER), validate_args=False)
        entries = OffsetCategorical(categorical, self.start) if self._has_offset else categorical
        return Independent(entries, self.start.ndim, validate_args=False) if self.start.ndim else entries


class GaussianHead(nn.Module):
    """A diagonal Gaussian over a float Box. ``squash`` says what tanh keeps within the bounds.

    >>> head = GaussianHead(8, spaces.Box(0, 10, (2,)))
    >>> head(torch.zeros(8)).mean.tolist()
    [5.0, 5.0]
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        in_features: int,
        space: spaces.Box,
        squash: Literal["mean", "distribution", "none"] = "mean",
        state_dependent_std: bool = False,
    ) -> None:
        super().__init__()
        _check_gaussian(space, squash)
        self.squash, size = squash, math.prod(space.shape)
        self.mean = _linear(in_features, size, gain=0.3)
        self.std = _linear(in_features, size, gain=0.3) if state_dependent_std else nn.Parameter(torch.zeros(size))
        self.register_buffer("low", _rounded_inwards(space.low, space.high), persistent=False)
        self.register_buffer("high", _rounded_inwards(space.high, space.low), persistent=False)

    def forward(self, features: Tensor) -> Distribution:
        mean = self.mean(features)
        std = nn.functional.softplus(self.std(features) if isinstance(self.std, nn.Linear) else self.std)
        shape = features.shape[:-1] + self.low.shape
        mean, std = mean.reshape(shape), std.expand_as(mean).reshape(shape)
        if self.squash == "mean":
            mean = tanh_into(mean, self.low, self.high)
        normal = Normal(mean, std, validate_args=False)
        entries = SquashedNormal(normal, self.low, self.high) if self.squash == "distribution" else normal
        return Independent(entries, self.low.ndim, validate_args=False)


class ProjectionHeads(nn.Module):
    """One head for each leaf of an action space. It returns a nest of distributions shaped like the space.

    ``discrete_head`` and ``continuous_head`` are each called with ``(in_features, leaf space)``.

    >>> heads = ProjectionHeads(8, spaces.Dict(move=spaces.Discrete(3), force=spaces.Box(-1, 1, (2,))))
    >>> {name: leaf.sample().shape for name, leaf in heads(torch.zeros(5, 8)).items()}
    {'move': torch.Size([5]), 'force': torch.Size([5, 2])}
    """

    def __init__(
        self,
        in_features: int,
        action_space: Space,
        discrete_head: Callable[[int, Any], nn.Module] = CategoricalHead,
        continuous_head: Callable[[int, Any], nn.Module] = GaussianHead,
    ) -> None:
        super().__init__()
        nest = space_as_nest(action_space)
        self._structure = optree.tree_structure(nest)
        self.heads = nn.ModuleList()
        for name, space in named_leaves(nest, "action_space").items():
            try:
                self.heads.append((continuous_head if _is_float_box(space) else discrete_head)(in_features, space))
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None

    def forward(self, features: Tensor) -> Any:
        return self._structure.unflatten([head(features) for head in self.heads])


def _choices(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The first value of each entry, and how many values it has."""
    if isinstance(space, spaces.Discrete):
        return np.array(space.start), np.array(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.nvec
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape), np.full(space.shape, 2)
    if isinstance(space, spaces.Box) and not _is_float_box(space):
        return space.low, np.asarray(space.high.astype(float) - space.low + 1)  # floats cannot overflow
    raise UsageError(f"{space} is not a set of choices. Use Discrete, MultiDiscrete, MultiBinary or an integer Box.")


def _check_gaussian(space: spaces.Box, squash: str) -> None:
    if not _is_float_box(space):
        raise UsageError(f"A Gaussian needs a float Box, got {space}.")
    if squash not in ("mean", "distribution", "none"):
        raise UsageError(f"squash must be 'mean', 'distribution' or 'none', got {squash!r}.")
    if squash != "none" and not space.is_bounded():
        raise UsageError(f"{space} is unbounded. Give it finite bounds, or pass squash='none' to GaussianHead.")
    if squash == "distribution" and (space.low == space.high).any():
        raise UsageError(f"{space} has an entry with equal bounds, and so no density. Remove it, or use squash='mean'.")


def _is_float_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.low.dtype.kind == "f"


def _rounded_inwards(bound: np.ndarray, opposite: np.ndarray) -> Tensor:
    """A bound in float32, not outside the Box: the nearest float32 to a float64 0.1 is above it."""
    exact, towards = torch.tensor(bound), torch.tensor(opposite)
    rounded = exact.float()
    outside = (rounded - exact) * (towards - exact) < 0
    return torch.where(outside, rounded.nextafter(towards.float()), rounded)


def _linear(in_features: int, out_features: int, gain: float) -> nn.Linear:
    with warnings.catch_warnings():  # an empty Box is how a choice says that it has no parameters
        warnings.filterwarnings("ignore", "Initializing zero-element tensors")
        layer = nn.Linear(in_features, out_features)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
