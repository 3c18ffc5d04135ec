"""What every script needs and no paper would mention: flags, environments, replay, files and devices."""

from wrappers.training.checkpoint import load_run
from wrappers.training.cli import command_line, parse_args
from wrappers.training.datasets import Fingerprint, read_dataset
from wrappers.training.embedding_plot import plot_embedding
from wrappers.training.environments import Step
from wrappers.training.episode_plot import EpisodeWatcher, plot_episodes
from wrappers.training.folder import read_episodes, read_metrics
from wrappers.training.graphs import adam, graphed, set_learning_rate
from wrappers.training.priorities import Priorities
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
from wrappers.training.returns_plot import plot_returns
from wrappers.training.run import Run, multiples_passed
from wrappers.training.runs_plot import plot_runs
from wrappers.training.scaling import Scaler
from wrappers.training.settings import RunArgs
from wrappers.training.task import Task

__all__ = [
    "Batch",
    "BatchSize",
    "Count",
    "EpisodeWatcher",
    "Fingerprint",
    "Finite",
    "NonNegative",
    "Positive",
    "PositiveCount",
    "PositiveShare",
    "Priorities",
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
    "plot_embedding",
    "plot_episodes",
    "plot_returns",
    "plot_runs",
    "read_dataset",
    "read_episodes",
    "read_metrics",
    "set_learning_rate",
]
