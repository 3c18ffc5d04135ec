"""Copy and combine the rows of a vector environment's observations, actions and infos."""

from functools import reduce
from typing import Any

import numpy as np
import optree
from gymnasium import Space, spaces
from gymnasium.vector.utils import create_empty_array


def snapshot(nest: Any) -> Any:
    """A copy that survives the owner reusing its arrays."""
    if isinstance(nest, np.ndarray):
        return nest.copy()
    # Infos and hybrid actions are copied on every step, and these two cases are quicker than optree.
    if type(nest) is dict:
        return {key: snapshot(value) for key, value in nest.items()}
    if type(nest) is tuple:
        return tuple([snapshot(value) for value in nest])
    return optree.tree_map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, nest)


def zero_item(space: Space) -> Any:
    """Zeros in the structure, shapes and dtypes of one unbatched item."""
    if isinstance(space, spaces.Dict):
        return {key: zero_item(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(zero_item(part) for part in space)
    batch: Any = create_empty_array(space, 1)
    return None if batch is None else batch[0]  # Gymnasium has no zero for a custom space


def replace_rows(space: Space, batch: Any, rows: np.ndarray, items: Any) -> Any:
    """A copy of ``batch`` with the unbatched ``items``, in order, where ``rows`` is true."""
    if isinstance(space, spaces.Dict):
        return {key: replace_rows(part, batch[key], rows, [item[key] for item in items]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(replace_rows(part, batch[i], rows, [item[i] for item in items]) for i, part in enumerate(space))
    if isinstance(batch, np.ndarray):
        batch = batch.copy()
        batch[rows] = items
        return batch
    # Text, Sequence, Graph and OneOf are batched as a tuple of items.
    replacements = iter(snapshot(items))
    return tuple(next(replacements) if row else item for row, item in zip(rows, batch, strict=True))


def merge_infos(*sources: tuple[dict[str, Any], np.ndarray]) -> dict[str, Any]:
    """One batched info from pairs of a batched info and the rows to take from it. Other rows hold zeros."""
    found: dict[str, list[tuple[Any, np.ndarray]]] = {}
    for info, rows in sources:
        masks = {f"_{key}" for key in info}
        for key, value in info.items():
            if key in masks:
                continue
            reported = rows & info[f"_{key}"] if f"_{key}" in info else rows
            if np.count_nonzero(reported):
                found.setdefault(key, []).append((value, reported))

    merged: dict[str, Any] = {}
    for key, parts in found.items():
        mask = reduce(np.logical_or, [rows for _, rows in parts])
        merged[key] = merge_infos(*parts) if isinstance(parts[0][0], dict) else _merge_arrays(parts, mask)
        merged[f"_{key}"] = mask
    return merged


def _merge_arrays(parts: list[tuple[Any, np.ndarray]], mask: np.ndarray) -> np.ndarray:
    merged = np.asarray(parts[0][0])
    shape = (-1,) + (1,) * (merged.ndim - 1)
    for values, rows in parts[1:]:
        # np.where promotes, so a float in one source is not cut down to the other's integers.
        merged = np.where(rows.reshape(shape), values, merged)
    if np.count_nonzero(mask) < len(mask):
        merged = np.where(mask.reshape(shape), merged, np.zeros((), merged.dtype))
    return merged
