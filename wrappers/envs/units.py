"""A task as like units that may pick among like things: whose each reading, choice and parameter is."""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from wrappers.actions import ActionLayout
from wrappers.actions.slots import ParameterSlots, constant
from wrappers.envs.task import Task
from wrappers.envs.team import TeamEnv, is_team
from wrappers.envs.unit_plans import CURE, Plan, UnitActions, plan_of, possible_counts_of
from wrappers.errors import UsageError, listed
from wrappers.observations.offsets import Extremes, boxes
from wrappers.observations.parts import children_of, natural
from wrappers.observations.table import Table

MAX_UNITS, MAX_CELLS = 10_000, 100_000
_FEW_UNITS = 8  # fewer are told apart by their numbers; more are taken to differ only in what is observed of them
_KINDS = {"own": ["U"], "common": [""], "things": ["T"], "pairs": ["UT", "TU"]}


class Units(nn.Module):
    """Reads a task as U like units, or refuses it. It has no weights. docs/ppo-units.md has the rules.

    Attributes:
        count: U.
        num_values: V, the size of the choice by which a unit picks a thing, or 0. It is the unit's first choice.
        choice_sizes, num_parameters: The sizes of one unit's choices, and how many parameters it has.
        common_choice_sizes, num_common_parameters: The same for the part of the action that is no unit's.
        own_low, common_low, things_low, pairs_low: The lower bounds of each kind of reading.
        own_present, things_present: Whether a unit [U, n] or a value [V, n] has each of its readings.
        pairs_present: The same for pairs [U, V, n].
        unit_numbers, value_numbers: Which of those of training each unit [U] and each value [V] is taken for.
        num_roles: How many of the units of training may have weights of their own.
    """

    def __init__(self, task: Task, plan: Plan | None = None, count: int | None = None) -> None:
        super().__init__()
        self._task, self.plan = task, (plan := plan or plan_of(task))
        self.count = count = count or plan.units
        self._actions = actions = UnitActions(task.actions, count, plan.pick)
        self.choice_sizes, self.common_choice_sizes = actions.sizes, actions.common_sizes
        self.num_values = values = 0 if plan.pick is None else self.choice_sizes[0]
        if count > MAX_UNITS or count * values > MAX_CELLS:
            raise UsageError(
                f"There are {count:,} units{f' × {values:,} things' * bool(values)}, and the limit is {MAX_UNITS:,} "
                f"units and {MAX_CELLS:,} pairs. Control them in groups, or offer only the likeliest things."
            )
        if task.masked and task.joint and len(task.actions.choice_sizes) > 1:
            raise UsageError(
                "The action mask is read as one over combinations, which is no one unit's. Give a tuple with a mask "
                f"for each choice. {CURE}"
            )

        self._table = Table(task.declared_space, task.sequence_length)
        places = self._table.places(plan.views, count, values)
        if task.bounded:  # whatever sets a parameter also sees its bounds
            kind, slots = ("own", actions.slots[:, 0]) if actions.slots.shape[1] == 1 else ("pairs", actions.slots)
            places[kind] = np.concatenate(
                [places[kind], *np.where(slots < 0, -1, task.bound_places[:, slots])], axis=-1
            )
            places["common"] = np.append(places["common"], task.bound_places[:, actions.common_slots])
        task.ranges.alike += _alike(places)
        low = np.append(task.observation_bounds()[0], np.inf)  # for the place -1
        self.own_low, self.common_low, self.things_low, self.pairs_low = (
            low[each].min(axis=tuple(range(each.ndim - 1)), initial=np.inf) for each in places.values()
        )
        self.own_size, self.common_size = len(self.own_low), len(self.common_low)
        self._own, self._common, self._things, self._pairs = (constant(_filled(each)) for each in places.values())
        self.own_present, self.things_present, self.pairs_present = (
            nn.Buffer(torch.tensor(places[kind] >= 0), persistent=False) for kind in ("own", "things", "pairs")
        )

        numbered = plan.numbered and plan.trained_units > 1 and (plan.trained_units < _FEW_UNITS or not self.own_size)
        self.num_unit_numbers, self.num_value_numbers = plan.trained_units * numbered, plan.trained_values
        self.num_roles = self.num_unit_numbers * plan.roles
        self.unit_numbers = constant(np.arange(count) % plan.trained_units)
        self.value_numbers = constant(_as_trained(values, plan.trained_values, plan.extras))

        self.num_parameters, self.num_common_parameters = actions.slots.shape[2], len(actions.common_slots)
        self._slots, self._common_slots = constant(1 + actions.slots), constant(1 + actions.common_slots)
        self._choices, self._common_choices = constant(actions.choices), constant(actions.common_choices)
        self._logits, self._common_logits = constant(actions.logits), constant(actions.common_logits)
        self._choice_order = constant(np.append(actions.choices, actions.common_choices).argsort())
        self._slot_in_column = ParameterSlots(task.actions)

    def split(self, observation: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each unit's own readings [B, U, own_size], the common ones [B, common_size], and any masks [B, U, logits]."""
        allowed = self._task.allowed(observation)
        return (
            observation[:, self._own],
            observation[:, self._common],
            None if allowed is None else allowed[:, self._logits],
        )

    def split_rest(self, observation: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The readings of each value [B, V, n] and pair [B, U, V, n], and any mask of the common choices."""
        allowed = self._task.allowed(observation)
        return (
            observation[:, self._things],
            observation[:, self._pairs],
            None if allowed is None else allowed[:, self._common_logits],
        )

    def canonical(self, choices: Tensor, parameters: Tensor, *common: Tensor) -> tuple[Tensor, Tensor]:
        """The task's action, for each unit's choices [B, U, C] and parameters [B, U, D], then any common ones."""
        by_slot = parameters.new_zeros(len(choices), 1 + self._task.actions.num_slots)  # the first is for unused ones
        by_slot = by_slot.scatter(1, self._own_slots(choices).flatten(1), parameters.flatten(1))
        choices = choices[:, :, : len(self.choice_sizes)].flatten(1)
        if common:
            choices = torch.cat([choices, common[0][:, : len(self.common_choice_sizes)]], dim=1)
            by_slot = by_slot.scatter(1, self._common_slots.expand(len(choices), -1), common[1])
        choices = choices[:, self._choice_order]
        slots = self._slot_in_column(choices)
        return choices, by_slot.gather(1, 1 + slots) * (slots >= 0)

    def of_each(self, choices: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Each unit's part of the task's action, with 0 for the parameters that are not used."""
        slots = self._own_slots(own := choices[:, self._choices])
        return own, self._by_slot(choices, parameters).gather(1, slots.flatten(1)).view(slots.shape)

    def of_all(self, choices: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The same for the common part."""
        return choices[:, self._common_choices], self._by_slot(choices, parameters)[:, self._common_slots]

    def used(self, choices: Tensor, *common_choices: Tensor) -> Tensor:
        """Which parameters reach the environment under each unit's choices: bool [B, U, D]."""
        ones = torch.ones(*choices.shape[:2], self.num_parameters, device=choices.device)
        common = [part for each in common_choices for part in (each, ones.new_ones(len(ones), len(self._common_slots)))]
        return self.of_each(*self.canonical(choices, ones, *common))[1] > 0

    def describe(self) -> str:
        """A few lines for a script to print when it starts."""
        parts = [part.space for part in self._actions.parts if part.is_own and self.count > 1]
        parts += [self._table.space_of(view.part) for view in self.plan.views if view.axes == "U"]
        keyed = (sorted(map(str, space), key=natural) for space in parts if isinstance(space, spaces.Dict))
        order = next((f", in the order {listed(keys, 4)}" for keys in keyed), "")
        first = f"Units: {self.count:,} alike, which share one network{order}" if self.count > 1 else "Units: 1"
        return "\n  ".join([first, *self._lines(f"{self.num_values:,} values")])

    def summary(self) -> str:
        """All that a network for these units depends on."""
        return ", ".join(self._lines("its values"))

    def _lines(self, values: str) -> Iterator[str]:
        def seen(kind: str, noun: str = "numbers") -> str:
            names = dict.fromkeys(view.part or "observation" for view in self.plan.views if view.axes in _KINDS[kind])
            size = len(getattr(self, f"{kind}_low"))
            return f"{size:,} {noun}" + f" ({listed(list(names))})" * bool(names and size)

        yield f"each sees {seen('own', 'numbers of its own')}{', and its mask' * self._task.masked}"
        yield f"all see {seen('common', 'common numbers')}"
        if self.num_values:
            extras = f", of which the first or the last {self.plan.extras} may have no row" * bool(self.plan.extras)
            yield f"each picks among like things with {values}{extras}"
            yield f"a thing has {seen('things')}, and {seen('pairs')} with each unit"
        yield f"each {_action_text(self.choice_sizes[bool(self.num_values) :], self.num_parameters)}"
        if self.common_choice_sizes or self.num_common_parameters:
            yield f"the whole {_action_text(self.common_choice_sizes, self.num_common_parameters)}"

    def _own_slots(self, choices: Tensor) -> Tensor:
        """One more than the slot of each parameter [B, U, D]. A thing that is picked may own some."""
        slots = self._slots.expand(len(choices), -1, -1, -1)
        if slots.shape[2] > 1:
            slots = slots.gather(2, choices[:, :, :1, None].expand(-1, -1, -1, self.num_parameters))
        return slots[:, :, 0]

    def _by_slot(self, choices: Tensor, parameters: Tensor) -> Tensor:
        slots = self._slot_in_column(choices)
        by_slot = parameters.new_zeros(len(slots), 1 + self._task.actions.num_slots)
        return by_slot.scatter(1, 1 + slots, parameters * (slots >= 0))


def _filled(places: np.ndarray) -> np.ndarray:
    """A missing reading is taken from the first row that has it, so that the rows' statistics stay their own."""
    rows = places.reshape(math.prod(places.shape[:-1]), places.shape[-1])
    first = rows[(rows >= 0).argmax(axis=0), np.arange(rows.shape[1])] if rows.size else 0
    return np.where(places < 0, first, places).clip(min=0)


def _alike(places: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
    """Columns of readings that one network has seen in all their rows, unless they may be different features."""
    for kind, others in ("own", []), ("things", ["common"]), ("pairs", ["own", "things"]):
        also = np.concatenate([np.empty(0, int), *(places[other] for other in others)], axis=None)
        for column in np.moveaxis(places[kind], -1, 0):
            if (rows := column[column >= 0]).size and not np.isin(rows, also).any():
                yield rows[:, None]


def _action_text(sizes: tuple[int, ...], parameters: int) -> str:
    choosing = f"chooses among {' × '.join(map(str, sizes))} values and " * bool(sizes)
    return f"{choosing}sets {parameters} parameter{'s' * (parameters != 1)}"


def _as_trained(values: int, trained: int, extras: int) -> np.ndarray:
    """Values keep their numbers at both ends, where those without a row may be. The others repeat."""
    numbers = extras + (np.arange(values) - extras) % max(trained - 2 * extras, 1)
    numbers[:extras], numbers[values - extras :] = np.arange(extras), np.arange(trained - extras, trained)
    return numbers


def pooled_extremes(task: Task, extremes: Extremes) -> Extremes:
    """Each reading's extremes over all units or things. They share a network, and so must share their offsets."""
    pooled = extremes.copy()
    for names, has_rows in _like_boxes(task).values():
        if seen := [bound for name in names for bound in extremes.get(name, ())]:
            rows = np.concatenate(seen)[:, None] if has_rows else np.stack(seen)
            pooled |= dict.fromkeys(names, (np.asarray(rows.min(axis=0)), np.asarray(rows.max(axis=0))))
    return pooled


def match_units(task: Task, trained: Task) -> None:
    """Have `task` read as the one that a policy was trained on. Refuse it if more than the numbers differ."""
    before, found = Units(trained), "has other parts"
    for count in possible_counts_of(task.actions.space) if before.count > 1 else [1]:
        try:
            now = Units(task, before.plan, count)
        except (LookupError, TypeError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            continue
        if (found := now.summary()) == before.summary():
            break
    else:
        raise UsageError(
            f"In training {before.summary()}. Here {found}. Only the numbers of units and things may differ."
        )
    task.unit_plan = before.plan._replace(units=count).to_data()
    shapes, offsets = {name: box.shape for name, box in boxes(task.declared_space)}, dict(trained.offsets)
    for (old, _), (new, _) in zip(_like_boxes(trained).values(), _like_boxes(task).values(), strict=True):
        if (offset := offsets.get(old[0])) is not None:
            offsets |= {name: np.resize(offset, shapes[name]) for name in new}
    task.set_offsets({name: offset for name, offset in offsets.items() if name in shapes})


def with_other_units(trained: Task, env: gym.Env) -> Task:
    """The task of `env`, which must be the one that was trained on, but for the numbers of its units and things."""
    env = TeamEnv(env) if is_team(env) else env
    actions = ActionLayout(env.action_space, trained.actions.ownership)
    length, table = trained.sequence_length or 1, Table(trained.declared_space, trained.sequence_length)
    if any(
        view.axes == "T" and isinstance(table.space_of(view.part), spaces.Sequence) for view in plan_of(trained).views
    ):
        values = max(actions.choice_sizes, default=0)  # each further value may have an item
        length = max(length, values) if values > max(trained.actions.choice_sizes) else length
    task = Task(
        env.observation_space, actions, trained.masked, joint=False, max_sequence_length=length, bounded=trained.bounded
    )
    match_units(task, trained)
    task.recipe, task.agents = trained.recipe, env.roster.ids if isinstance(env, TeamEnv) else ()
    task.ranges.take(trained.ranges.to_data())
    return task


def _like_boxes(task: Task) -> dict[tuple[str, int], tuple[list[str], bool]]:
    """For each place of a Box in a row: its name in every row, and whether its first axis is the rows instead."""
    table, like = Table(task.declared_space, task.sequence_length), {}
    for part in dict.fromkeys(view.part for view in plan_of(task).views if view.axes):
        space: Any = table.space_of(part)
        inside = [name for name, _ in boxes(space, f"observation{part}" if part.startswith("[") else part)]
        each = len(inside) // (len(children_of(space)) or 1)
        for place in range(each):
            like[part, place] = inside[place::each], isinstance(space, spaces.Box)
    return like
