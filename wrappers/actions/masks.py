"""Action masks: whatever form and source an environment uses, the result is one bool for each joint choice."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from wrappers.actions._mask_tracking import KEY, MaskTracker, checked_mask, find_mask
from wrappers.actions._ownership import Ownership
from wrappers.actions.layout import ActionLayout


def read_mask(layout: ActionLayout, observation: Any, info: Mapping[str, Any] | None) -> np.ndarray | None:
    """The allowed joint choices, bool [K], from `info["action_mask"]` or else that key of a Dict observation.

    Returns None if neither is there.

    Example:
        >>> layout = ActionLayout(gym.spaces.MultiDiscrete([2, 3]))
        >>> read_mask(layout, None, {"action_mask": ([0, 1], [1, 0, 1])})
        array([False, False, False,  True, False,  True])
    """
    mask = find_mask(observation, info)
    return None if mask is None else checked_mask(layout, mask)


class ActionMaskInfo(gym.Wrapper, RecordConstructorArgs):
    """Puts the checked joint mask, bool [K], in `info["action_mask"]` on every reset and step.

    The mask comes from the first of `info["action_mask"]`, that key of a Dict observation, and an `action_masks()`
    method. An environment with none of them is left as it is. Apply this wrapper before any action adapter.

    Example:
        >>> env = ActionMaskInfo(gym.make("Taxi-v4"))
        >>> env.reset(seed=0)[1]["action_mask"]
        array([ True,  True, False, False, False, False])
    """

    def __init__(self, env: gym.Env, ownership: Ownership | None = None) -> None:
        RecordConstructorArgs.__init__(self, ownership=ownership)
        gym.Wrapper.__init__(self, env)
        self.layout = ActionLayout(env.action_space, ownership)
        self._tracker = MaskTracker(self.layout, env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._tracker.reset(observation, info)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._tracker.step(observation, info, terminated, truncated)
        return observation, reward, terminated, truncated, self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if self._tracker.mask is None else {**info, KEY: self._tracker.mask}
