"""Runs as processes of their own, one CPU thread each, that go on from where an earlier launch left them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from wrappers.errors import UsageError
from wrappers.training.run.folder import SUMMARY, write_json
from wrappers.training.run.lock import locked
from wrappers.training.run.writing import CHECKPOINT

Result = dict[str, Any]  # a run's summary with its seed, or else the seed and an `error`
AnyJob = TypeVar("AnyJob", bound="Job")

_RUNNING: set[int] = set()  # the ids of the processes that jobs have started


@dataclass(frozen=True, kw_only=True)
class Job:
    """`python WORDS`, in `cwd`. Its output goes to `output.txt` in its folder."""

    words: tuple[str, ...]
    seed: int
    folder: Path
    cwd: Path

    @property
    def log(self) -> Path:
        return self.folder / "output.txt"

    def saved_result(self) -> Result | None:
        file = self.folder / "result.json"
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else None

    def failure(self, reason: str) -> Result:
        return {"seed": self.seed, "error": reason}

    def __call__(self) -> Result:
        return self.execute(self.words)

    def execute(self, words: Sequence[str]) -> Result:
        """What the process cost, or else its failure."""
        self.folder.mkdir(parents=True, exist_ok=True)
        began = time.perf_counter()
        status, usage = run_python(words, self.cwd, self.log)
        if status:
            ending = self.log.read_text(encoding="utf-8", errors="replace").strip()[-300:]
            return self.failure(ending) | {"status": status}
        return {"command_seconds": round(time.perf_counter() - began, 2), **usage}


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    """Calling it starts a script's run, or continues it from its checkpoint, and leaves `result.json` if it ends."""

    resumable: bool = True
    first_flags: tuple[str, ...] = ()  # for a start, and not for a continuation

    @property
    def run(self) -> Path:
        return self.folder / "run"

    def __call__(self) -> Result:
        if result := self.saved_result():
            return result
        if self.run.exists():
            with awaited(self.run):
                pass
        resumed = self.resumable and (self.run / CHECKPOINT).exists()
        if self.run.exists() and not resumed:
            shutil.rmtree(self.run)
        start = [*self.first_flags, f"--seed={self.seed}", f"--run-dir={self.run}"]
        before = self.notes_before()
        if "error" in (cost := self.execute([*self.words, *([f"--resume={self.run}"] if resumed else start)])):
            return cost
        if not (self.run / SUMMARY).exists():
            return self.failure(f"{self.words[-1]} ended without a run. It needs a main block like those in algos/.")
        result = {"seed": self.seed, **json.loads((self.run / SUMMARY).read_text(encoding="utf-8"))}
        result |= {"resumed": True} if resumed else cost  # a resumed process did only part of the work
        write_json(self.folder / "result.json", result := result | before | self.notes_after())
        return result

    def notes_before(self) -> Result:
        """What a subclass adds to the result, as of the start."""
        return {}

    def notes_after(self) -> Result:
        """The same, of the finished run."""
        return {}


def run_python(words: Sequence[str], cwd: Path, log: Path) -> tuple[int, dict[str, float]]:
    """The exit status, and the CPU time and peak memory, which Windows does not tell."""
    with log.open("ab") as output:
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
        process = subprocess.Popen([sys.executable, *words], cwd=cwd, env=env, stdout=output, stderr=output)
    _RUNNING.add(process.pid)
    try:
        if not hasattr(os, "wait4"):
            return process.wait(), {}
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        _RUNNING.discard(process.pid)
    process.returncode = os.waitstatus_to_exitcode(status)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    cost = {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2), "peak_megabytes": round(megabytes)}
    return process.returncode, cost


@contextlib.contextmanager
def awaited(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, once it is free. A launch that was killed outright leaves its processes at work."""
    with contextlib.ExitStack() as held:
        while True:
            with contextlib.suppress(UsageError):
                held.enter_context(locked(folder))
                break
            time.sleep(1)
        yield


def was_interrupted(result: Result) -> bool:
    """Whether a job failed only because someone stopped it, so that it is worth going on with."""
    stops = signal.SIGINT, signal.SIGTERM
    return "error" in result and result.get("status") in (None, *(-x for x in stops), *(128 + x for x in stops))


def run_locally(jobs: Sequence[AnyJob], at_once: int) -> Generator[tuple[AnyJob, Result], None, None]:
    """Yield each job and its result as it ends. Those under way when the caller stops save a checkpoint."""
    pool = ThreadPoolExecutor(at_once)
    try:
        futures = {pool.submit(job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for pid in list(_RUNNING) if sys.platform != "win32" else ():  # where this would end them without saving
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        pool.shutdown()


def require_writable(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder} ({error.strerror}). Give another {flag}.") from None


def describe(result: Result) -> str:
    if "error" in result:
        return f"FAILED with status {result.get('status')}: {result['error']}"
    success = "" if result["eval_success"] is None else f", success {result['eval_success']:.3f}"
    cpu = f" ({result['cpu_seconds']:.0f} s of CPU time in all)" if "cpu_seconds" in result else ""
    return (
        f"return {result['eval_return']:.4f}{success}, after {result['global_step']:,} steps and "
        f"{result['seconds']:.0f} s{cpu or ' (resumed)' * ('resumed' in result)}"
    )
