"""`Run`: the calls that a script's loop makes."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self, SupportsFloat

import numpy as np
import torch

from wrappers.errors import UsageError, add_location
from wrappers.training.run.checkpoint import Checkpoints, Stateful
from wrappers.training.run.evaluator import Evaluator
from wrappers.training.run.log import introduce, require_finite, say
from wrappers.training.run.memory_limits import check_sizes, is_out_of_memory, limit_networks, recycle_memory
from wrappers.training.run.progress import Progress, as_plain_data
from wrappers.training.run.record import Record
from wrappers.training.run.seeding import Purpose, random_states, seed_all, seed_for, set_random_states
from wrappers.training.run.signals import Abandoned, Signals
from wrappers.training.settings.args import RunArgs, check_shared_settings
from wrappers.training.task.environments import Environments, Step, read_task
from wrappers.training.task.task import BatchPolicy


class Run(Progress):
    """Everything around an algorithm. The script owns the loop and calls these in order:

    1. `with Run(args) as run` checks the settings and builds the environments. It writes nothing.
    2. `run.start(**parts)` creates the run folder, or restores the parts from a saved one.
    3. `while run.running()`: `run.step`, `run.log` and `run.validate`. The script counts `run.updates`.
    4. `run.finish(policy)` scores the final policy and returns the summary.
    """

    def __init__(self, args: RunArgs) -> None:
        check_shared_settings(args)
        super().__init__(args)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self._record, self._signals = Record(args), Signals()
        self.folder = self._record.folder
        self._training = self._acted = False
        self._early_notes: dict[str, str] | None = {}  # their lines wait for the run's first ones

        recycle_memory()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._record.close)
            self._saved = saved = self._record.read_saved()
            seed_all(args.seed, self.device)
            self.task = read_task(args, saved_as_joint=saved is not None and saved["task"].get("joint", True))
            if saved:
                self._record.require_same_task(self.task, saved["task"])
            check_sizes(args, self.task, self.device)
            # Every environment is built now, so that any worker processes fork before W&B starts its threads.
            self.envs = Environments(args, self.task, args.num_envs, training=True)
            cleanup.callback(self.envs.close)
            self._evaluator = Evaluator(args, self.task, self.device, self._signals, self._record)
            cleanup.callback(self._evaluator.close)
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(args.num_threads)
            self._network_limit = cleanup.enter_context(limit_networks())
            self._cleanup = cleanup.pop_all()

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
        args, saved, self._saved = self.args, self._saved, None
        self._network_limit.remove()
        self._checkpoints = Checkpoints(self.folder, args, self.task, parts)
        early_notes = self.notes
        if saved:
            self._restore_counters(saved)
            self._checkpoints.restore(saved)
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
            self.envs.reset(seed_for(args.seed, Purpose.TRAINING, self.global_step))
        if saved:
            set_random_states(saved["progress"], self.device)
        self._signals.hold()
        if not self._training:
            self._signals.release()
        self._set_clock(self._checkpoints.seconds)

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
        return True

    def step(self, choice: np.ndarray, parameters: np.ndarray) -> Step:
        """Step every copy with canonical actions, and count the steps and episodes."""
        try:
            step, episodes = self.envs.step(choice, parameters)
        except Exception as error:
            add_location(error, f"In training, at step {self.global_step + self.envs.num_envs:,}")
            raise
        self.advance(self.envs.num_envs)
        self.episodes += len(episodes.returns)
        self._acted = True
        self._record.log.add_episodes(episodes, self.global_step)
        return step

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

    def validate(self, policy: BatchPolicy) -> None:
        """Score the current policy if that is due, and stop the run if it has reached `stop_return`."""
        args = self.args
        if not (args.eval_frequency and self.passed(args.eval_frequency) and self._unfinished()):
            return
        if self._acted and not self.episodes:  # a validation might never end either
            say(f"step {self.global_step:>9,}  no episode has ended; if none ever does, set --max-episode-steps")
            return
        seconds = self.seconds
        with contextlib.suppress(Abandoned):
            result = self._evaluator.score(policy, Purpose.VALIDATION, self.global_step)
            self.log(result.metrics() | {"eval/seconds": self.seconds - seconds})
            if args.stop_return is not None:  # the validation then steers the run, and so counts as training
                self._stopped, seconds = result.mean_return >= args.stop_return, self.seconds
            ending = f"; that reaches --stop-return {args.stop_return}" * self._stopped
            say(f"step {self.global_step:>9,}  {seconds:5.0f} s  validation {result}{ending}")
            before, after = ((step // args.eval_frequency) for step in (self._previous_step, self.global_step))
            if after.bit_length() > before.bit_length() and not self._stopped:  # the 1st, 2nd, 4th, 8th and so on
                self._evaluator.film(policy, Purpose.VALIDATION, self.global_step)
        self._set_clock(seconds)

    def finish(self, policy: BatchPolicy) -> dict[str, Any]:
        """Score the final policy on fresh episodes, write the run's last files and return its summary."""
        seconds = self.seconds if self._training else self._checkpoints.seconds
        if self._record.is_open:
            self._record.log.show(self.global_step, np.inf)
            self._record.log.close()
        if self._training:  # first, so that nothing in the evaluation can cost the training
            self._end_row(seconds)
            self._save(seconds)
        self._signals.release()

        result = self._evaluator.score(policy, Purpose.EVALUATION, self.global_step)
        summary = {
            "global_step": self.global_step,
            "updates": self.updates,
            "seconds": seconds,
            "eval_return": result.mean_return,
            "eval_success": result.success,
            "eval_episodes": result.episodes,
            **self._counters()["notes"],
        }
        self._record.write_summary(summary, result.metrics())
        if clip := self._evaluator.film(policy, Purpose.EVALUATION, self.global_step):
            say(f"Video: {clip}")
        self._record.send_summary(summary)
        say(
            f"Final policy: {result} over {result.episodes:,} fresh episodes, "
            f"after {self.global_step:,} steps and {seconds:.0f} s of training."
        )
        return summary

    def _end_row(self, seconds: float) -> None:
        counts = {"charts/episodes": self.episodes, "charts/updates": self.updates}
        self._record.log.end_row(self.global_step, seconds, counts)

    def _save(self, seconds: float) -> None:
        self._record.tracker.flush()  # a resumed run does not send the rows before its checkpoint again
        more = {"seconds": seconds, "row": self._record.log.row, **random_states(self.device)}
        self._checkpoints.save(self._counters() | more)
