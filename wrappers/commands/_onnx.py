"""Turning a `WholePolicy` into an ONNX model whose batch size is free."""

import contextlib
import io
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch.overrides import TorchFunctionMode

from wrappers.commands._whole_policy import WholePolicy
from wrappers.errors import UsageError

_OPSET = 18
_TRACED_BATCH = 7  # the exporter takes a size of 0 or 1 for a constant


def to_onnx(policy: WholePolicy, example: Sequence[np.ndarray], script: Any) -> onnx.ModelProto:
    """`example` has one row of each input."""
    inputs = tuple(torch.tensor(np.stack([row] * _TRACED_BATCH)) for row in example)
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
    try:
        with _quiet(), _open_lengths(script), torch.no_grad():
            program = torch.export.export(_WithoutDraws(policy), inputs, dynamic_shapes=shapes, strict=False)
            exported: Any = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
    except Exception as error:  # the kind depends on which of the exporter's stages gave up
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise UsageError(
            f"torch cannot export this policy: {type(error).__name__}: {error!s:.400}\nA policy must act with tensor "
            "operations alone, with no branch on a tensor's value and no loop over the batch. load_policy still works."
        ) from error
    model = exported.model_proto
    _rename(model.graph, policy)
    state = policy.inputs[len(policy.inputs) - len(policy.first_state) :]
    first = {leaf.name: value.tolist() for leaf, value in zip(state, policy.first_state.values(), strict=True)}
    onnx.helper.set_model_props(model, {"first_state": json.dumps(first)})
    return model


class _WithoutDraws(torch.nn.Module):
    """Option-Critic draws numbers even where its settings then ignore them. A policy that uses any fails the check."""

    class _Halves(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return torch.full(args, 0.5) if function is torch.rand else function(*args, **kwargs or {})

    def __init__(self, policy: WholePolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with self._Halves():
            return self.policy(*inputs)


@contextlib.contextmanager
def _open_lengths(script: Any) -> Iterator[None]:
    """Python's `len` must give a plain int, which would fix the batch size. So scripts get one that reads the shape."""
    modules = [script, sys.modules["wrappers.training.task.slots"], sys.modules["wrappers.training.task.units"]]
    for module in modules:
        vars(module)["len"] = lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["len"]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own insides, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _rename(graph: onnx.GraphProto, policy: WholePolicy) -> None:
    """Give the inputs and outputs the user's names, and keep all others out of their way."""
    ends, leaves = [*graph.input, *graph.output], policy.inputs + policy.outputs
    names = {end.name: leaf.name for end, leaf in zip(ends, leaves, strict=True)}
    prefix = "/" * (1 + max(len(leaf.name) - len(leaf.name.lstrip("/")) for leaf in leaves))

    def renamed(name: str) -> str:
        return names.get(name, name and prefix + name)

    for end in ends:
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    del graph.value_info[:], graph.metadata_props[:]
    for each in *ends, *graph.initializer:
        each.name = renamed(each.name)
        del each.metadata_props[:]
    for node in graph.node:
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
        del node.metadata_props[:]  # tracebacks, with the paths of the machine that exported it
