"""Jobs as one Slurm array, through submitit. The nodes must share this folder and this Python environment."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from benchmark.catalogue import ROOT
from benchmark.job import Job
from wrappers import UsageError

_SIGNAL_LEAD_SECONDS = 30  # before the time limit
_REQUEUES_FOR_TIME = 20


@dataclass
class Requeued(submitit.helpers.Checkpointable):
    """Having a `checkpoint` method makes submitit requeue it at its time limit too. The job resumes by itself."""

    job: Job

    def __call__(self) -> dict[str, Any]:
        return self.job()


def run_on_slurm(
    jobs: list[Job], logs: Path, at_once: int, partition: str | None, minutes: int, gigabytes: float
) -> Iterator[tuple[Job, dict[str, Any]]]:
    """Yield each job and its result as it ends. Those that are left when the caller stops are cancelled."""
    executor = submitit.SlurmExecutor(logs, max_num_timeout=_REQUEUES_FOR_TIME)
    executor.update_parameters(
        job_name="hybridrl",
        partition=partition,
        time=minutes,
        mem=f"{round(1024 * gigabytes)}M",
        cpus_per_task=1,
        array_parallelism=at_once,
        signal_delay_s=_SIGNAL_LEAD_SECONDS,
        additional_parameters={"requeue": True, "chdir": ROOT},  # `benchmark` is imported from there
    )
    try:
        with executor.batch():
            waiting = {job: executor.submit(Requeued(job)) for job in jobs}
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the jobs. Check the --slurm-… flags against `sinfo`.\n{error}") from None
    try:
        while waiting:
            time.sleep(1)
            for job in [job for job, submitted in waiting.items() if submitted.done()]:
                try:
                    result = waiting.pop(job).result()
                except submitit.core.utils.UncompletedJobError as error:
                    result = job.failure(str(error)[-300:])
                yield job, result
    finally:
        for submitted in waiting.values():
            submitted.cancel(check=False)
