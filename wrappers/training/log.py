"""Where a run's metrics go: `metrics.jsonl`, `episodes.csv`, Weights & Biases and the progress bar."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
from tqdm import tqdm

from wrappers.errors import UsageError
from wrappers.training.environments import Episodes
from wrappers.training.evaluation import score
from wrappers.training.folder import append_episodes, append_metrics


class Log:
    """Gathers metrics and finished episodes until `write` turns them into one row."""

    def __init__(self, folder: Path, tracker: Any, global_step: int, total_timesteps: int) -> None:
        self.metrics: dict[str, SupportsFloat] = {}
        self._episodes: list[Episodes] = []
        self._ends: list[int] = []  # the step at which each batch of episodes ended
        self._folder, self._tracker, self._written = folder, tracker, global_step
        append_episodes(folder, np.zeros((0, 4)))
        # disable=None hides the bar when the output is not a terminal.
        self._bar = tqdm(initial=global_step, total=total_timesteps, unit="step", unit_scale=True, disable=None)

    def add_episodes(self, episodes: Episodes, global_step: int) -> None:
        if len(episodes.returns):
            self._episodes.append(episodes)
            self._ends.append(global_step)

    def write(self, global_step: int, seconds: float, counts: Mapping[str, int]) -> None:
        """Write a row, unless this step has one. Only here are tensors read from the device."""
        if global_step == self._written:
            return
        row = {"global_step": global_step, "seconds": seconds, "charts/SPS": global_step / seconds, **counts}
        if self._episodes:
            episodes = Episodes(*map(np.concatenate, zip(*self._episodes, strict=True)))
            ends = np.repeat(self._ends, [len(each.returns) for each in self._episodes])
            append_episodes(self._folder, np.column_stack([ends, *episodes]))
            recent = score([episodes])
            row["charts/episodic_return"] = recent.mean_return
            row["charts/episodic_length"] = float(episodes.lengths.mean())
            if recent.success is not None:
                row["charts/episodic_success"] = recent.success
            self._bar.set_postfix_str(f"return {recent.mean_return:.4g}", refresh=False)
        for name, value in self.metrics.items():
            row[name] = float(value)
            if not math.isfinite(row[name]):
                raise UsageError(
                    f"Training diverged: {name} is {row[name]} at step {global_step}. Try lower learning rates."
                )
        append_metrics(self._folder, row)
        if self._tracker:
            self._tracker.log(row)
        self._bar.update(global_step - self._written)
        self.metrics, self._episodes, self._ends, self._written = {}, [], [], global_step

    def close(self) -> None:
        self._bar.close()
