"""Weights & Biases."""

from typing import Any

from wrappers.errors import UsageError
from wrappers.training.settings import RunArgs


def start_tracking(args: RunArgs, name: str, config: dict[str, Any]) -> Any:
    """Start a W&B run whose charts use `global_step` as their x axis."""
    import wandb  # most runs are not tracked, and the import takes a second

    try:
        tracker = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, name=name, config=config)
    except wandb.errors.Error as error:
        raise UsageError(
            f"Weights & Biases did not start: {error} "
            "Log in with `wandb login`, set WANDB_MODE=offline to log to disk, or leave out --track."
        ) from None
    # W&B's own step drops any row that goes back in time, as those of a resumed run may.
    tracker.define_metric("*", step_metric="global_step")
    return tracker
