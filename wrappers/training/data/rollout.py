"""The steps that an on-policy script has taken since it last learned, and the minibatches that it cuts them into."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wrappers.envs.batch import Step
from wrappers.errors import UsageError
from wrappers.memory import available_memory
from wrappers.training.data.rare_rewards import RareRewards
from wrappers.training.run.run import Run

_CHUNK = 1024  # rows that a network is given at once outside an update, which bounds the memory
_MOST_GIBIBYTES = 16


class Rollout:
    """T steps of N environments. `rollout[name]` is a tensor [T, N, ...] on the run's device.

    The name is a field of `Step`, or a keyword of `add`, which takes precedence. A script's loop is:

        rollout.add(run.step(choices, parameters), state=state)
        if rollout.is_ready():
            ...  # compute advantages [T, N], and learn from rollout.ripe(advantage)
            rollout.advance()

    `minibatch_size` cuts `num_steps` steps, or all of a shorter run's, into `num_minibatches`.
    """

    def __init__(self, run: Run, num_steps: int, num_minibatches: int = 1, share_rare_rewards: bool = False) -> None:
        num_envs, task = run.envs.num_envs, run.task
        if num_minibatches > num_steps * num_envs:
            raise UsageError(
                f"A rollout of {num_steps * num_envs:,} steps cannot fill {num_minibatches:,} minibatches. "
                "Lower --num-minibatches, or raise --num-steps or --num-envs."
            )
        gibibytes = num_steps * num_envs * task.observation_size * np.dtype(task.observation_dtype).itemsize / 2**30
        if gibibytes > (limit := min(available_memory() / 2**30 / 3, _MOST_GIBIBYTES)):  # learning makes two copies
            raise UsageError(
                f"A rollout's observations take {gibibytes:,.1f} GiB, and the limit is {limit:.3g}. "
                "Lower --num-steps or --num-envs."
            )
        size = num_envs * min(num_steps, math.ceil(run.args.total_timesteps / num_envs))
        self._run, self._num_steps, self.minibatch_size = run, num_steps, max(size // num_minibatches, 1)
        self._rare_rewards = RareRewards() if share_rare_rewards and not task.image_shapes else None
        self._steps: list[Step] = []
        self._own: list[dict[str, Tensor]] = []
        self._counted = 0  # the steps that `_rare_rewards` has seen

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, name: str) -> Tensor:
        if name in self._own[0]:
            return torch.stack([own[name] for own in self._own])
        return self._tensor(self._stacked(name))

    def add(self, step: Step, **own: Tensor) -> None:
        """Keep a step, and the script's own tensors [N, ...] for it. They are not copied."""
        self._steps.append(step)
        self._own.append(own)

    def is_ready(self, waiting: int = 0) -> bool:
        """Whether to learn now: there are `num_steps` steps and `waiting` more, or the run has taken its last.

        The steps that wait show the earlier ones their late rewards. They are learned from in the next rollout.
        """
        return len(self) >= self._num_steps + waiting or self._is_last

    @property
    def progress(self) -> float:
        """The share of the run that came before the first of these steps."""
        return (self._run.global_step - len(self) * self._run.envs.num_envs) / self._run.args.total_timesteps

    @property
    def longest_episode(self) -> int:
        return self._run.longest_episode

    def rewards(self) -> Tensor:
        """The rewards [T, N]. With `share_rare_rewards`, most of a rare large one is spread over similar steps."""
        if self._rare_rewards is None:
            return self["reward"]
        reward, terminated, lost = (torch.as_tensor(self._stacked(name)) for name in ("reward", "terminated", "lost"))
        seen = np.array([step.observation[:, : self._run.task.state_size] for step in self._steps])
        parts = seen, np.atleast_3d(self._stacked("choice")), self._stacked("parameters")
        features, reward, new = torch.as_tensor(np.concatenate(parts, axis=2, dtype=np.float32)), reward.float(), ~lost
        new[: self._counted], self._counted = False, len(self)
        self._rare_rewards.observe(features[new], reward[new], terminated[new])
        shift = self._rare_rewards.shift(features.flatten(0, 1), reward.flatten(), terminated.flatten())
        return (reward + shift.view_as(reward)).to(self._run.device)

    def info(self, key: str) -> Tensor:
        """The values [T, N] under a key of `info` that the run asked for, and 0 where the environment gave none."""
        return self._tensor(np.array([step.info[key] for step in self._steps])).nan_to_num()

    def discount(self, gamma: float, by_duration: bool = False) -> Tensor:
        """Each step's discount [T, N]. No time passed in a lost step, so with a reward of 0 it has no advantage."""
        return gamma ** (self["duration"] if by_duration else (~self["lost"]).float())

    def next_values(self, value: Tensor, critic: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The value of each step's successor, given its own `value` [T, N], or [T, N, K] for K critics.

        That is the next row, except after a truncation and in the last row. There it is `critic(next_observation)`,
        which also gets those steps' rows of any `inputs` [T, N, ...], such as the memory that they left.
        """
        unknown = np.array([step.truncated for step in self._steps])
        unknown[-1] = True
        successors = [self._steps[row].next_observation[unknown[row]] for row in np.flatnonzero(unknown.any(axis=1))]
        following, where = value.roll(-1, dims=0), tuple(map(self._tensor, unknown.nonzero()))
        following[where] = in_chunks(critic, self._tensor(np.concatenate(successors)), *(x[where] for x in inputs))
        return following

    def others(self, column: Tensor) -> Tensor:
        """For a `column` [T, N]: its mean over the other members of each environment's group, centred; or else 0."""
        if not (groups := self._run.envs.groups) or not groups.together.any():
            return torch.zeros_like(column)
        members = column.unflatten(1, (-1, groups.size)) - column.mean()
        others = (members.sum(dim=2, keepdim=True) - members) / (groups.size - 1)
        return (others * self._tensor(groups.together)[:, None]).flatten(1)

    def ripe(self, column: Tensor) -> Tensor:
        """A `column` [T, N, ...] without the steps that wait."""
        return column if self._is_last else column[: self._num_steps]

    def advance(self) -> None:
        """Forget all but the steps that wait."""
        del self._steps[: self._num_steps], self._own[: self._num_steps]
        self._counted = max(self._counted - self._num_steps, 0)

    @property
    def _is_last(self) -> bool:
        return self._run.global_step >= self._run.args.total_timesteps

    def _stacked(self, name: str) -> np.ndarray:
        return np.array([getattr(step, name) for step in self._steps])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32 if array.dtype == float else None, device=self._run.device)


def in_chunks(function: Callable[..., Any], *columns: Tensor, size: int = _CHUNK) -> Any:
    """`function(*columns)`, computed `size` rows at a time. It returns a tensor, or a tuple of them."""
    if len(columns[0]) <= size:
        return function(*columns)
    results = list(map(function, *(column.split(size) for column in columns)))
    return torch.cat(results) if torch.is_tensor(results[0]) else tuple(map(torch.cat, zip(*results, strict=True)))


def minibatches(columns: Sequence[Tensor], size: int) -> Iterator[tuple[Tensor, ...]]:
    """One pass over the rows of `columns` in a random order, `size` at a time. A row may be a whole sequence.

    Rows that do not fill a minibatch are left out, so a rollout that the end of the run cuts short makes fewer updates
    and not noisier ones, and every update has the same shapes.
    """
    count = len(columns[0]) // size
    order = torch.randperm(len(columns[0]), device=columns[0].device)[: count * size]
    return (tuple(column.index_select(0, rows) for column in columns) for rows in order.view(count, size))
