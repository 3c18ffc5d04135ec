"""Timing parts of a real training run."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock


@contextlib.contextmanager
def timed(owner: Any, name: str) -> Iterator[list[float]]:
    """Collect the CPU time of each call to a function while it is in real use."""
    times: list[float] = []
    function: Callable[..., Any] = getattr(owner, name)

    def with_timer(*args: Any, **kwargs: Any) -> Any:
        began = time.process_time()
        result = function(*args, **kwargs)
        times.append(time.process_time() - began)
        return result

    with mock.patch.object(owner, name, with_timer):
        yield times


def train_quietly(script: ModuleType, cuda: bool = False, **settings: Any) -> dict[str, Any]:
    """Train without validation or output, and leave nothing on disk."""
    settings |= {"cuda": cuda, "eval_frequency": 0, "stop_return": None, "eval_episodes": 1}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return script.train(script.Args(run_dir=folder, **settings))
