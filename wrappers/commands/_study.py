"""A stored Optuna study that many processes share. `python -m wrappers.commands._study DIR N` runs its trial N."""

import shutil
import sys
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from wrappers.commands._journal import open_journal
from wrappers.commands._scripts import Script
from wrappers.commands._search_space import SearchSpace
from wrappers.commands.jobs import Job, awaited
from wrappers.console import as_a_program
from wrappers.errors import UsageError
from wrappers.training.run.watching import Validation, on_validation
from wrappers.training.run.writing import CHECKPOINT
from wrappers.training.settings.file import read_object

DESCRIPTION, JOURNAL, NAME = "study.json", "journal.log", "hybridrl"
_RANDOM_TRIALS, _UNPRUNED_TRIALS, _UNPRUNED_SHARE = 6, 3, 0.3
_FIRST_TRIAL_SEED = 10_000  # above the command's --seed, and so clear of the fresh seeds


class Study:
    """Trials are known by their `place`, which names their folder. Optuna numbers them in the order they begin."""

    def __init__(self, folder: Path, sampler_seed: int = 0, trust: bool = False, secrets: str = "") -> None:
        self.folder, description = folder.absolute(), read_object(folder / DESCRIPTION)
        self.script, self.start = Script(description["script"]), description["given"]
        self.start |= {"trust": True} if trust else {}
        self._secrets, self._cwd = secrets, Path.cwd()
        self.space, self.seed = SearchSpace(self.script, description["space"]), description["settings"]["seed"]
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._storage = open_journal(self.folder / JOURNAL)
        seed = (self.seed + _FIRST_TRIAL_SEED + sampler_seed) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed, constant_liar=True)
        self.optuna = optuna.create_study(
            storage=self._storage,
            study_name=NAME,
            direction="maximize",
            sampler=sampler,
            pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, n_warmup_steps=round(100 * _UNPRUNED_SHARE)),
            load_if_exists=True,
        )

    def trials(self) -> dict[int, FrozenTrial]:
        """The last attempt at each place."""
        placed = [
            (each.user_attrs["trial"]["place"], each) for each in self.optuna.trials if "trial" in each.user_attrs
        ]
        return dict(sorted(placed, key=lambda pair: pair[0]))

    def settings(self, trial: FrozenTrial | optuna.Trial) -> dict[str, Any]:
        """The start with a trial's changes, but for any setting that the script no longer has."""
        return self.start | {name: value for name, value in changes_of(trial).items() if name in self.script.settings}

    def require_own_trials(self) -> None:
        """Trials of a journal that came from elsewhere must not name code or paths that the command does not."""
        preset = self.script.resolved({name: x for name, x in self.start.items() if name not in self.space.entries})
        for place, trial in self.trials().items():
            for name, value in self.settings(trial).items():
                entry = self.space.entries.get(name)
                known = [self.start.get(name), preset[name], *(entry if isinstance(entry, list) else ())]
                if value not in known and not (entry and isinstance(value, int | float | None)):
                    raise UsageError(
                        f"Trial {place} in {self.folder} would run with {name}={value!r}, which is not of this search. "
                        "Give another --output, or --trust if you trust whoever made it."
                    )

    def job(self, place: int) -> Job:
        words = (
            "-P",
            "-m",
            "wrappers.commands._study",
            str(self.folder),
            str(place),
            *["--trust"] * ("trust" in self.start),
        )
        seed, folder = (self.seed + _FIRST_TRIAL_SEED + place) % 2**32, self.folder / "trials" / str(place)
        return Job(words=words, seed=seed, folder=folder, cwd=self._cwd, secrets=self._secrets)

    def add(self, place: int, changes: dict[str, Any] | None = None) -> None:
        """Begin a trial with these changes to the start, or else with those that the sampler draws."""
        if changes is None:
            trial = self.optuna.ask(self.space.distributions)
            trial.set_user_attr("trial", {"place": place, "changes": self.space.settings(trial.params)})
            return
        changes = {name: value for name, value in changes.items() if name in self.script.settings}
        params = self.space.params(self.script.resolved(self.start | changes))
        distributions = {name: self.space.distributions[name] for name in params}
        notes = {"trial": {"place": place, "changes": changes}}
        self.optuna.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING, params=params, distributions=distributions, user_attrs=notes
            )
        )

    def fail(self, place: int, reason: str) -> None:
        if place not in self.trials():
            self.add(place)
        if not self.trials()[place].state.is_finished():
            (trial := self._reopen(place)).set_user_attr("error", reason)
            self.optuna.tell(trial, state=TrialState.FAIL)

    def train(self, place: int) -> None:
        """Run a trial, or go on with it from its checkpoint. What it raises is for the launcher to record."""
        if place not in self.trials():
            self.add(place)
        if self.trials()[place].state.is_finished():
            return
        trial, job = self._reopen(place), self.job(place)
        settings = {"cuda": False} | self.settings(trial) | {"seed": job.seed}
        settings["eval_seed"] = self.job(0).seed  # all trials are scored on the same episodes
        if ((run := job.folder / "run") / CHECKPOINT).exists():
            args = self.script.Args(**settings, resume=run)
        else:
            shutil.rmtree(run, ignore_errors=True)
            args = self.script.Args(**settings, run_dir=run)
        reported = set(self.trials()[place].intermediate_values)

        def prune(validation: Validation) -> None:
            # As a percentage of the budget, so that trials with another --num-envs validate at the same ones.
            due = validation.global_step // args.eval_frequency * args.eval_frequency
            if (percent := 100 * due // args.total_timesteps) not in reported:
                reported.add(percent)
                trial.report(validation.mean_return, percent)
            if not args.limit and trial.should_prune():  # a higher return may well be over a limit
                raise optuna.TrialPruned

        try:
            with on_validation(prune):
                summary = self.script.module.train(args)
            if args.limit:
                trial.set_constraint("limit_excess", summary["limit_excess"])
            self.optuna.tell(trial, summary["eval_return"])
        except optuna.TrialPruned:  # which spares it the final evaluation
            self.optuna.tell(trial, state=TrialState.PRUNED)

    def _reopen(self, place: int) -> optuna.Trial:
        study_id, number = self._storage.get_study_id_from_name(NAME), self.trials()[place].number
        return optuna.Trial(self.optuna, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))


def excess_of(trial: FrozenTrial) -> float:
    return sum(trial.constraints.values(), 0.0)


def changes_of(trial: FrozenTrial | optuna.Trial) -> dict[str, Any]:
    return trial.user_attrs["trial"]["changes"]


if __name__ == "__main__":
    folder, place = Path(sys.argv[1]), int(sys.argv[2])
    with as_a_program(), awaited(folder / "trials" / str(place)):
        Study(folder, sampler_seed=place, trust="--trust" in sys.argv).train(place)
