"""One seed of one suite, as a process of its own on one CPU thread."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmark.catalogue import ROOT, Suite
from benchmark.provenance import code_of

_CURVE_POINTS = 40


@dataclass(frozen=True)
class Job:
    """Calling it starts the run, or continues it from its checkpoint, and leaves `result.json` if it finishes."""

    suite: Suite
    seed: int
    folder: Path
    launch: str  # times can be compared only between the jobs of one launch

    def saved_result(self) -> dict[str, Any] | None:
        file = self.folder / "result.json"
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else None

    def failure(self, reason: str) -> dict[str, Any]:
        return {"seed": self.seed, "error": reason}

    def __call__(self) -> dict[str, Any]:
        if result := self.saved_result():
            return result
        run, log = self.folder / "run", self.folder / "output.txt"
        resumed = self.suite.resumable and (run / "checkpoint.pt").exists()
        if run.exists() and not resumed:
            shutil.rmtree(run)
        self.folder.mkdir(parents=True, exist_ok=True)
        start = [*self.suite.words, "--no-cuda", f"--seed={self.seed}", f"--run-dir={run}"]
        began, code = time.perf_counter(), code_of(self.suite)
        with log.open("a", encoding="utf-8") as output:
            process = subprocess.Popen(
                [sys.executable, *([*self.suite.words, f"--resume={run}"] if resumed else start)],
                cwd=ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=output,
                stderr=output,
            )
            usage = wait_for(process)
        if process.returncode:
            return self.failure(log.read_text(encoding="utf-8").strip()[-300:]) | {"status": process.returncode}

        result = {"seed": self.seed, **json.loads((run / "summary.json").read_text(encoding="utf-8"))}
        if resumed:  # this process did only part of the work
            result["resumed"] = True
        else:
            result["command_seconds"] = round(time.perf_counter() - began, 2)
            result |= usage
        result["validation_seconds"] = round(sum(row.get("eval/seconds", 0) for row in evaluations(run)), 3)
        result["processor"] = torch.cpu.get_capabilities()["cpu_name"]
        if self.suite.versus_expert:
            result["versus_expert"] = {kwargs: versus_expert(run, kwargs) for kwargs in self.suite.versus_expert}
        result |= {"launch": self.launch, "code": code, "curve": read_curve(run)}
        draft = self.folder / "result.draft"
        draft.write_text(json.dumps(result), encoding="utf-8")
        draft.replace(self.folder / "result.json")
        return result

    def settings(self) -> dict[str, Any]:
        """A finished run's settings after presets, without those that only say which run it is."""
        config = json.loads((self.folder / "run" / "config.json").read_text(encoding="utf-8"))
        return {
            name: value
            for name, value in config.items()
            if name not in ("seed", "run_dir", "resume", "cuda", "dataset")
        }


def wait_for(process: subprocess.Popen) -> dict[str, float]:
    """Its CPU time and peak memory, which Windows does not tell."""
    if not hasattr(os, "wait4"):
        process.wait()
        return {}
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return {"cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2), "peak_megabytes": round(megabytes)}


def versus_expert(run: Path, env_kwargs: str) -> float:
    command = [sys.executable, "-m", "benchmark.applied.score", str(run), "--env-kwargs", env_kwargs]
    return float(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}))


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
