"""Each loop and each rewrite gives what torch gives, on other numbers than those that were recorded."""

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan
from torch.testing import assert_close

from wrappers.training import graphed
from wrappers.training.accelerate.compiler import kernels, recording, rewrites


def replayed(function, *inputs):
    """The function after its eager calls and its recording, which have these inputs."""
    function = graphed(function, torch.device("cpu"))
    for _ in range(4):
        function(*inputs)
    return function


def by_torch(function):
    (captured,) = function._recordings.values()
    return {str(step.operation) for step in captured.replay._work._steps if isinstance(step, recording.TorchCall)}


# x and y are floats [5, 19], so that loops have a vector part and a rest. `i` is [5, 3], from 0 to 4.
SMOOTH = {
    "arithmetic": lambda x, y, i: (1 - x).add(y[0], alpha=3).sub(2) * y / (y.abs() + 1) + (x**2 + 1).reciprocal(),
    "fused": lambda x, y, i: x.addcmul(y, x, value=2).addcdiv(x, y.exp(), value=-3).lerp(y, 0.2).lerp(x, y),
    "limits": lambda x, y, i: x.clamp(-1, 1) + x.clamp(min=y) + x.clamp(max=0.5) + x.maximum(y) - x.minimum(y),
    "one limit": lambda x, y, i: x.clamp_min(0.1) + x.clamp_max(y),
    "choices": lambda x, y, i: torch.where(x > y, x, 2.0).masked_fill(y < 0, 3) * y,
    "activations": lambda x, y, i: (
        x.relu() + x.tanh() + x.sigmoid() + F.silu(y) + F.softplus(y, 2, 1) + F.logsigmoid(y)
    ),
    "roots": lambda x, y, i: x.exp().sqrt() + x.expm1() + y.exp().rsqrt().log1p() + (y * y + 1).log(),
    "joins": lambda x, y, i: torch.cat([x, torch.stack([y[:, 0], x[:, 3]], 1), F.pad(y.T[2:7], (1, 2), value=4)], 1),
    "sums": lambda x, y, i: x.sum(0) * x.sum() + y.mean(1, True) + y.mean() + x[0].dot(y[1]) + x.norm(dim=0),
    "deviations": lambda x, y, i: sum(torch.std_mean(x, 0)) + y.std(correction=0) + y.var(1, keepdim=True),
    "extremes": lambda x, y, i: x.amax(1, True) + x.amin(0) + y.max() - y.min(),
    "softmax": lambda x, y, i: x.log_softmax(1) + y.softmax(0) + x.logsumexp(1, True),
    "layer norm": lambda x, y, i: F.layer_norm(x, [19], y[0], y[1]) + F.layer_norm(y, [5, 19]),
    "layer norm of other layouts": lambda x, y, i: (
        F.layer_norm(x.T, [5], y[:, 0]).T + F.layer_norm(y, [19], bias=x[0]).sum(0) + F.layer_norm(x[0], [19])
    ),
    "layer norm of a constant": lambda x, y, i: F.layer_norm(x.detach(), [19], x[0], y[1]),
    "layer norm of no rows": lambda x, y, i: x + F.layer_norm(x.detach()[:0], [19], y[0], y[1]).sum(0),
    "losses": lambda x, y, i: F.mse_loss(x, y) + F.huber_loss(x, y, "none", 0.7) + F.huber_loss(y, x, "sum"),
    "look-ups": lambda x, y, i: x.gather(1, i) + y.index_select(1, i[0]),
    "indices on any axes": lambda x, y, i: x[:, i - 2].sum(1) + y[i - 1].sum(2) + x[:, None][:, 0 * i[0], i[1]],
    "rows": lambda x, y, i: F.embedding(i, x).sum(1) + y[:1, :1].repeat(5, 19) + y[0].repeat(5, 2)[:, 3:22],
    "sums by index": lambda x, y, i: x.scatter_add(1, i, y[:, :3]).index_add(0, i[:, 0], y),
    "products": lambda x, y, i: F.linear(x.T @ y, x.T @ x, y[0]) + x.T @ y[:, 0],
    "batched products": lambda x, y, i: x[:, None, :16].baddbmm(
        y[:, :, None] @ x[:, None, :7], x[:, :7, None].expand(5, 7, 16)
    ),
}
OTHER = {
    "tests": lambda x, y, i: torch.stack([x <= y, x >= 0, x != y, x.isinf(), x.isnan(), x.logical_not()]),
    "logic": lambda x, y, i: ((i == 2) | ~(i < 1.5) & (i > 0)).logical_or(i == 0).logical_and(i - 3),
    "integers": lambda x, y, i: (i - 2) % 3 + (i - 2) % (-1 - i) + ~i + (i > 1).sum() + (4 * x[:, :3]).long(),
    "other types": lambda x, y, i: (x.double().exp().tanh() + i[:, :1].byte() / 255 + i.int()[0, 0]).float(),
    "places": lambda x, y, i: torch.cat([x.argmax(1), y.argmin(0), (0 * x).argmax(1)]),
    "buckets": lambda x, y, i: torch.stack([torch.bucketize(i / 1, torch.arange(3.0), right=r) for r in (False, True)]),
    "indices": lambda x, y, i: x[i - 2].sum(2) + x[i, i[0]] + y.take(i),
    "in place": lambda x, y, i: x.clone().scatter_(1, i, 7).scatter_(1, i[:, :1], y).mul_(2).T[1:].copy_(y.T[:-1]),
    "fills": lambda x, y, i: x.new_ones(19) + torch.full_like(x, 3) + torch.zeros(1).fill_(2) + x.clone().zero_(),
    "more fills": lambda x, y, i: torch.ones(1) + torch.full((1,), 2.0) + x.new_full((1,), 3) + torch.zeros_like(x),
    "constants": lambda x, y, i: torch.tensor([1.0]).add_(x[0, 0]) + torch.arange(19).mul_(2),
    "nothing": lambda x, y, i: torch.cat([x[:, :0] + 1, y], 1) + x[:, :0].sum(1, True) + x.scatter(1, i[:, :0], y),
}


def everything(x, y, i):
    results = {name: case(x, y, i) for name, case in OTHER.items()}
    for name, case in SMOOTH.items():
        leaves = x.detach().requires_grad_(), y.detach().requires_grad_()
        value = case(*leaves, i)
        results[name] = value.detach(), torch.autograd.grad(value, leaves, value.detach().tanh())
    return results


def test_values_and_gradients_agree_with_torchs(compiler):
    def inputs():
        return torch.randn(5, 19), torch.randn(5, 19), torch.randint(5, (5, 3))

    function = replayed(everything, *inputs())
    assert by_torch(function) == set()
    for each in inputs(), inputs():
        assert_close(function(*each), everything(*each), atol=1e-4, rtol=1e-4)


def test_every_name_in_the_tables_is_one_of_torchs():
    """A misspelt one would only be slow."""
    for name in *kernels._ELEMENTWISE, *kernels._TESTS:
        assert hasattr(torch.ops.aten, name), name
    for name, overload in (each.split(".") for each in (*kernels._KERNELS, *rewrites.REWRITES)):
        assert overload in getattr(torch.ops.aten, name).overloads(), name


def test_functions_are_accurate_over_all_floats_and_keep_nans(compiler):
    def functions(x):
        rows = x.view(-1, 72)
        limited = x.relu(), x.clamp(-1, 1), x.maximum(x.roll(1)), rows.amax(1), rows.amin(1), rows.argmax(1)
        return x.exp(), x.expm1(), x.tanh(), x.log(), x.log1p(), x.sigmoid(), x.sqrt(), x.asinh(), *limited

    sizes = torch.cat([torch.logspace(-44, 38, 1000), torch.linspace(0, 90, 4000), torch.tensor([1, 88.7, inf, nan])])
    x = torch.cat([sizes, -sizes])
    assert_close(replayed(functions, torch.ones_like(x))(x), functions(x), atol=1e-37, rtol=5e-7, equal_nan=True)


def test_products_of_awkward_sizes_and_layouts(compiler):
    def products(x):
        square, tall = x[:67, :67], x[:, 3:36]
        shifted = torch.addmm(x[:, :1], x[:, ::2], x[:35, :32])
        deep = torch.addmm(x[0, :7], x.view(7, 700), x.view(700, 7)) / 9, x.view(4, -1) @ x.view(4, -1).T / 99
        return *deep, square @ square.T, tall.T @ tall, x[:1] @ x.T, x @ x[:1].T, shifted

    function, x = replayed(products, torch.zeros(70, 70)), torch.randn(70, 70)
    assert by_torch(function) == set()
    assert_close(function(x), products(x), atol=1e-4, rtol=1e-4)


def test_a_layers_product_with_whole_and_partial_squares_of_weights(compiler):
    def layers(x, weights):
        return [
            F.linear(x[:, :inputs], weights[:outputs, :inputs]) for inputs, outputs in ((32, 64), (37, 48), (40, 65))
        ]

    function = replayed(layers, torch.zeros(96, 40), torch.zeros(65, 40))
    inputs = torch.randn(96, 40), torch.randn(65, 40)
    assert_close(function(*inputs), layers(*inputs), atol=1e-4, rtol=1e-4)


def test_operations_without_a_loop_are_left_to_torch(compiler):
    def mixed(x):
        values, places = (2 * x).sort()
        return values.cumsum(0).div(2, rounding_mode="floor") + places, torch.addmm(x, x[:, None], x[None], alpha=2)

    function, x = replayed(mixed, torch.zeros(9)), torch.randn(9)
    assert by_torch(function) == {
        f"aten.{name}" for name in ("sort.default", "cumsum.default", "div.Tensor_mode", "addmm.default")
    }
    assert_close(function(x), mixed(x))


def test_a_wrong_index_or_divisor_raises(compiler):
    table = torch.arange(3.0)
    function = replayed(lambda i: (table.gather(0, i[:1]), table[i[1:2]], 7 % i[2]), torch.ones(3, dtype=torch.int64))
    assert function(torch.tensor([2, -3, 4])) == (2, 0, 3)
    for wrong in [3, 0, 1], [-1, 0, 1], [0, -4, 1], [0, 3, 1], [0, 0, 0]:
        with pytest.raises(IndexError, match="--no-compile"):
            function(torch.tensor(wrong))
