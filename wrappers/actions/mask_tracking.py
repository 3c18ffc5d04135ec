"""Follows the mask of an environment, or of each copy in a vector environment, from step to step."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from wrappers.actions.layout import ActionLayout
from wrappers.actions.mask_forms import Mask, read_form
from wrappers.errors import UsageError, listed

KEY = "action_mask"
_WRAP_THE_COPIES = "Wrap each copy in ActionMaskInfo."
_MOST_KNOWN, _LONGEST_KNOWN = 64, 256  # masks that one copy remembers, and their entries


class CombinationsError(UsageError):
    """A mask forbids combinations of choices, where a row for each choice is needed."""


def find_mask(observation: Any, info: Mapping[str, Any] | None, inner: bool = True) -> Any:
    """From `info`, or else from the observation. With `inner`, also from its parts, such as each unit's own."""
    mask = None if info is None else info.get(KEY)
    if mask is not None or type(observation) is np.ndarray:  # the test for a Mapping is slow
        return mask
    if inner:
        return _gathered(observation)
    return observation.get(KEY) if type(observation) is dict or isinstance(observation, Mapping) else None


def has_mask(space: gym.Space) -> bool:
    """Whether an observation space declares a mask, at any depth."""
    if isinstance(space, gym.spaces.Dict):
        return KEY in space.spaces or any(map(has_mask, space.values()))
    if isinstance(space, gym.spaces.Sequence):
        return has_mask(space.feature_space)
    return isinstance(space, gym.spaces.Tuple | gym.spaces.OneOf) and any(map(has_mask, space.spaces))


def _gathered(part: Any) -> Any:
    """The masks in a part of an observation, nested as they lie there. A container of only one of them falls away."""
    if isinstance(part, Mapping) and KEY in part:
        return part[KEY]
    if not isinstance(part, Mapping | tuple | list):
        return None
    children = part.items() if isinstance(part, Mapping) else enumerate(part)
    masks = {key: mask for key, child in children if (mask := _gathered(child)) is not None}
    if len(masks) < 2:
        return next(iter(masks.values()), None)
    return masks if isinstance(part, Mapping) else tuple(masks.values())


def checked_mask(
    layout: ActionLayout, mask: Any, where: str = "", ended: bool = False, joint: bool = True, is_new: bool = False
) -> np.ndarray:
    """A new bool array: [K] if `joint`, else the choices' rows side by side.

    `is_new` says that no earlier mask of the environment has shown which form it writes.
    """
    form = _checked(layout, mask, where, ended, joint and not is_new, concatenated_first=not (joint or is_new))
    return _in_form(layout, form, joint, where, ended)


def _checked(
    layout: ActionLayout, mask: Any, where: str, ended: bool, axes_first: bool, concatenated_first: bool = False
) -> Mask:
    """It must allow something. When an episode has ended no action follows, so nothing need be allowed."""
    columns, for_whom = layout.columns, ""
    if not (ended and _is_empty(mask)):
        form = read_form(layout.structure, columns, mask, where, concatenated_first, axes_first)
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


def _in_form(layout: ActionLayout, mask: Mask, joint: bool, where: str, ended: bool) -> np.ndarray:
    if joint:
        return mask.as_joint(layout.columns)
    rows = mask.as_rows(layout.columns)
    if not (ended or mask.equals_rows(rows, layout.columns)):
        raise CombinationsError(
            f"The action mask{where} forbids combinations, which choices with a mask each cannot obey. Give every mask "
            "over the combinations, from the first reset on, as in a new run with --env-wrappers "
            "wrappers.actions:ActionMaskInfo."
        )
    return rows


class MaskTracker:
    """`mask` is the latest checked mask, or None for an environment that gives none, or that has no choices.

    It is over the joint choices if `joint`. Without one given, that becomes true once a mask comes in that form.
    `masked` is what an earlier reading of the environment found, if there was one.
    """

    def __init__(
        self, layout: ActionLayout, env: gym.Env, joint: bool | None = True, masked: bool | None = None
    ) -> None:
        self.mask: np.ndarray | None = None
        self.has_axes = False  # whether one has come with an axis for each choice
        self.joint, self._as_it_comes = bool(joint), joint is None
        self._axes_first = bool(masked) and joint is not False
        self._is_ignored = not (layout.choice_sizes or masked)
        self._inner = masked is not False and has_mask(env.observation_space)
        self._layout, self._env = layout, env
        self._has_method = env.has_wrapper_attr("action_masks")
        self._episode = self._step = 0
        self._known: dict[Any, np.ndarray] = {}  # most tasks have few masks, and checking one costs more than a step

    def reset(self, observation: Any, info: dict[str, Any]) -> None:
        self._episode, self._step = self._episode + 1, 0
        self._update(observation, info, terminated=False, ended=False)

    def step(self, observation: Any, info: dict[str, Any], terminated: bool, truncated: bool) -> None:
        self._step += 1
        is_bare = type(observation) is np.ndarray or (type(observation) is dict and KEY not in observation)
        if self.mask is not None or not is_bare or self._inner or self._has_method or (info and KEY in info):
            self._update(observation, info, terminated, ended=terminated or truncated)

    def _update(self, observation: Any, info: dict[str, Any], terminated: bool, ended: bool) -> None:
        if self._is_ignored:
            return
        mask = find_mask(observation, info, inner=self._inner and not self._has_method)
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
        form = _checked(self._layout, mask, where, ended, self._axes_first or self.has_axes, from_method)
        self.has_axes |= form.has_axes
        self.joint |= self._as_it_comes and form.joint
        self.mask = _in_form(self._layout, form, self.joint, where, ended)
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
        self._step, self._axes_first = 0, False
        self._inner = has_mask(envs.single_observation_space)

    def reset(self, observations: Any, infos: dict[str, Any], copies: np.ndarray | None) -> None:
        """`copies` marks the ones that a partial reset chose."""
        batch = self._find(observations, infos)
        if batch is None and self.masks is None:
            if self._step == 0 and self._layout.choice_sizes and self._copies_have_the_method():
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
        batch = find_mask(observations, infos, self._inner) if self._layout.choice_sizes else None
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
        form = _checked(self._layout, mask, where, ended, self._axes_first)
        self._axes_first |= form.has_axes
        if form.joint and not self.joint:
            self.joint = True
            if self.masks is not None:
                self.masks = np.stack([Mask(rows, joint=False).as_joint(self._layout.columns) for rows in self.masks])
        flags = _in_form(self._layout, form, self.joint, where, ended)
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
