"""What one call asks of torch, as lines that can be compared with another call's."""

import contextlib
import inspect
import itertools
import os
import pickle
import random
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from wrappers.training.accelerate.gradients import Gradients

HOST_READ = "it reads a tensor's value in Python (as torch's own Adam does, but not wrappers.training.adam)"
RESEEDS = "it sets the seed or the state of a random generator"
_READS = {"item", "numpy", "tolist", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_IN_PLACE = re.compile(r"__setitem__|__i(and|or|xor)__|(?!requires_grad).*[^_]_")
_TORCH = str(Path(torch.__file__).parent)


def keeps_changing(name: str) -> None:
    """For the toolkit to call where it hands out one of its counts, which no replay would follow."""
    if Trace.under_way:
        Trace.under_way.obstacle = f"it reads {name}, which keeps changing. Pass that in as a tensor"


class Trace(TorchFunctionMode):
    """Call it once, in place of the function. An `obstacle` then says why no replay could stand in for such a call.

    In a line, a tensor from before the call is named by its memory, and one that the call made by its number.
    """

    under_way: "Trace | None" = None

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.gradients = Gradients()
        self._function, self._device = function, device
        self._lines: list[tuple[str, str]] = []  # each with its place in the source
        self._names, self._numbers = WeakIdKeyDictionary(), itertools.count()
        self._older: list[Tensor] = []  # held, so that no address is used twice
        self._streams: list[bytes] = []  # where each draw from a generator of its own began

    def __call__(self, *inputs: Tensor) -> Any:
        self._inputs = [each.untyped_storage() for each in inputs]
        self._number(inputs)
        draws, checks = self._host_draws(), Distribution._validate_args
        Distribution.set_default_validate_args(False)  # which would read them in Python
        Trace.under_way = self
        try:
            with self:
                outputs = self._function(*inputs)
        finally:
            Trace.under_way, self._inputs = None, []
            Distribution.set_default_validate_args(checks)
        self._lines.append((f"return {self._text(outputs)}", "its end"))
        self.gradients.finish()
        if self._host_draws() != draws:
            self.obstacle = "it draws random numbers from NumPy or Python, or not on the run's device"
        if not all(isinstance(each, Tensor) and not each.requires_grad for each in optree.tree_leaves(outputs)):
            self.obstacle = self.obstacle or "it returns something other than detached tensors"
        return outputs

    def difference_from(self, earlier: "Trace") -> str | None:
        if earlier is not self and {*earlier._streams} & {*self._streams}:
            return RESEEDS
        for (was, _), (now, place) in zip(earlier._lines, self._lines, strict=False):  # only the last lines return
            if was != now:
                was, now = (re.sub(r"tensor<.*?>", "tensor", each)[:100] for each in (was, now))
                return f"at {place}, {now} " + (
                    "was given another tensor" if was == now else f"took the place of {was}"
                )
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        attribute = getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else ""
        text = f"{attribute or name}({', '.join(map(self._text, [*args, *kwargs.items()]))})"
        with self.gradients.backward() if name == "backward" else contextlib.nullcontext():
            result = function(*args, **kwargs)
        if name == "__get__":  # what is done with a shape or a gradient shows in later lines
            if isinstance(result, Tensor):
                self._names[result] = f"tensor<{text}>"
            if attribute == "grad":
                self.gradients.read(args[0])
            return result
        if name in _READS:
            self.obstacle = HOST_READ
        writes = _IN_PLACE.fullmatch(name) or kwargs.get("inplace")
        if isinstance(target := args[0] if writes and args else kwargs.get("out"), Tensor) and self._is_input(target):
            self.obstacle = "it changes its inputs"
        if attribute == "grad" and args[1] is None:  # no line, as zero_grad skips this where there is no gradient
            self.gradients.clear(args[0])
        else:
            self._lines.append((text, _place()))
            self.gradients.use()
        self._number(result)
        return result

    def _is_input(self, tensor: Tensor) -> bool:
        return address(tensor) is not None and tensor.untyped_storage() in self._inputs

    def _number(self, results: Any) -> None:
        for each in results if isinstance(results, list | tuple) else [results]:
            if isinstance(each, Tensor) and each not in self._names:
                self._names[each] = f"tensor<{next(self._numbers)}>"

    def _text(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if value not in self._names:
                self._meet(value)
            return self._names[value]
        if isinstance(value, torch.Generator) and value.device.type == "cpu":
            self._streams.append(value.get_state().numpy().tobytes())
        if isinstance(value, list | tuple | dict):
            return f"[{', '.join(map(self._text, value.items() if isinstance(value, dict) else value))}]"
        if isinstance(value, np.ndarray):
            return f"array({value.shape}, checksum {zlib.crc32(value.tobytes())})"
        return "a profiler's record" if isinstance(value, torch.ScriptObject) else repr(value)

    def _meet(self, tensor: Tensor) -> None:
        self._older.append(tensor)
        self.gradients.watch(tensor)
        memory = address(tensor) and (address(tensor), tensor.stride())
        self._names[tensor] = f"tensor<{memory}, {tensor.shape}, {tensor.dtype}, {tensor.requires_grad}>"
        if tensor.device.type != self._device:  # a GPU takes a CPU's scalar by value, and a graph keeps that value
            self.obstacle = f"at {_place()} it uses a tensor that is not on the run's device"

    def _host_draws(self) -> bytes:
        torchs = None if self._device == "cpu" else torch.get_rng_state().numpy()
        return pickle.dumps((np.random.get_state(), random.getstate(), torchs))


def address(tensor: Tensor) -> int | None:
    """A sparse tensor has none, nor has one that `vmap` passes on."""
    with contextlib.suppress(RuntimeError):
        return tensor.data_ptr()
    return None


def _place() -> str:
    """The innermost line outside torch and this file."""
    frame: Any = inspect.currentframe()
    while (path := frame.f_code.co_filename).startswith((_TORCH + os.sep, __file__)):
        frame = frame.f_back
    return f"line {frame.f_lineno} of {path}"
