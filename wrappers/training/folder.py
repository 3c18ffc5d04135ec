"""The run folder: its name, and its JSON files."""

import contextlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from wrappers.errors import UsageError

CHECKPOINT, CONFIG, METRICS, SUMMARY = "checkpoint.pt", "config.json", "metrics.jsonl", "summary.json"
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


def rewind(folder: Path, global_step: int) -> None:
    """Forget what a run wrote after the checkpoint that it resumes from."""
    kept = [row for row in read_metrics(folder) if row["global_step"] <= global_step]
    with write_whole(folder / METRICS) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in kept)
    (folder / SUMMARY).unlink(missing_ok=True)
