"""What a teacher would have done in an on-policy script's own states, for as long as the policy is held near it."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wrappers.training.accelerate.graphed import graphed
from wrappers.training.run.run import Run

_THINNING = 4  # a rule can be slow to ask
_ROLLOUTS = 32


class Advice:
    """Keeps the teacher's actions for a quarter of the steps of the latest rollouts. Checkpoints hold none."""

    def __init__(self, run: Run, update: Callable[..., Any], batch_size: int = 128) -> None:
        self._batch_size = batch_size
        self._run, self._update, self._columns = run, graphed(update, run.device), list[Tensor]()
        self._rollouts = collections.deque[list[Tensor]](maxlen=_ROLLOUTS)

    def collect(self, observation: Tensor) -> None:
        """Ask about a rollout's observations [T, N, S]."""
        assert self._run.teacher
        rows = observation.flatten(0, 1)
        rows = rows[torch.randperm(len(rows), device=rows.device)[::_THINNING]]
        action = self._run.teacher.act(rows.cpu().numpy(), apart=True)
        self._rollouts.append([rows, *(torch.as_tensor(part, device=rows.device) for part in action)])
        self._columns = [torch.cat(column) for column in zip(*self._rollouts, strict=True)]

    def update(self, *minibatch: Tensor) -> Any:
        """The script's update, also given observations, the teacher's choices [B, C] and parameters, and `run.hold`."""
        rows = torch.randint(len(self._columns[0]), (self._batch_size,), device=self._run.device)
        hold = torch.tensor(self._run.hold, device=self._run.device)
        return self._update(*minibatch, *(column[rows] for column in self._columns), hold)
