"""Bringing rewards to a size that networks can learn from, whatever their unit, their offset and their wild values."""

import numpy as np
import torch
from torch import Tensor, nn

from wrappers.envs.batch import Step
from wrappers.training.accelerate.graphed import record_again

FEWEST_TIMES = 3  # a reward belongs to the task once this many have gone as far
GLITCH = 30  # until then, it is clipped at this many times the range of the others
_LARGE = 30  # a penalty is large at this many times the usual size
RECENT = 1 / 8  # statistics follow about this share of all the steps so far, and at least the last 2,048


class RewardFence:
    """Clips the first two rewards that lie far beyond all others. Those that keep coming belong to the task.

    >>> fence = RewardFence()
    >>> fence(np.array([0.0] * 5 + [1.0] * 5 + [-1e6]))[-2:]
    array([  1., -30.])
    """

    def __init__(self) -> None:
        self.extremes = np.empty(0)  # the lowest and the highest so far, in order
        self.usual = self.limits = (-np.inf, np.inf)

    def __call__(self, reward: np.ndarray) -> np.ndarray:
        self.observe(reward)
        return reward.clip(*self.limits)

    @property
    def ready(self) -> bool:
        return len(self.extremes) == 2 * FEWEST_TIMES

    def observe(self, reward: np.ndarray) -> None:
        if self.ready and self.usual[0] <= reward.min() and reward.max() <= self.usual[1]:
            return
        ordered = np.sort(np.concatenate([self.extremes, reward]))
        self.extremes = np.delete(ordered, slice(FEWEST_TIMES, -FEWEST_TIMES))
        if self.ready:
            low, high = self.usual = float(self.extremes[FEWEST_TIMES - 1]), float(self.extremes[FEWEST_TIMES])
            margin = GLITCH * (high - low or abs(high)) or np.inf  # beside nothing but zeros, no reward is wild
            self.limits = low - margin, high + margin


class RewardScaler(nn.Module):
    """If `enabled`, fences rewards in and divides them by the size of a typical value. It multiplies them by `times`.

    That size is the mean magnitude of the non-zero rewards, times how many of them a value adds up: an episode's, but
    at least one and at most 1 / (1 − gamma). Where the agent cannot change their number, a constant changes nothing.
    Then, if `may_centre`, their usual level is taken off, and the size falls to that of a sum of their deviations.
    If `undoable`, that level is only what lies beyond four deviations from 0. Recent rewards count most.
    """

    def __init__(
        self, gamma: float, enabled: bool = True, times: float = 1.0, may_centre: bool = True, undoable: bool = False
    ) -> None:
        super().__init__()
        self._gamma, self._enabled, self._times = gamma, enabled, times
        self._may_centre, self._undoable = may_centre, undoable
        # The statistics stay on the host. What `forward` reads is in tensors, so that a CUDA graph follows it.
        self.low, self.high, self.factor, self.centre, self.softness, self.living_cost = (
            nn.Buffer(torch.tensor(float(start))) for start in (-np.inf, np.inf, times, 0, 0, 0)
        )
        self._endless = nn.Buffer(torch.ones(()), persistent=False)  # until an episode terminates
        self._fence, self._ages = RewardFence(), np.zeros(1)
        self.has_large_penalties = False  # whether some recur that dwarf a typical value
        self._waiting: list[tuple[np.ndarray, ...]] = []
        of_rewards = "count", "level", "spread", "deviating", "magnitude", "non_zero", "lived", "living", "prizes"
        self.seen = dict.fromkeys([*of_rewards, "episodes", "longest"], 0.0) | {"earliest_end": np.inf}

    def forward(self, reward: Tensor, terminated: Tensor | None = None) -> Tensor:
        """Training rewards. Given where episodes `terminated`, they are also softened."""
        reward = reward.clamp(self.low, self.high)
        if terminated is not None:
            penalty = torch.where(terminated.bool(), reward.clamp(max=0), self.living_cost)
            reward = reward - self.softness * penalty
        return self.factor * (reward - self.centre)

    def undo(self, value: Tensor, gamma: float) -> Tensor:
        """A value in the task's own units. If `undoable`, rewards are centred only where this is exact."""
        endless = self._endless if gamma < 1 else 0  # otherwise, centred episodes have one step
        return value / self.factor + self.centre / (1 - gamma * endless)

    @property
    def longest_episode(self) -> int:
        """The most steps that an episode has had, finished or not."""
        return int(self.seen["longest"])

    @property
    def ends_early(self) -> bool:
        """Whether an episode has terminated sooner than another has lasted."""
        return self.seen["earliest_end"] < self.seen["longest"]

    def soften(self, softness: float) -> None:
        """Forgive this share of a penalty on a terminating step, and of the mean cost of the other steps.

        Then giving up gains nothing. It does not apply where episodes never end early, nor where living costs
        something and no reward has been positive, as there the penalties are all that there is to learn from.
        """
        applies = self.ends_early and (self.seen["prizes"] > 0 or self.seen["living"] >= 0)
        self.softness.fill_(softness * applies)

    def summary(self) -> tuple[str, str, str]:
        """How rewards are treated and why, for `Run.note`."""
        if self.centre != 0:
            return "rewards", "centred and scaled", "no episode has ended early"
        why = "episodes can end early" if self.ends_early else "no constant is taken off"
        return "rewards", "scaled" if self._enabled else "not scaled", why

    def observe(self, step: Step) -> None:
        """Follow one step of every copy. Once there are many, steps wait to be counted together, which is quicker."""
        if len(step.reward) != len(self._ages):  # other copies than before, as when acting follows logs
            self._waiting, self._ages = [], np.zeros(len(step.reward))
        self._waiting.append((step.reward, step.terminated, step.truncated, step.lost))
        if len(self._waiting) * len(step.reward) < min(self.seen["count"] / 16, 2048):
            return
        seen, columns, self._waiting = self.seen, np.array(self._waiting, float), []
        reward, terminated, truncated, lost = columns.swapaxes(0, 1)
        ended, kept = terminated + truncated > 0, lost == 0
        reward, terminated, ended, ages = (each[kept] for each in (reward, terminated, ended, self._aged(ended)))
        seen["longest"] = ages.max(initial=seen["longest"])
        seen["earliest_end"] = ages[terminated > 0].min(initial=seen["earliest_end"])
        self._endless.fill_(bool(seen["earliest_end"] == np.inf))
        seen["prizes"] += np.count_nonzero(reward > 0)
        if len(reward):
            self._fence.observe(reward)
        if len(reward) and self._fence.ready:
            self._count(reward, terminated > 0, ended)
            self._fit()

    def _aged(self, ended: np.ndarray) -> np.ndarray:
        """How many steps each copy's episode has had, at each of the steps [T, N] that come next."""
        times = np.arange(1.0, len(ended) + 1)[:, None]
        starts = np.maximum.accumulate(np.where(ended, times, -self._ages))
        ages = times - np.vstack([np.broadcast_to(-self._ages, ended.shape[1]), starts[:-1]])
        self._ages = len(ended) - starts[-1]
        return ages

    def _count(self, reward: np.ndarray, terminated: np.ndarray, ended: np.ndarray) -> None:
        is_free, reward = reward == 0, reward.clip(*self._fence.usual)
        # A good policy avoids large penalties, and must then tell the other rewards apart. So those set the scale.
        if len(distances := np.abs(reward - (median := np.median(reward)))[reward != median]):
            reward = reward.clip(min=median - _LARGE * np.median(distances))
        seen, living = self.seen, np.where(is_free, 0, reward)[~terminated]  # however few such steps there have been
        if seen["count"] > 2048:
            kept = max(1 - (1 - RECENT) * len(reward) / seen["count"], 0)
            for name in "count", "deviating", "spread", "magnitude", "non_zero", "episodes", "lived", "living":
                seen[name] *= kept
        seen["count"] += len(reward)
        # With a mean and squares, a rare penalty would keep moving the level, and would dwarf the other rewards.
        seen["level"] += (median - seen["level"]) * len(reward) / seen["count"]
        seen["deviating"] += np.count_nonzero(reward != median)
        seen["spread"] += np.abs(reward - seen["level"]).sum()
        seen["magnitude"] += np.abs(reward).sum()
        seen["non_zero"] += np.count_nonzero(reward)
        seen["episodes"] += np.count_nonzero(ended)
        seen["lived"] += len(living)
        seen["living"] += living.sum()

    def _fit(self) -> None:
        seen = self.seen
        self.living_cost.fill_(min(seen["living"] / (seen["lived"] or 1), 0))
        if not self._enabled:
            return

        def terms(count: float) -> float:
            """How many of these rewards one value adds up."""
            return count / min(max(seen["episodes"], 1, count * (1 - self._gamma)), count)

        deviating = seen["deviating"] or seen["count"]  # a rare prize is measured by its size, not by its rarity
        deviation = seen["spread"] / deviating
        # A cost that never varies stays: it makes unvisited states, whose values are still 0, worth a visit.
        centred = self._may_centre and not self.ends_early and deviation > 1e-7 * abs(seen["level"])
        if self._undoable and 1 < seen["earliest_end"] < np.inf:
            centred = False  # a value would hold as many levels as there are steps left, which it cannot tell
        size = seen["magnitude"] / seen["non_zero"] * terms(seen["non_zero"]) if seen["non_zero"] else 1.0
        # A value is most precise near 0. Costs that fall towards 0 as the policy improves should stay there.
        left = np.clip(seen["level"], -4 * deviation, 4 * deviation) * self._undoable
        if centred:
            size = min(size, (deviation + abs(left)) * terms(deviating) ** 0.5)
        self.centre.fill_((seen["level"] - left) * centred)
        self.factor.fill_(self._times / size)
        self.low.fill_(self._fence.limits[0])
        self.high.fill_(self._fence.limits[1])
        self._note_large_penalties(size)

    def _note_large_penalties(self, size: float) -> None:
        if not self.has_large_penalties and self._fence.usual[0] < self.seen["level"] - _LARGE * size:
            self.has_large_penalties = True
            record_again()

    def get_extra_state(self) -> Tensor:
        return torch.tensor([*self.seen.values(), *self._fence.extremes], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.seen, self._fence = dict(zip(self.seen, state.tolist(), strict=False)), RewardFence()
        self._endless.fill_(self.seen["earliest_end"] == np.inf)
        self._fence.observe(state[len(self.seen) :].numpy())
        if self._enabled and self._fence.ready:
            self._note_large_penalties(self._times / self.factor.item())
