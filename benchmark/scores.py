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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tyro

ROOT = Path(__file__).parent.parent

ONE, THREE, FIVE, TEN = (range(1, count + 1) for count in (1, 3, 5, 10))  # presets were tuned on seeds from 101

# The command after `python`, and its seeds.
SUITES: dict[str, tuple[str, range]] = {
    "hyar-platform": ("algos/hyar.py --env-id Platform-v0", TEN),
    "hyar-platform-paper": (
        # Warm-up takes about 10,800 steps, so this allows 40,000 more.
        "algos/hyar.py --env-id Platform-v0 --preset paper --total-timesteps 50800 "
        "--stop-return 0.9 --eval-frequency 1000 --validation-episodes 1000 --eval-episodes 1000",
        THREE,
    ),
    "hyar-goal": ("algos/hyar.py --env-id Goal-v0", ONE),
    "hyar-hard-goal": ("algos/hyar.py --env-id HardGoal-v0", ONE),
    "hyar-catch-point": ("algos/hyar.py --env-id CatchPoint-v0", ONE),
    "hyar-hard-move": ('algos/hyar.py --env-id HardMove-v0 --env-kwargs {"n_actuators":8} --eval-episodes 1000', ONE),
    "hyar-market": ("algos/hyar.py --env-id tests.tasks:Market-v0", ONE),
    "ppo-platform": ("algos/ppo.py --env-id Platform-v0 --eval-episodes 1000", FIVE),
    "ppo-cartpole": ("algos/ppo.py --env-id CartPole-v1", FIVE),
    "ppo-acrobot": ("algos/ppo.py --env-id Acrobot-v1", FIVE),
    "ppo-pendulum": ("algos/ppo.py --env-id Pendulum-v1 --eval-episodes 200", FIVE),
    "ppo-inverted-pendulum": ("algos/ppo.py --env-id InvertedPendulum-v5", ONE),
    "ddpg-platform": ("algos/ddpg.py --env-id Platform-v0 --eval-episodes 1000", FIVE),
    "ddpg-pendulum": ("algos/ddpg.py --env-id Pendulum-v1 --eval-episodes 200", FIVE),
    "ddpg-inverted-pendulum": ("algos/ddpg.py --env-id InvertedPendulum-v5", ONE),
    "dqn-cartpole": ("algos/dqn.py --env-id CartPole-v1", FIVE),
    "dqn-acrobot": ("algos/dqn.py --env-id Acrobot-v1", FIVE),
    "dqn-breakout": ("algos/dqn.py --env-id MinAtar/Breakout-v0", ONE),
}


@dataclass
class Args:
    suite: tyro.conf.Positional[str]
    """SCRIPT-TASK, as listed in this file; any other name prints the list."""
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
