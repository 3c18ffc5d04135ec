"""Copies of an environment as the scripts drive them: observation vectors in, canonical actions out."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from wrappers.envs.batch import INFO_KEYS, EnvBatch, Step
from wrappers.envs.batched import Batched, Rows
from wrappers.envs.compiled import CompiledBatch, is_compiled
from wrappers.envs.copies import Copies
from wrappers.envs.groups import Groups
from wrappers.envs.info import InfoTotals, require_finite_costs
from wrappers.envs.make import find_spec
from wrappers.envs.pace import Pace, may_fork
from wrappers.envs.real import is_atari
from wrappers.envs.recipe import Recipe
from wrappers.envs.settings import EnvSettings, workers_asked_for
from wrappers.envs.supervisor import Supervisor
from wrappers.envs.task import Task
from wrappers.envs.view import ScriptView
from wrappers.errors import UsageError

_MAX_WORKERS = 512


class Episodes(NamedTuple):
    """Finished episodes, one entry each. `successes` is NaN where the environment did not say."""

    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray


_NO_EPISODES = Episodes(np.zeros(0), np.zeros(0, np.int64), np.zeros(0))


class Environments:
    """Copies of the task that restart by themselves, so that every step of every copy is a true transition.

    In `training` on Atari, a `Step` has the reward's sign and ends at a lost life. `Episodes` stay whole and true.
    `interrupted` [N] says where the last step truncated an episode for the run's own reasons, and not the task's.
    `logged` has a row of `InfoTotals` for each of the episodes that last ended.
    """

    def __init__(
        self, args: EnvSettings, task: Task, num_envs: int, training: bool = False, supervisor: Supervisor | None = None
    ) -> None:
        self.task, self.num_envs, self.logged_keys = task, num_envs, args.log_info
        self.interrupted, self._costs = np.zeros(num_envs, bool), list(args.limit)
        self._trains_on_atari = training and is_atari(find_spec(args.env_id).id)
        self._next_seed: int | None = None
        self._ranges = task.ranges if training and task.ranges.places else None
        self.copies: EnvBatch
        self.groups: Groups | None = None
        if is_compiled(args):
            self.copies = CompiledBatch(args, task, num_envs)
            self.reset(seed=0)  # compile now, before anything is timed
            self.copies.step(*self.random_actions())
            return
        keys, recipe, supervisor = (*INFO_KEYS, *args.log_info), Recipe(vars(args)), supervisor or Supervisor()
        workers = workers_asked_for(args.vectorization, args.num_workers, num_envs)
        if task.is_batched:
            rows = functools.partial(Rows, recipe, task, num_envs, logged=args.log_info)
            self.copies = Batched(rows, keys, workers > 0, supervisor)
            return
        if workers > _MAX_WORKERS:
            cure = f"Keep --num-envs to {_MAX_WORKERS}, or give --num-workers."
            raise UsageError(f"--vectorization async starts a process a copy. {cure}")
        may_move = args.vectorization == "auto" and not workers and num_envs > 1 and may_fork()
        build = functools.partial(ScriptView, recipe, task, logged=args.log_info)
        pace = Pace(recipe, speaks=training) if may_move else None
        self.copies = Copies(build, task, keys, num_envs, workers, supervisor, pace)

    @property
    def observation(self) -> np.ndarray:
        """What to act on next, [N, S]."""
        self.reset_if_due()
        return self.copies.observation

    def reset(self, seed: int, count: int | None = None, numbered: bool = False) -> None:
        """Begin new episodes. With `count`, only that many copies play until the next reset.

        If `numbered`, the episode that comes n-th, counted round the copies, has the luck of `seed + n` whatever was
        done in earlier ones. Two policies then meet the same episodes.
        """
        count, self._next_seed = count or self.num_envs, None
        self.copies.reset(seed, count, self.groups.size if self.groups else 1, numbered)
        self._random = np.random.default_rng([seed, 1])  # not the stream that copy 0 gets from this seed
        self.returns, self.lengths = np.zeros(count), np.zeros(count, np.int64)  # of the episodes under way
        self.totals, self.logged = InfoTotals(count, self.logged_keys), np.zeros((0, 0))
        self._require_finite("observation", self.observation)

    def form_groups(self, size: int, proven: bool = False) -> None:
        """From the next reset, let each `size` copies share a seed. A simulator that is batched has only one."""
        if size > 1 and self.copies.seeds_each_copy:
            self.groups = Groups(self.num_envs, size, proven)

    def follow_groups(self, step: Step, progress: float) -> None:
        if self.groups and self.groups.together.any():
            self.copies.part_ways(self.groups.follow(step, progress))

    def reset_later(self, seed: int) -> None:
        """Give up the episodes under way. New ones begin when they are needed, as a reset can be slow."""
        self._next_seed = seed

    def reset_if_due(self) -> None:
        if self._next_seed is not None:
            self.reset(self._next_seed)

    def random_actions(self, random: np.random.Generator | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Uniform allowed choices for each copy, with uniform parameters in the slots they use and 0 in the rest.

        The choices are [N, C], or joint ones [N] if the task is seen so.
        """
        task, layout, count = self.task, self.task.actions, len(self.observation)
        random, sizes = random or self._random, np.array(task.choice_sizes)

        def choose(allowed: torch.Tensor) -> torch.Tensor:
            """Of each choice's allowed values, the one that draws the highest number."""
            draws, starts = np.where(allowed.numpy(), random.random(allowed.shape), -1), np.cumsum(sizes) - sizes
            is_highest = draws == np.maximum.reduceat(draws, starts, axis=1).repeat(sizes, axis=1)
            return torch.from_numpy(np.maximum.reduceat(is_highest * np.arange(sizes.sum()), starts, axis=1) - starts)

        if task.masked:
            choice = task.choose_in_turn(choose, torch.from_numpy(self.observation)).numpy()
            choice = choice[:, 0] if task.joint else choice
        elif task.joint:
            choice = random.integers(layout.num_choices, size=count)
        else:
            choice = random.integers(sizes, size=(count, len(sizes)))
        if not layout.num_parameters:
            return choice, np.empty((count, 0), np.float32)
        used = layout.columns.slots(layout.columns.split(choice) if task.joint else choice) >= 0
        return choice, (random.uniform(-1, 1, used.shape) * used).astype(np.float32)

    def step(
        self, choice: np.ndarray, parameters: np.ndarray, episodes_left: np.ndarray | None = None
    ) -> tuple[Step, Episodes]:
        """Step every copy. Also return the episodes that ended, in the order of their copies.

        Scoring says how many episodes each copy has left. One with none may rest, and its results mean nothing.
        """
        if parameters.size and 0 in np.isfinite(parameters).tobytes():
            raise UsageError("Training diverged: the policy gave a NaN or infinite action. Try lower learning rates.")
        self.reset_if_due()
        step = self.copies.step(choice, parameters, episodes_left)
        step.mask_columns = self.task.mask_columns
        self.lengths += 1
        self._require_finite("observation", step.next_observation)
        self._require_finite("reward", step.reward)
        self.returns += step.reward
        if self.logged_keys:
            self.totals.add(step.info)
            require_finite_costs(step.info, self._costs)
        self.interrupted, ended = step.lost, step.terminated | step.truncated
        episodes = self._finish(ended, step) if 1 in ended.tobytes() else _NO_EPISODES
        if self._ranges and episodes_left is None:
            self._ranges.add(step.observation)
        if self._trains_on_atari and episodes_left is None:
            step.reward, step.terminated = np.sign(step.reward), step.terminated | (step.info["life_lost"] > 0)
        return step, episodes

    def close(self) -> None:
        self.copies.close()

    def _finish(self, ended: np.ndarray, step: Step) -> Episodes:
        whole = ended & ~step.lost
        episodes = Episodes(self.returns[whole], self.lengths[whole], step.info["is_success"][whole])
        self.returns[ended], self.lengths[ended] = 0, 0
        self.logged = self.totals.of(whole) if self.logged_keys else np.zeros((len(episodes.returns), 0))
        if self.logged_keys:
            self.totals.clear(ended)
        self._require_finite("observation", self.observation)  # a reset's, before a policy is blamed for it
        return episodes

    def _require_finite(self, name: str, values: np.ndarray) -> None:
        if values.itemsize > 1 and 0 in np.isfinite(values).tobytes():  # quicker than all()
            step = self.lengths[np.argwhere(~np.isfinite(values))[0, 0]]
            raise UsageError(
                f"The environment gave a NaN or infinite {name} at {f'step {step}' if step else 'the reset'} of an "
                "episode. Correct it there, or wrap it to replace such values."
            )
