"""What a process has only one of, and yet each copy of an environment needs for itself."""

import _random
import contextlib
import ctypes
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from wrappers.signals import came_from_a_signal

# The state of Python's global generator, in place: `getstate` and `setstate` would take longer than many a step.
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_BODY = ctypes.c_char * (_random.Random.__basicsize__ - object.__basicsize__)
_PYTHON_STATE = memoryview(_BODY.from_address(id(_PYTHON) + object.__basicsize__)).cast("B")
_get_bit_generator, _set_bit_generator = np.random.mtrand.get_bit_generator, np.random.mtrand.set_bit_generator


class OwnFolder:
    """Within it, the working folder is wherever the environment last left it. Outside, it is the user's again.

    Circuit and building simulators move to a folder of their own, and every path that the user gave would follow.
    """

    def __init__(self) -> None:
        self._home = self._folder = str(Path.cwd())

    def __enter__(self) -> None:
        if self._folder != self._home:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self._folder)

    def __exit__(self, *_: object) -> None:
        try:
            folder = os.getcwd()  # noqa: PTH109  # on every step, and Path would take five times as long
        except FileNotFoundError:  # it has removed the folder that it was in
            folder = ""
        if folder == self._home:
            self._folder = self._home
        else:
            self._folder = folder
            os.chdir(self._home)


class Surroundings(OwnFolder):
    """A copy's own folder, and its own state of Python's and NumPy's global generators.

    What it draws from those then does not depend on which other copies are in its process.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        random.seed(seed)
        self._numpy, self._python = np.random.MT19937(seed), memoryview(bytearray(_PYTHON_STATE))

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        _set_bit_generator(self._numpy)
        _PYTHON_STATE[:], _PYTHON.gauss_next = self._python, None
        if self._folder is not self._home:
            self.__enter__()
        try:
            return function(argument)
        except SystemExit as stop:
            refuse(stop)
        finally:
            self._python[:] = _PYTHON_STATE
            self.__exit__()


class CallersGenerators:
    """Within it, copies may take over the global generators. Afterwards they are the caller's again."""

    def __enter__(self) -> None:
        self._numpy, self._python, self._spare = _get_bit_generator(), _PYTHON_STATE.tobytes(), _PYTHON.gauss_next

    def __exit__(self, *_: object) -> None:
        _set_bit_generator(self._numpy)
        _PYTHON_STATE[:], _PYTHON.gauss_next = self._python, self._spare


def refuse(stop: SystemExit) -> NoReturn:
    if came_from_a_signal(stop):
        raise stop
    raise RuntimeError(f"The environment called exit({stop.code!r}).") from stop  # which could pass for success
