"""Learning what a task is, from one copy that is closed again before any other opens."""

import contextlib
import copy
import functools
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from wrappers.actions import ActionLayout
from wrappers.actions.bounds import KEY as BOUNDS_KEY
from wrappers.actions.bounds import ActionBounds
from wrappers.actions.columns import MAX_JOINT_CHOICES
from wrappers.actions.layout import decodable
from wrappers.actions.mask_forms import MAX_COMBINATIONS
from wrappers.actions.mask_tracking import MaskTracker, find_mask, has_mask
from wrappers.envs._bounds import is_limitless
from wrappers.envs.hosts import call_apart
from wrappers.envs.make import find_spec, is_benchmark_task
from wrappers.envs.real import is_atari
from wrappers.envs.recipe import Recipe
from wrappers.envs.rows import FirstRow
from wrappers.envs.settings import EnvSettings, workers_asked_for
from wrappers.envs.surroundings import CallersGenerators, Surroundings
from wrappers.envs.task import Task
from wrappers.envs.team import TeamEnv
from wrappers.envs.unit_plans import plan_with_things
from wrappers.envs.units import pooled_extremes
from wrappers.envs.vector import is_batch
from wrappers.envs.view import OLD_INTERFACE
from wrappers.errors import UsageError, counted, listed
from wrappers.observations.offsets import Extremes, choose_offsets, declared_extremes, is_large, note_extremes

_MAX_CHOICES_AT_ONCE, _MAX_VALUES = 10_000, 1_000_000
_EPISODES_WATCHED, _STEPS_WATCHED = 3, 8
_NORMALISERS: Any = tuple(
    getattr(module, name)
    for module in (gym.wrappers, gym.wrappers.vector)
    for name in ("NormalizeObservation", "NormalizeReward")
)


def read_task(args: EnvSettings, trained_on: dict[str, Any] | None = None) -> Task:
    """Build one copy to learn its spaces. Only playing it shows masks, bounds, and which readings need an offset.

    The choices stay independent unless the script, a mask over their combinations, or a saved run needs the joint view.
    `trained_on` is that run's task as data. What it settled about reading observations still holds.
    """
    find_spec(args.env_id)  # imported once, before any worker is forked
    # Workers are forked from this process, so a simulator that may start only once must never start in it.
    recipe = Recipe(vars(args))

    def read() -> Task:
        with CallersGenerators():  # so that what this copy draws is the same, and costs the run nothing, anywhere
            return Surroundings(args.seed).call(functools.partial(_read, recipe, args), trained_on)

    return call_apart(read, in_a_worker=workers_asked_for(args.vectorization, args.num_workers) > 0)


def _read(recipe: Recipe, args: EnvSettings, trained_on: dict[str, Any] | None) -> Task:
    with contextlib.closing(recipe.make()) as env:
        _require_few_choices(env.action_space)
        actions = ActionLayout(copy.deepcopy(env.action_space), args.ownership)  # the environment may alter its own
        _require_countable(actions, args)
        _warn_of_absurd_bounds(actions, args)
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=None, options=None)
        except TypeError:
            raise UsageError(f"The environment's reset lacks seed or options. {OLD_INTERFACE}") from None
        is_joint = not args.takes_many_choices or bool(trained_on and trained_on.get("joint", True))
        masked = trained_on["masked"] if trained_on and not args.init_from else None
        was_dependent = "dependent" in (trained_on or ())
        masks = MaskTracker(actions, env, is_joint or was_dependent or None, masked)
        observation, info = env.reset(seed=args.seed)
        masks.reset(observation, info)
        if masks.mask is None:
            _report_unused_mask(env, actions, find_mask(observation, info, inner=False), is_new=masked is None)
        bounds = info.get(BOUNDS_KEY) if info and actions.num_slots else None
        is_bounded = bounds is not None and (masked is None or "bounded" in (trained_on or ()))
        if is_bounded:
            ActionBounds(actions).read(info)
        elif bounds is not None:
            warnings.warn(f'This run was trained without info["{BOUNDS_KEY}"]. A new run obeys it.', stacklevel=1)
        extremes = {} if trained_on else _watch(env, actions, masks, (observation, info), args.seed)
        is_tied = masks.mask is not None and masks.joint and len(actions.choice_sizes) > 1
        may_depend = args.takes_dependent_choices and (masks.has_axes or actions.num_choices > MAX_JOINT_CHOICES)
        dependent = is_tied and (was_dependent if trained_on else may_depend)
        if is_tied and not dependent:
            actions.columns.require_listable()
        _refuse_running_statistics(layers := _layers(env), is_new=masked is None)
        stacked = layers[bool(args.parameter_bounds)]  # the bounds' wrapper leaves observations as they are
        task = Task(
            copy.deepcopy(env.observation_space),
            actions,
            masked=masks.mask is not None,
            observation_range=env.metadata.get("observation_range"),
            takes_images=args.takes_images,
            frame_stack=stacked.stack_size if isinstance(stacked, gym.wrappers.FrameStackObservation) else 1,
            joint=masks.joint and not dependent,
            max_sequence_length=args.max_sequence_length,
            bounded=is_bounded,
            dependent=dependent,
        )
        task.ignores_bounds = masked is not None or not actions.num_slots
        task.bounds_by_name = isinstance(bounds, Mapping)
        spec = env.unwrapped.spec
        ends_itself = spec is not None and (is_atari(spec.id) or is_benchmark_task(spec))
        limits = [each._max_episode_steps for each in layers if isinstance(each, gym.wrappers.TimeLimit)]
        task.has_time_limit, task.time_limit = ends_itself or bool(limits), min(limits, default=0)
        if isinstance(bare := env.unwrapped, FirstRow):
            task.rows_argument, task.fixed_rows = bare.rows_argument, bare.simulator.num_envs * (not bare.rows_argument)
        if isinstance(bare, TeamEnv) and bare.is_shown_by(env):
            task.agents = bare.roster.ids
        if trained_on:
            task.read_as(trained_on)
            return task
        if args.takes_any_number_of_units:
            task.unit_plan = plan_with_things(task).to_data() if args.takes_things else None
            extremes = pooled_extremes(task, extremes)
        task.set_offsets(choose_offsets(extremes))
        return task


def _watch(env: gym.Env, actions: ActionLayout, masks: MaskTracker, first: tuple[Any, Any], seed: int) -> Extremes:
    """How far each precise reading ranges. A little random play follows only where the first reset leaves a doubt.

    That is so for a large reading in a wide Box, and for masks that may yet come over the choices' combinations.
    """
    space, seen = env.observation_space, Extremes()
    declared = declared_extremes(space)
    may_turn_joint = masks.mask is not None and not masks.joint and len(actions.choice_sizes) > 1
    with contextlib.suppress(Exception):  # whatever fails here is met again in training, which reports or restarts it
        note_extremes(seen, space, first[0])
        has_large = any(is_large(*pair) for name, pair in seen.items() if name not in declared)
        if has_large or (may_turn_joint and actions.num_choices <= MAX_COMBINATIONS):
            for observation in _play(env, actions, masks, first[1], np.random.default_rng(seed)):
                note_extremes(seen, space, observation)
    return seen | declared


def _play(
    env: gym.Env, actions: ActionLayout, masks: MaskTracker, info: Any, random: np.random.Generator
) -> Iterator[Any]:
    """The observations at the start of a few episodes, of which the first has begun with `info`."""
    reader = ActionBounds(actions) if info and actions.num_slots and info.get(BOUNDS_KEY) is not None else None
    for episode in range(_EPISODES_WATCHED):
        if episode:
            observation, info = env.reset()
            masks.reset(observation, info)
            yield observation
        for _ in range(_STEPS_WATCHED):
            if masks.mask is None:
                choices = random.integers(np.array(actions.choice_sizes, int))
            else:
                rows = [masks.mask] if masks.joint else np.split(masks.mask, np.cumsum(actions.choice_sizes)[:-1])
                choices = np.array([random.choice(np.flatnonzero(row)) for row in rows])
            parameters, bounds = random.uniform(-1, 1, actions.num_parameters), reader.read(info) if reader else None
            action = actions.decode(decodable(choices[None])[0], parameters, bounds)
            observation, _, terminated, truncated, info = env.step(action)
            masks.step(observation, info, terminated, truncated)
            yield observation
            if terminated or truncated:
                break


def _layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the bare environment, or the bare batch."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *_layers(env.env)]
    inner = env.simulator.given if isinstance(env, FirstRow) else vars(env).get("venv")
    return [env, *(_layers(inner) if is_batch(inner) else [])]


def _warn_of_absurd_bounds(actions: ActionLayout, args: EnvSettings) -> None:
    names, low, high = actions.structure.slot_names, actions.low, actions.high
    named = tuple(name for name in args.parameter_bounds or () if name != "*")
    slots = [slot for slot in np.flatnonzero(is_limitless(low, high)) if not names[slot].startswith(named)]
    if slots:
        warnings.warn(
            f"The action has very wide bounds: {listed([f'{names[s]} in [{low[s]:g}, {high[s]:g}]' for s in slots], 3)}"
            ". An agent explores all of a range, and cannot find a value in a tiny part of it. If they stand for no "
            "limit, give the range that the task really uses: --parameter-bounds LOW HIGH",
            stacklevel=1,
        )


def _refuse_running_statistics(layers: list[Any], is_new: bool) -> None:
    """A saved run that has such a wrapper still opens."""
    for layer in layers:
        is_learning = isinstance(layer, _NORMALISERS) and layer.update_running_mean
        if is_learning or (type(layer).__name__ == "VecNormalize" and layer.training):
            message = (
                f"{type(layer).__name__} learns statistics that are neither saved nor shared between copies, which "
                "falsifies scores and the loaded policy. Take it out, and leave the scaling to the script."
            )
            if is_new:
                raise UsageError(message)
            warnings.warn(message, stacklevel=1)


def _report_unused_mask(env: gym.Env, actions: ActionLayout, given: Any, is_new: bool) -> None:
    declared = has_mask(env.observation_space)
    if not actions.choice_sizes:
        if given is None and not declared:
            return
        said = "The environment gives an action mask, but its actions have no choice to forbid"
        if actions.structure.integer.any() and is_new:
            raise UsageError(f"{said}: a Box of integers is read as numbers. Declare it as Discrete or MultiDiscrete.")
        warnings.warn(f"{said}, so the mask restricts nothing.", stacklevel=1)
    elif declared and is_new:
        raise UsageError(
            "The observation space declares an action_mask in a part that the first observation lacks. Put the masks "
            'in info["action_mask"], nested like the action space.'
        )
    elif declared:
        warnings.warn("This run was trained without the masks in its observations. A new run obeys them.", stacklevel=1)


def _choice_counts(space: gym.Space) -> tuple[int, int]:
    """How many choices a space makes at once, and their values in all. Reading its layout takes time for each."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple | gym.spaces.OneOf):
        counts = list(map(_choice_counts, space.values() if isinstance(space, gym.spaces.Dict) else space.spaces))
        at_once, values = (sum(each[index] for each in counts) for index in (0, 1))
        return max((each[0] for each in counts), default=1) if isinstance(space, gym.spaces.OneOf) else at_once, values
    if isinstance(space, gym.spaces.Discrete):
        return 1, int(space.n)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.nvec.size, int(space.nvec.sum(dtype=float))
    return (size := math.prod(space.shape), 2 * size) if isinstance(space, gym.spaces.MultiBinary) else (0, 0)


def _require_few_choices(space: gym.Space) -> None:
    at_once, values = _choice_counts(space)
    if at_once > _MAX_CHOICES_AT_ONCE:
        raise UsageError(
            f"An action makes {at_once:,} choices at once, and the limit is {_MAX_CHOICES_AT_ONCE:,}. "
            "Control the units in groups, or one group a step."
        )
    if values > _MAX_VALUES:
        raise UsageError(
            f"An action's choices have {values:,} values in all, and the limit is {_MAX_VALUES:,}. "
            "Split a large choice into several small ones, or turn an ordered one into an integer Box."
        )


def _require_countable(actions: ActionLayout, args: EnvSettings) -> None:
    if actions.num_choices >= 2**63 and not args.takes_many_choices:
        raise UsageError(
            f"{args.algorithm} numbers the combinations of an action's choices, and these "
            f"{len(actions.choice_sizes):,} make {counted(actions.num_choices)} joint choices. "
            "Use algos/ppo.py, which keeps them independent."
        )
