"""`hybridrl tune`: search a script's settings with Optuna, and find out on fresh seeds whether that helped."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from wrappers.commands._inputs import INPUTS, Inputs, toolkit_digest
from wrappers.commands._journal import mend_journal
from wrappers.commands._scripts import Script, python_command, storable
from wrappers.commands._search_space import SearchSpace
from wrappers.commands._seeds import Experiment, Plan, carry_out, number, report
from wrappers.commands._study import DESCRIPTION, JOURNAL, Study, changes_of, excess_of
from wrappers.commands._study_picture import draw_study
from wrappers.commands.jobs import has_diverged, require_writable, was_interrupted
from wrappers.commands.launcher import Launcher, launching_in, output_folder, require_counts
from wrappers.console import say
from wrappers.errors import UsageError
from wrappers.redaction import redact, secrets_of
from wrappers.training.run.folder import write_json
from wrappers.training.run.lock import LOCK, OWNER
from wrappers.training.run.writing import write_csv
from wrappers.training.settings.file import read_object
from wrappers.training.settings.ranges import flag

_ON_SLURM_AT_ONCE = 8  # trials that begin together cannot learn from each other


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="hybridrl tune",
        usage="%(prog)s SCRIPT [its flags] --output DIR [options]",
        description="Search the settings of SCRIPT, a name such as ppo or a file. Its flags say where the search "
        "starts, and what stays the same. Repeat the command to go on after an interruption, or with more --trials.",
        allow_abbrev=False,
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new folder, or that of this study")
    parser.add_argument("--trials", type=int, default=30, metavar="N", help="in all (default: 30)")
    parser.add_argument("--search-space", metavar="FILE", help="a JSON file, in place of the script's own")
    parser.add_argument("--finalists", type=int, default=3, metavar="N", help="best trials to run again (default: 3)")
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="fresh seeds for each of those (default: 5)")
    Launcher.add_flags(parser)
    args, words = parser.parse_known_args(argv)
    if not words or words[0].startswith("-"):
        raise UsageError("Name the script first, as in: hybridrl tune ppo --env-id Goal-v0 --output runs/tuning")
    require_counts(trials=args.trials, finalists=args.finalists, seeds=args.seeds)

    launcher, output, script = Launcher.of(args), output_folder(args.output), Script(words[0])
    launcher.require_plain(output.absolute(), Path.cwd())
    given, saved = script.read_flags(words[1:]), _saved_description(output)
    trust, settings = given.get("trust", False), script.resolved({"cuda": False} | given)
    space = _search_space(script, args.search_space, saved, trust)
    description = {"script": script.name, "given": storable(given), "space": space.entries}
    description |= {"settings": storable(settings), "code": toolkit_digest(script.file)}
    if saved:
        _require_same_study(output, saved, description)
    data = script.rehearse(given)
    space.require_fit(given, rehearse=bool(args.search_space) and not saved)
    inputs = Inputs(script.name, settings | {"searched": space.entries}, data, output)
    if (output / INPUTS).exists() and (changed := inputs.changed_since(output)):
        raise UsageError(
            f"{changed} has changed since trials in {output} began, so their scores may not hold. Give another "
            f"--output. If the change alters no score, delete {output / INPUTS} and repeat the command."
        )
    launcher.fit([settings], _ON_SLURM_AT_ONCE)
    require_writable(output, "--output")

    with launching_in(output):
        write_json(output / DESCRIPTION, description)
        mend_journal(output / JOURNAL)
        study = Study(output, trust=trust, secrets=script.secrets(given))
        if not trust:
            study.require_own_trials()
        say("\n".join([f"Tuning {words[0]} in {output}, over:", *space.lines()]))
        if saved and (saved.get("code") != description["code"] or not (output / INPUTS).exists()):
            say(
                "The earlier trials may be of other code. They steer the search, and the verdict rests on today's code."
            )
        if not (settings["limit"] or 0 < settings["eval_frequency"] < settings["total_timesteps"]):
            say("No trial can be pruned, as none has a validation. A lower --eval-frequency would allow that.")
        (output / "verdict.json").unlink(missing_ok=True)
        with inputs.kept_in(output):
            start = _add_first_trials(study, args.trials)
            _search(study, args.trials, launcher)
            _write_trials(study, output / "trials.csv")
            draw_study(study, output / "tuning.png")
            fresh = [(study.seed + 1 + index) % 2**32 for index in range(args.seeds)]
            candidates = _finalists(study, start, args.finalists)
            plans = [Plan(label, script, {"cuda": False} | given | each, fresh, data) for label, each in candidates]
            say(f"\nRunning {', '.join(plan.label for plan in plans)} on fresh seeds.")
            experiments = carry_out(plans, launcher, output)
        _decide(script, [given | each for _, each in candidates], experiments, output)


def _saved_description(output: Path) -> dict[str, Any]:
    if (output / DESCRIPTION).exists():
        saved = read_object(output / DESCRIPTION)
        if not all(isinstance(saved.get(name), dict) for name in ("given", "space", "settings")):
            raise UsageError(f"{output / DESCRIPTION} does not describe a study. Restore it, or give another --output.")
        return redact(saved)
    names = [path.name for path in output.iterdir()] if output.is_dir() else []
    if any(name not in (LOCK, OWNER) and not name.endswith(".partial") for name in names):
        raise UsageError(f"{output} holds other files, and no study. Give --output a new or empty folder.")
    return {}


def _search_space(script: Script, file: str | None, saved: dict[str, Any], trust: bool) -> SearchSpace:
    """A study keeps its space if an upgrade changes the script's. But not one with text, which could name code."""
    if file is not None or saved.get("script") != script.name:
        return SearchSpace.of(script, file)
    entries = {name: entry for name, entry in saved["space"].items() if name in script.settings}
    values = [value for entry in entries.values() if isinstance(entry, list) for value in entry]
    is_plain = trust or all(isinstance(value, int | float | None) for value in values)
    return SearchSpace(script, entries) if entries and is_plain else SearchSpace.of(script, file)


def _require_same_study(output: Path, saved: dict[str, Any], description: dict[str, Any]) -> None:
    """Only the settings that either command gave count, since an upgrade may change a preset."""
    before, now = saved["settings"], description["settings"]
    if saved.get("script") != description["script"]:
        other = f"the script {saved.get('script')}"
    elif {name: entry for name, entry in saved["space"].items() if name in now} != redact(description["space"]):
        other = f"another search space, which its {DESCRIPTION} shows"
    else:
        given = (saved["given"].keys() | description["given"].keys()) - {"cuda"}
        changed = [name for name in now if name in given and before.get(name, now[name]) != now[name]]
        changed = ["env_id"] if "env_id" in changed else changed  # another task's preset changes many more
        other = ", ".join(f"{flag(name)} {before[name]}" for name in changed)
    if other:
        raise UsageError(f"{output} holds a study with {other}. Repeat its command, or give another --output.")


def _add_first_trials(study: Study, trials: int) -> str:
    """Trial 0 is the start, whose name is returned. If flags set what is searched, trial 1 has the preset's."""
    searched = [name for name in study.start if name in study.space.entries]
    preset = study.script.resolved({name: value for name, value in study.start.items() if name not in searched})
    changes = {name: preset[name] for name in searched if preset[name] != study.start[name]}
    if searched:
        say(f"{', '.join(map(flag, searched))}: searched too. To hold one, leave it out of a --search-space FILE.")
    for place, each in enumerate([{}, changes][: min(1 + bool(changes), trials)]):
        if place not in study.trials():
            study.add(place, each)
    return "your settings" if changes else "the preset"


def _search(study: Study, trials: int, launcher: Launcher) -> None:
    """A trial that failed in an earlier command is tried again, unless it diverged."""
    for place, trial in study.trials().items():
        if place < trials and trial.state is TrialState.FAIL and not has_diverged(trial.user_attrs.get("error", "")):
            study.add(place, changes_of(trial))
    ended = {place for place, trial in study.trials().items() if trial.state.is_finished()}
    places = {study.job(place): place for place in range(trials) if place not in ended}
    if places:
        say(f"{len(places):,} of {trials:,} trials to do, {min(launcher.jobs or 1, len(places)):,} at a time.")
    stopped = []
    with contextlib.closing(launcher.run(list(places), study.folder / "slurm")) as ending:
        for job, result in ending:
            # A trial that takes too much memory is killed every time, and must not hold up the study.
            if was_interrupted(result) and result.get("status") != -9:
                stopped.append(f"Trial {places[job]} was stopped: {result['error']}")
                continue
            if "error" in result:
                study.fail(places[job], result["error"].rpartition("\n")[2].removeprefix("error: "))
            say(f"Trial {places[job]:>3}: {_outcome(study.trials()[places[job]])}")
    if stopped:
        raise UsageError(f"{stopped[0]}\nRepeat the command to go on.")


def _outcome(trial: FrozenTrial) -> str:
    changes = " ".join(f"{name}={json.dumps(value)}" for name, value in changes_of(trial).items()) or "the start"
    if trial.value is None:
        return f"failed, with {changes}: {trial.user_attrs.get('error')}"
    pruned = f"pruned at {trial.last_step}%, " * (trial.state is TrialState.PRUNED)
    return f"{pruned}return {number(trial.value)}{', over a limit' * bool(excess_of(trial))}, with {changes}"


def _write_trials(study: Study, path: Path) -> None:
    rows: list[list[Any]] = [["trial", "state", "return", *study.space.entries, "error"]]
    for place, trial in study.trials().items():
        settings = study.script.resolved(study.settings(trial))
        values = [settings[name] for name in study.space.entries]
        rows.append([place, trial.state.name.lower(), trial.value, *values, trial.user_attrs.get("error")])
    write_csv(path, rows)


def _finalists(study: Study, start: str, count: int) -> list[tuple[str, dict[str, Any]]]:
    """The start and the best trials, each with its changes. Their own scores flatter them, as they were picked."""
    finished = {place: trial for place, trial in study.trials().items() if trial.state is TrialState.COMPLETE}
    if not finished:
        raise UsageError(f"No trial finished. Read why in {study.folder / 'trials.csv'}, and repeat once it is mended.")
    found, seen = [(start, dict[str, Any]())], [study.script.resolved(study.start)]
    for place in sorted(finished, key=lambda place: (excess_of(finished[place]), -(finished[place].value or 0))):
        settings = study.settings(finished[place])
        if len(found) <= count and (resolved := study.script.resolved(settings)) not in seen:
            found.append((f"trial {place}", {name: settings[name] for name in settings if name in study.space.entries}))
            seen.append(resolved)
    return found


def _decide(script: Script, settings: list[dict[str, Any]], experiments: list[Experiment], output: Path) -> None:
    if any(was_interrupted(result) for each in experiments for result in each.results):
        raise UsageError("A run on a fresh seed was stopped, so there is no verdict. Repeat the command to go on.")
    winner, verdict = judge(experiments)
    label, best = (
        experiments[winner].label,
        {name: x for name, x in storable(settings[winner]).items() if name != "seed"},
    )
    command = python_command(*script.words, "--settings", str(output / "best.json"))
    write_json(output / "best.json", best)
    write_json(output / "verdict.json", verdict | {"best": label, "command": command})
    say(f"\n{report(experiments, output)}\n\n{verdict['text']}")
    say(f"best.json holds {label}, and tuning.png shows what mattered. Train with:\n  {command}")
    if secrets_of(settings[winner]):
        say("It holds no secrets, so give those again as flags.")
    if verdict["helped"] is None:
        sys.exit(1)


def judge(experiments: Sequence[Experiment]) -> tuple[int, dict[str, Any]]:
    """Which to keep, of the start and then the finalists, and what can be said of its gain over the start."""
    start, *finalists = experiments
    whole = [index for index, each in enumerate(experiments) if not each.failed]
    for each in experiments:
        if seeds := [run["seed"] for run in each.results if "error" in run and not has_diverged(run["error"])]:
            text = f"No verdict: {each.label} failed on seed {seeds[0]}. Repeat the command to run it again."
            best = max(whole, key=lambda index: experiments[index].rank(), default=0)
            return best, {"helped": None, "text": text}
    if not any(whole):
        return 0, {"helped": False, "text": f"Tuning did not help: nothing but {start.label} is left to run."}
    best = max(filter(None, whole), key=lambda index: experiments[index].rank())
    label = experiments[best].label
    if start.failed:
        text = f"Tuning helped: {label} finished on every seed, and {start.label} diverged on {start.failed}."
        return best, {"helped": True, "text": text}
    if start.over_limit or experiments[best].over_limit:  # then the returns are beside the point
        helped = experiments[best].over_limit < start.over_limit
        found = (
            f"{label} is over a limit on {experiments[best].over_limit} seeds, and {start.label} on {start.over_limit}."
        )
        kept = best if experiments[best].rank() > start.rank() else 0
        outcome = "helped" if helped else "gave no clear gain" if kept else "did not help"
        return kept, {"helped": helped, "text": f"Tuning {outcome}: {found}"}
    # Each finalist is one more chance to win by luck, so the interval is widened for their number (Bonferroni).
    mean, low, high = experiments[best].gain_over(start, 1 - 0.05 / len(finalists))
    interval = "one seed gives no interval" if math.isnan(low) else f"95% interval {number(low)} to {number(high)}"
    found = f"{label} gains {number(mean)} in mean return over {start.label} ({interval})."
    if low > 0:
        text = f"Tuning helped: {found}"
    elif mean > 0:
        text = f"Tuning gave no clear gain: {found} That could be luck, which more --seeds would tell."
    else:
        text = f"Tuning did not help: the best finalist, {found}"
    figures = {"gain": mean, "low": None if math.isnan(low) else low, "high": None if math.isnan(high) else high}
    return best if mean > 0 else 0, {"helped": low > 0, **figures, "text": text}
