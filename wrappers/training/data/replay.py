"""A replay buffer that lives on the training device."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from wrappers.envs.batch import Step
from wrappers.envs.task import Task
from wrappers.errors import UsageError
from wrappers.memory import available_memory
from wrappers.training.accelerate.trace import keeps_changing
from wrappers.training.data.image_store import ImageStore, filled_part
from wrappers.training.data.rare_rewards import RareRewards


class Batch(NamedTuple):
    """Sampled transitions. `continues` is true where the episode's next transition is in the buffer too."""

    observation: torch.Tensor  # [B, S]
    choice: torch.Tensor  # int64 [B, C], or [B] if the task's choices are joint
    parameters: torch.Tensor  # [B, P]
    reward: torch.Tensor  # [B]
    next_observation: torch.Tensor  # [B, S]
    terminated: torch.Tensor  # [B], 0 or 1
    duration: torch.Tensor  # [B]
    extra: torch.Tensor  # [B, extra_size], whatever the script stored
    continues: torch.Tensor  # [B], bool


def _widths(task: Task, extra_size: int) -> list[int]:
    """How many columns of a row each field of a `Batch` takes. Pixels are kept apart."""
    observation = task.observation_size - (math.prod(task.image_shape) if task.image_shape else 0)
    return [observation, len(task.choice_sizes), task.actions.num_parameters, 1, observation, 1, 1, extra_size, 1]


class Replay:
    """A ring of transitions in one packed tensor, with any pixels kept apart as bytes.

    Sampling has fixed shapes and never waits for the device. With `share_rare_rewards`, sampled rewards are as
    `RareRewards` shifts them, unless observations have images. The stored ones stay true.
    """

    def __init__(
        self,
        task: Task,
        size: int,
        num_envs: int,
        device: torch.device,
        extra_size: int = 0,
        share_rare_rewards: bool = False,
    ) -> None:
        self._pixels = math.prod(task.image_shape) if task.image_shape else 0
        self._widths = _widths(task, extra_size)
        self._num_envs = num_envs
        self._capacity = -(-size // num_envs) * num_envs  # whole vector steps, so that a copy's rows are evenly spaced
        if max(task.choice_sizes) > 2**24:  # as far as float32 counts
            raise UsageError(f"A replay holds up to {2**24:,} joint choices. Offer fewer, or use algos/ppo.py.")

        needed = 4 * self._capacity * sum(self._widths)
        frames = self._pixels, task.frame_stack, self._capacity, num_envs
        needed += ImageStore.bytes_needed(*frames) if self._pixels else 0
        cure = f"A replay of {size:,} transitions takes {needed / 2**30:,.1f} GiB. Lower its buffer size flag."
        # The system would grant more than it has, and end the run hours later as the ring fills.
        if device.type == "cpu" and needed > (available := available_memory()):
            raise UsageError(f"{cure} The memory available is {available / 2**30:,.1f} GiB.")
        try:
            self._rows = torch.empty(self._capacity, sum(self._widths), device=device)
            self._images = ImageStore(*frames, device) if self._pixels else None
        except RuntimeError:
            raise UsageError(f"{cure} That much is not free on {device}.") from None

        self._host_rows = self._rows.numpy() if device.type == "cpu" else None  # NumPy writes several times as fast
        self._added = self._length = self._shared = 0
        self._rare = RareRewards() if share_rare_rewards and not task.image_shapes else None
        self._shift = torch.zeros(self._capacity if self._rare else 0, device=device)
        # Tensors, so that a CUDA graph sees them change.
        self._size, self._first = torch.zeros(2, dtype=torch.int64, device=device)
        self._newest: np.ndarray | None = None

    @classmethod
    def from_state(cls, state: dict[str, Any], task: Task, size: int, num_envs: int, device: torch.device) -> Self:
        """The replay that was built with these arguments and saved as `state`, whatever its `extra_size`."""
        replay = cls(task, size, num_envs, device, extra_size=state["rows"].shape[1] - sum(_widths(task, 0)))
        replay.load_state_dict(state)
        return replay

    def __len__(self) -> int:
        keeps_changing("len(replay)")
        return self._length

    @property
    def capacity(self) -> int:
        """How many rows the ring has. Transition i, counted over all copies, goes to row i % capacity."""
        return self._capacity

    @property
    def added(self) -> int:
        """How many transitions have ever been added. The newest `len(self)` of them are held."""
        keeps_changing("replay.added")
        return self._added

    def add(self, step: Step, extra: np.ndarray | None = None) -> None:
        """Store one transition from each copy. One that was `lost` ends its episode, and another's stands in."""
        if np.count_nonzero(lost := step.lost):
            if self._newest is not None:
                self._newest[lost, -1] = 0
            if lost.all():
                return
            source = np.arange(len(lost))
            source[lost] = np.resize(source[~lost], np.count_nonzero(lost))
            step = Step(*(field[source] for field in step))._replace(truncated=step.truncated | lost)
            extra = None if extra is None else extra[source]
        pixels, row = self._pixels, self._added % self._capacity
        columns = [
            *(step.observation[:, pixels:], step.choice.reshape(self._num_envs, -1), step.parameters),
            step.reward[:, None],
            *(step.next_observation[:, pixels:], step.terminated[:, None], step.duration[:, None]),
            *([] if extra is None else [extra]),
            ~(step.terminated | step.truncated)[:, None],
        ]
        rows = np.concatenate(columns, axis=1, dtype=np.float32)
        # The newest rows have no successor yet, so they get their `continues` with the next step.
        if self._newest is not None:
            self._write((row - self._num_envs) % self._capacity, self._newest)
        self._newest = rows.copy()
        rows[:, -1] = 0
        self._write(row, rows)
        if self._images:
            self._images.add(row, step.observation[:, :pixels], step.next_observation[:, :pixels])
        self._added += self._num_envs
        self._keep(self._length + self._num_envs)
        if self._rare and self._added - self._shared >= self._period:
            self._share(self._rare)

    def sample(self, batch_size: int) -> Batch:
        """Uniform transitions, with replacement."""
        return self.sample_sequence(batch_size, 1)[0]

    def sample_sequence(self, batch_size: int, length: int) -> list[Batch]:
        """Uniform transitions and those that followed them. Past one that does not continue, that one repeats."""
        index = self.draw(batch_size)
        sequence = [self._read(index)]
        for _ in range(length - 1):
            index = (index + self._num_envs * sequence[-1].continues) % self._capacity
            sequence.append(self._read(index))
        return sequence

    def draw(self, batch_size: int) -> torch.Tensor:
        """The numbers of uniform rows, with replacement."""
        index = torch.randint(2**62, (batch_size,), device=self._rows.device) % self._size
        return (index + self._first) % self._capacity if self._images else index  # only images leave gaps in the ring

    def window(self, rows: torch.Tensor, before: int, after: int) -> tuple[Batch, torch.Tensor]:
        """Each row's transition with those of the same copy before and after it, across the ends of episodes.

        The fields are [before + 1 + after, B, ...]. So is the second result, which is false for places older or newer
        than anything held. Those are filled with the row itself, and do not continue.
        """
        age = (rows - self._first) % self._capacity
        ages = age + self._num_envs * torch.arange(-before, after + 1, device=rows.device)[:, None]
        held = (ages >= 0) & (ages < self._size)
        flat = self._read(((torch.where(held, ages, age) + self._first) % self._capacity).flatten())
        batch = Batch(*(field.view(*held.shape, *field.shape[1:]) for field in flat))
        return batch._replace(continues=batch.continues & held), held

    def batches(self, batch_size: int) -> Iterator[Batch]:
        """Every transition once, oldest first."""
        numbers = torch.arange(self._added - self._length, self._added, device=self._rows.device)
        return map(self._read, (numbers % self._capacity).split(batch_size))

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"rows": filled_part(self._rows, self._added), "added": self._added}
        return state | {"frames": self._images.state_dict(len(state["rows"]))} if self._images else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added, self._newest = state["added"], None  # the environments restart, so no episode goes on
        self._rows[: self._added] = state["rows"]
        self._first.zero_()
        if self._images:
            self._images.load_state_dict(state["frames"])
        self._keep(self._added)

    @property
    def _period(self) -> int:
        """The transitions after which rare rewards are shared anew."""
        return max(1024, self._length // 32)

    def _share(self, rare: RareRewards) -> None:
        rows, reward = self._rows[: self._length], sum(self._widths[:3])
        columns = rows[:, :reward], rows[:, reward], rows[:, sum(self._widths[:5])]
        new = torch.arange(max(self._shared, self._added - self._length), self._added) % self._capacity
        for part in new.split(self._period + self._num_envs):  # several after a resume, lest all be forgotten at once
            rare.observe(*(column[part] for column in columns))
        self._shift[: self._length], self._shared = rare.shift(*columns), self._added
        # The rows that are overwritten before the next call must not inherit a shift.
        coming = torch.arange(max(1024, self._length // 16) + self._num_envs)
        self._shift[(self._added + coming) % self._capacity] = 0

    def _keep(self, length: int) -> None:
        """Sample from the newest `length` rows, less those that have been overwritten or have lost a frame."""
        length = min(length, self._capacity)
        if self._images:
            while length and not self._images.is_whole((self._added - length) % self._capacity):
                length -= self._num_envs
        if self._added != length:
            self._first.fill_(self._added - length)
        if length != self._length:
            self._length = length
            self._size.fill_(length)

    def _write(self, row: int, rows: np.ndarray) -> None:
        if self._host_rows is None:
            self._rows[row : row + self._num_envs] = torch.from_numpy(rows)
        else:
            self._host_rows[row : row + self._num_envs] = rows

    def _read(self, index: torch.Tensor) -> Batch:
        columns = self._rows.index_select(0, index).split_with_sizes(self._widths, dim=1)
        observation, choice, parameters, reward, next_observation, terminated, duration, extra, continues = columns
        if self._images:  # the rows hold only the masks
            observation, next_observation = (
                torch.cat([image, mask.byte()], dim=1) if mask.numel() else image
                for image, mask in zip(self._images.read(index), (observation, next_observation), strict=True)
            )
        return Batch(
            observation=observation,
            choice=choice.squeeze(1).long(),
            parameters=parameters,
            reward=reward.squeeze(1) + self._shift.index_select(0, index) if self._rare else reward.squeeze(1),
            next_observation=next_observation,
            terminated=terminated.squeeze(1),
            duration=duration.squeeze(1),
            extra=extra,
            continues=continues.squeeze(1).bool(),
        )
