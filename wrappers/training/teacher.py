"""`--teacher`: the user's rule, from their own observation to their own action, as a policy that a script can call."""

import inspect
import traceback
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from wrappers.actions import ActionLayout
from wrappers.actions._mask_tracking import KEY, checked_mask
from wrappers.envs._names import find_callable, short_name
from wrappers.errors import UsageError
from wrappers.training.task.sequences import padded_space
from wrappers.training.task.task import Task

_ROUNDING = 1e-6  # of a bound's size: a rule that clips in float64 may pass a float32 bound by this much


class Teacher:
    """The rule that `module:function` or `path/to/file.py:function` names. A script finds it as `run.teacher`.

    `act(observation)` takes observation vectors [N, S] and gives canonical actions as `run.step` takes them: choices,
    [N, C] or joint ones [N] if `task.joint`, and parameters [N, P], with 0 in unused columns. The vectors may be any
    that the task gave, such as `run.envs.observation` or a replay's. Each is turned back into the user's own form, to
    the precision of float32. A rule with a parameter named `info` also gets `{"action_mask": flags}` there.

    A rule that raises, or leaves the action space or the mask, is refused with a `UsageError`.

    >>> task = Task(spaces.Box(-9, 9, (1,)), ActionLayout(spaces.Box(0, 10, (1,))))
    >>> Teacher("numpy:abs", task).act(np.array([[-7.5]]))
    (array([0]), array([[0.5]], dtype=float32))
    """

    def __init__(self, name: str, task: Task) -> None:
        self.name, self._task, self._rule = short_name(name), task, find_callable(name)
        try:
            self._takes_info = "info" in inspect.signature(self._rule).parameters
        except ValueError:  # a compiled function may have no signature
            self._takes_info = False

    def act(self, observation: np.ndarray, apart: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """With `apart`, the choices are [N, C] even if `task.joint`."""
        choices, parameters = map(np.array, zip(*map(self._act_once, observation), strict=True))
        return self._task.actions._columns.join(choices) if self._task.joint and not apart else choices, parameters

    def _act_once(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        task, layout = self._task, self._task.actions
        allowed = vector[task._num_readings :] > 0
        observation = _unflattened(task, vector, allowed)
        more = {"info": {KEY: allowed.copy()} if task.masked else {}} if self._takes_info else {}
        try:
            action = self._rule(observation, **more)
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[1:]
            where = f" at line {place[-1].lineno} of {place[-1].filename}" if place else ""
            form = (
                f" Its info is {more['info']!r:.200}, with the choices' flags in one array."
                if any(more.values())
                else ""
            )
            raise UsageError(
                f"The teacher {self.name} raised {error!r:.200}{where}, given {observation!r:.200}. Make it a function "
                f"that gives an action for any one observation, also in states to which it would not lead itself.{form}"
            ) from error
        try:
            choices, values = layout._structure.read(action)
        except (TypeError, ValueError) as error:
            raise self._refusal(action, observation, f"is not in {layout.space!s:.200}. {error!s:.300}") from None

        slots = layout._columns.slots(choices)
        used = np.append(values, 0.0)[slots]
        for slot in slots[is_outside(layout, slots, used)]:
            name, bounds = layout._structure.slot_names[slot], f"[{layout.low[slot]:g}, {layout.high[slot]:g}]"
            raise self._refusal(action, observation, f"has {name} = {values[slot]:g}, outside {bounds}.")
        if task.masked and (forbidden := self._forbidden(choices, allowed)):
            cure = 'A teacher with a parameter named info finds the mask in info["action_mask"].'
            raise self._refusal(action, observation, f"has {forbidden}, which the mask forbids. {cure}")
        return choices, layout._unscale(slots, used)

    def _forbidden(self, choices: np.ndarray, allowed: np.ndarray) -> str:
        columns = self._task.actions._columns
        if self._task.joint and len(choices) != 1:
            return "" if allowed[columns.join(choices)] else "a combination of choices"
        wrong = np.flatnonzero(~allowed[columns.starts + choices])[:3]
        return ", ".join(f"{columns.choices[i].name} = {choices[i] + columns.choices[i].start}" for i in wrong)

    def _refusal(self, action: Any, observation: Any, fault: str) -> UsageError:
        return UsageError(
            f"The teacher {self.name} gave the action {action!r:.200}, which {fault} "
            f"Correct it for the observation {observation!r:.200}."
        )


class Scored:
    """A teacher as the policy of an evaluation. It is not asked about copies that have played their share.

    Those rest on their last observation, at which no action is due and a rule may well fail.
    """

    def __init__(self, teacher: Teacher, episodes: int, may_replay: bool) -> None:
        self._teacher, self._episodes, self._may_replay = teacher, episodes, may_replay
        self._left = np.zeros(0, int)

    def reset(self, ended: torch.Tensor) -> None:
        if not len(self._left):
            self._left = np.bincount(np.arange(self._episodes) % len(ended))
        elif not self._may_replay:  # an episode that a failing copy lost does not count
            self._left -= ended.cpu().numpy()

    def __call__(self, observation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        playing = self._left > 0
        rows = (playing.cumsum() - 1).clip(min=0)  # a copy that rests is given a neighbour's action
        choices, parameters = self._teacher.act(observation.cpu().numpy()[playing])
        return torch.from_numpy(choices[rows]), torch.from_numpy(parameters[rows])


def is_outside(layout: ActionLayout, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where the values in these slots are NaN, or pass their bounds by more than rounding. The slot -1 holds 0."""
    low, high = layout._low[slots], layout._high[slots]
    slack = _ROUNDING * np.maximum(np.abs(low), np.abs(high))
    return ~((low - slack <= values) & (values <= high + slack))


def _unflattened(task: Task, vector: np.ndarray, allowed: np.ndarray) -> Any:
    """The inverse of `Task.flatten`."""
    readings = np.empty(task._num_readings, vector.dtype)
    readings[task._order] = vector[: task._num_readings]
    observation, space = _read(task._unpadded, readings, task._length), task.observation_space
    if isinstance(space, spaces.Dict) and KEY in space.spaces:
        observation[KEY] = _as_observed(task, space[KEY], allowed)
    return observation


def _read(space: spaces.Space, flat: np.ndarray, length: int) -> Any:
    """As Gymnasium's `unflatten`, but it undoes the padding of sequences to `length`, and keeps fractions."""

    def size(child: spaces.Space) -> int:
        return spaces.flatdim(padded_space(child, length) if length else child)

    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts, end = [], 0
        for child in space.values() if isinstance(space, spaces.Dict) else space:
            parts.append(_read(child, flat[end : (end := end + size(child))], length))
        return dict(zip(space, parts, strict=True)) if isinstance(space, spaces.Dict) else tuple(parts)
    if isinstance(space, spaces.OneOf):
        child = space.spaces[int(flat[0])]
        return np.int64(flat[0]), _read(child, flat[1 : 1 + size(child)], length)
    if isinstance(space, spaces.Sequence):
        item = space.feature_space
        items = tuple(_read(item, row[1:], length) for row in flat.reshape(length, -1) if row[0])
        if not space.stack:
            return items
        stacked: Any = create_empty_array(item, len(items))
        return concatenate(item, items, stacked) if items else stacked
    if isinstance(space, spaces.Box) and space.dtype.kind != "f" and (flat % 1).any():
        return flat.reshape(space.shape)
    return spaces.unflatten(space, flat)


def _as_observed(task: Task, space: spaces.Space, allowed: np.ndarray) -> Any:
    """A mask in the form that the observation space declares."""
    if spaces.flatdim(space) == len(allowed):
        mask = spaces.unflatten(space, allowed.astype(np.int8))
        if np.array_equal(checked_mask(task.actions, mask, joint=task.joint), allowed):
            return mask
    raise UsageError(
        f"A teacher cannot be shown an action_mask of the form {space!s:.200}. Give it one flag for each value of each "
        'choice, in the order of the action space, or move it to info["action_mask"].'
    )
