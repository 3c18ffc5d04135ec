"""Jobs as one Slurm array, through submitit. The nodes must share this folder and this Python environment."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import submitit

from wrappers.commands._jobs import AnyJob, Job, Result
from wrappers.errors import UsageError

_SIGNAL_LEAD_SECONDS = 30  # before the time limit
_REQUEUES_FOR_TIME = 20
_POLL_SECONDS = 3


@dataclass
class Requeued(submitit.helpers.Checkpointable):
    """Having a `checkpoint` method makes submitit requeue it at its time limit too. The job resumes by itself."""

    job: Job

    def __call__(self) -> Result:
        result = self.job()
        # Slurm pre-empts with SIGTERM, which submitit outlives. Returning would pass that off as the run's end.
        if result.get("status") in (-signal.SIGTERM, 128 + signal.SIGTERM):
            sys.exit("Stopped by Slurm.")
        return result

    def checkpoint(self, *args: Any, **kwargs: Any) -> submitit.helpers.DelayedSubmission:
        """submitit calls this on Slurm's warning. The run is a child process, which gets the warning and saves."""
        runs = psutil.Process().children()
        for run in runs:
            with contextlib.suppress(psutil.NoSuchProcess):
                run.send_signal(signal.SIGUSR2)
        psutil.wait_procs(runs, _SIGNAL_LEAD_SECONDS - 5)
        return super().checkpoint(*args, **kwargs)


def queued() -> set[str] | None:
    """The user's pending and running jobs, or None if Slurm did not answer. submitit's own test needs accounting."""
    answer = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


def run_on_slurm(
    jobs: Sequence[AnyJob], logs: Path, at_once: int, partition: str | None, minutes: int, gigabytes: float, cores: int
) -> Generator[tuple[AnyJob, Result], None, None]:
    """Yield each job and its result as it ends. Those that are left when the caller stops are cancelled."""
    executor = submitit.SlurmExecutor(logs, max_num_timeout=_REQUEUES_FOR_TIME)
    executor.update_parameters(
        job_name="hybridrl",
        partition=partition,
        time=minutes,
        mem=f"{round(1024 * gigabytes)}M",
        cpus_per_task=cores,
        array_parallelism=at_once,
        signal_delay_s=_SIGNAL_LEAD_SECONDS,
        additional_parameters={"requeue": True, "chdir": jobs[0].cwd},
    )
    try:
        with executor.batch():
            waiting = {job: executor.submit(Requeued(job)) for job in jobs}
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the jobs. Check the --slurm-… flags against `sinfo`.\n{error}") from None
    try:
        while waiting:
            queue = queued()
            time.sleep(_POLL_SECONDS)  # a job that has left the queue has this long for its files to show
            for job, submitted in list(waiting.items()):
                if submitted.paths.result_pickle.exists():
                    fault = submitted.exception()
                    result = job.failure(str(fault)[-300:]) if fault else submitted.result()
                elif queue is not None and submitted.job_id not in queue:
                    result = job.saved_result() or job.failure(f"Slurm ended it: see {submitted.paths.stderr}")
                else:
                    continue
                del waiting[job]
                yield job, result
    finally:
        for submitted in waiting.values():
            submitted.cancel(check=False)
