"""The two promises: released names keep working, and so do saved runs."""

import json
import shutil
from pathlib import Path

import optree
import pytest
import torch
from wrappers.training.episode_plot import plot_episodes
from wrappers.training.folder import read_episodes
from wrappers.training.runs_plot import plot_runs

from tests.released import names, runs
from tests.scripts import SCRIPTS, script, skip_pictures
from wrappers.training import read_metrics

UPDATE = "Run: python -m tests.released.update"
STORED = sorted(runs.HERE.glob("format*/*"))
every_stored_run = pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")


def test_no_released_name_flag_or_argument_is_gone():
    assert names.broken(names.listed(), names.current()) == []


def test_every_public_name_flag_and_argument_is_listed():
    assert sorted(names.current() - names.listed()) == [], UPDATE


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("f(a, b=..., *, c=...)", True),
        ("f(a=..., b=..., d=..., *, e=..., c=..., **more)", True),
        ("f(a, b=..., c=...)", True),
        ("f(a, d=..., b=..., *, c=...)", False),
        ("f(a, b, *, c=...)", False),
        ("f(a, *, b=..., c=...)", False),
        ("f(z, b=..., *, c=...)", False),
        ("f(a, b=...)", False),
        ("f(a, b=..., *, c=..., d)", False),
        ("g(a, b=..., *, c=...)", False),
        ("f", False),
    ],
)
def test_which_changes_break_a_caller(new, works):
    old = "f(a, b=..., *, c=...)"
    assert names.broken({old, "script --flag"}, {new, "script --flags"}) == [old] * (not works) + ["script --flag"]


def test_a_released_line_stays_listed_beside_its_wider_form():
    assert names.broken({"f(a)", "f(a, b=...)"}, {"f(a, b=...)"}) == []
    assert names.broken({"f(a)", "f(a, b=...)"}, {"f(a)"}) == ["f(a, b=...)"]


def test_every_script_has_a_stored_run():
    assert [name for name in SCRIPTS if runs.CURRENT / name not in STORED] == [], UPDATE


@every_stored_run
def test_a_stored_policy_acts_as_recorded(stored):
    recording = json.loads((stored / runs.RECORDING).read_text())
    actions, structure = optree.tree_flatten(runs.act(stored.name, stored, recording))
    expected, expected_structure = optree.tree_flatten([step["action"] for step in recording])
    assert structure == expected_structure
    assert actions == pytest.approx(expected, rel=1e-4, abs=1e-3)  # processors round differently


@every_stored_run
def test_a_stored_run_is_evaluated_and_resumed(stored, tmp_path, monkeypatch):
    skip_pictures(monkeypatch)
    module, folder = script(stored.name), Path(shutil.copytree(stored, tmp_path / "run"))
    before, rows = json.loads((folder / "summary.json").read_text()), read_metrics(folder)
    assert before["updates"] > 0
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["format_version"] == int(stored.parent.name[6:])

    evaluated = module.train(module.Args(evaluate=folder))
    assert evaluated["eval_return"] == pytest.approx(before["eval_return"], rel=0.01)

    after = module.train(module.Args(resume=folder, total_timesteps=2 * before["global_step"]))
    assert after["global_step"] == 2 * before["global_step"]
    assert after["updates"] > before["updates"]
    assert read_metrics(folder)[: len(rows)] == rows
    assert read_metrics(folder)[-1]["global_step"] == after["global_step"]
    episodes = read_episodes(stored)["return"].tolist()
    assert read_episodes(folder)["return"][: len(episodes)].tolist() == episodes


def test_stored_runs_are_plotted():
    assert {text.get_text() for text in plot_runs(STORED).legends[0].texts} >= {path.name for path in STORED}
    for stored in STORED:
        assert len(plot_episodes(stored).axes[0].lines[0].get_xdata()) == len(read_episodes(stored)["return"])
