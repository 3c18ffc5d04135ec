"""Scoring and filming a run's policy, apart from its training."""

import contextlib
import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from wrappers.console import say
from wrappers.envs.compiled import is_compiled
from wrappers.envs.environments import Environments
from wrappers.envs.policy import BatchPolicy
from wrappers.envs.reading import read_task
from wrappers.envs.supervisor import Supervisor
from wrappers.errors import UsageError, add_location
from wrappers.signals import Signals
from wrappers.training.data.teacher import Scored, Teacher
from wrappers.training.run.evaluation import Limit, Score, evaluate
from wrappers.training.run.folder import video_path
from wrappers.training.run.history import History, repeats_validation
from wrappers.training.run.info_check import require_info_keys
from wrappers.training.run.lending import shares_envs
from wrappers.training.run.record import Record
from wrappers.training.run.rivals import Constant
from wrappers.training.run.seeding import Purpose, seed_for, streams_kept
from wrappers.training.run.video import Camera
from wrappers.training.settings.args import RunArgs

_COMPILED_COPIES = 1000
_LONGEST_EPISODE = 100_000  # a registered limit can be so high that it stands for none
_SECONDS_BETWEEN_REPORTS = 15.0
_RANDOM_EPISODES, _RANDOM_STEPS, _RANDOM_SHARE = (5, 100), 2000, 0.05  # the fewest and most; then what may be spent
_CONSTANT_EPISODES, _TRIAL_STEPS = 20, 1000


class Evaluator:
    """Its random streams are its own, and so are its environments unless it is to share those of `training`.

    So looking at a policy never changes what is learned. A signal that waits for the run to save ends an evaluation
    with `Abandoned`.
    """

    def __init__(
        self,
        args: RunArgs,
        training: Environments,
        device: torch.device,
        signals: Signals,
        record: Record,
        history: History,
        supervisor: Supervisor,
    ) -> None:
        self._args, self._training, self._device, self._signals = args, training, device, signals
        self._record, self._history, self._supervisor = record, history, supervisor
        self._held_out = copy.copy(args)
        self._held_out.env_kwargs = args.env_kwargs | args.eval_env_kwargs
        self._envs: dict[tuple[int, bool], Environments] = {}
        self._camera: Camera | None = None
        self._held = contextlib.ExitStack()
        self.close = self._held.close
        if args.eval_env_kwargs:  # before any other copy is open, as this one takes the first's port
            with streams_kept(device):
                self._try_held_out()

    def open(self) -> None:
        """Open what validations will need, and try the camera."""
        args = self._args
        with streams_kept(torch.device("cpu")):
            if 0 < args.eval_frequency < args.total_timesteps and not args.evaluate:
                envs = self._envs_for(args.validation_episodes)
                envs.copies.open(min(envs.num_envs, args.validation_episodes))
            if args.capture_video:
                with self._open_camera():
                    pass

    def score(self, policy: BatchPolicy, purpose: Purpose, global_step: int) -> Score:
        args = self._args
        if purpose is Purpose.VALIDATION:
            episodes, steps = args.validation_episodes, args.eval_frequency
        else:
            episodes, steps = args.eval_episodes, global_step
            if not shares_envs(args):
                self._training.close()
        return self._play(policy, episodes, self._seed(purpose, global_step), global_step, self._limit(episodes, steps))

    def check(self, policy: BatchPolicy, episodes: int, seed: int, global_step: int) -> Score:
        """A score that steers the run, and so is never of the held-out scenarios."""
        return self._play(policy, episodes, seed, global_step, self._limit(episodes, 0), held_out=False)

    def try_rule(self, rule: Teacher) -> None:
        """Play a few episodes, so that a rule that fails does so before the training."""
        args = self._args
        episodes, seed = min(args.num_envs, args.eval_episodes), self._seed(Purpose.EVALUATION, 0)
        self._play(Scored(rule, episodes, args.max_restarts > 0), episodes, seed, 0, Limit(_TRIAL_STEPS))

    def score_rivals(self, rules: list[Teacher], final: Score, global_step: int) -> dict[str, Score]:
        """On the episodes of the final evaluation. A rival's failure must not cost the policy's score."""
        args, seed, scores = self._args, self._seed(Purpose.EVALUATION, global_step), {}

        def play(name: str, policy: BatchPolicy | None, episodes: int, limit: Limit | None, failure: str) -> None:
            limit = Limit(max(final.cut)) if final.cut else limit  # a return grows with its length
            try:
                scores[name] = self._play(policy, episodes, seed, global_step, limit)
            except Exception as error:
                cause = str(error) if isinstance(error, UsageError) else repr(error)
                warnings.warn(f"{failure} {cause:.900}", stacklevel=1)

        for rule in rules:
            policy, limit = (
                Scored(rule, args.eval_episodes, args.max_restarts > 0),
                self._limit(final.episodes, global_step),
            )
            play(rule.role, policy, args.eval_episodes, limit, f"The {rule.role} has no score.")
        episodes, failed = self._random_episodes(final, global_step), "The environment failed {}, which has no score:"
        play("random", None, episodes, self._limit(episodes, 0), failed.format("in random play"))
        if not rules and (random := scores.get("random")):  # doing nothing may never end an episode
            longest = max(self._history.longest, *(int(each.details["length"].max()) for each in (final, random)))
            episodes = episodes if is_compiled(args) else min(episodes, _CONSTANT_EPISODES)
            limit = Limit(longest, _RANDOM_STEPS * (self._training.task.has_time_limit or bool(args.max_episode_steps)))
            play("constant", Constant(self._training.task), episodes, limit, failed.format("under a constant action"))
        return scores

    def _random_episodes(self, final: Score, global_step: int) -> int:
        """As many as a small share of the run's steps pays for."""
        history, (fewest, most) = self._history, _RANDOM_EPISODES
        length = max(final.steps / final.episodes, history.steps / max(history.episodes, 1))
        affordable = max(_RANDOM_STEPS, _RANDOM_SHARE * global_step) / length
        if is_compiled(self._args):
            return min(final.episodes, _COMPILED_COPIES)
        return min(final.episodes, most, max(math.ceil(affordable), fewest))

    def film(self, policy: BatchPolicy, purpose: Purpose, global_step: int) -> Path | None:
        """Record one episode, if videos were asked for, and return the file."""
        if not self._args.capture_video:
            return None
        self._record.require_own_folder()
        args, seed = self._args, self._seed(purpose, global_step)
        path = video_path(self._record.folder, global_step, args.seed if args.evaluate else None)
        try:
            with streams_kept(self._device, seed), self._open_camera() as camera:
                camera.record(policy, seed, path, self._signals.abandon_if_pending)
        except Exception as error:  # a picture is not worth a run
            warnings.warn(f"Could not record {path}: {error!r:.300}", stacklevel=1)
            return None
        self._record.tracker.log_video(path, global_step)
        return path

    def _seed(self, purpose: Purpose, global_step: int) -> int:
        args = self._args
        is_fixed = repeats_validation(args) if purpose is Purpose.VALIDATION else self._history.same_episodes
        return seed_for(
            args.seed if args.eval_seed is None else args.eval_seed, purpose, 0 if is_fixed else global_step
        )

    def _try_held_out(self) -> None:
        """The spaces must be the same, but for the bounds of the readings, which may well follow from the data."""
        task = self._training.task
        try:
            other = read_task(self._held_out, trained_on=task.to_data())
            if self._args.limit:  # or a cost that these scenarios lack would count as 0
                require_info_keys(self._held_out, other)
        except Exception as error:
            add_location(error, "With --eval-env-kwargs")
            raise
        if (other.actions.space, other.observation_size) != (task.actions.space, task.observation_size):
            raise UsageError(
                "--eval-env-kwargs gives other spaces than those of training. Change only the scenarios with it, "
                "and score another size afterwards, with --evaluate and --env-kwargs."
            )

    def _limit(self, episodes: int, training_steps: int) -> Limit | None:
        if self._args.max_episode_steps:
            return None
        if self._training.task.has_time_limit:
            return Limit(_LONGEST_EPISODE)
        return self._history.limit(episodes, training_steps)

    def _play(
        self,
        policy: BatchPolicy | None,
        episodes: int,
        seed: int,
        global_step: int,
        limit: Limit | None,
        held_out: bool = True,
    ) -> Score:
        numbered = self._history.same_episodes or bool(self._args.baseline)
        try:
            with streams_kept(self._device, seed):
                envs, each_step = self._envs_for(episodes, held_out), self._reporter(episodes)
                return evaluate(policy, envs, episodes, seed, self._device, each_step, limit, numbered)
        except Exception as error:
            add_location(error, f"In evaluation, after step {global_step:,}")
            raise

    def _reporter(self, episodes: int) -> Callable[[int], None]:
        began, reports, steps = time.monotonic(), 0, 0

        def each_step(finished: int) -> None:
            nonlocal reports, steps
            self._signals.abandon_if_pending()
            if (seconds := time.monotonic() - began) >= (reports + 1) * _SECONDS_BETWEEN_REPORTS:
                say(f"Scoring for {seconds:.0f} s: {finished:,} of {episodes:,} episodes, {steps:,} steps a copy")
                reports = 2 * reports + 1
            steps += 1

        return each_step

    def _envs_for(self, episodes: int, held_out: bool = True) -> Environments:
        held_out = held_out and bool(self._args.eval_env_kwargs)
        args = self._held_out if held_out else self._args
        if shares_envs(args):
            return self._training
        size = min(episodes, _COMPILED_COPIES) if is_compiled(args) else args.num_envs  # which open as they are needed
        if (key := (size, held_out)) not in self._envs:
            self._envs[key] = Environments(args, self._training.task, size, supervisor=self._supervisor)
            self._held.callback(self._envs[key].close)
        return self._envs[key]

    @contextlib.contextmanager
    def _open_camera(self) -> Iterator[Camera]:
        """One more copy, which stays open. Where copies are shared, it stands in for one of them for a while."""
        args, is_shared = self._held_out, shares_envs(self._args)
        with contextlib.ExitStack() as for_now:
            if self._camera is None:
                if is_shared:
                    self._training.copies.close(keep=args.num_envs - 1)
                    for_now.callback(setattr, self, "_camera", None)
                held, number = for_now if is_shared else self._held, self._supervisor.take_number()
                held.callback(self._supervisor.release, [number])
                self._camera = Camera(args, self._training.task, self._device, number)
                held.callback(self._camera.close)
            yield self._camera
