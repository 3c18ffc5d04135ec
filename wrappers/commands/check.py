"""`hybridrl check ENV`: how an environment is read, what random play does in it, and what would spoil training."""

import argparse
import contextlib
import dataclasses
import functools
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import get_type_hints

import numpy as np
import torch
from gymnasium import spaces

from wrappers.commands import _advice, _habits
from wrappers.commands._habits import ONE_COPY, Finding
from wrappers.commands._rule import rule_lines
from wrappers.commands._scripts import Script, python_command
from wrappers.commands._trial import Reading, Trial
from wrappers.console import is_ours, say
from wrappers.cores import available_cores
from wrappers.envs.compiled import is_compiled
from wrappers.envs.environments import Environments
from wrappers.envs.names import short_name
from wrappers.envs.pace import may_fork
from wrappers.envs.reading import read_task
from wrappers.errors import UsageError
from wrappers.redaction import redact, scrub
from wrappers.training.run.info_check import require_info_keys
from wrappers.training.run.seeding import streams_kept
from wrappers.training.settings.args import RunArgs, check_shared_settings
from wrappers.training.settings.command_line import respell
from wrappers.training.settings.ranges import flag

_SLOW_STEP_SECONDS = 1e-3  # from here on, workers pay for their messages
_MOST_READINGS_SHOWN = 8
_NOISE = re.compile("unwrapped version|symmetric and normalized|probably too (low|high)|precision lowered|render")


@dataclasses.dataclass(kw_only=True)
class _Args(RunArgs):
    algorithm = "check"
    presets = {"default": {}}  # noqa: RUF012
    takes_many_choices = takes_dependent_choices = takes_limits = True


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="hybridrl check",
        description="Play an environment at random, and look for the habits that spoil training.",
        epilog="The flags but --seconds mean what they do in a script.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("env_id", metavar="ENV", help="an id, module:Id-v0, module:Name or path/to/file.py:Name")
    parser.add_argument("--seconds", type=float, default=3.0, help="the most to spend on random play (default: 3)")
    for name in "env_kwargs", "ownership", "parameter_bounds", "limit":
        parser.add_argument(flag(name), metavar="KEY=VALUE ...")
    parser.add_argument("--env-wrappers", nargs="*", metavar="WRAPPER")
    parser.add_argument("--baseline", metavar="RULE")
    parser.add_argument("--log-info", nargs="*", metavar="KEY")
    parser.add_argument("--index-kwarg", metavar="NAME")
    parser.add_argument("--share-envs", action="store_true", help="and here, never open a second copy")
    for name in "max_episode_steps", "max_sequence_length", "seed":
        parser.add_argument(flag(name), type=float, metavar="N")  # which takes 1e3; Args refuses a fraction
    settings = vars(parser.parse_args(respell(argv, get_type_hints(_Args))))
    if not (seconds := settings.pop("seconds")) > 0:
        raise UsageError(f"--seconds must be above 0, but is {seconds}.")
    args = _Args(**settings)
    check_shared_settings(args)

    with streams_kept(torch.device("cpu"), args.seed):
        findings = _examine(args, seconds)
    _report("Problems", [each for each in findings if each.is_problem], otherwise="No problems found.")
    _report("Notes", [each for each in findings if not each.is_problem])
    scripts = [each for each in findings if each.script and (not args.limit or Script(each.script).Args.takes_limits)]
    command = functools.partial(_command, argv, settings["env_id"], findings)
    for guess in (each for each in scripts if each.is_guess):
        say(f"\nIf that guess is right, or with its shapes corrected:\n  {command(guess.script, guess.wrapper)}")
    best = next((each for each in scripts if not each.is_guess), Finding("PPO takes every space.", script="ppo"))
    say(f"\nTrain with:\n  {command(best.script, best.wrapper)}")


def _examine(args: _Args, seconds: float) -> list[Finding]:
    findings: list[Finding] = []
    is_batched, args.vectorization = is_compiled(args), "sync"
    with _warnings_into(findings):
        task = read_task(args)
        is_single = not (is_batched or task.is_batched)
        say(f"Checking {short_name(args.env_id)}\n{task.describe()}")
        if args.log_info:
            require_info_keys(args, task)
        with contextlib.closing(Environments(args, task, 1)) as envs:
            trial = Trial(envs, args.seed, seconds)
            _describe(trial)
            findings += [*_habits.readings_outside(trial), *_habits.no_end(trial)]
            seeding = list(_habits.state_survives_reset(envs, trial)) or list(_habits.seed_ignored(envs, trial))
            findings += seeding
            if is_single:  # training puts only separate copies in groups
                say(f"Luck: {_advice.on_luck(envs, trial, seconds)}")
            if args.baseline:
                say("\n".join(rule_lines(args, envs, seconds)))
        findings += _habits.gymnasiums_checker(args, task)
    if args.share_envs:
        findings.append(Finding("No second copy was tried. Raise --num-envs to as many as may be open.", ONE_COPY))
    elif not is_batched:
        findings += _habits.second_copy(args, task, trial, repeats=not any(each.is_problem for each in seeding))
    is_slow = trial.step_seconds > _SLOW_STEP_SECONDS and is_single and available_cores() > 1
    if is_slow and not any(each.flags.keys() & {"--num-envs", "--vectorization"} for each in findings):
        if may_fork():
            findings.append(Finding("Steps are slow, so training will share them among processes, or say why not."))
        else:
            workers = {"--num-workers": str(min(available_cores(), 8))}
            findings.append(Finding("Steps are slow enough to gain from workers.", workers))
    findings += [*_advice.on_memory(trial), *_advice.on_units(trial, can_wrap=is_single and not task.agents)]
    return list({each.text: each for each in findings}.values())


@contextlib.contextmanager
def _warnings_into(findings: list[Finding]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for each in caught:
        text = re.sub(r"\x1b\[\d+m|WARN: ", "", str(each.message))
        if "WARN: " not in str(each.message):
            findings.append(Finding(text, is_problem=is_ours(each.filename)))
        elif not _NOISE.search(text):
            findings.append(Finding(f"Gymnasium's checker: {text}"))


def _describe(trial: Trial) -> None:
    lengths, rewards = trial.episodes.lengths, trial.rewards
    if trial.allowed_share is not None:
        say(f"Masks: they allow {trial.allowed_share:.0%} of the values, on average")
    if trial.mean_bounds is not None:
        widths = trial.task.actions.high - trial.task.actions.low
        left = np.diff(trial.mean_bounds, axis=0)[0] / np.where(widths, widths, 1) + (widths == 0)
        say(f"Action bounds: they leave {left.mean():.0%} of a parameter's range, on average")
    say(f"Speed: {1000 * trial.step_seconds:.3g} ms a step, resets included, over {len(rewards):,} steps")
    if len(lengths):
        ends = f"{len(lengths) - trial.truncations:,} terminated and {trial.truncations:,} truncated"
        say(f"Episodes: {lengths.min():,} to {lengths.max():,} steps, {lengths.mean():.4g} on average; {ends}")
    say("Readings:")
    for part in trial.readings[:_MOST_READINGS_SHOWN]:
        say(f"  {part.name} {_range([part])}")
    if rest := trial.readings[_MOST_READINGS_SHOWN:]:
        say(f"  {len(rest):,} more {_range(rest)}")
    say(
        f"Rewards: from {rewards.min():.4g} to {rewards.max():.4g}, {rewards.mean():.4g} on average, "
        f"and 0 on {np.mean(rewards == 0):.0%} of the steps"
    )
    if len(lengths):
        say(f"Random play: {trial.score} over {len(lengths):,} episodes")


def _range(parts: list[Reading]) -> str:
    if len(parts) == 1 and isinstance(space := parts[0].space, spaces.Discrete) and parts[0].most.any():
        seen = space.start + np.flatnonzero(parts[0].most)  # it is one-hot, or all 0 in an empty place
        return f"from {seen[0]} to {seen[-1]}"
    least, most, offsets = (np.concatenate(column) for column in list(zip(*parts, strict=True))[2:])
    low, high = (least + offsets).argmin(), (most + offsets).argmax()
    return f"from {_habits.shown(least[low], offsets[low])} to {_habits.shown(most[high], offsets[high])}"


def _report(heading: str, findings: list[Finding], otherwise: str = "") -> None:
    if findings or otherwise:
        say(f"\n{heading}:" if findings else f"\n{otherwise}")
    for each in findings:
        say(textwrap.fill(scrub(each.text), 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))


def _command(argv: Sequence[str], env_id: str, findings: list[Finding], script: str, wrapper: Sequence[str]) -> str:
    """The user's own flags as they were typed, and those that the findings call for."""
    given = [part for word in argv for part in (word.split("=", 1) if word.startswith("--env-wrappers=") else [word])]
    given.remove(env_id)
    for index, word in enumerate(given):
        if word.partition("=")[0] == "--seconds":
            del given[index : index + 1 + ("=" not in word)]
    added = {name: value for each in findings for name, value in each.flags.items() if name not in given}
    given += [word for pair in added.items() for word in pair if word]
    if wrapper:  # outside the user's own
        given += ["--env-wrappers"] * ("--env-wrappers" not in given)
        start = given.index("--env-wrappers") + 1
        end = next((index for index in range(start, len(given)) if given[index].startswith("--")), len(given))
        given[end:end] = wrapper
    return python_command("-m", f"algos.{script}", *redact(["--env-id", env_id, *given]))
