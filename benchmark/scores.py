"""Train with a script's plain command on several seeds, and report every run.

    python -m benchmark.scores hyar-platform

Each run is a process of its own on one CPU thread. The results replace benchmark/results/SUITE.json.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tyro

ROOT = Path(__file__).parent.parent

# The command after `python`, and its seeds. Presets were tuned on seeds from 101.
SUITES: dict[str, tuple[str, range]] = {
    f"{file.stem}-{task}": (f"algos/{file.stem}.py {suite['flags']}", range(1, suite["seeds"] + 1))
    for file in sorted((ROOT / "benchmark" / "suites").glob("*.toml"))
    for task, suite in tomllib.loads(file.read_text(encoding="utf-8")).items()
}


@dataclass
class Args:
    suite: tyro.conf.Positional[str]
    """SCRIPT-TASK, from benchmark/suites/SCRIPT.toml; any other name prints the list."""
    jobs: int = 1
    """Runs at a time. Keep it below the number of cores."""
    output: Path = ROOT / "benchmark" / "results"
    """The folder for the results."""


def run_seed(command: str, seed: int) -> dict[str, Any]:
    """A run's summary, with the time and peak memory of its whole process. A failed run has an "error" instead."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *command.split(), "--no-cuda", f"--seed={seed}", f"--run-dir={folder}"],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            return {"seed": seed, "error": f"exit {process.returncode}: {output.read().strip()[-300:]}"}
        return {
            "seed": seed,
            **json.loads(Path(folder, "summary.json").read_text()),
            "command_seconds": time.perf_counter() - began,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "peak_megabytes": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
        }


def table_row(run: dict[str, Any]) -> str:
    if "error" in run:
        return f"| {run['seed']} | failed: {run['error']!r} |"
    success = "" if run["eval_success"] is None else f"{run['eval_success']:.3f}"
    return (
        "| {seed} | {eval_return:.4f} | {success} | {global_step:,} "
        "| {seconds:.0f} | {command_seconds:.0f} | {cpu_seconds:.0f} | {peak_megabytes:.0f} |"
    ).format(**run, success=success)


def main(args: Args) -> int:
    if args.suite not in SUITES or args.jobs < 1:
        sys.exit(f"Choose a suite from {', '.join(SUITES)}, and at least one job.")
    command, seeds = SUITES[args.suite]
    args.output.mkdir(parents=True, exist_ok=True)
    print("| Seed | Return | Success | Steps | Training, s | Whole command, s | Its CPU time, s | Peak memory, MB |")
    print("|--:" * 8 + "|", flush=True)
    runs = []
    with ThreadPoolExecutor(args.jobs) as pool:
        for run in pool.map(partial(run_seed, command), seeds):
            runs.append(run)
            print(table_row(run), flush=True)
    results = {"command": f"python {command}", "runs": runs}
    (args.output / f"{args.suite}.json").write_text(json.dumps(results, indent=1) + "\n")
    if any("error" in run for run in runs):
        return 1
    print(f"Mean return {statistics.mean(run['eval_return'] for run in runs):.4f}")
    return 0


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Args, description=__doc__)))
