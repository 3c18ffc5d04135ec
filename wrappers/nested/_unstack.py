"""Split a batch of nested actions into one action for each environment."""

from typing import Any

import numpy as np
import optree
import torch
from gymnasium import Space
from gymnasium.vector.utils import batch_space, iterate

from wrappers.errors import UsageError
from wrappers.nested._nests import matching_parts, named_leaves, space_as_nest


def unstack_actions(action_space: Space, actions: Any, flat: bool = False) -> list[Any]:
    """A list of NumPy actions, in the dtypes of one environment's ``action_space``. With ``flat``, lists of leaves.

    >>> from gymnasium.spaces import Box, Discrete, Tuple
    >>> unstack_actions(Tuple((Discrete(3), Box(0, 1))), (torch.tensor([2, 0]), torch.tensor([[0.5], [1.0]])))
    [(np.int64(2), array([0.5], dtype=float32)), (np.int64(0), array([1.], dtype=float32))]
    """
    nest = space_as_nest(action_space)
    leaves, parts = named_leaves(nest, "actions"), matching_parts(nest, actions, "actions")
    batches = {name: _to_numpy(name, space, part) for (name, space), part in zip(leaves.items(), parts, strict=True)}
    sizes = {len(batch) for batch in batches.values()}
    if len(sizes) > 1:
        found = ", ".join(f"{name} has {len(batch)}" for name, batch in batches.items())
        raise UsageError(f"Every leaf needs the same number of rows, but {found}.")
    if sizes == {0}:
        return []
    items = iterate(batch_space(action_space, sizes.pop()), optree.tree_structure(nest).unflatten(batches.values()))
    return [optree.tree_leaves(item) if flat else item for item in items]


def _to_numpy(name: str, space: Space, batch: Any) -> Any:
    batch = optree.tree_map(lambda leaf: leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf, batch)
    if space.shape is None:  # OneOf and the like are batched as a tuple of whole actions
        return batch
    if not isinstance(batch, np.ndarray) or batch.ndim == 0 or batch.shape[1:] != space.shape:
        found = f"shape {batch.shape}" if isinstance(batch, np.ndarray) else type(batch).__name__
        raise UsageError(f"{name} must be an array or tensor with a batch axis before {space.shape}, got {found}.")
    cast = batch.astype(space.dtype)
    if cast.dtype.kind != "f" and (cast != batch).any():
        raise UsageError(f"{name} must hold whole numbers that fit {space.dtype}, got {batch}.")
    return cast
