"""Reading result files."""

import dataclasses
import functools
import importlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmark.catalogue import HYBRID_TASKS, Suite, read_suites
from benchmark.provenance import code_of
from wrappers import UsageError
from wrappers.training import parse_args


@dataclass
class Result:
    """All the runs of one suite."""

    suite: Suite
    settings: dict[str, Any]
    runs: list[dict[str, Any]]

    @property
    def by_success(self) -> bool:
        """Whether the score is the success rate, as in the papers, rather than the return."""
        return self.suite.task.removeprefix("general-").startswith(HYBRID_TASKS[1:])

    @property
    def failed(self) -> int:
        return sum("error" in run for run in self.runs)

    @functools.cached_property
    def outdated(self) -> bool:
        """Whether the code that decides what is learned, or a preset, has changed since these runs."""
        today = code_of(self.suite)
        if any(run.get("code") != today for run in self.runs if "error" not in run):
            return True
        return bool(self.settings and changed_settings(self.suite, self.settings))

    @property
    def processor(self) -> str:
        """On a cluster, a suite's runs may have had several."""
        return " and ".join(sorted({run["processor"] for run in self.runs if "processor" in run}))

    def values(self, name: str) -> np.ndarray:
        """One for each run, and NaN where a run lacks it, so that no mean leaves a failure out."""
        return np.array([run.get(name, math.nan) for run in self.runs], dtype=float)

    @property
    def scores(self) -> np.ndarray:
        if self.suite.versus_expert:
            return self.versus_expert("{}")
        return self.values("eval_success" if self.by_success else "eval_return")

    def versus_expert(self, env_kwargs: str) -> np.ndarray:
        """The expert's cost divided by each run's, with these changes to the environment's arguments."""
        return np.array([run.get("versus_expert", {}).get(env_kwargs, math.nan) for run in self.runs])

    def seconds_to_stop(self) -> np.ndarray:
        """Each run's training time, less validation, if it reached `stop_return`; else infinity."""
        reached = self.values("global_step") < self.settings.get("total_timesteps", 0)
        return np.where(reached, self.values("seconds") - self.values("validation_seconds"), math.inf)


def changed_settings(suite: Suite, saved: dict[str, Any]) -> list[str]:
    """Those to which today's presets give other values. A setting newer than a result had its former value."""
    args_class = importlib.import_module(suite.words[0].removesuffix(".py").replace("/", ".")).Args
    today = json.loads(json.dumps(dataclasses.asdict(parse_args(args_class, suite.words[1:]))))
    saved = args_class.formerly | saved
    return [name for name, value in today.items() if value != saved.get(name, getattr(args_class, name, value))]


def read_results(folder: Path) -> dict[str, Result]:
    """The results in a folder by suite. One from other flags or seeds than its suite's is refused."""
    suites, results = read_suites(), {}
    if not (files := sorted(folder.glob("*.json"))):
        raise UsageError(f"{folder} holds no results. Make some with `python -m benchmark.scores`.")
    for file in (file for file in files if file.stem in suites):
        suite, saved = suites[file.stem], json.loads(file.read_text(encoding="utf-8"))
        cure = f"Run `python -m benchmark.scores {suite.name}` again, or delete the file."
        seeds = [run["seed"] for run in saved["runs"]]
        if saved["command"] != suite.typed() or seeds != list(suite.seeds[: len(seeds) or None]):
            raise UsageError(f"{file} came from other flags or seeds than the suite's ({saved['command']}). {cure}")
        results[suite.name] = Result(suite, saved.get("settings", {}), saved["runs"])
    return {name: results[name] for name in suites if name in results}
