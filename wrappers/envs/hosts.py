"""Where environments live: in this process, or in a worker.

Either kind is told to `send` a call, and later to `receive` its result, so that workers can run side by side.
"""

import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import pickle
import select
import signal
import sys
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper

from wrappers.envs.surroundings import OwnFolder, refuse
from wrappers.processes import end_with_parent, fate, kill_group, kill_tree
from wrappers.signals import SAVING_SIGNALS

_POLL_SECONDS = 0.1
_SECONDS_TO_CLOSE = 30.0
_SECONDS_TO_FINISH_A_CALL = 1.0  # once it is asked to close
_RUNS_ENDS: weakref.WeakSet[Any] = weakref.WeakSet()  # of the pipes to workers


class Local:
    """A call runs when its result is asked for. The first result is that of building the environment."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self.env: Any = None
        self._build, self._folder = build, OwnFolder()

    def send(self, method: str, *args: Any, **kwargs: Any) -> None:
        self._call = method, args, kwargs

    def receive(self, seconds: float | None = None) -> Any:
        try:
            with self._folder:
                if self.env is None:
                    self.env = self._build()
                    return None
                method, args, kwargs = self._call
                return getattr(self.env, method)(*args, **kwargs)
        except SystemExit as stop:
            refuse(stop)

    def ask_to_close(self) -> None:
        pass

    def close(self, deadline: float = 0.0) -> None:
        env, self.env = self.env, None
        if env is not None:
            with self._folder:
                env.close()


class Worker:
    """A process for `build(*shared)`. It sits out the signals that make a run save, and never outlives the run.

    While waiting for it, `receive` asks `give_up` now and then, and raises a `TimeoutError` if that says so. Its
    seconds begin anew whenever `progress` changes. `method` is one of multiprocessing's ways to start a process.
    """

    def __init__(
        self,
        build: Callable[..., Any],
        name: str,
        give_up: Callable[[], bool] = bool,
        shared: tuple[Any, ...] = (),
        progress: Callable[[], Any] = int,
        method: str | None = None,
    ) -> None:
        self._name, self._give_up, self._progress, self.is_busy, self._answer_by = name, give_up, progress, True, 0.0
        self._pipe, theirs = multiprocessing.Pipe()
        _RUNS_ENDS.add(self._pipe)
        # A spawned worker gets `build` through cloudpickle, which also carries lambdas and a notebook's classes.
        context: Any = multiprocessing.get_context(method)
        self.process = context.Process(
            target=_serve, args=[CloudpickleWrapper(build), shared, theirs, name], daemon=True
        )
        with theirs:
            self.process.start()
        self._has_answered = _waiting_on(self._pipe)

    def send(self, method: str, *args: Any, **kwargs: Any) -> None:
        self.is_busy = True
        with contextlib.suppress(OSError):  # `receive` says what became of it
            self._pipe.send_bytes(pickle.dumps((method, args, kwargs)))

    def receive(self, seconds: float | None = None) -> Any:
        waited, seen = 0.0, None  # not read from a clock, which runs on while a job is suspended
        while not self._has_answered():
            progress = self._progress()
            waited, seen = _POLL_SECONDS + waited * (progress == seen), progress
            if not self.process.is_alive() and not self._pipe.poll():  # a child of its own may hold the pipe open
                raise self._death()
            if self._give_up() or (seconds is not None and waited >= seconds):
                raise TimeoutError(f"The worker of {self._name} gave no answer for {waited:.3g} s.")
        try:
            result, failed = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        self.is_busy = False
        if failed:
            raise result
        return result

    def ask_to_close(self) -> None:
        self._answer_by = time.monotonic() + _SECONDS_TO_FINISH_A_CALL
        with contextlib.suppress(OSError):
            self._pipe.send(None)

    def close(self, deadline: float) -> None:
        """A worker that stays busy, or is not gone by the deadline, is killed along with whatever it started."""
        try:
            with contextlib.suppress(OSError), self._pipe:  # closing it frees a worker whose answer nobody reads
                self.is_busy = self.is_busy and not self._pipe.poll(max(self._answer_by - time.monotonic(), 0))
            while not self.is_busy and self.process.is_alive() and time.monotonic() < deadline:
                self.process.join(_POLL_SECONDS)
        finally:
            assert self.process.pid is not None
            if self.process.is_alive():
                kill_tree(self.process.pid)
            elif self.process.exitcode != 0:
                kill_group(self.process.pid)
            self.process.join()

    def _death(self) -> ConnectionError:
        self.process.join(5)
        return ConnectionError(f"The worker of {self._name} {fate(self.process.exitcode or 0)}.")


def close_all(hosts: Iterable[Local | Worker], seconds: float = _SECONDS_TO_CLOSE) -> None:
    """Each is closed even if another raises."""
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as closing:
        for host in hosts:
            host.ask_to_close()
            closing.callback(host.close, deadline)


def call_apart(
    function: Callable[[], Any], in_a_worker: bool, method: str | None = None, seconds: float | None = None
) -> Any:
    """Call a function that opens and closes an environment, as if it were one."""
    build = functools.partial(types.SimpleNamespace, call=lambda: CloudpickleWrapper(function()), close=lambda: None)
    host = Worker(build, "the first copy", method=method) if in_a_worker else Local(build)
    try:
        host.receive()
        host.send("call")
        return host.receive(seconds).fn
    finally:
        close_all([host])


def for_the_journey(error: Exception, name: str) -> Exception:
    """In a worker: the exception with its traceback as a note, or one that names it if it cannot be pickled."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker of {name}:\n{trace.rstrip()}")
    return error


def _waiting_on(pipe: Any) -> Callable[[], Any]:
    """A short wait for an answer. The pipe's own `poll` builds a selector each time, at the cost of a message."""
    if sys.platform == "win32":
        return functools.partial(pipe.poll, _POLL_SECONDS)
    (poller := select.poll()).register(pipe, select.POLLIN)
    return functools.partial(poller.poll, 1000 * _POLL_SECONDS)


def _serve(build: Any, shared: tuple[Any, ...], pipe: Connection, name: str) -> None:
    gc.freeze()  # a fork must not collect the run's objects, and so copy their pages
    if sys.platform != "win32":
        os.setpgrp()  # a terminal's Ctrl-C then spares any simulator that this one starts
    for number in SAVING_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass to that simulator
    faulthandler.enable(2)  # a crash in compiled code then shows the Python lines that led to it
    multiprocessing.current_process().daemon = False  # or the environment could start no processes
    for inherited in list(_RUNS_ENDS):  # or no worker would see its pipe close when the run is killed
        inherited.close()
    end_with_parent()
    host = Local(functools.partial(build.fn, *shared))
    with contextlib.closing(host), contextlib.suppress(EOFError, ConnectionError):
        while True:
            try:
                answer = host.receive(), False
            except Exception as error:
                answer = for_the_journey(error, name), True
            pipe.send_bytes(pickle.dumps(answer))
            if (call := pipe.recv()) is None:
                return
            host.send(call[0], *call[1], **call[2])
