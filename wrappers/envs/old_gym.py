"""The way in for environments written for OpenAI Gym before 0.26. Shimmy converts the API; this does the rest."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from wrappers.errors import UsageError


def make_old_gym(
    env_id: str | None = None, split_steps: bool = True, render_mode: str | None = None, **kwargs: Any
) -> gymnasium.Env:
    """The entry point of ``OldGym-v0``: make the old environment ``env_id``, passing it the other keywords.

    With ``split_steps``, an observation space ``Tuple(Box, Discrete)`` is read as ``(state, steps)``: the state becomes
    the observation, and the count goes to ``info["steps"]``.
    """
    if env_id is None:
        raise UsageError('OldGym-v0 needs the old id as an argument, such as {"env_id": "gym_platform:Platform-v0"}.')
    try:
        import gym
        from shimmy import GymV21CompatibilityV0  # type: ignore[import-untyped]
    except ModuleNotFoundError:
        raise UsageError(
            'Old Gym environments need an extra. In the project folder: pip install ".[old-gym]"'
        ) from None

    try:
        old: Any = gym.make(env_id, disable_env_checker=True, **kwargs)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise UsageError(f"Gym cannot make {env_id!r}, which should read 'module:Name-v0': {error}") from error
    # The wrappers that Gym 0.26 adds expect five values from step, so Gymnasium's take their place.
    time_limit, order_enforced = old.spec.max_episode_steps, old.spec.order_enforce
    if time_limit is not None:
        old = old.env
    if order_enforced:
        old = old.env

    old.observation_space = _without_inverted_bounds(old.observation_space)
    if not hasattr(old, "seed"):  # Shimmy calls it, and Gym's base class no longer has it
        old.seed = lambda seed: setattr(old.unwrapped, "np_random", np.random.default_rng(seed))

    env: gymnasium.Env = GymV21CompatibilityV0(env=old, render_mode=render_mode)
    env.metadata = {
        "render_modes": old.metadata.get("render.modes", []),
        "render_fps": old.metadata.get("video.frames_per_second", 30),
        **old.metadata,
    }
    env = _OldObservations(env, split_steps)
    return env if time_limit is None else gymnasium.wrappers.TimeLimit(env, time_limit)


def _without_inverted_bounds(space: Any) -> Any:
    """Unbound entries whose low is above their high. Swapping is not enough: gym-hybrid exceeds both bounds."""
    import gym

    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple([_without_inverted_bounds(part) for part in space.spaces])
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict({key: _without_inverted_bounds(part) for key, part in space.spaces.items()})
    if isinstance(space, gym.spaces.Box) and (inverted := space.low > space.high).any():
        low, high = np.where(inverted, -np.inf, space.low), np.where(inverted, np.inf, space.high)
        return gym.spaces.Box(low, high, dtype=low.dtype.type)
    return space


class _OldObservations(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Move ``steps`` from the observation to the info, and give every value the type that Gymnasium expects."""

    def __init__(self, env: gymnasium.Env, split_steps: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, split_steps=split_steps)
        gymnasium.Wrapper.__init__(self, env)
        self._split = False
        match env.observation_space:
            case spaces.Tuple(spaces=(spaces.Box() as state, spaces.Discrete())) if split_steps:
                self._split, self.observation_space = True, state

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        match observation, self.env.observation_space:
            case (_, dict()), space if not (isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict)):
                raise UsageError(
                    "This environment's reset returns (observation, info), as in Gym 0.26. "
                    "Use the id shimmy:GymV26Environment-v0 in place of OldGym-v0."
                )
        observation, info = self._convert(observation, info)
        if self._split and info["steps"] != 0:
            raise UsageError(
                f"The observation looks like (state, steps), but its second part is {info['steps']:g} after a reset, "
                'not 0. To keep that part in the observation, add "split_steps": false to the arguments.'
            )
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._convert(observation, info)
        return observation, float(reward), bool(terminated), bool(truncated), info

    def _convert(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self._split:
            observation, steps = observation
            info = {**info, "steps": float(steps)}
        return _cast(self.observation_space, observation), info


def _cast(space: gymnasium.Space, value: Any) -> Any:
    """Old environments return lists, float64 whatever they declare, and arrays that they go on to overwrite."""
    if isinstance(space, spaces.Tuple):
        return tuple(_cast(part, item) for part, item in zip(space, value, strict=True))
    if isinstance(space, spaces.Dict):
        return {key: _cast(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        cast = np.array(value, dtype=space.dtype)
        return cast if cast.dtype.kind == "f" or np.array_equal(cast, value) else np.array(value)  # 0.9 is not 0
    return value
