"""True transitions from a vector environment, whatever its autoreset mode."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from wrappers.errors import UsageError
from wrappers.timestep._batch import merge_infos, replace_rows, snapshot
from wrappers.timestep._duration import read_durations


class Transition(NamedTuple):
    """One step of every environment in a batch. Later steps never change these arrays."""

    observation: Any
    action: Any
    reward: np.ndarray
    next_observation: Any  # where an episode ended, its final observation
    terminated: np.ndarray
    truncated: np.ndarray
    duration: np.ndarray  # info["steps"] as a float, and 1 where it is not reported
    valid: np.ndarray  # false where NEXT_STEP autoreset spent the call on a reset
    info: dict[str, Any]  # the info that came with next_observation


class TransitionStream:
    """Step a vector environment and get what really happened in each row, in any autoreset mode.

    ``observation`` and ``info`` are what to act on next. In a row that has just restarted they come from the reset,
    while the returned transition still describes the end of the episode before.

    >>> import gymnasium as gym
    >>> envs = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=1)
    >>> stream = TransitionStream(envs)
    >>> observation, info = stream.reset(seed=0)
    >>> step = stream.step(np.array([0, 1]))
    >>> step.truncated
    array([ True,  True])
    >>> np.array_equal(step.next_observation, stream.observation)
    False
    """

    observation: Any
    info: dict[str, Any]
    awaiting_reset: np.ndarray  # rows that ended under NEXT_STEP: their next action will be ignored

    def __init__(self, envs: VectorEnv) -> None:
        if not isinstance(envs, VectorEnv):
            raise UsageError(
                f"Expected a vector environment, got {type(envs).__name__}. "
                "Build one with gymnasium.make_vec or gymnasium.vector.SyncVectorEnv."
            )
        self.envs = envs
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.awaiting_reset = np.zeros(envs.num_envs, dtype=bool)
        self._started = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Restart every environment, and return the new ``observation`` and ``info``."""
        if options and "reset_mask" in options:
            raise UsageError("Leave out reset_mask: rows whose episodes end are restarted for you.")
        base = self.envs.unwrapped
        if self.awaiting_reset.any() and isinstance(base, AsyncVectorEnv) and not base.shared_memory:
            raise UsageError(
                "AsyncVectorEnv(shared_memory=False) would swallow the next action after this reset, because an "
                "episode has just ended. Keep shared_memory=True, or use SAME_STEP autoreset."
            )
        self.observation, self.info = snapshot(self.envs.reset(seed=seed, options=options))
        self.awaiting_reset = np.zeros_like(self.awaiting_reset)
        self._started = True
        return self.observation, self.info

    def step(self, actions: Any) -> Transition:
        """Send one action to each environment, and restart those whose episodes end."""
        if not self._started:
            raise ResetNeeded("Call reset() before step().")
        observation, action, valid = self.observation, snapshot(actions), ~self.awaiting_reset
        next_observation, reward, terminated, truncated, info = self.envs.step(actions)
        self.observation, self.info = next_observation, info = snapshot(next_observation), snapshot(info)
        reward, terminated, truncated = np.array(reward), np.array(terminated, bool), np.array(truncated, bool)

        ended = terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            self.awaiting_reset = ended
        elif self._mode is AutoresetMode.SAME_STEP:
            next_observation, info = self._take_endings(ended)
        elif ended.any():
            self._restart(ended)

        duration = read_durations(info, len(ended))
        return Transition(observation, action, reward, next_observation, terminated, truncated, duration, valid, info)

    def _take_endings(self, ended: np.ndarray) -> tuple[Any, dict[str, Any]]:
        """SAME_STEP shows the reset in ended rows, and tucks the step's own observation and info into ``info``."""
        final_observation, final_info = self.info.pop("final_obs", None), self.info.pop("final_info", {})
        self.info.pop("_final_obs", None)
        self.info.pop("_final_info", None)
        if not np.count_nonzero(ended):  # several times quicker than any() on a small batch
            return self.observation, self.info
        if final_observation is None:
            raise UsageError(
                'An episode ended without info["final_obs"], which SAME_STEP autoreset must give. '
                'Add it, or correct the environment\'s metadata["autoreset_mode"].'
            )
        if isinstance(self.info.get("episode"), dict) and "episode" not in final_info:
            # The vector RecordEpisodeStatistics writes beside the reset's info, but about the episode that ended.
            final_info |= {key: self.info.pop(key) for key in ("episode", "_episode") if key in self.info}

        finals = final_observation.compress(ended, axis=0)
        items = finals.tolist() if finals.dtype == object else finals
        return (
            replace_rows(self.envs.single_observation_space, self.observation, ended, items),
            merge_infos((self.info, ~ended), (final_info, ended)),
        )

    def _restart(self, ended: np.ndarray) -> None:
        """DISABLED leaves the resets to us, and their info covers only the rows that were reset."""
        observation, info = snapshot(self.envs.reset(options={"reset_mask": ended}))
        self.observation, self.info = observation, merge_infos((self.info, ~ended), (info, ended))
