"""`python -m benchmark.speed NAME`. Each timing is a module here with an `Args` and a `main`, and prints a table."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import tyro

from wrappers.console import as_a_program

TIMINGS = {
    "env_speed": "the batched environments against SyncVectorEnv",
    "costs": "HyAR's memory, its speed with 1024 choices, and the adapter's share",
    "peer_speed": "steps a second beside Stable-Baselines3 and SBX",
    "update_speed": "an update, eager and compiled, beside its matrix products",
    "overhead": "logging, checkpoints and tracking",
    "growth": "time and memory from 10 to 1,000 units",
    "step_cost": "our layers around env.step",
    "start_up": "the main job's time from an empty cache and a full one",
    "workers": "the gain from workers, beside Stable-Baselines3's SubprocVecEnv",
    "simulators": "a slow simulator in workers, and workers that are killed",
    "batched": "a user's batched simulator against separate copies",
    "recurrent": "ppo_gru.py beside sb3-contrib's RecurrentPPO",
    "gpu_speed": "eager against graphed updates on a GPU",
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.speed", description="Each timing has its own --help.")
    timings = parser.add_subparsers(dest="timing", required=True)
    for name, summary in TIMINGS.items():
        timings.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).timing
    with as_a_program():
        timing = importlib.import_module(f"benchmark.speed.{name}")  # only this one, so that its memory is its own
        timing.main(tyro.cli(timing.Args, args=argv[1:], prog=f"{parser.prog} {name}", description=timing.__doc__))


if __name__ == "__main__":
    main(sys.argv[1:])
