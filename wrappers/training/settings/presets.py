"""Finding what a preset sets for an environment."""

import fnmatch
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from wrappers.errors import UsageError

if TYPE_CHECKING:
    from wrappers.training.settings.args import RunArgs

# Preset -> env id, a pattern such as "ALE/*", or an id and arguments: 'HardMove-v0 {"n_actuators": 10}' -> settings.
Presets = Mapping[str, Mapping[str, Mapping[str, Any]]]


def preset_settings(args: "RunArgs") -> dict[str, Any]:
    """What the preset sets. From weakest to strongest: short patterns, long ones, the id, the id with arguments.

    A module before the id makes no difference, unless a key names it too.
    """
    if args.preset not in args.presets:
        raise UsageError(f"There is no preset {args.preset!r}. Choose from: {', '.join(args.presets)}.")
    by_env, env_id = args.presets[args.preset], args.env_id.rpartition(":")[2]
    patterns = sorted((pattern for pattern in by_env if fnmatch.fnmatchcase(env_id, pattern)), key=len)
    with_arguments = [
        key
        for key in by_env
        if key.startswith(f"{env_id} {{") and json.loads(key.removeprefix(env_id)).items() <= args.env_kwargs.items()
    ]
    keys = [*patterns, env_id, args.env_id, *with_arguments]
    return {name: value for key in keys for name, value in by_env.get(key, {}).items()}
