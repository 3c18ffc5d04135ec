"""Building an environment from what a person named: a registered id, a class or a factory."""

import contextlib
import copy
import dataclasses
import difflib
import functools
import importlib
import inspect
import json
import os
import re
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from wrappers.envs.names import FOLDER_AFTER_IMPORT, GIVEN, explain_absence, folder_noted, load, name_of, search
from wrappers.envs.real import atari_advice, is_atari, make_atari, missing_extra, register_family
from wrappers.envs.rows import FirstRow
from wrappers.envs.team import TeamEnv, is_team, registered_team
from wrappers.envs.vector import is_batch
from wrappers.errors import UsageError

_NOT_GYMNASIUM = ("The environment must inherit", "Gym is incompatible")  # how gymnasium.make's two refusals begin


def find_spec(env_id: str) -> EnvSpec:
    """Look up an id. In `module:Name` or `file.py:Name`, the name is an id that it registers, a class or a factory."""
    source, _, name = env_id.rpartition(":")
    if env_id in GIVEN:
        return _spec_of(name, GIVEN[env_id])
    search(Path.cwd())
    module = load(source, env_id) if source else None
    register_family(name)
    spec = gym.registry.get(name)
    # gym-platform and gym-goal give old Gym the very ids of our tasks, which must not be trained on in their place.
    if spec and not (_is_our_task(spec) and source.partition(".")[0] not in ("", "wrappers")):
        return spec
    if callable(factory := getattr(module, name, None)) or (factory := registered_team(name)):
        return _spec_of(name, factory)
    if advice := atari_advice(name):
        raise UsageError(f"No environment is registered as {name!r}. {advice}")
    if source:
        explain_absence(source, name)
    if source.partition(".")[0] in ("", "wrappers"):
        raise UsageError(
            f"No environment is registered as {name!r}. {_suggestion(name)}For one of your own, name its module and "
            "its id, class or factory: my_module:MyEnv-v0, my_module:MyEnv or path/to/file.py:MyEnv."
        )
    own = [key for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, gym.Env)]
    old = f"If it is written for old Gym, use --env-id OldGym-v0 --env-kwargs '{json.dumps({'env_id': env_id})}'."
    raise UsageError(
        f"{source} registers no {name!r} with Gymnasium, and has no class or function of that name. "
        + _suggestion(name)
        + f"Its environment classes are: {', '.join(own)}. " * bool(own)
        + old
    )


def is_benchmark_task(spec: EnvSpec) -> bool:
    return isinstance(spec.vector_entry_point, str) and spec.vector_entry_point.startswith("wrappers.tasks.")


def make_env(env_id: str | Callable[..., gym.Env], /, **kwargs: Any) -> gym.Env:
    """`gymnasium.make` for an id, a class or a factory. A mistake in it or its arguments raises a `UsageError`.

    An `ALE/` id gets the standard Atari preprocessing. A batch gives its first row, and a team a `TeamEnv`.

    >>> make_env("HardMove-v0", n_actuators=3).action_space[0]
    Discrete(8)
    """
    return make_wrapped(name_of(env_id), kwargs, lambda env: env)


def make_wrapped(name: str, kwargs: dict[str, Any], wrap: Callable[[Any], Any]) -> gym.Env:
    """`wrap` gets what the user's code has built, before any of ours presents that as one environment."""
    spec, limit = find_spec(name), kwargs.get("max_episode_steps")
    if limit is not None and not (isinstance(limit, int) and (limit > 0 or limit == -1)):
        raise UsageError(f"max_episode_steps is {limit!r}. Make it a whole number above 0, or -1 for no limit.")
    limit = limit or spec.max_episode_steps or -1
    built, rows_argument = _build(name, spec, kwargs, limit)
    try:
        env = wrap(built)
        if isinstance(built, gym.Env):
            return env
        if is_batch(env):
            env = FirstRow(env, rows_argument if getattr(env, "num_envs", 0) == 1 else "")
        elif is_team(env):
            env = TeamEnv(env)
        return gym.wrappers.TimeLimit(env, limit) if limit > 0 else env
    except BaseException:
        with contextlib.suppress(Exception):
            built.close()
        raise


def _build(name: str, spec: EnvSpec, kwargs: dict[str, Any], limit: int) -> tuple[Any, str]:
    """The environment, and the argument that we gave it for a batch's number of rows."""
    rows_argument = ""
    if not is_atari(spec.id) and str(spec.entry_point).startswith("ale_py.") and (advice := atari_advice(spec.id)):
        warnings.warn(f"{name} is used as it is, frame by frame and in colour. {advice}", stacklevel=1)
    try:
        _enter_folder_of(name, spec)
        if is_atari(spec.id):
            return make_atari(spec.id, **kwargs), ""
        spec, rows_argument = _for_one_row(spec, kwargs, limit)
        if "id" in kwargs:  # which gymnasium.make would take for its own first argument
            spec = dataclasses.replace(spec, kwargs=spec.kwargs | {"id": kwargs.pop("id")})
        return gym.make(spec, **kwargs), ""
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if is_atari(spec.id):
            raise missing_extra(name, "atari") from None
        if not str(spec.entry_point).startswith("gymnasium.envs.mujoco."):
            raise UsageError(f"{name} needs another package: {error}") from None
        if "only supported on" in str(error):
            raise UsageError(f"{name} needs an old MuJoCo: {error}. Use {spec.name}-v5.") from None
        raise missing_extra(name, "mujoco") from None
    except TypeError as error:
        if str(error).startswith(_NOT_GYMNASIUM):
            return _other_kind(name, error), rows_argument
        cause = str(error).partition(" was raised from the environment creator")[0]
        unknown = any(f"unexpected keyword argument {key!r}" in cause for key in kwargs)
        frames = traceback.extract_tb((error.__context__ or error).__traceback__)
        if not unknown and frames[-1].name != "make":
            raise  # not the call but the environment's own code, where a traceback helps
        cure = "Correct --env-kwargs, or any --eval-env-kwargs."
        raise UsageError(f"{name} cannot be built from these arguments: {cause}. {cure}") from None


def _for_one_row(spec: EnvSpec, kwargs: dict[str, Any], limit: int) -> tuple[EnvSpec, str]:
    """What builds a batch is told its rows and its time limit if it takes them, as by `gymnasium.make_vec`."""
    entry: Any = spec.entry_point or spec.vector_entry_point
    factory = load_env_creator(entry) if isinstance(entry, str) else entry
    if isinstance(factory, type) and issubclass(factory, gym.Env):
        return spec, ""
    taken = set[str]()
    with contextlib.suppress(ValueError):  # compiled code may have no signature
        parameters = inspect.signature(factory).parameters
        takes_any = not spec.entry_point and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        taken = {*parameters, *("num_envs", "max_episode_steps") * takes_any}
    rows = next((name for name in ("n_envs", "num_envs") if name in taken), "")
    spec = copy.copy(spec)
    if (rows or not spec.entry_point) and limit > 0 and "max_episode_steps" in taken:
        spec.kwargs = spec.kwargs | {"max_episode_steps": limit}
    rows = "" if rows in spec.kwargs | kwargs else rows
    spec.kwargs = spec.kwargs | ({rows: 1} if rows else {})
    spec.entry_point = functools.partial(factory) if isinstance(factory, type) else entry  # spares a check of metadata
    return spec, rows


def _enter_folder_of(name: str, spec: EnvSpec) -> None:
    """A module that moves as it is imported does so once, and every copy needs to be built there."""
    if folder := FOLDER_AFTER_IMPORT.get(name.rpartition(":")[0]):
        os.chdir(folder)
    if isinstance(entry := spec.entry_point or spec.vector_entry_point, str):
        with folder_noted(module := entry.partition(":")[0]):
            importlib.import_module(module)
        if module in FOLDER_AFTER_IMPORT:
            os.chdir(FOLDER_AFTER_IMPORT[module])


def _spec_of(name: str, factory: Callable[..., gym.Env]) -> EnvSpec:
    return EnvSpec(re.sub(r"\W+", "_", name), factory)


def _other_kind(name: str, error: TypeError) -> Any:
    """What the factory gave to `gymnasium.make`, which refused it. Only a call shows what a function builds."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if is_batch(env := frame.f_locals.get("env")) or is_team(env):
        return env
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    if "gym" in packages:
        raise UsageError(f"{name} is written for old Gym. Register it there, and use --env-id OldGym-v0.") from None
    raise UsageError(
        f"{name} gives a {type(env).__qualname__}. Name a subclass of gymnasium.Env, or a factory of one. A batch must "
        "be a gymnasium.vector.VectorEnv or a VecEnv of Stable-Baselines3, and a team a PettingZoo ParallelEnv."
    ) from None


def _is_our_task(spec: EnvSpec) -> bool:
    return is_benchmark_task(spec) or str(spec.entry_point).startswith("wrappers.tasks.four_rooms:")


def _suggestion(name: str) -> str:
    known = {candidate.lower(): candidate for candidate in gym.registry if candidate != name}
    versions = [candidate for lower, candidate in known.items() if lower.startswith(f"{name.lower()}-v")]
    close = versions or [known[match] for match in difflib.get_close_matches(name.lower(), known, cutoff=0.7)]
    return f"Did you mean {' or '.join(close)}? " if close else ""
