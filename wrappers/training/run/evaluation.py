"""Playing a number of episodes, and the score that they make."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from wrappers.envs.environments import Environments, Episodes
from wrappers.envs.info import logged_means, logged_names
from wrappers.envs.policy import BatchPolicy, StatefulPolicy
from wrappers.training.run.estimate import Estimate


@dataclasses.dataclass(frozen=True)
class Score:
    """Episodes in the order of their seeds. `cut` holds the lengths of those among them that were cut short."""

    returns: np.ndarray
    successes: np.ndarray  # NaN where the environment did not say
    cut: tuple[int, ...] = ()
    steps: int = 0
    details: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # `length` and `cut`
    logged: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # what --log-info asked for
    numbers: np.ndarray | None = None  # which episodes these are, since a cut leaves later ones out

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def deviation(self) -> float:
        return float(self.returns.std(ddof=1)) if self.episodes > 1 else 0.0

    @property
    def error(self) -> float | None:
        """The standard error of the mean return. One episode has none."""
        return Estimate(self.returns).error

    @property
    def success(self) -> float | None:
        """The share of successes. Where only some episodes report success, the others count as failures."""
        return None if np.isnan(self.successes).all() else float(np.nan_to_num(self.successes).mean())

    def minus(self, other: "Score") -> Estimate | None:
        """The difference in return on each episode that both played, which is free of the luck that they shared."""
        numbers = [np.arange(each.episodes) if each.numbers is None else each.numbers for each in (self, other)]
        _, ours, theirs = np.intersect1d(numbers[0], numbers[1], return_indices=True)
        return Estimate.of_differences(self.returns[ours], other.returns[theirs]) if len(ours) else None

    def total(self, key: str) -> Estimate:
        """Each episode's sum of a logged value."""
        return Estimate(self.logged[f"{key}_sum"])

    def share_over(self, key: str, most: float) -> float:
        return float(np.mean(Estimate.of_differences(self.total(key).values, np.array(most)).values > 0))

    def broken(self, limit: Mapping[str, float]) -> list[str]:
        return [key for key, most in limit.items() if self.total(key).excess(most)]

    def rank(self, limit: Mapping[str, float], errors: float = 2.0) -> tuple[float, float]:
        """Higher is better: first to keep the limits, by so many standard errors, or to come near; then the return.

        Without that margin, the best of many scores would be one that is within its limits by luck.
        """
        return -sum(self.total(key).excess(most, errors) for key, most in limit.items()), self.mean_return

    def __str__(self) -> str:
        success = "" if self.success is None else f", success {self.success:.3f}"
        return f"return {Estimate(self.returns)}{success}"

    def costs(self, limit: Mapping[str, float]) -> str:
        return "".join(f", {key} {self.total(key)}" for key in limit)

    def cuts(self) -> str:
        """What to add to a line that gives this score."""
        return f" ({len(self.cut):,} of {self.episodes:,} cut, at up to {max(self.cut):,} steps)" if self.cut else ""

    def metrics(self) -> dict[str, float]:
        means = {"return": self.mean_return, "success": self.success, **logged_means(self.logged)}
        return {f"eval/{name}": value for name, value in means.items() if value is not None}

    def columns(self) -> dict[str, np.ndarray]:
        """All that is known of each episode."""
        return {"return": self.returns, "success": self.successes, **self.details, **self.logged}


class Limit(NamedTuple):
    """Steps past an episode's `usual` length draw on `overtime`, which all share. Once that is spent, they are cut."""

    usual: int
    overtime: int = 0


def score(batches: list[Episodes]) -> Score:
    returns, lengths, successes = map(np.concatenate, zip(*batches, strict=True))
    return Score(returns, successes, steps=int(lengths.sum()))


def evaluate(
    policy: BatchPolicy | None,
    envs: Environments,
    episodes: int,
    seed: int,
    device: torch.device,
    each_step: Callable[[int], None] = lambda finished: None,
    limit: Limit | None = None,
    numbered: bool = True,
) -> Score:
    """Play `episodes` episodes, at random if there is no policy. A copy whose episode is cut plays no more.

    Each copy has a fixed share, since the first episodes to finish would be the shortest.
    """
    copies = min(envs.num_envs, episodes)
    envs.reset(seed, copies, numbered)
    shares = np.bincount(np.arange(episodes) % copies)
    left, ended, cut, overtime = shares.copy(), np.ones(copies, bool), list[int](), 0
    played, places, logged, were_cut = list[Episodes](), list[np.ndarray](), list[np.ndarray](), list[bool]()
    reset = policy.reset if isinstance(policy, StatefulPolicy) else None

    def keep(which: np.ndarray, these: Episodes, values: np.ndarray, is_cut: bool) -> None:
        played.append(these)
        logged.append(values)
        were_cut.extend([is_cut] * len(values))
        places.append(((shares - left) * copies + np.arange(copies))[which])

    while left.any():
        each_step(episodes - int(left.sum()))
        if reset and ended.any():
            reset(torch.as_tensor(ended, device=device))
        if policy is None:
            choice, parameters = envs.random_actions()
        else:
            choice, parameters = (
                each.cpu().numpy() for each in policy(torch.as_tensor(envs.observation, device=device))
            )
        step, finished = envs.step(choice, parameters, left)
        ended = step.terminated | step.truncated
        if len(finished.returns):
            whole = ended & ~step.lost  # an episode that a failing copy lost is played again
            counted, due = whole & (left > 0), left[whole] > 0
            keep(counted, Episodes(*(values[due] for values in finished)), envs.logged[due], is_cut=False)
            left -= counted
            if limit and (longest := int(finished.lengths.max())) > limit.usual:
                lengths = np.concatenate([each.lengths for each in played])
                if (step.truncated & counted).any() or np.count_nonzero(lengths == longest) > 1:
                    limit = limit._replace(usual=longest)  # the task has shown a clock that training never reached
        if limit and (over := (envs.lengths >= limit.usual) & (left > 0)).any():
            if overtime >= limit.overtime:
                so_far = Episodes(envs.returns[over], envs.lengths[over], np.full(over.sum(), np.nan))
                keep(over, so_far, envs.totals.of(over), is_cut=True)
                cut, left[over] = cut + envs.lengths[over].tolist(), 0
            overtime += int(over.sum())

    result, numbers = score(played), np.concatenate(places)
    order = numbers.argsort()
    details = {"length": np.concatenate([each.lengths for each in played])[order], "cut": np.array(were_cut)[order]}
    by_name = dict(zip(logged_names(envs.logged_keys), np.concatenate(logged)[order].T, strict=True))
    return Score(
        result.returns[order], result.successes[order], tuple(cut), result.steps, details, by_name, numbers[order]
    )
