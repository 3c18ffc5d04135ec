"""Bringing vectors to unit scale, with statistics that are saved as part of the network."""

import numpy as np
import torch
from torch import nn

_LIMIT = 10.0


class Scaler(nn.Module):
    """Maps x to (x − centre) / spread. It starts as the identity; `fit_bounds` or `update` sets it.

    >>> scaler = Scaler(1)
    >>> scaler.update(torch.tensor([[990.0], [1010.0]]))
    >>> scaler(torch.tensor([[1020.0]]))
    tensor([[2.]])
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(size))
        self.spread = nn.Buffer(torch.ones(size))
        self.limit = nn.Buffer(torch.tensor(torch.inf))
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.squares = nn.Buffer(torch.zeros(size, dtype=torch.float64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.centre) / self.spread).clamp_(-self.limit, self.limit)

    def fit_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        """Map [low, high] to [−1, 1]. Entries without a real range are left as they are."""
        # Many environments write float32's largest number to mean "unbounded".
        bounded = (low < high) & (np.maximum(-low, high) < 1e30)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.centre.copy_(torch.from_numpy((high + low) / 2))
        self.spread.copy_(torch.from_numpy((high - low) / 2))

    def update(self, batch: torch.Tensor) -> None:
        """Standardise by everything seen so far, this batch [N, size] included, and limit the result to ±10."""
        batch = batch.double()
        before = batch - self.mean
        self.count.add_(len(batch))
        self.mean.add_(before.sum(0) / self.count)
        self.squares.add_((before * (batch - self.mean)).sum(0))  # Welford's update, a batch at a time
        deviation = (self.squares.clamp(min=0) / self.count).sqrt()
        varies = deviation > 1e-7 * self.mean.abs()  # less than float32 can resolve is a constant
        self.centre.copy_(self.mean)
        self.spread.copy_(torch.where(varies, deviation, 1.0))
        self.limit.fill_(_LIMIT)
