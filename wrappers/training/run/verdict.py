"""How a run went: its score beside its rivals' and its limits, and what to try if something is amiss."""

import math
from typing import Any

import numpy as np

from wrappers.training.data.rewards import FEWEST_TIMES
from wrappers.training.run.evaluation import Score
from wrappers.training.run.history import History, repeats_validation
from wrappers.training.run.reward_sizes import WildPenalties
from wrappers.training.run.rivals import detail_lines, rival_figures, rival_lines, score_figures
from wrappers.training.settings.args import RunArgs

# A change counts if it is this many standard errors, and this share of what was gained over random play.
_SURE, _LARGE_GAIN, _LARGE_LOSS = 3.0, 0.1, 0.2
_RARE_SUCCESS = 0.05
_NO_SCORE = Score(np.zeros(0), np.zeros(0))
_ASK_CHECK = "`hybridrl check` finds faults in the environment, and tells whether it needs memory or another script."
_POINT_TO_CHECK = {"no_better_than_random", "worse_than_baseline", "worse_than_teacher", "worse_than_constant"}
_KEEP_THE_RULE = "did better than the policy. Keep using the rule"
_WHEN_BEATEN = {
    "baseline": f"The baseline {_KEEP_THE_RULE}, or start from it with --teacher.",
    "teacher": f"The teacher {_KEEP_THE_RULE}.",
    "constant": "Doing nothing, with every choice and number at its value nearest 0, did better than the policy. "
    "You can start from a rule with --teacher.",
}


class Verdict:
    """`findings` maps a name, which goes in the summary, to a sentence on what was seen and one on what to try."""

    def __init__(
        self,
        args: RunArgs,
        final: Score,
        rivals: dict[str, Score],
        history: History,
        global_step: int,
        stopped: bool,
        wild: WildPenalties | None = None,
    ) -> None:
        self._args, self._final, self._history, self._step = args, final, history, global_step
        self._rivals, self._random, self._wild = rivals, rivals.get("random", _NO_SCORE), wild
        self._broken = [key for key in final.broken(args.limit) if not self._is_over_by_luck(key)]
        found = {"over_limit": self._over_limit()} | (self._look(stopped) if "random" in rivals else {})
        found |= {f"worse_than_{name}": self._worse_than(name) for name in _WHEN_BEATEN}
        self.findings = {name: text for name, text in found.items() if text}

    def figures(self) -> dict[str, Any]:
        final, limit = self._final, self._args.limit
        figures = score_figures("eval", final) | rival_figures(final, self._rivals)
        for key, most in limit.items():
            figures[f"eval_{key}_sum_error"] = final.total(key).error
            figures[f"eval_{key}_share_over"] = final.share_over(key, most)
        if limit:
            figures["limit_excess"] = sum((final.total(key).excess(limit[key]) for key in self._broken), 0.0)
        return figures | {"eval_cut_episodes": len(final.cut), "verdict": list(self.findings)}

    def lines(self, seconds: float) -> str:
        final, limit, kind = self._final, self._args.limit, "held-out" if self._args.eval_env_kwargs else "fresh"
        lines = [
            f"Final policy: {final} over {final.episodes:,} {kind} episodes{final.cuts()}, "
            f"after {self._step:,} steps and {seconds:.0f} s of training.",
            *detail_lines(final, limit),
        ]
        for key in final.broken(limit):
            if key not in self._broken:
                mean, episodes = self._history.checked[key]
                lines.append(f"  That is within the error: over {episodes:,} other episodes, {key} was {mean:.4g}.")
        for name, rival in self._rivals.items():
            lines += rival_lines(name, rival, final, limit)
        if final.cut:
            lines.append(
                "Episodes that went on with no time limit in sight were cut, and their environments played no more. "
                "Set --max-episode-steps to choose their length, and to compare one score with another."
            )
        lines += [*self.findings.values(), *[_ASK_CHECK] * bool(_POINT_TO_CHECK & self.findings.keys())]
        return "\n".join(lines + ["docs/troubleshooting.md has more on what to try."] * bool(self.findings))

    def _look(self, stopped: bool) -> dict[str, str | None]:
        found = {"wild_penalties": self._wild_penalties(), "sampling_did_better": None}  # causes first
        if found["wild_penalties"] and self._wild and self._wild.times >= FEWEST_TIMES:
            return found  # any comparison of these scores would be one of luck
        found["no_better_than_random"] = self._no_better_than_random()
        if not found["no_better_than_random"]:
            found["rarely_succeeds"] = self._rarely_succeeds()
        if self._final.episodes > 1 and not (self._final.cut or self._args.limit):  # earlier returns may be over it
            found |= {"sampling_did_better": self._sampling_did_better(), "fell": self._fell()}
            if not (stopped or found["fell"] or found["no_better_than_random"]):
                found["still_improving"] = self._still_improving()
        return found

    def _wild_penalties(self) -> str | None:
        """Said where the final episodes would hold under ten of them, at the rate of training."""
        wild, final = self._wild, self._final
        if not wild or (expected := wild.times * final.steps / self._step) >= 10:
            return None
        enough = math.ceil(10 * final.episodes / expected)
        met = f"Training met {wild.times:,} {'penalty' if wild.times == 1 else 'penalties'} of -{wild.size:g} or worse"
        taken = "So few are taken for glitches, and clipped in training. " * (wild.times < FEWEST_TIMES)
        return (
            f"{met}, far beyond the other rewards. {taken}These episodes are too few to show whether the policy runs "
            f"that risk. For a score that does, use --evaluate with --eval-episodes {enough}."
        )

    def _no_better_than_random(self) -> str | None:
        final, random = self._final, self._random
        if random.broken(self._args.limit) or _gain(final, random) > 2 * _error(final, random):
            return None
        # Episodes that began alike may share their luck, and then their differences are the surer guide.
        if (paired := final.minus(random)) and paired.error is not None and paired.mean > _SURE * paired.error:
            return None
        return "The policy is no better than random play, as far as these episodes show."

    def _worse_than(self, name: str) -> str | None:
        final, rival, limit = self._final, self._rivals.get(name), self._args.limit
        if not rival or (rival.cut and not final.cut) or rival.rank(limit, -_SURE)[0] < 0:  # surely over a limit
            return None
        gain = final.minus(rival)
        return _WHEN_BEATEN[name] if gain and gain.interval[1] < 0 else None

    def _is_over_by_luck(self, key: str) -> bool:
        """Whether this cost is within its limit once the episodes on which the policy was chosen count too."""
        if key not in self._history.checked or self._args.eval_env_kwargs:
            return False
        total, (mean, episodes), most = self._final.total(key), self._history.checked[key], self._args.limit[key]
        pooled = np.average([total.mean, mean], weights=[self._final.episodes, episodes])
        return bool(pooled <= most) and not total.excess(most, -_SURE)

    def _over_limit(self) -> str | None:
        final, limit = self._final, self._args.limit
        costs = ", and ".join(f"{key} is {final.total(key)} against {limit[key]:g}" for key in self._broken)
        if self._args.evaluate or self._args.eval_env_kwargs:
            cure = "If these scenarios are harder than those of training, train on such ones or under a lower --limit."
        elif any(name != "random" and not rival.broken(limit) for name, rival in self._rivals.items()):
            cure = "It can be kept, as the lines above show. Try more --total-timesteps, or start from a --teacher."
        else:
            cure = "No policy that the run tried came nearer. Try more --total-timesteps, or else it cannot be kept."
        return costs and f"The policy is over its limit: {costs}. {cure}"

    def _rarely_succeeds(self) -> str | None:
        if self._final.success is None or self._final.success >= _RARE_SUCCESS or self._final.episodes < 20:
            return None
        return (
            "The policy beats random play, but hardly ever succeeds: it may have settled for avoiding penalties. "
            "Reward progress towards success, or try a discount (--gamma) nearer 1."
        )

    def _sampling_did_better(self) -> str | None:
        args, final, training = self._args, self._final, self._history.recent()
        if args.sample_actions or args.eval_env_kwargs or not training or self._history.episodes < 3 * args.num_envs:
            return None
        scale = max(abs(_gain(training, self._random)), abs(_gain(final, self._random)))
        if _gain(self._random, training) > max(2 * _error(self._random, training), _LARGE_LOSS * scale):
            return None  # neither has learned anything
        if _gain(training, final) <= max(_SURE * _error(training, final), _LARGE_LOSS * scale):
            return None
        cure = "add --sample-actions" if args.can_sample_actions else "use algos/ppo.py with --sample-actions"
        return (
            f"Training's last episodes, with random draws, did far better: {training}. If states that look alike need "
            f"different actions, a policy needs memory (algos/ppo_gru.py) or chance. To score a random one, {cure}."
        )

    def _fell(self) -> str | None:
        final, best = self._final, None
        for step, mean, deviation, episodes in self._history.validations:
            # A few episodes can all be lucky, so the final ones' spread is the least that is assumed.
            error = math.hypot(max(deviation, final.deviation) / math.sqrt(episodes), final.error or 0)
            gained = mean - self._random.mean_return
            is_real = gained > _SURE * math.hypot(error, self._random.error or 0)
            if is_real and mean - final.mean_return > max(_SURE * error, _LARGE_LOSS * gained):
                best = max(best or (mean, step), (mean, step))
        return best and (
            f"The policy fell from an earlier level: it validated at {best[0]:.4g} at step {best[1]:,}. "
            "Try a lower learning rate, or --stop-return near that level."
        )

    def _still_improving(self) -> str | None:
        """Judged by the validations from 70% to 90% of the run, or else by the last from its second half."""
        final, rows = self._final, [row for row in self._history.validations if 0.5 <= row[0] / self._step <= 0.9]
        rows = [row for row in rows if row[0] >= 0.7 * self._step] or rows[-1:]
        if not rows or (final.success or 0) > 0.98:
            return None
        _, means, deviations, episodes = np.array(rows).T
        level, distinct = means.mean(), episodes.max() if repeats_validation(self._args) else episodes.sum()
        error = math.hypot(max(deviations.mean(), final.deviation) / math.sqrt(distinct), final.error or 0)
        if final.mean_return - level <= max(_SURE * error, _LARGE_GAIN * _gain(final, self._random)):
            return None
        return (
            f"The policy was still improving: it validated at {level:.4g} around step {rows[len(rows) // 2][0]:,}. "
            f"Try more --total-timesteps, such as {2 * self._step}, in a new run or with --resume."
        )


def _gain(score: Score, over: Score) -> float:
    return score.mean_return - over.mean_return


def _error(one: Score, other: Score) -> float:
    """Of the difference between their means."""
    return math.hypot(one.error or 0, other.error or 0)
