"""Name the leaves of a nest, and pair them with those of another."""

from typing import Any

import optree
from gymnasium import Space, spaces

from wrappers.errors import UsageError


def space_as_nest(space: Space) -> Any:
    """Dicts and tuples of leaf spaces. To optree, a whole space is one leaf."""
    if isinstance(space, spaces.Dict):
        return {key: space_as_nest(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(space_as_nest(part) for part in space)
    return space


def named_leaves(nest: Any, name: str) -> dict[str, Any]:
    """The leaves in optree's order, under names such as ``actions['arm'][0]``."""
    paths, leaves, _ = optree.tree_flatten_with_path(nest)
    if not leaves:
        raise UsageError(f"{name} is empty. Give it at least one leaf.")
    return {name + "".join(f"[{key!r}]" for key in path): leaf for path, leaf in zip(paths, leaves, strict=True)}


def matching_parts(reference: Any, nest: Any, name: str) -> list[Any]:
    """What ``nest`` holds at each leaf of ``reference``. Dicts are paired by key, whatever their order or class."""
    try:
        return optree.tree_structure(reference).flatten_up_to(nest)
    except ValueError:
        raise _mismatch(reference, nest, name) from None


def matching_leaves(reference: Any, nest: Any, name: str) -> list[Any]:
    """As ``matching_parts``, for a ``nest`` that may go no deeper than ``reference``."""
    parts = matching_parts(reference, nest, name)
    if not optree.all_leaves(parts):
        raise _mismatch(reference, nest, name)
    return parts


def _mismatch(reference: Any, nest: Any, name: str) -> UsageError:
    expected, found = (optree.tree_map(lambda _: ..., tree) for tree in (reference, nest))
    return UsageError(f"{name} must have the structure {expected}, got {found}.".replace("Ellipsis", "*"))
