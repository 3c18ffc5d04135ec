"""Hybrid action spaces: reading a layout, adapters to simpler spaces, and masks."""

from wrappers.actions.canonical import CanonicalAction, VectorCanonicalAction
from wrappers.actions.flat import FlatAction, VectorFlatAction
from wrappers.actions.grid import GridAction, VectorGridAction
from wrappers.actions.layout import ActionLayout
from wrappers.actions.masks import ActionMaskInfo, read_mask

__all__ = [
    "ActionLayout",
    "ActionMaskInfo",
    "CanonicalAction",
    "FlatAction",
    "GridAction",
    "VectorCanonicalAction",
    "VectorFlatAction",
    "VectorGridAction",
    "read_mask",
]
