"""The settings that `--init-from` takes over from the old run."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from wrappers.training.settings.fields import RunFields
from wrappers.training.settings.presets import preset_settings
from wrappers.training.settings.ranges import check_ranges
from wrappers.training.settings.saved import COMMANDS, PER_COMMAND, read_config, taken_settings

_ENVIRONMENT = "env_id", "env_kwargs", "env_wrappers", "ownership", "parameter_bounds", "max_episode_steps"
_OWN = {  # to each run
    *COMMANDS,
    *PER_COMMAND,
    *("init_from", "teacher", "seed", "eval_seed", "exp_name", "capture_video", "keep_best"),
    *("track", "wandb_group", "wandb_tags", "wandb_checkpoint"),
}


def own_settings(args: RunFields) -> set[str]:
    return {*_OWN, *args.uninherited_settings}


def inherited_settings(args: RunFields, given: set[str]) -> dict[str, Any]:
    """The old run's settings, or only its environment if another preset is given. Defaults are derived anew."""
    folder = Path(args.init_from or "")
    saved = taken_settings(read_config(folder, type(args)), type(args), folder)
    old = copy.copy(args)
    vars(old).update(saved)
    check_ranges(old)
    if "preset" in given and args.preset != old.preset:
        old.preset, old.env_id = args.preset, args.env_id if "env_id" in given else old.env_id
        settings = preset_settings(old) | {name: saved[name] for name in _ENVIRONMENT if name in saved}
    else:
        derived = {name for name, value in old.all_derived().items() if value == saved.get(name)}
        usual = {each.name for each in dataclasses.fields(args) if each.default == saved.get(each.name)}
        derived |= usual - old.all_derived().keys()  # nobody chose these either, and the new run may derive them
        settings = {name: saved[name] for name in saved.keys() - own_settings(args) - (derived - _preset_names(old))}
    if "env_id" in given:  # a named environment is built as in any other new run
        old.env_id = args.env_id
        settings["eval_env_kwargs"] = {}
        settings["env_kwargs"] = preset_settings(old).get("env_kwargs", {}) if old.preset in old.presets else {}
    return settings | {"stop_return": None}  # the old policy may well reach it at once


def _preset_names(args: RunFields) -> set[str]:
    return set(preset_settings(args)) if args.preset in args.presets else set()
