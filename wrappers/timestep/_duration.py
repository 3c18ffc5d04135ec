"""How long an action lasted, as an environment reports it in ``info["steps"]``."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from wrappers.errors import UsageError


class FloatDuration(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Make ``info["steps"]`` a float. Put it on each copy of a vector environment.

    Gymnasium gives a batched info the dtype of the first copy's value, so durations 1 and 2.5 would become 1 and 2.

    >>> class Wait(gym.Env):
    ...     def step(self, action):
    ...         return 0, 0.0, False, False, {"steps": 3}
    >>> FloatDuration(Wait()).step(0)[-1]
    {'steps': 3.0}
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # A reset's info is batched with the other copies' steps, so it can set the dtype too.
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, _with_float_duration(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, _with_float_duration(info)


def read_durations(info: dict[str, Any], num_envs: int) -> np.ndarray:
    """The duration in each row of a batched info, and 1 where there is none."""
    if "steps" not in info:
        return np.ones(num_envs)
    try:
        steps = np.asarray(info["steps"], dtype=np.float64).reshape(num_envs)
    except (TypeError, ValueError):
        raise _bad_duration(repr(info["steps"])) from None
    durations = np.where(info.get("_steps", True), steps, 1.0)
    legal = (durations >= 0) & (durations < np.inf)
    if np.count_nonzero(legal) < num_envs:
        row = legal.argmin()
        raise _bad_duration(f"{durations[row]} in environment {row}")
    return durations


def _with_float_duration(info: dict[str, Any]) -> dict[str, Any]:
    if "steps" not in info:
        return info
    try:
        return {**info, "steps": float(info["steps"])}
    except (TypeError, ValueError):
        raise _bad_duration(repr(info["steps"])) from None


def _bad_duration(found: str) -> UsageError:
    return UsageError(
        f'info["steps"] is how long the action lasted: one finite number, 0 or more. Got {found}. '
        "Correct it, or rename the key if it means something else."
    )
