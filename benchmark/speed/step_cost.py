"""What a step of one copy costs beyond the user's own environment, beside a step of Gymnasium's Pendulum.

    python -m benchmark.speed step_cost

`ppo.py` trains with its general preset on a recording of a task, whose steps cost next to nothing. All of its
loop counts but the steps that end a rollout, as those hold the updates. After each rollout Pendulum takes a turn. The
clock is CPU time on one thread, and each figure is the median over the rollouts.
"""

import functools
import itertools
import statistics
import time
from dataclasses import dataclass
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

from algos import ppo
from benchmark.applied.energy import Energy
from benchmark.applied.inventory import Inventory
from benchmark.speed.timing import train_quietly
from wrappers import UsageError
from wrappers.training import Run

TASKS: dict[str, type[gym.Env]] = {
    "Energy": Energy,
    "Inventory": Inventory,
    "Pendulum": PendulumEnv,
}
ROLLOUT, PENDULUM_STEPS, RECORDED_STEPS = 128, 200, 2000


@dataclass
class Args:
    num_envs: tuple[int, ...] = (1, 4, 16)
    """Numbers of copies to try."""
    turns: int = 9
    """Rollouts behind each figure. As many again come first, while the scaling of observations settles."""
    compile: bool = True
    """Compile, as a run of the usual length does."""


@functools.cache
def recording(task: str) -> tuple[gym.Env, list[Any], list[Any]]:
    """A task, and what its resets and its steps gave in random play."""
    env = gym.wrappers.TimeLimit(TASKS[task](), 200)
    env.action_space.seed(0)
    resets, steps = [env.reset(seed=0)], []
    for _ in range(RECORDED_STEPS):
        steps.append(step := env.step(env.action_space.sample()))
        if step[2] or step[3]:
            resets.append(env.reset())
    return env, resets, steps


class Recorded(gym.Env):
    """Each copy plays the recording from a place of its own, so that their episodes do not end together."""

    def __init__(self, task: str, index: int) -> None:
        env, resets, steps = recording(task)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        first = 37 * index % len(steps)
        self._resets, self._steps = itertools.cycle(resets), itertools.cycle(steps[first:] + steps[:first])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return next(self._resets)

    def step(self, action: Any) -> Any:
        return next(self._steps)


def pendulum_seconds(env: gym.Env) -> float:
    env.reset()
    action, began = np.zeros(1, np.float32), time.process_time()
    for _ in range(PENDULUM_STEPS):
        env.step(action)
    return (time.process_time() - began) / PENDULUM_STEPS


def measure(task: str, num_envs: int, args: Args) -> tuple[float, float, float, float]:
    """Microseconds for a copy's step: in all, and the toolkit's `Run.step` alone. Then Pendulum's, and the ratio."""
    pendulum, running, step = gym.make("Pendulum-v1"), Run.running, Run.step
    turns: list[tuple[float, float, float, float]] = []
    began = in_step = 0.0

    def timed_step(run: Run, *actions: np.ndarray) -> Any:
        nonlocal in_step
        before = time.process_time()
        result = step(run, *actions)
        in_step += time.process_time() - before
        return result

    def watched(run: Run) -> bool:
        nonlocal began, in_step
        done = run.global_step // num_envs % ROLLOUT
        if done == 0:
            began, in_step = time.process_time(), 0.0
        elif done == ROLLOUT - 1:
            whole, toolkit = (seconds / (done * num_envs) for seconds in (time.process_time() - began, in_step))
            theirs = pendulum_seconds(pendulum)
            turns.append((1e6 * whole, 1e6 * toolkit, 1e6 * theirs, whole / theirs))
        return running(run)

    with mock.patch.object(Run, "running", watched), mock.patch.object(Run, "step", timed_step):
        train_quietly(
            ppo,
            env_id=Recorded,
            env_kwargs={"task": task},
            index_kwarg="index",
            num_envs=num_envs,
            num_steps=ROLLOUT,
            total_timesteps=2 * args.turns * ROLLOUT * num_envs,
            log_frequency=5000,  # as in a run of the usual length
            update_epochs=1,
            compile=args.compile,
        )
    whole, toolkit, theirs, ratio = map(statistics.median, zip(*turns[args.turns :], strict=True))
    return whole, toolkit, theirs, ratio


def main(args: Args) -> None:
    if min([args.turns, *args.num_envs]) < 1:
        raise UsageError("Give --turns and --num-envs of at least 1.")
    print("| Task | Copies | A copy's step, µs | In `Run.step`, µs | Pendulum's step, µs | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for task, num_envs in itertools.product(TASKS, args.num_envs):
        whole, toolkit, theirs, ratio = measure(task, num_envs, args)
        print(f"| {task} | {num_envs} | {whole:.1f} | {toolkit:.1f} | {theirs:.1f} | {ratio:.2f} |", flush=True)
