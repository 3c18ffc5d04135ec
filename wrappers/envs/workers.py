"""Environments in worker processes: Gymnasium's ``AsyncVectorEnv``, kept from hanging when a worker fails."""

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector.async_vector_env import AsyncState, AsyncVectorEnv

_SECONDS_TO_CLOSE = 30.0


class AsyncEnvs(AsyncVectorEnv):
    """An ``AsyncVectorEnv``, with the same arguments, that reports any exception and can always be closed.

    Gymnasium's class waits for ever on an exception that cannot be pickled, and in ``close`` after a worker has died.

    >>> envs = AsyncEnvs([partial(gym.make, "CartPole-v1")] * 2, autoreset_mode="SameStep")
    >>> envs.get_attr("gravity")
    (9.8, 9.8)
    >>> envs.close()
    """

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], **kwargs: Any) -> None:
        super().__init__([partial(_PortableErrors.around, env_fn) for env_fn in env_fns], **kwargs)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Ask each worker to close its environment, and end those still running after ``timeout`` (30 seconds)."""
        if not terminate:
            # No reply is awaited: after a failure, nothing says which workers still owe one.
            for pipe in filter(None, self.parent_pipes):
                with suppress(OSError):
                    pipe.send(("close", None))
            deadline = time.monotonic() + (_SECONDS_TO_CLOSE if timeout is None else timeout)
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
        self._state = AsyncState.DEFAULT
        super().close_extras(terminate=True)


class _PortableErrors(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Turn an exception that the parent process could not rebuild into a ``RuntimeError`` that names it."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    @classmethod
    def around(cls, env_fn: Callable[[], gym.Env]) -> gym.Env:
        return cls(env_fn())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return _call(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return _call(self.env.step, action)


def _call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception as error:
        if _is_portable(error):
            raise
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def _is_portable(error: Exception) -> bool:
    """Rehearse the journey: Gymnasium pickles the exception, then raises ``type(error)(error)`` in the parent."""
    try:
        type(error)(pickle.loads(pickle.dumps(error)))
    except Exception:
        return False
    return True
