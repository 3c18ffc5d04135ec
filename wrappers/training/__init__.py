"""What every script needs and no paper would mention: flags, environments, replay, files and devices."""

from wrappers.training.checkpoint import load_run
from wrappers.training.cli import command_line, parse_args
from wrappers.training.environments import Step
from wrappers.training.folder import read_metrics
from wrappers.training.graphs import adam, graphed, set_learning_rate
from wrappers.training.ranges import (
    BatchSize,
    Count,
    Finite,
    NonNegative,
    Positive,
    PositiveCount,
    PositiveShare,
    Range,
    Share,
    Width,
)
from wrappers.training.replay import Batch, Replay
from wrappers.training.run import Run, multiples_passed
from wrappers.training.scaling import Scaler
from wrappers.training.settings import RunArgs
from wrappers.training.task import Task

__all__ = [
    "Batch",
    "BatchSize",
    "Count",
    "Finite",
    "NonNegative",
    "Positive",
    "PositiveCount",
    "PositiveShare",
    "Range",
    "Replay",
    "Run",
    "RunArgs",
    "Scaler",
    "Share",
    "Step",
    "Task",
    "Width",
    "adam",
    "command_line",
    "graphed",
    "load_run",
    "multiples_passed",
    "parse_args",
    "read_metrics",
    "set_learning_rate",
]
