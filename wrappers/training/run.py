"""One training run: its environments, counters, clock and files."""

import contextlib
import dataclasses
import json
import shlex
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import numpy as np
import torch

from wrappers.errors import UsageError
from wrappers.training import folder
from wrappers.training.checkpoint import Checkpoints, Stateful, read_checkpoint
from wrappers.training.curves import save_curves
from wrappers.training.environments import Environments, Step, is_compiled, read_task
from wrappers.training.evaluation import Score, evaluate
from wrappers.training.log import Log, require_finite, say
from wrappers.training.randomness import random_states, seed_all, set_random_states, streams_kept
from wrappers.training.ranges import check_ranges
from wrappers.training.settings import RunArgs, preset_settings
from wrappers.training.signals import Signals
from wrappers.training.sizes import check_sizes, is_out_of_memory, limit_networks
from wrappers.training.task import BatchPolicy
from wrappers.training.tracking import Tracker
from wrappers.training.video import Camera

_TRAINING, _VALIDATION, _EVALUATION = range(3)  # each has its own episodes
_COUNTERS = ("global_step", "episodes", "updates", "notes", "_stopped")
_COMPILED_EVALUATION_COPIES = 1000


def multiples_passed(before: int, after: int, frequency: int, start: int = 0) -> int:
    """How many multiples of `frequency` above `start` a counter reached in going from `before` to `after`.

    >>> multiples_passed(64, 128, frequency=10), multiples_passed(64, 128, frequency=10, start=100)
    (6, 2)
    """
    return max(after // frequency - max(before, start) // frequency, 0)


class Run:
    """Everything around an algorithm. The script owns the loop and calls these in order:

    1. `with Run(args) as run` checks the settings and builds the environments. It writes nothing.
    2. `run.start(**parts)` creates the run folder, or restores the parts from a saved one.
    3. `while run.running()`: `run.step`, `run.log` and `run.validate`. The script counts `run.updates`.
    4. `run.finish(policy)` scores the final policy and returns the summary.

    `run.notes` holds JSON values of the script's, which go into checkpoints and the summary.
    """

    def __init__(self, args: RunArgs) -> None:
        check_ranges(args)
        if args.stop_return is not None and args.eval_frequency == 0:
            raise UsageError("--stop-return needs validations. Set --eval-frequency above 0, or --stop-return None.")
        self.args = args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.global_step = self.episodes = self.updates = 0
        self.notes: dict[str, Any] = {}
        self._previous_step, self._stopped, self._acted = 0, False, False
        self._training = self._logging = False  # a run that was killed in its final evaluation only logs
        self._tracker, self._signals = Tracker(), Signals()

        if saved_run := args.resume or args.evaluate:
            self.folder = Path(saved_run).expanduser()
        else:
            self.folder = folder.new_folder_path(args.run_dir, args.exp_name or args.algorithm, args.env_id, args.seed)
        self._folder_existed = self.folder.exists()

        # Once glibc has freed a block this large, it recycles smaller ones (mallopt(3), M_MMAP_THRESHOLD). Until then
        # it returns each update's temporaries to the system, and faulting them in again can take a third of a run.
        torch.empty(30 * 2**20, dtype=torch.uint8)
        seed_all(args.seed, self.device)
        self.task = read_task(args)
        check_sizes(args, self.task, self.device)
        with contextlib.ExitStack() as cleanup:
            self._build_environments(cleanup)
            if args.resume:  # after the workers, which would inherit the lock
                cleanup.enter_context(folder.reopened(self.folder))
            self._saved = self._read_saved() if saved_run else None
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
                self._tracker.close(exit_code=int(error is not None))
        if error is None:
            self._signals.deliver()
        elif self._logging and self._checkpoints.global_step is not None:
            with contextlib.suppress(OSError):  # Ctrl-C also ends whatever the output was piped to
                command = f"--resume {shlex.quote(str(self.folder))}"
                say(f"Stopped. The checkpoint holds step {self._checkpoints.global_step:,}; continue with {command}")
        elif self._logging and not self.args.resume:
            folder.discard_if_blank(self.folder, keep_folder=self._folder_existed)
        if is_out_of_memory(error):
            raise UsageError(f"Out of memory ({error!s:.200}). Lower the batch size, widths or --num-envs.") from error

    @property
    def seconds(self) -> float:
        """Training time so far, without start-up, videos, or evaluation that only reports."""
        return time.perf_counter() - self._clock_start

    def start(self, **parts: Stateful) -> None:
        """Begin, once the script has made its own checks. `parts` is what checkpoints hold."""
        args = self.args
        self._network_limit.remove()
        self._checkpoints = Checkpoints(self.folder, args, self.task, parts)
        progress = self._restore(self._saved) if self._saved else {}
        self._saved = None
        self._introduce()

        self._training = not args.evaluate and self._unfinished()
        if self._training or (args.resume and not (self.folder / folder.SUMMARY).exists()):
            self._open_log(progress.get("row"))
        elif args.resume:
            say("This run has finished. To extend it, raise --total-timesteps and set --stop-return None.")
        if self._training:
            self._log.write()
            self.envs.reset(self._seed(_TRAINING))
        if progress:
            set_random_states(progress, self.device)
        self._signals.hold()
        if not self._training:
            self._signals.release()
        self._clock_start = time.perf_counter() - self._checkpoints.seconds

    def running(self) -> bool:
        """Whether to take another step. Between steps is also when the run writes, saves, and obeys Ctrl-C."""
        if not (self._training and self._unfinished()):
            return False
        seconds = self.seconds
        self._log.show(self.global_step, seconds)
        row_due = bool(self.passed(self.args.log_frequency)) or "eval/return" in self._log.metrics
        signalled = self._signals.pending is not None
        save_due = self.global_step > 0 and (signalled or self._checkpoints.due(seconds, row_due))
        if row_due or save_due:
            self._end_row(seconds)
            self._log.write()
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
            _locate(error, f"In training, at step {self.global_step + self.envs.num_envs:,}")
            raise
        self.advance(self.envs.num_envs)
        self.episodes += len(episodes.returns)
        self._acted = True
        self._log.add_episodes(episodes, self.global_step)
        return step

    def advance(self, steps: int) -> None:
        """Count steps without acting. Offline training calls this in place of `step`."""
        self._previous_step, self.global_step = self.global_step, self.global_step + steps

    def passed(self, frequency: int, start: int = 0) -> int:
        """How many multiples of `frequency` above `start` the last step took `global_step` past."""
        return multiples_passed(self._previous_step, self.global_step, frequency, start)

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Each metric's latest value goes into the next row. Tensors may stay on the device."""
        if self.device.type == "cpu":  # a GPU would have to be waited for
            require_finite(metrics, self.global_step)
        if self._training:
            self._log.metrics.update(metrics)

    def validate(self, policy: BatchPolicy) -> None:
        """Score the current policy if that is due, and stop the run if it has reached `stop_return`."""
        args = self.args
        if not (args.eval_frequency and self.passed(args.eval_frequency) and self._unfinished()):
            return
        if self._acted and not self.episodes:  # a validation might never end either
            say(f"step {self.global_step:>9,}  no episode has ended; if none ever does, set --max-episode-steps")
            return
        began = time.perf_counter()
        with contextlib.suppress(_Abandoned):
            result = self._evaluate(policy, args.validation_episodes, _VALIDATION)
            self.log(result.metrics() | {"eval/seconds": time.perf_counter() - began})
            if args.stop_return is not None:
                self._stopped, began = result.mean_return >= args.stop_return, time.perf_counter()
            ending = f"; that reaches --stop-return {args.stop_return}" * self._stopped
            say(f"step {self.global_step:>9,}  {began - self._clock_start:5.0f} s  validation {result}{ending}")
            before, after = ((step // args.eval_frequency) for step in (self._previous_step, self.global_step))
            if after.bit_length() > before.bit_length() and not self._stopped:  # the 1st, 2nd, 4th, 8th and so on
                self._film(policy, _VALIDATION)
        self._clock_start += time.perf_counter() - began

    def finish(self, policy: BatchPolicy) -> dict[str, Any]:
        """Score the final policy on fresh episodes, write the run's last files and return its summary."""
        args, seconds = self.args, self.seconds if self._training else self._checkpoints.seconds
        if self._logging:
            self._log.show(self.global_step, np.inf)
            self._log.close()
        if self._training:  # first, so that nothing in the evaluation can cost the training
            self._end_row(seconds)
            self._save(seconds)
        self._signals.release()

        result = self._evaluate(policy, args.eval_episodes, _EVALUATION)
        summary = {
            "global_step": self.global_step,
            "updates": self.updates,
            "seconds": seconds,
            "eval_return": result.mean_return,
            "eval_success": result.success,
            "eval_episodes": result.episodes,
            **_plain(self.notes),
        }
        if self._logging:
            self._log.write(**result.metrics())
        if not args.evaluate:
            folder.write_json(self.folder / folder.SUMMARY, summary)
            save_curves(self.folder, f"{args.algorithm} on {args.env_id}, seed {args.seed}")
        if clip := self._film(policy, _EVALUATION):
            say(f"Video: {clip}")
        self._tracker.log_summary(summary)
        if args.wandb_checkpoint:
            self._tracker.log_checkpoint(self.folder / folder.CHECKPOINT)
        say(
            f"Final policy: {result} over {result.episodes:,} fresh episodes, "
            f"after {self.global_step:,} steps and {seconds:.0f} s of training."
        )
        return summary

    def _build_environments(self, cleanup: contextlib.ExitStack) -> None:
        """All are built now, so that any worker processes fork before CUDA and W&B start their threads."""
        args, self._camera = self.args, None

        def build(copies: int, training: bool = False) -> Environments:
            return cleanup.enter_context(contextlib.closing(Environments(args, self.task, copies, training)))

        self.envs = build(args.num_envs, training=True)
        with streams_kept(torch.device("cpu")):
            sizes = {self._copies(args.validation_episodes), self._copies(args.eval_episodes)}
            self._eval_envs = {copies: build(copies) for copies in sizes}
            if args.capture_video:
                self._camera = cleanup.enter_context(contextlib.closing(Camera(args, self.task, self.device)))

    def _read_saved(self) -> dict[str, Any] | None:
        if self.args.resume and folder.never_saved(self.folder):
            return None
        checkpoint = read_checkpoint(self.folder, self.args.algorithm)
        if checkpoint["task"] != self.task.to_data():
            raise UsageError(
                f"{self.args.env_id} has other spaces than when {self.folder} was trained. "
                "Go back to that environment and its --env-kwargs, or start a new run."
            )
        return checkpoint

    def _introduce(self) -> None:
        args, shape = self.args, self.task.image_shape
        preset = "general" if args.preset == "default" and not preset_settings(args) else args.preset
        seen = "{} × {} × {} images".format(*shape) if shape else f"{self.task.observation_size} numbers"
        say(f"{args.algorithm} on {args.env_id}: device {self.device}, preset {preset}, seed {args.seed}")
        say(self.task.actions.describe())
        say(f"Observations: {seen}" + ", the action mask included" * self.task.masked)
        say(f"Run folder: {self.folder}" + f", from step {self.global_step:,}" * bool(args.resume))

    def _open_log(self, unwritten: dict[str, float] | None) -> None:
        """Start tracking first: if that is refused, the folder is as it was."""
        args = self.args
        config = folder.run_config(args.algorithm, dataclasses.asdict(args))
        earlier = folder.read_config(self.folder, args.algorithm) if args.resume else {}
        address = self._tracker.start(args, self.folder.name, config, earlier) if args.track else earlier.get("wandb")
        if args.resume:
            last_row = folder.rewind(self.folder, self.global_step)
            unwritten = unwritten if last_row < self.global_step else None
        else:
            self._cleanup.enter_context(folder.created(self.folder))
        self._logging = True
        folder.write_json(self.folder / folder.CONFIG, config | ({"wandb": address} if address else {}))
        self._log = Log(self.folder, self._tracker, self.global_step, args.total_timesteps)
        self._log.row = unwritten
        self._cleanup.callback(self._log.close)

    def _unfinished(self) -> bool:
        return self.global_step < self.args.total_timesteps and not self._stopped

    def _seed(self, purpose: int) -> int:
        """Copy i is seeded with this plus i, so neighbouring run seeds must land far apart."""
        return int(np.random.SeedSequence([self.args.seed, purpose, self.global_step]).generate_state(1)[0] // 2)

    def _copies(self, episodes: int) -> int:
        return min(episodes, _COMPILED_EVALUATION_COPIES if is_compiled(self.args) else self.args.num_envs)

    def _evaluate(self, policy: BatchPolicy, episodes: int, purpose: int) -> Score:
        envs, seed = self._eval_envs[self._copies(episodes)], self._seed(purpose)
        try:
            with streams_kept(self.device, seed):
                return evaluate(policy, envs, episodes, seed, self.device, self._abandon_if_signalled)
        except Exception as error:
            _locate(error, f"In evaluation, after step {self.global_step:,}")
            raise

    def _film(self, policy: BatchPolicy, purpose: int) -> Path | None:
        if not self._camera:
            return None
        seed = self._seed(purpose)
        path = folder.video_path(self.folder, self.global_step, self.args.seed if self.args.evaluate else None)
        try:
            with streams_kept(self.device, seed):
                self._camera.record(policy, seed, path, self._abandon_if_signalled)
        except Exception as error:  # a picture is not worth a run
            warnings.warn(f"Could not record {path}: {error!r:.300}", stacklevel=1)
            return None
        self._tracker.log_video(path, self.global_step)
        return path

    def _abandon_if_signalled(self) -> None:
        if self._signals.pending is not None:
            raise _Abandoned

    def _end_row(self, seconds: float) -> None:
        self._log.end_row(self.global_step, seconds, {"charts/episodes": self.episodes, "charts/updates": self.updates})

    def _save(self, seconds: float) -> None:
        self._tracker.flush()  # a resumed run does not send the rows before its checkpoint again
        progress = _plain({name.lstrip("_"): getattr(self, name) for name in _COUNTERS})
        self._checkpoints.save(progress | {"seconds": seconds, "row": self._log.row, **random_states(self.device)})

    def _restore(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Continue from a checkpoint, and return its `progress`."""
        progress = checkpoint["progress"]
        for name in _COUNTERS:
            setattr(self, name, progress[name.lstrip("_")])
        self._previous_step = self.global_step
        self._stopped &= self.args.stop_return == checkpoint["settings"]["stop_return"]
        self._checkpoints.restore(checkpoint)
        return progress


class _Abandoned(BaseException):
    """Leaves a validation, since a signal is waiting for the run to save."""


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """One NumPy scalar among a script's notes would make its checkpoint unloadable."""
    return json.loads(json.dumps(values, default=lambda value: value.tolist()))


def _locate(error: Exception, where: str) -> None:
    if isinstance(error, UsageError):  # shown without its traceback, and so without notes
        error.args = (f"{where}: {error}",)
    else:
        error.add_note(f"{where}.")
