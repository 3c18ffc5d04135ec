"""`hybridrl COMMAND`. Each command is a module here with a `main(argv)`, and is imported only when it is run."""

import argparse
import importlib
import sys
from collections.abc import Sequence

__all__ = ["main"]

_COMMANDS = {
    "check": "try an environment before training on it",
    "plot": "draw run folders",
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="hybridrl", description="Each command has its own --help.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).command

    from wrappers.training.console import as_a_program  # it loads torch, which the help above does without

    with as_a_program():
        importlib.import_module(f"{__name__}.{name}").main(words[1:])
