"""What `graphed` returns: when to capture a call, when to check it, and when to go on eagerly."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import optree
import torch
from torch import Tensor

from wrappers.console import say
from wrappers.training.accelerate.compiler.toolchain import CompilerError
from wrappers.training.accelerate.python_state import PythonState
from wrappers.training.accelerate.trace import Trace

_EAGER_CALLS = 2  # optimisers' state and libraries' workspaces come into being in them
_MOST_CHANGES = 8
_FIRST_GAP, _LONGEST_GAP = 9, 2001  # replays between checks; with a check's two calls, a prime that no cycle follows
_CURE = "Keep what changes in a tensor, and change that in place."


class Capture(NamedTuple):
    """A call that has been made. `build()` gives a function that does its work again, in the same memory."""

    outputs: Any
    obstacle: str | None
    build: Callable[[], Callable[[], None]] | None = None


class Capturer(Protocol):
    def call(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any: ...

    def capture(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Capture: ...


@dataclass
class _Recording:
    """For one kind of call. There is a `replay` once two calls in a row have had the same trace."""

    trace: Trace
    replay: "_Replay | None" = None
    gap: int = _FIRST_GAP
    checks_due: int = 0
    unchecked: int = 0  # replays since the last check


class Replayed:
    """A replay is true while all that changes lives in tensors. That is checked in two ways.

    Before each call, the Python values in reach must be as they were, or the function is captured again. Now and then,
    two calls in a row are real, and must have the captured call's trace. That finds the rest, a little late.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device, capturer: Capturer) -> None:
        self._function, self._device, self._capturer = function, device.type, capturer
        self._eager_calls_left: float = _EAGER_CALLS
        self._changes = 0
        self.forget()

    def forget(self) -> None:
        self._recordings: dict[tuple[Any, ...], _Recording] = {}
        self._state: PythonState | None = None

    def check_soon(self) -> None:
        for recording in self._recordings.values():
            recording.checks_due = 2

    def __call__(self, *inputs: Tensor, **named: Any) -> Any:
        if named:
            self._give_up("it takes arguments by name. Give it tensors, by position.")
        if named or Trace.under_way:  # the capture of another marked function would not see this one's replay
            return self._function(*inputs, **named)
        shapes = [_is_plain(each) and (each.shape, each.dtype) for each in inputs]
        kind = torch.is_grad_enabled(), torch.is_autocast_enabled(self._device), *shapes
        recording = self._recordings.get(kind)
        if change := self._state and (self._state.change() or (recording and recording.trace.gradients.change())):
            self._start_again(change)
            recording = None
        if recording and recording.replay and not recording.checks_due:
            recording.unchecked += 1
            if recording.unchecked == recording.gap:
                recording.checks_due, recording.gap = 2, min(5 * recording.gap, _LONGEST_GAP)
            return recording.replay(inputs)

        if not all(shapes):
            self._give_up("it takes something other than detached tensors.")
        elif not recording and len(self._recordings) == _MOST_CHANGES:
            self._give_up("the shape of its inputs keeps changing.")
        if self._eager_calls_left:
            self._eager_calls_left -= 1
            return self._capturer.call(self._function, inputs)

        state = self._state = self._state or PythonState(self._function)
        trace = Trace(self._function, self._device)
        if recording and not recording.replay:
            outputs = self._capture(recording, trace, inputs)
        else:
            outputs = self._capturer.call(trace, inputs)
            recording = self._recordings.setdefault(kind, _Recording(trace))
            if self._agrees(recording, trace) and recording.checks_due:
                recording.checks_due -= 1
                recording.unchecked = recording.unchecked if recording.checks_due else 0
        if self._state is state and (change := state.change()):  # the call's own doing, which no replay would repeat
            self._start_again(change)
        return outputs

    def _capture(self, recording: _Recording, trace: Trace, inputs: tuple[Tensor, ...]) -> Any:
        with torch.inference_mode(False):
            fixed = tuple(each.clone(memory_format=torch.contiguous_format) for each in inputs)
        capture = self._capturer.capture(trace, fixed)
        if capture.obstacle:
            self._give_up(f"{capture.obstacle}.")
        elif self._agrees(recording, trace) and capture.build:
            try:
                with torch.inference_mode(False):  # or its memory could be written in that mode alone
                    recording.replay = _Replay(capture.build(), fixed, capture.outputs, trace.gradients.left)
            except CompilerError as error:
                self._give_up(f"the compiler failed ({error}).")
            else:
                recording.trace, recording.checks_due = trace, 0
                return recording.replay.results()
        return capture.outputs

    def _agrees(self, recording: _Recording, trace: Trace) -> bool:
        if trace.obstacle:
            self._give_up(f"{trace.obstacle}.")
        elif difference := trace.difference_from(recording.trace):
            missed = f" Up to {recording.unchecked:,} calls were replayed without that change."
            self._give_up(f"{difference}.{missed if recording.unchecked else ''} {_CURE}")
        return not self._eager_calls_left

    def _start_again(self, change: str) -> None:
        self.forget()
        self._changes += 1
        if self._changes == _MOST_CHANGES:
            self._give_up(f"{change} keeps changing. {_CURE}")

    def _give_up(self, reason: str) -> None:
        if self._eager_calls_left < math.inf:
            say(f"{_name(self._function)} goes on eagerly, and more slowly, because {reason}")
        self._eager_calls_left = math.inf
        self.forget()


class _Replay:
    def __init__(
        self, work: Callable[[], None], inputs: tuple[Tensor, ...], outputs: Any, gradients: list[tuple[Tensor, Any]]
    ) -> None:
        self._work, self._gradients = work, gradients
        self._inputs = [each.detach() for each in inputs]  # the function may have asked for their gradients
        self._outputs, self._tree = optree.tree_flatten(outputs)

    def __call__(self, inputs: tuple[Tensor, ...]) -> Any:
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self._work()
        for weight, gradient in self._gradients:
            if weight.grad is not gradient:
                weight.grad = gradient
        return self.results()

    def results(self) -> Any:
        return self._tree.unflatten([each.clone() for each in self._outputs])  # the next replay overwrites them


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad and value.layout == torch.strided


def _name(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    return getattr(function, "__qualname__", type(function).__name__)
