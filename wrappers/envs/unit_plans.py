"""Deciding from the shapes of a task's spaces how many like units it has, and whether they pick among like things."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from wrappers.actions import ActionLayout
from wrappers.actions.structure import Structure
from wrappers.envs.task import Task
from wrappers.errors import UsageError
from wrappers.observations.parts import Part, parts_of, places_of, possible_counts
from wrappers.observations.table import Table, View

CURE = "Use algos/ppo.py, which takes any space."
_MANY_UNITS = 4


class Plan(NamedTuple):
    """How a task is read. A run saves it, so that other numbers of units and things are read in the same way."""

    units: int
    pick: int | None  # which of a unit's choices is among things
    views: list[View]
    trained_units: int
    trained_values: int = 0
    numbered: bool = False  # whether a network may learn what sets a unit apart, beyond its readings
    roles: bool = False  # whether it may also learn a role for each, as the agents of a team may need

    @property
    def extras(self) -> int:
        return max(view.before + view.after for view in self.views)

    def to_data(self) -> dict[str, Any]:
        return self._asdict() | {"views": [list(view) for view in self.views]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        return cls(**data)._replace(views=[View(*view) for view in data["views"]])


class UnitActions:
    """Where each unit's choices [U, C], logits [U, L] and parameters [U, V or 1, D] stand in the task's action.

    The choice that picks a thing comes first. If each of its values owns parameters that no other does, then those of
    the value that is picked are the unit's first ones, so that their number does not grow with the things.
    """

    def __init__(self, layout: ActionLayout, count: int, pick: int | None) -> None:
        self.parts = list(parts_of(layout.space, count)) if count > 1 else [Part("", layout.space, True)]
        choices, self.common_choices = places_of(self.parts, count, lambda space: len(Structure(space).choices))
        slots, self.common_slots = places_of(self.parts, count, lambda space: len(Structure(space).slot_names))
        self.choices = choices if pick is None else np.column_stack([choices[:, pick], np.delete(choices, pick, 1)])
        self.sizes, self.common_sizes = (
            tuple(layout.choice_sizes[index] for index in each) for each in (self.choices[0], self.common_choices)
        )

        def logits(choices: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
            starts = layout.columns.starts[choices]
            return starts.repeat(sizes, axis=-1) + np.array([value for size in sizes for value in range(size)], int)

        self.logits, self.common_logits = (
            logits(self.choices, self.sizes),
            logits(self.common_choices, self.common_sizes),
        )
        self.slots = slots[:, None]
        if pick is not None and len({layout.choice_slots[index].shape for index in self.choices[:, 0]}) == 1:
            owned = np.stack([layout.choice_slots[index] for index in self.choices[:, 0]])  # [U, V, width]
            private, rest = owned[owned >= 0], ~np.isin(slots, owned)
            if 0 < len(private) == len(set(private)) == (~rest).sum() and (rest == rest[0]).all():
                self.slots = np.concatenate([owned, self.slots[:, :, rest[0]].repeat(owned.shape[1], axis=1)], axis=2)


def possible_counts_of(actions: Any) -> list[int]:
    """Each number of like units that explains some of an action space, likeliest first."""
    counts = (count for count in dict.fromkeys(possible_counts(actions)) if count > 1)
    return [count for count in counts if any(part.is_own for part in parts_of(actions, count))]


def plan_of(task: Task) -> Plan:
    """The one that was settled for the task. Without one, all of its action is the units', and there are no things."""
    if task.unit_plan:
        return Plan.from_data(task.unit_plan)
    table, space = Table(task.declared_space, task.sequence_length), task.actions.space
    counts = [count for count in possible_counts_of(space) if all(part.is_own for part in parts_of(space, count))]
    plans = (Plan(count, None, table.plain_views(count, task.common_readings), count) for count in counts)
    return _best(task, table, plans)


def plan_with_things(task: Task) -> Plan:
    """The plan that explains most of the observation. A team's units are its agents."""
    table, agents = Table(task.declared_space, task.sequence_length), len(task.agents)
    for kind, space in [("action", task.actions.space), ("observation", task.observation_space)] * (agents > 1):
        if next(parts_of(space, agents)).space is not space:
            raise UsageError(f"The team's agents have unlike {kind} spaces, so they cannot share a network. {CURE}")

    def plans() -> Iterator[Plan]:
        for count in [agents] if agents > 1 else [*possible_counts_of(task.actions.space), 1]:
            sizes = UnitActions(task.actions, count, None).sizes
            for size in dict.fromkeys(sizes):
                views = table.views(count, size)
                if any("T" in view.axes for view in views):
                    yield Plan(count, sizes.index(size), views, count, size, numbered=True)
            yield Plan(count, None, table.views(count, 0), count, numbered=True)

    return _best(task, table, plans())._replace(roles=agents > 1)


def _best(task: Task, table: Table, plans: Iterator[Plan]) -> Plan:
    """Of plans that explain as much, the first whose units make some of the choices."""

    def merit(plan: Plan) -> tuple[int, int]:
        places = table.places(plan.views, plan.units, plan.trained_values)
        explained = np.concatenate([places[kind].ravel() for kind in ("own", "things", "pairs")])
        actions = UnitActions(task.actions, plan.units, None)
        return len(np.unique(explained[explained >= 0])), bool(actions.sizes) or not actions.common_sizes

    if best := max((plan for plan in plans if any(view.axes for view in plan.views)), key=merit, default=None):
        return best
    raise UsageError(
        f"There are no like units, and no like things to pick among, in the actions {task.actions.space!s:.200} with "
        f"the observations {task.observation_space!s:.200}. Units need a first axis of one length in both, and things "
        f"a row of the observation for each value of a choice. {CURE}"
    )


def advice_on_units(task: Task) -> str | None:
    """For a user of ppo.py, if the task plainly has like units or things."""
    if task.image_shapes or (task.masked and task.joint_mask and len(task.actions.choice_sizes) > 1):
        return None
    try:
        plan = plan_with_things(task)
    except UsageError:
        return None
    # One plain vector is no sign: a robot's readings may be as many as its joints, or its moves, by chance.
    if (shape := task.declared_space.shape) is not None and len(shape) < 2:
        return None
    things = plan.trained_values - plan.extras
    has_things = things >= 3 and any("T" in view.axes and not _is_unsure(view, plan) for view in plan.views)
    if plan.units < (2 if task.agents else _MANY_UNITS) and not has_things:
        return None
    found = [f"{plan.units:,} like units"] * (plan.units > 1) + [f"a choice among {things:,} like things"] * has_things
    return (
        f"This looks like {' and '.join(found)}. If so, use algos/ppo_units.py with the same environment: it shares "
        "one network among them, which can learn far better."
    )


def _is_unsure(view: View, plan: Plan) -> bool:
    return view.axes == "T" and any(other.part == view.part and not other.axes for other in plan.views)
