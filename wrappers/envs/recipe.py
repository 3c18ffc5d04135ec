"""All that a run's settings say about how one copy of its environment is built."""

import contextlib
import copy
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from wrappers.envs._bounds import ParameterBounds
from wrappers.envs.make import make_wrapped
from wrappers.envs.names import GIVEN, find_callable
from wrappers.envs.objects import is_plain, own_copy, require_objects
from wrappers.envs.six_values import with_five_values
from wrappers.envs.team import TeamEnv, is_team
from wrappers.envs.trust import require_trusted
from wrappers.envs.vector import is_batch
from wrappers.envs.words import with_arguments
from wrappers.errors import UsageError
from wrappers.redaction import is_redacted, note_secrets, redact, require_secrets, with_secrets

_SETTINGS = "env_id", "env_kwargs", "env_wrappers", "max_episode_steps", "index_kwarg", "parameter_bounds"


class Recipe:
    """An environment with its arguments, then its wrappers from the inside out, then the bounds of its parameters.

    Making a recipe imports nothing. A pickled one brings along what another process could not find by its name.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.env_id, self._kwargs = settings["env_id"], dict(settings["env_kwargs"])
        if settings["max_episode_steps"] is not None:
            self._kwargs["max_episode_steps"] = settings["max_episode_steps"]
        self._index_kwarg, self._bounds = settings["index_kwarg"], settings["parameter_bounds"]
        self.wrappers = with_arguments(settings["env_wrappers"])

    @property
    def holds_objects(self) -> bool:
        """Whether the user's program has handed over more than names and plain data."""
        return not is_plain(self._kwargs) or any(name in GIVEN for name in (self.env_id, *dict(self.wrappers)))

    def make(self, index: int = 0, /, **kwargs: Any) -> gym.Env:
        """`kwargs` add to the environment's arguments. A number among those is where the copies' numbers start."""
        require_objects(self._kwargs | kwargs)
        own = own_copy(self._kwargs)
        if self._index_kwarg is not None:
            if not isinstance(first := own.get(self._index_kwarg, 0), int):
                raise UsageError(
                    f"--index-kwarg counts up from {self._index_kwarg} in --env-kwargs, which is {first!r}. "
                    "Make that a whole number, or leave it out to count from 0."
                )
            own[self._index_kwarg] = first + index
        home = Path.cwd()

        def wrap(env: Any) -> Any:
            # The paths that wrappers are given start from the user's folder, wherever the environment has gone.
            with contextlib.chdir(home) if Path.cwd() != home else contextlib.nullcontext():
                return self._with_wrappers(with_five_values(env))

        try:
            env = make_wrapped(self.env_id, own | kwargs, wrap)
        except UsageError as error:
            if f"unexpected keyword argument {self._index_kwarg!r}" not in str(error):
                raise
            raise UsageError(
                f"{self.env_id} takes no argument {self._index_kwarg!r}. Give --index-kwarg the one that sets its port "
                "or its folder."
            ) from None
        try:
            return self._with_bounds(env)
        except BaseException:
            env.close()
            raise

    def wrap(self, env: Any) -> Any:
        return self._with_bounds(self._with_wrappers(env))

    def _with_bounds(self, env: Any) -> Any:
        return ParameterBounds(env, self._bounds) if self._bounds and isinstance(env, gym.Env) else env

    def _with_wrappers(self, env: Any) -> Any:
        for name, kwargs in self.wrappers:
            wrapper, was_batch = find_callable(name), is_batch(env)
            wraps_one = isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
            if wraps_one and is_team(env):
                env = TeamEnv(env)
            if wraps_one and was_batch:
                raise UsageError(
                    f"{name} wraps one environment, and this is a batch. Name a wrapper of batches, such as those in "
                    "gymnasium.wrappers.vector."
                )
            try:
                inspect.signature(wrapper).bind(env, **kwargs)
            except TypeError as error:
                raise UsageError(
                    f"The wrapper {name} cannot be called with the environment and these arguments: {error}. "
                    f"Give them after its name, as in --env-wrappers {name} size=4"
                ) from None
            env = wrapper(env, **copy.deepcopy(kwargs))
            if not (is_batch(env) if was_batch else isinstance(env, gym.Env) or is_team(env)):
                kind = "batch" if was_batch else "gymnasium.Env"
                raise UsageError(f"The wrapper {name} returned {env!r:.60}. Make it return a {kind}.")
        return env

    def __getstate__(self) -> tuple[Any, ...]:
        names = [self.env_id, *(name for name, _ in self.wrappers)]
        spec = gym.registry.get(re.sub("^__main__:", "", self.env_id))  # the program itself may have registered it
        return vars(self), {name: GIVEN[name] for name in names if name in GIVEN}, spec

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, given, spec = state
        vars(self).update(attributes)
        GIVEN.update(given)
        if spec:
            gym.registry[spec.id] = spec


class SavedRecipe(Recipe):
    """A loaded policy's. It is pickled as names alone, so that the policy needs none of the environment's code.

    Building takes `trust=True` for code that the user has never named, and again each argument that holds a secret.
    """

    def __init__(self, settings: Mapping[str, Any], folder: Path) -> None:
        self._settings, self._folder = {name: settings[name] for name in _SETTINGS}, folder.absolute()
        super().__init__(self._settings)

    def make(self, index: int = 0, /, trust: bool = False, **kwargs: Any) -> gym.Env:
        self._require_trusted(trust, "env_id", "env_kwargs", "env_wrappers")
        recipe = self._with_secrets(kwargs)
        require_secrets({"env_kwargs": recipe._kwargs | kwargs}, "Pass that to make_env.")
        for_wrappers = {key for _, own in self.wrappers for key in own if is_redacted(key, own[key])}
        return recipe.make(
            index, **{key: kwargs[key] for key in kwargs if key in self._kwargs or key not in for_wrappers}
        )

    def wrap(self, env: Any, trust: bool = False, **secrets: Any) -> Any:
        self._require_trusted(trust, "env_wrappers")
        return self._with_secrets(secrets).wrap(env)

    def _require_trusted(self, trust: bool, *names: str) -> None:
        if not trust:
            require_trusted({name: self._settings[name] for name in names}, self._folder, "pass trust=True")

    def _with_secrets(self, given: Mapping[str, Any]) -> Recipe:
        note_secrets([given, self._settings])
        recipe = Recipe(with_secrets(self._settings))
        for _, arguments in recipe.wrappers:
            arguments.update({key: given[key] for key in arguments.keys() & given if is_redacted(key, arguments[key])})
            require_secrets({"env_wrappers": arguments}, "Pass that to make_env or wrap.")
        return recipe

    def __getstate__(self) -> tuple[Any, ...]:
        return vars(SavedRecipe(redact(self._settings), self._folder)), {}, None
