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
        self._names: list[str] = []
        self._reads: list[Read] = []
        self._checks: list[Callable[[Any], Any]] = []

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
            self._expect("a weight's .data", weight.data_ptr, address)
            self._add("a weight's requires_grad", partial(getattr, weight, "requires_grad"))

    def changed(self) -> str | None:
        """The name of a value that is no longer as it was. This comes before every replay, so it loops in C."""
        same = [*map(operator.call, self._checks, map(operator.call, self._reads))]
        if same.count(True) == len(same):
            return None
        return next(name for name, each in zip(self._names, same, strict=True) if each is not True)

    def _add(self, name: str, read: Read) -> None:
        self._expect(name, read, read())

    def _expect(self, name: str, read: Read, value: Any) -> None:
        """Numbers and text must stay equal, by their type's own method, as `==` would broadcast over a tensor."""
        kind = next((kind for kind in (int, float, str) if isinstance(value, kind)), None)
        self._names.append(name)
        self._reads.append(read)
        self._checks.append(partial(kind.__eq__ if kind and value == value else operator.is_, value))  # NaN != NaN

    def _add_module(self, module: nn.Module, *_: object) -> None:
        if type(module) in _PLAIN:
            return
        names = [name for name, value in vars(module).items() if isinstance(value, int | float)]
        self.add_entries(f"{type(module).__name__}.", vars(module), names)
