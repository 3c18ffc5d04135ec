"""Reads a user's declaration of which choice owns which parameters."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from wrappers.actions._columns import Choice, Owned, listed
from wrappers.actions._structure import BoxLeaf, Structure, label
from wrappers.errors import UsageError

Ownership = Mapping[Any, Any]


def read_ownership(structure: Structure, ownership: Ownership | None) -> list[Owned]:
    """What each independent choice owns. A declaration replaces all that the space states, except in a OneOf."""
    if ownership is None:
        return [choice.stated for choice in structure.choices]
    if not isinstance(ownership, Mapping):
        raise UsageError(
            f"Ownership is a mapping such as {example(structure)}, or {{}} to share everything, not {ownership!r}."
        )
    owned = [choice.stated if choice.is_one_of else {} for choice in structure.choices]
    boxes = _boxes(structure)
    names = _named_slots(structure, boxes)
    for index, declaration in _by_choice(structure, ownership):
        for key, targets in declaration.items():
            value = _value(structure.choices[index], key)
            if not isinstance(targets, list | tuple):
                raise UsageError(
                    f"In an ownership each value owns a list, as in {example(structure)}, not {targets!r}."
                )
            owned[index][value] = sorted({slot for target in targets for slot in _slots(target, boxes, names)})
    return owned


def example(structure: Structure) -> str:
    """A declaration in JSON that is valid for this space, to show the form."""
    choices, boxes = list(_open_choices(structure).values()), _boxes(structure)
    if not choices or not boxes:
        return "{}"
    choice = structure.choices[choices[0]]
    targets = range(boxes[0].space.low.size) if len(boxes) == 1 else [box.path for box in boxes]
    values = range(choice.start, choice.start + min(choice.size, 2))
    declaration = {value: list(targets[index : index + 1]) for index, value in enumerate(values)}
    return json.dumps(declaration if len(choices) == 1 else {choice.name: declaration})


def _open_choices(structure: Structure) -> dict[str, int]:
    return {choice.name: index for index, choice in enumerate(structure.choices) if not choice.is_one_of}


def _boxes(structure: Structure) -> list[BoxLeaf]:
    return [leaf for leaf in structure.leaves if isinstance(leaf, BoxLeaf) and leaf.space.low.size]


def _by_choice(structure: Structure, ownership: Ownership) -> list[tuple[int, Ownership]]:
    choices = _open_choices(structure)
    if ownership and not (choices and _boxes(structure)):
        raise UsageError(
            "There is no ownership to declare: that takes a choice and a Box, both outside any OneOf (which states "
            "its own). Leave the declaration out."
        )
    if all(isinstance(declaration, Mapping) for declaration in ownership.values()):
        return [(choices[_find(name, choices, "choice")], each) for name, each in ownership.items()]
    if len(choices) > 1:
        raise UsageError(
            f"The action space has several choices ({listed(list(choices))}), so the ownership must name the one that "
            f"each declaration is for, as in {example(structure)}."
        )
    return [(index, ownership) for index in choices.values()]


def _value(choice: Choice, value: Any) -> int:
    text = str(value)  # JSON keys are strings
    if not text.removeprefix("-").isdecimal() or not 0 <= int(text) - choice.start < choice.size:
        raise UsageError(
            f"The ownership has the key {value!r}, but the choice {choice.name} takes the values {choice.start} to "
            f"{choice.start + choice.size - 1}. Use those as keys."
        )
    return int(text) - choice.start


def _named_slots(structure: Structure, boxes: list[BoxLeaf]) -> dict[str, range]:
    """Every name that a declaration may list: Boxes (first, for the error message), their containers, their entries."""
    names = {leaf.path: structure.groups[label(leaf.path)] for leaf in structure.leaves if isinstance(leaf, BoxLeaf)}
    open_slots = {slot for slots in names.values() for slot in slots}
    names |= {name: slots for name, slots in structure.groups.items() if slots and open_slots.issuperset(slots)}
    for box in boxes:
        names |= {structure.slot_names[slot]: range(slot, slot + 1) for slot in names[box.path]}
    return names


def _slots(target: Any, boxes: list[BoxLeaf], names: dict[str, range]) -> Iterable[int]:
    return [_entry_slot(boxes, target)] if type(target) is int else names[_find(target, names, "parameter")]


def _entry_slot(boxes: list[BoxLeaf], entry: int) -> int:
    if len(boxes) > 1:
        raise UsageError(
            f"The ownership lists the number {entry}, but the action space has several Boxes. "
            f"List them by name: {listed([json.dumps(box.path) for box in boxes])}."
        )
    size = boxes[0].space.low.size
    if not 0 <= entry < size:
        raise UsageError(
            f"The ownership lists entry {entry}, but the Box {label(boxes[0].path)} has the entries 0 to {size - 1}."
        )
    return boxes[0].slots.start + entry


def _find(name: Any, names: Collection[str], kind: str) -> str:
    """The full name that `name` stands for. Leading Dict keys may be left out while only one name fits."""
    matches = [str(name)] if str(name) in names else [each for each in names if each.endswith(f".{name}")]
    if len(matches) != 1:
        problem = f"fits several {kind}s" if matches else f"is no {kind} of the action space that can be declared"
        options = listed([json.dumps(each) for each in matches or names])
        raise UsageError(f"The ownership names {name!r}, which {problem}. Use one of {options}.")
    return matches[0]
