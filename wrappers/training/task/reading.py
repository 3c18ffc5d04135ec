"""Learning what a task is, from one copy that is closed again before any other opens."""

import contextlib
import copy
import functools
import inspect
import warnings

import gymnasium as gym
import numpy as np

from wrappers.actions import ActionLayout
from wrappers.actions._columns import counted, listed
from wrappers.actions._mask_tracking import MaskTracker
from wrappers.envs._bounds import is_limitless
from wrappers.envs._real import is_atari
from wrappers.envs._recipe import Recipe
from wrappers.envs.make import find_spec, is_benchmark_task
from wrappers.errors import UsageError
from wrappers.training.settings.args import RunArgs
from wrappers.training.task.hosts import call_apart
from wrappers.training.task.task import Task
from wrappers.training.task.view import OLD_INTERFACE

_MAX_CHOICES_AT_ONCE = 10_000


def read_task(args: RunArgs, saved_as_joint: bool = False) -> Task:
    """Build one copy to learn its spaces. Only a reset shows whether it has masks, and in which form.

    The choices stay independent unless the script, a mask over their combinations, or a saved run needs the joint view.
    """
    find_spec(args.env_id)  # imported once, before any worker is forked
    # Async copies are forked from this process, so a simulator that may start only once must never start in it.
    read = functools.partial(_read, Recipe(vars(args)), args, saved_as_joint)
    return call_apart(read, in_a_worker=args.vectorization == "async")


def _read(recipe: Recipe, args: RunArgs, saved_as_joint: bool) -> Task:
    with contextlib.closing(recipe.make()) as env:
        actions = ActionLayout(copy.deepcopy(env.action_space), args.ownership)  # the environment may alter its own
        _require_few_enough(actions, args)
        _warn_of_absurd_bounds(actions, args)
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=None, options=None)
        except TypeError:
            raise UsageError(f"The environment's reset lacks seed or options. {OLD_INTERFACE}") from None
        masks = MaskTracker(actions, env, joint=None if args.takes_many_choices and not saved_as_joint else True)
        masks.reset(*env.reset(seed=args.seed))
        if masks.mask is None and _has_inner_mask(env.observation_space):
            warnings.warn(
                "The observation has an action_mask inside one of its parts. That is taken for a reading, so forbidden "
                'values may be sent. Put the masks in info["action_mask"], nested like the action space.',
                stacklevel=1,
            )
        _warn_of_running_statistics(layers := _layers(env))
        stacked = layers[bool(args.parameter_bounds)]  # the bounds' wrapper leaves observations as they are
        task = Task(
            copy.deepcopy(env.observation_space),
            actions,
            masked=masks.mask is not None,
            observation_range=env.metadata.get("observation_range"),
            takes_images=args.takes_images,
            frame_stack=stacked.stack_size if isinstance(stacked, gym.wrappers.FrameStackObservation) else 1,
            joint=masks.joint,
            max_sequence_length=args.max_sequence_length,
        )
        spec = env.unwrapped.spec
        ends_itself = spec is not None and (is_atari(spec.id) or is_benchmark_task(spec))
        limits = [each._max_episode_steps for each in layers if isinstance(each, gym.wrappers.TimeLimit)]
        task.has_time_limit, task.time_limit = ends_itself or bool(limits), min(limits, default=0)
        return task


def _layers(env: gym.Env) -> list[gym.Env]:
    """From the outermost wrapper to the bare environment."""
    return [env, *(_layers(env.env) if isinstance(env, gym.Wrapper) else [])]


def _warn_of_absurd_bounds(actions: ActionLayout, args: RunArgs) -> None:
    names, low, high = actions._structure.slot_names, actions.low, actions.high
    named = tuple(name for name in args.parameter_bounds or () if name != "*")
    slots = [slot for slot in np.flatnonzero(is_limitless(low, high)) if not names[slot].startswith(named)]
    if slots:
        warnings.warn(
            f"The action has very wide bounds: {listed([f'{names[s]} in [{low[s]:g}, {high[s]:g}]' for s in slots], 3)}"
            ". An agent explores all of a range, and cannot find a value in a tiny part of it. If they stand for no "
            "limit, give the range that the task really uses: --parameter-bounds LOW HIGH",
            stacklevel=1,
        )


def _warn_of_running_statistics(layers: list[gym.Env]) -> None:
    for layer in layers:
        if isinstance(layer, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
            warnings.warn(
                f"{type(layer).__name__} learns statistics that are neither saved nor shared between copies, so scores "
                "and the loaded policy will be off. Take it out, and leave the scaling to the script.",
                stacklevel=1,
            )


def _has_inner_mask(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return "action_mask" in space.spaces or any(map(_has_inner_mask, space.values()))
    return isinstance(space, gym.spaces.Tuple) and any(map(_has_inner_mask, space.spaces))


def _require_few_enough(actions: ActionLayout, args: RunArgs) -> None:
    if (at_once := len(actions.choice_sizes)) > _MAX_CHOICES_AT_ONCE:
        raise UsageError(
            f"An action makes {at_once:,} choices at once, and the limit is {_MAX_CHOICES_AT_ONCE:,}. "
            "Control the units in groups, or one group a step."
        )
    if actions.num_choices >= 2**63 and not args.takes_many_choices:
        raise UsageError(
            f"{args.algorithm} numbers the combinations of an action's choices, and these {at_once:,} make "
            f"{counted(actions.num_choices)} joint choices. Use algos/ppo.py, which keeps them independent."
        )
