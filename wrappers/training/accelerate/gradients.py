"""What one call does with weights' `.grad`, which a replay knows only as memory."""

import contextlib
from collections.abc import Iterator

from torch import Tensor


class Gradients:
    """A call rests on a gradient that it reads or adds to before it clears it. A replay must then find the same one."""

    def __init__(self) -> None:
        self.left: list[tuple[Tensor, Tensor | None]] = []  # weights, with what the call put in their .grad
        self._found: dict[Tensor, Tensor | None] = {}  # but for those that it cleared
        self._cleared: list[Tensor] = []
        self._needed: dict[Tensor, Tensor | None] = {}
        self._read: set[Tensor] = set()  # zero_grad looks at a gradient too, so a read counts once an operation follows

    def watch(self, tensor: Tensor) -> None:
        if tensor.is_leaf:
            self._found[tensor] = tensor.grad

    def read(self, weight: Tensor) -> None:
        self._read.add(weight)

    def use(self) -> None:
        self._needed |= {weight: self._found[weight] for weight in self._read if weight in self._found}
        self._read.clear()

    def clear(self, weight: Tensor) -> None:
        if weight in self._found:
            del self._found[weight]
            self._cleared.append(weight)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        before = {weight: _version(weight.grad) for weight in self._found}
        yield
        self._read |= {weight for weight, version in before.items() if _version(weight.grad) != version}

    def finish(self) -> None:
        self.use()
        replaced = [weight for weight, found in self._found.items() if weight.grad is not found]
        self.left, self._found = [(weight, weight.grad) for weight in self._cleared + replaced], {}

    def change(self) -> str | None:
        return "a weight's .grad" if any(weight.grad is not found for weight, found in self._needed.items()) else None


def _version(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), gradient._version)
