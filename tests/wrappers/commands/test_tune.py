import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from optuna.storages.journal import JournalFileBackend

from tests.scripts import SCRIPTS, script
from wrappers.commands import jobs, main, tune
from wrappers.commands._scripts import Script
from wrappers.commands._search_space import SearchSpace
from wrappers.commands._seeds import Experiment
from wrappers.commands._study import Study, excess_of
from wrappers.training import read_metrics

BRIEF = ["--output", "study", "--seeds", "2", "--finalists", "1"]


@pytest.fixture(autouse=True)
def _without_the_picture(in_process, monkeypatch):
    monkeypatch.setattr(tune, "draw_study", lambda study, output: None)


def read(name):
    return json.loads(Path("study", name).read_text())


def space(**entries):
    Path("space.json").write_text(json.dumps(entries))
    return ["--search-space", "space.json"]


def test_a_study_finds_better_settings_prunes_poor_ones_and_can_be_extended(aim, rows, in_process, refusal):
    main(["tune", aim, "--aim", "-1", "--trials", "4", *BRIEF])
    first = rows("study/trials.csv")
    assert [(row["aim"], row["return"]) for row in first[:2]] == [("-1.0", "-0.5"), ("0.0", "0.5")]  # then the preset
    main(["tune", aim, "--aim", "-1", "--trials", "12", *BRIEF])
    trials = rows("study/trials.csv")
    assert (trials[:4], sum("wrappers.commands._study" in words for words in in_process)) == (first, 12)

    pruned = [row["trial"] for row in trials if row["state"] == "pruned"]
    assert pruned
    assert all(read_metrics(f"study/trials/{place}/run")[-1]["global_step"] == 8 for place in pruned)
    best = max(trials, key=lambda row: float(row["return"]))
    assert read("best.json") == {"aim": float(best["aim"])}
    assert abs(float(best["aim"]) - 0.5) < 0.25
    assert (read("verdict.json")["helped"], read("verdict.json")["gain"]) == (True, float(best["return"]) + 0.5)
    used = {json.loads(file.read_text())["seed"] for file in Path("study/trials").glob("*/run/config.json")}
    assert (len(used), used & {int(row["seed"]) for row in rows("study/seeds.csv")}) == (12, set())

    assert "holds a study with --aim -1.0. Repeat" in refusal("tune", aim, *BRIEF)
    other_task = refusal("tune", aim, *BRIEF, "--env-id", "Pendulum-v1")
    assert "aim.py:Target. Repeat" in other_task  # and none of the other settings that differ
    assert "another search space" in refusal("tune", aim, "--aim", "-1", *BRIEF, *space(aim=[0, 1]))


def test_trials_that_diverge_fail_and_the_start_is_kept_if_nothing_beats_it(aim, rows, in_process):
    main(words := ["tune", aim, "--trials", "3", *BRIEF, *space(diverges=[True])])
    in_process.clear()
    main(words)
    assert in_process == []
    trials = rows("study/trials.csv")
    assert [row["state"] for row in trials] == ["complete", "fail", "fail"]
    assert trials[1]["error"].startswith("Training diverged")
    assert (read("best.json"), read("verdict.json")["helped"]) == ({}, False)


@pytest.mark.parametrize(
    ("finalists", "winner", "text"),
    [
        (
            [[2.5, 3.5, 4.5, 5.5, 6.5]],
            1,
            "Tuning helped: b gains 2.5 in mean return over a (95% interval 0.194 to 4.806",
        ),
        ([[2.5, 3.5, 4.5, 5.5, 6.5], [0] * 5], 1, "no clear gain"),  # the best of two is likelier to be lucky
        ([[-1, 0, 1, 2, 3]], 0, "did not help"),
        ([[9, 9, 9, 9, None]], 0, "did not help"),
    ],
)
def test_the_verdict_claims_only_what_the_fresh_seeds_show(finalists, winner, text):
    experiments = [
        Experiment(
            label, [{"error": "Training diverged"} if score is None else {"eval_return": score} for score in scores]
        )
        for label, scores in zip("abc", [range(5), *finalists], strict=False)
    ]
    found, verdict = tune.judge(experiments)
    assert (found, text in verdict["text"], verdict["helped"]) == (winner, True, "helped" in text), verdict


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"aims": [0]}, "Did you mean aim?"),
        ({"aim": {"low": 0, "high": 2}}, "--aim must be at least -1 and at most 1, but is 2"),
        ({"aim": {"low": 0, "high": 1, "log": True}}, "above 0 for log"),
        ({"aim": 0.5}, "Give a list of values"),
        ({"diverges": {"low": 0, "high": 1}}, "cannot range"),
        ({"hidden_size": {"low": 0.5, "high": 4}}, "whole numbers"),
        ({"seed": [1, 2]}, "the same in every trial"),
        ({}, "no search space"),
    ],
)
def test_a_search_space_that_does_not_fit_is_refused(entries, message, aim, refusal):
    assert message in refusal("tune", aim, *BRIEF, *space(**entries))
    assert not Path("study").exists()


def test_a_value_that_only_the_script_can_fault_is_refused_too(refusal):
    words = "tune", "ppo", "--env-id", "CartPole-v1", *BRIEF, *space(num_minibatches=[1, 2, 60_000])
    assert "Change its num_minibatches, which has 60000" in refusal(*words)
    assert "--search-space is empty" in refusal(*words[:-1], "")
    assert not Path("study").exists()


@pytest.mark.parametrize(("flag", "limit"), [("--trials", "10,000"), ("--finalists", "100"), ("--seeds", "1,000")])
def test_an_absurd_count_is_refused_with_the_limit(flag, limit, refusal):
    assert f"at most {limit}, but" in refusal("tune", "ppo", "--output", "study", flag, 10**9)


def fail_jobs(patch, word, status, message=""):
    """Those whose command has this word end as if they had crashed or been killed."""
    usual = jobs.run_python

    def run_python(words, cwd, log, variables):
        if word not in words:
            return usual(words, cwd, log, variables)
        log.write_text(message)
        return status, {}

    patch.setattr(jobs, "run_python", run_python)


@pytest.mark.parametrize(("status", "message"), [(-9, ""), (1, ""), (1, "ConnectionError: no licence")])
def test_a_run_that_is_killed_or_crashes_gives_no_verdict_and_is_run_again(status, message, aim, monkeypatch):
    words = ["tune", aim, "--trials", "2", *BRIEF, *space(hidden_size=[2])]
    with monkeypatch.context() as patch:
        fail_jobs(patch, "--seed=2", status, message)
        with pytest.raises(SystemExit, match=r"[12]"):
            main(words)
    assert not Path("study/verdict.json").exists() or read("verdict.json")["helped"] is None
    main(words)
    assert (read("verdict.json")["helped"], read("verdict.json")["gain"]) == (False, 0)


@pytest.mark.parametrize(("error", "helped"), [("Training diverged: the loss is nan", True), ("No space left", None)])
def test_only_divergence_counts_against_the_start(error, helped):
    start = Experiment("a", [{"seed": 1, "eval_return": 1}, {"seed": 2, "error": error}])
    assert tune.judge([start, Experiment("b", [{"eval_return": 1}] * 2)])[1]["helped"] is helped


@pytest.mark.parametrize(
    ("status", "message"), [(2, "error: Cannot write (No space left on device)"), (1, ""), (-9, "")]
)
def test_a_trial_that_failed_by_circumstance_is_tried_again(status, message, aim, rows, monkeypatch):
    words = ["tune", aim, "--trials", "2", *BRIEF]
    with monkeypatch.context() as patch:
        fail_jobs(patch, "1", status, message)
        main(words)
    before = rows("study/trials.csv")
    main(words)
    after = rows("study/trials.csv")
    assert [row["state"] for row in before + after] == ["complete", "fail", "complete", "complete"]
    assert [row["aim"] for row in before] == [row["aim"] for row in after]


@pytest.mark.parametrize("writes", [1, 4, 9, 14])
def test_a_study_goes_on_after_a_full_disk_tore_its_journal(writes, aim, rows, monkeypatch, refusal):
    words, usual, calls = ["tune", aim, "--trials", "2", *BRIEF], JournalFileBackend.append_logs, []

    def append_logs(self, logs):
        calls.append(usual(self, logs) if len(calls) < writes else None)
        if len(calls) > writes:
            with Path("study/journal.log").open("a") as file:
                file.write('{"op_code":')
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(JournalFileBackend, "append_logs", append_logs)
        assert "No space left on device). Make room" in refusal(*words)
    main(words)
    assert [row["state"] for row in rows("study/trials.csv")] == ["complete", "complete"]
    assert all("op_code" in json.loads(line) for line in Path("study/journal.log").read_text().splitlines())


@pytest.mark.parametrize("planted", [{"env_id": "os:makedirs"}, {"aim": "os:makedirs"}])
def test_a_trial_that_names_what_the_command_does_not_is_never_run(planted, aim, refusal, in_process):
    main(["tune", aim, "--trials", "1", *BRIEF])
    journal = Path("study/journal.log")
    journal.write_text(journal.read_text().replace('"changes":{}', f'"changes":{json.dumps(planted)}'))
    in_process.clear()
    assert "'os:makedirs', which is not of this search" in refusal("tune", aim, "--trials", "2", *BRIEF)
    assert in_process == []


def test_a_folder_of_other_files_is_left_alone(aim, refusal):
    Path("best.json").touch()
    assert "holds other files" in refusal("tune", aim, "--output", ".")


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_scripts_search_space_fits_its_settings(name):
    (found := SearchSpace.of(Script(name), None)).require_fit({})
    assert found.entries.keys() == script(name).Args.search_space.keys() > {"learning_rate"}


def test_only_given_settings_are_passed_on_so_that_derived_ones_follow_the_budget():
    Path("mine.json").write_text('{"gamma": 0.5, "num_envs": 8}')
    flags = ["--settings", "mine.json", "--total_timesteps=1e5", "--no-anneal-lr", "--gamma", "0.9"]
    assert Script("ppo").read_flags(flags) == {
        "gamma": 0.9,
        "num_envs": 8,
        "total_timesteps": 10**5,
        "anneal_lr": False,
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="kills a process group")
def test_the_same_command_goes_on_after_a_kill(aim, rows, tmp_path):
    words = ["tune", aim, "--log-frequency", "5", "--trials", "1", *BRIEF]
    env = os.environ | {"AIM_GATE": str(tmp_path / "gate")}
    with subprocess.Popen([sys.executable, "-m", "wrappers", *words], env=env, start_new_session=True) as launch:
        while not Path("gate.reached").exists():
            assert launch.poll() is None
            time.sleep(0.1)
        os.killpg(launch.pid, signal.SIGKILL)
    main(words)
    assert "from step 4" in Path("study/trials/0/output.txt").read_text()
    assert [(row["state"], row["return"]) for row in rows("study/trials.csv")] == [("complete", "0.5")]


def experiment(label, returns, **more):
    return Experiment(label, [{"seed": seed, "eval_return": x, **more} for seed, x in enumerate(returns)])


def test_runs_of_one_seed_make_a_pair():
    _, verdict = tune.judge([experiment("a", [0, 100, 200]), experiment("b", [1, 101.1, 201.2])])
    assert (verdict["helped"], verdict["low"]) == (True, pytest.approx(1.1 - 4.303 * 0.1 / 3**0.5, abs=1e-3))


@pytest.mark.parametrize(("excesses", "winner", "helped"), [((0, 0.5), 0, False), ((0.5, 0), 1, True)])
def test_a_limit_comes_before_return(excesses, winner, helped, tmp_path):
    both = [experiment(label, [100 * x] * 2, limit_excess=x) for label, x in zip("ab", excesses, strict=True)]
    found, verdict = tune.judge(both)
    assert (found, verdict["helped"]) == (winner, helped)
    assert f"Best within the limits: {'ab'[winner]}." in tune.report(both, tmp_path)


def test_a_finalist_that_is_only_nearer_to_a_limit_is_no_clear_gain():
    found, verdict = tune.judge([experiment("a", [1, 1], limit_excess=0.5), experiment("b", [1, 1], limit_excess=0.2)])
    assert (found, verdict["helped"]) == (1, False)
    assert verdict["text"].startswith("Tuning gave no clear gain")


@pytest.mark.filterwarnings("error::FutureWarning")
def test_trials_over_a_limit_are_the_last_to_become_finalists(aim, in_process):
    Path("limited.py").write_text(
        Path(aim)
        .read_text()
        .replace("    env_id: str", "    takes_limits = True\n    env_id: str")
        .replace("=miss", "cost")
        .replace('"cost": abs(action[0] - 0.5)', '"cost": action[0]')
    )
    flags = "--limit cost=0.1 --trials 6 --finalists 1 --seeds 1 --output study --baseline numpy:zeros_like"
    main(["tune", "limited.py", *flags.split()])
    assert read("best.json").get("aim", 0) <= 0.1
    assert {excess_of(trial) > 0 for trial in Study(Path("study")).trials().values()} == {False, True}
    table = Path("study/table.txt").read_text()
    assert "over a limit" not in table
    assert "the preset less the baseline's 0.5: 0, winning 0% of the episodes." in table
