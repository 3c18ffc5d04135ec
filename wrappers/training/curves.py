"""`curves.png`: a run's learning curves."""

from pathlib import Path

from wrappers.training.folder import read_metrics

_PANELS = {
    "Return": {"charts/episodic_return": "training, with exploration", "eval/return": "evaluation"},
    "Success": {"charts/episodic_success": "training, with exploration", "eval/success": "evaluation"},
}


def save_curves(folder: Path, title: str) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only at the end
    from matplotlib.ticker import EngFormatter

    rows = read_metrics(folder)
    logged = {key for row in rows for key in row}
    panels = {name: curves for name, curves in _PANELS.items() if logged & curves.keys()}
    figure = Figure(figsize=(5 * len(panels), 3.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (name, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, label in curves.items():
            points = [row for row in rows if key in row]
            marker = "o" if key.startswith("eval/") else None
            axes.plot([row["global_step"] for row in points], [row[key] for row in points], marker=marker, label=label)
        axes.set(xlabel="Environment steps", ylabel=name)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(folder / "curves.png", dpi=120)
