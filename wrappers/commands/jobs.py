"""Runs as processes of their own, one CPU thread each, that go on from where an earlier launch left them."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from wrappers.cores import CORES_VARIABLE, available_cores
from wrappers.errors import UsageError
from wrappers.redaction import SECRETS_VARIABLE, note_secrets, scrub
from wrappers.training.run.folder import SUMMARY, write_json
from wrappers.training.run.lock import locked
from wrappers.training.run.writing import CHECKPOINT, write_whole

Result = dict[str, Any]  # a run's summary with its seed, or else the seed and an `error`
AnyJob = TypeVar("AnyJob", bound="Job")

_RUNNING: set[int] = set()  # the ids of the processes that jobs have started
_THREAD = threading.local()  # its `variables` give this thread's jobs their share of the cores, and their GPU


@dataclass(frozen=True, kw_only=True)
class Job:
    """`python WORDS`, in `cwd`. Its output goes to `output.txt` in its folder."""

    words: tuple[str, ...]
    seed: int
    folder: Path
    cwd: Path
    secrets: str = field(default="", repr=False, compare=False)  # as JSON, for the process's environment alone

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
        variables = getattr(_THREAD, "variables", {}) | ({SECRETS_VARIABLE: self.secrets} if self.secrets else {})
        earlier = self.log.stat().st_size if self.log.exists() else 0
        status, usage = run_python(words, self.cwd, self.log, variables)
        if self.secrets:  # a simulator's own process may have printed one
            note_secrets(json.loads(self.secrets))
            if (text := scrub(printed := self.log.read_bytes().decode(errors="replace"))) != printed:
                with write_whole(self.log) as file:
                    file.write(text.encode())
        if status:
            ending = self.log.read_bytes()[earlier:].decode(errors="replace").strip()[-300:]
            return self.failure(f"signal {-status} ended it" if status < 0 else ending) | {"status": status}
        return {"command_seconds": round(time.perf_counter() - began, 2), **usage}


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    """Calling it starts a script's run, or continues it from its checkpoint, and leaves `result.json` if it ends."""

    resumable: bool = True
    flags: tuple[str, ...] = ()  # given again to a continuation, so that a run of other settings is refused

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
        start = f"--resume={self.run}" if resumed else f"--run-dir={self.run}"
        before = self.notes_before()
        if "error" in (cost := self.execute([*self.words, *self.flags, f"--seed={self.seed}", start])):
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


def run_python(words: Sequence[str], cwd: Path, log: Path, variables: dict[str, str]) -> tuple[int, dict[str, float]]:
    """The exit status, and the CPU time and peak memory, which Windows does not tell."""
    with log.open("ab") as output:
        env = os.environ | variables | {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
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
            try:
                held.enter_context(locked(folder))
                break
            except UsageError as error:
                if error.__cause__:  # the disk's fault, which waiting would not mend
                    raise
            time.sleep(1)
        yield


def was_interrupted(result: Result) -> bool:
    """Whether a job failed only because it was stopped or killed, so that it is worth going on with."""
    names = "SIGINT", "SIGTERM", "SIGKILL", "SIGHUP", "SIGUSR2"
    stops = [getattr(signal, name) for name in names if hasattr(signal, name)]
    return "error" in result and result.get("status") in (None, *(-x for x in stops), *(128 + x for x in stops))


def has_diverged(error: str) -> bool:
    """The one failure that is surely the settings' own. Any other may come of a full disk or a lost connection."""
    return "Training diverged" in error


def run_locally(
    jobs: Sequence[AnyJob], at_once: int, gpus: Sequence[str] = ()
) -> Generator[tuple[AnyJob, Result], None, None]:
    """Yield each job and its result as it ends. Those under way when the caller stops save a checkpoint."""
    share = {CORES_VARIABLE: str(max(available_cores() // max(min(at_once, len(jobs)), 1), 1))}
    turns = itertools.cycle([share | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [share])
    pool = ThreadPoolExecutor(at_once, initializer=lambda: setattr(_THREAD, "variables", next(turns)))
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
    success += ", over a limit" * bool(result.get("limit_excess"))
    cpu = f" ({result['cpu_seconds']:.0f} s of CPU time in all)" if "cpu_seconds" in result else ""
    return (
        f"return {result['eval_return']:.4f}{success}, after {result['global_step']:,} steps and "
        f"{result['seconds']:.0f} s{cpu or ' (resumed)' * ('resumed' in result)}"
    )
