"""Which code made a result: a short digest of each source file that decides what is learned."""

import ast
import hashlib
import re
from pathlib import Path

from benchmark.catalogue import ROOT, Suite

# Files, logs and flags are left out, or every commit would put every result out of date.
LEARNING = (
    "wrappers/nested/_multi_categorical.py",
    "wrappers/training/replay/replay.py",
    "wrappers/training/task/rewards.py",
    "wrappers/training/task/scaling.py",
)
TASKS = {
    "Platform": "wrappers/envs/_platform.py",
    "Goal": "wrappers/envs/_goal.py",
    "CatchPoint|HardMove": "wrappers/envs/_points.py",
    "Moving|Sliding": "wrappers/envs/_moving.py",
    **{
        f"applied:{file.stem.title()}": f"benchmark/applied/{file.name}" for file in ROOT.glob("benchmark/applied/*.py")
    },
}
# A file's digest after a fix, and before it, where the fix alters only runs that would have failed.
SAME_RESULTS = {
    "4918de9e": "5d950bd0",  # rewards.py, for logs of another number of copies than the run's
}


def digest(file: Path) -> str:
    """Comments and layout do not count. Nor do a script's checks, loaders and settings, which a result has by value."""
    tree = ast.parse(file.read_bytes())
    names = [getattr(statement, "name", "") for statement in tree.body]
    if "Args" in names:
        after = tree.body[names.index("Args") + 1 :]
        tree.body = [each for each in after if not getattr(each, "name", "").startswith(("load_", "check_settings"))]
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    # ast.dump would differ between versions of Python.
    words = [
        (type(node).__name__, [value for _, value in ast.iter_fields(node) if isinstance(value, str | int | float)])
        for node in ast.walk(tree)
    ]
    short = hashlib.sha256(repr(words).encode()).hexdigest()[:8]
    return SAME_RESULTS.get(short, short)


def code_of(suite: Suite) -> dict[str, str]:
    """Today's digests of the suite's program, of its task if that is ours, and of what our scripts learn through."""
    files = [suite.words[0], *(f"algos/{name}.py" for name in suite.uses)]
    if not suite.script.startswith("sb3_"):
        files += LEARNING
    files += [file for pattern, file in TASKS.items() if re.search(f"({pattern})-v0", suite.command)]
    return {file: digest(ROOT / file) for file in files if (ROOT / file).exists()}  # the run will say so
