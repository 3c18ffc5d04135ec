"""Gymnasium environments that speak time steps. They change the API, so they go outside all Gymnasium wrappers."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from wrappers.errors import UsageError
from wrappers.timestep._batch import replace_rows, snapshot, zero_item
from wrappers.timestep._constructors import restart, termination, transition, truncation
from wrappers.timestep._record import StepType, TimeStep, time_step_spec
from wrappers.timestep._stream import TransitionStream


class TimeStepEnv:
    """An environment whose ``reset`` and ``step`` return a ``TimeStep``. A step after LAST starts the next episode.

    >>> env = TimeStepEnv(gym.make("CartPole-v1", max_episode_steps=2))
    >>> steps = [env.reset(seed=0), env.step(0), env.step(0), env.step(0)]
    >>> [StepType(step.step_type).name for step in steps]
    ['FIRST', 'MID', 'LAST', 'FIRST']
    """

    def __init__(self, env: gym.Env, reward_shape: tuple[int, ...] = ()) -> None:
        if not isinstance(env, gym.Env):
            raise UsageError(f"Expected a gymnasium.Env, got {type(env).__name__}. For a batch, use VectorTimeStepEnv.")
        self.env = env
        self.time_step_spec = time_step_spec(env.observation_space, env.action_space, reward_shape)
        self._reward_shape = self.time_step_spec.reward.shape
        self._ended = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> TimeStep:
        observation, info = self.env.reset(seed=seed, options=options)
        self._ended = False
        return restart(observation, self.env.action_space, reward_shape=self._reward_shape, env_info=info)

    def step(self, action: Any) -> TimeStep:
        if self._ended:
            return self.reset()
        prev_action = snapshot(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        _check_reward(reward, (), self._reward_shape)
        self._ended = bool(terminated or truncated)
        build: Any = termination if terminated else truncation if truncated else transition
        return build(observation, prev_action, snapshot(reward), reward_shape=self._reward_shape, env_info=info)

    def close(self) -> None:
        self.env.close()


class VectorTimeStepEnv:
    """A vector environment, in any autoreset mode, that speaks batched time steps.

    ``step`` returns two: what the actions led to, and what to act on next. They differ in rows that ended and
    restarted within the call, which are LAST in one and FIRST in the other.

    >>> envs = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=1)
    >>> envs = VectorTimeStepEnv(envs)
    >>> current = envs.reset(seed=0)
    >>> outcome, current = envs.step(np.array([0, 1]))
    >>> outcome.is_last(), current.is_first()
    (array([ True,  True]), array([ True,  True]))
    """

    def __init__(self, envs: VectorEnv, reward_shape: tuple[int, ...] = ()) -> None:
        self._stream = TransitionStream(envs)
        self.envs = envs
        self.time_step_spec = time_step_spec(envs.single_observation_space, envs.single_action_space, reward_shape)
        self._reward_shape = self.time_step_spec.reward.shape
        self._zero_action = zero_item(envs.single_action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> TimeStep:
        observation, info = self._stream.reset(seed=seed, options=options)
        # An observation such as Text has no arrays to read the batch size from, so a stand-in gives it.
        rows = np.empty(self.envs.num_envs)
        first = restart(rows, self.envs.single_action_space, True, reward_shape=self._reward_shape, env_info=info)
        return first._replace(observation=observation)

    def step(self, actions: Any) -> tuple[TimeStep, TimeStep]:
        step = self._stream.step(actions)
        _check_reward(step.reward, step.valid.shape, self._reward_shape)
        ended = step.terminated | step.truncated
        outcome = TimeStep(
            step_type=np.where(ended, StepType.LAST, StepType.MID).astype(np.int32),
            reward=step.reward.astype(np.float32),
            discount=(~step.terminated).astype(np.float32),
            observation=step.next_observation,
            prev_action=step.action,
            env_id=np.arange(len(ended), dtype=np.int32),
            env_info=step.info,
        )
        outcome = self._first_in(~step.valid, outcome)
        current = outcome._replace(observation=self._stream.observation, env_info=self._stream.info)
        return outcome, self._first_in(ended & ~self._stream.awaiting_reset, current)

    def close(self) -> None:
        self.envs.close()

    def _first_in(self, rows: np.ndarray, step: TimeStep) -> TimeStep:
        """``step``, with these rows turned into the start of an episode."""
        if not rows.any():
            return step
        step_type, reward, discount = snapshot(step[:3])
        step_type[rows], reward[rows], discount[rows] = StepType.FIRST, 0, 1
        zeros = [self._zero_action] * np.count_nonzero(rows)
        prev_action = replace_rows(self.envs.single_action_space, step.prev_action, rows, zeros)
        return step._replace(step_type=step_type, reward=reward, discount=discount, prev_action=prev_action)


def _check_reward(reward: Any, batch: tuple[int, ...], reward_shape: tuple[int, ...]) -> None:
    if (shape := tuple(np.shape(reward))[len(batch) :]) != reward_shape:
        raise UsageError(f"The environment's reward has shape {shape}, not {reward_shape}. Pass reward_shape={shape}.")
