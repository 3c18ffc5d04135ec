"""What one call asks of torch, as lines that can be compared with another call's."""

import inspect
import itertools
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

HOST_READ = "it reads a tensor's value in Python (as torch's own Adam does, but not wrappers.training.adam)"
_READS = {"item", "numpy", "tolist", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_IN_PLACE = re.compile(r"__setitem__|__i(and|or|xor)__|(?!requires_grad).*[^_]_")
_TORCH = str(Path(torch.__file__).parent)


class Trace(TorchFunctionMode):
    """Call it once, in place of the function. An `obstacle` then says why no replay could stand in for such a call.

    In a line, a tensor from before the call is named by its memory, and one that the call made by its number.
    """

    is_under_way = False  # whether any is

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.new_gradients: list[tuple[Tensor, Tensor | None]] = []  # weights, with what the call left as their .grad
        self._function = function
        self._lines: list[tuple[str, str]] = []  # each with its place in the source
        self._names, self._numbers = WeakIdKeyDictionary(), itertools.count()
        self._older: list[tuple[Tensor, Tensor | None]] = []  # with their gradients; held, so no address is used twice
        self._used_gradients: list[tuple[Tensor, Tensor | None]] = []
        self._has_backward = self._has_cleared = False

    def __call__(self, *inputs: Tensor) -> Any:
        self._inputs = [each.untyped_storage() for each in inputs]
        self._number(inputs)
        draws, checks = _host_draws(), Distribution._validate_args
        Distribution.set_default_validate_args(False)  # which would read them in Python
        Trace.is_under_way = True
        try:
            with self:
                outputs = self._function(*inputs)
        finally:
            Trace.is_under_way = False
            Distribution.set_default_validate_args(checks)
        self._lines.append((f"return {self._text(outputs)}", "its end"))
        self.new_gradients = [(each, each.grad) for each, before in self._older if _gradient(each) is not before]
        if _host_draws() != draws:
            self.obstacle = "it draws random numbers from NumPy or Python, and not from torch"
        if self._has_backward and not self._has_cleared:
            self.obstacle = self.obstacle or "it has a backward pass, but no zero_grad"
        if not all(isinstance(each, Tensor) and not each.requires_grad for each in optree.tree_leaves(outputs)):
            self.obstacle = self.obstacle or "it returns something other than detached tensors"
        return outputs

    def difference_from(self, earlier: "Trace") -> str | None:
        for (was, _), (now, place) in zip(earlier._lines, self._lines, strict=False):  # only the last lines return
            if was != now:
                was, now = (re.sub(r"tensor<.*?>", "tensor", each)[:100] for each in (was, now))
                return f"at {place}, {now} " + (
                    "was given another tensor" if was == now else f"took the place of {was}"
                )
        return None

    def other_gradients(self) -> str | None:
        """A call with no backward pass of its own rests on the gradients that it found."""
        if not self._has_backward and any(weight.grad is not found for weight, found in self._used_gradients):
            return "a weight's .grad"
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else ""
        text = f"{attribute or name}({', '.join(map(self._text, [*args, *kwargs.items()]))})"
        result = function(*args, **kwargs)
        if name == "__get__":  # what is done with a shape or a gradient shows in later lines
            if isinstance(result, Tensor):
                self._names[result] = f"tensor<{text}>"
            if attribute == "grad":
                self._used_gradients.append((args[0], result))
            return result
        self._has_backward |= name == "backward"
        self._has_cleared |= attribute == "grad" or name.endswith("zero_")
        if name in _READS:
            self.obstacle = HOST_READ
        writes = _IN_PLACE.fullmatch(name) or kwargs.get("inplace")
        if isinstance(target := args[0] if writes and args else kwargs.get("out"), Tensor) and self._is_input(target):
            self.obstacle = "it changes its inputs"
        if text != f"grad({self._names.get(args[0]) if attribute else ''}, None)":  # skipped where there is none
            self._lines.append((text, _place()))
        self._number(result)
        return result

    def _is_input(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._inputs

    def _number(self, results: Any) -> None:
        for each in results if isinstance(results, list | tuple) else [results]:
            if isinstance(each, Tensor) and each not in self._names:
                self._names[each] = f"tensor<{next(self._numbers)}>"

    def _text(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if value not in self._names:
                self._older.append((value, _gradient(value)))
                memory = (value.data_ptr(), value.stride()) if value.layout == torch.strided else id(value)
                self._names[value] = f"tensor<{memory}, {value.shape}, {value.dtype}, {value.requires_grad}>"
            return self._names[value]
        if isinstance(value, list | tuple | dict):
            return f"[{', '.join(map(self._text, value.items() if isinstance(value, dict) else value))}]"
        if isinstance(value, np.ndarray):
            return f"array({value.shape}, checksum {zlib.crc32(value.tobytes())})"
        return "a profiler's record" if isinstance(value, torch.ScriptObject) else repr(value)


def _gradient(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def _place() -> str:
    """The innermost line outside torch and this file."""
    frame: Any = inspect.currentframe()
    while (path := frame.f_code.co_filename).startswith((_TORCH, __file__)):
        frame = frame.f_back
    return f"line {frame.f_lineno} of {path}"


def _host_draws() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))
