"""Which parameter slot each column of the compact vector holds, given the choices."""

import math
from dataclasses import dataclass, field

import numpy as np

from wrappers.errors import UsageError

MAX_JOINT_CHOICES = 65_536

Owned = dict[int, list[int]]  # a value of one choice, counted from 0 -> the slots that it owns


@dataclass
class Choice:
    """One independent choice: a Discrete, an entry of a MultiDiscrete or MultiBinary, or the branch of a OneOf."""

    name: str
    size: int
    start: int = 0
    stated: Owned = field(default_factory=dict)  # the ownership that the space itself states
    is_one_of: bool = False


def listed(names: list[str], limit: int = 6) -> str:
    """Join names for a message that stays short however many there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


class Columns:
    """The compact vector is one block of columns per independent choice, then the shared slots."""

    def __init__(self, choices: list[Choice], owned: list[Owned], num_slots: int) -> None:
        self.choices = choices
        self.sizes = np.array([choice.size for choice in choices], dtype=np.int64)
        self.count = math.prod(choice.size for choice in choices)
        strides = [math.prod(self.sizes[index + 1 :].tolist()) for index in range(len(choices))]
        self.strides = np.array(strides, dtype=np.int64 if self.count < 2**63 else object)

        self.tables = tuple(_table(choice.size, slots) for choice, slots in zip(choices, owned, strict=True))
        self.blocks: list[tuple[int, slice]] = []  # (which choice, its columns), for the choices that own something
        self.contested: list[int] = []  # columns whose slot an earlier choice may hold too
        taken: set[int] = set()
        column = 0
        for index, table in enumerate(self.tables):
            if table.size:
                slots, end = set(table[table >= 0].tolist()), column + table.shape[1]
                self.blocks.append((index, slice(column, end)))
                self.contested += range(column, end) if slots & taken else []
                taken, column = taken | slots, end
        self.shared = np.array(sorted(set(range(num_slots)) - taken), dtype=np.int64)
        self.width = column + len(self.shared)

    def split(self, joint: np.ndarray) -> np.ndarray:
        """Joint choices [...] to independent choices [..., C]. The last one varies fastest."""
        if len(self.choices) == 1:
            return joint[..., None]
        return (joint[..., None] // self.strides % self.sizes).astype(np.int64, copy=False)

    def join(self, choices: np.ndarray) -> np.ndarray:
        """Independent choices [..., C] to joint choices [...]."""
        return (choices * self.strides).sum(axis=-1)

    def slots(self, choices: np.ndarray) -> np.ndarray:
        """Independent choices [..., C] to the slot in each column [..., P], or -1."""
        slots = np.empty((*choices.shape[:-1], self.width), dtype=np.int64)
        for index, block in self.blocks:
            slots[..., block] = self.tables[index][choices[..., index]]
        slots[..., self.width - len(self.shared) :] = self.shared
        for column in self.contested:
            repeated = (slots[..., :column] == slots[..., column, None]).any(axis=-1)
            slots[..., column] = np.where(repeated, -1, slots[..., column])
        return slots

    def every_choice(self) -> np.ndarray:
        """All joint choices in order, as independent choices [K, C]."""
        self.require_listable()
        return self.split(np.arange(self.count))

    def require_listable(self) -> None:
        if self.count > MAX_JOINT_CHOICES:
            sizes = listed([f"{choice.name} ({choice.size})" for choice in self.choices])
            raise UsageError(
                f"The choices {sizes} make {self.count:,} joint choices, and the limit is {MAX_JOINT_CHOICES:,}. "
                "Offer fewer, turn an ordered choice into an integer Box, or keep the choices independent "
                "(ppo.py, CanonicalAction with joint=False, or FlatAction) and unmasked."
            )


def _table(size: int, owned: Owned) -> np.ndarray:
    table = np.full((size, max(map(len, owned.values()), default=0)), -1, dtype=np.int64)
    for value, slots in owned.items():
        table[value, : len(slots)] = slots
    return table
