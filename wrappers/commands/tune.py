"""`hybridrl tune`: search a script's settings with Optuna, and find out on fresh seeds whether that helped."""

import argparse
import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from wrappers.commands._jobs import require_writable, was_interrupted
from wrappers.commands._launcher import Launcher, launching_in, output_folder
from wrappers.commands._scripts import Script, python_command
from wrappers.commands._search_space import SearchSpace
from wrappers.commands._seeds import Experiment, Plan, carry_out, number, report
from wrappers.commands._statistics import gain
from wrappers.commands._study import DESCRIPTION, Study, changes_of
from wrappers.commands._study_picture import draw_study
from wrappers.errors import UsageError
from wrappers.training.console import say
from wrappers.training.run.folder import write_json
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
    if min(args.trials, args.finalists, args.seeds) < 1 or args.seeds > 1000:
        raise UsageError("--trials, --finalists and --seeds must be above 0, and --seeds at most 1,000.")

    launcher, output, script = Launcher.of(args), output_folder(args.output), Script(words[0])
    launcher.require_plain(output.absolute(), Path.cwd())
    given, space = script.read_flags(words[1:]), SearchSpace.of(script, args.search_space)
    settings = script.resolved(given)
    description = {"script": script.name, "given": given, "space": space.entries, "settings": settings}
    _require_same_study(output, description)
    script.rehearse(given)
    space.require_fit(given, rehearse=bool(args.search_space) and not (output / DESCRIPTION).exists())
    launcher.fit([settings], _ON_SLURM_AT_ONCE)
    require_writable(output, "--output")

    with launching_in(output):
        write_json(output / DESCRIPTION, description)
        study = Study(output)
        say("\n".join([f"Tuning {words[0]} in {output}, over:", *space.lines()]))
        if not 0 < settings["eval_frequency"] < settings["total_timesteps"]:
            say("No trial can be pruned, as none has a validation. A lower --eval-frequency would allow that.")
        start = _add_first_trials(study, args.trials)
        _search(study, args.trials, launcher)
        _write_trials(study, output / "trials.csv")
        draw_study(study, output / "tuning.png")
        _decide(study, start, args.finalists, args.seeds, launcher, output)


def _require_same_study(output: Path, description: dict[str, Any]) -> None:
    if not (output / DESCRIPTION).exists():
        if output.is_dir() and any(path.name not in (".lock", f"{DESCRIPTION}.partial") for path in output.iterdir()):
            raise UsageError(f"{output} holds other files, and no study. Give --output a new or empty folder.")
        return
    saved = read_object(output / DESCRIPTION)
    if saved.get("script") != description["script"]:
        other = f"the script {saved.get('script')}"
    elif saved.get("space") != description["space"]:
        other = f"another search space, which its {DESCRIPTION} shows"
    else:
        before, now = saved.get("settings", {}), description["settings"]
        changed = [name for name in now if before.get(name, now[name]) != now[name]]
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
    ended = [place for place, trial in study.trials().items() if trial.state.is_finished()]
    places = {study.job(place): place for place in range(trials) if place not in ended}
    if places:
        say(f"{len(places):,} of {trials:,} trials to do, {min(launcher.jobs or 1, len(places)):,} at a time.")
    stopped = []
    with contextlib.closing(launcher.run(list(places), study.folder / "slurm")) as ending:
        for job, result in ending:
            if was_interrupted(result):
                stopped.append(f"Trial {places[job]} was stopped: {result['error']}")
                continue
            if "error" in result:
                last_line = result["error"].rpartition("\n")[2].removeprefix("error: ")
                study.fail(places[job], last_line if result["status"] > 0 else f"signal {-result['status']} ended it")
            say(f"Trial {places[job]:>3}: {_outcome(study.trials()[places[job]])}")
    if stopped:
        raise UsageError(f"{stopped[0]}\nRepeat the command to go on.")


def _outcome(trial: FrozenTrial) -> str:
    changes = " ".join(f"{name}={json.dumps(value)}" for name, value in changes_of(trial).items()) or "the start"
    if trial.value is None:
        return f"failed, with {changes}: {trial.user_attrs.get('error')}"
    pruned = f"pruned at {trial.last_step}%, " * (trial.state is TrialState.PRUNED)
    return f"{pruned}return {number(trial.value)}, with {changes}"


def _write_trials(study: Study, path: Path) -> None:
    rows: list[list[Any]] = [["trial", "state", "return", *study.space.entries, "error"]]
    for place, trial in study.trials().items():
        settings = study.script.resolved(study.start | changes_of(trial))
        values = [settings[name] for name in study.space.entries]
        rows.append([place, trial.state.name.lower(), trial.value, *values, trial.user_attrs.get("error")])
    write_csv(path, rows)


def _decide(study: Study, start: str, finalists: int, seeds: int, launcher: Launcher, output: Path) -> None:
    """The best trials' own scores flatter them, as they were picked for those. So they meet the start on new seeds."""
    finished = {place: trial for place, trial in study.trials().items() if trial.state is TrialState.COMPLETE}
    if not finished:
        raise UsageError(f"No trial finished. Read why in {output / 'trials.csv'}, and start anew in another --output.")
    fresh = [(study.seed + 1 + index) % 2**32 for index in range(seeds)]
    plans = [Plan(start, study.script, study.start, fresh)]
    for place in sorted(finished, key=lambda place: -(finished[place].value or 0)):
        settings = study.start | changes_of(finished[place])
        is_new = all(study.script.resolved(settings) != study.script.resolved(plan.settings) for plan in plans)
        if is_new and len(plans) <= finalists:
            plans.append(Plan(f"trial {place}", study.script, settings, fresh))
    say(f"\nRunning {', '.join(plan.label for plan in plans)} on fresh seeds.")
    experiments = carry_out(plans, launcher, output)
    if any(was_interrupted(result) for each in experiments for result in each.results):
        raise UsageError("A run on a fresh seed was stopped. Repeat the command to go on.")

    winner, verdict = judge(experiments)
    best = {name: value for name, value in plans[winner].settings.items() if name != "seed"}
    command = python_command(*study.script.words, "--settings", str(output / "best.json"))
    write_json(output / "best.json", best)
    write_json(output / "verdict.json", verdict | {"best": plans[winner].label, "command": command})
    say(f"\n{report(experiments, output)}\n\n{verdict['text']}")
    say(f"best.json holds {plans[winner].label}, and tuning.png shows what mattered. Train with:\n  {command}")


def judge(experiments: Sequence[Experiment]) -> tuple[int, dict[str, Any]]:
    """Which to keep, of the start and then the finalists, and what can be said of its gain over the start."""
    start, *finalists = experiments
    whole = [index for index, each in enumerate(experiments) if index and not each.failed]
    if not whole:
        return 0, {"helped": False, "text": f"Tuning did not help: nothing but {start.label} is left to run."}
    best = max(whole, key=lambda index: experiments[index].values().mean())
    label = experiments[best].label
    if start.failed:
        text = f"Tuning helped: {label} finished on every seed, and {start.label} failed on {start.failed}."
        return best, {"helped": True, "text": text}
    # Each finalist is one more chance to win by luck, so the interval is widened for their number (Bonferroni).
    mean, low, high = gain(experiments[best].values(), start.values(), 1 - 0.05 / len(finalists), fewest=2)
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
