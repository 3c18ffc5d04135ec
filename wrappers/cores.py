"""How many cores this process may keep busy. A container, a Slurm job or a launcher may allow fewer than there are."""

import os

from wrappers.memory import control_groups, text_of

CORES_VARIABLE = "HYBRIDRL_CORES"  # `compare` and `tune` give each of their runs its share in it


def available_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for name in CORES_VARIABLE, "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE":  # Slurm need not bind a job to its cores
        if (value := os.environ.get(name, "")).isdecimal():
            limits.append(int(value))
    for group in control_groups("cpu"):  # version 2 has the quota and its period in one file, and version 1 in two
        words = " ".join(text_of(group / f"cpu.{name}") for name in ("max", "cfs_quota_us", "cfs_period_us")).split()
        if len(words) == 2 and words[0].isdecimal():
            limits.append(int(words[0]) // int(words[1]))
    return max(min(limits), 1)
