"""Torch's operations in terms of simpler ones, which have loops. Each takes its arguments in the schema's order."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_MEAN, _SUM = 1, 2  # a loss's `reduction`


def _count(x: Tensor, dims: list[int] | None) -> int:
    return math.prod(x.shape[dim] for dim in dims) if dims and x.ndim else x.numel()


def _mean(x: Tensor, dims: list[int] | None, keepdim: bool, dtype: torch.dtype | None = None) -> Tensor:
    return x.sum(dims, keepdim, dtype=dtype).div_(_count(x, dims))


def _var_mean(x: Tensor, dims: list[int] | None, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    freedom = max(_count(x, dims) - (1 if correction is None else correction), 0)
    squares = (x - x.mean(dims, True)).square().sum(dims, keepdim)
    return squares.div_(freedom), x.mean(dims, keepdim)


def _std_mean(*arguments: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*arguments)
    return variance.sqrt_(), mean


def _power(x: Tensor, exponent: float) -> Any:
    if exponent not in (1, 2, 3):
        return NotImplemented
    return x.clone() if exponent == 1 else x * x if exponent == 2 else x * x * x


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x.contiguous() - x.amax(dim, True)
    return shifted.sub_(shifted.exp().sum(dim, True).log_())


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    powers = (x.contiguous() - x.amax(dim, True)).exp_()
    return powers.div_(powers.sum(dim, True))


def _log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, _: torch.dtype) -> Tensor:
    return gradient.addcmul(output.exp(), gradient.sum(dim, True), value=-1).contiguous()


def _softmax_backward(gradient: Tensor, output: Tensor, dim: int, _: torch.dtype) -> Tensor:
    weighted = output * gradient
    return weighted.addcmul_(output, weighted.sum(dim, True), value=-1)


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    top = x.amax(dims, True)
    top.masked_fill_(top.isinf(), 0)
    result = (x - top).exp_().sum(dims, keepdim).log_()
    return result.add_(top.view_as(result))


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    small = x.contiguous().abs().neg_().exp_()
    return small.log1p().neg_().add_(x.clamp(max=0)), small


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    size = (x - target).abs_()
    inside = size.clamp(max=delta)
    return _reduced(size.sub_(inside, alpha=0.5).mul_(inside), reduction)


def _chained(slopes: Tensor, gradient: Tensor, reduction: int, times: float = 1) -> Tensor:
    return slopes.mul_(gradient * (times / slopes.numel() if reduction == _MEAN else float(times)))


def _huber_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _chained((x - target).clamp_(-delta, delta), gradient, reduction)


def _within_zeros(view: Callable[..., Tensor], gradient: Tensor, shape: Sequence[int], *where: int) -> Tensor:
    out = gradient.new_zeros(shape)
    view(out, *where).copy_(gradient)
    return out


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    out = x.new_empty([count * size for count, size in zip(counts, shape, strict=True)])
    tiles = out.view([each for pair in zip(counts, shape, strict=True) for each in pair])
    tiles.copy_(x.view([each for size in shape for each in (1, size)]))
    return out


def _embedding(table: Tensor, rows: Tensor, *_: object) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])


def _embedding_backward(gradient: Tensor, rows: Tensor, count: int, padding: int, by_frequency: bool) -> Any:
    if padding >= 0 or by_frequency:
        return NotImplemented
    width = gradient.shape[-1]
    return gradient.new_zeros(count, width).index_add_(0, rows.flatten(), gradient.reshape(-1, width))


def _each(method: Callable[..., Tensor], *arguments: Any) -> None:
    """An in-place `_foreach_` operation, one tensor at a time."""
    count = len(arguments[0])
    for row in zip(*(each if isinstance(each, list) else [each] * count for each in arguments), strict=True):
        method(*row)


def _drawn(draw: Callable[[Tensor], Tensor], x: Tensor, *options: Any) -> Any:
    """The same numbers as `rand_like` or `randn_like` give, drawn in place."""
    dtype, *_, memory_format = options
    return draw(torch.empty_like(x, dtype=dtype, memory_format=memory_format))


def _randint(high: int, shape: Sequence[int], dtype: torch.dtype | int, *_: object) -> Any:
    return torch.empty(shape, dtype=dtype if isinstance(dtype, torch.dtype) else torch.int64).random_(0, high)


# They are used only where the first tensor, if there is one, holds floats.
# One that returns NotImplemented has done nothing.
REWRITES: dict[str, Callable[..., Any]] = {
    "mean.default": lambda x, dtype: _mean(x, None, False, dtype),
    "mean.dim": _mean,
    "std_mean.correction": _std_mean,
    "std.correction": lambda *arguments: _std_mean(*arguments)[0],
    "var.correction": lambda *arguments: _var_mean(*arguments)[0],
    "dot.default": lambda x, y: (x * y).sum(),
    "pow.Tensor_Scalar": _power,
    "_log_softmax.default": _log_softmax,
    "_log_softmax_backward_data.default": _log_softmax_backward,
    "_softmax.default": _softmax,
    "_softmax_backward_data.default": _softmax_backward,
    "logsumexp.default": _logsumexp,
    "log_sigmoid_forward.default": _log_sigmoid,
    "mse_loss.default": lambda x, target, reduction: _reduced((x - target).square(), reduction),
    "mse_loss_backward.default": lambda gradient, x, target, reduction: _chained(x - target, gradient, reduction, 2),
    "huber_loss.default": _huber,
    "huber_loss_backward.default": _huber_backward,
    "slice_backward.default": partial(_within_zeros, torch.ops.aten.slice.Tensor),
    "select_backward.default": partial(_within_zeros, torch.select),
    "repeat.default": _repeat,
    "embedding.default": _embedding,
    "embedding_dense_backward.default": _embedding_backward,
    "rand_like.default": partial(_drawn, Tensor.uniform_),
    "randn_like.default": partial(_drawn, Tensor.normal_),
    "randint.default": _randint,
    "_foreach_add_.Scalar": partial(_each, Tensor.add_),
    "_foreach_add_.List": partial(_each, lambda x, other, alpha: x.add_(other, alpha=alpha)),
    "_foreach_add_.Tensor": partial(_each, lambda x, other, alpha: x.add_(other, alpha=alpha)),
    "_foreach_mul_.Tensor": partial(_each, Tensor.mul_),
    "_foreach_lerp_.Scalar": partial(_each, Tensor.lerp_),
    "_foreach_zero_.default": partial(_each, Tensor.zero_),
    "_foreach_norm.Scalar": lambda xs, order, dtype: [torch.linalg.vector_norm(x, order, dtype=dtype) for x in xs],
}
