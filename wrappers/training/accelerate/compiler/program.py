"""A recording made ready to replay: its source, memory for its temporaries, and a short list of calls."""

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wrappers.training.accelerate.compiler.recording import Buffer, Kernel, Place, TorchCall, mapped
from wrappers.training.accelerate.compiler.toolchain import Toolchain

Step = Kernel | TorchCall

# Takes each step's kernel and then its pointers from one table, so that the order of steps is not in the source.
_RUNNER = """
extern "C" int run(const int64* step) {
    for (; step[0]; step += 2 + step[1])
        if (((Kernel)step[0])((void**)(step + 2))) return 1;
    return 0;
}
"""


def calls_for(steps: list[Step], toolchain: Toolchain) -> list[Callable[[], Any]]:
    """Calling these in order replays the steps. One that returns true has failed. `steps` must outlive them."""
    _share_memory(steps)
    known = toolchain.kernels
    if bodies := sorted({step.body for step in steps if isinstance(step, Kernel)} - known.keys()):
        library = toolchain.load(_source(bodies))
        addresses = (ctypes.c_int64 * len(bodies)).in_dll(library, "kernels")
        known |= {body: (library, address) for body, address in zip(bodies, addresses, strict=True)}
    calls: list[Callable[[], Any]] = []
    for _, neighbours in itertools.groupby(steps, key=type):
        group: list[Any] = list(neighbours)
        if isinstance(group[0], Kernel):
            table = [n for step in group for n in (known[step.body][1], len(step.places), *map(_address, step.places))]
            calls.append(partial(known[group[0].body][0].run, (ctypes.c_int64 * (len(table) + 1))(*table, 0)))
        else:
            calls += map(_through_torch, group)
    return calls


def _source(bodies: list[str]) -> str:
    kernels = "".join(f"\nstatic int kernel{number}(void** p) {{\n{body}\n}}\n" for number, body in enumerate(bodies))
    names = ", ".join(f"kernel{number}" for number in range(len(bodies)))
    prelude = Path(__file__).with_name("prelude.h").read_text(encoding="utf-8")
    return f"{prelude}{kernels}\ntypedef int (*Kernel)(void**);\nKernel kernels[] = {{{names}}};\n{_RUNNER}"


def _share_memory(steps: list[Step]) -> None:
    """A temporary takes the storage of the one of its size that was last finished with, which is still in the cache."""
    last_use = {p.buffer: n for n, step in enumerate(steps) for p in step.places if p.buffer.storage is None}
    finished: dict[int, list[Buffer]] = defaultdict(list)
    for number, step in enumerate(steps):
        buffers = dict.fromkeys(place.buffer for place in step.places)
        for buffer in buffers:
            if buffer.storage is None:
                free = finished[buffer.size]
                buffer.storage = free.pop().storage if free else torch.UntypedStorage(buffer.size)
        for buffer in buffers:
            if last_use.get(buffer) == number:
                finished[buffer.size].append(buffer)


def _address(place: Place) -> int:
    assert place.buffer.storage is not None
    return place.buffer.storage.data_ptr() + place.offset * place.dtype.itemsize


def _through_torch(step: TorchCall) -> Callable[[], None]:
    args, kwargs, targets = mapped(Place.tensor, Place, [step.args, step.kwargs, step.results])
    operation = step.operation

    def call() -> None:
        result = operation(*args, **kwargs)
        for target, value in zip(targets, result if isinstance(result, list | tuple) else [result], strict=True):
            if isinstance(target, Tensor):
                target.copy_(value)

    return call
