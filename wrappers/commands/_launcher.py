"""Where jobs run: on this machine's cores, or over Slurm."""

import argparse
import contextlib
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from wrappers.commands._jobs import AnyJob, Result, run_locally
from wrappers.errors import UsageError, require_extra
from wrappers.training.run.lock import locked

_ARRAY_AT_ONCE = 256


@dataclass
class Launcher:
    """The fields are the flags of every command that launches jobs."""

    jobs: int | None = None
    slurm: bool = False
    slurm_partition: str | None = None
    slurm_minutes: int = 60
    slurm_gigabytes: float = 4

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time (default: as many as the cores fit)")
        parser.add_argument("--slurm", action="store_true", help="submit the runs as a Slurm array, and wait for it")
        parser.add_argument("--slurm-partition", metavar="NAME", help="by default the cluster's own")
        for name, kind, text in ("minutes", int, "time limit, at which it is requeued"), ("gigabytes", float, "memory"):
            text, default = f"each job's {text} (default: %(default)s)", getattr(cls, f"slurm_{name}")
            parser.add_argument(f"--slurm-{name}", type=kind, default=default, metavar="N", help=text)

    @classmethod
    def of(cls, args: Any) -> Self:
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})

    def __post_init__(self) -> None:
        self._cores_a_job = 1
        if (self.jobs is not None and self.jobs < 1) or self.slurm_minutes < 1 or not 0 < self.slurm_gigabytes < 1e6:
            raise UsageError("--jobs, --slurm-minutes and --slurm-gigabytes must be above 0.")
        if self.slurm and not shutil.which("sbatch"):
            raise UsageError(
                "--slurm needs sbatch, which is not on the PATH. Run this on a login node, or leave it out."
            )
        if self.slurm:
            require_extra("slurm", "--slurm", "submitit")

    def fit(self, runs: Sequence[Mapping[str, Any]], on_slurm: int = _ARRAY_AT_ONCE) -> None:
        """Choose how many go at once, for runs with these settings. Scarce simulators get one run at a time."""
        workers = [run["num_envs"] for run in runs if run["vectorization"] == "async"]
        self._cores_a_job = max([*workers, *(run["num_threads"] for run in runs)], default=1)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        usual = on_slurm if self.slurm else max(cores // self._cores_a_job, 1)
        self.jobs = self.jobs or (1 if any(run["index_kwarg"] or run["share_envs"] for run in runs) else usual)

    def require_plain(self, *paths: Path) -> None:
        """These go into a job script, where a line break would begin a command and Slurm would expand a %."""
        for text in map(str, [*paths, self.slurm_partition or ""]) if self.slurm else ():
            if re.search(r"[%\\\x00-\x1f]", text):
                raise UsageError(f"Slurm would misread {text!r}. Use a name without %, a backslash or a line break.")

    def run(self, jobs: Sequence[AnyJob], logs: Path) -> Generator[tuple[AnyJob, Result], None, None]:
        """Each job with its result, as they end. `logs` is for Slurm's files."""
        if not (self.slurm and jobs):
            return run_locally(jobs, self.jobs or 1)
        from wrappers.commands._slurm import run_on_slurm

        self.require_plain(logs.absolute(), jobs[0].cwd)
        limits = self.slurm_partition, self.slurm_minutes, self.slurm_gigabytes, self._cores_a_job
        return run_on_slurm(jobs, logs, self.jobs or _ARRAY_AT_ONCE, *limits)


def output_folder(name: str) -> Path:
    if not name:  # an unset shell variable must not stand for the current folder
        raise UsageError("--output is empty. Name a folder.")
    return Path(name).expanduser()


@contextlib.contextmanager
def launching_in(output: Path) -> Iterator[None]:
    """One command at a time uses the folder. SIGTERM ends it as Ctrl-C does, so that its jobs are stopped too."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(output))
        except UsageError:
            raise UsageError(
                f"Another command is at work in {output}. Wait for it, or give another --output."
            ) from None
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            held.callback(signal.signal, signal.SIGTERM, usual)
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            print("Interrupted. Repeat the command to go on.", file=sys.stderr)
            raise
