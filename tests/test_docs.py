"""The examples in the docs work, and their links lead somewhere."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGH = ROOT / "docs" / "own-environment.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_examples(page):
    namespace = {"__name__": __name__}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page, "python") and page != WALKTHROUGH], ids=lambda page: page.name
)
def test_python_examples_and_their_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_the_readmes_example_loads_a_run(tmp_path, monkeypatch):
    from algos.hyar import Args, train

    monkeypatch.chdir(tmp_path)
    train(Args(total_timesteps=128, pretrain_updates=1, eval_episodes=1, run_dir="runs/first"))
    run_examples(PAGES[0])


def test_the_walk_from_an_env_file_to_a_loaded_policy(tmp_path):
    def python(*arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    env_file, *later = blocks(WALKTHROUGH, "python")
    (tmp_path / "putting.py").write_text(env_file, encoding="utf-8")
    _, script, *flags = shlex.split(blocks(WALKTHROUGH, "bash")[0].replace("\\\n", " "))
    assert blocks(WALKTHROUGH, "text")[0] in python(ROOT / script, *flags, "--no-cuda")
    python("-c", "\n".join(later))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", ["actions", "envs", "nested", "timestep", "training"])
def test_the_toolkit_page_lists_every_public_name(package):
    page = (ROOT / "docs" / "toolkit.md").read_text(encoding="utf-8")
    (names,) = re.findall(rf"^\| `wrappers\.{package}` \|([^|]+)\|", page, re.MULTILINE)
    assert set(re.findall(r"\w+", names)) == set(importlib.import_module(f"wrappers.{package}").__all__)
