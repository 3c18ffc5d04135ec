"""The time-step record and the spaces that describe it."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from wrappers.errors import UsageError


class StepType(IntEnum):
    """Where in its episode a time step lies."""

    FIRST = 0
    MID = 1
    LAST = 2


class TimeStep(NamedTuple):
    """An observation, with the action and reward that led to it. Fields are NumPy or torch, batched or not.

    >>> from wrappers.timestep import termination
    >>> step = termination(observation=np.zeros((2, 4)), prev_action=np.array([0, 1]), reward=np.ones(2))
    >>> step.is_last(), step.discount
    (array([ True,  True]), array([0., 0.], dtype=float32))
    """

    step_type: Any
    reward: Any  # earned by prev_action
    discount: Any  # multiplies the value of this observation; gamma is not included
    observation: Any
    prev_action: Any
    env_id: Any
    env_info: Any

    def is_first(self) -> Any:
        return self.step_type == StepType.FIRST

    def is_mid(self) -> Any:
        return self.step_type == StepType.MID

    def is_last(self) -> Any:
        return self.step_type == StepType.LAST


def time_step_spec(observation_space: Space, action_space: Space, reward_shape: tuple[int, ...] = ()) -> TimeStep:
    """The space of each field of an unbatched time step.

    >>> time_step_spec(spaces.Box(0, 1), spaces.Discrete(2)).discount
    Box(0.0, 1.0, (), float32)
    """
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if not isinstance(space, Space):
            raise TypeError(f"{name} must be a Gymnasium space, got {type(space).__name__}.")
    ids = np.iinfo(np.int32)
    return TimeStep(
        step_type=spaces.Discrete(len(StepType), dtype=np.int32),
        reward=spaces.Box(-np.inf, np.inf, checked_reward_shape(reward_shape)),
        discount=spaces.Box(0, 1, ()),
        observation=observation_space,
        prev_action=action_space,
        env_id=spaces.Box(ids.min, ids.max, (), np.int32),
        env_info=spaces.Dict(),
    )


def checked_reward_shape(reward_shape: tuple[int, ...]) -> tuple[int, ...]:
    match reward_shape:
        case []:
            return ()
        case [int() | np.integer() as size] if size > 0:
            return (int(size),)
    raise UsageError(f"reward_shape must be () for one reward or (k,) for k rewards, got {reward_shape!r}.")
