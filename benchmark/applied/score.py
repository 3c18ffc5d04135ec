"""Score a trained policy against its task's expert: the expert's cost divided by the policy's, on the same episodes.

    python -m benchmark.applied.score runs/offloading
    python -m benchmark.applied.score runs/offloading --env-kwargs devices=32

Other arguments than the run's suit only a policy that takes any number of units.
"""

import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import tyro

from wrappers import UsageError
from wrappers.actions import ActionMaskInfo
from wrappers.envs import make_env
from wrappers.training.plot.curves import read_settings
from wrappers.training.settings.command_line import respell

FIRST_SEED = 2**40  # a run's own episodes have seeds below 2**32


@dataclass
class Args:
    run_dir: tyro.conf.Positional[Path]
    """a run on one of the applied tasks"""
    env_kwargs: str = "{}"
    """changes to the environment's arguments, as key=value or JSON"""
    episodes: int | None = None
    """episodes that each side plays; by default 100, or 5 at a junction"""


def mean_cost(env: gym.Env, policy: Callable[[Any, dict], Any], episodes: int) -> float:
    cost = 0.0
    for episode in range(episodes):
        (observation, info), ended = env.reset(seed=FIRST_SEED + episode), False
        while not ended:
            observation, reward, terminated, truncated, info = env.step(policy(observation, info))
            cost, ended = cost - float(reward), terminated or truncated
    return cost / episodes


def score(args: Args) -> float:
    settings, changes = read_settings(args.run_dir), json.loads(args.env_kwargs)
    env, script = (
        make_env(settings["env_id"], **settings["env_kwargs"] | changes),
        importlib.import_module(f"algos.{settings['algorithm']}"),
    )
    task = sys.modules[type(env.unwrapped).__module__]
    if not hasattr(task, "expert"):
        raise UsageError(f"{settings['env_id']} has no expert. Name a run on one of benchmark/applied's tasks.")
    resized = {"env": env} if script.Args.takes_any_number_of_units else {}
    policy = script.load_policy(args.run_dir, **resized)
    episodes = args.episodes or getattr(task, "SCORING_EPISODES", 100)
    played = ActionMaskInfo(env, joint=False) if env.has_wrapper_attr("action_masks") else env
    expert_cost = mean_cost(played, lambda seen, _: task.expert(env.unwrapped, seen), episodes)
    return expert_cost / mean_cost(played, policy, episodes)


if __name__ == "__main__":
    try:
        print(score(tyro.cli(Args, args=respell(sys.argv[1:], {"env_kwargs": dict[str, Any]}), description=__doc__)))
    except UsageError as error:
        sys.exit(f"error: {error}")
