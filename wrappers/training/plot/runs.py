"""Several runs in one picture."""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from wrappers.errors import UsageError
from wrappers.training.plot.curves import read_settings, series
from wrappers.training.run.tables import read_metrics
from wrappers.training.settings.saved import PER_COMMAND

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_X = {"steps": ("global_step", "Environment steps"), "seconds": ("seconds", "Seconds of training")}
_USUAL_METRICS = {"charts/episodic_return": "Training return", "eval/return": "Evaluation return"}
# Runs that differ only in these settings are repeats of one experiment.
_INCIDENTAL = {
    *("seed", "exp_name", "run_dir", "resume", "evaluate", "settings", "versions", *PER_COMMAND),
    *("cuda", "num_threads", "vectorization", "num_workers", "index_kwarg", "max_restarts", "step_timeout"),
    *("track", "wandb", "wandb_project_name", "wandb_entity", "wandb_group", "wandb_tags", "wandb_checkpoint"),
    *("checkpoint_seconds", "checkpoint_transitions", "keep_best", "capture_video"),
    *("log_frequency", "log_info", "tensorboard", "eval_episodes", "eval_seed", "baseline"),
}
_MAX_PANELS, _MAX_EXPERIMENTS = 48, 40
_LINE_STYLES = ("-", "--", "-.", ":")  # one for each round of the ten colours


class _Run(NamedTuple):
    task: str
    settings: dict[str, Any]
    rows: list[dict[str, float]]
    folder: Path


def plot_runs(
    run_dirs: Iterable[str | Path],
    output: str | Path | None = None,
    *,
    x: Literal["steps", "seconds"] = "steps",
    metrics: Sequence[str] = (),
) -> "Figure":
    """A row of panels for each task and a column for each metric. Runs that differ only in seed share a colour."""
    from wrappers.training.plot.figures import Picture, count_along_x

    if x not in _X:
        raise UsageError(f"x must be 'steps' or 'seconds', but is {x!r}.")
    runs = [_read(run_dir) for run_dir in ([run_dirs] if isinstance(run_dirs, str | Path) else run_dirs)]
    metrics = _choose_metrics(runs, [metrics] if isinstance(metrics, str) else metrics)
    tasks = {task: _experiments([run for run in runs if run.task == task]) for task in sorted({r.task for r in runs})}
    labels = list(dict.fromkeys(label for experiments in tasks.values() for label in experiments))
    if len(tasks) * len(metrics) > _MAX_PANELS or len(labels) > _MAX_EXPERIMENTS:
        raise UsageError(
            f"That makes {len(tasks) * len(metrics)} panels and {len(labels)} experiments, and a picture holds "
            f"{_MAX_PANELS} and {_MAX_EXPERIMENTS}. Name fewer runs or metrics."
        )

    picture, handles = Picture(len(tasks), len(metrics)), dict[Any, Any]()
    for row, (task, experiments) in zip(picture.panels, tasks.items(), strict=True):
        for axes, metric in zip(row, metrics, strict=True):
            for label, repeats in experiments.items():
                index = labels.index(label)
                style = {"color": f"C{index % 10}", "linestyle": _LINE_STYLES[index // 10], "label": label}
                _draw(axes, [series(run.rows, _X[x][0], metric) for run in repeats if _logs(run, metric)], style)
            handles |= {line.get_label(): line for line in axes.lines if line.get_label() in experiments}
            axes.set_title(task, parse_math=False)
            axes.set_ylabel(_USUAL_METRICS.get(metric, metric), parse_math=False)
            count_along_x(axes, _X[x][1])
    columns = max(60 * len(metrics) // (max(map(len, labels)) + 10), 1)  # a panel is about 60 letters wide
    picture.set_figheight(picture.get_figheight() + 0.25 * -(-len(labels) // columns))
    legend = picture.legend([*handles.values()], [*handles], loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.texts:
        text.set_parse_math(False)
    if output is not None:
        picture.save(output)
    return picture


def group_runs(run_dirs: Iterable[Path]) -> dict[str, list[Path]]:
    """The folders of each experiment, under the picture's labels. If there are several tasks, a label names its own."""
    runs = list(map(_read, run_dirs))
    tasks = sorted({run.task for run in runs})
    return {
        f"{label} on {task}" if len(tasks) > 1 else label: [run.folder for run in repeats]
        for task in tasks
        for label, repeats in _experiments([run for run in runs if run.task == task]).items()
    }


def _read(run_dir: str | Path) -> _Run:
    config = read_settings(run_dir)
    task, arguments = config.pop("env_id").removeprefix("wrappers:"), config.pop("env_kwargs")
    settings = {name: value for name, value in config.items() if name not in _INCIDENTAL}
    task = f"{task} {json.dumps(arguments, sort_keys=True)}" if arguments else task
    return _Run(task, settings, read_metrics(run_dir), Path(run_dir))


def _logs(run: _Run, metric: str) -> bool:
    return any(metric in row for row in run.rows)


def _choose_metrics(runs: list[_Run], wanted: Sequence[str]) -> Sequence[str]:
    logged = sorted({name for run in runs for row in run.rows for name in row})
    if not logged:
        raise UsageError("There is nothing to plot. Name the folders of runs that have logged something.")
    chosen = wanted or [name for name in _USUAL_METRICS if name in logged] or list(_USUAL_METRICS)
    if missing := [name for name in chosen if name not in logged]:
        raise UsageError(f"None of these runs has logged {missing[0]}. Choose metrics from: {', '.join(logged)}.")
    return chosen


def _experiments(runs: list[_Run]) -> dict[str, list[_Run]]:
    """Group the repeats, under labels with just the settings that tell the groups apart."""
    experiments: dict[str, list[_Run]] = {}
    for run in runs:
        mine = run.settings
        label, rivals = [mine["algorithm"]], [r.settings for r in runs if r.settings["algorithm"] == mine["algorithm"]]
        if any(other["preset"] != mine["preset"] for other in rivals):  # which explains many other differences
            label.append(f"preset={mine['preset']}")
            rivals = [other for other in rivals if other["preset"] == mine["preset"]]
        for name, value in mine.items():
            if any(other.get(name, value) != value for other in rivals):
                label.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
        # Settings that only one side has, or that differ beyond the digits shown, would leave two labels alike.
        for count in itertools.count(1):
            repeats = experiments.setdefault(", ".join(label) + f" ({count})" * (count > 1), [])
            if not repeats or repeats[0].settings == mine:
                repeats.append(run)
                break
    return experiments


def _draw(axes: "Axes", curves: list[tuple[np.ndarray, np.ndarray]], style: dict[str, Any]) -> None:
    """Each run ends in a dot. Repeats are faint, and in their mean a run that has ended keeps its last value."""
    if len(curves) == 1:
        axes.plot(*curves[0], marker="o", markevery=[-1], markersize=4, **style)
    elif curves:
        for curve in curves:
            axes.plot(*curve, color=style["color"], alpha=0.35, linewidth=0.8, marker="o", markevery=[-1], markersize=4)
        shared = np.unique(np.concatenate([xs for xs, _ in curves]))
        shared = shared[shared >= max(xs[0] for xs, _ in curves)]
        axes.plot(shared, np.mean([np.interp(shared, *curve) for curve in curves], axis=0), linewidth=2, **style)
