"""CartPole with both velocities hidden, so that balancing the pole takes a memory.

From the HybridRL folder: python algos/iqn.py --env-id benchmark.cartpole:CartPolePositions-v0
"""

from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


def cartpole_positions(**kwargs: Any) -> gym.Env:
    """`CartPole-v1`, observing only the cart's position and the pole's angle."""
    env = CartPoleEnv(**kwargs)
    full: Any = env.observation_space
    space = gym.spaces.Box(full.low[::2], full.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


gym.register("CartPolePositions-v0", entry_point=cartpole_positions, max_episode_steps=500)
