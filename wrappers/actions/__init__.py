"""Hybrid action spaces: reading a layout, adapters to simpler spaces, and masks."""

from wrappers.actions.canonical import CanonicalAction, VectorCanonicalAction
from wrappers.actions.layout import ActionLayout

__all__ = ["ActionLayout", "CanonicalAction", "VectorCanonicalAction"]
