"""One copy of the user's environment as the scripts see it: observation vectors out, canonical actions in."""

import math
import random
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from wrappers.actions.bounds import KEY as BOUNDS_KEY
from wrappers.actions.mask_tracking import MaskTracker
from wrappers.envs.batch import INFO_KEYS
from wrappers.envs.recipe import Recipe
from wrappers.envs.task import Task
from wrappers.envs.team import TeamEnv
from wrappers.errors import UsageError
from wrappers.observations.flattening import Slate
from wrappers.observations.space_data import space_to_data

OLD_INTERFACE = (
    "Gymnasium needs reset(self, *, seed=None, options=None) to return (observation, info), and step to return "
    "(observation, reward, terminated, truncated, info). Port it, or register it with old Gym and use OldGym-v0."
)
_STEPS_CHECKED = 4
_SCALARS = float, int, np.float32, np.int64, np.bool_


class ScriptView:
    """Builds copy number `index`. A step reports the values of `INFO_KEYS` and of the `logged` keys in its `info`.

    If any keys are logged, `info_keys` gathers every key with a value. `bounds` are those of the next action, if any.
    """

    def __init__(self, recipe: Recipe, task: Task, index: int, logged: Sequence[str] = (), **kwargs: Any) -> None:
        self.env = recipe.make(index, **kwargs)
        self.unwrapped, self.close = self.env.unwrapped, self.env.close
        if isinstance(self.unwrapped, TeamEnv):
            self.unwrapped = getattr(self.unwrapped.given, "unwrapped", self.unwrapped.given)
        self._logged, self._keys, self.info_keys = logged, (*INFO_KEYS, *logged), set[Any]()
        self._nothing_said = (1.0, *[math.nan] * len(self._keys))
        self._task, self._steps, self._next_look = task, 0, 1
        self.slate: Slate | None = None  # where a step's observation goes, if not to a new vector
        self._masks = MaskTracker(task.actions, self.env, task.joint_mask, task.masked)
        self.bounds: np.ndarray | None = None

    def reset(self, seed: int | None, luck: int | None = None) -> np.ndarray:
        """`luck` seeds the environment's NumPy generators without telling it, lest it start its data anew."""
        if (either := luck if seed is None else seed) is not None:
            random.seed(either)  # some environments draw from the global generators, which forked workers would share
            np.random.seed(either)
        if luck is not None:
            generators = (each for each in vars(self.unwrapped).values() if isinstance(each, np.random.Generator))
            for place, bits in enumerate(dict.fromkeys(each.bit_generator for each in generators)):
                bits.state = type(bits)([luck, place] if place else luck).state
        observation, info = self.env.reset(seed=seed, options=None)
        self._masks.reset(observation, info)
        self._follow_bounds(info, ended=False)
        return self._task.flatten(observation, self._masks.mask, self.bounds)

    def step(self, choice: Any, parameters: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
        return self.take(self._task.actions.decode(choice, parameters, self.bounds))

    def take(self, action: Any) -> tuple[np.ndarray, tuple[float, ...]]:
        """The next observation, and a row: the reward, terminated, truncated, the duration and the keys' values."""
        self._steps += 1
        if self._steps == self._next_look:
            self._next_look *= 2
            self._compare_spaces()
            if self._steps == _STEPS_CHECKED:
                _bypass_checks(self.env)
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):
                raise UsageError(f"The environment's step returns four values. {OLD_INTERFACE}") from error
            raise
        self._masks.step(observation, info, terminated, truncated)
        if self.bounds is not None or (info and BOUNDS_KEY in info):
            self._follow_bounds(info, ended=terminated or truncated)
        vector = self._task.flatten(observation, self._masks.mask, self.bounds, self.slate)
        said = self._nothing_said
        if info and (self._logged or "steps" in info or "is_success" in info or "life_lost" in info):
            said = self._said(info)
        reward = reward if type(reward) is float else _number("reward", reward)
        return vector, (reward, bool(terminated), bool(truncated)) + said  # noqa: RUF005  # which is quicker

    def _follow_bounds(self, info: dict[str, Any], ended: bool) -> None:
        if reader := self._task.action_bounds:
            self.bounds = reader.read(info, self.bounds if ended else None)
        elif info and not self._task.ignores_bounds and info.get(BOUNDS_KEY) is not None:
            raise UsageError(
                f'info["{BOUNDS_KEY}"] came, but not from the first reset. An environment with bounds must give them '
                "from every reset and every step that does not end the episode."
            )

    def _said(self, info: dict[str, Any]) -> tuple[float, ...]:
        if self._logged:
            self.info_keys.update(key for key, value in info.items() if value is not None)
        duration = 1.0 if info.get("steps") is None else _number("steps", info["steps"])
        if not 0 <= duration < math.inf:
            raise UsageError(
                f'info["steps"] is how long the action lasted: one finite number, 0 or more. Got {duration}. '
                "Correct it, or rename the key if it means something else."
            )
        return duration, *[math.nan if info.get(key) is None else self._value(key, info[key]) for key in self._keys]

    def _value(self, key: str, value: Any) -> float:
        """NaN stands for a key that did not come, so a logged one that is NaN becomes infinite."""
        return math.inf if math.isnan(number := _number(key, value)) and key in self._logged else number

    def _compare_spaces(self) -> None:
        for kind, now, read, cure in (
            ("action", self.env.action_space, self._task.actions.space, "use a mask, or scale the parameter in step"),
            ("observation", self.env.observation_space, self._task.observation_space, "keep it"),
        ):
            if space_to_data(now) != space_to_data(read):
                warnings.warn(
                    f"The {kind} space has changed, or differs between copies. The run goes on with the one that it "
                    f"read at the start, {read!s:.200}. Declare one space that covers every case, and {cure}.",
                    stacklevel=1,
                )


def _bypass_checks(env: Any) -> None:
    """After the first few steps, two wrappers of `gymnasium.make` only pass each step on."""
    if isinstance(env, gym.Wrapper):
        _bypass_checks(env.env)
        if type(env) in (gym.wrappers.PassiveEnvChecker, gym.wrappers.OrderEnforcing):
            vars(env)["step"] = env.env.step


def _number(name: str, value: Any) -> float:
    """What is computed from a Box(1) is often an array of one."""
    try:
        return float(value if isinstance(value, _SCALARS) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise UsageError(f"The environment gave {value!r:.200} as its {name}. Make that one number.") from None
