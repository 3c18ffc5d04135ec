"""How much more memory this process may use. psutil knows the machine's, but not a container's or a Slurm job's."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")
# Version 2 stalls a group above `high`, and kills above `max`. The last name is version 1's.
_LIMITS = "memory.high", "memory.max", "memory.limit_in_bytes"


def available_memory() -> int:
    """In bytes: the least that the machine, this process's control group and each group above it have left."""
    available = psutil.virtual_memory().available
    for group in control_groups("memory"):
        for limit in filter(None, (_number(group / name) for name in _LIMITS)):
            available = min(available, limit - _used(group))
    return max(available, 0)


def control_groups(controller: str) -> Iterator[Path]:
    """The folders of our groups and of their ancestors, as far up as they are mounted. See cgroups(7)."""
    ours = {}
    for line in text_of(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            ours["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in text_of(_PROCESS / "mountinfo").splitlines():
        root, mount_point = line.split()[3:5]
        group = ours.get(line.partition(" - ")[2].partition(" ")[0])
        if group and group.is_relative_to(root):  # a container mounts only its own part of the tree
            below = group.relative_to(root)
            yield from (mount_point / each for each in (below, *below.parents))


def _used(group: Path) -> int:
    """Without cached files, which the kernel drops on demand. Version 1 counts subgroups only under `total_`."""
    used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes")
    sizes = dict(line.split() for line in text_of(group / "memory.stat").splitlines())
    return used - sum(int(sizes.get(f"total_{name}", sizes.get(name, 0))) for name in ("active_file", "inactive_file"))


def _number(file: Path) -> int:
    """0 if there is none, as where a limit is "max"."""
    text = text_of(file).strip()
    return int(text) if text.isdigit() else 0


def text_of(file: Path) -> str:
    """Empty where it is missing: only Linux has control groups, and not every group counts memory."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
