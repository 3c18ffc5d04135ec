"""The Python values that a function can reach, and whether one has changed."""

import collections
import contextlib
import gc
import operator
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_VALUES = 20_000  # the nearest ones
_LIBRARIES = {"numpy", "torch", "wrappers", *sys.stdlib_module_names}
# These keep books in Python, and all that an update reads of them in tensors.
_BOOKKEEPERS = tuple(
    f"wrappers.{name}."
    for name in (
        "actions",
        "envs",
        "observations",
        "training.data",
        "training.run.limits",
        "training.accelerate.replayed",
    )
)
_LOGGERS = "_io.", "logging.", "tensorboard.", "tensorboardX.", "torch.utils.tensorboard.", "tqdm.", "wandb."
_FIXED = FunctionType, MethodType, partial, tuple, type, ModuleType  # only what they lead to changes
_MAY_FILL = list, dict, set, collections.deque, torch.nn.Parameter  # a weight may get a hook
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class PythonState:
    """It follows attributes, entries, closures and the globals of the user's code, as the garbage collector does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._holders: list[tuple[str, Any, Any]] = []  # each with its name and what it held
        self._reads: list[tuple[str, Callable[[], Any]]] = []
        self._room = _MOST_VALUES
        waiting, seen = collections.deque([("a value", function)]), dict[int, Any]()
        while waiting:
            name, each = waiting.popleft()
            if id(each) not in seen:
                seen[id(each)] = each
                with contextlib.suppress(Exception):  # a proxy or a lazy object may raise whatever it is asked
                    waiting += self._watch(name, each)
        self._objects, self._readers = [each for _, each, _ in self._holders], [read for _, read in self._reads]
        self._held, self._read = gc.get_referents(*self._objects), [*map(operator.call, self._readers)]
        self._tensors = {index: each for index, each in enumerate(self._held) if issubclass(type(each), Tensor)}

    def _watch(self, name: str, each: Any) -> list[tuple[str, Any]]:
        """Returns what it leads to."""
        if _is_out_of_reach(each):
            return []
        # Python makes this dict only when it is asked for, and it has the names.
        has_dict = type(each).__dictoffset__ and not isinstance(each, type | Tensor)
        attributes = [(name, vars(each)), *_named_parts(name, vars(each), [])] if has_dict else []
        parts = [] if isinstance(each, _GENERATORS) else gc.get_referents(each)
        if (size := each.nbytes // 64 if isinstance(each, np.ndarray) else len(parts)) > self._room:
            return []
        self._room -= size
        reads = [*_hidden_values(name, each)]
        for _, read in reads:
            read()  # what cannot be read is not watched
        self._reads += reads
        if (parts or isinstance(each, _MAY_FILL)) and not isinstance(each, _FIXED):
            self._holders.append((name, each, dict(each) if isinstance(each, dict) else parts))
        return attributes + _named_parts(name, each, parts)

    def change(self) -> str | None:
        """The name of a value that is no longer as it was. This comes before every replay, so it loops in C."""
        if not _equal(read := [*map(operator.call, self._readers)], self._read):
            pairs = zip(self._reads, read, self._read, strict=True)
            return next(name for (name, _), now, was in pairs if not _equal([now], [was]))
        now, tensors = gc.get_referents(*self._objects), self._tensors  # an equal tensor is still other memory
        if _equal(now, self._held) and all(map(operator.is_, map(now.__getitem__, tensors), tensors.values())):
            return None
        for name, holder, held in reversed(self._holders):  # the farthest has the most exact name
            if isinstance(holder, dict):
                if keys := [key for key in [*holder, *held] if _differ([holder.get(key)], [held.get(key)])]:
                    return _key_name(name, keys[0])
            elif _differ(gc.get_referents(holder), held):
                return name
        return "a value"


def _differ(now: list[Any], before: list[Any]) -> bool:
    pairs = zip(now, before, strict=False)
    return not _equal(now, before) or any(new is not old and isinstance(old, Tensor) for new, old in pairs)


def _equal(now: Any, before: Any) -> bool:
    with contextlib.suppress(Exception):  # an array in the place of another has no one answer
        return bool(now == before)
    return False


def _is_out_of_reach(each: Any) -> bool:
    if isinstance(each, ModuleType | type | FunctionType):
        name = each.__name__ if isinstance(each, ModuleType) else str(each.__module__)
        return name.partition(".")[0] in _LIBRARIES or "-packages" in str(
            getattr(sys.modules.get(name), "__file__", "")
        )
    is_passed_over = f"{type(each).__module__}.".startswith(_BOOKKEEPERS + _LOGGERS)
    return is_passed_over or isinstance(each, str | int | float | None)


def _hidden_values(name: str, each: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    """What the garbage collector does not show of an object, with a way to read it."""
    if isinstance(each, Tensor) and each.layout == torch.strided:
        yield f"{name}.data", each.data_ptr
        if isinstance(each, torch.nn.Parameter):
            yield f"{name}.requires_grad", partial(getattr, each, "requires_grad")
    elif isinstance(each, FunctionType):
        yield from ((key, partial(each.__globals__.get, key)) for key in _globals_of(each))
    elif isinstance(each, np.ndarray):
        yield name, each.tobytes
    elif isinstance(each, _GENERATORS):
        yield name, partial(pickle.dumps, each)
    elif isinstance(each, Iterator):  # a count shows its number, and others how much is left
        yield name, lambda: (repr(each), operator.length_hint(each))


def _named_parts(name: str, each: Any, parts: list[Any]) -> list[tuple[str, Any]]:
    if isinstance(each, dict):  # but for methods, Python's own entries lead to annotations and importers
        entries = [(_key_name(name, key), part) for key, part in each.items()]
        return [(key, part) for key, part in entries if type(part) is FunctionType or not key.startswith("__")]
    if isinstance(each, FunctionType):
        cells = zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
        named = [(key, each.__globals__[key]) for key in _globals_of(each)]
        return [*cells, *named, (name, each.__defaults__), (name, each.__kwdefaults__)]
    return [(name, part) for part in parts]


def _globals_of(function: FunctionType) -> list[str]:
    """Only its own, as a notebook's others never rest."""
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return [key for code in codes for key in code.co_names if key in function.__globals__]


def _key_name(name: str, key: Any) -> str:
    return key if isinstance(key, str) else name
