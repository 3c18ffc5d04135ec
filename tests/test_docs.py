"""The examples in the docs work, and their links lead somewhere."""

import dataclasses
import importlib
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from unittest import mock

import pytest
import torch
import tyro

from benchmark import scores
from benchmark.catalogue import select
from tests.scripts import ROOT, script, tiny_flags
from wrappers.training import RunArgs, parse_args
from wrappers.training.settings.ranges import flag

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGH, COPYING = ROOT / "docs" / "own-environment.md", ROOT / "docs" / "copying.md"
JOB = ROOT / "docs" / "walkthrough.md"  # which tests/wrappers/commands runs


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_examples(page):
    namespace = {"__name__": __name__}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if blocks(page, "python") and page not in (WALKTHROUGH, COPYING, JOB)],
    ids=lambda page: page.name,
)
@pytest.mark.filterwarnings("ignore::UserWarning:minari")  # it asks for an author, a link and more
def test_python_examples_and_their_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        run_examples(page)


def test_the_readmes_example_loads_a_run(tmp_path, monkeypatch):
    from algos.hyar import Args, train

    monkeypatch.chdir(tmp_path)
    train(Args(total_timesteps=128, pretrain_updates=1, eval_episodes=1, run_dir="runs/first"))
    run_examples(PAGES[0])


@pytest.mark.slow
def test_the_walk_from_an_env_file_to_a_loaded_policy(tmp_path):
    def python(*arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    env_file, *later = blocks(WALKTHROUGH, "python")
    (tmp_path / "putting.py").write_text(env_file, encoding="utf-8")
    _, file, *flags = shlex.split(blocks(WALKTHROUGH, "bash")[0].replace("\\\n", " "))
    assert blocks(WALKTHROUGH, "text")[0] in python(ROOT / file, *flags, "--no-cuda")
    python("-c", "\n".join(later))


def test_the_walk_through_a_change_to_a_copy(tmp_path, monkeypatch):
    from algos import hyar_paper
    from wrappers.training import plot

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    copy, softer, original, compare = map(shlex.split, "".join(blocks(COPYING, "bash")).splitlines())
    exec(copy[2], {})
    file = tmp_path / "softer.py"
    for diff in blocks(COPYING, "diff"):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
        assert file.read_text(encoding="utf-8").count(old) == 1
        file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")

    def critics(folder):
        return torch.load(f"{folder}/checkpoint.pt", weights_only=True)["parts"]["learner"]["critics.0.layers.0.weight"]

    tiny = tiny_flags("hyar_paper")
    for command in softer, original:
        monkeypatch.setattr(sys, "argv", [*command[1:], *tiny])
        runpy.run_path(command[1], run_name="__main__")
    assert compare[2] == plot.__name__
    plot.main(compare[3:])
    assert (tmp_path / "runs.png").exists()
    run_examples(COPYING)

    monkeypatch.setattr("wrappers.training.run.record.save_curves", lambda *_: None)
    changed = sys.modules.pop("softer")
    hyar_paper.train(parse_args(hyar_paper.Args, [*tiny, "--run-dir", "runs/hyar"]))
    assert torch.equal(critics("runs/original"), critics("runs/hyar"))

    def never_terminate(run, *action, step=hyar_paper.Run.step):
        """An untrained agent ends every episode of Goal in one step, and then no target has a value in it."""
        result = step(run, *action)
        return result._replace(terminated=result.terminated & False)

    monkeypatch.setattr(hyar_paper.Run, "step", never_terminate)
    for env_id in hyar_paper.PAPER_TASKS:
        flags = [*tiny, "--env-id", env_id, "--run-dir"]
        hyar_paper.train(parse_args(hyar_paper.Args, [*flags, env_id]))
        changed.train(parse_args(changed.Args, [*flags, f"softer-{env_id}"]))
        assert not torch.equal(critics(f"softer-{env_id}"), critics(env_id)), env_id


def commands(pattern):
    """The groups of every command in the docs that matches after its `python`."""
    text = "".join(code for page in PAGES for code in blocks(page, "bash")).replace("\\\n", " ")
    found = re.findall(rf"python {pattern}", text)
    assert found
    return found


def test_every_new_run_in_the_docs_has_flags_that_its_script_takes():
    for name, flags in commands(r"(?:algos/|-m algos\.)(\w+)(?:\.py)? (--env-id [^;\n]*)"):
        flags = shlex.split(flags, comments=True)
        assert parse_args(script(name).Args, flags).env_id.endswith(flags[1])


def test_every_benchmark_in_the_docs_has_something_to_run():
    for flags in commands(r"-m benchmark\.scores (.*)"):
        args = tyro.cli(scores.Args, args=shlex.split(flags, comments=True))
        assert select(args.suites, args.scripts, args.tasks)


def test_the_install_page_lists_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    cells = re.findall(r"^\| (`[^|]+)\|", (ROOT / "docs" / "install.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(re.findall(r"`([\w-]+)`", "".join(cells))) == set(extras)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_files_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_exist(page):
    links = re.findall(r"\]\(([\w/.-]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    assert [(file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))] == []


def test_the_runs_page_has_a_row_for_every_shared_flag():
    cells = re.findall(r"^\| (`--[^|]+)\|", (ROOT / "docs" / "runs.md").read_text(encoding="utf-8"), re.MULTILINE)
    listed = set(re.findall(r"--[\w-]+", "".join(cells))) - {"--no-cuda"}
    assert listed == {flag(field.name) for field in dataclasses.fields(RunArgs)}


@pytest.mark.parametrize("package", ["actions", "envs", "nested", "timestep", "training"])
def test_the_toolkit_page_lists_every_public_name(package):
    page = (ROOT / "docs" / "toolkit.md").read_text(encoding="utf-8")
    (names,) = re.findall(rf"^\| `wrappers\.{package}` \|([^|]+)\|", page, re.MULTILINE)
    assert set(re.findall(r"\w+", names)) == set(importlib.import_module(f"wrappers.{package}").__all__)
