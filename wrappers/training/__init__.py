"""What every script needs and no paper would mention: flags, environments, replay, files and devices."""

from wrappers.actions.slots import ParameterSlots
from wrappers.envs.batch import Step
from wrappers.envs.task import Task
from wrappers.envs.units import Units, with_other_units
from wrappers.memory import available_memory
from wrappers.training.accelerate.graphed import graphed
from wrappers.training.accelerate.optimisers import CentredRMSprop, adam, adamw, set_learning_rate, sgd
from wrappers.training.data.advantages import BatchWeight
from wrappers.training.data.advice import Advice
from wrappers.training.data.datasets import Fingerprint, read_dataset, recorded_steps
from wrappers.training.data.delay import gamma_for
from wrappers.training.data.priorities import Priorities
from wrappers.training.data.rare_rewards import RareRewards
from wrappers.training.data.replay import Batch, Replay
from wrappers.training.data.rewards import RewardFence, RewardScaler
from wrappers.training.data.rollout import Rollout, in_chunks, minibatches
from wrappers.training.data.scaling import ObservationScaler, ObservationScaling, Scaler
from wrappers.training.data.teacher import Teacher
from wrappers.training.plot.embedding import plot_embedding
from wrappers.training.plot.episodes import EpisodeWatcher, plot_episodes
from wrappers.training.plot.returns import plot_returns
from wrappers.training.plot.runs import plot_runs
from wrappers.training.run.checkpoint import load_agent, load_run
from wrappers.training.run.limits import Limits
from wrappers.training.run.progress import multiples_passed
from wrappers.training.run.run import Run
from wrappers.training.run.tables import read_episodes, read_metrics
from wrappers.training.run.watching import Validation, on_validation
from wrappers.training.settings.args import RunArgs
from wrappers.training.settings.command_line import command_line, parse_args
from wrappers.training.settings.ranges import (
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

__all__ = [
    "Advice",
    "Batch",
    "BatchSize",
    "BatchWeight",
    "CentredRMSprop",
    "Count",
    "EpisodeWatcher",
    "Fingerprint",
    "Finite",
    "Limits",
    "NonNegative",
    "ObservationScaler",
    "ObservationScaling",
    "ParameterSlots",
    "Positive",
    "PositiveCount",
    "PositiveShare",
    "Priorities",
    "Range",
    "RareRewards",
    "Replay",
    "RewardFence",
    "RewardScaler",
    "Rollout",
    "Run",
    "RunArgs",
    "Scaler",
    "Share",
    "Step",
    "Task",
    "Teacher",
    "Units",
    "Validation",
    "Width",
    "adam",
    "adamw",
    "available_memory",
    "command_line",
    "gamma_for",
    "graphed",
    "in_chunks",
    "load_agent",
    "load_run",
    "minibatches",
    "multiples_passed",
    "on_validation",
    "parse_args",
    "plot_embedding",
    "plot_episodes",
    "plot_returns",
    "plot_runs",
    "read_dataset",
    "read_episodes",
    "read_metrics",
    "recorded_steps",
    "set_learning_rate",
    "sgd",
    "with_other_units",
]
