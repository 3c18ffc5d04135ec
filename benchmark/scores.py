"""Train with the scripts' plain commands on several seeds, and report every run.

    python -m benchmark.scores hyar-platform
    python -m benchmark.scores hybrid --scripts hyar ppo --jobs 4

Each run is a process of its own on one CPU thread. Repeat an interrupted command to skip the finished runs and resume
the rest. Once all of a suite's runs have ended, they replace OUTPUT/SUITE.json, unless one failed.
"""

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

from benchmark.suites.catalogue import ROOT, TIMINGS, Suite, select
from benchmark.suites.job import FOLDERS, UNCOMMITTED, Job, current_commit
from wrappers import UsageError
from wrappers.commands.jobs import describe, require_writable
from wrappers.commands.launcher import Launcher

Results = Iterator[tuple[Job, dict[str, Any]]]


@dataclass
class Args:
    suites: tyro.conf.Positional[list[str]]
    """general, hybrid, classic, units, ablations, speed, gpu, or SCRIPT-TASK from benchmark/suites"""
    scripts: list[str] = field(default_factory=list)
    """only these scripts, such as hyar ppo sb3_ppo"""
    tasks: list[str] = field(default_factory=list)
    """only these tasks, such as goal move-8"""
    seeds: int | None = None
    """only each suite's first seeds; a later command adds the rest, as long as the code stays the same"""
    jobs: int | None = None
    """runs at a time; by default 1, or 256 with --slurm. Keep it within the number of cores"""
    output: Path = ROOT / "benchmark" / "results"
    """the folder for the results"""
    work: Path = ROOT / "runs" / "benchmark"
    """the folder for the runs themselves"""
    fresh: bool = False
    """delete these suites' earlier runs from the work folder, and run them again"""
    slurm: bool = False
    """submit the runs as a Slurm array, and wait for it"""
    slurm_partition: str | None = None
    """by default the cluster's own"""
    slurm_account: str | None = None
    """by default your own"""
    slurm_minutes: int = 60
    """each job's time limit, at which it is requeued"""
    slurm_gigabytes: float = 4
    """each job's memory"""


def write_results(suite: Suite, ended: dict[Job, dict[str, Any]], output: Path) -> None:
    """One line for the settings and one for each run, failed ones included."""
    settings = next((job.settings() for job in ended if job.saved_result()), {})
    by_seed = sorted(ended.values(), key=lambda run: run["seed"])
    runs = ",\n".join(json.dumps({key: run[key] for key in run if key not in FOLDERS}) for run in by_seed)
    text = f'{{"command": {json.dumps(suite.typed())},\n"settings": {json.dumps(settings)},\n"runs": [\n{runs}\n]}}\n'
    file, failed = output / f"{suite.name}.json", sum("error" in run for run in ended.values())
    if not (is_kept := failed and file.exists()):
        file.write_text(text, encoding="utf-8")
    if failed:
        kept = " Its earlier result stays." if is_kept else ""
        tqdm.write(f"{suite.name}: {failed} of {len(ended)} runs failed, so it has no mean.{kept}")
    else:
        tqdm.write(f"{suite.name}: mean return {statistics.mean(run['eval_return'] for run in ended.values()):.4f}")


def earlier_run(job: Job, args: Args) -> dict[str, Any] | None:
    """The job's run in a result file that lacks some seeds, if it is of this commit and command."""
    file = args.output / f"{job.suite.name}.json"
    if args.fresh or job.commit.endswith(UNCOMMITTED) or not file.exists():
        return None
    saved = json.loads(file.read_text(encoding="utf-8"))
    if len(saved["runs"]) >= len(job.suite.seeds[: args.seeds]) or saved["command"] != job.suite.typed():
        return None
    return next((run for run in saved["runs"] if (run["seed"], run.get("commit")) == (job.seed, job.commit)), None)


def start(jobs: list[Job], args: Args, launcher: Launcher) -> Results:
    """Every job with its result: first those that had finished before, then the others as they end."""
    saved = {job: result for job in jobs if (result := job.saved_result() or earlier_run(job, args))}
    left = [job for job in jobs if job not in saved]
    return chain(saved.items(), launcher.run(left, args.work / "slurm"))


def run_timings(args: Args) -> int:
    if args != Args(args.suites[:1]):
        raise UsageError("speed and gpu time this machine, and print their tables. Give one alone, without flags.")
    commands = [[sys.executable, "-m", "benchmark.speed", program] for program in TIMINGS[args.suites[0]]]
    return max(abs(subprocess.call(command, cwd=ROOT)) for command in commands)


def main(args: Args) -> int:
    if TIMINGS.keys() & args.suites:
        return run_timings(args)
    suites = select(args.suites, args.scripts, args.tasks)
    if args.seeds is not None and args.seeds < 1:
        raise UsageError("--seeds must be above 0.")
    launcher = Launcher.of(args)
    require_writable(args.output, "--output")
    require_writable(args.work, "--work")

    now, commit, jobs = datetime.now(UTC), current_commit(), []
    launch, code = now.isoformat(timespec="seconds"), commit
    if commit.endswith(UNCOMMITTED):
        print("The code is not committed, so no later command can go on with these runs.")
        code += f"-{now:%Y%m%d-%H%M%S}"
    for suite in suites:
        folder = suite.folder(args.work.resolve(), code)
        if args.fresh and folder.exists():
            shutil.rmtree(folder)
        jobs += [Job.of(suite, seed, folder / f"seed-{seed}", launch, commit) for seed in suite.seeds[: args.seeds]]
    # Scripts take turns on a task, so that a change in the machine's load falls on them alike.
    tasks = [suite.task for suite in suites]
    jobs.sort(key=lambda job: (tasks.index(job.suite.task), job.seed))

    ended: dict[Suite, dict[Job, dict[str, Any]]] = {suite: {} for suite in suites}
    for job, run in tqdm(start(jobs, args, launcher), total=len(jobs), unit="run", disable=None):
        tqdm.write(f"{job.suite.name}, seed {job.seed}: {describe(run)}")
        ended[job.suite][job] = run
        if len(ended[job.suite]) == len(job.suite.seeds[: args.seeds]):
            write_results(job.suite, ended[job.suite], args.output)
        sys.stdout.flush()
    return int(any("error" in run for runs in ended.values() for run in runs.values()))


if __name__ == "__main__":
    try:
        sys.exit(main(tyro.cli(Args, description=__doc__)))
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command, without --fresh, to go on.")
