"""Scripts repeat code so that each stands alone. A fix to one must reach the others."""

import ast
import collections
import difflib

import pytest

from tests.scripts import ROOT, SCRIPTS

# Every script has these, in its own way.
OWN = {"Args", "Agent", "Learner", "check_settings", "learn", "load_policy", "train"}
# Name -> the scripts whose version is meant to differ. Every other repeat of a name must be the same text.
VARIANTS = {}


def definitions(sources):
    """Name -> script -> the text of its top-level function or class."""
    found = collections.defaultdict(dict)
    for script, source in sources.items():
        lines = source.splitlines()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min(each.lineno for each in (node, *node.decorator_list))
                found[node.name][script] = lines[first - 1 : node.end_lineno]
    return found


def drift(versions):
    """How each version differs from the commonest."""
    usual = max(versions, key=lambda script: list(versions.values()).count(versions[script]))
    diffs = (
        difflib.unified_diff(versions[usual], text, usual, script, lineterm="") for script, text in versions.items()
    )
    return "\n".join(line for diff in diffs for line in diff)


SOURCES = {name: (ROOT / "algos" / f"{name}.py").read_text(encoding="utf-8") for name in SCRIPTS}
REPEATS = {name: versions for name, versions in definitions(SOURCES).items() if len(versions) > 1 and name not in OWN}


@pytest.mark.parametrize("name", REPEATS)
def test_a_repeated_definition_has_not_drifted(name):
    versions = {script: text for script, text in REPEATS[name].items() if script not in VARIANTS.get(name, ())}
    if difference := drift(versions):
        pytest.fail(f"Make these the same, or list the script in VARIANTS:\n{difference}", pytrace=False)


def test_every_listed_variant_still_differs():
    for name, scripts in VARIANTS.items():
        for script in scripts:
            assert list(REPEATS[name].values()).count(REPEATS[name][script]) < len(REPEATS[name]), (name, script)


def test_a_changed_decorator_or_line_is_found():
    sources = {"a": "def f():\n    return 2\n", "b": "@cached\ndef f():\n    return 1\n"}
    sources |= dict.fromkeys("cd", "x = 0\ndef f():\n    return 1\n")
    changes = [line for line in drift(definitions(sources)["f"]).splitlines() if line[0] in "+-"]
    assert changes == ["--- c", "+++ a", "-    return 1", "+    return 2", "--- c", "+++ b", "+@cached"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_as_the_others_do(name):
    assert SOURCES[name].endswith('__main__":\n    with command_line(Args) as args:\n        train(args)\n')
