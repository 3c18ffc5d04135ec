"""Torch's operations as loops. Each is given the result that torch made, for its layout, and the arguments by name."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wrappers.training.accelerate.compiler.loops import TYPES, Loop, loop

Loops = list[Loop] | None  # None leaves the operation to torch

# An entry's value, in the names of torch's own arguments, which all have the result's type T.
_ELEMENTWISE = {
    **dict.fromkeys(["clone", "_to_copy", "lift_fresh_copy"], "self"),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], "0"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], "1"),
    **dict.fromkeys(["full", "full_like", "new_full"], "fill_value"),
    "copy": "src",
    "fill": "value",
    "scalar_tensor": "s",
    "add": "self + alpha * other",
    "sub": "self - alpha * other",
    "rsub": "other - alpha * self",
    "mul": "self * other",
    "div": "self / other",
    "neg": "-self",
    "abs": "absolute(self)",
    **dict.fromkeys(["sgn", "sign"], "T(self > 0) - T(self < 0)"),
    "reciprocal": "1 / self",
    "addcmul": "self + value * tensor1 * tensor2",
    "addcdiv": "self + value * tensor1 / tensor2",
    "lerp": "weight < T(0.5) ? self + weight * (end - self) : end - (1 - weight) * (end - self)",
    "maximum": "maximum(self, other)",
    "minimum": "minimum(self, other)",
    "clamp": "clamp(self, min, max)",
    "clamp_min": "maximum(self, min)",
    "clamp_max": "minimum(self, max)",
    "where": "condition ? self : other",
    "masked_fill": "mask ? value : self",
    "bitwise_and": "self & other",
    "bitwise_or": "self | other",
    "bitwise_not": "inverted(self)",
    **{name: f"{name.capitalize()}(self)" for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid")},
    "asinh": "Asinh(self)",
    "rsqrt": "1 / Sqrt(self)",
    "relu": "self < 0 ? 0 : self",
    "silu": "self * Sigmoid(self)",
    "softplus": "self * beta > threshold ? self : Log1p(Exp(self * beta)) / beta",
    "threshold_backward": "self <= threshold ? 0 : grad_output",
    "tanh_backward": "grad_output * (1 - output * output)",
    "sigmoid_backward": "grad_output * output * (1 - output)",
    "softplus_backward": "self * beta > threshold ? grad_output : grad_output * Sigmoid(self * beta)",
    "log_sigmoid_backward": "grad_output * (self < 0 ? 1 : buffer) / (1 + buffer)",
}
# Here T is the arguments' common type.
_TESTS = {
    "eq": "self == other",
    "ne": "self != other",
    "lt": "self < other",
    "le": "self <= other",
    "gt": "self > other",
    "ge": "self >= other",
    "logical_and": "(self != 0) & (other != 0)",
    "logical_or": "(self != 0) | (other != 0)",
    "logical_not": "self == 0",
    "isnan": "self != self",
    "isinf": "absolute(self) == infinity",
}
# These say only what the result's layout shows.
_OF_LAYOUT = {"self", "out", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_MOST_LANES = 16
_MOST_BUCKETS = 128
_TINY_PRODUCT = 64
_LARGEST_PRODUCT = 2**25  # multiplications; beyond them torch's blocking for the cache, and its threads, are better


def loops_for(operation: str, result: Any, arguments: dict[str, Any]) -> Loops:
    """`operation` is a name with its overload, such as `add_.Tensor`. What it is left to write to is `result`."""
    if operation in _KERNELS:
        return _KERNELS[operation](result, *arguments.values())
    name = operation.partition(".")[0].removesuffix("_")
    if name in _TESTS:
        common = torch.result_type(arguments["self"], arguments.get("other", arguments["self"]))
        return _elementwise(_TESTS[name], result, arguments, common)
    if name == "clamp" and any(arguments[bound] is None for bound in ("min", "max")):
        name = "clamp_max" if arguments["min"] is None else "clamp_min"
    return _elementwise(_ELEMENTWISE[name], result, arguments, result.dtype) if name in _ELEMENTWISE else None


def _elementwise(expression: str, out: Tensor, arguments: dict[str, Any], dtype: torch.dtype) -> Loops:
    words = re.findall(r"\w+", expression)
    used = {name: value for name, value in arguments.items() if name in words}
    if any(value is not None for name, value in arguments.items() if name not in {*used, *_OF_LAYOUT}):
        return None  # an overload that does more, such as a division that rounds
    # Every entry is read before any choice between them, or the loop could not use vector instructions.
    reads = "".join(f"const T {name}{{T({name}_)}}; " for name in used)
    operands = {"out": out} | {f"{name}_": value for name, value in used.items()}
    return loop(f"{reads}out = {TYPES[out.dtype]}({expression})", out.shape, operands, f"typedef {TYPES[dtype]} T;")


def _copy(out: Tensor, source: Tensor | float) -> list[Loop]:
    return loop(f"out = {TYPES[out.dtype]}(source)", out.shape, {"out": out, "source": source})


def _require(condition: str, x: Tensor | float, limit: int = 0) -> list[Loop]:
    shape = x.shape if isinstance(x, Tensor) else ()
    return loop(f"failed |= !({condition})", shape, {"x": x, "limit": limit}, independent=False)


def _remainder(out: Tensor, x: Tensor | float, divisor: Tensor | float) -> Loops:
    if out.dtype != torch.int64:
        return None
    operands = {"out": out, "x": x, "divisor": divisor}
    return _require("x != 0", divisor) + loop("out = modulo(x, divisor)", out.shape, operands, independent=False)


def _bucketize(out: Tensor, x: Tensor, bounds: Tensor, _: bool, right: bool) -> Loops:
    if not (0 < len(bounds) <= _MOST_BUCKETS and bounds.is_contiguous() and bounds.dtype == x.dtype == torch.float32):
        return None
    statement = f"out = bucket<{int(right)}, {len(bounds)}>(x, &bounds)"
    return loop(statement, out.shape, {"out": out, "x": x, "bounds": bounds[0]})


# Joining


def _cat(out: Tensor, parts: list[Tensor], dim: int) -> Loops:
    parts = [part for part in parts if part.numel()]
    places = out.split([part.shape[dim] for part in parts], dim)
    return [each for place, part in zip(places, parts, strict=True) for each in _copy(place, part)]


def _stack(out: Tensor, parts: list[Tensor], dim: int) -> Loops:
    return _cat(out, [part.unsqueeze(dim) for part in parts], dim)


def _pad(out: Tensor, x: Tensor, pad: list[int], value: float) -> Loops:
    inside = out
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
        if (length := x.shape[-axis] + min(before, 0) + min(after, 0)) < 0:  # a negative pad cuts off
            return None
        inside, x = inside.narrow(-axis, max(before, 0), length), x.narrow(-axis, max(-before, 0), length)
    return _copy(out, value) + _copy(inside, x)


# Reductions


def _kept(out: Tensor, x: Tensor, dims: Sequence[int] | None) -> Tensor:
    """The result, with an axis of 1 for each that was reduced."""
    reduced = {dim % max(x.ndim, 1) for dim in dims} if dims else range(x.ndim)
    return out.view([1 if axis in reduced else size for axis, size in enumerate(x.shape)])


def _sum(out: Tensor, x: Tensor, dims: Sequence[int] | None = None, *_: object, term: str = "x") -> Loops:
    if out.dtype == torch.bool or (x.is_floating_point() and not out.is_floating_point()):
        return None
    return _copy(out, 0) + loop(f"total += {term}", x.shape, {"x": x, "total": _kept(out, x, dims)})


def _norm(out: Tensor, x: Tensor, order: float, dims: Sequence[int] | None, *_: object) -> Loops:
    squares = _sum(out, x, dims, term="x * x") if order == 2 else None
    return squares and squares + loop("out = Sqrt(out)", out.shape, {"out": out})


def _extreme(which: str, out: Tensor, x: Tensor, dims: Sequence[int] | None = None, *_: object) -> Loops:
    total = _kept(out, x, dims)
    first = x[tuple(slice(size) for size in total.shape)]
    of_rows = x.ndim > 0 and total.shape == (*x.shape[:-1], 1) and x.stride(-1) == 1 and x.shape[-1] >= _MOST_LANES
    if of_rows and which == "maximum" and x.dtype == torch.float32:  # as in a softmax
        return loop(f"out = row_maximum<{x.shape[-1]}>(&x)", total.shape, {"out": total, "x": first}, independent=False)
    operands: dict[str, Tensor | float] = {"x": x, "total": total}
    return _copy(total, first) + loop(f"total = {which}(total, x)", x.shape, operands, independent=False)


def _place_of_extreme(largest: bool, out: Tensor, x: Tensor, dim: int | None, *_: object) -> Loops:
    if dim is None or x.ndim == 0:
        return None
    statement = f"out = extreme<{int(largest)}, {x.shape[dim]}, {x.stride(dim)}>(&x)"
    out = _kept(out, x, [dim])
    return loop(statement, out.shape, {"out": out, "x": x.narrow(dim, 0, 1)}, independent=False)


# Indexing. An index is checked first, since a wrong one would reach into other memory.


def _indexed(statement: str, table: Tensor, dim: int, index: Tensor, shape: Sequence[int], other: Any) -> Loops:
    """Run `statement` on `other` and `entry`, the table's entry at each index."""
    if table.ndim == 0 or table.ndim != len(shape):
        return None
    if 0 in shape:
        return []
    start = table[tuple(slice(size) for size in shape)].narrow(dim, 0, 1)
    reads = statement.startswith("other")  # writes may meet in one entry, and so go in order
    statement = statement.replace("entry", f"(&table)[index * {table.stride(dim)}]")
    check = _require("(0 <= x) & (x < limit)", index, table.shape[dim])
    return check + loop(statement, shape, {"other": other, "index": index, "table": start}, independent=reads)


def _along(index: Tensor, dim: int, ndim: int) -> Tensor:
    return index.view([-1 if axis in (dim, dim + ndim) else 1 for axis in range(ndim)])


def _gather(out: Tensor, table: Tensor, dim: int, index: Tensor, *_: object) -> Loops:
    return _indexed("other = entry", table, dim, index, out.shape, out)


def _index_select(out: Tensor, table: Tensor, dim: int, index: Tensor) -> Loops:
    return _gather(out, table, dim, _along(index, dim, table.ndim))


def _at_indices(statement: str, table: Tensor, indices: list[Any], other: Tensor) -> Loops:
    """Run `statement` on `other` and `entry`, which is `table[:, ..., i, j]`. A negative index counts from the end."""
    whole = next(axis for axis, index in enumerate(indices) if index is not None)
    if not table.numel() or any(index is None or index.dtype != torch.int64 for index in indices[whole:]):
        return None
    picks, rest = torch.broadcast_tensors(*indices[whole:])[0].shape, table.shape[len(indices) :]
    checks, terms, operands = [], [], dict[str, Tensor | float](other=other)
    for axis, index in enumerate(indices[whole:], start=whole):
        name, size = f"index{axis}", table.shape[axis]
        checks += _require("(-limit <= x) & (x < limit)", index, size)
        terms.append(f"({name} < 0 ? {name} + {size} : {name}) * {table.stride(axis)}")
        operands[name] = index.view(index.shape + (1,) * len(rest))
    operands["table"] = table[(slice(None),) * whole + (0,) * len(terms) + (None,) * len(picks)]
    reads, statement = statement.startswith("other"), statement.replace("entry", f"(&table)[{' + '.join(terms)}]")
    return checks + loop(statement, table.shape[:whole] + picks + rest, operands, independent=reads)


def _index(out: Tensor, table: Tensor, indices: list[Tensor | None]) -> Loops:
    return _at_indices("other = entry", table, indices, out)


def _index_put(out: Tensor, start: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Loops:
    """Only as the backward pass of indexing uses it."""
    loops = _at_indices("entry += other", out, indices, values) if accumulate and out.is_floating_point() else None
    return None if loops is None else _copy(out, start) + loops


def _take(out: Tensor, table: Tensor, index: Tensor) -> Loops:
    return _index(out, table.view(-1), [index]) if table.is_contiguous() else None


def _scatter(sign: str, out: Tensor, start: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Loops:
    if isinstance(source, Tensor):
        source = source[tuple(slice(size) for size in index.shape[: source.ndim])]
    loops = None if out.dtype == torch.bool else _indexed(f"entry {sign} other", out, dim, index, index.shape, source)
    return None if loops is None else ([] if out is start else _copy(out, start)) + loops


def _index_add(out: Tensor, start: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Loops:
    if alpha != 1 or source.ndim == 0:
        return None
    return _scatter("+=", out, start, dim, _along(index, dim, source.ndim).expand_as(source), source)


# Products


def _product(out: Tensor, bias: Tensor | None, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Loops:
    depth = left.shape[-1]
    size = math.prod(out.shape[-2:]) * depth
    if not (0 < size <= _LARGEST_PRODUCT and out.dtype == torch.float32 and beta == alpha == 1):
        return None
    if size <= _TINY_PRODUCT or 1 in out.shape[-2:]:  # tiles would be nearly empty
        factors = sorted((left[..., None], right[..., None, :, :]), key=Tensor.numel, reverse=True)
        terms = dict[str, Tensor | float](x=factors[0], y=factors[1], total=out[..., None, :])
        return _copy(out, 0 if bias is None else bias) + loop("total += x * y", (*left.shape, out.shape[-1]), terms)
    term = (out.new_zeros(out.shape[-1]) if bias is None else bias).expand_as(out)
    out, left, right, bias = min((out, left, right, term), (out.mT, right.mT, left.mT, term.mT), key=_cycles)
    matrices = {"out": out, "left": left, "right": right, "bias": bias}
    sizes = torch.tensor([*out.shape[-2:], depth, *(each.stride(i) for each in matrices.values() for i in (-2, -1))])
    operands: dict[str, Tensor | float] = {name: each[..., 0, 0] for name, each in matrices.items()}
    statement = "product(&out, &left, &right, &bias, &sizes)"
    return loop(statement, out.shape[:-2], operands | {"sizes": sizes[0]}, independent=False)


def _cycles(matrices: tuple[Tensor, ...]) -> float:
    """Roughly what a product costs this way round: multiplying, copying the right factor to strips, and storing."""
    out, left, right, _ = matrices
    (rows, columns), depth = out.shape[-2:], left.shape[-1]
    copied, stored = (columns / (8 if each.stride(-1) == 1 and columns >= 8 else 1) for each in (right, out))
    return rows * math.ceil(columns / 8) * depth / 2 + depth * copied + 1.5 * rows * stored


def _plain_product(out: Tensor, left: Tensor, right: Tensor) -> Loops:
    return _product(out, None, left, right)


# Layer normalisation. As separate operations, it would pass over its input some twenty times.


def _by_rows(function: str, size: int, tensors: dict[str, Tensor], *numbers: float) -> Loops:
    """Call a function of the prelude with a pointer to a row of each tensor. Those with one row share it."""
    if not size or any(each.dtype != torch.float32 for each in tensors.values()):
        return None
    loops, operands = [], dict[str, Tensor | float]()
    for name, each in tensors.items():
        if not each.is_contiguous():  # only inputs can be
            loops += _copy(copy := each.new_empty(each.shape), each)
            each = copy
        operands[name] = each.view(-1) if name in ("mean", "gain") else each.view(-1, size)[:, 0]
    named = {f"number{place}": number for place, number in enumerate(numbers)}
    statement = f"{function}({', '.join([*(f'&{name}' for name in tensors), *named])})"
    return loops + loop(statement, [tensors["mean"].numel()], operands | named, independent=False)


def _layer_norm(results: tuple[Tensor, ...], x: Tensor, shape: Sequence[int], *rest: Any) -> Loops:
    (out, mean, gain), (weight, bias, eps), size = results, rest, math.prod(shape)
    weight, bias = x.new_ones(size) if weight is None else weight, x.new_zeros(size) if bias is None else bias
    tensors = {"out": out, "mean": mean, "gain": gain, "x": x, "weight": weight, "bias": bias}
    return _by_rows(f"layer_norm<{size}>", size, tensors, eps)


def _layer_norm_backward(results: Any, gradient: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Loops:
    (mean, gain, weight, *_), size = rest, math.prod(shape)
    of_x, of_weight, of_bias = (x.new_empty(size) if each is None else each for each in results)
    tensors = {"of_x": of_x, "of_weight": of_weight, "of_bias": of_bias, "of_out": gradient, "x": x}
    tensors |= {"mean": mean, "gain": gain, "weight": x.new_ones(size) if weight is None else weight}
    loops = _by_rows(f"layer_norm_backward<{size}>", size, tensors)
    return None if loops is None else _copy(of_weight, 0) + _copy(of_bias, 0) + loops


# Adam

_ADAM_SETUP = """const T rate = lr / (1 - __builtin_pow(beta1, step)), gain = 1 / Sqrt(1 - __builtin_pow(beta2, step));
const T take1 = 1 - beta1, keep2 = beta2, take2 = 1 - beta2, epsilon = eps, kept = 1 - lr * apart, pull = within;"""
_ADAM = """const T g{gradient + pull * weights};
mean += take1 * (g - mean);
square = keep2 * square + take2 * g * g;
weights = kept * weights - rate * mean / (gain * Sqrt(square) + epsilon)"""


def _adam(decoupled: bool, _: None, *arguments: Any) -> Loops:
    *columns, _, steps, lr, beta1, beta2, decay, eps, amsgrad, maximize, scale, overflow = arguments
    if amsgrad or maximize or scale is not None or overflow is not None:
        return None
    apart, within = (float(decay), 0.0) if decoupled else (0.0, float(decay))
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "apart": apart, "within": within}
    loops = []
    for tensors in zip(*columns, steps, strict=True):
        operands = dict(zip(("weights", "gradient", "mean", "square", "step"), tensors, strict=True)) | options
        loops += loop(_ADAM, tensors[0].shape, operands, f"typedef {TYPES[tensors[0].dtype]} T;\n{_ADAM_SETUP}")
    return loops


# These take the arguments in the order of torch's schema.
_SHARED_KERNELS: dict[str, Callable[..., Loops]] = {
    "remainder.Scalar remainder.Tensor remainder.Scalar_Tensor": _remainder,
    "bucketize.Tensor": _bucketize,
    "cat.default": _cat,
    "stack.default": _stack,
    "constant_pad_nd.default": _pad,
    "sum.default": lambda out, x, _: _sum(out, x),
    "sum.dim_IntList": _sum,
    "linalg_vector_norm.default": _norm,
    "amax.default max.default": partial(_extreme, "maximum"),
    "amin.default min.default": partial(_extreme, "minimum"),
    "argmax.default": partial(_place_of_extreme, True),
    "argmin.default": partial(_place_of_extreme, False),
    "gather.default": _gather,
    "index_select.default": _index_select,
    "index.Tensor": _index,
    "index_put.default": _index_put,
    "take.default": _take,
    "scatter.src scatter_.src scatter.value scatter_.value": partial(_scatter, "="),
    "scatter_add.default scatter_add_.default": partial(_scatter, "+="),
    "index_add.default index_add_.default": _index_add,
    "mm.default bmm.default": _plain_product,
    "mv.default": lambda out, left, right: _plain_product(out[:, None], left, right[:, None]),
    "addmm.default baddbmm.default": _product,
    "native_layer_norm.default": _layer_norm,
    "native_layer_norm_backward.default": _layer_norm_backward,
    "_fused_adam_.default _fused_adam_.tensor_lr": partial(_adam, False),
    "_fused_adamw_.default _fused_adamw_.tensor_lr": partial(_adam, True),
}
_KERNELS = {name: kernel for names, kernel in _SHARED_KERNELS.items() for name in names.split()}
