"""With tensors, the checks of an input that a loaded policy makes with NumPy. Flags are true where it passes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from wrappers.actions import ActionLayout
from wrappers.actions.bounds import ActionBounds
from wrappers.observations.guard import Guard


def within_ranges(readings: Tensor, guard: Guard) -> Tensor:
    """A NaN is within none."""
    low, high, smallest = map(torch.tensor, (guard.low, guard.high, guard.smallest))
    flags = [(readings >= low) & (readings <= high) & ((readings == 0) | (readings.abs() >= smallest))]
    for places, size in guard.faint:
        sizes = readings.index_select(1, torch.tensor(places)).abs()
        flags.append((sizes == 0).all(dim=1, keepdim=True) | ~(sizes < size).all(dim=1, keepdim=True))
    return torch.cat(flags, dim=1)


def fits_space(space: Any, inputs: Iterator[Tensor], length: int, inner: bool = False) -> list[Tensor]:
    """What the observation vector does not show: whether each discrete value, branch and count is one of its space.

    An `inner` Box, inside a `Sequence` or a `OneOf`, is checked too. Any axes before a leaf's own stay.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return [flags for child in children for flags in fits_space(child, inputs, length, inner)]
    x = next(inputs)
    if isinstance(space, spaces.OneOf):
        branches = [(x != index, fits_space(child, inputs, length, True)) for index, child in enumerate(space.spaces)]
        return [(x >= 0) & (x < len(branches)), *(unused | flags for unused, each in branches for flags in each)]
    if isinstance(space, spaces.Sequence):
        unused, items = torch.arange(length) >= x[..., None], fits_space(space.feature_space, inputs, length, True)
        return [(x >= 0) & (x <= length), *((unused | flags).all(dim=-1) for flags in items)]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        first, sizes = np.array(space.start, np.int64), space.n if isinstance(space, spaces.Discrete) else space.nvec
        flags = (x.long() >= torch.tensor(first)) & (x.long() < torch.tensor(first + np.array(sizes, np.int64)))
    elif inner and isinstance(space, spaces.Box) and space.low.size:
        flags = (x.float() >= torch.tensor(space.low).float()) & (x.float() <= torch.tensor(space.high).float())
    else:
        return []
    return [flags.flatten(-len(space.shape)).all(dim=-1) if space.shape else flags]


def leaves_a_choice(mask: Tensor, sizes: Sequence[int]) -> Tensor:
    """Whether each of the rows that lie side by side in a mask of 0 and 1 allows a value."""
    before, ends = torch.nn.functional.pad(mask.cumsum(dim=1), (1, 0)), np.cumsum(sizes)
    return before.index_select(1, torch.tensor(ends)) > before.index_select(1, torch.tensor(ends - np.array(sizes)))


def checked_bounds(given: Tensor, layout: ActionLayout, reader: ActionBounds) -> tuple[Tensor, Tensor]:
    """As `ActionBounds.read` gives them [B, 2, D], and which are sound [B, D]. The others become their Box's."""
    least, most, integer = map(torch.tensor, (layout.low, layout.high, layout.structure.integer))
    low, high = given[:, 0].maximum(least), given[:, 1].minimum(most)
    if layout.scale.any_integer:
        low, high = torch.where(integer, low.ceil(), low), torch.where(integer, high.floor(), high)
    slack = torch.tensor(layout.scale.slack[:-1] * ~layout.structure.integer)
    sound = (low <= high + slack) & ~given[:, 0].isnan() & ~given[:, 1].isnan()
    low = torch.where(sound, low.minimum(most), least)
    high = torch.where(sound, high.maximum(low), most)
    for dtype, slots in reader.narrow_floats.items():
        (near, up), (_, down) = _rounded_up(low, dtype), _rounded_up(-high, dtype)
        low = torch.where(torch.tensor(slots), torch.where(up > -down, near, up), low)
        high = torch.where(torch.tensor(slots), torch.where(up > -down, near, -down), high)
    return torch.stack([low, high], dim=1), sound


def _rounded_up(x: Tensor, dtype: np.dtype) -> tuple[Tensor, Tensor]:
    """The dtype's nearest value, and its next one from x up. ONNX has no `nextafter`."""
    narrow, sizes = getattr(torch, dtype.name), np.finfo(dtype)
    near = x.to(narrow).double()
    step = near.abs() * (0.625 * float(sizes.eps))  # from 0.625 to 1.25 of the gap, which rounds to one gap
    step = step.maximum(torch.tensor(float(sizes.smallest_subnormal), dtype=torch.float64))
    return near, torch.where(near < x, (near + step).to(narrow).double(), near)
