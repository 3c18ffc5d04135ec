"""Trying the greedy policy during a run with a limit or a teacher, and choosing the policy that such a run delivers."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from wrappers.console import say
from wrappers.envs.policy import BatchPolicy
from wrappers.training.data.teacher import Scored, Teacher
from wrappers.training.run.evaluation import Score
from wrappers.training.run.evaluator import Evaluator
from wrappers.training.run.history import History
from wrappers.training.run.limits import Limits
from wrappers.training.run.seeding import Purpose, seed_for
from wrappers.training.settings.args import RunArgs

_CHECKS, _CHECKS_WITHOUT_LIMIT = 100, 10
_SHARE = 0.3  # of the run's steps that the checks may add, and the last choice as many again
_STAGES = 0.5, 0.7, 0.85, 0.95  # of a run; the best policy between two of these is kept
_FEWEST_EPISODES, _MOST_EPISODES = 2, 2000
_SURELY_BETTER = 3.0  # than the teacher, which is put to the test many times
_EASING, _LAST_CHANCE = 0.3, 0.7  # what a tenth of the run leaves of the hold, and from where it is whole again


def check_frequency(args: RunArgs) -> int:
    return max(args.total_timesteps // _checks(args), 1) if args.limit or args.teacher else 0


def _checks(args: RunArgs) -> int:
    return _CHECKS if args.limit else _CHECKS_WITHOUT_LIMIT


def best_of(scores: Mapping[int, Score], limit: Mapping[str, float]) -> int:
    """The highest return that surely keeps the limits. If none does, costs within luck of the nearest count alike."""
    nearest = max(scores, key=lambda step: scores[step].rank(limit))
    if not (reached := scores[nearest].rank(limit)[0]):
        return nearest
    alike = [
        step for step, each in scores.items() if each.rank(limit, errors=1)[0] >= reached and not each.broken(limit)
    ]
    return max(alike, key=lambda step: scores[step].mean_return, default=nearest)


class Checks:
    """They play the scenarios of training, and never the episodes that are reported. `agent` is the policy's part."""

    def __init__(
        self, args: RunArgs, limits: Limits, teacher: Teacher | None, evaluator: Evaluator, history: History
    ) -> None:
        self._args, self._limits, self._evaluator, self._history = args, limits, evaluator, history
        self._teacher, self.hold, self._best_gain = teacher, float(bool(teacher)), -math.inf
        self.behind = False  # the teacher, at the last check up to `_LAST_CHANCE`
        self.teacher_is_over_limit = False
        self.steps = self.choosing_steps = 0
        self.agent: Any = None
        self.kept: dict[int, dict[str, Any]] = {}  # by stage: the `step`, `rank` and `weights` of a policy

    def keep_floor(self, global_step: int) -> None:
        self._keep(-1, global_step, (0, 0))

    def check(self, policy: BatchPolicy, global_step: int) -> dict[str, float]:
        """Play fresh episodes, unless too many steps have been played. Returns metrics."""
        args, progress = self._args, global_step / self._args.total_timesteps
        if self.agent is None or self.steps > _SHARE * global_step:
            return {}
        seed, rule = seed_for(args.seed, Purpose.CHECK, global_step), self._teacher if self.hold else None
        episodes = max(self._affordable(_checks(args) * (2 if rule else 1)), _FEWEST_EPISODES)
        score = self._evaluator.check(policy, episodes, seed, global_step)
        self.steps, self._history.checked = self.steps + score.steps, {}
        if self._limits:
            self._limits.steer(score, progress, self._last_episodes())
        if rule:
            taught = self._evaluator.check(Scored(rule, episodes, args.max_restarts > 0), episodes, seed, global_step)
            self.steps += taught.steps
            self._follow_teacher(score, taught, progress)
        stage, rank = int(np.searchsorted(_STAGES, progress)), score.rank(args.limit, errors=0)  # of few episodes
        if stage not in self.kept or rank >= tuple(self.kept[stage]["rank"]):
            self._keep(stage, global_step, rank)
        metrics = {"charts/hold": self.hold} if self._teacher else {}
        metrics |= {f"limits/{key}_sum": score.total(key).mean for key in args.limit}
        return metrics | {f"limits/{key}_price": price for key, price in self._limits.prices().items()}

    def choose(self, policy: BatchPolicy, global_step: int) -> int:
        """Give `agent` the best weights that surely keep the limits, or else the nearest. Returns their step.

        The last policy and the kept ones play the same fresh episodes.
        """
        args, agent, episodes = self._args, self.agent, self._last_episodes()
        weights = {each["step"]: each["weights"] for each in self.kept.values()}
        weights[global_step] = copy.deepcopy(agent.state_dict())
        seed, scores = seed_for(args.seed, Purpose.CHOICE, global_step), {}
        for step in sorted(weights, reverse=True):
            agent.load_state_dict(weights[step])
            scores[step] = self._evaluator.check(policy, episodes, seed, global_step)
        best = best_of(scores, args.limit)
        agent.load_state_dict(weights[best])
        self.choosing_steps, self.kept = self.choosing_steps + sum(each.steps for each in scores.values()), {}
        self._history.checked = {key: [scores[best].total(key).mean, scores[best].episodes] for key in args.limit}
        if best != global_step:
            chosen, last = (f"{scores[step]}{scores[step].costs(args.limit)}" for step in (best, global_step))
            say(f"The policy of step {best:,} is delivered. On {episodes:,} episodes: {chosen}. The last: {last}.")
        return best

    def to_data(self) -> dict[str, Any]:
        return {
            "steps": [self.steps, self.choosing_steps],
            "kept": self.kept,
            "hold": [self.hold, self._best_gain, self.behind, self.teacher_is_over_limit],
            "limits": self._limits.to_data(),
        }

    def restore(self, data: dict[str, Any]) -> None:
        self.steps, self.choosing_steps = data["steps"]
        self.hold, self._best_gain, self.behind, self.teacher_is_over_limit = data["hold"]
        self.kept = copy.deepcopy(data["kept"])  # or they would hold on to the mapped file
        self._limits.restore(data["limits"])

    def _follow_teacher(self, score: Score, taught: Score, progress: float) -> None:
        """A policy that is held fast could never show that it does better, so the hold eases while it does not fall."""
        limit, gain = self._args.limit, score.minus(taught)
        if gain is None or gain.error is None:
            return
        is_ahead = gain.interval[0] > 0 and gain.mean > _SURELY_BETTER * gain.error and not score.broken(limit)
        self.teacher_is_over_limit = bool(taught.rank(limit, -_SURELY_BETTER)[0] < 0)
        if is_ahead or self.teacher_is_over_limit:
            self.hold = 0.0
        elif gain.interval[1] < min(self._best_gain, 0) or progress >= _LAST_CHANCE:
            self.hold = 1.0
        else:
            self.hold *= _EASING ** (10 / _checks(self._args))
        self._best_gain = max(self._best_gain, gain.mean)
        is_in_time = progress < _LAST_CHANCE + 1 / _checks(self._args)
        self.behind = bool(self.hold and (gain.mean < 0 if is_in_time else self.behind))

    def _keep(self, stage: int, global_step: int, rank: tuple[float, float]) -> None:
        self.kept[stage] = {"step": global_step, "rank": rank, "weights": copy.deepcopy(self.agent.state_dict())}

    def _affordable(self, times: int) -> int:
        """The episodes that can be played so many times."""
        length = self._history.steps / self._history.episodes if self._history.episodes else np.inf
        return min(int(_SHARE * self._args.total_timesteps / length / times), _MOST_EPISODES)

    def _last_episodes(self) -> int:
        return max(self._affordable(len(_STAGES) + 2), self._args.validation_episodes)
