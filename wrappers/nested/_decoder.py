"""The loss of reconstructing a nested observation from a latent vector."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import optree
import torch
from torch import Tensor

from wrappers.errors import UsageError
from wrappers.nested._nests import matching_leaves, named_leaves


def _squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).square()


def decoder_loss(
    latent: Tensor,
    decoders: Any,
    observations: Any,
    weights: Any = 1.0,
    loss: Callable[[Tensor, Tensor], Tensor] = _squared_error,
) -> tuple[Tensor, Any]:
    """The total loss of each row of ``latent``, and the nest of each leaf's share.

    ``weights`` is one number or a nest of them. ``loss(prediction, target)`` must not reduce its result.

    >>> decoders = {"x": torch.nn.Identity(), "y": torch.neg}
    >>> decoder_loss(torch.ones(1, 2), decoders, {"x": torch.zeros(1, 2), "y": torch.ones(1, 2)})
    (tensor([10.]), {'x': tensor([2.]), 'y': tensor([8.])})
    """
    leaves = named_leaves(decoders, "decoders")
    targets = matching_leaves(decoders, observations, "observations")
    weights = [weights] * len(leaves) if isinstance(weights, Real) else matching_leaves(decoders, weights, "weights")

    shares = []
    for (name, decoder), target, weight in zip(leaves.items(), targets, weights, strict=True):
        prediction = decoder(latent)
        target = torch.as_tensor(target, dtype=prediction.dtype, device=prediction.device)
        if prediction.shape != target.shape or target.shape[:1] != latent.shape[:1]:
            raise UsageError(
                f"{name} predicts shape {tuple(prediction.shape)} for an observation of shape {tuple(target.shape)}. "
                f"They must be equal, and have the latent's {len(latent)} rows."
            )
        errors = loss(prediction, target)
        if errors.shape[:1] != latent.shape[:1]:
            raise UsageError(f"loss must keep the batch axis, got shape {tuple(errors.shape)}. Pass reduction='none'.")
        shares.append(weight * errors.unsqueeze(-1).flatten(1).sum(1))
    return sum(shares[1:], shares[0]), optree.tree_structure(decoders).unflatten(shares)
