"""A user's own script and environment. A step pays 1 − |aim − 0.5|, and the policy is simply its setting `aim`."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import gymnasium as gym
import numpy as np
import torch

from wrappers.training import Range, Run, RunArgs, command_line, load_agent


class Target(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1 - abs(action[0] - 0.5), True, False, {"=miss": abs(action[0] - 0.5)}


@dataclass(kw_only=True)
class Args(RunArgs):
    algorithm, presets = "aim", {"default": {}}
    search_space = {"aim": {"low": -1, "high": 1}}  # noqa: RUF012

    env_id: str = f"{__file__}:Target"
    total_timesteps: int = 20
    num_envs: int = 1
    eval_frequency: int = 4
    eval_episodes: int = 2
    validation_episodes: int = 1
    cuda: bool = False
    aim: Annotated[float, Range(-1, 1)] = 0.0
    diverges: bool = False
    hidden_size: int = 1


class Agent(torch.nn.Module):
    def __init__(self, task, args):
        super().__init__()
        self.task, self.aim = task, torch.nn.Parameter(torch.tensor([float(args.aim)]))

    @torch.no_grad()
    def act(self, observation):
        return torch.zeros(len(observation), dtype=torch.int64), observation + self.aim


def load_policy(run_dir):
    agent = load_agent(run_dir, Args, Agent)
    return agent.task.user_policy(agent.act)


def train(args):
    with Run(args) as run:
        agent = Agent(run.task, args)
        run.start(agent=agent)
        while run.running():
            run.step(*run.envs.random_actions())
            run.log({"losses/loss": np.nan if args.diverges else 0.0})
            run.validate(agent.act)
            if run.global_step == 10 and (gate := os.environ.get("AIM_GATE")):  # waits there, for a test to stop it
                Path(f"{gate}.reached").touch()
                while not Path(gate).exists():
                    time.sleep(0.05)
        return run.finish(agent.act)


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
