"""Keeps imports such as `from wrappers.training.checkpoint import load_run` working. New code uses the package."""

import importlib
import sys
from types import ModuleType

# A module of release 3bc3777 -> those that hold its names now.
_MOVED = {
    "checkpoint": "run.checkpoint",
    "cli": "settings.command_line",
    "curves": "plot.curves",
    "datasets": "replay.datasets",
    "embedding_plot": "plot.embedding",
    "environments": "task.environments task.view",
    "episode_plot": "plot.episodes",
    "evaluation": "run.evaluation",
    "folder": "run.folder run.tables settings.saved",
    "graphs": "cuda_graphs optimisers",
    "lock": "run.lock",
    "log": "run.log",
    "plot": "plot.command",
    "priorities": "replay.priorities",
    "randomness": "run.seeding",
    "ranges": "settings.ranges",
    "replay": "replay.replay",
    "returns_plot": "plot.returns",
    "run": "run.run run.progress",
    "runs_plot": "plot.runs",
    "scaling": "task.scaling",
    "settings": "settings.args",
    "signals": "run.signals",
    "sizes": "run.memory_limits",
    "space_data": "task.space_data",
    "task": "task.task",
    "tracking": "run.tracking",
    "video": "run.video",
}


def register() -> None:
    for old, homes in _MOVED.items():
        modules = [importlib.import_module(f"{__package__}.{home}") for home in homes.split()]
        alias = sys.modules.setdefault(f"{__package__}.{old}", ModuleType(f"{__package__}.{old}"))
        setattr(sys.modules[__package__], old, alias)
        for module in modules:
            for name in (name for name in vars(module) if not name.startswith("_")):
                vars(alias).setdefault(name, getattr(module, name))
