"""Writing a run's files so that a kill or a full disk spoils none."""

import contextlib
import csv
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from wrappers.errors import UsageError

CHECKPOINT = "checkpoint.pt"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save fails again as it closes
        if not isinstance(cause, OSError):
            raise
        smaller = " --checkpoint-transitions makes checkpoints smaller." * (path.name == CHECKPOINT)
        raise UsageError(
            f"Cannot write {path} ({cause.strerror or cause}). Make room or restore access, then resume.{smaller}"
        ) from error


@contextlib.contextmanager
def write_whole(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is complete."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it. None is an empty cell."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    csv.writer(text := io.StringIO()).writerows(map(inert, row) for row in rows)
    with write_whole(path) as file:
        file.write(text.getvalue().encode())
