"""Follows the mask of an environment, or of each copy in a vector environment, from step to step."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from wrappers.actions._columns import listed
from wrappers.actions._mask_forms import Mask, read_form
from wrappers.actions.layout import ActionLayout
from wrappers.errors import UsageError

KEY = "action_mask"
JOINT_MASKS = "wrappers.actions:ActionMaskInfo"
_WRAP_THE_COPIES = "Wrap each copy in ActionMaskInfo."
_MOST_KNOWN, _LONGEST_KNOWN = 64, 256  # masks that one copy remembers, and their entries


def find_mask(observation: Any, info: Mapping[str, Any] | None) -> Any:
    mask = None if info is None else info.get(KEY)
    if mask is not None or type(observation) is np.ndarray:  # the test for a Mapping is slow
        return mask
    return observation.get(KEY) if type(observation) is dict or isinstance(observation, Mapping) else None


def checked_mask(
    layout: ActionLayout, mask: Any, where: str = "", ended: bool = False, joint: bool = True
) -> np.ndarray:
    """A new bool array: [K] if `joint`, else the choices' rows side by side."""
    return _in_form(layout, _checked(layout, mask, where, ended), joint)


def _checked(layout: ActionLayout, mask: Any, where: str, ended: bool, from_method: bool = False) -> Mask:
    """It must allow something. When an episode has ended no action follows, so nothing need be allowed."""
    columns, for_whom = layout._columns, ""
    if not (ended and _is_empty(mask)):
        form = read_form(layout._structure, columns, mask, where, concatenated_first=from_method)
        has_any = np.logical_or.reduceat(form.flags, [0] if form.joint else columns.starts)
        if has_any.all():
            return form
        if len(has_any) > 1:
            for_whom = " for " + listed([columns.choices[index].name for index in np.flatnonzero(~has_any)])
    if not ended:
        raise UsageError(
            f"The action mask{where} allows nothing{for_whom}. Allow at least one value of every choice, such as one "
            "that waits, or end the episode there."
        )
    return Mask(np.ones(columns.sizes.sum(), dtype=bool), joint=False)


def _in_form(layout: ActionLayout, mask: Mask, joint: bool) -> np.ndarray:
    if joint:
        return mask.as_joint(layout._columns)
    rows = mask.as_rows(layout._columns)
    if not mask.equals_rows(rows, layout._columns):
        warnings.warn(
            "An action mask forbids combinations, but here each choice has its own mask, so most allowed combinations "
            f"may be left out too. To keep them all, train with --env-wrappers {JOINT_MASKS}, which gives every mask "
            "over the joint choices.",
            stacklevel=1,
        )
    return rows


class MaskTracker:
    """`mask` is the latest checked mask, or None for an environment that gives none.

    It is over the joint choices if `joint`. Without one given, that becomes true once a mask comes in that form.
    """

    def __init__(self, layout: ActionLayout, env: gym.Env, joint: bool | None = True) -> None:
        self.mask: np.ndarray | None = None
        self.joint, self._as_it_comes = bool(joint), joint is None
        self._layout, self._env = layout, env
        self._has_method = env.has_wrapper_attr("action_masks")
        self._episode = self._step = 0
        self._known: dict[Any, np.ndarray] = {}  # most tasks have few masks, and checking one costs more than a step

    def reset(self, observation: Any, info: dict[str, Any]) -> None:
        self._episode, self._step = self._episode + 1, 0
        self._update(find_mask(observation, info), terminated=False, ended=False)

    def step(self, observation: Any, info: dict[str, Any], terminated: bool, truncated: bool) -> None:
        self._step += 1
        mask = find_mask(observation, info)
        if mask is not None or self.mask is not None or self._has_method:
            self._update(mask, terminated, ended=terminated or truncated)

    def _update(self, mask: Any, terminated: bool, ended: bool) -> None:
        from_method = mask is None and self._has_method
        # sb3-contrib never calls the method in a terminal state, so one written for it may fail there.
        if from_method and not terminated:
            method = self._env.get_wrapper_attr("action_masks")
            if not callable(method):
                raise UsageError('action_masks must be a method. Make it one, or put the mask in info["action_mask"].')
            mask = method()
        if mask is None and self.mask is None:
            return
        key = _as_key(mask)
        if (known := self._known.get((key, from_method, self.joint))) is not None:
            self.mask = known.copy()
            return
        where = f" at {f'step {self._step}' if self._step else 'the reset'} of episode {self._episode}"
        is_first = (self._episode, self._step) == (1, 0)
        _require_steady(mask is not None, expected=is_first or self.mask is not None, ended=ended, where=where)
        form = _checked(self._layout, mask, where, ended, from_method)
        self.joint |= self._as_it_comes and form.joint
        self.mask = _in_form(self._layout, form, self.joint)
        if key and not ended and len(self._known) < _MOST_KNOWN and self.mask.size <= _LONGEST_KNOWN:
            self._known[key, from_method, self.joint] = self.mask.copy()


class VectorMaskTracker:
    """`masks` is the latest mask of each copy, or None for environments that give none.

    They are over the joint choices if `joint`, which becomes true once a mask comes in that form.
    """

    def __init__(self, layout: ActionLayout, envs: VectorEnv, joint: bool) -> None:
        self.masks: np.ndarray | None = None
        self.joint = joint
        self._layout, self._envs = layout, envs
        self._step = 0

    def reset(self, observations: Any, infos: dict[str, Any], copies: np.ndarray | None) -> None:
        """`copies` marks the ones that a partial reset chose."""
        batch = self._find(observations, infos)
        if batch is None and self.masks is None:
            if self._step == 0 and self._copies_have_the_method():
                raise UsageError(f"A vector adapter cannot call action_masks(). {_WRAP_THE_COPIES}")
            return
        for copy in range(self._envs.num_envs) if copies is None else np.flatnonzero(copies).tolist():
            self._update(copy, batch, infos, False, f"the reset after vector step {self._step}")

    def step(self, observations: Any, infos: dict[str, Any], terminated: np.ndarray, truncated: np.ndarray) -> None:
        self._step += 1
        batch = self._find(observations, infos)
        if batch is None and self.masks is None:
            return
        # In same-step mode these masks already belong to the next episodes.
        ended = (terminated | truncated) & (self._envs.metadata.get("autoreset_mode") is not AutoresetMode.SAME_STEP)
        for copy in range(self._envs.num_envs):
            self._update(copy, batch, infos, ended[copy], f"vector step {self._step}")

    def _find(self, observations: Any, infos: Any) -> Any:
        if not isinstance(infos, Mapping):
            raise UsageError("This adapter needs the infos as one dict. Apply DictInfoToList after it, not before.")
        batch = find_mask(observations, infos)
        if isinstance(batch, Mapping | tuple):
            raise UsageError(f"A vector adapter cannot read nested masks once they are batched. {_WRAP_THE_COPIES}")
        return None if batch is None or all(mask is None for mask in batch) else batch

    def _copies_have_the_method(self) -> bool:
        base = self._envs.unwrapped
        return isinstance(base, SyncVectorEnv | AsyncVectorEnv) and any(base.call("has_wrapper_attr", "action_masks"))

    def _update(self, copy: int, batch: Any, infos: dict[str, Any], ended: bool, moment: str) -> None:
        given = batch is not None and (f"_{KEY}" not in infos or infos[f"_{KEY}"][copy])
        mask, where = batch[copy] if given else None, f" in copy {copy} at {moment}"
        if mask is None and self.masks is None and self._step:
            return  # the copy that did give one is reported
        _require_steady(mask is not None, expected=self._step == 0 or self.masks is not None, ended=ended, where=where)
        form = _checked(self._layout, mask, where, ended)
        if form.joint and not self.joint:
            self.joint = True
            if self.masks is not None:
                self.masks = np.stack([Mask(rows, joint=False).as_joint(self._layout._columns) for rows in self.masks])
        flags = _in_form(self._layout, form, self.joint)
        if self.masks is None:
            self.masks = np.ones((self._envs.num_envs, len(flags)), dtype=bool)
        self.masks[copy] = flags


def _as_key(mask: Any) -> tuple[Any, ...] | None:
    """All that there is to a short array, or to a list of bools. Any other mask has no key."""
    if type(mask) is np.ndarray and mask.size <= _LONGEST_KNOWN and mask.dtype.kind in "biuf":
        return mask.dtype, mask.shape, mask.tobytes()
    return tuple(mask) if type(mask) is list and {bool, np.bool_}.issuperset(map(type, mask)) else None


def _is_empty(mask: Any) -> bool:
    if isinstance(mask, np.ndarray):
        return mask.size == 0
    return mask is None or (isinstance(mask, list | tuple) and not mask)


def _require_steady(given: bool, expected: bool, ended: bool, where: str) -> None:
    cure = "An environment with masks must give one from every reset and every step that does not end the episode."
    if given and not expected:
        raise UsageError(f"An action mask came{where}, but none came from the first reset. {cure}")
    if not given and not ended:
        raise UsageError(f"The action mask is missing{where}. {cure}")
