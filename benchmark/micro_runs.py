"""Say which scripts learn otherwise than at a base commit, from tiny seeded runs on both sides.

    python -m benchmark.micro_runs main
    python -m benchmark.micro_runs HEAD~3 --scripts ppo hyar

Each side takes the flags of its own tests/algos/SCRIPT/tiny.txt. The exit status is 1 if any script differs: then run
benchmark.canaries. These runs are too short to show a change that acts only late, or only on other tasks.
"""

import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from benchmark.suites.catalogue import ROOT
from wrappers import UsageError

TIMES = {"seconds", "charts/SPS", "eval/seconds"}
# One process makes all of a side's runs, as starting Python takes longer than they do.
TRAIN = """
import importlib, json, sys
from wrappers.training import parse_args
for name, flags in json.load(sys.stdin):
    script = importlib.import_module(f"algos.{name}")
    script.train(parse_args(script.Args, flags))
"""


@dataclass
class Args:
    base: tyro.conf.Positional[str] = "HEAD"
    """the commit to compare the working tree with"""
    scripts: list[str] = field(default_factory=list)
    """by default all that both sides have"""
    seeds: int = 2
    """runs of each script"""


def extract(commit: str, folder: Path) -> None:
    command = ["git", "archive", "--format=zip", "--end-of-options", commit]
    if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        raise UsageError(f"git cannot read {commit!r}. Name a commit.\n{archive.stderr.decode()}")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)


def tiny_flags(tree: Path) -> dict[str, list[str]]:
    return {file.parent.name: shlex.split(file.read_text()) for file in sorted(tree.glob("tests/algos/*/tiny.txt"))}


def train(tree: Path, scripts: list[str], seeds: int, output: Path) -> dict[str, list[dict[str, float]]]:
    """Each script's logged rows, seed after seed."""
    flags, folders = tiny_flags(tree), {name: [output / f"{name}-{x}" for x in range(seeds)] for name in scripts}
    runs = [
        (name, [*flags[name], "--no-cuda", f"--seed={seed}", f"--run-dir={folder}"])
        for name in scripts
        for seed, folder in enumerate(folders[name], 1)
    ]
    env = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(
        [sys.executable, "-c", TRAIN], input=json.dumps(runs), cwd=tree, env=env, capture_output=True, text=True
    )
    if ended.returncode:
        raise UsageError(f"A run failed in {tree}:\n{ended.stderr[-2000:]}")
    return {
        name: [json.loads(line) for run in folders[name] for line in (run / "metrics.jsonl").read_text().splitlines()]
        for name in scripts
    }


def first_difference(before: list[dict[str, float]], now: list[dict[str, float]]) -> str | None:
    """Among the values that both sides log."""
    for old, new in zip(before, now, strict=False):
        for name in old:
            if name in new and name not in TIMES and old[name] != new[name]:
                return f"{name} at step {old['global_step']} was {old[name]}, and is {new[name]}"
    return None if len(before) == len(now) else f"{len(before)} rows were logged, and now {len(now)}"


def main(args: Args) -> int:
    if args.seeds < 1:
        raise UsageError("--seeds must be above 0.")
    with tempfile.TemporaryDirectory() as scratch:
        extract(args.base, base := Path(scratch, "base"))
        common = [name for name in tiny_flags(ROOT) if name in tiny_flags(base)]
        if unknown := [name for name in args.scripts if name not in common]:
            raise UsageError(f"{unknown[0]!r} is not a script of both sides. Choose from: {', '.join(common)}.")
        scripts = args.scripts or common
        before = train(base, scripts, args.seeds, Path(scratch, "before"))
        now = train(ROOT, scripts, args.seeds, Path(scratch, "now"))
    differences = {name: first_difference(before[name], now[name]) for name in scripts}
    for name, difference in differences.items():
        print(f"{name}: {f'DIFFERS: {difference}' if difference else 'the same'}")
    return int(any(differences.values()))


if __name__ == "__main__":
    try:
        sys.exit(main(tyro.cli(Args, description=__doc__)))
    except UsageError as error:
        sys.exit(f"error: {error}")
