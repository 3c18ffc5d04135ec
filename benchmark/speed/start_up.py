"""The main job's whole time, from an empty cache and from a full one, beside that of another commit.

    python -m benchmark.speed start_up --base cb3949a

The job is `python algos/hyar.py --env-id Platform-v0`, which stops once it has solved the task. In a turn, each side
runs it twice with the turn's seed: with a new cache folder, and then with what that run left there. The clock is the
CPU time of the process and of any compiler that it starts. Each figure is a mean, as the steps depend on the seed.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmark.micro_runs import extract
from benchmark.suites.catalogue import ROOT
from wrappers import UsageError


@dataclass
class Args:
    base: str = "HEAD"
    """The commit to compare the working tree with. It runs on the packages that are installed here."""
    turns: int = 5
    """Seeds behind each figure."""


def cpu_seconds(tree: Path, cache: Path, *words: str) -> float:
    """Of a Python process in that folder. Windows does not count those of a child."""
    variables = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(cache)}
    for name in "PYTHONDONTWRITEBYTECODE", "NUMBA_CACHE_DIR":
        variables.pop(name, None)
    before = psutil.Process().cpu_times()
    subprocess.run([sys.executable, *words], cwd=tree, env=variables, stdout=subprocess.DEVNULL, check=True)
    after = psutil.Process().cpu_times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def turn(tree: Path, seed: int) -> tuple[float, float, int]:
    """Seconds from an empty cache, seconds from a full one, and the steps that the second run took."""
    with tempfile.TemporaryDirectory() as scratch:
        cache, job = Path(scratch, "cache"), ("algos/hyar.py", "--env-id=Platform-v0", f"--seed={seed}")
        cpu_seconds(tree, cache, "-m", "compileall", "algos", "wrappers")  # as installing does
        empty, full = (cpu_seconds(tree, cache, *job, f"--run-dir={scratch}/{name}") for name in ("empty", "full"))
        return empty, full, json.loads(Path(scratch, "full", "summary.json").read_bytes())["global_step"]


def main(args: Args) -> None:
    if args.turns < 1:
        raise UsageError("Give --turns of at least 1.")
    with tempfile.TemporaryDirectory() as base:
        extract(args.base, Path(base))
        turns = np.array([[turn(tree, seed) for tree in (ROOT, Path(base))] for seed in range(1, args.turns + 1)])
    print(f"| | This tree | {args.base} | Ratio | Its range over the seeds |\n|---|--:|--:|--:|--:|")
    rows = ("From an empty cache, s", ".1f"), ("From a full cache, s", ".1f"), ("Steps", ",.0f")
    for (name, style), (own, other) in zip(rows, turns.T, strict=True):
        ratios = f"{own.mean() / other.mean():.2f} | {min(own / other):.2f} to {max(own / other):.2f}"
        print(f"| {name} | {own.mean():{style}} | {other.mean():{style}} | {ratios} |")
