"""Recording what one real call does to memory, below autograd. Views leave no step: they are only strides."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from wrappers.training.accelerate.compiler.kernels import loops_for
from wrappers.training.accelerate.compiler.loops import TYPES
from wrappers.training.accelerate.compiler.rewrites import REWRITES
from wrappers.training.accelerate.trace import HOST_READ, RESEEDS

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DRAWS = torch.Tag.nondeterministic_seeded
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CONSTANT = {"lift_fresh", "arange", "linspace", "eye"}


@dataclass(eq=False)
class Buffer:
    """A tensor's memory. Until a program gives it some, one that lived only within the call has no storage."""

    size: int
    storage: torch.UntypedStorage | None


@dataclass
class Place:
    """A tensor, without a hold on its memory."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor(self) -> Tensor:
        storage: Any = self.buffer.storage
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)


class Kernel(NamedTuple):
    """A step in C++."""

    body: str
    places: list[Place]


class TorchCall(NamedTuple):
    """A step that torch takes. `results` has a place for each new tensor among its results, and None for the rest."""

    operation: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: list[Place | None]
    places: list[Place]


def mapped(function: Callable[[Any], Any], kind: type, nest: Any) -> Any:
    """An operation's arguments, with the function applied to those of one kind."""
    if isinstance(nest, list | tuple):
        return [mapped(function, kind, each) for each in nest]
    if isinstance(nest, dict):
        return {name: mapped(function, kind, each) for name, each in nest.items()}
    return function(nest) if isinstance(nest, kind) else nest


def _tensors(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, Tensor, nest)
    return found


def _by_name(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument, in the order of the schema."""
    schema = operation._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


class Recording(TorchDispatchMode):
    """Within it, operations run as usual and are noted in `steps`. An `obstacle` says why they cannot be replayed.

    Torch's own tracers and compiler also record with a dispatch mode, but take seconds to import.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Kernel | TorchCall] = []
        self.obstacle: str | None = None
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self._stream = torch.get_rng_state()  # as the last draw left it

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, in order to hide this class from it

    def keep_survivors(self) -> None:
        """After the call: what it made and left behind, such as results and gradients, stays where it is."""
        for storage, buffer in self._buffers.items():
            buffer.storage = storage
        self._check_stream()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # or a trace would take this class's work for the function's
            return self._record(operation, args, kwargs or {})

    def _record(self, operation: Any, args: Any, kwargs: Any) -> Any:
        inputs = _tensors([args, kwargs])
        if any(each.layout != torch.strided or not each.is_cpu for each in inputs):
            self.obstacle = "it uses a sparse tensor, or one on another device"
        if self.obstacle or operation.namespace == "profiler":
            return operation(*args, **kwargs)
        name, arguments = str(operation).removeprefix("aten."), _by_name(operation, args, kwargs)

        if name in REWRITES and all(each.is_floating_point() and each.numel() for each in inputs[:1]):
            with self:
                if (result := REWRITES[name](*arguments.values())) is not NotImplemented:
                    return result
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE):  # as in inference mode
            with self:
                return operation._op_dk(_COMPOSITE, *args, **kwargs)
        if name == "lift_fresh.default" and torch._C._current_graph_task_id() != -1:  # where a trace sees nothing
            self.obstacle = "its backward pass makes a tensor from NumPy's or Python's numbers"
        if name.partition(".")[0] in _CONSTANT and "out" not in kwargs:
            constant = operation(*args, **kwargs)
            with self:
                return constant.clone()  # which the function may change

        for each in inputs:
            self._place(each)
        result = self._draw(operation, args, kwargs) if _DRAWS in operation.tags else operation(*args, **kwargs)
        self.obstacle = self.obstacle or _obstacle(operation, name, inputs, result)
        if not self.obstacle:
            self._note(operation, name, args, kwargs, inputs, result)
        return result

    def _draw(self, operation: Any, args: Any, kwargs: Any) -> Any:
        self._check_stream()
        result = operation(*args, **kwargs)
        self._stream = torch.get_rng_state()
        return result

    def _check_stream(self) -> None:
        if not self._stream.equal(torch.get_rng_state()):
            self.obstacle = RESEEDS

    def _note(self, operation: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor], result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        new = [self._new_place(each) if isinstance(each, Tensor) else None for each in results]
        writes = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        is_empty = isinstance(result, Tensor) and result.numel() == 0
        if not (writes or any(new)) or is_empty or name.partition(".")[0] in _UNFILLED:
            return
        has_types = all(each.dtype in TYPES for each in [*inputs, *_tensors(result)])
        loops = loops_for(name, result, _by_name(operation, args, kwargs)) if has_types else None
        if loops is not None:
            self.steps += [Kernel(each.body, [*map(self._place, each.tensors)]) for each in loops]
        else:
            places = [*map(self._place, inputs), *filter(None, new)]
            args, kwargs = mapped(self._place, Tensor, [args, kwargs])
            self.steps.append(TorchCall(operation, args, kwargs, new, places))

    def _new_place(self, tensor: Tensor) -> Place | None:
        if (storage := tensor.untyped_storage()) in self._buffers:
            return None
        self._buffers[storage] = Buffer(storage.nbytes(), None)
        return self._place(tensor)

    def _place(self, tensor: Tensor) -> Place:
        """Memory that no recorded operation made was there before the call: a weight, a moment, the replay."""
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(storage, Buffer(0, storage))
        buffer.size = max(buffer.size, storage.nbytes())  # `out=` may have grown it
        return Place(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def _obstacle(operation: Any, name: str, inputs: list[Tensor], result: Any) -> str | None:
    if torch.Tag.data_dependent_output in operation.tags:
        return HOST_READ
    by_numbers = name == "index.Tensor" and all(each.dtype in (torch.int64, torch.int32) for each in inputs[1:])
    if torch.Tag.dynamic_output_shape in operation.tags and not by_numbers:
        return f"the shape of its {name.partition('.')[0]} depends on values"
    if any(each.layout != torch.strided or each.is_complex() for each in _tensors(result)):
        return "it makes a sparse or complex tensor"
    return None
