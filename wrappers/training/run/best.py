"""`--keep-best`: the policy of the best validation, in a folder that loads, evaluates and exports as a run does."""

from pathlib import Path
from typing import Any

from wrappers.redaction import redact
from wrappers.training.run.checkpoint import Checkpoints, read_checkpoint
from wrappers.training.run.folder import write_json
from wrappers.training.run.writing import CHECKPOINT, warning_if_refused, writing
from wrappers.training.settings.args import RunArgs
from wrappers.training.settings.saved import CONFIG, read_config

BEST = "best"


class Best:
    """`figures` go in the summary. They are saved with the policy, so that a kill cannot part the two."""

    def __init__(self, run_folder: Path, args_class: type[RunArgs]) -> None:
        self.folder, self._args_class = run_folder / BEST, args_class
        self.figures: dict[str, Any] = {}
        if (self.folder / CHECKPOINT).exists():
            self.figures = read_checkpoint(self.folder, args_class)["progress"]["best"]

    def is_beaten_by(self, rank: tuple[float, float]) -> bool:
        """By a validation's `Score.rank`."""
        best = self.figures
        return not best or rank >= (-best.get("best_validation_excess", 0), best["best_validation_return"])

    def keep(self, rank: tuple[float, float], checkpoints: Checkpoints, progress: dict[str, Any]) -> None:
        figures = {"best_validation_return": rank[1], "best_validation_step": progress["global_step"]}
        figures |= {"best_validation_excess": -rank[0]} if rank[0] else {}
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        with warning_if_refused():
            write_json(self.folder / CONFIG, redact(read_config(self.folder.parent, self._args_class)))
        checkpoints.save_without_replay(self.folder, progress | {"best": figures})
        self.figures = figures

    def line(self) -> str:
        over = " No validation was surely within the limits." * ("best_validation_excess" in self.figures)
        return (
            f"Best validation: return {self.figures['best_validation_return']:.4g} at step "
            f"{self.figures['best_validation_step']:,}, kept in {self.folder}. Luck helped it to win, so score it "
            f"on fresh episodes with --evaluate.{over}"
        )
