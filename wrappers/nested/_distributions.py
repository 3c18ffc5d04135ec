"""A nest of independent torch distributions, treated as one distribution."""

from typing import Any

import optree
import torch
from torch import Tensor
from torch.distributions import Distribution

from wrappers.errors import UsageError
from wrappers.nested._nests import matching_leaves, named_leaves


def log_prob(distributions: Any, actions: Any) -> Tensor:
    """The log-probability of a nest of actions, with the distributions' batch shape.

    >>> coin = torch.distributions.Categorical(torch.tensor([0.5, 0.5]))
    >>> log_prob({"a": coin, "b": coin}, {"a": torch.tensor(0), "b": torch.tensor(1)}).exp()
    tensor(0.2500)
    """
    leaves, terms = _leaves(distributions), []
    for (name, leaf), action in zip(leaves.items(), matching_leaves(distributions, actions, "actions"), strict=True):
        action, shape = torch.as_tensor(action), leaf.batch_shape + leaf.event_shape
        if action.shape != shape:  # torch would broadcast it
            raise UsageError(f"The action for {name} must have shape {tuple(shape)}, got {tuple(action.shape)}.")
        terms.append(leaf.log_prob(action))
    return _total(terms)


def sample(distributions: Any) -> Any:
    """A nest of samples, without gradients."""
    _leaves(distributions)
    return optree.tree_map(lambda leaf: leaf.sample(), distributions)


def rsample(distributions: Any) -> Any:
    """A nest of reparameterised samples, through which gradients flow."""
    for name, leaf in _leaves(distributions).items():
        if not leaf.has_rsample:
            raise UsageError(f"{name} ({type(leaf).__name__}) has no reparameterised sample. Use sample instead.")
    return optree.tree_map(lambda leaf: leaf.rsample(), distributions)


def entropy(distributions: Any) -> Tensor:
    """The exact entropy. Every leaf must have a formula for it."""
    terms = []
    for name, leaf in _leaves(distributions).items():
        try:
            terms.append(leaf.entropy())
        except NotImplementedError:
            raise UsageError(
                f"{name} ({type(leaf).__name__}) has no formula for its entropy. Use entropy_with_fallback instead."
            ) from None
    return _total(terms)


def entropy_with_fallback(distributions: Any, num_samples: int = 1) -> tuple[Tensor, Tensor]:
    """The entropy, to report, and a surrogate, to differentiate. Leaves with no formula are sampled.

    >>> value, surrogate = entropy_with_fallback([torch.distributions.Poisson(3.0)], num_samples=100_000)
    >>> round(value.item(), 1)
    1.9
    """
    if num_samples < 1:
        raise UsageError(f"num_samples must be at least 1, got {num_samples}.")
    terms = [_leaf_entropy(leaf, num_samples) for leaf in _leaves(distributions).values()]
    return _total([value for value, _ in terms]), _total([surrogate for _, surrogate in terms])


def _leaf_entropy(leaf: Distribution, num_samples: int) -> tuple[Tensor, Tensor]:
    try:
        value = leaf.entropy()
    except NotImplementedError:
        if not (leaf.has_rsample and _is_continuous(leaf)):
            # At a fixed sample the gradient of -log p averages to zero. The entropy's is -E[log p ∇log p].
            log_p = leaf.log_prob(leaf.sample((num_samples,)))
            return -log_p.mean(0), -0.5 * log_p.square().mean(0)
        value = -leaf.log_prob(leaf.rsample((num_samples,))).mean(0)
    return value, value


def _is_continuous(leaf: Distribution) -> bool:
    """A straight-through sample has ``rsample`` too, but its gradient is biased."""
    try:
        return not (leaf.support is not None and leaf.support.is_discrete)
    except NotImplementedError:  # a distribution need not declare its support
        return True


def _leaves(distributions: Any) -> dict[str, Distribution]:
    leaves = named_leaves(distributions, "distributions")
    for name, leaf in leaves.items():
        if not isinstance(leaf, Distribution):
            raise UsageError(f"{name} must be a torch distribution, got {type(leaf).__name__}.")
    if len({leaf.batch_shape for leaf in leaves.values()}) > 1:
        shapes = ", ".join(f"{name} has {tuple(leaf.batch_shape)}" for name, leaf in leaves.items())
        raise UsageError(f"Batch shapes must be equal, but {shapes}. Wrap a vector leaf in Independent.")
    return leaves


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
