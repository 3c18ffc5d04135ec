"""One description of any hybrid action space, and conversion between its actions and the canonical ones."""

import contextlib
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from wrappers.actions._describe import describe
from wrappers.actions._ownership import Ownership, read_ownership
from wrappers.actions._scale import Scale
from wrappers.actions.columns import MAX_JOINT_CHOICES, Columns
from wrappers.actions.structure import Structure
from wrappers.errors import UsageError, counted


class ActionLayout:
    """The choices of an action space, its parameter slots, and which choice owns which slots.

    The canonical action is `(choices, parameters)`: C independent choices, and P numbers in [-1, 1] that hold only the
    parameters which those use. Every entry of every Box is one of the D slots. A joint choice, from 0 to K - 1, numbers
    the combinations, for algorithms that need one categorical choice.

    Args:
        space: A single (not batched) action space.
        ownership: `{choice value: [Box names or entries]}`, or `{choice name: {...}}` if there are several choices.
            `{"on[i]": {1: ["power[i]"]}}` declares it for every unit, and a value may be `"1..3"` or `"*"` for all.
            Slots that it leaves out are shared, so `{}` shares everything. `None` takes what the space states.

    Attributes:
        choice_sizes: The size of each of the C independent choices. The last varies fastest in the joint choice.
        num_choices: K, their product.
        num_slots: D. `low` and `high`, float64 [D], are the bounds.
        num_parameters: P.
        choice_slots: For each independent choice, int64 [its size, width]: the slots that each value owns, then -1.
        shared_slots: The slots that every action uses. The parameters are one row of each table above, then these.
        structure, columns, scale: The parts that do the work, for the rest of the toolkit.

    Example:
        >>> from gymnasium.spaces import Box, Dict, Discrete
        >>> space = Dict(move=Discrete(3, start=-1), turn=Box(-90, 90, (1,)), push=Box(0, 10, (1,)))
        >>> layout = ActionLayout(space, {-1: ["turn"], 1: ["push"]})
        >>> layout.num_choices, layout.num_slots, layout.num_parameters
        (3, 2, 1)
        >>> action = layout.decode(2, [0.5])
        >>> action
        {'move': np.int64(1), 'turn': array([0.], dtype=float32), 'push': array([7.5], dtype=float32)}
        >>> layout.encode(action)
        (2, array([0.5], dtype=float32))
    """

    def __init__(self, space: spaces.Space, ownership: Ownership | None = None) -> None:
        self.space, self.ownership = space, ownership
        self.structure = structure = Structure(space)
        self.low, self.high = structure.low, structure.high
        self.num_slots = len(self.low)
        self.columns = columns = Columns(structure.choices, read_ownership(structure, ownership), self.num_slots)
        if not structure.choices and not self.num_slots:
            raise UsageError(f"The action space {space} is empty. Give it a choice or a parameter.")
        self.choice_sizes: tuple[int, ...] = tuple(columns.sizes.tolist())
        self.num_choices = columns.count
        self.num_parameters = columns.width
        self.choice_slots, self.shared_slots = columns.tables, columns.shared
        self.scale = Scale(structure)
        self._is_one_short_choice = len(self.choice_sizes) == 1 and self.num_choices <= MAX_JOINT_CHOICES

    @cached_property
    def slots(self) -> np.ndarray:
        """int64 [K, P]: the slot that each column holds under each joint choice, or -1. K is at most 65,536."""
        return self.columns.slots(self._every_choice)

    @cached_property
    def _every_choice(self) -> np.ndarray:
        return self.columns.every_choice()

    @cached_property
    def _discrete_actions(self) -> dict[int, Any]:
        """A small `Discrete` space's actions are decoded once, as nobody can write to them."""
        count = self.num_choices if isinstance(self.space, spaces.Discrete) and self.num_choices <= 1024 else 0
        return {value: self.decode(value, ()) for value in range(count)}

    def decode(self, choice: ArrayLike, parameters: ArrayLike, bounds: np.ndarray | None = None) -> Any:
        """The action of `space` for C independent choices (or a joint one) and P parameters, which are clipped.

        With a step's `bounds` [2, D], as `ActionBounds` reads them, -1 and 1 stand for those and not for the Boxes'.
        """
        return self.structure.build(*self._decoded(choice, parameters, (), bounds))

    def decode_batch(
        self, choice: ArrayLike, parameters: ArrayLike, count: int, bounds: np.ndarray | None = None
    ) -> Any:
        """The same for `count` rows, as a vector environment takes its actions."""
        choices, values, _ = self._decoded(choice, parameters, (count,), bounds)
        return self.structure.build(choices, values)

    def decode_each(self, choice: np.ndarray, parameters: np.ndarray, bounds: np.ndarray | None = None) -> list[Any]:
        """The same as a list of actions."""
        if self._discrete_actions and choice.ndim == 1:
            with contextlib.suppress(KeyError):  # such a choice is refused below
                return [self._discrete_actions[value] for value in choice.tolist()]
        if len(choice) == len(parameters) == 1:  # NumPy takes half as long without the batch axis
            return [self.decode(choice[0], parameters[0], None if bounds is None else bounds[0])]
        return self.structure.build_each(*self._decoded(choice, parameters, (len(choice),), bounds))

    def encode(self, action: Any, joint: bool = True, bounds: np.ndarray | None = None) -> tuple[Any, np.ndarray]:
        """The canonical form of an action of `space`. With `joint=False` the choice is int64 [C]."""
        choices, values = self.structure.read(action)
        slots = self.columns.slots(choices)
        parameters = self.scale.from_units(slots, np.append(values, 0.0)[slots], bounds)
        return int(self.columns.join(choices)) if joint else choices, parameters

    def describe(self) -> str:
        """A few lines on how the space was read, for a script to print when it starts."""
        return describe(self.structure, self.columns, declared=self.ownership is not None)

    def _decoded(
        self, choice: ArrayLike, parameters: ArrayLike, batch: tuple[int, ...], bounds: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """All decoding: the choices [*batch, C], each slot's value in the task's units, and the slots that are used.

        The last is None under `bounds`, which can move the unused slots too.
        """
        choices = self.checked_choices(choice, batch)
        numbers = checked_numbers(parameters, (*batch, self.num_parameters))
        if len(self.shared_slots) == self.num_slots:
            values = self.scale.to_units(slice(-1), numbers, bounds) if self.num_slots else numbers
            return choices, values, self.shared_slots
        slots = self.slots[choices[..., 0]] if self._is_one_short_choice else self.columns.slots(choices)
        values = np.empty((*batch, self.num_slots + 1))
        values[:] = self.scale.filler
        if bounds is not None:
            values[..., :-1] = np.clip(0.0, bounds[..., 0, :], bounds[..., 1, :])
        values[(np.arange(*batch)[:, None], slots) if batch else slots] = self.scale.to_units(slots, numbers, bounds)
        return choices, values, slots if bounds is None else None

    def checked_choices(self, choice: ArrayLike, batch: tuple[int, ...]) -> np.ndarray:
        """Independent choices [*batch, C], from those or from joint choices [*batch]."""
        if not batch and isinstance(choice, int | np.integer) and 0 <= choice < self.num_choices <= MAX_JOINT_CHOICES:
            return self._every_choice[int(choice)]  # the usual case, as one look-up
        choices, sizes = np.asarray(choice), self.columns.sizes
        if choices.dtype.kind in "iuO":  # "O" is a joint choice too big for int64
            if choices.shape == batch and is_within(choices, self.num_choices):
                return self.columns.split(choices.astype(self.columns.strides.dtype, copy=False))
            if choices.shape == (*batch, len(sizes)) and is_within(choices, sizes):
                return choices.astype(np.int64, copy=False)
        raise UsageError(
            f"Expected integer choices: joint ones from 0 to {counted(self.num_choices - 1)} with shape {batch}, or "
            f"independent ones below {self.choice_sizes!s:.200} with shape {(*batch, len(sizes))}. Got {choice!r}."
        )


def decodable(choice: np.ndarray) -> np.ndarray:
    """A policy's choices as `ActionLayout.decode` takes each. One column, or none, is a joint choice."""
    if choice.ndim != 2 or choice.shape[1] > 1:
        return choice
    return choice[:, 0] if choice.shape[1] else np.zeros(len(choice), np.int64)


def is_within(choices: np.ndarray, sizes: Any) -> bool:
    return not np.count_nonzero((choices < 0) | (choices >= sizes))


def checked_numbers(numbers: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(numbers, dtype=np.float64)
    if array.shape != shape:
        raise UsageError(f"Expected an action with numbers of shape {shape}, but they have shape {array.shape}.")
    if 1 in np.isnan(array).tobytes():
        raise UsageError("An action holds NaN. The policy has probably diverged: try a lower learning rate.")
    return array
