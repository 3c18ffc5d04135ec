"""Several copies of an environment, stepped together, and started again if they fail."""

import contextlib
import functools
import multiprocessing
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from wrappers.actions.layout import checked_numbers, decodable
from wrappers.envs.batch import EnvBatch, Step
from wrappers.envs.hosts import Local, Worker, close_all
from wrappers.envs.pace import Pace
from wrappers.envs.shard import NONE, Failures, Shard, board_type
from wrappers.envs.supervisor import SCARCE, SECONDS_TO_CLOSE_A_FAILED_COPY, Supervisor
from wrappers.envs.surroundings import CallersGenerators
from wrappers.envs.task import Task
from wrappers.envs.view import ScriptView
from wrappers.errors import UsageError


class Copies(EnvBatch):
    """Up to `size` of the views that `build(number)` makes, opened when first needed. They report `keys` of `info`.

    Copy i is in the `Shard` of host i % width. The hosts are `num_workers` workers, or else this process alone, until
    a `pace` finds that forks of it should take over some of the copies as they are.
    """

    seeds_each_copy = True

    def __init__(
        self,
        build: Callable[[int], ScriptView],
        task: Task,
        keys: Sequence[str],
        size: int,
        num_workers: int,
        supervisor: Supervisor,
        pace: Pace | None = None,
    ) -> None:
        self._layout, self._keys, self._size, self._num_workers = task.actions, keys, size, min(num_workers, size)
        self._supervisor, self._pace, self._generators = supervisor, pace, CallersGenerators()
        self._shard, self._type = functools.partial(Shard, build, task, len(keys)), board_type(task, len(keys))
        self._resting = np.array([0, False, False, 1, *[np.nan] * len(keys)])[:, None]  # the outcome of no step
        self.hosts: list[Local | Worker] = []
        self._numbers: list[int] = []
        self._width, self._forked = self._num_workers or 1, list[Shard]()
        self._make_board(is_shared=num_workers > 0)

    def open(self, count: int) -> None:
        if not (new := range(len(self._numbers), count)):
            return
        self._numbers += [self._supervisor.take_number() for _ in new]
        seeds = {index: (self._numbers[index], random.getrandbits(32)) for index in new}
        with self._generators, self._pace.opening() if self._pace else contextlib.nullcontext():
            first = len(self.hosts)
            for place in range(first, min(count, self._width)):
                self.hosts.append(self._start(place))
            for host in self.hosts[first:]:
                host.receive(self._supervisor.build_timeout)
            failures = self._ask("open", seeds, self._supervisor.build_timeout)
        if failures:
            if not isinstance(error := failures[min(failures)], UsageError):
                error.add_note(SCARCE.format(self._numbers[min(failures)]))
            raise error

    def reset(self, seed: int, count: int, group_size: int = 1, numbered: bool = False) -> None:
        self.open(count)
        self._seeds = np.random.default_rng([seed, 2])  # for copies that are started again, or leave their groups
        self._board["episodes_left"], self._may_rest, self._is_numbered = 0, True, numbered
        self._use_rows(count)
        self._rows["seed"] = seed + np.arange(count) // group_size
        self._rows["luck"] = seed + count + np.arange(count) if numbered else NONE
        with self._generators:
            self._restart(self._ask("reset", dict.fromkeys(range(count)), self._supervisor.step_timeout))
        self.observation, self._rows["seed"] = self._rows["first"].copy(), NONE

    def part_ways(self, indices: np.ndarray) -> None:
        if len(indices):
            self._rows["seed"][indices] = self._seeds.integers(2**31, size=len(indices))

    def step(self, choice: np.ndarray, parameters: np.ndarray, episodes_left: np.ndarray | None = None) -> Step:
        observation, count = self.observation, len(self.observation)
        if self._may_rest or episodes_left is not None:
            self._rows["episodes_left"] = 2 if episodes_left is None else episodes_left
            self._may_rest = episodes_left is not None
        with self._generators:
            failures, failed_resets = self._step_hosts(choice, parameters)
            restarted = self._restart(failures | failed_resets) if failures or failed_resets else ()
        rows, outcome, following = self._rows, self._outcome.copy(), self._following.copy()
        lost = np.zeros(count, bool)
        if restarted or self._may_rest:
            lost[[index for index in restarted if index not in failed_resets]] = True
            idle = lost | (rows["episodes_left"] == 0)
            outcome[:, idle], following[idle] = self._resting, observation[idle]
            outcome[2, lost], outcome[3, lost] = True, 0
        terminated, truncated = outcome[1].astype(bool), outcome[2].astype(bool)
        self.observation = following.copy()
        if 1 in (ended := terminated | truncated).tobytes():
            begun = (ended & (rows["episodes_left"] > 1) | lost if self._may_rest else ended).nonzero()[0]
            self.observation[begun], rows["seed"][begun] = rows["first"][begun], NONE
            if self._is_numbered:
                rows["luck"][ended & ~lost] += count
        info = {key: outcome[place] for place, key in enumerate(self._keys, 4)}
        transition = outcome[0], following, terminated, truncated, outcome[3]
        return Step(observation, choice, parameters, *transition, lost=lost, info=info)

    def close(self, keep: int = 0) -> None:
        hosts, numbers = self.hosts[keep:], self._numbers[keep:]
        others = [index for index in range(keep, len(self._numbers)) if index % self._width < keep]
        del self.hosts[keep:], self._numbers[keep:]
        self._supervisor.release(numbers)
        with self._generators:
            close_all(hosts)
            for error in self._ask("close", dict.fromkeys(others), self._supervisor.build_timeout).values():
                raise error
        if not keep:
            self._width, self._forked = self._num_workers or 1, []

    def _make_board(self, is_shared: bool) -> None:
        size = self._size * self._type.itemsize
        self._memory = multiprocessing.RawArray("B", size) if is_shared else bytearray(size)
        self._board = np.frombuffer(self._memory, self._type)

    def _use_rows(self, count: int) -> None:
        self._rows = rows = self._board[:count]
        self._outcome, self._following = rows["outcome"].T, rows["following"]

    def _start(self, place: int, shard: Callable[..., Shard] | None = None) -> Local | Worker:
        if not (self._num_workers or place):
            return Local(functools.partial(shard or self._shard, self._memory, self._supervisor.taken))
        numbers = self._numbers[place :: self._width]
        name = f"copy {numbers[0]}" + f" and {len(numbers) - 1} more" * (len(numbers) > 1)
        progress, method = self._board["calls"][place :: self._width].sum, None if self._num_workers else "fork"
        return Worker(shard or self._shard, name, self._supervisor.give_up, (self._memory,), progress, method)

    def _ask(self, method: str, copies: Mapping[int, Any], seconds: float | None) -> Failures:
        """Call a method of each shard that has some of these copies, with its part of them."""
        parts, failures = dict[int, dict[int, Any]](), Failures()
        for index, value in copies.items():
            parts.setdefault(index % self._width, {})[index] = value
        for place, part in parts.items():
            self.hosts[place].send(method, part)
        for place, part in sorted(parts.items()):
            try:
                failures |= self.hosts[place].receive(seconds) or {}
            except Exception as error:
                failures[min(part)] = error
        return failures

    def _step_hosts(self, choice: np.ndarray, parameters: np.ndarray) -> tuple[Failures, Failures]:
        """Where a step failed, and where the reset after one did."""
        count, hosts = len(self._rows), self.hosts
        pace = self._pace if count == self._size else None
        if pace and pace.processes:
            self._spread(pace.processes)
        if self._width == 1 and isinstance(hosts[0], Local):
            if pace:
                return pace.watch(hosts[0].env, (choice, parameters))
            return hosts[0].env.step((choice, parameters))
        self._rows["choice"] = self._layout.checked_choices(decodable(choice), (count,))
        self._rows["parameters"] = checked_numbers(parameters, (count, self._layout.num_parameters))
        for host in hosts[:count]:
            host.send("step")
        failures, failed_resets = Failures(), Failures()
        for place, host in enumerate(hosts[:count]):
            try:
                in_steps, in_resets = host.receive(self._supervisor.step_timeout)
            except Exception as error:
                in_steps, in_resets = {place: error}, {}
            failures |= in_steps
            failed_resets |= in_resets
        return failures, failed_resets

    def _spread(self, width: int) -> None:
        """This process keeps a share of its copies. Forks of it go on with the others, from where those are."""
        board, shard = self._board, self.hosts[0].env  # type: ignore[union-attr]
        self._make_board(is_shared=True)
        self._board[:], self._width, self._pace = board, width, None
        self._use_rows(self._size)
        # Kept until the forks have closed their copies, as dropping one could remove its files.
        self._forked = [shard.part(range(place, self._size, width)) for place in range(width)]
        self.hosts.clear()
        for place, part in enumerate(self._forked):
            self.hosts.append(self._start(place, part.attach))
        for host in self.hosts:
            host.receive()

    def _restart(self, failures: Failures) -> list[int]:
        """Replace the copies that failed, and those whose worker did. Returns all that are in a new episode."""
        restarted = set[int]()

        def start_again(index: int) -> None:
            host, indices = self.hosts[place := index % self._width], [index]
            neighbours = range(place, len(self._numbers), self._width)
            if isinstance(host, Worker) and (host.is_busy or len(neighbours) == 1):  # it may start once in a process
                close_all([host], SECONDS_TO_CLOSE_A_FAILED_COPY)
                self.hosts[place], indices = self._start(place), list(neighbours)
                self.hosts[place].receive(self._supervisor.build_timeout)
            seeds = {each: (self._numbers[each], int(self._seeds.integers(2**31))) for each in indices}
            self._board["seed"][indices] = [seed for _, seed in seeds.values()]
            restarted.update(indices)
            failed = self._ask("open", seeds, self._supervisor.build_timeout)
            for error in (failed or self._ask("reset", seeds, self._supervisor.step_timeout)).values():
                raise error

        for index, error in sorted(failures.items()):
            if index not in restarted:
                self._supervisor.restart(self._numbers[index], error, functools.partial(start_again, index))
        return [index for index in restarted if index < len(self._rows)]
