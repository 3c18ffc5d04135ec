"""Filling in a script's settings from a file, a preset or a saved run, and checking them."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Self, get_type_hints

import numpy as np

from wrappers.envs.names import may_be_the_same, name_of
from wrappers.envs.objects import is_plain
from wrappers.envs.settings import workers_asked_for
from wrappers.envs.trust import is_marked, require_trusted
from wrappers.envs.words import is_assignment, read_literal
from wrappers.errors import UsageError, require_extra
from wrappers.redaction import note_secrets, redact, require_secrets, with_secrets
from wrappers.training.settings.changes import require_allowed
from wrappers.training.settings.fields import RunFields
from wrappers.training.settings.file import is_a_runs, read_settings_file
from wrappers.training.settings.inherited import inherited_settings
from wrappers.training.settings.presets import preset_settings
from wrappers.training.settings.ranges import (
    check_range,
    check_ranges,
    flag,
)
from wrappers.training.settings.saved import COMMANDS, CONFIG, saved_settings

_JSON_EXAMPLES = {
    "env_kwargs": "size=4 name=small",
    "eval_env_kwargs": "year=2024",
    "limit": "cost=5 overloads=0",
    "ownership": "0=[0] 1=[1] 2=[]",
    "parameter_bounds": "speed=[0,5] turn=[-1,1]",
}


@dataclasses.dataclass(kw_only=True)
class RunArgs(RunFields):
    """The settings that mean the same in every script. A script's `Args` adds its own, and its presets.

    Construction fills in every setting that was not passed, so the fields hold what a run will use. They come from the
    file that `settings` names, and then from the preset, or from the `config.json` of the run that `resume`,
    `evaluate` or `init_from` names. Nothing else is read.

    >>> @dataclasses.dataclass(kw_only=True)
    ... class Args(RunArgs):
    ...     algorithm, presets = "mine", {"default": {"Goal-v0": {"num_envs": 64}}}
    >>> Args().num_envs, Args(env_id="Goal-v0").num_envs, Args(env_id="Goal-v0", num_envs=16).num_envs
    (16, 64, 16)
    """

    __slots__ = ("_as_built",)  # so that `vars` shows only the settings

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        args.__dict__["_given"] = set(given)  # __init__ cannot tell a passed value from an equal default
        return args

    def __post_init__(self) -> None:
        given, hints = self.__dict__.pop("_given"), get_type_hints(type(self))
        note_secrets(vars(self))
        for name in given & vars(self).keys():
            setattr(self, name, _plain(name, getattr(self, name), hints[name]))
        file, from_file = self.settings, set[str]()
        own_kwargs = set(self.env_kwargs or ()) if "env_kwargs" in given else set()
        if file is not None and vars(self).keys() - given:
            from_file = self._take_file(file, given)
        named, given = given, given | from_file
        self.settings = None  # the fields now hold what the file said, and a saved run must not need it again
        if self.auto_resume:
            self._resume_if_begun()
        if sum(getattr(self, name) is not None for name in COMMANDS) > 1:
            raise UsageError("--run-dir, --resume and --evaluate each name the run's folder. Give only one of them.")
        left_out = {field.name for field in dataclasses.fields(self)} - given
        if not (self.resume or self.evaluate):
            settings = inherited_settings(self, given) if self.init_from and left_out else preset_settings(self)
            if self.init_from or self.teacher:
                for name in self.warm_start.keys() - given:
                    if settings.get(name, getattr(self, name)) == getattr(self, name):  # nobody chose another value
                        settings.pop(name, None)
                        setattr(self, name, self.warm_start[name])
        else:
            settings = saved_settings(self) if left_out else {}
            if "env_id" in given and not may_be_the_same(self.env_id, str(settings.get("env_id", self.env_id))):
                settings |= {"env_kwargs": {}, "eval_env_kwargs": {}}  # they were another environment's
            if self.evaluate and (held_out := settings.get("eval_env_kwargs")):  # what is asked for is to be played
                settings["eval_env_kwargs"] = {key: held_out[key] for key in held_out if key not in own_kwargs}
        for name in settings.keys() - given:
            if name not in hints:
                raise UsageError(f"The preset {self.preset!r} sets {name}, which is not a setting. Correct the preset.")
            setattr(self, name, _plain(name, settings[name], hints[name]))
        if "env_kwargs" in given and isinstance(settings.get("env_kwargs"), dict) and self.env_kwargs is not None:
            self.env_kwargs = settings["env_kwargs"] | self.env_kwargs
        if not (self.resume or self.evaluate) and _are_counts(self.total_timesteps, self.num_envs):
            vars(self).update(
                {name: value for name, value in self.all_derived().items() if name not in {*given, *settings}}
            )
        if isinstance(self.limit, dict) and isinstance(self.log_info, list):  # a limited value is also a logged one
            self.log_info = self.log_info + [key for key in self.limit if key not in self.log_info]
        vars(self).update(with_secrets(vars(self)))
        note_secrets(vars(self))
        if from_file and file and is_a_runs(file):
            self._require_trusted(file, from_file, named, own_kwargs)
        if (folder := self.resume or self.evaluate or self.init_from) and left_out:
            self._require_trusted(folder, set(settings), given, own_kwargs)
        self._as_built = dict(vars(self))

    def _resume_if_begun(self) -> None:
        if not (self.run_dir or self.resume):
            raise UsageError("--auto-resume needs to know the run's folder. Add --run-dir.")
        if self.run_dir and self.resume in (None, self.run_dir) and Path(self.run_dir, CONFIG).expanduser().exists():
            self.run_dir, self.resume = None, self.run_dir

    def _require_trusted(self, source: str, stored: set[str], named: set[str], own_kwargs: set[str]) -> None:
        """Vet what came from a saved run, and not from the user. `env_kwargs` may hold arguments from both."""
        if self.trust:
            return
        check_ranges(self)
        unused = {"teacher"} if self.evaluate else set()
        taken = {name: getattr(self, name) for name in stored - named - unused}
        if "env_kwargs" in stored & named:
            taken["env_kwargs"] = {key: value for key, value in self.env_kwargs.items() if key not in own_kwargs}
        require_trusted(taken, source)
        is_chosen = "track" not in taken and not taken.get("wandb_entity")
        if self.track and not (self.evaluate or is_chosen or is_marked("track", self.wandb_entity)):
            raise UsageError(
                f"{source} would send this run to Weights & Biases, under {self.wandb_entity or 'your account'}. "
                "Add --no-track, or --track and a --wandb-entity of yours (None for your account), or else --trust."
            )

    def _take_file(self, file: str, given: set[str]) -> set[str]:
        """Fill in what the file sets and was not given. Returns all that it sets."""
        hints, with_ranges = get_type_hints(type(self)), get_type_hints(type(self), include_extras=True)
        content = read_settings_file(file, self.algorithm, vars(self))
        for name, value in content.items():
            try:
                check_range(name, value := _plain(name, value, hints[name]), with_ranges[name])
            except UsageError as error:
                raise UsageError(f"In {file}: {error}") from None
            if name not in given:
                setattr(self, name, value)
            elif name == "env_kwargs":
                self.env_kwargs = value | (self.env_kwargs or {})
        return set(content)


def _are_counts(*values: Any) -> bool:
    return all(isinstance(value, int) and value > 0 for value in values)


def check_shared_settings(args: RunArgs) -> None:
    """Refuse what no script could run with. A script checks its own settings against each other."""
    check_ranges(args)
    note_secrets(vars(args))
    require_secrets(vars(args))
    if args.resume or args.evaluate:
        require_allowed(args, getattr(args, "_as_built", {}))  # a program may go on to assign one on purpose
    if args.stop_return is not None and args.eval_frequency == 0:
        raise UsageError("--stop-return needs validations. Set --eval-frequency above 0, or --stop-return None.")
    if args.keep_best and not (args.resume or args.evaluate or 0 < args.eval_frequency < args.total_timesteps):
        raise UsageError("--keep-best needs validations. Set --eval-frequency above 0 and below --total-timesteps.")
    if args.tensorboard and not args.evaluate:
        require_extra("tensorboard", "--tensorboard", "tensorboard")
    if args.sample_actions and not args.can_sample_actions:
        raise UsageError(
            f"--sample-actions needs a stochastic policy, and {args.algorithm} has none to draw from. "
            "Leave that flag out, or use algos/ppo.py."
        )
    if args.eval_env_kwargs and args.share_envs:
        raise UsageError("--eval-env-kwargs needs environments of its own, and --share-envs has none. Leave one out.")
    if args.limit and not args.takes_limits:
        raise UsageError(f"{args.algorithm} cannot keep a --limit. Use algos/ppo.py, ppo_units.py or sac.py.")
    for key, most in args.limit.items():
        if key not in args.log_info:
            raise UsageError(f"The limit on {key} was assigned afterwards. Give it as Args(limit=...) instead.")
        if type(most) not in (int, float) or not abs(most) < np.inf:
            raise UsageError(f"--limit {key}={most} is not a finite number. Give the most that is allowed: {key}=5")
    if args.step_timeout is not None and not workers_asked_for(args.vectorization, args.num_workers):
        raise UsageError("--step-timeout can only end a copy that has its own process. Add --vectorization async.")
    if args.reward_min is not None and args.reward_max is not None and args.reward_min >= args.reward_max:
        raise UsageError("--reward-min must be below --reward-max, or every reward is the same.")


def _plain(name: str, value: Any, hint: Any) -> Any:
    """A setting in the form that the command line gives, and that JSON and checkpoints can hold."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "env_id":
        if hasattr(value, "step") and not callable(value):
            raise UsageError("env_id is an open environment, and a run builds its own. Give its class or a factory.")
        if isinstance(value, str) and "://" in value:
            raise UsageError(f"--env-id {redact(value)} is a URL. Name an environment, and give that in --env-kwargs.")
        return name_of(value)
    if name in ("teacher", "baseline"):
        if value == "":
            raise UsageError(f"--{name} is empty. Name a rule, as module:function or path/to/file.py:function.")
        return name_of(value, mark_objects=True)
    if name == "env_wrappers" and isinstance(value, list | tuple):
        return [each if isinstance(each, str) and is_assignment(each) else name_of(each) for each in value]
    if name == "parameter_bounds" and isinstance(value, list | tuple):
        value = {"*": value}
    if (
        name in (*COMMANDS, "init_from") and value == ""
    ):  # an unset shell variable must not turn --resume into a new run
        raise UsageError(f"{flag(name)} is empty. Name a folder.")
    if name == "init_from" and isinstance(value, str):
        return str(Path(value).expanduser().absolute())
    if name.endswith(("env_kwargs", "limit")) and isinstance(value, dict):
        plain = {key: each for key, each in value.items() if is_plain(each)}
        return value | json.loads(json.dumps(plain, default=np.generic.item))
    if name in _JSON_EXAMPLES and value is not None:
        return _json_object(name, value)
    if name == "log_info" and isinstance(value, list | tuple) and all(isinstance(key, str) for key in value):
        return list(dict.fromkeys(value))
    if hint == list[str] and isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.generic):
        value = value.item()
    if hint in (int, int | None) and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _json_object(name: str, value: Any) -> dict[str, Any]:
    """Read JSON text, or check that a dict can be saved as JSON."""
    cure = f"Give a JSON object as one word, or key=value with no quotes: {flag(name)} {_JSON_EXAMPLES[name]}"
    try:
        parsed = read_literal(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{flag(name)} {redact(value)} is not valid JSON ({error}). {cure}") from None
    if not isinstance(parsed, dict):
        raise UsageError(f"{flag(name)} {redact(value)} is not a JSON object. {cure}")
    return parsed
