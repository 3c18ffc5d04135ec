"""Reward functions to plan with, for comparison with a learned reward.

python algos/mpc.py --env-id Pendulum-v1 --reward-function benchmark.known_rewards:pendulum
"""

import torch
from torch import Tensor


def pendulum(observation: Tensor, choice: Tensor, parameters: Tensor, next_observation: Tensor) -> Tensor:
    """Pendulum-v1's reward. Parameters come in [-1, 1], and its torque runs from -2 to 2."""
    cos, sin, speed = observation.unbind(dim=1)
    return -(torch.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * (2 * parameters[:, 0]) ** 2)
