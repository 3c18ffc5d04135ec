"""One seed of one suite, with what the result files record of it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from benchmark.suites.catalogue import ROOT, Suite
from wrappers.commands.jobs import Result, TrainingJob

_CURVE_POINTS = 40
_CODE = "algos", "wrappers", "benchmark", ":!benchmark/results"
UNCOMMITTED = "+changes"
FOLDERS = "run_dir", "resume", "dataset", "init_from"  # they mean nothing on another machine, so no result names them


def current_commit() -> str:
    """The last commit that changed code, followed by `UNCOMMITTED` if the files differ from it or git cannot say."""
    try:
        commit, changes = (
            subprocess.check_output(["git", *words, "--", *_CODE], cwd=ROOT, text=True).strip()
            for words in (["log", "-1", "--format=%h"], ["status", "--porcelain"])
        )
    except (OSError, subprocess.CalledProcessError):
        return "unknown" + UNCOMMITTED
    return commit + UNCOMMITTED * bool(changes)


@dataclass(frozen=True, kw_only=True)
class Job(TrainingJob):
    suite: Suite
    launch: str  # times can be compared only between the jobs of one launch
    commit: str

    @classmethod
    def of(cls, suite: Suite, seed: int, folder: Path, launch: str, commit: str) -> Self:
        return cls(
            words=tuple(suite.words),
            flags=("--no-cuda",),
            resumable=suite.resumable,
            seed=seed,
            folder=folder,
            cwd=ROOT,
            suite=suite,
            launch=launch,
            commit=commit,
        )

    def notes_before(self) -> Result:
        return {"launch": self.launch, "commit": self.commit}

    def notes_after(self) -> Result:
        notes = {
            "validation_seconds": round(sum(row.get("eval/seconds", 0) for row in evaluations(self.run)), 3),
            "processor": torch.cpu.get_capabilities()["cpu_name"],
        }
        if self.suite.versus_expert:
            scored = {kwargs: versus_expert(self.run, kwargs) for kwargs in self.suite.versus_expert}
            notes["versus_expert"] = {kwargs: score for kwargs, (score, _) in scored.items()}
            notes["gaps"] = {kwargs: gaps for kwargs, (_, gaps) in scored.items()}
        return notes | {"curve": read_curve(self.run)}

    def settings(self) -> dict[str, Any]:
        """A finished run's settings after presets, without those that only say which run it is."""
        config = json.loads((self.run / "config.json").read_text(encoding="utf-8"))
        return {name: value for name, value in config.items() if name not in ("seed", "cuda", *FOLDERS)}


def versus_expert(run: Path, env_kwargs: str) -> tuple[float, dict[str, float]]:
    """The score, and the gap in percent to each cost that is known for the task."""
    command = [sys.executable, "-m", "benchmark.applied.score", str(run), "--env-kwargs", env_kwargs]
    text = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    score, *gaps = text.splitlines()
    return float(score), {name: float(gap) for gap, name in (line.split("% on ") for line in gaps)}


def evaluations(run: Path) -> list[dict[str, Any]]:
    with (run / "metrics.jsonl").open(encoding="utf-8") as lines:
        return [row for row in map(json.loads, lines) if "eval/return" in row]


def read_curve(run: Path) -> list[list[float | None]]:
    """Steps, seconds, return and success at evenly spread validations, ending with the final evaluation."""
    rows = evaluations(run)
    return [
        [
            row["global_step"],
            *(row.get(key) and round(row[key], 3) for key in ("seconds", "eval/return", "eval/success")),
        ]
        for row in rows[:: -(len(rows) // _CURVE_POINTS + 1)][::-1]
    ]
