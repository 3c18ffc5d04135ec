"""Holding a saved run to its settings, whether a change comes as a flag or as an edit of its `config.json`."""

import json
from pathlib import Path
from typing import Any

from wrappers.envs.names import may_be_the_same
from wrappers.envs.objects import unsaved, without_objects
from wrappers.envs.words import is_assignment
from wrappers.errors import UsageError
from wrappers.redaction import redact
from wrappers.training.settings.fields import RunFields
from wrappers.training.settings.ranges import flag
from wrappers.training.settings.saved import COMMANDS, CONFIG, PER_COMMAND, read_config, saved_settings

_NAMES = {"env_id", "env_wrappers", "teacher", "baseline"}  # their files may move
# What a saved run lets the user change. Anything else would no longer fit its networks, replay or log.
_FREE = {
    *COMMANDS,
    *PER_COMMAND,
    *("num_workers", "index_kwarg", "share_envs", "max_restarts", "step_timeout"),
    *("cuda", "num_threads", "compile", "vectorization", "capture_video", "checkpoint_transitions", "sample_actions"),
    *("track", "wandb_project_name", "wandb_entity", "wandb_group", "wandb_tags", "wandb_checkpoint"),
    *("eval_episodes", "eval_frequency", "validation_episodes", "log_frequency", "checkpoint_seconds"),
    *("log_info", "tensorboard", "keep_best", "baseline", "eval_seed"),
}
_FREE_TO_RESUME = {*_FREE, "total_timesteps", "stop_return"}
_FREE_TO_EVALUATE = {*_FREE, "seed", "env_id", "env_kwargs", "eval_env_kwargs", "max_episode_steps", "limit"}


def require_allowed(args: RunFields, settings: dict[str, Any]) -> None:
    """Refuse one of `settings` that differs from the saved run's, unless it is free to."""
    saved, settings = saved_settings(args), without_objects(settings)
    free = _FREE_TO_RESUME if args.resume else _FREE_TO_EVALUATE
    if args.takes_things and not args.resume:  # a longer Sequence is more things
        free = free | {"max_sequence_length"}
    for name in sorted((saved.keys() & settings.keys()) - {*free, *args.free_settings}):
        if not _same(name, settings[name], saved[name]):
            has_data = name == "env_kwargs" and unsaved(saved[name])
            cure = "Give the same again, or go on with other data by --init-from" if has_data else "Leave that flag out"
            raise UsageError(
                f"The run in {args.resume or args.evaluate} has {flag(name)} {redact(saved)[name]}, which cannot "
                f"change now. {cure}, or start a new run."
            )


def require_unedited(args: RunFields, folder: Path, trained: dict[str, Any]) -> None:
    """Refuse a `config.json` that no longer has the settings that the checkpoint was `trained` with."""
    config, trained = read_config(folder, type(args)), redact(trained)
    free = _FREE_TO_RESUME if args.resume else _FREE_TO_EVALUATE | _FREE_TO_RESUME
    for name in sorted(trained.keys() - {*args.free_settings} - (free - {"env_id"})):  # only a flag may change that
        if name not in config or not _same(name, config[name], trained[name]):
            raise UsageError(
                f"{folder / CONFIG} has been edited: the checkpoint was trained with {flag(name)}, as "
                f'"{name}": {json.dumps(trained[name])}. That cannot change now. Put it back, or start a new run.'
            )


def _same(name: str, one: Any, other: Any) -> bool:
    pair = json.loads(json.dumps([{name: one}, {name: other}]))  # a tuple is saved as a list
    one, other = (each[name] for each in redact(pair))
    if name in _NAMES and isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(_same(name, *each) for each in zip(one, other, strict=True))
    if name in _NAMES and isinstance(one, str) and isinstance(other, str) and not is_assignment(one):
        return may_be_the_same(one, other)
    return bool(one == other)
