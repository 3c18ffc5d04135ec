import json
import shutil
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from wrappers.commands import compare, main
from wrappers.commands import jobs as jobs_module
from wrappers.commands import launcher as launcher_module
from wrappers.commands._scripts import Script
from wrappers.commands._seeds import Experiment, report
from wrappers.commands.launcher import Launcher


@pytest.fixture(autouse=True)
def drawn(in_process, monkeypatch):
    folders = []
    monkeypatch.setattr(compare, "plot_runs", lambda run_dirs, output: folders.extend(run_dirs))
    return folders


def test_settings_are_compared_on_every_seed_and_nothing_is_run_twice(aim, rows, in_process, drawn):
    shutil.copy(aim, "=mine.py")
    words = ["compare", "=mine.py", "=mine.py --aim 0.25", "--aim", "-0.5", "--log-info", "=miss", "--seed", "7"]
    main([*words, "--seeds", "2", "--output", "out"])
    seeds = [(row["experiment"], row["seed"], row["eval_return"]) for row in rows("out/seeds.csv")]
    assert seeds == [("'=mine.py", seed, "0.0") for seed in "78"] + [("'=mine.py --aim 0.25", x, "0.75") for x in "78"]
    found = [(row["interquartile_mean"], row["global_step"], row["eval_=miss_sum"]) for row in rows("out/table.csv")]
    assert found == [("0.0", "20.0", "1.0"), ("0.75", "20.0", "0.25")]
    assert "0.75, 0.75" in Path("out/table.txt").read_text()
    assert len(drawn) == len(in_process) == 4

    main([*words, "--seeds", "3", "--output", "out"])
    assert len(in_process) == 6
    main(["compare", *map(str, Path("out/runs").glob("*/*/run")), "out/table.csv", "--output", "again"])
    found = sorted((row["experiment"], row["seeds"], row["mean"]) for row in rows("again/table.csv"))
    assert found == [("aim, aim=-0.5", "3", "0.0"), ("aim, aim=0.25", "3", "0.75")]


@pytest.mark.parametrize(
    ("entry", "shared", "aimed"),
    [
        ("--settings own.json", ["--aim", "0.5"], 0.5),
        ("--settings own.json", ["--settings", "shared.json"], 0.25),
        ("--aim 0.75", ["--aim", "0.5"], 0.75),
    ],
)
def test_flags_win_over_files_and_then_an_entrys_own_over_the_shared(entry, shared, aimed, aim):
    Path("own.json").write_text('{"aim": 0.25}')
    Path("shared.json").write_text('{"aim": -1}')
    assert compare._plan(f"{aim} {entry}", shared, 1).settings["aim"] == aimed


def test_a_failed_run_is_shown_and_leaves_no_mean(aim, rows):
    with pytest.raises(SystemExit, match="1"):
        main(["compare", aim, f"{aim} --diverges", "--seeds", "1", "--output", "out"])
    assert [(row["failed"], row["mean"]) for row in rows("out/table.csv")] == [("0", "0.5"), ("1", "")]
    assert "Training diverged" in rows("out/seeds.csv")[1]["error"]


def test_the_table_has_the_mean_of_the_middle_half(tmp_path, rows):
    results = [{"seed": 1, "eval_return": x, "global_step": 10, "seconds": x} for x in (0, 2, 4, 98)]
    report([Experiment("a", results)], tmp_path)
    (row,) = rows("table.csv")
    assert np.float64([row[name] for name in ("interquartile_mean", "mean", "seconds")]).tolist() == [3, 26, 26]
    assert 0 <= float(row["low"]) < 3 < float(row["high"]) <= 98


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pop"], "no script 'pop'. Give a file that ends in .py, or: ddpg, dqn"),
        (["ppo", "--gama", "0.9"], "Did you mean gamma?"),
        (["ppo", "dqn"], "Give them all one --env-id"),
        (["ppo", "dqn", "--env-id", "Pendulum-v1"], "error: dqn: "),
        (["ppo", "--env-id", "CartPole-v1", "--log-info", "energy"], "'energy' did not come"),
        (["ppo", "--run-dir", "here"], "give --output"),
        (["runs/absent"], "no folder runs/absent"),
        (["ppo", "--jobs", "0"], "above 0"),
        (["ppo", "--jobs", "1000000000"], "--jobs must be above 0 and at most 1,000"),
        (["ppo", "--seeds", "1000000000"], "--seeds must be above 0 and at most 1,000"),
        (["ppo", "--output", ""], "--output is empty"),
        (["--seeds", "2"], "Name the scripts"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message, refusal):
    assert message in refusal("compare", *words)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [("compare", "scipy", "compare"), ("tune", "optuna", "tune"), ("export", "onnx", "onnx")],
)
def test_a_missing_extra_is_named(command, module, extra, monkeypatch, refusal):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in refusal(command, "ppo")


@pytest.mark.parametrize("output", ["a\ntouch b", "100%j"])
def test_a_name_that_a_job_script_would_misread_is_refused(output, aim, monkeypatch, refusal):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert "Slurm would misread" in refusal("compare", aim, "--slurm", "--output", output)


@pytest.mark.parametrize(
    ("changes", "gigabytes", "jobs"),
    [
        ({}, 64, 32),
        ({}, 3, 6),
        ({"vectorization": "async"}, 64, 8),
        ({"num_workers": 2}, 64, 16),
        ({"index_kwarg": "port"}, 64, 1),
        ({"share_envs": True}, 64, 1),
        ({"cuda": True}, 64, 2),
    ],
)
@pytest.mark.usefixtures("two_gpus")
def test_as_many_jobs_run_as_the_machine_and_the_simulator_allow(changes, gigabytes, jobs, monkeypatch):
    monkeypatch.setattr(launcher_module, "available_cores", lambda: 32)
    monkeypatch.setattr(launcher_module, "available_memory", lambda: gigabytes * 2**30)
    (launcher := Launcher()).fit([Script("ppo").resolved({"num_envs": 4, "cuda": False} | changes)])
    assert launcher.jobs == jobs


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(launcher_module, "torch", Mock(**{"cuda.is_available.return_value": True}))
    launcher_module.torch.cuda.device_count.return_value = 2


@pytest.mark.parametrize(("flags", "cuda"), [([], False), (["--cuda"], True)])
def test_runs_take_a_gpu_only_when_asked(flags, cuda):
    assert compare._plan("ppo", flags, 1).settings["cuda"] is cuda


@pytest.mark.usefixtures("two_gpus")
def test_each_job_sees_a_gpu_and_a_share_of_the_cores_of_its_own(monkeypatch, tmp_path):
    both, seen = threading.Barrier(2, timeout=60), []

    def run_python(words, cwd, log, variables):
        seen.append((variables["CUDA_VISIBLE_DEVICES"], variables["HYBRIDRL_CORES"]))
        both.wait()
        return 0, {}

    monkeypatch.setattr(jobs_module, "run_python", run_python)
    monkeypatch.setattr(launcher_module, "run_locally", jobs_module.run_locally)
    monkeypatch.setattr(jobs_module, "available_cores", lambda: 9)
    (launcher := Launcher(jobs=2)).fit([Script("ppo").resolved({})])
    list(launcher.run([jobs_module.Job(words=(), seed=x, folder=tmp_path, cwd=tmp_path) for x in range(4)], tmp_path))
    assert sorted(seen) == [("5", "4"), ("5", "4"), ("7", "4"), ("7", "4")]


@pytest.mark.parametrize(
    "other", [{"tracking_weight": 2}, {"seed_money": 2}, {"tracking_weight": 1.0000001}, {"new": 0}]
)
def test_runs_that_differ_in_a_scripts_own_setting_get_a_row_each(other, rows):
    for seed, changes in enumerate([{}, {"track": True}, other]):
        (folder := Path(str(seed))).mkdir()
        config = {"algorithm": "mine", "env_id": "A-v0", "env_kwargs": {}, "preset": "default", "seed": seed}
        (folder / "config.json").write_text(json.dumps(config | {"tracking_weight": 1.0, "seed_money": 1} | changes))
        (folder / "summary.json").write_text(json.dumps({"eval_return": seed, "global_step": 1, "seconds": 1}))
        (folder / "metrics.jsonl").touch()
    main(["compare", "0", "1", "2", "--output", "out"])
    assert [row["mean"] for row in rows("out/table.csv")] == ["0.5", "2.0"]
