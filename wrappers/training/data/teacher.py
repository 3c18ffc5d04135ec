"""`--teacher` and `--baseline`: the user's rule, from their own observation to their own action, as a policy."""

import inspect
import traceback
from typing import Any

import numpy as np
import torch

from wrappers.actions.bounds import KEY as BOUNDS_KEY
from wrappers.actions.mask_forms import Mask
from wrappers.actions.mask_tracking import KEY
from wrappers.envs.names import find_callable, short_name
from wrappers.envs.surroundings import OwnFolder
from wrappers.envs.task import Task
from wrappers.errors import UsageError


class Teacher:
    """The rule that `module:function` or `path/to/file.py:function` names. A script finds it as `run.teacher`.

    `act(observation)` takes observation vectors [N, S] and gives canonical actions as `run.step` takes them: choices,
    [N, C] or joint ones [N] if `task.joint`, and parameters [N, P], with 0 in unused columns. The vectors may be any
    that the task gave, such as `run.envs.observation` or a replay's. Each is turned back into the user's own form, to
    the precision of float32. A rule with a parameter named `info` also gets `{"action_mask": flags}` there, and any
    `action_bounds`.

    A rule that raises, or leaves the action space, the mask or the bounds, is refused with a `UsageError`.

    >>> from gymnasium import spaces
    >>> from wrappers.actions import ActionLayout
    >>> task = Task(spaces.Box(-9, 9, (1,)), ActionLayout(spaces.Box(0, 10, (1,))))
    >>> Teacher("numpy:abs", task).act(np.array([[-7.5]]))
    (array([0]), array([[0.5]], dtype=float32))
    """

    def __init__(self, name: str, task: Task, role: str = "teacher") -> None:
        self.name, self.role, self._task, self._rule = short_name(name), role, task, find_callable(name)
        self._folder = OwnFolder()
        try:
            self._takes_info = "info" in inspect.signature(self._rule).parameters
        except ValueError:  # a compiled function may have no signature
            self._takes_info = False

    def act(self, observation: np.ndarray, apart: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """With `apart`, the choices are [N, C] even if `task.joint`."""
        choices, parameters = map(np.array, zip(*map(self._act_once, observation), strict=True))
        return self._task.actions.columns.join(choices) if self._task.joint and not apart else choices, parameters

    def _act_once(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        task, layout = self._task, self._task.actions
        allowed = task.mask_in(vector)
        observation, bounds = task.unflatten(vector), task.bounds_in(vector)
        info = {KEY: allowed.reshape(layout.choice_sizes if task.dependent else -1).copy()} if task.masked else {}
        if task.action_bounds and bounds is not None:
            info[BOUNDS_KEY] = task.action_bounds.as_info(bounds, task.bounds_by_name)
        if task.roster:
            rows = Mask(allowed, task.joint).as_rows(layout.columns) if task.masked else None
            observation, info = task.roster.shown(observation, rows, bounds)
        more = {"info": info} if self._takes_info else {}
        try:
            with self._folder:
                action = self._rule(observation, **more)
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[1:]
            where = f" at line {place[-1].lineno} of {place[-1].filename}" if place else ""
            flags = ", with the choices' flags in one array" * task.masked
            form = f" Its info is {info!r:.200}{flags}." if any(more.values()) else ""
            raise UsageError(
                f"The {self.role} {self.name} raised {error!r:.200}{where}, given {observation!r:.200}. Make it "
                f"give an action for any one observation, also in states to which it would not lead itself.{form}"
            ) from error
        try:
            choices, values = layout.structure.read(task.roster.action(action, observation) if task.roster else action)
        except (TypeError, ValueError) as error:
            raise self._refusal(action, observation, f"is not in {layout.space!s:.200}. {error!s:.300}") from None

        slots = layout.columns.slots(choices)
        used = np.append(values, 0.0)[slots]
        for slot in slots[layout.scale.is_outside(slots, used, bounds)]:
            low, high = (layout.low[slot], layout.high[slot]) if bounds is None else bounds[:, slot]
            fault = f"has {layout.structure.slot_names[slot]} = {values[slot]:g}, outside [{low:g}, {high:g}]."
            cure = f' A rule with a parameter named info finds those bounds in info["{BOUNDS_KEY}"].' * task.bounded
            raise self._refusal(action, observation, fault + cure)
        if task.masked and (forbidden := self._forbidden(choices, allowed)):
            cure = 'A rule with a parameter named info finds the mask in info["action_mask"].'
            raise self._refusal(action, observation, f"has {forbidden}, which the mask forbids. {cure}")
        return choices, layout.scale.from_units(slots, used, bounds)

    def _forbidden(self, choices: np.ndarray, allowed: np.ndarray) -> str:
        columns = self._task.actions.columns
        if self._task.joint_mask and len(choices) != 1:
            return "" if allowed[columns.join(choices)] else "a combination of choices"
        wrong = np.flatnonzero(~allowed[columns.starts + choices])[:3]
        return ", ".join(f"{columns.choices[i].name} = {choices[i] + columns.choices[i].start}" for i in wrong)

    def _refusal(self, action: Any, observation: Any, fault: str) -> UsageError:
        return UsageError(
            f"The {self.role} {self.name} gave the action {action!r:.200}, which {fault} "
            f"Correct it for the observation {observation!r:.200}."
        )


class Scored:
    """A teacher as the policy of an evaluation. It is not asked about copies that have played their share.

    Those rest on their last observation, at which no action is due and a rule may well fail.
    """

    def __init__(self, teacher: Teacher, episodes: int, may_replay: bool) -> None:
        self._teacher, self._episodes = teacher, episodes
        self._may_replay = may_replay or teacher._task.is_batched  # whose rows lose steps, and never show a last one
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
