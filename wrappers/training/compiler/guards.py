"""The Python values that a recording rests on, so that it is not replayed once one has changed."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wrappers.training.compiler.named_values import Read, named_values

_PLAIN = nn.Linear, nn.ReLU, nn.Sequential, nn.Tanh  # no flag changes what these compute
_watching: ContextVar["Guards | None"] = ContextVar("watching", default=None)


def watch_optimiser(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """For a `step` that runs no hooks to call."""
    if guards := _watching.get():
        for group in optimiser.param_groups:
            guards.add_entries("the optimiser's ", group, [name for name in group if name != "params"])


class Guards:
    """What a function's code names, the flags and numbers of the modules that it calls, its optimisers and weights."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._equal, self._identical = _Values(operator.eq), _Values(operator.is_)

    @contextlib.contextmanager
    def watching(self, function: Callable[..., Any]) -> Iterator[None]:
        for name, read in named_values(function):
            self._add(name, read)
        with (
            nn.modules.module.register_module_forward_pre_hook(self._add_module),
            register_optimizer_step_pre_hook(watch_optimiser),
        ):
            token = _watching.set(self)
            try:
                yield
            finally:
                _watching.reset(token)

    def add_entries(self, owner: str, values: dict[str, Any], names: list[str]) -> None:
        if id(values) not in self._seen:
            self._seen.add(id(values))
            for name in names:
                self._add(owner + name, partial(values.get, name))

    def add_weights(self, addresses: Iterable[tuple[nn.Parameter, int]]) -> None:
        """After the call, with the address that each had when it was first used."""
        for weight, address in addresses:
            self._equal.add("a weight's .data", weight.data_ptr, address)
            self._add("a weight's requires_grad", partial(getattr, weight, "requires_grad"))

    def changed(self) -> str | None:
        """The name of a value that is no longer as it was."""
        return self._equal.changed() or self._identical.changed()

    def _add(self, name: str, read: Read) -> None:
        value = read()
        by_value = isinstance(value, int | float | str) and value == value  # NaN would always differ
        (self._equal if by_value else self._identical).add(name, read, value)

    def _add_module(self, module: nn.Module, *_: object) -> None:
        if type(module) in _PLAIN:
            return
        names = [name for name, value in vars(module).items() if isinstance(value, int | float)]
        self.add_entries(f"{type(module).__name__}.", vars(module), names)


class _Values:
    """They are checked before every replay, so the check runs no loop in Python."""

    def __init__(self, is_same: Callable[[Any, Any], bool]) -> None:
        self._is_same = is_same
        self._names: list[str] = []
        self._reads: list[Read] = []
        self._before: list[Any] = []

    def add(self, name: str, read: Read, value: Any) -> None:
        self._names.append(name)
        self._reads.append(read)
        self._before.append(value)

    def changed(self) -> str | None:
        same = [*map(self._is_same, map(operator.call, self._reads), self._before)]
        return None if all(same) else self._names[same.index(False)]
