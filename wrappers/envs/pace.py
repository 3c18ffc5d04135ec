"""`--vectorization auto`: whether copies are slow enough to gain from more processes, and whether they may move.

Only the timing differs from launch to launch. Copies move as they are, in a fork, and only if nothing shows that they
reach each other or anything outside. So they play on just as they would have in one process.
"""

import contextlib
import functools
import io
import logging
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from wrappers.console import say
from wrappers.cores import available_cores
from wrappers.envs.hosts import call_apart
from wrappers.envs.recipe import Recipe
from wrappers.envs.shard import Failures, Shard
from wrappers.envs.sharing import Shared, TiedError
from wrappers.memory import available_memory

_SECONDS_FOR_A_PROCESS = 0.001  # of each step; a message there and back costs up to a tenth of that
_SECONDS_BEFORE_A_MOVE = 0.25  # of stepping, which is about what the move costs
_STEPS_TIMED, _STEPS_WATCHED = 4, 16
_OUTSIDE = "socket.", "subprocess.", "sqlite3.", "os.system", "os.posix_spawn", "os.fork", "os.mkdir", "os.rename"
_REACHED: dict[int, list[str]] = {}  # what each thread that is being watched has done outside the process


def may_fork() -> bool:
    """Elsewhere than on Linux, the system's own libraries do not survive a fork."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


class Pace:
    """Times a shard's steps and watches slow ones to the end of an episode. Then it may set `processes`."""

    def __init__(self, recipe: Recipe, speaks: bool) -> None:
        self.processes = 0
        self._recipe, self._speaks = recipe, speaks
        self._steps, self._next_look = 0, _STEPS_TIMED
        self._seconds = self._on_other_threads = 0.0
        self._quickest, self._keeps_files = math.inf, False  # the quickest of some steps is the least swayed by load

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        before = _handles()
        yield
        self._keeps_files |= _handles() > before

    def watch(self, shard: Shard, action: Any) -> tuple[Failures, Failures]:
        """The shard's step."""
        self._steps += 1
        alone = None
        if shard.shared and self._is_due(shard):
            with self._staying_if_tied(shard):
                shard.shared.require_unchanged()
                alone = self._rehearse(shard, action)
        if shard.shared:
            return self._watch_closely(shard, action, alone)
        began = time.perf_counter()
        answer = shard.step(action)
        self._seconds += (seconds := time.perf_counter() - began)
        self._quickest = min(seconds, self._quickest)
        if self._steps == self._next_look:
            self._wanted = self._worthwhile(shard)
            if self._wanted > 1:
                self._begin_watching(shard)
            else:
                self._next_look, self._quickest = 2 * self._steps, math.inf
        return answer

    def _worthwhile(self, shard: Shard) -> int:
        if (most := min(int(self._quickest / _SECONDS_FOR_A_PROCESS), len(shard.views))) < 2:
            return 1
        forks = available_memory() // psutil.Process().memory_info().rss  # each may come to copy all that we hold
        return min(most, available_cores(), 1 + forks)

    def _begin_watching(self, shard: Shard) -> None:
        with self._staying_if_tied(shard):
            if self._keeps_files:
                raise TiedError("they keep a file or a connection open")
            if self._recipe.holds_objects:
                raise TiedError("they are made from objects of your program")
            shard.shared = Shared([view.env for view in shard.views.values()])
            self._next_look, self._resets, self._watched = self._steps + _STEPS_WATCHED, shard.resets, 0.0
            _listen()

    def _watch_closely(self, shard: Shard, action: Any, alone: bytes | str | None) -> tuple[Failures, Failures]:
        """`alone` is what the last copy gave in a rehearsal of this step, if there was one."""
        generator, others, began = torch.get_rng_state(), time.process_time() - time.thread_time(), time.perf_counter()
        _REACHED[threading.get_ident()] = reached = list[str]()
        try:
            answer = shard.step(action)
        finally:
            del _REACHED[threading.get_ident()]
        self._watched += time.perf_counter() - began
        self._on_other_threads += time.process_time() - time.thread_time() - others
        with self._staying_if_tied(shard):
            if reached:
                raise TiedError(f"they reach outside it ({reached[0]})")
            if not torch.equal(generator, torch.get_rng_state()):
                raise TiedError("they draw from torch's global generator")
            if alone is not None and not isinstance(together := _gave(shard, answer), str):  # or else try again
                if isinstance(alone, str):
                    raise TiedError(f"they fail in a fork ({alone:.100})")
                if alone != together:  # as through the state of a compiled library
                    raise TiedError("one's step comes out otherwise without the others'")
                assert shard.shared
                shard.shared.part()
                self.processes = self._wanted
                self._say(shard, f"{self.processes} processes share the environments from here on.")
        return answer

    def _is_due(self, shard: Shard) -> bool:
        has_lasted = self._steps > self._next_look and self._seconds + self._watched >= _SECONDS_BEFORE_A_MOVE
        return has_lasted and shard.resets > self._resets and shard.all_play

    def _rehearse(self, shard: Shard, action: Any) -> bytes | str:
        if self._on_other_threads > self._watched / 2:
            raise TiedError("they work on threads of their own")
        try:  # a fork has no GPU and no other thread, such as a JVM's
            return call_apart(functools.partial(_step_last_alone, shard, action), True, "fork", 5 + 20 * self._quickest)
        except Exception as error:
            raise TiedError(f"they fail in a fork ({error!r:.100})") from None

    @contextlib.contextmanager
    def _staying_if_tied(self, shard: Shard) -> Iterator[None]:
        try:
            yield
        except TiedError as reason:
            if shard.shared:
                shard.shared.forget()
            shard.shared, self._next_look = None, 0
            cure = "If they can run side by side, give --num-workers."
            self._say(shard, f"The environments stay in this process, as {reason}. {cure}")

    def _say(self, shard: Shard, text: str) -> None:
        if self._speaks:
            say(f"A step takes {1000 * self._quickest / len(shard.views):.2g} ms. {text}")


def _handles() -> int:
    """Open files and connections, but for logs, to which several processes can append."""
    process = psutil.Process()
    return process.num_fds() - sum(file.mode == "a" for file in process.open_files())


def _step_last_alone(shard: Shard, action: Any) -> bytes | str:
    logging.disable()  # the true step follows, and nothing is to be said twice
    sys.stdout = sys.stderr = io.StringIO()
    torch.set_num_threads(1)
    return _gave(shard, shard.part([max(shard.views)]).step(action))


def _gave(shard: Shard, failures: tuple[Failures, Failures]) -> bytes | str:
    """What the last copy's step gave, or its error."""
    last = max(shard.views)
    error = failures[0].get(last) or failures[1].get(last)
    return shard.latest(last) if error is None else repr(error)


@functools.cache
def _listen() -> None:
    """Simulators that write a file or call a program may work in turn, and yet clash when they run at once."""

    def note(event: str, details: tuple[Any, ...]) -> None:
        if _REACHED and (reached := _REACHED.get(threading.get_ident())) is not None:
            is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            if (is_write or event.startswith(_OUTSIDE)) and "__pycache__" not in str(details):  # as of a late import
                reached.append("writing a file" if is_write else event)

    sys.addaudithook(note)
