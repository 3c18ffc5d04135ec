"""A batched simulator in place of separate copies. Its rows are the copies."""

import contextlib
import functools
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wrappers.actions.bounds import KEY as BOUNDS_KEY
from wrappers.actions.layout import decodable
from wrappers.envs.batch import INFO_KEYS, EnvBatch, Step
from wrappers.envs.hosts import Local, Worker, close_all
from wrappers.envs.recipe import Recipe
from wrappers.envs.rows import checked_masks, first_allowed
from wrappers.envs.supervisor import SCARCE, SECONDS_TO_CLOSE_A_FAILED_COPY, Supervisor, require_own
from wrappers.envs.task import Task
from wrappers.errors import UsageError
from wrappers.timestep import Transition


class Batched(EnvBatch):
    """One host, which holds the `Rows` that `build(number)` makes. If that fails, every row loses its episode."""

    def __init__(
        self, build: Callable[[int], "Rows"], keys: Sequence[str], in_a_worker: bool, supervisor: Supervisor
    ) -> None:
        self._build, self._keys, self._in_a_worker, self._supervisor = build, keys, in_a_worker, supervisor
        self.hosts: list[Local | Worker] = []

    def open(self, count: int) -> None:
        if self.hosts:
            return
        self._number = self._supervisor.take_number()
        try:
            self._start()
        except Exception as error:
            error.add_note(SCARCE.format(self._number))
            raise
        if isinstance(host := self.hosts[0], Local):
            require_own(self._supervisor.taken, self._number, host.env.unwrapped)

    def reset(self, seed: int, count: int, group_size: int = 1, numbered: bool = False) -> None:
        self.open(count)
        self._seeds = np.random.default_rng([seed, 2])
        try:
            self.observation = self._call("reset", seed)[:count]
        except Exception as error:
            self.observation = self._supervisor.restart(self._number, error, self._start_again)[:count]

    def step(self, choice: np.ndarray, parameters: np.ndarray, episodes_left: np.ndarray | None = None) -> Step:
        observation, count = self.observation, len(self.observation)
        playing = np.ones(count, bool) if episodes_left is None else episodes_left > 0
        try:
            step, self.observation = self._call("step", observation, choice, parameters, playing)
        except Exception as error:
            self.observation = self._supervisor.restart(self._number, error, self._start_again)[:count]
            nothing = np.zeros(count)
            outcome = nothing, observation, nothing > 0, playing, nothing
            info = dict.fromkeys(self._keys, nothing + np.nan)
            return Step(observation, choice, parameters, *outcome, lost=playing, info=info)
        return step

    def close(self, keep: int = 0) -> None:
        hosts, self.hosts = self.hosts, []  # its rows cannot be closed apart
        self._supervisor.release([self._number] if hosts else [])
        close_all(hosts)

    def _call(self, method: str, *arguments: Any) -> Any:
        self.hosts[0].send(method, *arguments)
        return self.hosts[0].receive(self._supervisor.step_timeout)

    def _start(self) -> None:
        build, name = functools.partial(self._build, self._number), f"copy {self._number}"
        self.hosts = [Worker(build, name, self._supervisor.give_up) if self._in_a_worker else Local(build)]
        self.hosts[0].receive(self._supervisor.build_timeout)

    def _start_again(self) -> np.ndarray:
        with contextlib.suppress(Exception):  # a broken simulator may fail in closing too
            close_all(self.hosts, SECONDS_TO_CLOSE_A_FAILED_COPY)
        self._start()
        return self._call("reset", int(self._seeds.integers(2**31)))


class Rows:
    """A simulator's first rows as the scripts see them: observation vectors out, canonical actions in.

    A row cannot begin its next episode at once if it spends a step on its reset, or if our time limit has cut it.
    Until it has, it waits: its steps are `lost`, and it shows the last observation that it acted on. Once all rows
    wait, they restart together and no more steps are lost.
    """

    def __init__(self, recipe: Recipe, task: Task, count: int, index: int, logged: Sequence[str] = ()) -> None:
        env: Any = recipe.make(index, **{task.rows_argument: count} if task.rows_argument else {})
        self._simulator, self._stream, self.close = env.unwrapped.simulator, env.unwrapped.stream, env.close
        self.unwrapped, self._count = self._simulator.given, self._simulator.num_envs
        self._task, self._keys, self.info_keys = task, (*INFO_KEYS, *logged), set[Any]()
        self._bounds: Any = np.zeros((self._count, 2, task.actions.num_slots)) if task.bounded else None
        if self._count < count:
            self.close()
            raise UsageError(f"The batch has {self._count} rows, and {count} are needed. Give each one as many.")

    def reset(self, seed: int | None) -> np.ndarray:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        self._stream.reset(seed=seed)
        self._ages, self._waiting, self._is_cut = np.zeros(self._count, int), np.zeros(self._count, bool), False
        self._shown = self._vectors(self._stream.observation, self._stream.info, self._waiting)
        return self._shown

    def step(
        self, observation: np.ndarray, choice: np.ndarray, parameters: np.ndarray, playing: np.ndarray
    ) -> tuple[Step, np.ndarray]:
        """The step of the rows that `observation` has, and what they are to act on next."""
        count = len(observation)
        lost, acting = playing & self._waiting[:count], playing & ~self._waiting[:count]
        new, following, cut = self._advance(choice, parameters, acting)
        reward, duration = (np.where(acting, column[:count], 0.0) for column in (new.reward, new.duration))
        terminated, truncated = acting & new.terminated[:count], acting & (new.truncated | cut)[:count] | lost
        outcome = reward, np.where(acting[:, None], following[:count], observation), terminated, truncated, duration
        info = dict(zip(self._keys, np.where(acting, self._values(new.info)[:, :count], np.nan), strict=True))

        if self._waiting[:count][playing].all():
            if self._is_cut:
                self.reset(None)
            else:
                self._advance(choice, parameters, np.zeros(count, bool))
        shown = np.where((playing & ~self._waiting[:count])[:, None], self._shown[:count], observation)
        return Step(observation, choice, parameters, *outcome, lost=lost, info=info), shown

    def _advance(
        self, choice: np.ndarray, parameters: np.ndarray, acting: np.ndarray
    ) -> tuple[Transition, np.ndarray, np.ndarray]:
        """Step all rows. Also return the vectors that followed, and where the time limit cut an episode."""
        task, stream, is_acting = self._task, self._stream, np.zeros(self._count, bool)
        is_acting[: len(acting)] = acting
        action = decodable(choice), parameters
        if not is_acting.all():
            action = self._with_idle_rows(*action, is_acting)
        new = stream.step(task.actions.decode_batch(*action, self._count, self._bounds))
        ended = new.terminated | new.truncated
        _require_resets(new, ended)

        self._shown = following = self._vectors(new.next_observation, new.info, ended | ~is_acting & new.valid)
        restarted = ~new.valid | ended & ~stream.awaiting_reset
        if (restarted & ended).any():
            self._shown = self._vectors(stream.observation, stream.info, ~is_acting)
        self._ages += 1
        cut = is_acting & ~ended & (self._ages >= (task.time_limit or np.inf))
        self._ages[restarted], self._is_cut = 0, self._is_cut or cut.any()
        # Not every simulator can restart a single row. So after a cut, each ends its episode and waits for the others.
        self._waiting = (self._waiting | ended | cut) & (~restarted | self._is_cut)
        return new, following, cut

    def _with_idle_rows(
        self, choice: np.ndarray, parameters: np.ndarray, is_acting: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every row must be sent an action, and the simulator may check it against its mask."""
        task, layout, acting = self._task, self._task.actions, np.flatnonzero(is_acting)
        choice = layout.checked_choices(choice, (len(choice),))
        choices = np.zeros((self._count, len(layout.choice_sizes)), int)
        if task.masked:
            choices = first_allowed(layout, task.mask_in(self._shown), task.joint_mask)
        numbers = np.zeros((self._count, parameters.shape[1]))
        choices[acting], numbers[acting] = choice[acting], parameters[acting]
        return choices, numbers

    def _vectors(self, observation: Any, info: dict[str, Any], is_idle: np.ndarray) -> np.ndarray:
        """No action follows where a row `is_idle`, so it needs neither a mask nor bounds."""
        task, masks = self._task, self._simulator.masks(observation, info)
        if task.masked:
            masks = np.full(self._count, None) if masks is None else masks
            masks = checked_masks(task.actions, masks, task.joint_mask, is_idle)
        elif masks is not None:
            raise UsageError("An action mask came, but none came from the first reset. Give one from every reset too.")
        if task.action_bounds:
            for row, given in enumerate(info.get(BOUNDS_KEY, [None] * self._count)):
                last = self._bounds[row] if is_idle[row] else None
                self._bounds[row] = task.action_bounds.read({BOUNDS_KEY: given}, last)
        elif BOUNDS_KEY in info and not task.ignores_bounds:
            raise UsageError(f'info["{BOUNDS_KEY}"] came, but not from the first reset. Give it from every reset too.')
        return task.flatten_batch(self._count, observation, masks, self._bounds)

    def _values(self, info: dict[str, Any]) -> np.ndarray:
        """NaN stands for a key that did not come, so a logged one that is NaN becomes infinite."""
        self.info_keys.update(key for key in info if not (str(key)[:1] == "_" and key[1:] in info))
        columns = np.full((len(self._keys), self._count), np.nan)
        for column, key in zip(columns, self._keys, strict=True):
            if key in info:
                given = info.get(f"_{key}", slice(None))
                try:
                    values = np.asarray(info[key][given], float).reshape(-1)
                    column[given] = values if key in INFO_KEYS else np.where(np.isnan(values), np.inf, values)
                except (TypeError, ValueError, LookupError):
                    raise UsageError(
                        f"The batch gave {info[key]!r:.200} as its {key}. Give one number a row."
                    ) from None
        return columns


def _require_resets(step: Transition, ended: np.ndarray) -> None:
    """Under NEXT_STEP, the step after an episode's last is its reset."""
    said = 'The batch\'s metadata["autoreset_mode"] is NEXT_STEP, but the step after the end of an episode'
    if (ended & ~step.valid).any():
        raise UsageError(f"{said} ended it again. Restart the row in that step, or correct the mode.")
    if step.reward[~step.valid].any():
        warnings.warn(
            f"{said} paid a reward, which is ignored. If that step was no reset, correct the mode.", stacklevel=1
        )
