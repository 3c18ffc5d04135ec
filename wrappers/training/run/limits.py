"""`--limit`: a Lagrange multiplier for each cost, steered so that the greedy policy just keeps its limit.

The controller is the PI part of Stooke et al., arXiv 2007.03964. Here it moves the logarithm of the multiplier, and
reads a relative error, so that its gains hold in any unit.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from wrappers.envs.batch import Step
from wrappers.training.run.evaluation import Score

_INTEGRAL_GAIN, _PROPORTIONAL_GAIN = 0.25, 0.5
_SHRINK, _GROW = 0.5, 1.1  # the pace scales both gains, and shrinks when the error surely changes sign, as in Rprop
_LEAST_PACE, _MOST_PACE = 0.15, 5.0
_START, _FIRST_REACH, _LAST_REACH = -1.0, 2.0, 9.0  # of the logarithm; an untrained policy's costs must not wind it up
_MARGIN, _MARGIN_IN_ERRORS = 0.01, 3.0  # the aim lies under the limit by this share, and by so many standard errors
_CHECKS_KEPT, _NOISE = 8, 0.2  # they are pooled until the mean cost's relative error is this small
_AT_ZERO = -0.25  # the error where a limit of 0 is kept, which does not show by how much
_LOUD = 2.0  # times the rewards' spread; a priced cost that varies more than this drowns them
_MEASURING_SHARE, _EXPLORING_SHARE = 0.2, 0.5  # of a run


class Limits:
    """A script finds it as `run.limits`. It learns from `charge(step)`, whose reward is (r − λ·c) / (1 + |λ|).

    There λ is in units of the rewards' spread over the cost's, so the result keeps its size as λ moves. A replay
    stores `costs(step)` instead, and calls `weigh` as it samples. Without `--limit`, rewards stay as they are.
    """

    def __init__(self, limit: Mapping[str, float], device: torch.device) -> None:
        self._keys, self._limits = list(limit), np.array([*limit.values()], float)
        self._log_multipliers, self._errors = np.full(len(limit), _START), np.zeros(len(limit))
        self._pace, self._sides = np.ones(len(limit)), np.zeros(len(limit))  # of the aim, as last surely seen
        self._extremes = np.array([self._limits, self._limits])  # of the limit and the checks' mean costs
        self._moments = np.zeros((4, 1 + len(limit)))  # of the reward and each cost: count, sum, squares, non-zeros
        self._lately = np.zeros_like(self._moments)  # the same, of the steps since the last check
        self._checks: list[np.ndarray] = []  # each [episodes, costs]
        self._weights = np.array([1.0, *np.zeros(len(limit))])
        self._device_weights = torch.tensor(self._weights, dtype=torch.float32, device=device)

    def __len__(self) -> int:
        return len(self._keys)

    def costs(self, step: Step) -> np.ndarray:
        """[N, limits], with 0 where `info` lacked the key."""
        costs = np.array([step.info[key] for key in self._keys]).reshape(len(self), len(step.reward)).T
        return np.where(np.isnan(costs), 0.0, costs)

    def charge(self, step: Step) -> Step:
        if not self:
            return step
        return step._replace(reward=self._weights[0] * step.reward + self.costs(step) @ self._weights[1:])

    def weigh(self, reward: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
        """Stored rewards [B] and costs [B, limits], at today's multipliers."""
        return self._device_weights[0] * reward + (costs * self._device_weights[1:]).sum(dim=1) if self else reward

    def prices(self) -> dict[str, float]:
        """The reward that is given up for one unit of each cost."""
        return dict(zip(self._keys, (0 - self._weights[1:] / self._weights[0]).tolist(), strict=True))

    def observe(self, step: Step, progress: float) -> None:
        """Learn the sizes of rewards and costs from the run's first steps, or from more if one has only been 0."""
        values = np.column_stack([step.reward, self.costs(step)])
        self._lately += (moments := np.sum([values**0, values, values**2, values != 0], axis=1))
        if progress < _MEASURING_SHARE or not self._moments[2].all():
            self._moments += moments

    def steer(self, check: Score, progress: float, last_episodes: int) -> None:
        """Follow a check of the greedy policy. The aim leaves a margin that `last_episodes` episodes can confirm."""
        totals = np.column_stack([check.total(key).values for key in self._keys])
        self._checks = [totals, *self._checks][:_CHECKS_KEPT]
        self._extremes = np.sort([*self._extremes, totals.mean(axis=0)], axis=0)[[0, -1]]
        errors, noise = np.array([self._error(index, last_episodes) for index in range(len(self))]).T
        sides = np.sign(errors) * (np.abs(errors) >= 2 * noise)
        mean, square, _ = self._lately[1:] / self._lately[0].clip(min=1)
        if progress < _EXPLORING_SHARE:  # a young greedy policy can be far worse than its draws, which no price mends
            exploring = mean[1:] * check.steps / check.episodes
            size = (np.abs(exploring) + np.abs(self._limits)) / 2
            over = (exploring - self._limits) / np.where(size, size, 1)
            errors = np.where(over > 0, errors, np.minimum(errors, over.clip(min=-1)))
        self._lately[:] = 0
        # A price that drowns the rewards buys little and wrecks the return, so a doubtful excess raises it but slowly.
        spread = np.abs(self._weights) * np.sqrt((square - mean**2).clip(min=0))
        loudness = np.where((errors > 0) & (sides == 0), spread[1:] / (_LOUD * spread[0] or np.inf), 0).clip(min=1)
        pace = self._pace * np.select([sides * self._sides < 0, sides != 0], [_SHRINK, _GROW], 1)
        self._pace = pace.clip(_LEAST_PACE, 1 / np.maximum(np.abs(errors), np.abs(self._errors)).clip(1 / _MOST_PACE))
        change = self._pace * (_INTEGRAL_GAIN * errors / loudness + _PROPORTIONAL_GAIN * (errors - self._errors))
        reach = _FIRST_REACH + progress * (_LAST_REACH - _FIRST_REACH)
        self._log_multipliers = np.clip(self._log_multipliers + change, _START - reach, _START + reach)
        self._errors, self._sides = errors, np.where(sides, sides, self._sides)

        mean, square, frequency = self._moments[1:] / self._moments[0].clip(min=1)
        variance = square - mean**2
        spread = np.sqrt(np.where(variance > 1e-12 * square, variance, square))  # a constant is measured by its size
        spread[1:] /= np.sqrt(np.where(frequency, frequency, 1))[1:]  # and so is a rare cost, and not by its rarity
        multipliers = np.exp(self._log_multipliers) * (spread[1:] > 0)
        prices = multipliers * (spread[0] or 1) / np.where(multipliers, spread[1:], 1)
        self._weights = np.array([1, *-prices]) / (1 + multipliers.sum())
        self._device_weights.copy_(torch.from_numpy(self._weights))

    def _error(self, index: int, last_episodes: int) -> tuple[float, float]:
        """How far a cost is above its aim, about as the logarithm of their ratio within ±1, and that figure's noise."""
        limit, checks = self._limits[index], [each[:, index] for each in self._checks]
        within = sum(np.square(each - each.mean()).sum() for each in checks)  # and not the policy's own changes
        deviation = np.sqrt(within / max(sum(len(each) - 1 for each in checks), 1))
        margin = _MARGIN * min(abs(limit), np.ptp(self._extremes[:, index]))  # a cost may be mostly a constant
        aim = limit - min(margin + _MARGIN_IN_ERRORS * deviation / last_episodes**0.5, abs(limit) / 2)
        for count in range(1, len(checks) + 1):
            pooled = np.concatenate(checks[:count])
            size = (abs(pooled.mean()) + abs(aim)) / 2
            size = min(size, np.ptp([*self._extremes[:, index], aim]))
            if deviation <= _NOISE * size * len(pooled) ** 0.5:
                break
        if not size:
            return _AT_ZERO, 0.0
        return np.clip((pooled.mean() - aim) / size, -1, 1), deviation / len(pooled) ** 0.5 / size

    def to_data(self) -> dict[str, Any]:
        arrays = {name: value.tolist() for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return arrays | {"checks": [each.tolist() for each in self._checks]}

    def restore(self, data: Mapping[str, Any]) -> None:
        vars(self).update({name: np.array(value) for name, value in data.items() if name != "checks"})
        self._checks = [np.array(each) for each in data["checks"]]
        self._device_weights.copy_(torch.from_numpy(self._weights))
