"""Inventory as one NumPy batch against separate copies, in steps a CPU second. The two take turns in one process."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from algos import ppo
from benchmark.speed.timing import timed, train_quietly
from wrappers import UsageError
from wrappers.envs.environments import Environments
from wrappers.envs.reading import read_task

SINGLE, BATCHED = "benchmark.applied:Inventory-v0", "benchmark.applied.inventory_batch:Inventories"


@dataclass
class Args:
    steps: int = 20_480
    """Env steps behind each timing."""
    turns: int = 3
    """Timings behind each speed, of which the median is given. The first may include compiling."""


def stepping(env_id: str, steps: int, num_envs: int) -> float:
    """Through all of our layers, with one random action repeated."""
    args = ppo.Args(env_id=env_id)
    with contextlib.closing(Environments(args, read_task(args), num_envs)) as envs:
        envs.reset(seed=0)
        action, began = envs.random_actions(), time.process_time()
        for _ in range(calls := steps // num_envs):
            envs.step(*action)
        return calls * num_envs / (time.process_time() - began)


def training(env_id: str, steps: int, num_envs: int, compiled: bool = False) -> float:
    """PPO's loop with its updates, at the rollout size of a long run."""
    settings: dict[str, Any] = {"num_envs": num_envs, "num_steps": max(2048 // num_envs, 4), "compile": compiled}
    with timed(ppo, "learn") as seconds:
        summary = train_quietly(ppo, env_id=env_id, total_timesteps=steps, **settings)
    return summary["global_step"] / sum(seconds)


def main(args: Args) -> None:
    if args.steps < 256 or args.turns < 1:
        raise UsageError("Give at least 256 --steps, and 1 or more --turns.")
    measures: dict[str, Callable[[str, int, int], float]] = {
        "Stepping": stepping,
        "Training `ppo.py` eagerly": training,
        "The same, compiled": functools.partial(training, compiled=True),
    }
    print("| Timed | Environments | Separate copies | One batch | Ratio |\n|---|--:|--:|--:|--:|")
    for (name, measure), num_envs in itertools.product(measures.items(), (32, 256)):
        turns = [[measure(each, args.steps, num_envs) for each in (SINGLE, BATCHED)] for _ in range(args.turns)]
        single, batch = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {num_envs} | {single:,.0f} | {batch:,.0f} | {batch / single:.1f} |", flush=True)
