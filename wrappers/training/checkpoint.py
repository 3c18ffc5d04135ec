"""`checkpoint.pt`: tensors and plain data only, so that loading one never runs code."""

import copy
import dataclasses
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from wrappers.errors import UsageError
from wrappers.training.folder import CHECKPOINT, write_whole
from wrappers.training.graphs import set_group_rate
from wrappers.training.settings import RunArgs
from wrappers.training.task import Task

FORMAT_VERSION = 1

_Args = TypeVar("_Args", bound=RunArgs)


class Stateful(Protocol):
    """A network, optimiser, replay or anything else that a checkpoint can hold."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def write_checkpoint(
    folder: Path, args: RunArgs, task: Task, progress: dict[str, Any], parts: Mapping[str, Stateful]
) -> None:
    checkpoint = {
        "format_version": FORMAT_VERSION,
        "algorithm": args.algorithm,
        "settings": dataclasses.asdict(args),
        "task": task.to_data(),
        "progress": progress,
        "parts": {name: part.state_dict() for name, part in parts.items()},
    }
    with write_whole(folder / CHECKPOINT) as file:
        torch.save(checkpoint, file)


def read_checkpoint(folder: Path, algorithm: str) -> dict[str, Any]:
    path = folder / CHECKPOINT
    if not path.is_file():
        raise UsageError(f"There is no {path}. Name the folder of a run that has saved a checkpoint.")
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch writes checksums, but would load damaged weights without a word
                raise zipfile.BadZipFile(member)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # a replay may be gigabytes
        version, found = checkpoint["format_version"], checkpoint["algorithm"]
    except Exception as error:  # the kind depends on where the damage is
        raise UsageError(f"{path} is damaged or is not a HybridRL checkpoint. Restore it from a copy.") from error
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade HybridRL.")
    if found != algorithm:
        raise UsageError(f"{path} was written by {found}, not by {algorithm}. Open it with that script.")
    return checkpoint


def restore(part: Stateful, state: dict[str, Any]) -> None:
    if isinstance(part, torch.optim.Optimizer):
        # The options depend on the device, and a CUDA graph reads the learning rate from this very tensor.
        options = [dict(group) for group in part.param_groups]
        moments = copy.deepcopy(state["state"])  # or the optimiser would hold on to the mapped file
        part.load_state_dict({"state": moments, "param_groups": part.state_dict()["param_groups"]})
        part.param_groups = options
        for group, saved in zip(options, state["param_groups"], strict=True):
            set_group_rate(group, float(saved["lr"]))
    else:
        part.load_state_dict(state)


def load_run(run_dir: str | Path, args_class: type[_Args]) -> tuple[_Args, Task, dict[str, Any]]:
    """A saved run's settings, its task, and the state of each part that the script gave to `Run.start`."""
    checkpoint = read_checkpoint(Path(run_dir).expanduser(), args_class.algorithm)
    names = {field.name for field in dataclasses.fields(args_class)} - {"resume"}
    args = args_class(**{name: value for name, value in checkpoint["settings"].items() if name in names})
    return args, Task.from_data(checkpoint["task"]), checkpoint["parts"]
