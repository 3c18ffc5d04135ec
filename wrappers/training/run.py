"""One training run: its environments, counters, clock and files."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import numpy as np
import torch
from tqdm import tqdm

from wrappers.errors import UsageError
from wrappers.training import folder
from wrappers.training.checkpoint import Stateful, read_checkpoint, restore, write_checkpoint
from wrappers.training.curves import save_curves
from wrappers.training.environments import Environments, Step, is_compiled, read_task
from wrappers.training.evaluation import Score, evaluate
from wrappers.training.log import Log
from wrappers.training.randomness import seed_all, set_torch_states, streams_kept, torch_states
from wrappers.training.ranges import check_ranges
from wrappers.training.settings import RunArgs, preset_settings
from wrappers.training.task import BatchPolicy
from wrappers.training.tracking import start_tracking

_TRAINING, _VALIDATION, _EVALUATION = range(3)  # each has its own episodes
_COUNTERS = ("global_step", "episodes", "updates", "notes", "_stopped")
_COMPILED_EVALUATION_COPIES = 1000


def multiples_passed(before: int, after: int, frequency: int, start: int = 0) -> int:
    """How many multiples of `frequency` above `start` a counter reached in going from `before` to `after`.

    >>> multiples_passed(64, 128, frequency=10), multiples_passed(64, 128, frequency=10, start=100)
    (6, 2)
    """
    return max(after // frequency - max(before, start) // frequency, 0)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """One NumPy scalar among a script's notes would make its checkpoint unloadable."""
    return json.loads(json.dumps(values, default=lambda value: value.tolist()))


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
        self._previous_step, self._stopped, self._training = 0, False, False
        self._acted = False
        self._tracker: Any = None

        if saved_run := args.resume or args.evaluate:
            self.folder = Path(saved_run).expanduser()
        else:
            self.folder = folder.new_folder_path(args.run_dir, args.algorithm, args.env_id, args.seed)
        self._folder_existed = self.folder.exists()
        self._checkpoint = read_checkpoint(self.folder, args.algorithm) if saved_run else None

        seed_all(args.seed, self.device)
        self.task = read_task(args)
        if self._checkpoint and self._checkpoint["task"] != self.task.to_data():
            raise UsageError(
                f"{args.env_id} has other spaces than when {self.folder} was trained. "
                "Go back to that environment and its --env-kwargs, or start a new run."
            )
        with contextlib.ExitStack() as cleanup:

            def build(copies: int, training: bool = False) -> Environments:
                return cleanup.enter_context(contextlib.closing(Environments(args, self.task, copies, training)))

            # All are built now, so that any worker processes fork before CUDA and W&B start their threads.
            self.envs = build(args.num_envs, training=True)
            sizes = {self._copies(args.validation_episodes), self._copies(args.eval_episodes)}
            self._eval_envs = {copies: build(copies) for copies in sizes}
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(args.num_threads)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._cleanup.close()
        if self._tracker:
            self._tracker.finish(exit_code=int(kind is not None))
        if kind is None or not hasattr(self, "_log"):
            return
        if not (self.folder / folder.CHECKPOINT).exists():
            folder.discard_if_blank(self.folder, keep_folder=self._folder_existed)
        elif kind is KeyboardInterrupt:
            print(f"Interrupted. Continue from the last checkpoint with --resume {self.folder}")

    @property
    def seconds(self) -> float:
        """Training time so far, without start-up or evaluation that only reports."""
        return time.perf_counter() - self._clock_start

    def start(self, **parts: Stateful) -> None:
        """Begin, once the script has made its own checks. `parts` is what checkpoints hold."""
        args, self._parts = self.args, parts
        seconds = self._restore(self._checkpoint) if self._checkpoint else 0.0
        self._checkpoint = None
        preset = "general" if args.preset == "default" and not preset_settings(args) else args.preset
        print(f"{args.algorithm} on {args.env_id}: device {self.device}, preset {preset}, seed {args.seed}")
        print(self.task.actions.describe())
        shape = self.task.image_shape
        seen = "{} × {} × {} images".format(*shape) if shape else f"{self.task.observation_size} numbers"
        print(f"Observations: {seen}" + ", the action mask included" * self.task.masked)
        print(f"Run folder: {self.folder}", flush=True)

        self._training = not args.evaluate and self._unfinished()
        if self._training:
            config = folder.run_config(args.algorithm, dataclasses.asdict(args))
            if args.track:
                self._tracker = start_tracking(args, self.folder.name, config)
            if args.resume:
                folder.rewind(self.folder, self.global_step)
            else:
                folder.create_folder(self.folder)
            folder.write_json(self.folder / folder.CONFIG, config)
            self._log = Log(self.folder, self._tracker, self.global_step, args.total_timesteps)
            self._cleanup.callback(self._log.close)
            self.envs.reset(self._seed(_TRAINING))
        elif args.resume:
            print("This run has finished. To extend it, raise --total-timesteps and set --stop-return None.")
        self._clock_start, self._saved_at = time.perf_counter() - seconds, seconds

    def running(self) -> bool:
        """Whether to take another step. Between steps is also when metrics and checkpoints are written."""
        if not (self._training and self._unfinished()):
            return False
        checkpoint_due = self.seconds - self._saved_at >= self.args.checkpoint_seconds
        if checkpoint_due or self.passed(self.args.log_frequency) or "eval/return" in self._log.metrics:
            self._write_metrics(self.seconds)
        if checkpoint_due:
            self._save(self.seconds)
        return True

    def step(self, choice: np.ndarray, parameters: np.ndarray) -> Step:
        """Step every copy with canonical actions, and count the steps and episodes."""
        step, episodes = self.envs.step(choice, parameters)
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
        self._log.metrics.update(metrics)

    def validate(self, policy: BatchPolicy) -> None:
        """Score the current policy if that is due, and stop the run if it has reached `stop_return`."""
        args = self.args
        if not (args.eval_frequency and self.passed(args.eval_frequency) and self._unfinished()):
            return
        if self._acted and not self.episodes:  # a validation might never end either
            tqdm.write(f"step {self.global_step:>9,}  no episode has ended; if none ever does, set --max-episode-steps")
            return
        began = time.perf_counter()
        result = self._evaluate(policy, args.validation_episodes, _VALIDATION)
        if args.stop_return is None:
            self._clock_start += time.perf_counter() - began
        else:
            self._stopped = result.mean_return >= args.stop_return
        ending = f"; that reaches --stop-return {args.stop_return}" * self._stopped
        tqdm.write(f"step {self.global_step:>9,}  {self.seconds:5.0f} s  validation {result}{ending}")

    def finish(self, policy: BatchPolicy) -> dict[str, Any]:
        """Score the final policy on fresh episodes, write the run's last files and return its summary."""
        seconds = self.seconds if self._training else self._saved_at
        result = self._evaluate(policy, self.args.eval_episodes, _EVALUATION)
        summary = {
            "global_step": self.global_step,
            "updates": self.updates,
            "seconds": seconds,
            "eval_return": result.mean_return,
            "eval_success": result.success,
            "eval_episodes": result.episodes,
            **_plain(self.notes),
        }
        if self._training:
            self._write_metrics(seconds)
            self._log.close()
            self._save(seconds)
        if not self.args.evaluate:
            folder.write_json(self.folder / folder.SUMMARY, summary)
            save_curves(self.folder, f"{self.args.algorithm} on {self.args.env_id}, seed {self.args.seed}")
        if self._tracker:
            self._tracker.summary.update(summary)
        print(
            f"Final policy: {result} over {result.episodes:,} fresh episodes, "
            f"after {self.global_step:,} steps and {seconds:.0f} s of training."
        )
        return summary

    def _unfinished(self) -> bool:
        return self.global_step < self.args.total_timesteps and not self._stopped

    def _seed(self, purpose: int) -> int:
        """Copy i is seeded with this plus i, so neighbouring run seeds must land far apart."""
        return int(np.random.SeedSequence([self.args.seed, purpose, self.global_step]).generate_state(1)[0] // 2)

    def _copies(self, episodes: int) -> int:
        return min(episodes, _COMPILED_EVALUATION_COPIES if is_compiled(self.args) else self.args.num_envs)

    def _evaluate(self, policy: BatchPolicy, episodes: int, purpose: int) -> Score:
        seed = self._seed(purpose)
        with streams_kept(self.device):
            seed_all(seed, self.device)
            result = evaluate(policy, self._eval_envs[self._copies(episodes)], episodes, seed, self.device)
        if self._training:
            self.log({"eval/return": result.mean_return})
            if result.success is not None:
                self.log({"eval/success": result.success})
        return result

    def _write_metrics(self, seconds: float) -> None:
        counts = {"charts/episodes": self.episodes, "charts/updates": self.updates}
        self._log.write(self.global_step, seconds, counts)

    def _save(self, seconds: float) -> None:
        progress = _plain({name.lstrip("_"): getattr(self, name) for name in _COUNTERS})
        progress |= {"seconds": seconds, **torch_states(self.device)}
        write_checkpoint(self.folder, self.args, self.task, progress, self._parts)
        self._saved_at = self.seconds

    def _restore(self, checkpoint: dict[str, Any]) -> float:
        """Continue from a checkpoint, and return its training time."""
        progress = checkpoint["progress"]
        for name in _COUNTERS:
            setattr(self, name, progress[name.lstrip("_")])
        self._previous_step = self.global_step
        self._stopped &= self.args.stop_return == checkpoint["settings"]["stop_return"]
        for name, part in self._parts.items():
            try:
                restore(part, checkpoint["parts"][name])
            except (KeyError, RuntimeError, ValueError) as error:
                raise UsageError(
                    f"The {name} saved in {self.folder} does not fit this script ({error!s:.300}). "
                    f"Undo any change to the script's networks or to {folder.CONFIG}, or start a new run."
                ) from error
        set_torch_states(progress, self.device)
        return progress["seconds"]
