"""The one loop over copies of an environment, which runs in this process or in a worker."""

import contextlib
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from wrappers.actions.layout import decodable
from wrappers.envs.hosts import for_the_journey
from wrappers.envs.sharing import Shared, excused
from wrappers.envs.supervisor import require_own
from wrappers.envs.surroundings import Surroundings
from wrappers.envs.task import Task
from wrappers.envs.view import ScriptView

Failures = dict[int, Exception]  # by the copy's index
NONE = -1  # as a seed, or as luck


def board_type(task: Task, num_keys: int) -> np.dtype:
    """A board is an array with one such record for each copy. Workers share it, and nothing else passes in a step."""
    observation = task.observation_dtype, (task.observation_size,)
    fields: Any = [
        ("calls", np.int64),  # of its shard when this copy last returned, by which a worker shows that it is not hung
        ("outcome", float, (4 + num_keys,)),  # as `ScriptView.take` gives it
        ("choice", np.int64, (len(task.actions.choice_sizes),)),
        ("parameters", float, (task.actions.num_parameters,)),
        *((name, np.int64) for name in ("episodes_left", "seed", "luck")),  # the last two are of the next episode
        ("following", *observation),
        ("first", *observation),
    ]
    return np.dtype(fields, align=True)


class Shard:
    """Some of a batch's copies, in `views` by their index. One that raises is reported, and the others go on.

    `bare` has the bare environment of every copy that is open in the run's process, by its number. A worker has none.
    """

    def __init__(
        self,
        build: Callable[[int], ScriptView],
        task: Task,
        num_keys: int,
        memory: Any,
        bare: dict[int, Any] | None = None,
    ) -> None:
        self._build, self._task = build, task
        self._type, self._pack = board_type(task, num_keys), struct.Struct(f"q{4 + num_keys}d").pack_into
        self.resets, self._count = 0, itertools.count(1)
        self.shared: Shared | None = None  # for `auto`
        self.views: dict[int, ScriptView] = {}
        self._surroundings: dict[int, Surroundings] = {}
        self.attach(memory, bare)

    def attach(self, memory: Any, bare: dict[int, Any] | None = None) -> "Shard":
        self._memory, self._board = memoryview(memory), np.frombuffer(memory, self._type)
        self._bare, self._in_worker = {} if bare is None else bare, bare is None
        self._following, self._left, self._calls = (
            self._board[name] for name in ("following", "episodes_left", "calls")
        )
        for index, view in self.views.items():
            view.slate = self._task.slate(self._following[index])
        if self._in_worker:
            torch.set_num_threads(1)  # a fork has none of OpenMP's threads, and would wait for them
        return self

    def part(self, indices: Collection[int]) -> "Shard":
        """A shard of these copies, as they are now."""
        vars(part := object.__new__(Shard)).update(vars(self))
        part.views = {index: self.views[index] for index in indices}
        return part

    @property
    def all_play(self) -> bool:
        return bool(self._left.all())

    def latest(self, index: int) -> bytes:
        """What a copy's last step gave."""
        return self._board["outcome"][index].tobytes() + self._following[index].tobytes()

    @excused()
    def open(self, copies: Mapping[int, tuple[int, int]]) -> Failures:
        """Build copies, each from its number and a seed for the global generators. The first failure ends that."""
        for index, (number, seed) in copies.items():
            with contextlib.suppress(Exception):  # a broken simulator may fail in closing too
                self._close([index])
            self._surroundings[index] = Surroundings(seed)
            if self._in_worker:
                torch.default_generator.manual_seed(seed)  # or every worker would draw the same
            try:
                self.views[index] = view = self._surroundings[index].call(self._build, number)
            except Exception as error:
                return {index: self._reported(index, error)}
            view.slate = self._task.slate(self._following[index])
            self._calls[index] = next(self._count)
            require_own(self._bare, number, view.unwrapped)
        return {}

    def reset(self, indices: Collection[int]) -> Failures:
        if self.shared and (self.resets + len(indices)).bit_length() > self.resets.bit_length():  # ever more rarely
            self.shared.look()
        failures, self.resets = {}, self.resets + len(indices)
        for index in indices:
            record = self._board[index]
            seed, luck = int(record["seed"]), int(record["luck"])
            reset = functools.partial(self.views[index].reset, luck=luck if seed == NONE != luck else None)
            try:
                record["first"] = self._surroundings[index].call(reset, None if seed == NONE else seed)
            except Exception as error:
                failures[index] = self._reported(index, error)
            self._calls[index] = next(self._count)
        return failures

    def step(self, action: tuple[np.ndarray, np.ndarray] | None = None) -> tuple[Failures, Failures]:
        """Step the copies that have episodes left, and reset those that go on. Returns the failures in each.

        The actions are on the board, unless this shard has every copy and is given them.
        """
        views, left, size = self.views, self._left.tolist(), self._type.itemsize
        playing = sorted(views) if all(left) else [index for index in sorted(views) if left[index]]
        choice, parameters = action or (self._board["choice"], self._board["parameters"])
        if len(playing) < len(choice):
            choice, parameters = choice[playing], parameters[playing]
        bounds = np.array([views[index].bounds for index in playing]) if self._task.bounded else None
        actions = self._task.actions.decode_each(decodable(choice), parameters, bounds) if playing else ()
        failures, going_on = {}, []
        for index, own in zip(playing, actions, strict=True):
            try:
                _, row = self._surroundings[index].call(views[index].take, own)
            except Exception as error:
                failures[index] = self._reported(index, error)
                continue
            self._pack(self._memory, index * size, next(self._count), *row)
            if (row[1] or row[2]) and left[index] > 1:
                going_on.append(index)
        return failures, self.reset(going_on) if going_on else {}

    @excused()
    def close(self, indices: Collection[int] | None = None) -> None:
        if self.shared and indices is None:
            self.shared.forget()
        self._close(list(self.views) if indices is None else indices)

    def _close(self, indices: Collection[int]) -> None:
        """Each is closed even if another raises."""
        with contextlib.ExitStack() as closing:
            for index in self.views.keys() & indices:
                closing.callback(self._surroundings[index].call, operator.methodcaller("close"), self.views.pop(index))

    def _reported(self, index: int, error: Exception) -> Exception:
        return for_the_journey(error, f"copy {index}") if self._in_worker else error
