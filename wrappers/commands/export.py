"""`hybridrl export`: a trained policy as one ONNX file, from the user's raw observation to the user's action."""

import argparse
import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from wrappers.commands._onnx import to_onnx
from wrappers.commands._scripts import Script
from wrappers.commands._whole_policy import WholePolicy
from wrappers.commands.export_check import TOLERANCE, Agreement, agreement, has_joint_mask, inputs_of, watch
from wrappers.commands.jobs import require_writable
from wrappers.console import say
from wrappers.envs.differences import space_differences
from wrappers.envs.names import is_file, name_of, short_name
from wrappers.envs.objects import unsaved
from wrappers.envs.policy import UserPolicy
from wrappers.envs.recipe import Recipe
from wrappers.envs.surroundings import OwnFolder
from wrappers.envs.trust import require_trusted
from wrappers.envs.words import is_assignment, read_arguments
from wrappers.errors import UsageError
from wrappers.observations.layout import ObservationLayout
from wrappers.redaction import note_secrets, redact, require_secrets
from wrappers.training.formats import upgraded_settings
from wrappers.training.plot.curves import read_settings
from wrappers.training.run.checkpoint import load_run, stored_checkpoint
from wrappers.training.run.seeding import streams_kept
from wrappers.training.run.writing import write_whole

_NEAR_TIES = 0.01  # the share of decisions that another runtime's rounding may tip the other way
_MOST_LISTED = 24


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="hybridrl export",
        description="Write a run's policy as an ONNX file, and check it against load_policy in the environment.",
        allow_abbrev=False,
    )
    parser.add_argument("run_dir", metavar="RUN", help="a run folder, or its best/")
    parser.add_argument("--output", metavar="FILE.onnx", help="(default: RUN/policy.onnx)")
    parser.add_argument("--script", metavar="FILE.py", help="the copy of a script that trained it, if that has moved")
    parser.add_argument("--env-id", help="the run's environment, if that has moved or was given as an object")
    parser.add_argument("--env-kwargs", nargs="+", default=[], metavar="KEY=VALUE", help="secrets, or more units")
    parser.add_argument("--env-wrappers", nargs="+", metavar="WORD", help="the run's, if they moved or take a secret")
    parser.add_argument("--trust", action="store_true", help="let the run call or run code that you have never named")
    note_secrets(list(argv))
    args = parser.parse_args(argv)
    run_dir = Path(args.run_dir).expanduser()
    output = Path(args.output or run_dir / "policy.onnx").expanduser()

    env_kwargs = read_arguments(args.env_kwargs)
    whole, found = export(run_dir, output, args.script, args.env_id, env_kwargs, args.env_wrappers, args.trust)
    for heading, leaves in ("Inputs", whole.inputs), ("Outputs", whole.outputs):
        say(f"{heading}:")
        for leaf in leaves[:_MOST_LISTED]:
            say(f"  {leaf.name}: {leaf.dtype} [{', '.join(map(str, ['batch', *leaf.shape]))}]")
        if leaves[_MOST_LISTED:]:
            say(f"  and {len(leaves) - _MOST_LISTED:,} more")
    for name, value in whole.first_state.items():
        say(f"Feed next_{name} back as {name}. An episode begins with {value.flatten()[0].item()} there.")
    but = f" but for {found.differing}, as rounding can decide a near tie" * bool(found.differing)
    within = f", and parameters within {found.largest_error:.1g} of their range" * bool(whole.task.actions.num_slots)
    say(f"Checked against load_policy on {found.decisions:,} observations: the same choices{but}{within}.")
    say(f"The output {whole.outputs[-1].name} was true on {found.trusted:,} of them. Fall back where it is false.")
    if whole.guard.ranges.places and not whole.guard.ranges.to_data():
        say("This run is from before training ranges were recorded, so readings are held only to their spaces.")
    say(f"Wrote {output}")


def export(
    run_dir: Path,
    output: Path,
    script_name: str | None = None,
    env_id: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    env_wrappers: list[str] | None = None,
    trust: bool = False,
) -> tuple[WholePolicy, Agreement]:
    """Nothing is written unless the file passes the check."""
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UsageError(f"--output is {output}. Name a file that ends in .onnx.")
    script = _script_of(run_dir, script_name, trust)
    if script.Args.why_not_exported:
        raise UsageError(
            f"A policy of {script.Args.algorithm} cannot be exported: {script.Args.why_not_exported}. "
            "Use load_policy in Python, or train another script, such as ppo."
        )
    require_writable(output.parent, "--output")
    args, policy = load_run(run_dir, script.Args)[0], script.module.load_policy(run_dir)
    if not isinstance(policy, UserPolicy):
        raise UsageError(f"The load_policy of {script.name} must return what task.user_policy gives, as ours do.")
    if args.sample_actions:
        warnings.warn("The run was scored with --sample-actions, and the file takes the likeliest.", stacklevel=1)

    given = {
        "env_id": name_of(env_id),
        "env_wrappers": [word if is_assignment(word) else name_of(word) for word in env_wrappers or ()],
    }
    given = {name: value for name, value in given.items() if value}
    if not trust:
        saved = {name: getattr(args, name) for name in ("env_id", "env_kwargs", "env_wrappers") if name not in given}
        require_trusted(saved, run_dir)
    gone = unsaved(args.env_kwargs) if env_id else []  # a factory may load what the run was given as an object
    given["env_kwargs"] = {key: each for key, each in args.env_kwargs.items() if key not in gone} | (env_kwargs or {})
    settings = vars(args) | given
    require_secrets({name: settings[name] for name in ("env_id", "env_kwargs", "env_wrappers")})
    recipe = Recipe(settings)
    with streams_kept(torch.device("cpu"), args.seed), OwnFolder(), contextlib.closing(recipe.make()) as env:
        if script.Args.takes_any_number_of_units and (env_id or env_kwargs):
            policy = script.module.load_policy(run_dir, env)
        _require_same_spaces(policy.task, env, recipe.env_id)
        decisions = watch(policy, env)
    whole = WholePolicy(policy, has_joint_mask(decisions))
    example = [batch[0] for batch in inputs_of(whole, decisions).values()]
    step, folder = stored_checkpoint(run_dir)["progress"]["global_step"], run_dir.resolve()
    name = f"{folder.parent.name}/best" if folder.name == "best" else folder.name  # and no path of this machine
    run = {"name": name, "algorithm": args.algorithm, "env_id": short_name(args.env_id), "seed": args.seed}
    model = to_onnx(whole, example, script.module, redact(run) | {"global_step": step}).SerializeToString()
    found = agreement(model, whole, decisions)
    if found.differing > _NEAR_TIES * found.decisions:
        raise UsageError(
            f"The exported policy differs from load_policy on {found.differing} of {found.decisions} observations, in "
            f"a choice or by over {TOLERANCE:g} of a range, so it was not written. Look for random draws or NumPy in "
            "the script's policy, and for readings that do not fit the dtype of their space."
        )
    with write_whole(output) as file:
        file.write(model)
    return whole, found


def _require_same_spaces(task: ObservationLayout, env: gym.Env, env_id: str) -> None:
    pairs = (task.observation_space, env.observation_space), (task.actions.space, env.action_space)
    for name, (trained, found) in zip(("observation", "action"), pairs, strict=True):
        if difference := next(space_differences(name, trained, found), None):
            raise UsageError(
                f"The policy was trained on another {name} space than that of {env_id}: {difference}. "
                "Name the environment that it was trained on with --env-id."
            )


def _script_of(run_dir: Path, given: str | None, trust: bool) -> Script:
    algorithm = upgraded_settings(read_settings(run_dir))["algorithm"]
    name = given or stored_checkpoint(run_dir)["progress"].get("script") or algorithm
    if is_file(name) and not (given or trust):
        require_trusted({"script": name}, run_dir, "add --trust, or name the script with --script")
    try:
        return Script(name)
    except UsageError as error:
        raise UsageError(f"{error} Name the script that trained {run_dir} with --script.") from None
