"""What a process has only one of, and yet each copy of an environment needs for itself."""

import _random
import contextlib
import ctypes
import os
import random
from pathlib import Path
from typing import Any

import numpy as np

# The state of Python's global generator, in place: `getstate` and `setstate` would take longer than many a step.
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_BODY = ctypes.c_char * (_random.Random.__basicsize__ - object.__basicsize__)
_PYTHON_STATE = memoryview(_BODY.from_address(id(_PYTHON) + object.__basicsize__)).cast("B")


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
            self._folder = os.getcwd()  # noqa: PTH109  # on every step, and Path would take five times as long
        except FileNotFoundError:  # it has removed the folder that it was in
            self._folder = ""
        if self._folder != self._home:
            os.chdir(self._home)


class OwnGenerators:
    """From `take_over` to `put_aside`, Python's and NumPy's global generators are this copy's.

    What it draws then does not depend on which other copies are in its process.
    """

    def __init__(self, seed: int) -> None:
        random.seed(seed)
        self._numpy: Any = np.random.MT19937(seed)
        self._python = memoryview(bytearray(_PYTHON_STATE))

    def take_over(self) -> None:
        np.random.set_bit_generator(self._numpy)
        _PYTHON_STATE[:], _PYTHON.gauss_next = self._python, None

    def put_aside(self) -> None:
        self._python[:] = _PYTHON_STATE


class CallersGenerators(OwnGenerators):
    """Within it, copies may take over the global generators. Afterwards they are the caller's again."""

    def __init__(self) -> None:
        self._python = memoryview(bytearray(_PYTHON_STATE))

    def __enter__(self) -> None:
        self._numpy, self._python[:] = np.random.get_bit_generator(), _PYTHON_STATE

    def __exit__(self, *_: object) -> None:
        self.take_over()
