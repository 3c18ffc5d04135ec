"""A replay buffer that lives on the training device."""

from typing import Any, NamedTuple

import numpy as np
import torch

from wrappers.errors import UsageError
from wrappers.training.environments import Step
from wrappers.training.task import Task

_MAX_BYTES = 64 * 2**30


class Batch(NamedTuple):
    """Sampled transitions. `continues` is true where the episode's next transition is in the buffer too."""

    observation: torch.Tensor  # [B, S]
    choice: torch.Tensor  # [B], int64
    parameters: torch.Tensor  # [B, P]
    reward: torch.Tensor  # [B]
    next_observation: torch.Tensor  # [B, S]
    terminated: torch.Tensor  # [B], 0 or 1
    duration: torch.Tensor  # [B]
    extra: torch.Tensor  # [B, extra_size], whatever the script stored
    continues: torch.Tensor  # [B], bool


class Replay:
    """A ring of transitions in one packed tensor. Sampling has fixed shapes and never waits for the device."""

    def __init__(self, task: Task, size: int, num_envs: int, device: torch.device, extra_size: int = 0) -> None:
        observation, parameters = task.observation_size, task.actions.num_parameters
        self._widths = [observation, 1, parameters, 1, observation, 1, 1, extra_size, 1]  # as the fields of Batch
        self._num_envs = num_envs
        self._capacity = -(-size // num_envs) * num_envs  # whole vector steps, so that a copy's rows are evenly spaced
        needed = 4 * self._capacity * sum(self._widths)
        cure = f"A replay of {size:,} transitions takes {needed / 2**30:,.1f} GiB. Lower its buffer size flag."
        if needed > _MAX_BYTES:
            raise UsageError(f"{cure} The limit is {_MAX_BYTES // 2**30} GiB.")
        try:
            self._rows = torch.empty(self._capacity, sum(self._widths), device=device)
        except RuntimeError:
            raise UsageError(f"{cure} That much is not free on {device}.") from None
        self._added = 0
        self._size = torch.zeros((), dtype=torch.int64, device=device)  # a tensor, so that a CUDA graph sees it grow
        self._unfinished: torch.Tensor | None = None

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, step: Step, extra: np.ndarray | None = None) -> None:
        """Store one transition from each copy."""
        if self._unfinished is not None:
            self._vector_step(self._added - self._num_envs)[:, -1] = self._unfinished
        columns = [*step[:6], step.duration, *([] if extra is None else [extra]), ~(step.terminated | step.truncated)]
        rows = torch.from_numpy(np.column_stack(columns).astype(np.float32, copy=False)).to(self._rows.device)
        # The newest rows have no successor yet, so they get their `continues` with the next step.
        self._unfinished = rows[:, -1].clone()
        rows[:, -1] = 0
        self._vector_step(self._added).copy_(rows)
        self._added += self._num_envs
        self._size.fill_(len(self))

    def sample(self, batch_size: int) -> Batch:
        """Uniform transitions, with replacement."""
        return self.sample_sequence(batch_size, 1)[0]

    def sample_sequence(self, batch_size: int, length: int) -> list[Batch]:
        """Uniform transitions and those that followed them. Past one that does not continue, that one repeats."""
        index = torch.randint(2**62, (batch_size,), device=self._rows.device) % self._size
        sequence = [self._read(index)]
        for _ in range(length - 1):
            index = (index + self._num_envs * sequence[-1].continues) % self._capacity
            sequence.append(self._read(index))
        return sequence

    def state_dict(self) -> dict[str, Any]:
        # Saving a slice would save the whole unfilled ring behind it.
        return {"rows": self._rows[: len(self)].to("cpu", copy=len(self) < self._capacity), "added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added, self._unfinished = state["added"], None  # the environments restart, so no episode goes on
        self._rows[: len(self)] = state["rows"]
        self._size.fill_(len(self))

    def _vector_step(self, first: int) -> torch.Tensor:
        return self._rows.narrow(0, first % self._capacity, self._num_envs)

    def _read(self, index: torch.Tensor) -> Batch:
        columns = self._rows.index_select(0, index).split(self._widths, dim=1)
        observation, choice, parameters, reward, next_observation, terminated, duration, extra, continues = columns
        return Batch(
            observation=observation,
            choice=choice.squeeze(1).long(),
            parameters=parameters,
            reward=reward.squeeze(1),
            next_observation=next_observation,
            terminated=terminated.squeeze(1),
            duration=duration.squeeze(1),
            extra=extra,
            continues=continues.squeeze(1) > 0,
        )
