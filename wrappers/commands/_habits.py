"""The habits of an environment that spoil training, a function for each."""

import contextlib
import copy
import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils.env_checker import check_env

from wrappers.actions.layout import decodable
from wrappers.actions.mask_tracking import MaskTracker
from wrappers.commands._trial import MOST_TRACED_STEPS, Trial, trace
from wrappers.envs.environments import Environments
from wrappers.envs.hosts import Worker, close_all
from wrappers.envs.make import find_spec
from wrappers.envs.recipe import Recipe
from wrappers.envs.rows import first_allowed
from wrappers.envs.supervisor import Supervisor
from wrappers.envs.surroundings import OwnFolder
from wrappers.envs.task import Task
from wrappers.errors import listed
from wrappers.training.run.seeding import streams_kept
from wrappers.training.settings.args import RunArgs

ONE_COPY = {"--num-envs": "1", "--share-envs": ""}
_ENDLESS_STEPS = 2000


class Finding(NamedTuple):
    """What was seen with its cure, and any flags, script and wrapper that the command to train with should get.

    A guess gets a command of its own.
    """

    text: str
    flags: Mapping[str, str] = {}
    is_problem: bool = False
    script: str = ""
    wrapper: tuple[str, ...] = ()
    is_guess: bool = False


def _problem(text: str, flags: Mapping[str, str] | None = None) -> Finding:
    return Finding(text, flags or {}, is_problem=True)


def shown(value: float, offset: float, digits: int = 4) -> str:
    """A reading in the user's own units. One with an offset needs more digits."""
    return f"{float(value) + offset:.{13 if offset else digits}g}"


def readings_outside(trial: Trial) -> Iterator[Finding]:
    outside = []
    for name, space, least, most, offset in trial.readings:
        if isinstance(space, gym.spaces.Box):
            with np.errstate(over="ignore"):
                low, high = space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32)
            for i in np.flatnonzero((least < low) | (most > high)):
                seen = least[i] if least[i] < low[i] else most[i]
                was, start, end = (shown(each, offset[i], 6) for each in (seen, low[i], high[i]))
                outside.append(f"{name}[{i}] was {was} and is declared in [{start}, {end}]")
    if outside:
        yield _problem(
            f"Readings fall outside their space: {listed(outside, 3)}. Correct the reading or the Box, which "
            "--observation-scaling bounds relies on."
        )


def no_end(trial: Trial) -> Iterator[Finding]:
    lengths, steps = trial.episodes.lengths, len(trial.rewards)
    unfinished = steps - lengths.sum()
    if not trial.task.has_time_limit and unfinished >= max(_ENDLESS_STEPS, 2 * lengths.max(initial=0)):
        yield _problem(
            f"An episode did not end in {unfinished:,} steps, and there is no time limit. Scores would be of episodes "
            "that are cut wherever the budget runs out. Set --max-episode-steps to a length that suits the task.",
            {"--max-episode-steps": "1000"},
        )
    elif not len(lengths):
        yield Finding(f"No episode ended in {steps:,} steps, so there is no score. Raise --seconds to see one end.")
    elif not (trial.task.has_time_limit or trial.truncations or np.mean(lengths == lengths.max()) > 0.2):
        yield Finding(
            "There is no time limit in sight: every episode terminated, at lengths that vary. If a good policy can "
            "go on for ever, set --max-episode-steps."
        )


def state_survives_reset(envs: Environments, trial: Trial) -> Iterator[Finding]:
    """The copy that was played no longer repeats its first steps, and yet a new copy does."""
    opening = trial.opening[: _steps(trial) + 1]
    replay = functools.partial(trace, envs, trial.seed, len(opening) - 1, as_trial=True)
    if not _alike(opening, replay()):
        envs.copies.close()
        if _alike(opening, replay()):
            yield _problem(
                "State survives reset: with one seed and the same actions, a new copy plays one episode and a used "
                "copy another. Scores then depend on what was played before. Set every attribute that step changes "
                "back in reset."
            )


def seed_ignored(envs: Environments, trial: Trial) -> Iterator[Finding]:
    first, again, other = (trace(envs, trial.seed + offset, _steps(trial)) for offset in (0, 0, 1))
    if not _alike(first, again):
        yield _problem(
            "The seed is ignored: one seed and the same actions gave two different episodes, so no run can be "
            "repeated. Call super().reset(seed=seed), draw from self.np_random, and clear all state in reset."
        )
    elif _alike(first, other):
        yield Finding(
            "Two seeds gave the same episode. If the task is meant to vary, it ignores the seed, and the policy would "
            "learn one episode by heart."
        )
    elif not _alike(first[0], other[0]) and len(trial.episodes.lengths) > 20 and len(trial.first_observations) == 1:
        yield _problem(
            "The start depends on the seed, yet every later episode begins as the first did. Seed the generator only "
            "when reset is given a seed."
        )


def gymnasiums_checker(args: RunArgs, task: Task) -> Iterator[Finding]:
    failure = None
    with OwnFolder(), contextlib.closing(Recipe(vars(args)).make()) as env:
        obedient = _Obedient(env, task) if task.masked or task.bounded else env
        try:
            check_env(obedient, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # it asserts, and also passes on whatever the environment raises
            failure = f"Gymnasium's checker stopped at: {str(error) or repr(error):.400}"
    if failure and "truncates after 1 step" not in failure:
        yield Finding(failure)


def second_copy(args: RunArgs, task: Task, trial: Trial, repeats: bool) -> Iterator[Finding]:
    """Two copies in one process, which may crash it and so is not this one. If that fails, one in each of two."""
    seconds = 5 + 10 * (trial.start_seconds + _steps(trial) * trial.step_seconds)  # after which they count as hung
    worker = Worker(functools.partial(_Pair, args, task, "sync", seconds), "that process")
    try:
        worker.receive()
        worker.send("trouble", _steps(trial), repeats)
        together = worker.receive(seconds)
    except (ConnectionError, TimeoutError) as error:
        together = "two copies hang" if isinstance(error, TimeoutError) else "two copies crash"
    finally:
        close_all([worker])
    if not together:
        if not repeats:
            yield Finding("Whether copies share state cannot be told until a seed repeats. Check again then.")
    elif apart := _Pair(args, task, "async", seconds).trouble(_steps(trial), repeats):
        yield _problem(
            f"Even with a process each, {apart}. If each copy needs a port or a folder of its own, name that argument "
            "with --index-kwarg. If only one may be open, use --num-envs 1 --share-envs.",
            ONE_COPY,
        )
    else:
        text = f"In one process, {together}. With a process each they work, so use --vectorization async."
        yield _problem(text, {"--vectorization": "async", "--num-envs": "4"})


class _Pair:
    def __init__(self, args: RunArgs, task: Task, vectorization: Any, seconds: float) -> None:
        find_spec(args.env_id)  # a spawned process imports the simulator now, before the clock starts
        self._args, self._task, self._seconds = copy.copy(args), task, seconds
        self._args.vectorization, self._args.num_workers = vectorization, None

    def trouble(self, steps: int, repeats: bool) -> str | None:
        """What goes wrong when a second copy opens and steps between the first one's steps."""
        supervisor, seed = Supervisor(step_timeout=self._seconds), self._args.seed
        first, second = (Environments(self._args, self._task, 1, supervisor=supervisor) for _ in range(2))
        calls = itertools.count()

        def disturb() -> None:
            with streams_kept(torch.device("cpu")):  # sharing the global generators does no harm
                second.step(*second.random_actions()) if next(calls) else second.reset(seed + 1)

        with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as held:
            held.enter_context(contextlib.suppress(Exception))  # copies that clash may also fail in closing
            held.callback(first.close)
            held.callback(second.close)
            try:
                alone, beside = trace(first, seed, steps), trace(first, seed, steps, disturb)
                is_shared = repeats and not _alike(alone, beside)
                found = "the copies share state: one's steps changed what the other saw" * is_shared
            except Exception as error:
                found = f"a second copy failed beside the first ({type(error).__name__}: {error!s:.200})"
        return found or None

    def close(self) -> None:
        pass


class _Obedient(gym.Wrapper):
    """Takes the first action that the mask and the bounds allow, as Gymnasium's checker knows nothing of them."""

    def __init__(self, env: gym.Env, task: Task) -> None:
        super().__init__(env)
        self._task, self._masks = task, MaskTracker(task.actions, env, task.joint_mask, task.masked)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._masks.reset(*(result := self.env.reset(seed=seed, options=options)))
        self._info = result[1]
        return result

    def step(self, action: Any) -> Any:
        task, mask = self._task, self._masks.mask
        choices = np.zeros(len(task.actions.choice_sizes), int)
        if mask is not None:
            choices = first_allowed(task.actions, mask[None], task.joint_mask)[0]
        parameters = np.zeros(task.actions.num_parameters)
        bounds = task.action_bounds.read(self._info) if task.action_bounds else None
        result = self.env.step(task.actions.decode(decodable(choices[None])[0], parameters, bounds))
        self._info = result[4]
        self._masks.step(result[0], result[4], result[2], result[3])
        return result


def _steps(trial: Trial) -> int:
    """As many as take half a second."""
    return int(np.clip(0.5 / trial.step_seconds, 3, MOST_TRACED_STEPS))


def _alike(one: np.ndarray, other: np.ndarray) -> bool:
    return np.allclose(one, other, rtol=1e-5, atol=1e-8)
