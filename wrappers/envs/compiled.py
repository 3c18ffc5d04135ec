"""A benchmark task's compiled batch, in place of separate copies."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from wrappers.actions import VectorCanonicalAction
from wrappers.actions.layout import decodable
from wrappers.envs.batch import INFO_KEYS, EnvBatch, Step
from wrappers.envs.make import find_spec, is_benchmark_task
from wrappers.envs.settings import EnvSettings
from wrappers.envs.task import Task
from wrappers.timestep import TransitionStream


def is_compiled(args: EnvSettings) -> bool:
    """Whether the copies will be one of our compiled batches, in which more copies cost next to nothing."""
    changed = args.env_wrappers or args.parameter_bounds or args.index_kwarg
    return args.vectorization == "auto" and not changed and is_benchmark_task(find_spec(args.env_id))


class CompiledBatch(EnvBatch):
    """An `EnvBatch` whose rows are always open, and all step."""

    def __init__(self, args: EnvSettings, task: Task, num_envs: int) -> None:
        limit = {} if args.max_episode_steps is None else {"max_episode_steps": args.max_episode_steps}
        kwargs: dict[str, Any] = args.env_kwargs | limit | {"autoreset_mode": AutoresetMode.SAME_STEP}
        kwargs.pop("disable_env_checker", None)  # an argument of gymnasium.make, not of the task
        envs = gym.make_vec(find_spec(args.env_id).id, num_envs, **kwargs)
        self._stream = TransitionStream(VectorCanonicalAction(envs, task.actions.ownership))
        self._keys, self._unsaid = (*INFO_KEYS, *args.log_info), np.full(num_envs, np.nan)

    def open(self, count: int) -> None:
        pass

    def reset(self, seed: int, count: int, group_size: int = 1, numbered: bool = False) -> None:
        self._stream.reset(seed=seed)
        self.observation = self._stream.observation

    def step(self, choice: np.ndarray, parameters: np.ndarray, episodes_left: np.ndarray | None = None) -> Step:
        new = self._stream.step((decodable(choice), parameters))
        self.observation = self._stream.observation
        info = {
            key: np.where(new.info[f"_{key}"], new.info[key], np.nan) if key in new.info else self._unsaid
            for key in self._keys
        }
        outcome = new.reward, new.next_observation, new.terminated, new.truncated, new.duration
        return Step(new.observation, choice, parameters, *outcome, info=info)

    def close(self, keep: int = 0) -> None:
        pass
