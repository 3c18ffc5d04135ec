"""The gain from workers, on a step of 1 ms of CPU and on one that waits 1 ms, which stands in for more cores.

    python -m benchmark.speed workers

"Training" is `ppo.py`'s general preset, updates included, and "stepping" is the environments alone. The sides take
turns. Each figure is the median over the turns, by the clock on the wall, so the machine must be idle.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv

from algos import ppo
from benchmark.speed.timing import train_quietly
from wrappers import UsageError
from wrappers.cores import available_cores
from wrappers.envs.environments import Environments
from wrappers.envs.reading import read_task

EPISODE_STEPS, STEP_SECONDS, WAITING_ENVS, WORKERS, WAITING_STEPS = 20, 0.001, 64, 16, 4096
Side = Callable[[], float]  # gives its steps a second


@dataclass
class Args:
    turns: int = 3
    """Runs behind each figure."""
    training_steps: int = 12_288
    """Env steps of each training on the step that computes."""
    seconds: float = 1.0
    """For which each side steps the environments that wait."""


class Slow(gym.Env):
    """A step adds so many numbers and waits so many seconds. A dial is to be set to the reading."""

    observation_space = gym.spaces.Box(0, 1, (8,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, numbers: int = 0, seconds: float = 0.0) -> None:
        self.numbers, self.seconds = numbers, seconds

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps, self.reading = 0, self.np_random.random(8, np.float32)
        return self.reading, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        sum(range(self.numbers))
        if self.seconds:
            time.sleep(self.seconds)
        reward = -abs(float(action[0] - self.reading[0]))
        self.steps, self.reading = self.steps + 1, self.np_random.random(8, np.float32)
        return self.reading, reward, False, self.steps == EPISODE_STEPS, {}


def numbers_in_a_step() -> int:
    """A fixed amount of work, so that two threads of one core do not pass for two cores."""

    def seconds() -> float:
        began = time.thread_time()
        sum(range(100_000))
        return time.thread_time() - began

    return round(100_000 * STEP_SECONDS / statistics.median(seconds() for _ in range(51)))


def training(**settings: Any) -> float:
    summary = train_quietly(ppo, env_id=Slow, **settings)
    return summary["global_step"] / summary["seconds"]


def stepping(step: Callable[[], Any], num_envs: int, seconds: float) -> float:
    step()
    began, steps = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < seconds or not steps:
        step()
        steps += num_envs
    return steps / spent


def ours(seconds: float, **settings: Any) -> float:
    args = ppo.Args(env_id=f"{__name__}:Slow", env_kwargs={"seconds": STEP_SECONDS}, **settings)
    with contextlib.closing(Environments(args, read_task(args), WAITING_ENVS)) as envs:
        envs.reset(0)
        return stepping(functools.partial(envs.step, *envs.random_actions()), WAITING_ENVS, seconds)


def theirs(seconds: float, num_envs: int) -> float:
    """It has a process for each environment, and no other layout."""
    with contextlib.closing(SubprocVecEnv([functools.partial(Slow, 0, STEP_SECONDS)] * num_envs, "fork")) as envs:
        envs.reset()
        return stepping(functools.partial(envs.step, np.zeros((num_envs, 1), np.float32)), num_envs, seconds)


def compare(title: str, sides: dict[str, Side], turns: int) -> None:
    """The first side is the one that the others are measured against."""
    speeds = np.array([[side() for side in sides.values()] for _ in range(turns)])
    for name, speed, ratios in zip(sides, speeds.T, (speeds / speeds[:, :1]).T, strict=True):
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"| {title} | {name} | {np.median(speed):,.0f} | {ratio} |", flush=True)


def main(args: Args) -> None:
    if min(args.turns, args.training_steps) < 1 or args.seconds <= 0:
        raise UsageError("Give --turns, --training-steps and --seconds above 0.")
    print(f"On {available_cores()} cores.\n")
    print("| Step | Layout | Steps a second | Against one process |\n|---|---|--:|--:|")
    work = {"env_kwargs": {"numbers": numbers_in_a_step()}, "total_timesteps": args.training_steps}
    layouts = {"One process": {"vectorization": "sync"}, "The default": {}}
    sides: dict[str, Side] = {name: functools.partial(training, **work, **layouts[name]) for name in layouts}
    compare("Computes, training", sides, args.turns)

    apart: dict[str, dict[str, Any]] = {"One process": {"vectorization": "sync"}}
    apart[f"{WAITING_ENVS} on {WORKERS} workers"] = {"num_workers": WORKERS}
    sides = {name: functools.partial(ours, args.seconds, **apart[name]) for name in apart}
    sides |= {f"`SubprocVecEnv` of {n}": functools.partial(theirs, args.seconds, n) for n in (WAITING_ENVS, WORKERS)}
    compare("Waits, stepping", sides, args.turns)

    wait = {"env_kwargs": {"seconds": STEP_SECONDS}, "num_envs": WAITING_ENVS, "total_timesteps": WAITING_STEPS}
    compare("Waits, training", {name: functools.partial(training, **wait, **apart[name]) for name in apart}, args.turns)
