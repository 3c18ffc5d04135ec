"""Finding out, before a run starts, whether the keys of `--log-info` and `--limit` ever come."""

import contextlib
import copy
import functools
import time
import warnings
from typing import Any, cast

from wrappers.envs.environments import Environments
from wrappers.envs.hosts import call_apart
from wrappers.envs.settings import workers_asked_for
from wrappers.envs.task import Task
from wrappers.errors import UsageError, listed
from wrappers.training.settings.args import RunArgs

_ENOUGH_STEPS, _MOST_STEPS, _MOST_SECONDS = 2000, 20_000, 10.0


def require_info_keys(args: RunArgs, task: Task) -> None:
    """Play one copy at random until all have come, which is usually one step."""
    in_a_worker = workers_asked_for(args.vectorization, args.num_workers) > 0
    seen, steps, may_end_later = call_apart(functools.partial(_look, args, task), in_a_worker)
    if not (missing := [key for key in args.log_info if key not in seen]):
        return
    found = f"{missing[0]!r} did not come in {steps:,} random steps. Their info had: {listed(seen, 20) or 'nothing'}."
    flag = "--limit" if missing[0] in args.limit else "--log-info"
    if not may_end_later:
        raise UsageError(
            f"{flag}: {found} Correct the name. If the value is rare or None, have the environment give 0 instead."
        )
    warnings.warn(f"{flag}: {found} It counts if it comes at the end of an episode.", stacklevel=1)


def _look(args: RunArgs, task: Task) -> tuple[list[str], int, bool]:
    """The keys that came, the steps that it took, and whether an episode's end is still to be seen."""
    args = copy.copy(args)
    args.vectorization, steps, ended = "sync", 0, False
    with contextlib.closing(Environments(args, task, 1)) as envs:
        envs.reset(args.seed)
        held = cast(Any, envs.copies).hosts[0].env
        seen, deadline = (held if task.is_batched else held.views[0]).info_keys, time.monotonic() + _MOST_SECONDS
        while not seen.issuperset(args.log_info) and steps < (_ENOUGH_STEPS if ended else _MOST_STEPS):
            steps, ended = steps + 1, bool(len(envs.step(*envs.random_actions())[1].returns)) or ended
            if time.monotonic() > deadline:
                break
        return sorted(map(str, seen)), steps, not ended and steps < _MOST_STEPS
