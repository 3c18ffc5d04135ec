"""CUDA graphs, and an optimiser that can be captured in one."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import optree
import torch

_Result = TypeVar("_Result")

_EAGER_CALLS = 3  # optimiser state and library workspaces must exist before the capture


def graphed(function: Callable[..., _Result], device: torch.device) -> Callable[..., _Result]:
    """On a GPU, replay `function` from a CUDA graph. Elsewhere, return it as it is.

    It must take tensors of fixed shapes, return tensors in any nest, and never read a tensor's value on the host.
    Python numbers that it reads are frozen at capture, so keep anything that changes in a tensor. Every call has the
    effect of exactly one eager call.
    """
    return _Graph(function) if device.type == "cuda" else function


def adam(parameters: Iterable[torch.nn.Parameter], learning_rate: float) -> torch.optim.Adam:
    """Fused Adam. On a GPU it can be captured, and `set_learning_rate` still reaches it afterwards."""
    parameters = list(parameters)
    device = parameters[0].device
    if device.type == "cuda":
        rate = torch.tensor(learning_rate, dtype=torch.float32, device=device)  # the only dtype the fused kernel reads
        return torch.optim.Adam(parameters, rate, fused=True, capturable=True)
    if device.type == "cpu":
        return _CpuAdam(parameters, learning_rate, fused=True)
    return torch.optim.Adam(parameters, learning_rate)


def set_learning_rate(optimiser: torch.optim.Optimizer, learning_rate: float) -> None:
    """Change the rate in a way that a captured update sees too."""
    for group in optimiser.param_groups:
        set_group_rate(group, learning_rate)


def set_group_rate(group: dict[str, Any], learning_rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(learning_rate)
    else:
        group["lr"] = learning_rate


class _CpuAdam(torch.optim.Adam):
    """Torch's fused kernel without the Python around it, which takes most of a small network's step."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        parameters = group["params"]
        gradients, states = [each.grad for each in parameters], [self.state[each] for each in parameters]
        if closure or len(self.param_groups) > 1 or not all(states) or any(each is None for each in gradients):
            return super().step(closure)
        means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = group["betas"]
        with torch.no_grad():
            torch._foreach_add_(steps, 1)
            return torch._fused_adam_(parameters, gradients, means, squares, [], steps, **options)

    step.hooked = True  # type: ignore[attr-defined]  # or Optimizer would wrap it in a profiler's record


class _Graph(Generic[_Result]):
    def __init__(self, function: Callable[..., _Result]) -> None:
        self._function = function
        self._eager_calls_left = _EAGER_CALLS
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[torch.Tensor] = []
        self._outputs: Any = None

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if self._eager_calls_left:
            self._eager_calls_left -= 1
            return self._warm_up(inputs)
        if self._graph is None:
            self._inputs = [tensor.clone() for tensor in inputs]
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):  # records the work without doing it
                self._outputs = self._function(*self._inputs)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            if tensor.shape != fixed.shape:  # copy_ would broadcast
                raise ValueError(f"The graph was captured for shape {tuple(fixed.shape)}, not {tuple(tensor.shape)}.")
            fixed.copy_(tensor)
        self._graph.replay()
        return optree.tree_map(torch.clone, self._outputs)  # the next replay overwrites them

    def _warm_up(self, inputs: tuple[torch.Tensor, ...]) -> _Result:
        """A real call, on the side stream that capture requires."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")  # Adam cannot know that a capture will follow
            outputs = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs
