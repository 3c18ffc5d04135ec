"""Finding the Python values that a function may read, from the names in its code and in the code that it may call."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

Read = Callable[[], Any]

_LIBRARIES = {"numpy", "torch", "wrappers", *sys.stdlib_module_names}  # their code is not searched for names


def named_values(function: Callable[..., Any]) -> list[tuple[str, Read]]:
    """Each global, closure's variable, attribute and dict entry that is named and in reach, with a way to read it."""
    names, known = {"forward", "__call__"}, 0
    while known < len(names):  # a method's names may lead further from an object that was already searched
        known, waiting, seen, found = len(names), [function], {}, []
        while waiting:
            if id(each := waiting.pop()) in seen or isinstance(each, Tensor | ModuleType | type):
                continue
            seen[id(each)] = each
            if _is_users(each):
                names.update(_names_in(each.__code__))
            values = [*_values_of(each, names)]
            found += [(name, read) for name, read in values if not isinstance(read(), FunctionType | ModuleType | type)]
            waiting += [*(read() for _, read in values), *_parts_of(each, names)]
    return found


def _is_users(each: object) -> bool:
    return isinstance(each, FunctionType) and each.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # perhaps a key
            yield constant


def _values_of(each: Any, names: set[str]) -> Iterator[tuple[str, Read]]:
    if _is_users(each):
        for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
            if cell != type(cell)():  # an empty one cannot be read
                yield name, partial(getattr, cell, "cell_contents")
    owner, tables = f"{type(each).__name__}.", [getattr(each, "__dict__", {})]
    if isinstance(each, dict):
        owner, tables = "", [each]
    elif isinstance(each, nn.Module):
        tables += [each._parameters, each._buffers, each._modules]
    for table in tables:
        yield from ((owner + name, partial(table.get, name)) for name in table if name in names)


def _parts_of(each: Any, names: set[str]) -> list[Any]:
    """Where else to look."""
    if isinstance(each, partial):
        return [each.func, *each.args, *each.keywords.values()]
    if isinstance(each, MethodType):
        return [each.__self__, each.__func__]
    if isinstance(each, property):
        return [each.fget]
    if isinstance(each, FunctionType):
        return [inspect.unwrap(each), each.__globals__ if _is_users(each) else None]
    methods = [value for kind in type(each).__mro__ for name, value in vars(kind).items() if name in names]
    children = each.children() if isinstance(each, nn.Module) else ()
    return [*(method for method in methods if isinstance(method, FunctionType | property)), *children]
