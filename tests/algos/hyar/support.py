"""A HyAR learner with filled replays, built without a run."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from algos.hyar import PLAIN, Args, Learner, make_agent
from tests.algos.support import READINGS
from wrappers.actions import ActionLayout
from wrappers.training import Step, Task

# As on Goal: the first choice has two parameters and the others one.
ACTIONS = Tuple((Discrete(3), Tuple((Box(-1, 1, (2,)), Box(-1, 1, (1,)), Box(-1, 1, (1,))))))


def make_learner(device="cpu", masked=False, observed=False, **settings):
    torch.manual_seed(0)
    usual = {"env_id": "any", "num_envs": 512, "buffer_size": 512, "vae_buffer_size": 512}
    if settings.get("preset") != "paper":
        usual |= PLAIN
    args = Args(**usual | settings)
    task = Task(Box(-1, 1, (READINGS,)), ActionLayout(ACTIONS), masked)
    learner = Learner(make_agent(task, args), args, torch.device(device))

    random, count = np.random.default_rng(0), args.num_envs
    observation = random.uniform(0.01, 0.5, (count, task.observation_size))
    choice = random.integers(3, size=count)
    parameters = random.uniform(-1, 1, (count, 2)) * (task.actions.slots[choice] >= 0)
    ended = random.random(count) < 0.2
    next_observation = observation + 0.2 * parameters[:, :1] + 0.1 * choice[:, None] + 0.2
    step = Step(observation, choice, parameters, random.random(count), next_observation, ended, ended, np.ones(count))
    learner.replay.add(step, extra=random.uniform(-1, 1, (count, learner.agent.action_size)))
    learner.vae_replay.add(step)
    if observed:
        learner.observe(step)
    return learner
