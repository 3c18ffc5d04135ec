"""Capturing a call on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from wrappers.training.accelerate.compiler.program import Step, calls_for
from wrappers.training.accelerate.compiler.recording import Recording
from wrappers.training.accelerate.compiler.toolchain import Toolchain
from wrappers.training.accelerate.replayed import Capture


class Compiler:
    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain

    def call(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
        return function(*inputs)

    def capture(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Capture:
        with Recording() as recording:
            outputs = function(*inputs)
        recording.keep_survivors()
        return Capture(outputs, recording.obstacle, partial(_Program, recording.steps, self._toolchain))


class _Program:
    def __init__(self, steps: list[Step], toolchain: Toolchain) -> None:
        self._steps, self._calls = steps, calls_for(steps, toolchain)  # the steps hold the memory

    def __call__(self) -> None:
        for call in self._calls:
            if call():
                raise IndexError("An index is out of range or an integer is divided by 0. --no-compile shows where.")
