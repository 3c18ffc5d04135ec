"""Optimisers, set up so that a CUDA graph or compiled code can replay their steps and follow their rate."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from wrappers.training.accelerate.graphed import is_compiling, is_tested_torch

_ONE = torch.ones(())  # a Python number would be wrapped in a new tensor for each weight


def adam(parameters: Iterable[Parameter], learning_rate: float) -> torch.optim.Adam:
    """Fused Adam. It can be captured or compiled, and `set_learning_rate` still reaches it afterwards."""
    parameters = list(parameters)
    kind = _DirectAdam if _is_direct(parameters[0]) else torch.optim.Adam
    return kind(parameters, **_options(parameters[0], learning_rate), capturable=parameters[0].is_cuda)


def adamw(parameters: Iterable[Parameter], learning_rate: float, weight_decay: float) -> torch.optim.AdamW:
    """Likewise AdamW."""
    parameters = list(parameters)
    kind = _DirectAdamW if _is_direct(parameters[0]) else torch.optim.AdamW
    options = _options(parameters[0], learning_rate)
    return kind(parameters, **options, weight_decay=weight_decay, capturable=parameters[0].is_cuda)


def sgd(parameters: Iterable[Parameter], learning_rate: float) -> torch.optim.SGD:
    """Likewise plain gradient descent."""
    parameters = list(parameters)
    return torch.optim.SGD(parameters, **_options(parameters[0], learning_rate))


class CentredRMSprop(torch.optim.Optimizer):
    """Divides each gradient by its running deviation, with decay 0.95 and ε = 0.01.

    Graves (2013) and DQN add ε inside the root. Torch adds it outside, which makes small gradients' steps far larger.
    So `torch.optim.RMSprop` could serve only that case, and it gives NaN where rounding takes a variance below 0.
    """

    def __init__(self, parameters: Iterable[Parameter], learning_rate: float, epsilon_inside: bool = True) -> None:
        parameters, self.epsilon_inside = list(parameters), epsilon_inside
        super().__init__(parameters, {"lr": parameters[0].new_tensor(learning_rate)})  # a CUDA graph sees it change
        for parameter in parameters:
            self.state[parameter] = {"mean": torch.zeros_like(parameter), "square": torch.zeros_like(parameter)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for parameter in group["params"]:
            gradient, state = parameter.grad, self.state[parameter]
            mean, square = state["mean"].lerp_(gradient, 0.05), state["square"].lerp_(gradient.square(), 0.05)
            variance = square.addcmul(mean, mean, value=-1).clamp_(min=0)  # rounding can take it below
            deviation = variance.add_(0.01).sqrt_() if self.epsilon_inside else variance.sqrt_().add_(0.01)
            parameter.addcdiv_(gradient * group["lr"], deviation, value=-1)


def set_learning_rate(optimiser: torch.optim.Optimizer, learning_rate: float) -> None:
    """Change the rate in a way that a captured update sees too."""
    for group in optimiser.param_groups:
        set_group_rate(group, learning_rate)


def set_group_rate(group: dict[str, Any], learning_rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(learning_rate)
    else:
        group["lr"] = learning_rate


def _options(weights: Parameter, learning_rate: float) -> dict[str, Any]:
    if weights.is_cuda:  # a graph would freeze a Python number, and the fused kernels read only float32
        return {"lr": torch.tensor(learning_rate, dtype=torch.float32, device=weights.device), "fused": True}
    rate = torch.tensor(learning_rate, dtype=torch.float64) if is_compiling() else learning_rate
    return {"lr": rate, "fused": weights.is_cpu}


def _is_direct(weights: Parameter) -> bool:
    return weights.is_cpu and is_tested_torch()


class _DirectAdam(torch.optim.Adam):
    """Torch's fused kernel without the Python around it, which takes longer than the kernel does for small networks.

    The kernel is private, so `adam` uses this only with the versions of torch that it has been tested on.
    """

    # Torch wraps these to hide them from torch.compile. The wrapper imports that compiler, which takes seconds.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for weights in group["params"]:
                if set_to_none:
                    weights.grad = None
                elif weights.grad is not None:
                    weights.grad.detach_().zero_()

    def step(self, closure: Any = None) -> Any:
        if closure or any(group["amsgrad"] for group in self.param_groups):
            return super().step(closure)
        for group in self.param_groups:
            if parameters := [weights for weights in group["params"] if weights.grad is not None]:
                self._move(parameters, group)
        return None

    step.hooked = True  # type: ignore[attr-defined]  # or Optimizer would wrap it in a profiler's record

    def _move(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weights] or self._new_state(weights) for weights in parameters]
        means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = group["betas"]
        kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        with torch.no_grad():
            torch._foreach_add_(steps, _ONE, alpha=1)
            kernel(parameters, [weights.grad for weights in parameters], means, squares, [], steps, **options)

    def _new_state(self, weights: Tensor) -> dict[str, Tensor]:
        state = self.state[weights]
        state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights))
        return state


class _DirectAdamW(_DirectAdam, torch.optim.AdamW):
    """Likewise AdamW, which differs only by an option in its groups."""
