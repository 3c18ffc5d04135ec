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

import torch

from wrappers.commands.jobs import AnyJob, Result, run_locally
from wrappers.console import say
from wrappers.cores import available_cores
from wrappers.envs.settings import workers_asked_for
from wrappers.errors import UsageError, require_extra
from wrappers.memory import available_memory
from wrappers.training.run.lock import locked
from wrappers.training.run.writing import writing

_ARRAY_AT_ONCE = 256
_LARGEST_ARRAY = 1000  # Slurm's MaxArraySize is 1,001 by default
_BYTES_A_CORE = 2**29  # about what a process takes once it has loaded torch
_LIMITS = {"trials": 10_000, "finalists": 100, "seeds": 1000, "jobs": 1000, "slurm_minutes": 525_600}


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not 0 < count <= _LIMITS[name]:
            flag = "--" + name.replace("_", "-")
            raise UsageError(f"{flag} must be above 0 and at most {_LIMITS[name]:,}, but is {count:,}.")


@dataclass
class Launcher:
    """The fields are the flags of every command that launches jobs."""

    jobs: int | None = None
    slurm: bool = False
    slurm_partition: str | None = None
    slurm_account: str | None = None
    slurm_minutes: int = 60
    slurm_gigabytes: float = 4

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time (default: as many as fit)")
        parser.add_argument("--slurm", action="store_true", help="submit the runs as a Slurm array, and wait for it")
        parser.add_argument("--slurm-partition", metavar="NAME", help="by default the cluster's own")
        parser.add_argument("--slurm-account", metavar="NAME", help="by default your own")
        for name, kind, text in ("minutes", int, "time limit, at which it is requeued"), ("gigabytes", float, "memory"):
            text, default = f"each job's {text} (default: %(default)s)", getattr(cls, f"slurm_{name}")
            parser.add_argument(f"--slurm-{name}", type=kind, default=default, metavar="N", help=text)

    @classmethod
    def of(cls, args: Any) -> Self:
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})

    def __post_init__(self) -> None:
        self._cores_a_job = 1
        self._gpus: list[str] = []
        require_counts(jobs=self.jobs, slurm_minutes=self.slurm_minutes)
        if not 0 < self.slurm_gigabytes <= 100_000:
            raise UsageError(f"--slurm-gigabytes must be above 0 and at most 100,000, but is {self.slurm_gigabytes}.")
        if self.slurm and not shutil.which("sbatch"):
            raise UsageError(
                "--slurm needs sbatch, which is not on the PATH. Run this on a login node, or leave it out."
            )
        if self.slurm:
            require_extra("slurm", "--slurm", "submitit")

    def fit(self, runs: Sequence[Mapping[str, Any]], on_slurm: int = _ARRAY_AT_ONCE) -> None:
        """Choose how many go at once, for runs with these settings. A GPU or a scarce simulator gets one at a time."""
        workers = [workers_asked_for(run["vectorization"], run["num_workers"], run["num_envs"]) for run in runs]
        self._cores_a_job = max([*workers, *(run["num_threads"] for run in runs)], default=1)
        cores = available_cores()
        usual = on_slurm if self.slurm else max(min(cores, available_memory() // _BYTES_A_CORE) // self._cores_a_job, 1)
        if not self.slurm and torch.cuda.is_available():
            if any(run["cuda"] for run in runs):
                visible = os.environ.get("CUDA_VISIBLE_DEVICES")
                count = max(torch.cuda.device_count(), 1)
                self._gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
                usual = min(usual, count)
            elif runs:
                say("The runs use the CPU's cores. With --cuda, each GPU would take one run at a time.")
        self.jobs = self.jobs or (1 if any(run["index_kwarg"] or run["share_envs"] for run in runs) else usual)

    def require_plain(self, *paths: Path) -> None:
        """These go into a job script, where a line break would begin a command and Slurm would expand a %."""
        for text in map(str, [*paths, self.slurm_partition or "", self.slurm_account or ""]) if self.slurm else ():
            if re.search(r"[%\\\x00-\x1f]", text):
                raise UsageError(f"Slurm would misread {text!r}. Use a name without %, a backslash or a line break.")

    def run(self, jobs: Sequence[AnyJob], logs: Path) -> Generator[tuple[AnyJob, Result], None, None]:
        """Each job with its result, as they end. `logs` is for Slurm's files."""
        if not (self.slurm and jobs):
            yield from run_locally(jobs, self.jobs or 1, self._gpus)
            return
        from wrappers.commands._slurm import run_on_slurm

        self.require_plain(logs.absolute(), jobs[0].cwd)
        request = {
            "partition": self.slurm_partition,
            "account": self.slurm_account,
            "time": self.slurm_minutes,
            "mem": f"{max(round(1024 * self.slurm_gigabytes), 1)}M",  # 0 would ask for all of a node's
            "cpus_per_task": self._cores_a_job,
            "array_parallelism": self.jobs or _ARRAY_AT_ONCE,
        }
        for first in range(0, len(jobs), _LARGEST_ARRAY):
            yield from run_on_slurm(jobs[first : first + _LARGEST_ARRAY], logs, request)


def output_folder(name: str) -> Path:
    if not name:  # an unset shell variable must not stand for the current folder
        raise UsageError("--output is empty. Name a folder.")
    return Path(name).expanduser()


@contextlib.contextmanager
def launching_in(output: Path) -> Iterator[None]:
    """One command at a time uses the folder. SIGTERM ends it as Ctrl-C does, so that its jobs are stopped too."""
    with contextlib.ExitStack() as held:
        held.enter_context(writing(output))
        try:
            held.enter_context(locked(output))
        except UsageError as error:
            if error.__cause__:  # the disk's fault
                raise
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
