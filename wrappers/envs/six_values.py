"""Safety-Gymnasium's `step`, which gives a cost after the reward."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

_OF_MAKE = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker


class _CostIntoInfo(gym.Wrapper):
    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def step(self, action: Any) -> Any:
        return with_cost_in_info(self.env.step(action))


def with_cost_in_info(result: Any) -> Any:
    """What the `step` of an environment or a batch returned, as five values."""
    if isinstance(result, tuple) and len(result) == 6:
        return *result[:2], *result[3:5], {**result[5], "cost": result[2]}
    return result


def with_five_values(env: gym.Env) -> gym.Env:
    """Move a sixth value to `info["cost"]`, beneath the wrappers of `gymnasium.make`, which would refuse it."""
    layer: Any = env
    if type(layer) in _OF_MAKE:
        while type(layer.env) in _OF_MAKE:
            layer = layer.env
        layer.env = _CostIntoInfo(layer.env)
    return env
