"""The public names, one a line, as the code has them now."""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import re
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import gymnasium as gym
from wrappers.training.ranges import flag

from tests.scripts import ROOT, SCRIPTS, script
from wrappers.training import RunArgs, plot

LIST = Path(__file__).with_name("names.txt")
PACKAGES = ["wrappers", *sorted(f"wrappers.{path.parent.name}" for path in ROOT.glob("wrappers/*/__init__.py"))]


def listed():
    return set(LIST.read_text().splitlines())


def current():
    lines = {
        f"gymnasium {name}" for name, spec in gym.registry.items() if str(spec.entry_point).startswith("wrappers.")
    }
    for module in [*map(importlib.import_module, PACKAGES), *map(script, SCRIPTS)]:
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    for name in SCRIPTS:
        lines.update(f"algos.{name} {words}" for words in flags(script(name).Args))
    for command in "runs", "episodes":
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            plot.main([command, "--help"])
        lines.update(f"{plot.__name__} {command} {each}" for each in re.findall(r"\[(--[\w-]+)", shown.getvalue()))
    return lines


def flags(args_class):
    hints = get_type_hints(args_class)
    for field in dataclasses.fields(args_class):
        hint = hints[field.name]
        yield flag(field.name)
        if hint is bool:
            yield flag(f"no_{field.name}")
        choices = [each for part in (hint, *get_args(hint)) if get_origin(part) is Literal for each in get_args(part)]
        yield from (
            f"{flag(field.name)} {each}" for each in (args_class.presets if field.name == "preset" else choices)
        )


def describe(name, value):
    """A function with its arguments, or a class with its own and those of its methods."""
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield name + arguments(value)
    elif not inspect.isclass(value) or issubclass(value, RunArgs):  # whose arguments are the flags
        yield name
    else:
        yield name if issubclass(value, BaseException | enum.Enum) else name + arguments(value)
        ours = [owner for owner in value.__mro__ if owner.__module__.startswith(("wrappers", "algos"))]
        members = {each for owner in ours for each in vars(owner) if not each.startswith("_")}
        for member in members:
            found = getattr(value, member)
            yield f"{name}.{member}" + (
                arguments(found) if inspect.isfunction(found) or inspect.ismethod(found) else ""
            )


def arguments(function):
    """Such as `(frequency, start=...)`. Defaults may be retuned, so only their presence is listed."""
    plain = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def still_works(old, new):
    """Whether the line `new` only adds optional arguments to `old`, or makes some optional."""
    if "(" not in old or old.partition("(")[0] != new.partition("(")[0] or "(" not in new:
        return old == new
    (old_placed, old_named), (new_placed, new_named) = _split(old), _split(new)
    before, after = old_placed | old_named, new_placed | new_named
    return (
        list(new_placed)[: len(old_placed)] == list(old_placed)
        and all(name in after and after[name] >= optional for name, optional in before.items())
        and all(optional for name, optional in after.items() if name not in before)
    )


def _split(line):
    """Name -> whether it is optional, for the arguments that have a position and for those that have only a name."""
    placed, named = {}, {}
    group = placed
    for word in re.findall(r"[^(), ]+", line.partition("(")[2]):
        if word.startswith("**"):
            named["**"] = True
        elif word.startswith("*"):
            placed |= {"*": True} if word != "*" else {}
            group = named
        elif word != "/":
            group[word.removesuffix("=...")] = word.endswith("=...")
    return placed, named


def broken(released, now):
    """The released lines that a user's code could no longer rely on."""
    return sorted(old for old in released - now if not any(still_works(old, new) for new in now))
