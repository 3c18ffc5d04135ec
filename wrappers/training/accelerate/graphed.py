"""Marking a function, so that it is replayed from a CUDA graph or compiled code, without the Python around it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakSet

import torch

from wrappers.console import say
from wrappers.training.accelerate.compiler.toolchain import CompilerError, Pause, Toolchain
from wrappers.training.accelerate.cuda_graphs import CudaGraphs
from wrappers.training.accelerate.replayed import Replayed

_Result = TypeVar("_Result")

_NEWEST_TESTED_TORCH = (2, 14)
_toolchain: ContextVar[Toolchain | None] = ContextVar("toolchain", default=None)
_functions: WeakSet[Replayed] = WeakSet()


def graphed(function: Callable[..., _Result], device: torch.device) -> Callable[..., _Result]:
    """Replay `function` from a CUDA graph on a GPU, or from compiled code if the run compiles. Otherwise, return it.

    It must take tensors of fixed shapes, return tensors in any nest, and never read a tensor's value on the host.
    Whatever changes from call to call must live in a tensor. A function that breaks this goes on eagerly, and says why.
    """
    if device.type == "cuda":
        replayed = Replayed(function, device, CudaGraphs())
    elif toolchain := _toolchain.get():
        from wrappers.training.accelerate.compiler.compiled import Compiler  # which imports private names of torch's

        replayed = Replayed(function, device, Compiler(toolchain))
    else:
        return function
    _functions.add(replayed)
    return replayed


def record_again() -> None:
    """Have every `graphed` function read the toolkit's numbers anew, when a run has learned something of its task."""
    for function in _functions:
        function.forget()


def check_again() -> None:
    """Have every `graphed` function compare its next calls with what it replays."""
    for function in _functions:
        function.check_soon()


@contextlib.contextmanager
def compiling(wanted: bool, device: torch.device, pause: Pause = contextlib.nullcontext) -> Iterator[None]:
    """Within this, `graphed` compiles for a CPU, if that is wanted and can be done."""
    toolchain = None
    if wanted and device.type == "cpu" and not is_tested_torch():
        newest = ".".join(map(str, _NEWEST_TESTED_TORCH))
        say(f"Compiling is untested on torch {torch.__version__}, so the run is eager. It is quicker on {newest}.")
    elif wanted and device.type == "cpu":
        try:
            toolchain = Toolchain(pause)
        except CompilerError as error:
            say(f"There is no C++ compiler ({error}), so the run is eager. It is quicker with GCC or Clang.")
    token = _toolchain.set(toolchain)
    try:
        yield
    finally:
        _toolchain.reset(token)


def is_compiling() -> bool:
    return _toolchain.get() is not None


def is_tested_torch() -> bool:
    """Whether its private names may be used. Any later version is free to remove them, or change what they do."""
    major, minor, *_ = torch.__version__.split(".")
    return (int(major), int(minor)) <= _NEWEST_TESTED_TORCH
