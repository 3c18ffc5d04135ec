"""A script's command line: flags in, and a plain message out when the input is bad."""

import argparse
import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

import tyro

from wrappers.errors import UsageError
from wrappers.training.ranges import check_ranges, flag
from wrappers.training.settings import RunArgs

_Args = TypeVar("_Args", bound=RunArgs)

# These decide the other flags' defaults, or are JSON, whose errors we word ourselves.
_READ_FIRST = ("env_id", "env_kwargs", "ownership", "preset", "resume", "evaluate")
_REGISTRY = tyro.constructors.ConstructorRegistry()


def parse_args(args_class: type[_Args], argv: Sequence[str] | None = None) -> _Args:
    """Read flags into a script's `Args`. A flag that is given wins over the preset, even if it equals the default."""
    words = [spelt for word in (sys.argv[1:] if argv is None else argv) for spelt in _respell(word, args_class)]
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in _READ_FIRST:
        first.add_argument(flag(name))
    given = vars(first.parse_known_args(words)[0])
    defaults = args_class(**{name: value for name, value in given.items() if value != "None"})
    check_ranges(defaults)  # tyro would only warn of an edited config.json
    return tyro.cli(args_class, args=words, default=defaults, registry=_REGISTRY)


@contextlib.contextmanager
def command_line(args_class: type[_Args]) -> Iterator[_Args]:
    """Yield the parsed flags. Bad input, here or in the block, ends the program with a message and no traceback."""
    try:
        yield parse_args(args_class)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


@_REGISTRY.primitive_rule
def _whole_numbers(field: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
    """Take 1e6 for an int."""

    def read(words: list[str]) -> int:
        if not float(words[0]).is_integer():
            raise ValueError(f"{words[0]} is not a whole number")
        return int(float(words[0]))

    if field.type is not int:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def _respell(word: str, args_class: type[RunArgs]) -> list[str]:
    """Turn spellings that people and sweep agents use, and that tyro refuses, into those it takes."""
    if match := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
        name, value = match[1].replace("-", "_"), match[2]
        switches = {field.name for field in dataclasses.fields(args_class) if isinstance(field.default, bool)}
        if name in switches and value and value.lower() in ("true", "false"):
            return [flag(name if value.lower() == "true" else f"no_{name}")]
        return [flag(name)] if value is None else [f"{flag(name)}={value}"]
    return [word]
