"""The run folder: its name, and its text files."""

import contextlib
import itertools
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np

from wrappers.errors import UsageError

CHECKPOINT, CONFIG, METRICS, SUMMARY = "checkpoint.pt", "config.json", "metrics.jsonl", "summary.json"
EPISODES = "episodes.csv"
_EPISODE = np.dtype([("global_step", "i8"), ("return", "f8"), ("length", "i8"), ("success", "f8")])
_PACKAGES = ("hybridrl", "torch", "gymnasium", "numpy", "numba")


def new_folder_path(run_dir: str | None, algorithm: str, env_id: str, seed: int) -> Path:
    """Where a new run will go. Nothing is created yet."""
    if run_dir is None:
        task = re.sub(r"[^\w-]+", "-", env_id)[:100]
        return Path("runs", f"{task}__{algorithm}__{seed}__{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    path = Path(run_dir).expanduser()
    if (path / CHECKPOINT).exists():
        raise UsageError(f"{path} already holds a run. Choose another --run-dir, or continue it with --resume {path}.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not an empty folder. Give --run-dir a new or empty one.")
    return path


def create_folder(path: Path) -> None:
    """Claim the folder, so that of two runs started on it together only one goes on."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / METRICS).touch(exist_ok=False)
    except OSError as error:
        raise UsageError(f"Cannot start a run in {path} ({error.strerror}). Choose another --run-dir.") from None


def discard_if_blank(path: Path, keep_folder: bool) -> None:
    """Remove a run that failed before it logged anything, so that the corrected command can use the folder."""
    with contextlib.suppress(OSError):  # the failure itself is what the user needs to see
        if not (path / METRICS).stat().st_size:
            (path / METRICS).unlink()
            (path / CONFIG).unlink()
            (path / EPISODES).unlink()
            if not keep_folder:
                path.rmdir()


@contextlib.contextmanager
def write_whole(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is complete."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with write_whole(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def run_config(algorithm: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {"algorithm": algorithm, **settings, "versions": {name: version(name) for name in _PACKAGES}}


def read_config(folder: Path, algorithm: str) -> dict[str, Any]:
    path = folder.expanduser() / CONFIG
    try:
        config = json.loads(path.read_bytes())
        found = config["algorithm"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"Cannot read a run's settings from {path} ({error}). Name an intact run folder.") from None
    if found != algorithm:
        raise UsageError(f"{folder} holds a run of {found}, not of {algorithm}. Open it with that script.")
    return config


def read_metrics(run_dir: str | Path) -> list[dict[str, float]]:
    """The lines of a run's `metrics.jsonl`, without a last one that is still being written."""
    path = Path(run_dir, METRICS).expanduser()
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Name a run folder, or restore that file.") from None


def append_metrics(folder: Path, row: dict[str, float]) -> None:
    with (folder / METRICS).open("a") as file:
        file.write(json.dumps(row) + "\n")


def read_episodes(run_dir: str | Path) -> dict[str, np.ndarray]:
    """The columns of a run's `episodes.csv`, without a last line that is still being written.

    They are `global_step` at a training episode's end, `return`, `length`, and `success`: 1, 0, or NaN if unreported.
    """
    path = Path(run_dir, EPISODES).expanduser()
    try:
        lines = path.read_text().split("\n")[1:-1]
        table = np.loadtxt(lines, _EPISODE, delimiter=",", ndmin=1) if lines else np.zeros(0, _EPISODE)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Name a run folder, or restore that file.") from None
    return {name: table[name] for name in _EPISODE.names or ()}


def append_episodes(folder: Path, table: np.ndarray) -> None:
    """Add the rows of `table`, [n, 4], after the header if the file is new."""
    with (folder / EPISODES).open("a") as file:
        if not file.tell():
            file.write(",".join(_EPISODE.names or ()) + "\n")
        file.write("%d,%.10g,%d,%g\n" * len(table) % tuple(table.ravel().tolist()))  # one call formats them all


def rewind(folder: Path, global_step: int) -> None:
    """Forget what a run wrote after the checkpoint that it resumes from."""
    _cut(folder / METRICS, lambda line: json.loads(line)["global_step"] <= global_step)
    _cut(folder / EPISODES, lambda line: line.startswith(b"global_step") or int(line.split(b",")[0]) <= global_step)
    (folder / SUMMARY).unlink(missing_ok=True)


def _cut(path: Path, keep: Callable[[bytes], bool]) -> None:
    """End a file before its first line that is incomplete or not to be kept."""
    try:
        with path.open("r+b") as file:
            file.truncate(sum(map(len, itertools.takewhile(lambda line: line.endswith(b"\n") and keep(line), file))))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"Cannot read {path} ({error}). To resume, restore that file or create it empty.") from None
