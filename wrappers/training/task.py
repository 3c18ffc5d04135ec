"""What a script knows of an environment: the layout of its actions, and its observations as one vector."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from wrappers.actions import ActionLayout, read_mask
from wrappers.errors import UsageError
from wrappers.training.space_data import space_from_data, space_to_data

_MASK_KEY = "action_mask"
_MAX_OBSERVATION_SIZE = 2**18

# From a batch of observation vectors to choices [N] and parameters [N, P].
BatchPolicy = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Task:
    """An environment's spaces as a script sees them.

    An observation of any form becomes one float32 vector, with `Discrete` parts one-hot. If the environment has masks,
    the vector ends with the mask: it is part of the state, and so it reaches replay and networks with no further work.

    >>> task = Task(spaces.Discrete(3), ActionLayout(spaces.Discrete(2)), masked=True)
    >>> task.flatten(1, mask=np.array([False, True]))
    array([0., 1., 0., 0., 1.], dtype=float32)
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        actions: ActionLayout,
        masked: bool = False,
        observation_range: ArrayLike | None = None,
    ) -> None:
        self.observation_space, self.actions, self.masked = observation_space, actions, masked
        self._observation_range = None if observation_range is None else np.asarray(observation_range).tolist()
        self._space_data = space_to_data(observation_space)
        self._readings = observation_space
        if isinstance(observation_space, spaces.Dict):
            self._readings = spaces.Dict([item for item in observation_space.items() if item[0] != _MASK_KEY])
        self._num_readings = spaces.flatdim(self._readings)
        self.observation_size = self._num_readings + (actions.num_choices if masked else 0)
        if not 0 < self.observation_size <= _MAX_OBSERVATION_SIZE:
            raise UsageError(
                f"An observation makes {self.observation_size:,} numbers, and the scripts take 1 to "
                f"{_MAX_OBSERVATION_SIZE:,}. Wrap the environment to change what it observes."
            )

    def flatten(self, observation: Any, mask: np.ndarray | None = None) -> np.ndarray:
        """One observation of the user's, and the checked mask that came with it, as a vector."""
        vector = np.empty(self.observation_size, np.float32)
        if self._num_readings:
            try:
                readings: Any = spaces.flatten(self._readings, observation)
                vector[: self._num_readings] = readings.reshape(self._num_readings)  # one number must not broadcast
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(
                    f"The observation {observation!r:.200} does not fit {self.observation_space!s:.200}. "
                    "Give one unbatched observation, in the form that the environment declares."
                ) from error
        if self.masked:
            vector[self._num_readings :] = mask
        return vector

    def allowed(self, observation: torch.Tensor) -> torch.Tensor | None:
        """The bool mask [..., K] inside unscaled observation vectors, or None if the environment has no masks."""
        return observation[..., self._num_readings :] > 0 if self.masked else None

    def observation_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's range: the environment's `metadata["observation_range"]` if it has one, else its space's."""
        low, high = np.zeros(self.observation_size), np.ones(self.observation_size)
        if self._num_readings:
            box: Any = spaces.flatten_space(self._readings)
            low[: self._num_readings], high[: self._num_readings] = self._observation_range or (box.low, box.high)
        return low, high

    def user_policy(self, policy: BatchPolicy) -> Callable[..., Any]:
        """Turn a script's policy into one that takes the user's own observation and gives their own action."""

        def act(observation: Any, info: Mapping[str, Any] | None = None) -> Any:
            mask = read_mask(self.actions, observation, info) if self.masked else None
            if self.masked and mask is None:
                raise UsageError(
                    "This policy was trained with action masks. Call policy(observation, info). If the masks come "
                    "from an action_masks() method, wrappers.actions.ActionMaskInfo(env) puts them in info."
                )
            choice, parameters = policy(torch.from_numpy(self.flatten(observation, mask))[None])
            return self.actions.decode(int(choice), parameters[0].numpy())

        return act

    def to_data(self) -> dict[str, Any]:
        return {
            "observation_space": self._space_data,
            "action_space": space_to_data(self.actions.space),
            "ownership": self.actions.ownership,
            "masked": self.masked,
            "observation_range": self._observation_range,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        actions = ActionLayout(space_from_data(data["action_space"]), data["ownership"])
        return cls(space_from_data(data["observation_space"]), actions, data["masked"], data["observation_range"])
