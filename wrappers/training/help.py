"""`--help`: a script's flags under headings, with the descriptions that stand below its settings."""

import argparse
import ast
import contextlib
import dataclasses
import fnmatch
import inspect
import itertools
import json
import re
import shlex
import shutil
import textwrap
import types
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from wrappers.training.ranges import flag
from wrappers.training.settings import RunArgs

_INDENT = 32
# Scripts use one name for one idea, so a name is enough to place a setting. The first pattern that matches decides.
_SHARED_GROUPS = {
    "Environment": "env_* ownership max_episode_steps num_envs vectorization",
    "Run": "preset exp_name seed total_timesteps cuda num_threads",
    "Evaluation": "eval_* validation_* stop_return *video*",
    "Weights & Biases": "track wandb_*",
    "Files and resuming": "*",
}
_SCRIPT_GROUPS = {
    "Evaluation": "eval_*",
    "Observations and rewards": "observation_* scale_rewards reward_min reward_max",
    "Networks": "hidden_* second_hidden_size activation",
    "Optimiser": "optimiser learning_rate actor_learning_rate anneal_lr max_grad_norm weight_decay",
    "Returns and targets": "gamma discount_by_duration n_step gae_lambda tau target_network_frequency",
    "Batches and updates": "batch_size buffer_size learning_starts train_frequency gradient_steps policy_frequency "
    "num_steps num_minibatches update_epochs",
    "Exploration": "exploration_* start_e end_e noise_decay_* noise_ladder random_* *ent_coef anneal_entropy",
}


def help_text(args: RunArgs) -> str:
    """Every flag of a script, with the values in `args` as the defaults."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [FLAGS]",
        description=inspect.getdoc(type(args)),
        epilog="Flags also take the form --name_like_this=value.\nWhole numbers may be written as 1e6 or 1_000_000.",
        formatter_class=lambda prog: argparse.RawTextHelpFormatter(prog, max_help_position=_INDENT),
        add_help=False,
    )
    width = max(shutil.get_terminal_size().columns - _INDENT, 30)
    own = f"{args.algorithm}'s own settings"
    groups = {
        title: parser.add_argument_group(title) for title in dict.fromkeys([*_SHARED_GROUPS, *_SCRIPT_GROUPS, own])
    }
    hints, described, shared = get_type_hints(type(args)), descriptions(type(args)), RunArgs.__dataclass_fields__
    for name in (field.name for field in dataclasses.fields(args)):
        group = groups[_title(name, _SHARED_GROUPS if name in shared else _SCRIPT_GROUPS) or own]
        text = f"{described.get(name, '')} (default: {_as_typed(getattr(args, name))})"
        text = textwrap.fill(text.strip(), width, break_on_hyphens=False).replace("%", "%%")
        if hints[name] is bool:
            group.add_argument(flag(name), flag(f"no_{name}"), action="store_true", help=text)
        else:
            group.add_argument(flag(name), metavar=_metavar(hints[name]), help=text)
    return parser.format_help()


def descriptions(args_class: type) -> dict[str, str]:
    """The string below each setting. One that a script redefines without a string keeps its parent's."""
    found = {}
    for owner in reversed(args_class.__mro__[:-1]):
        with contextlib.suppress(OSError, TypeError):  # a class typed into a prompt has no source
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
            for pair in itertools.pairwise(getattr(definition, "body", [])):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        found[name] = re.sub(r"\s+", " ", text)
    return found


def _title(name: str, groups: dict[str, str]) -> str | None:
    titles = (title for title, names in groups.items() for each in names.split() if fnmatch.fnmatchcase(name, each))
    return next(titles, None)


def _metavar(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return "|".join(map(_metavar, parts))
    if origin is Literal:
        return "{" + ",".join(map(str, parts)) + "}"
    if origin in (list, tuple):
        return f"{_metavar(parts[0])}..."
    return {dict: "JSON", type(None): "None"}.get(origin or hint) or getattr(hint, "__name__", "value").upper()


def _as_typed(value: Any) -> str:
    if isinstance(value, dict):
        return shlex.quote(json.dumps(value))
    return " ".join(map(str, value)) or "[]" if isinstance(value, list | tuple) else str(value)
