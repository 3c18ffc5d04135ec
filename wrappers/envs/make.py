"""Building an environment from an id that a person typed."""

import difflib
import importlib
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from wrappers.envs._real import is_atari, make_atari, missing_extra, register_family
from wrappers.errors import UsageError


def find_spec(env_id: str) -> EnvSpec:
    """Look up an id. In `my_module:MyEnv-v0` the module is imported first, and may lie in the current folder."""
    module, _, name = env_id.rpartition(":")
    # `python algos/hyar.py` puts only algos/ on the path.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if module:
        _import(module, env_id)
    register_family(name)
    spec = gym.registry.get(name)
    # gym-platform and gym-goal give old Gym the very ids of our tasks, which must not be trained on in their place.
    if module.partition(".")[0] not in ("", "wrappers") and (spec is None or _is_our_task(spec)):
        raise UsageError(
            f"{module} registers no {name!r} with Gymnasium. {_suggestion(name)}If it is written for old Gym, use "
            f"--env-id OldGym-v0 --env-kwargs '{json.dumps({'env_id': env_id})}'."
        )
    if spec is None:
        raise UsageError(
            f"No environment is registered as {name!r}. {_suggestion(name)}"
            "For one of your own, name the module that calls gymnasium.register: my_module:MyEnv-v0."
        )
    return spec


def is_benchmark_task(spec: EnvSpec) -> bool:
    return isinstance(spec.vector_entry_point, str) and spec.vector_entry_point.startswith("wrappers.envs.")


def make_env(env_id: str, /, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, with a `UsageError` for an unknown id, unknown arguments or a missing package.

    An `ALE/` id gets the standard Atari preprocessing.

    >>> make_env("HardMove-v0", n_actuators=3).action_space[0]
    Discrete(8)
    """
    spec, limit = find_spec(env_id), kwargs.get("max_episode_steps")
    if limit is not None and not (isinstance(limit, int) and (limit > 0 or limit == -1)):
        raise UsageError(f"max_episode_steps is {limit!r}. Make it a whole number above 0, or -1 for no limit.")
    try:
        return make_atari(spec.id, **kwargs) if is_atari(spec.id) else gym.make(spec.id, **kwargs)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if is_atari(spec.id):
            raise missing_extra(env_id, "atari") from None
        if str(spec.entry_point).startswith("gymnasium.envs.mujoco."):
            raise missing_extra(env_id, "mujoco") from None
        raise UsageError(f"{env_id} needs another package: {error}") from None
    except TypeError as error:
        cause = str(error).partition(" was raised from the environment creator")[0]
        unknown = any(f"unexpected keyword argument {name!r}" in cause for name in kwargs)
        frames = traceback.extract_tb((error.__context__ or error).__traceback__)
        if not unknown and frames[-1].name != "make":
            raise  # not the call but the environment's own code, where a traceback helps
        raise UsageError(f"{env_id} cannot be built from these arguments: {cause}. Correct --env-kwargs.") from None


def _is_our_task(spec: EnvSpec) -> bool:
    return is_benchmark_task(spec) or str(spec.entry_point).startswith("wrappers.envs.four_rooms:")


def _suggestion(name: str) -> str:
    known = {candidate.lower(): candidate for candidate in gym.registry if candidate != name}
    versions = [candidate for lower, candidate in known.items() if lower.startswith(f"{name.lower()}-v")]
    close = versions or [known[match] for match in difflib.get_close_matches(name.lower(), known, cutoff=0.7)]
    return f"Did you mean {' or '.join(close)}? " if close else ""


def _import(module: str, env_id: str) -> None:
    cure = "Give the name you would import, without .py or slashes, and run from its folder or install it."
    if not all(part.isidentifier() for part in module.replace("-", "_").split(".")):
        raise UsageError(f"{module!r} in the env id {env_id!r} is not a module name. {cure}")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists and one of its own imports failed: its traceback says where
        raise UsageError(f"The module {module!r} in the env id {env_id!r} was not found. {cure}") from None
