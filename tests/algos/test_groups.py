"""The scripts that take shared luck out of their advantages."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from algos import ppo, ppo_units
from wrappers.training import load_agent


class Stall(gym.Env):
    """It earns the mean of the prices that it shows, whatever the action."""

    observation_space, action_space = Box(-1, 1, (2,)), Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.prices, {}

    def step(self, action):
        earned = self.prices.mean().item()
        return self.reset()[0], earned, False, False, {}


def ppo_value(agent, seen):
    return agent.value(agent.scale.state(seen))


def ppo_units_value(agent, seen):
    return agent.return_mean + agent.return_std * agent.value(agent.state(seen))


@pytest.mark.learning
@pytest.mark.parametrize(
    ("script", "value", "settings"), [(ppo, ppo_value, {"scale_rewards": False}), (ppo_units, ppo_units_value, {})]
)
def test_the_critic_learns_what_a_whole_group_earns(script, value, settings, tmp_path):
    brief = {"total_timesteps": 10_000, "num_envs": 32, "max_episode_steps": 8, "eval_episodes": 1, "eval_frequency": 0}
    summary = script.train(script.Args(env_id=Stall, run_dir=tmp_path / "run", gamma=0, **brief, **settings))
    assert summary["group_size"] == 4
    agent, seen = load_agent(tmp_path / "run", script.Args, script.Agent), torch.tensor([[-0.8, -0.4], [0.8, 0.4]])
    assert value(agent, seen).tolist() == pytest.approx([-0.6, 0.6], abs=0.05)
