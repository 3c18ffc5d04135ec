"""NumPy or torch, as an observation decides. torch is never imported here: whoever has a tensor has imported it."""

import sys
from typing import Any

import numpy as np
import optree


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def device_of(observation: Any) -> Any:
    """The device of an observation made of tensors, and None for one that has none."""
    leaves = optree.tree_leaves(observation)
    tensors = [leaf for leaf in leaves if is_tensor(leaf)]
    if 0 < len(tensors) < len(leaves):
        raise TypeError("The observation mixes torch tensors with other leaves. Convert them all to one or the other.")
    return tensors[0].device if tensors else None


def convert(value: Any, device: Any, dtype: str | None = None) -> Any:
    """``value`` as a tensor on ``device``, or as a NumPy array if that is None."""
    if device is None:
        return np.asarray(value.numpy(force=True) if is_tensor(value) else value, dtype=dtype)
    torch = sys.modules["torch"]
    # Going through NumPy gives Python numbers the same dtype in both backends.
    tensor = value if is_tensor(value) else torch.from_numpy(np.array(value, dtype=dtype))
    return tensor.to(device=device, dtype=dtype and getattr(torch, dtype))
