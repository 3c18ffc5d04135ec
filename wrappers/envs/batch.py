"""The one interface of a batch of environments, and the record of its step."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np

INFO_KEYS = "is_success", "life_lost"  # every step reports these, before those of --log-info


class Step:
    """One true transition from each copy. Where an episode ended, `next_observation` is its last observation.

    It unpacks to the eight arrays of the transition, from `observation` to `duration`.

    Attributes:
        lost: Where a copy failed, or a batch's row waited for its reset. Nothing happened, and the row is truncated.
        info: The values [N] under the keys of `info` that were asked for. NaN where the environment did not say.
        mask_columns: Where in an observation its action mask lies, if the task has masks.
    """

    def __init__(
        self,
        observation: np.ndarray,  # [N, S]
        choice: np.ndarray,  # [N, C], or joint ones [N], as the script gave them
        parameters: np.ndarray,  # [N, P]
        reward: np.ndarray,  # [N]
        next_observation: np.ndarray,  # [N, S]
        terminated: np.ndarray,  # [N]
        truncated: np.ndarray,  # [N]
        duration: np.ndarray,  # [N]
        *,
        lost: np.ndarray | None = None,  # [N]
        info: Mapping[str, np.ndarray] | None = None,
        mask_columns: slice | None = None,
    ) -> None:
        self.observation, self.choice, self.parameters = observation, choice, parameters
        self.reward, self.next_observation, self.duration = reward, next_observation, duration
        self.terminated, self.truncated = terminated, truncated
        self.lost = np.zeros(np.shape(reward), bool) if lost is None else lost
        self.info, self.mask_columns = info or {}, mask_columns

    @property
    def action_mask(self) -> np.ndarray | None:
        """What was allowed, bool [N, sum(task.choice_sizes)], or None if the task has no masks."""
        return self.mask_columns and self.observation[:, self.mask_columns] > 0

    @property
    def next_action_mask(self) -> np.ndarray | None:
        """The same for `next_observation`."""
        return self.mask_columns and self.next_observation[:, self.mask_columns] > 0

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from (self.observation, self.choice, self.parameters, self.reward, self.next_observation)
        yield from (self.terminated, self.truncated, self.duration)

    def __repr__(self) -> str:
        return f"Step({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _replace(self, **fields: Any) -> Self:
        """A copy with these fields changed, as for a named tuple."""
        return type(self)(**vars(self) | fields)


class EnvBatch(Protocol):
    """Copies of an environment that step together: in a loop, in workers, or as the rows of one simulator."""

    observation: np.ndarray  # what to act on next, [N, S]
    seeds_each_copy: bool = False  # without that there are no groups and no numbered episodes

    def open(self, count: int) -> None:
        """Build the first `count` copies now, and not when they are first reset."""

    def reset(self, seed: int, count: int, group_size: int = 1, numbered: bool = False) -> None:
        """Begin an episode in each of the first `count` copies, which are then the ones that step.

        Each `group_size` of them share a seed. `Environments.reset` explains `numbered`.
        """

    def part_ways(self, indices: np.ndarray) -> None:
        """These copies get seeds of their own when their next episodes begin."""
        return

    def step(self, choice: np.ndarray, parameters: np.ndarray, episodes_left: np.ndarray | None = None) -> Step:
        """A copy whose episode ends begins the next. One with no `episodes_left` may rest."""

    def close(self, keep: int = 0) -> None:
        """Close all but the first `keep`. A reset opens them again."""
