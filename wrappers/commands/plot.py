"""`hybridrl plot`: draw run folders."""

from collections.abc import Sequence

from wrappers.training.plot import command


def main(argv: Sequence[str]) -> None:
    command.main(argv, prog="hybridrl plot")
