"""The Python values that a recording rests on, so that it is not replayed once one has changed."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

_watching: ContextVar["Guards | None"] = ContextVar("watching", default=None)


def watch_optimiser(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """For a `step` that runs no hooks to call."""
    if guards := _watching.get():
        for group in optimiser.param_groups:
            guards.add("the optimiser's ", group, [name for name in group if name != "params"])


class Guards:
    """The flags and numbers of a method's object, the modules that it calls and the optimisers that it steps."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[str, dict[str, Any], list[str]]] = {}
        self._checks: list[tuple[Callable[[Any], Any], dict[str, Any], Any]] = []

    @contextlib.contextmanager
    def watching(self, function: Callable[..., Any]) -> Iterator[None]:
        while isinstance(function, functools.partial):
            function = function.func
        self._add_object(getattr(function, "__self__", None))
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(self._add_object),
            register_optimizer_step_pre_hook(watch_optimiser),
        ):
            token = _watching.set(self)
            try:
                yield
            finally:
                _watching.reset(token)

    def add(self, owner: str, values: dict[str, Any], names: list[str]) -> None:
        if names and id(values) not in self._seen:
            self._seen[id(values)], read = (owner, values, names), operator.itemgetter(*names, names[0])
            self._checks.append((read, values, read(values)))

    def changed(self) -> str | None:
        """The name of a value that is no longer as it was."""
        for read, values, before in self._checks:
            if read(values) != before:
                owner, _, names = self._seen[id(values)]
                return owner + next(n for n, old in zip(names, before, strict=False) if (values[n],) != (old,))
        return None

    def _add_object(self, owner: object, *_: object) -> None:
        values = getattr(owner, "__dict__", {})
        names = [name for name, value in values.items() if isinstance(value, int | float)]
        self.add(f"{type(owner).__name__}.", values, names)
