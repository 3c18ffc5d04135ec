"""How a program follows the runs that it starts, with no change to their scripts."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Validation:
    """`metrics` has `eval/return`, and any `eval/success` and values of `--log-info`."""

    global_step: int
    mean_return: float
    metrics: dict[str, float]
    run_dir: Path


class _Rehearsed(BaseException):
    pass


_WATCHERS: ContextVar[tuple[Callable[[Validation], object], ...]] = ContextVar("watchers", default=())
_REHEARSING = ContextVar("rehearsing", default=False)


@contextlib.contextmanager
def on_validation(watcher: Callable[[Validation], object]) -> Iterator[None]:
    """Runs in this block give `watcher` each validation. If it returns true, the run saves, is scored and ends."""
    token = _WATCHERS.set((*_WATCHERS.get(), watcher))
    try:
        yield
    finally:
        _WATCHERS.reset(token)


def tell_watchers(validation: Validation) -> bool:
    """Whether any of them wants the run to stop."""
    answers = [watcher(validation) for watcher in _WATCHERS.get()]
    return any(answers)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """A run in this block makes all its checks, and leaves the block before it writes or trains."""
    token = _REHEARSING.set(True)
    try:
        with contextlib.suppress(_Rehearsed):
            yield
    finally:
        _REHEARSING.reset(token)


def end_any_rehearsal() -> None:
    if _REHEARSING.get():
        raise _Rehearsed
