"""The launcher, with a stand-in for a script so that each run takes milliseconds."""

import json
import shutil
from dataclasses import replace

import pytest

from benchmark import canaries, scores
from benchmark.suites import catalogue
from benchmark.suites.catalogue import Suite, read_suites, select
from benchmark.suites.job import read_curve
from wrappers import UsageError

# It scores its seed. With a file named `break` beside it, seed 2 leaves a checkpoint and fails.
STAND_IN = """
import json, pathlib, sys
flags = dict(word[2:].split("=") for word in sys.argv[1:] if "=" in word)
here, run = pathlib.Path(__file__).parent, pathlib.Path(flags.get("resume") or flags["run-dir"])
with (here / "calls").open("a") as calls:
    print("resume" if "resume" in flags else flags["seed"], file=calls)
if "resume" not in flags:
    run.mkdir()
    (run / "config.json").write_text(json.dumps({"seed": int(flags["seed"]), "rate": flags["rate"]}))
    (run / "checkpoint.pt").touch()
seed = json.loads((run / "config.json").read_text())["seed"]
if seed == 2 and (here / "break").exists():
    sys.exit("it broke")
(run / "metrics.jsonl").write_text(json.dumps({"global_step": 8, "seconds": 1, "eval/return": seed}))
summary = {"global_step": 8, "seconds": 1, "eval_return": seed, "eval_success": 0, "init_from": str(here)}
(run / "summary.json").write_text(json.dumps(summary))
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs the stand-in's suite. Returns the exit status, the result file and the calls that were made."""
    (tmp_path / "script.py").write_text(STAND_IN)

    def launch(rate=1, resumable=True, commit="abc", **settings):
        monkeypatch.setattr(scores, "current_commit", lambda: commit)
        suite = Suite("toy", "task", f"{tmp_path / 'script.py'} --rate={rate}", range(1, 4), resumable)
        monkeypatch.setattr(catalogue, "read_suites", lambda: {suite.name: suite})
        (tmp_path / "calls").write_text("")
        status = scores.main(scores.Args(["toy-task"], output=tmp_path, work=tmp_path / "work", **settings))
        results = json.loads((tmp_path / "toy-task.json").read_text())
        return status, results, sorted((tmp_path / "calls").read_text().split())

    return launch


def test_a_failure_is_reported_and_never_averaged_away(launch, tmp_path, capsys):
    (tmp_path / "break").touch()
    status, results, _ = launch(jobs=2)
    assert status == 1
    assert [run.get("eval_return") for run in results["runs"]] == [1, None, 3]
    assert results["runs"][1] == {"seed": 2, "error": "it broke", "status": 1}
    assert "1 of 3 runs failed, so it has no mean" in capsys.readouterr().out


def test_a_result_names_no_folder_of_the_machine_that_made_it(launch):
    assert not any("init_from" in run for run in launch()[1]["runs"])


def test_a_failure_never_replaces_a_result(launch, tmp_path):
    before = launch()[1]
    (tmp_path / "break").touch()
    assert launch(fresh=True)[:2] == (1, before)


@pytest.mark.parametrize(("resumable", "call"), [(True, "resume"), (False, "2")])
def test_a_second_launch_skips_what_is_finished_and_completes_the_rest(launch, tmp_path, capsys, resumable, call):
    (tmp_path / "break").touch()
    launch(resumable=resumable)
    (tmp_path / "break").unlink()
    status, results, calls = launch(resumable=resumable)
    assert (status, calls) == (0, [call])
    assert ["cpu_seconds" in run for run in results["runs"]] == [True, not resumable, True]
    assert "mean return 2.0000" in capsys.readouterr().out


@pytest.mark.parametrize(("commit", "expected"), [("abc", ["3"]), ("def", ["1", "2", "3"])])
def test_seeds_are_added_only_to_a_result_of_the_same_commit(launch, tmp_path, commit, expected):
    assert [run["seed"] for run in launch(seeds=2)[1]["runs"]] == [1, 2]
    shutil.rmtree(tmp_path / "work")
    _, results, calls = launch(commit=commit)
    assert {run["commit"] for run in results["runs"]} == {commit}
    assert (calls, [run["seed"] for run in results["runs"]], results["settings"]) == (
        expected,
        [1, 2, 3],
        {"rate": "1"},
    )


def test_runs_of_other_flags_or_other_code_are_never_reused(launch):
    assert launch()[2] == ["1", "2", "3"]
    assert launch()[2] == []
    assert launch(fresh=True)[2] == ["1", "2", "3"]
    _, results, calls = launch(rate=2)
    assert (results["settings"], calls) == ({"rate": "2"}, ["1", "2", "3"])
    assert launch(rate=2, commit="abc+changes")[2] == ["1", "2", "3"]


@pytest.mark.parametrize(("stored", "status", "word"), [(1.5, 0, "within"), (9, 1, "BELOW"), (-9, 0, "above")])
def test_a_canary_is_judged_against_its_stored_runs_and_leaves_them(launch, tmp_path, capsys, stored, status, word):
    launch()
    text = json.dumps({"runs": [{"eval_return": stored + change} for change in (-0.1, 0, 0.1)]})
    (tmp_path / "toy-task.json").write_text(text)
    assert canaries.main(canaries.Args(["toy-task"], results=tmp_path, work=tmp_path / "canaries")) == status
    # t for 2 degrees of freedom is 4.303, and 4.303 × 0.1 × √(1/2 + 1/3) = 0.393.
    assert f"1.500 is {word} {stored - 0.393:.3f} to {stored + 0.393:.3f}" in capsys.readouterr().out
    assert (tmp_path / "toy-task.json").read_text() == text


@pytest.mark.slow
def test_a_real_script_leaves_its_summary_settings_and_curve(tmp_path, monkeypatch):
    suite = Suite("hyar", "brief", "algos/hyar.py --total-timesteps 256 --pretrain-updates 1", range(1, 2))
    monkeypatch.setattr(catalogue, "read_suites", lambda: {suite.name: suite})
    assert scores.main(scores.Args([suite.name], output=tmp_path, work=tmp_path)) == 0
    results = json.loads((tmp_path / "hyar-brief.json").read_text())
    (run,) = results["runs"]
    assert (results["settings"]["num_envs"], run["global_step"], run["curve"][-1][0]) == (64, 256, 256)
    assert 50 < run["peak_megabytes"] < 5000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"suites": ["hybird"]}, "no suite 'hybird'. Choose from: general, hybrid, classic"),
        ({"scripts": ["trpo"]}, "no script 'trpo'"),
        ({"tasks": ["pong"]}, "no task 'pong'"),
        ({"tasks": ["cartpole"]}, "nothing to run"),
        ({"jobs": 0}, "--jobs"),
        ({"slurm": True}, "needs sbatch"),
        ({"output": catalogue.ROOT / "README.md" / "results"}, "Give another --output"),
    ],
)
def test_bad_input_stops_before_any_job(change, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match=message):
        scores.main(replace(scores.Args(["hybrid"], output=tmp_path, work=tmp_path), **change))
    assert list(tmp_path.iterdir()) == []


def test_a_group_is_narrowed_by_script_and_task():
    chosen = select(["hybrid", "ppo-platform"], ["hyar", "ppo"], ["platform"])
    assert [suite.name for suite in chosen] == ["hyar-platform", "ppo-platform"]


def test_a_long_curve_is_thinned_and_keeps_its_end(tmp_path):
    rows = [{"global_step": step, "seconds": 0.12345, "eval/return": 0.0} for step in range(100)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_curve(tmp_path) == [[step, 0.123, 0.0, None] for step in range(0, 100, 3)]


def test_the_ablations_group_has_each_ablation_with_its_whole_and_no_other_suite():
    ablations = {name for name, suite in read_suites().items() if "-without-" in name and not suite.retired}
    wholes = {name.partition("-without-")[0] for name in ablations}
    assert {suite.name for suite in select(["ablations"], [], [])} == ablations | wholes


def test_a_retired_suite_says_how_to_run_it():
    with pytest.raises(UsageError, match="check out the commit"):
        select(["hyar-goal-extras-without-ladder"], [], [])


def test_an_ablation_adds_its_flags_to_its_wholes_and_starts_from_the_same_seed():
    whole, without = select(["hyar-goal-budget", "hyar-goal-budget-without-search"], [], [])
    assert without.command == f"{whole.command} --search-actions 0 --candidate-rows 3"
    assert list(without.seeds) == [6, 7]


def test_the_speed_suite_runs_all_its_programs_and_reports_a_failure(monkeypatch):
    called = []
    monkeypatch.setattr(scores.subprocess, "call", lambda words, cwd: called.append(words[-1]) or -(len(called) == 2))
    assert scores.main(scores.Args(["speed"])) == 1
    programs = "env_speed", "costs", "peer_speed", "update_speed", "overhead", "growth"
    assert called == list(programs)


@pytest.mark.parametrize("args", [scores.Args(["hybrid", "gpu"]), scores.Args(["speed"], slurm=True)])
def test_a_timing_suite_is_run_alone(args):
    with pytest.raises(UsageError, match="Give one alone"):
        scores.main(args)
