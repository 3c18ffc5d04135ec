"""Score a trained policy against its task's expert: the expert's cost divided by the policy's, on the same episodes.

    python -m benchmark.applied.score runs/offloading
    python -m benchmark.applied.score runs/offloading --env-kwargs devices=32

Other arguments than the run's suit only a policy that takes any number of units. Lost sales and the queues are
scored on long runs, and the job shop on Taillard's shops. For those, the gaps to the known answers follow the score.
"""

import copy
import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from benchmark.applied import criss_cross, job_shop, lost_sales, taillard, workplace
from wrappers import UsageError
from wrappers.actions import ActionMaskInfo
from wrappers.envs import make_env
from wrappers.training.plot.curves import read_settings
from wrappers.training.settings.command_line import respell

FIRST_SEED = 2**40  # a run's own episodes have seeds below 2**32
LONG_RUN_STEPS = {lost_sales: 4_000, criss_cross: 20_000}
# Long-run costs, for a penalty and a lead time, or for an arrival rate. The expert's and the optimum are those of the
# Markov chain, but at a lead time of 10, which is simulated. Deep Controlled Learning is arXiv 2011.15122.
KNOWN_COSTS: dict[Any, dict[str, float]] = {
    (4, 2): {"the expert": 4.406, "the optimum": 4.395},
    (4, 4): {"the expert": 4.798, "the optimum": 4.728},
    (4, 10): {"the expert": 5.274, "Deep Controlled Learning": 5.019},
    0.6: {"the expert": 2.087, "the optimum": 2.084, "the published threshold rule": 2.129},
    0.9: {"the expert": 10.022, "the optimum": 9.970, "the published threshold rule": 10.15},
}


@dataclass
class Args:
    run_dir: tyro.conf.Positional[Path]
    """a run on one of the applied tasks"""
    env_kwargs: str = "{}"
    """changes to the environment's arguments, as key=value or JSON"""
    episodes: int | None = None
    """episodes or long runs that each side plays; by default 100, or 5 at a junction"""


def mean_cost(env: gym.Env, policy: Callable[[Any, dict], Any], episodes: int) -> float:
    cost = 0.0
    for episode in range(episodes):
        (observation, info), ended = env.reset(seed=FIRST_SEED + episode), False
        while not ended:
            observation, reward, terminated, truncated, info = env.step(policy(observation, info))
            cost, ended = cost - float(reward), terminated or truncated
    return cost / episodes


def long_run_cost(envs: list[Any], policy: Callable[[list], Any], steps: int) -> float:
    """The mean cost of a step, over so many steps of each copy after a quarter as many to settle."""
    seen, cost = [env.reset(seed=FIRST_SEED + number)[0] for number, env in enumerate(envs)], 0.0
    for step in range(-steps // 4, steps):
        results = [env.step(action) for env, action in zip(envs, policy(seen), strict=True)]
        seen = [result[0] for result in results]
        cost -= sum(result[1] for result in results) * (step >= 0)
    return cost / (steps * len(envs))


def asking_once(policy: Callable[[list], Any]) -> Callable[[list], list]:
    """For a policy without memory, on a task whose observations recur."""
    answers: dict[bytes, Any] = {}

    def act(observations: list[np.ndarray]) -> list:
        keys = [observation.tobytes() for observation in observations]
        if new := {key: each for key, each in zip(keys, observations, strict=True) if key not in answers}:
            answers.update(zip(new, map(int, policy(list(new.values()))), strict=True))
        return [answers[key] for key in keys]

    return act


def compare(args: Args) -> tuple[float, dict[str, float]]:
    """The score, and the policy's gap to each cost that is known for the task."""
    settings, changes = read_settings(args.run_dir), json.loads(args.env_kwargs)
    env, script = (
        make_env(settings["env_id"], **settings["env_kwargs"] | changes),
        importlib.import_module(f"algos.{settings['algorithm']}"),
    )
    task = sys.modules[type(env.unwrapped).__module__]
    if not hasattr(task, "expert"):
        raise UsageError(f"{settings['env_id']} has no expert. Name a run on one of benchmark/applied's tasks.")
    if task is workplace:
        raise UsageError("The workplace earns a profit, so a ratio of costs means nothing. Use --evaluate --baseline.")
    resized = {"env": env} if script.Args.takes_any_number_of_units else {}
    policy, expert = script.load_policy(args.run_dir, **resized), partial(task.expert, env.unwrapped)
    played = ActionMaskInfo(env, joint=False) if env.has_wrapper_attr("action_masks") else env

    if task is job_shop:
        cost = taillard.relative_makespan(played, policy)
        return taillard.relative_makespan(played, lambda seen, _: expert(seen)) / cost, {"the best known": cost - 1}
    if task in LONG_RUN_STEPS:
        known = known_costs(env.unwrapped)
        copies, steps = [copy.deepcopy(env.unwrapped) for _ in range(args.episodes or 100)], LONG_RUN_STEPS[task]
        ratio = long_run_cost(copies, asking_once(lambda batch: map(expert, batch)), steps)
        ratio /= long_run_cost(copies, policy.batch if hasattr(policy, "reset") else asking_once(policy.batch), steps)
        # The two met the same luck, so their ratio is known far better than either cost.
        return ratio, {name: known["the expert"] / ratio / cost - 1 for name, cost in known.items()}
    episodes = args.episodes or getattr(task, "SCORING_EPISODES", 100)
    return mean_cost(played, lambda seen, _: expert(seen), episodes) / mean_cost(played, policy, episodes), {}


def known_costs(env: Any) -> dict[str, float]:
    case = (env.penalty, env.lead_time) if isinstance(env, lost_sales.LostSales) else env.arrival_rate
    if case not in KNOWN_COSTS:
        raise UsageError(f"The expert is tuned only for these penalties and lead times, or rates: {list(KNOWN_COSTS)}.")
    return KNOWN_COSTS[case]


if __name__ == "__main__":
    try:
        args = tyro.cli(Args, args=respell(sys.argv[1:], {"env_kwargs": dict[str, Any]}), description=__doc__)
        score, gaps = compare(args)
    except UsageError as error:
        sys.exit(f"error: {error}")
    print(score, *(f"{gap:+.2%} on {name}" for name, gap in gaps.items()), sep="\n")
