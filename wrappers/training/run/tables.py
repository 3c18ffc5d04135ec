"""`metrics.jsonl` and `episodes.csv`. Both are also read as editors and spreadsheets save them."""

import json
import os
import re
from pathlib import Path

import numpy as np

from wrappers.errors import UsageError
from wrappers.training.run.writing import write_whole, writing

METRICS, EPISODES = "metrics.jsonl", "episodes.csv"
_COLUMNS = {"global_step": np.int64, "return": np.float64, "length": np.int64, "success": np.float64}
_HEADER = ",".join(_COLUMNS) + "\n"


def read_metrics(run_dir: str | Path) -> list[dict[str, float]]:
    """The lines of a run's `metrics.jsonl`, without a last one that is still being written."""
    path, rows = Path(run_dir, METRICS).expanduser(), []
    lines = _read(path).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and isinstance(row.get("global_step"), int | float):
            rows.append(row)
        elif line.strip() and not (number == len(lines) and line.startswith("{") and row is None):
            raise _unreadable(path, f"line {number} is not a JSON object with a global_step: {line:.60}")
    return rows


def read_episodes(run_dir: str | Path) -> dict[str, np.ndarray]:
    """The columns of a run's `episodes.csv`, without a last line that is still being written.

    They are `global_step` at a training episode's end, `return`, `length`, and `success`: 1, 0, or NaN if unreported.
    """
    table = _episode_table(Path(run_dir, EPISODES).expanduser())
    return {name: column.astype(kind) for (name, kind), column in zip(_COLUMNS.items(), table.T, strict=True)}


def append_metrics(folder: Path, row: dict[str, float]) -> None:
    with writing(folder / METRICS), (folder / METRICS).open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def append_episodes(folder: Path, table: np.ndarray) -> None:
    """Add the rows of `table`, [n, 4], after the header if the file is new."""
    with writing(folder / EPISODES), (folder / EPISODES).open("a", encoding="utf-8") as file:
        file.write(_HEADER * (not file.tell()) + _as_csv(table))


def flush_logs(folder: Path) -> None:
    """So that after a power cut the logs reach as far as the checkpoint."""
    for name in METRICS, EPISODES:
        with writing(folder / name), (folder / name).open("ab") as file:
            os.fsync(file.fileno())


def rewind_tables(folder: Path, global_step: int) -> int:
    """Write both files anew, up to this step, and return the step of the last row. If one is refused, both stay."""
    rows = sorted((row for row in read_metrics(folder) if row["global_step"] <= global_step), key=_step)
    texts = {METRICS: "".join(json.dumps(row) + "\n" for row in rows)}
    if (folder / EPISODES).exists():
        table = _episode_table(folder / EPISODES)
        texts[EPISODES] = _HEADER + _as_csv(table[table[:, 0] <= global_step])
    for name, text in texts.items():
        with write_whole(folder / name) as file:
            file.write(text.encode())
    return int(_step(rows[-1])) if rows else 0


def _step(row: dict[str, float]) -> float:
    return row["global_step"]


def _as_csv(table: np.ndarray) -> str:
    return "%d,%.10g,%d,%g\n" * len(table) % tuple(table.ravel().tolist())  # one call formats them all


def _episode_table(path: Path) -> np.ndarray:
    """[n, 4], in the order of the steps."""
    first_line, _, body = _read(path).lstrip().partition("\n")
    header, body = (re.sub('[" ]', "", text) for text in (first_line.rstrip(), body))
    if re.search("[;\t]", header):  # as spreadsheets write where the decimal mark is a comma
        header, body = header.replace("\t", ";"), body.replace("\t", ";")
        if "," in body and "." in body:
            raise _unreadable(path, "its numbers have both commas and points, so one of them may group thousands")
        header, body = header.replace(";", ","), body.replace(",", ".").replace(";", ",")
    if header.lower().rstrip(",") != _HEADER.strip() and (body or not _HEADER.startswith(header)):
        raise _unreadable(path, f"its first line is {first_line!r:.60}, and not {_HEADER.strip()}")
    *lines, last = body.split("\n")
    lines += [last] * bool(re.fullmatch(r"([^,]+,){3}(nan|[\d.]*),*", last, re.IGNORECASE))
    lines = [each + ",nan" * (each.count(",") == 2) for line in lines if (each := line.rstrip(","))]
    try:
        table = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2) if lines else np.zeros((0, 4))
    except ValueError as error:
        raise _unreadable(path, f"below the first line, {error}") from None
    if table.shape[1] != len(_COLUMNS) or (table[:, ::2] % 1).any():
        raise _unreadable(path, "each row must have four numbers, and a step and a length are whole ones")
    return table[table[:, 0].argsort(kind="stable")]


def _read(path: Path) -> str:
    not_utf8 = UsageError(f"Cannot read {path}, which is not UTF-8 text. If it was saved as UTF-16, save it as UTF-8.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _unreadable(path, str(error)) from None
    except UnicodeDecodeError:
        raise not_utf8 from None
    text = re.split(r"\0{4}|\0+$", text, maxsplit=1)[0]  # a power cut can leave zeros where the last lines were
    if "\0" in text:
        raise not_utf8
    return text


def _unreadable(path: Path, cause: str) -> UsageError:
    return UsageError(f"Cannot read {path} ({cause}). Name a run folder, or restore that file.")
