"""`--tensorboard`: the rows of `metrics.jsonl` again, as TensorBoard's events."""

import time
from pathlib import Path
from typing import Any

from wrappers.training.run.tables import read_metrics
from wrappers.training.run.writing import writing

_FLUSH_SECONDS = 5


class Events:
    """A resumed run's are written anew, so that they hold no step that the run has gone back on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        rows, now = read_metrics(folder), time.time()
        for row in rows:
            self.log(row, now - rows[-1].get("seconds", 0) + row.get("seconds", 0))

    def log(self, row: dict[str, float], when: float | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with writing(self._folder):
            # Not before there is a row, as a run that fails sooner leaves no files.
            self._writer = self._writer or SummaryWriter(str(self._folder.absolute()), flush_secs=_FLUSH_SECONDS)
            for name, value in row.items():
                if name != "global_step":
                    self._writer.add_scalar(name, value, row["global_step"], when)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
