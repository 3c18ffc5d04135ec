"""`Run`: the calls that a script's loop makes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Self, SupportsFloat

import numpy as np
import torch

from wrappers.console import say
from wrappers.envs.batch import Step
from wrappers.envs.environments import Environments
from wrappers.envs.info import logged_means
from wrappers.envs.policy import BatchPolicy
from wrappers.envs.reading import read_task
from wrappers.envs.supervisor import Supervisor
from wrappers.errors import UsageError, add_location
from wrappers.signals import Abandoned, Signals
from wrappers.training.accelerate.cuda_graphs import choose_device
from wrappers.training.accelerate.graphed import check_again, compiling, record_again
from wrappers.training.data.delay import FirstEpisodes
from wrappers.training.data.teacher import Teacher
from wrappers.training.run.best import Best
from wrappers.training.run.checkpoint import Checkpoints, Stateful
from wrappers.training.run.checks import Checks, check_frequency
from wrappers.training.run.evaluation import Score
from wrappers.training.run.evaluator import Evaluator
from wrappers.training.run.history import History
from wrappers.training.run.info_check import require_info_keys
from wrappers.training.run.lending import Lending
from wrappers.training.run.limits import Limits
from wrappers.training.run.log import introduce, require_finite
from wrappers.training.run.memory_limits import check_sizes, is_out_of_memory, limit_networks, recycle_memory
from wrappers.training.run.origin import Origin, recentre_constants, scalers_in
from wrappers.training.run.progress import Progress, as_plain_data, multiples_passed
from wrappers.training.run.record import Record
from wrappers.training.run.reward_sizes import RewardSizes
from wrappers.training.run.seeding import Purpose, random_states, seed_for, set_random_states, streams_kept
from wrappers.training.run.verdict import Verdict
from wrappers.training.run.watching import Validation, end_any_rehearsal, tell_watchers
from wrappers.training.settings.args import RunArgs, check_shared_settings

_MOST_FORCED_STEPS = 100
_LAST_CHECK = 0.99  # of a run; so that no change which a replay has missed goes unsaid
_SCALING_SHARE = 0.8  # of a run; later, learning rates are too low for a network to follow a change of scale


class Run(Progress):
    """Everything around an algorithm. The script owns the loop and calls these in order:

    1. `with Run(args) as run` checks the settings and builds the environments. It writes nothing.
    2. `run.start(**parts)` creates the run folder, or restores the parts from a saved one.
    3. `while run.running()`: `run.step`, `run.log` and `run.validate`. The script counts `run.updates`.
    4. `run.finish(policy)` scores the final policy and returns the summary.

    If the script has a setting `teacher` and it is given, `run.teacher` is that `Teacher`, and `finish` scores it too.
    Otherwise, and with `--evaluate`, it is None.

    A script that `takes_limits` learns from the rewards that `run.limits` makes, and names its policy's part `agent`.

    With `--init-from`, `start` fills the parts that are modules from the old run, which is `run.origin`. That is None
    in any other run, and once the new one has a checkpoint of its own to go on from.
    """

    def __init__(self, args: RunArgs) -> None:
        check_shared_settings(args)
        super().__init__(args)
        self.device = choose_device(args.cuda)
        self._record, self._signals = Record(args), Signals()
        self.folder = self._record.folder
        self._training = self._acted = self._has_compiled = False
        self._early_notes: dict[str, str] | None = {}  # their lines wait for the run's first ones

        recycle_memory()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._record.close)
            self._saved = saved = self._record.read_saved()
            cleanup.enter_context(streams_kept(self.device, args.seed))  # the caller gets its generators back
            self.origin = Origin(args) if args.init_from and not saved else None
            trained_on = saved["task"] if saved else self.origin.task_data if self.origin else None
            self.task = read_task(args, trained_on=trained_on)
            if saved:
                self._record.require_same_task(self.task, saved["task"])
            elif self.origin:
                self.origin.require_same_spaces(self.task)
            if self.task.fixed_rows not in (0, args.num_envs):
                self._take_rows(self.task.fixed_rows)
            check_sizes(args, self.task, self.device)
            self.teacher = Teacher(args.teacher, self.task) if args.teacher and not args.evaluate else None
            is_named = isinstance(args.baseline, str)  # a user's script may have a switch of this name
            baseline = [Teacher(str(args.baseline), self.task, "baseline")] if is_named else []
            self._rules = baseline + ([self.teacher] if self.teacher else [])
            if args.log_info and not (args.resume and saved and saved["settings"].get("log_info") == args.log_info):
                with streams_kept(self.device):
                    require_info_keys(args, self.task)
            self._best = Best(self.folder, type(args))
            self._history = History.of(saved, args)
            self._reward_sizes = RewardSizes(self._history.reward_sizes)
            self._first_episodes = None if self._history.knows_delay else FirstEpisodes(args.num_envs)
            self._supervisor = Supervisor(args.max_restarts, args.step_timeout, self._signals.is_overdue)
            self.envs = Environments(args, self.task, args.num_envs, training=True, supervisor=self._supervisor)
            cleanup.callback(self.envs.close)
            self._lending = Lending(args, self.envs, args.eval_frequency, check_frequency(args))
            self._evaluator = Evaluator(
                args, self.envs, self.device, self._signals, self._record, self._history, self._supervisor
            )
            cleanup.callback(self._evaluator.close)
            if not args.evaluate:  # now, so that a simulator that will not open costs no training
                self.envs.copies.open(args.num_envs)
            self._evaluator.open()
            if baseline and not args.evaluate:
                self._evaluator.try_rule(*baseline)
            self.limits = Limits(args.limit, self.device)
            self._checks = Checks(args, self.limits, self.teacher, self._evaluator, self._history)
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(args.num_threads)
            cleanup.enter_context(compiling(args.compile and not args.evaluate, self.device, self._compiling))
            self._network_limit = cleanup.enter_context(limit_networks())
            self._cleanup = cleanup.pop_all()

    def _take_rows(self, rows: int) -> None:
        """A batched simulator's own rows are the parallel environments, and the derived defaults follow them."""
        args = self.args
        if args.resume and self._saved:
            raise UsageError(f"The batch has {rows} rows, and had {args.num_envs}. Go back, or use --init-from.")
        self.note("num_envs", rows, f"the batched simulator has that many rows, in place of {args.num_envs}")
        derived = {name for name, value in args.derived().items() if value == getattr(args, name)}
        args.num_envs = rows
        if not args.evaluate:
            vars(args).update({name: value for name, value in args.derived().items() if name in derived})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with contextlib.closing(self._signals):
            try:
                self._cleanup.close()
            finally:
                self._record.tracker.close(exit_code=int(error is not None))
        if error is None:
            self._signals.deliver()
        elif self._record.is_open:
            self._record.after_failure(self._checkpoints.global_step)
        if is_out_of_memory(error):
            raise UsageError(f"Out of memory ({error!s:.200}). Lower the batch size, widths or --num-envs.") from error

    def start(self, **parts: Stateful) -> None:
        """Begin, once the script has made its own checks. `parts` is what checkpoints hold."""
        end_any_rehearsal()
        args, saved, self._saved = self.args, self._saved, None
        self._network_limit.remove()
        self._checkpoints = Checkpoints(self.folder, args, self.task, parts)
        self._scalers, early_notes = scalers_in(parts), self.notes
        self._checks.agent = parts.get("agent")
        if self.limits and "agent" not in parts:
            raise UsageError("--limit chooses among the policy's weights. Give them as run.start(agent=...).")
        if saved:
            self._restore_counters(saved)
            self._checkpoints.restore(saved)
            if args.resume and "checks" in saved["progress"]:
                self._checks.restore(saved["progress"]["checks"])
            # Only now, so that the script has built its parts, and their reward scale, as it did the first time.
            self.task.reward_delay = self.notes.get("reward_delay", 1)
        elif self.origin:
            self.origin.load(parts, self.task)
            self.note("init_from", args.init_from, f"its policy and scaling after {self.origin.global_step:,} steps")
            self.notes["init_from_step"] = self.origin.global_step
            self._follow_delay(self.origin.notes.get("reward_delay", 1))
        introduce(args, self.task, self.device, self.folder, self.global_step)
        self.notes |= early_notes
        for line in (self._early_notes or {}).values():
            say(line)
        self._early_notes = None

        self._training = not args.evaluate and self._unfinished()
        if self._training or (args.resume and not self._record.has_summary()):  # as after a kill in the last evaluation
            self._record.open(self.global_step, saved["progress"].get("row") if saved else None)
        elif args.resume:
            say("This run has finished. To extend it, raise --total-timesteps and set --stop-return None.")
        if self._training:
            self._record.log.write()
            if "delivered_step" in self.notes and not self._checks.kept:  # a finished run that is extended
                self.keep_as_floor()
            group_size = 1 if args.share_envs else self.notes.get("group_size", args.group_size)
            self.envs.form_groups(group_size, proven="group_size" in self.notes)
            self.envs.reset(seed_for(args.seed, Purpose.TRAINING, self.global_step))
            if self.origin:
                recentre_constants(self._scalers, self.envs.observation)
        if saved:
            set_random_states(saved["progress"], self.device)
        self._signals.hold()
        if not self._training:
            self._signals.release()
        self._set_clock(self._checkpoints.seconds)

    def play_until_choice(self, policy: BatchPolicy) -> torch.Tensor:
        """The first observations whose masks leave a choice, on which to judge how sure a saved policy is."""
        sizes = self.task.choice_sizes
        for _ in range(min(_MOST_FORCED_STEPS, self.args.total_timesteps // self.envs.num_envs // 10)):
            if (allowed := self.task.allowed(self.observation)) is None or allowed.sum() > len(allowed) * len(sizes):
                break
            self.step(*policy(self.observation))
        return self.observation

    def running(self) -> bool:
        """Whether to take another step. Between steps is also when the run writes, saves, and obeys Ctrl-C."""
        if not (self._training and self._unfinished()):
            return False
        log, seconds = self._record.log, self.seconds
        log.show(self.global_step, seconds)
        row_due = bool(self.passed(self.args.log_frequency)) or "eval/return" in log.metrics
        signalled = self._signals.pending is not None
        save_due = self.global_step > 0 and (signalled or self._checkpoints.due(seconds, row_due))
        if row_due or save_due:
            self._end_row(seconds)
            log.write()
        if save_due:
            self._save(seconds)
        if signalled:
            self._signals.deliver()
        if self._lending.is_on and self._acted:
            try:
                self.envs.reset_if_due()
            except Exception as error:
                self._save_after(error)
                raise
        return True

    @property
    def observation(self) -> torch.Tensor:
        """What to act on next: `envs.observation`, on the run's device."""
        return torch.from_numpy(self.envs.observation).to(self.device)

    def step(self, choice: np.ndarray | torch.Tensor, parameters: np.ndarray | torch.Tensor) -> Step:
        """Step every copy with canonical actions, and count the steps and episodes.

        The step's rewards are clipped to `reward_min` and `reward_max`. The logs have the true ones.
        """
        choice, parameters = (x.cpu().numpy() if isinstance(x, torch.Tensor) else x for x in (choice, parameters))
        try:
            step, episodes = self.envs.step(choice, parameters)
        except Exception as error:
            add_location(error, f"In training, at step {self.global_step + self.envs.num_envs:,}")
            self._save_after(error)
            raise
        self.advance(self.envs.num_envs)
        self.episodes += len(episodes.returns)
        self._acted = True
        self._record.log.add_episodes(episodes, self.global_step, self.envs.logged)
        self._history.add_episodes(episodes)
        self._reward_sizes.add(step.reward)
        if self.limits:
            self.limits.observe(step, self.global_step / self.args.total_timesteps)
        if self._first_episodes and (delay := self._first_episodes.add(step, self.envs.interrupted)):
            self._first_episodes, self._history.knows_delay = None, True
            self._follow_delay(delay)
        if groups := self.envs.groups:
            self.envs.follow_groups(step, self.global_step / self.args.total_timesteps)
            size = groups.size if groups.together.any() else 1
            if groups.verdict and size != self.notes.get("group_size"):
                self.note("group_size", size, groups.verdict)
        if self.global_step > _SCALING_SHARE * self.args.total_timesteps:
            for scaler in self._scalers:
                scaler.frozen = True
        if self._previous_step < _LAST_CHECK * self.args.total_timesteps <= self.global_step:
            check_again()
        if self.args.reward_min is not None or self.args.reward_max is not None:
            step = step._replace(reward=np.clip(step.reward, self.args.reward_min, self.args.reward_max))
        if self._lending.is_on and self._unfinished():
            return self._lending.after_step(step, self.global_step, self._history.longest)
        return step

    def _follow_delay(self, delay: int) -> None:
        if delay > self.task.reward_delay:
            self.note("reward_delay", delay, "the steps that a payoff waits for; the default horizons grow to reach it")
            self.task.reward_delay = delay
            record_again()

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Each metric's latest value goes into the next row. Tensors may stay on the device."""
        if self.device.type == "cpu":  # a GPU would have to be waited for
            require_finite(metrics, self.global_step)
        if self._training:
            self._record.log.metrics.update(metrics)

    def note(self, name: str, value: Any, why: str) -> None:
        """Print a value that the script derived from the task, and keep it in `notes`. The same again prints nothing.

        `run.note("gamma", 0.995, "episodes last 200 steps")` prints `gamma: 0.995 (episodes last 200 steps)`.
        """
        value = as_plain_data(value)
        if name not in self.notes or self.notes[name] != value:
            line = f"{name}: {f'{value:.6g}' if isinstance(value, float) else value} ({why})"
            if self._early_notes is None:
                say(line)
            else:
                self._early_notes[name] = line
        self.notes[name] = value

    def recent_return(self, episodes: int = 20) -> float:
        """The mean return of the last training episodes, of which up to 100 are kept. NaN until one has ended."""
        returns = self._history.recent_returns[-episodes:]
        return sum(returns) / len(returns) if returns else np.nan

    @property
    def longest_episode(self) -> int:
        """The steps of the longest training episode that has ended, or 0."""
        return self._history.longest

    @property
    def hold(self) -> float:
        """How firmly to hold the policy near its teacher, up to 1. It is 0 once the policy has surely done better."""
        return self._checks.hold

    @property
    def behind(self) -> bool:
        """Whether the policy has less return than a teacher that still holds it, as checked up to 70% of the run."""
        return self._checks.behind

    @property
    def teacher_is_over_limit(self) -> bool:
        """Whether a check has shown that beyond doubt. Such a teacher is no guide."""
        return self._checks.teacher_is_over_limit

    def keep_as_floor(self) -> None:
        """The run will deliver the part `agent` as it is now, if that then does better than the last policy."""
        self._checks.keep_floor(self.global_step)

    def validate(self, policy: BatchPolicy) -> None:
        """Score the current policy if that is due, and stop the run if it has reached `stop_return`, or is told to."""
        args = self.args
        since = self._previous_step
        if self._lending.is_on and self._acted and self.episodes:
            since = self._lending.due_since(self.global_step)
        if not self._unfinished():
            return
        if (
            (frequency := check_frequency(args))
            and self.episodes
            and multiples_passed(since, self.global_step, frequency)
        ):
            with self._scoring():  # the clock runs on, as this steers the run
                self.log(self._checks.check(policy, self.global_step))
        if not (args.eval_frequency and multiples_passed(since, self.global_step, args.eval_frequency)):
            return
        if self._acted and not self.episodes:  # a validation might never end either
            say(f"step {self.global_step:>9,}  no episode has ended; if none ever does, set --max-episode-steps")
            return
        seconds = self.seconds
        with self._scoring():
            result = self._evaluator.score(policy, Purpose.VALIDATION, self.global_step)
            self._history.add_validation(self.global_step, result)
            self.log(result.metrics() | {"eval/seconds": self.seconds - seconds})
            if args.stop_return is not None:  # the validation then steers the run, and so counts as training
                self._stopped, seconds = result.rank(args.limit) >= (0, args.stop_return), self.seconds
            ending = f"; that reaches --stop-return {args.stop_return}" * self._stopped
            found = f"{result}{result.costs(args.limit)}{result.cuts()}"
            say(f"step {self.global_step:>9,}  {seconds:5.0f} s  validation {found}{ending}")
            self._pass_on(result, seconds)
            before, after = since // args.eval_frequency, self.global_step // args.eval_frequency
            if after.bit_length() > before.bit_length() and not self._stopped:  # the 1st, 2nd, 4th, 8th and so on
                self._evaluator.film(policy, Purpose.VALIDATION, self.global_step)
        self._set_clock(seconds)

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[None]:
        """Playing between two steps of training, which a signal may end."""
        try:
            yield
        except Abandoned:
            pass
        except Exception as error:
            self._save_after(error)
            raise
        finally:
            self._lending.take_back(self.global_step)

    def finish(self, policy: BatchPolicy) -> dict[str, Any]:
        """Score the final policy on fresh episodes, write the run's last files and return its summary."""
        seconds = self.seconds if self._training else self._checkpoints.seconds
        if self._record.is_open:
            self._record.log.show(self.global_step, np.inf)
            self._record.log.close()
        if self._training:  # first, so that nothing in the evaluation can cost the training
            if wide := max((int(each.knee.count_nonzero()) for each in self._scalers), default=0):
                self.note("logarithmic_readings", wide, "they span orders of magnitude")
            self._end_row(seconds)
            self._save(seconds)
        self._signals.release()
        if self._record.is_open and (self._checks.kept or (self._training and self.limits)):
            self._set_clock(seconds)
            self.notes["delivered_step"] = self._checks.choose(policy, self.global_step)
            self.notes["check_steps"] = self._checks.steps + self._checks.choosing_steps
            self._save(seconds := self.seconds)

        result = self._evaluator.score(policy, Purpose.EVALUATION, self.global_step)
        rivals = self._evaluator.score_rivals(self._rules, result, self.global_step)
        wild = self._reward_sizes.wild_penalties()
        verdict = Verdict(self.args, result, rivals, self._history, self.global_step, self._stopped, wild)
        summary = {
            "global_step": self.global_step,
            "updates": self.updates,
            "seconds": seconds,
            **verdict.figures(),
            **{f"eval_{name}": mean for name, mean in logged_means(result.logged).items()},
            **self._best.figures,
            "restarts": self._history.restarts + self._supervisor.restarts,
            **self._counters()["notes"],
        }
        self._record.write_episodes(result, self.global_step, rivals.get("baseline") or rivals.get("teacher"))
        self._record.write_summary(summary, result.metrics())
        if clip := self._evaluator.film(policy, Purpose.EVALUATION, self.global_step):
            say(f"Video: {clip}")
        self._record.send_summary(summary)
        if summary["restarts"]:
            say(f"Restarts of a copy that failed: {summary['restarts']:,}.")
        if self._best.figures:
            say(self._best.line())
        elif self.args.keep_best and self._training:
            say("--keep-best kept nothing, as the run had no validation. The final policy is in the run folder.")
        say(verdict.lines(seconds))
        return summary | {"run_dir": str(self.folder.absolute())}

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """The clock stands still, so that a run's seconds do not depend on what is in the cache."""
        if not self._has_compiled:
            say("Compiling, which takes some seconds. Later runs of these shapes find the code in the cache.")
        seconds, self._has_compiled = self.seconds, True
        yield
        self._set_clock(seconds)

    def _pass_on(self, validation: Score, seconds: float) -> None:
        """Keep the policy if it is the best so far, and tell whoever is watching."""
        mean, rank = validation.mean_return, validation.rank(self.args.limit)
        if self.args.keep_best and self._best.is_beaten_by(rank):
            self._record.require_own_folder()
            self._best.keep(rank, self._checkpoints, self._progress(seconds))
        with streams_kept(self.device):
            self._stopped |= tell_watchers(Validation(self.global_step, mean, validation.metrics(), self.folder))

    def _save_after(self, error: Exception) -> None:
        """The environment has failed between two updates, where the parts are sound. A run that never saved is new."""
        if self._checkpoints.global_step not in (None, self.global_step) and not isinstance(error, UsageError):
            self._end_row(seconds := self.seconds)
            self._record.log.write()
            self._save(seconds)
        self._signals.deliver()

    def _end_row(self, seconds: float) -> None:
        self._record.require_own_folder()
        counts = {"charts/episodes": self.episodes, "charts/updates": self.updates}
        if self.args.max_restarts:
            counts["charts/restarts"] = self._history.restarts + self._supervisor.restarts
        self._record.log.end_row(self.global_step, seconds, counts)

    def _save(self, seconds: float) -> None:
        self._record.tracker.flush()  # a resumed run does not send the rows before its checkpoint again
        self._checkpoints.save(self._progress(seconds))

    def _progress(self, seconds: float) -> dict[str, Any]:
        self._history.reward_sizes = self._reward_sizes.to_data()
        more = {"seconds": seconds, "row": self._record.log.row, **random_states(self.device)}
        more |= {"checks": self._checks.to_data()} if self.limits or self.teacher else {}
        return self._counters() | more | {"history": self._history.to_data(self._supervisor.restarts)}
