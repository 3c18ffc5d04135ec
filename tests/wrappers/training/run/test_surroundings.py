"""A run leaves its caller's things as they were, and what happens around it does not cost or misplace it."""

import contextlib
import ctypes
import functools
import gc
import io
import multiprocessing
import os
import random
import signal
import sys
import time
import weakref
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.scripts import SCRIPTS, script, skip_pictures, tiny_flags
from tests.wrappers.training import toy
from tests.wrappers.training.run.test_run import steps_logged, stop_at
from tests.wrappers.training.simulators import Wanderer
from tests.wrappers.training.toy import Args, train
from wrappers import UsageError
from wrappers.training import parse_args
from wrappers.training.accelerate.cuda_graphs import CudaGraphs
from wrappers.training.accelerate.replayed import Replayed


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_paths_keep_their_meaning_when_the_environment_moves(vectorization, tmp_path):
    Path("deck.txt").write_text("4")
    settings = {"env_kwargs": {"deck": "deck.txt"}, "vectorization": vectorization, "eval_frequency": 20}
    summary = train(Args(env_id=Wanderer, run_dir="runs/a", **settings))
    assert (Path.cwd(), summary["run_dir"], summary["eval_return"]) == (tmp_path, str(tmp_path / "runs/a"), 4.5)
    train(Args(resume="runs/a", total_timesteps=50))
    assert steps_logged(tmp_path / "runs/a") == [10, 20, 30, 40, 50]


def test_a_module_that_moves_as_it_is_imported_still_finds_its_data(tmp_path):
    Path("data").mkdir()
    Path("data/deck.txt").write_text("4")
    Path("mover.py").write_text(f"import os\nfrom {Wanderer.__module__} import Wanderer\nos.chdir('data')")
    train(Args(env_id="mover.py:Wanderer", env_kwargs={"deck": "deck.txt"}, run_dir="run"))
    assert (Path.cwd(), steps_logged("run")) == (tmp_path, [10, 20, 30, 40])


def test_so_does_one_that_gymnasium_imports_for_a_registered_id(tmp_path, monkeypatch):
    Path("data").mkdir()
    Path("data/deck.txt").write_text("4")
    Path("late_mover.py").write_text(f"import os\nfrom {Wanderer.__module__} import Wanderer\nos.chdir('data')")
    monkeypatch.setitem(gym.registry, "Late-v0", gym.envs.registration.EnvSpec("Late-v0", "late_mover:Wanderer"))
    train(Args(env_id="Late-v0", env_kwargs={"deck": "deck.txt"}, run_dir="run"))
    assert (Path.cwd(), steps_logged("run")) == (tmp_path, [10, 20, 30, 40])


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_generators_go_on_as_if_there_had_been_no_run(fails):
    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed()
    with contextlib.suppress(KeyboardInterrupt):
        train(Args(), stop_at(20 * fails))
    after_a_run = toy.draw_from_all()
    seed()
    assert toy.draw_from_all() == after_a_run


@pytest.mark.parametrize("step", [4, 14, 40])
def test_a_run_whose_folder_is_renamed_stays_out_of_its_successors(step):
    def replace(run):
        if run.global_step == step:
            Path("run").rename("first")
            train(Args(run_dir="run", seed=2, total_timesteps=20))
            files.update({path: path.read_bytes() for path in Path("run").iterdir()})

    files = {}
    with pytest.raises(UsageError, match=r"run was moved or deleted.*--resume and the new name"):
        train(Args(run_dir="run"), replace)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == files
    train(Args(resume="first"))
    assert steps_logged("first") == [10, 20, 30, 40]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_child_that_outlives_a_killed_run_does_not_keep_its_folder():
    def fork_and_die(run):
        if run.global_step == 14:
            if pid := ctypes.PyDLL(None).fork():  # as compiled code does, unseen by Python
                Path("pid").write_text(str(pid))
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)
            os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=train, args=[Args(run_dir="run"), fork_and_die])
    process.start()
    process.join()
    try:
        assert train(Args(resume="run"))["global_step"] == 40
    finally:
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_hangup_or_a_schedulers_warning_saves_first(name):
    inherited = signal.signal(number := getattr(signal, name), signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            train(Args(run_dir="run"), lambda run: run.global_step == 24 and signal.raise_signal(number))
    finally:
        signal.signal(number, inherited)
    assert torch.load("run/checkpoint.pt")["progress"]["global_step"] == 24


def run_as_a_program(monkeypatch, output, *flags):
    monkeypatch.setattr(sys, "argv", ["toy.py", *flags])
    with contextlib.redirect_stdout(output):
        toy.main()


def test_a_closed_pipe_costs_no_training(monkeypatch):
    def close_and_print(run):
        if run.global_step == 12:
            os.close(reader)
            print("the environment prints too", flush=True)

    reader, writer = os.pipe()
    monkeypatch.setattr(toy, "train", lambda args: train(args, close_and_print))
    with os.fdopen(writer, "w") as output:
        run_as_a_program(monkeypatch, output, "--run-dir", "run", "--eval-frequency", "10")
    assert (steps_logged("run"), Path("run/summary.json").exists()) == ([10, 20, 30, 40], True)


def test_output_that_cannot_hold_every_character(monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "cp1252")
    run_as_a_program(monkeypatch, output, "--run-dir", "实验")
    with pytest.raises(SystemExit, match="0"):
        run_as_a_program(monkeypatch, output, "--help")
    shown = output.buffer.getvalue().decode("cp1252")
    assert steps_logged("实验") == [10, 20, 30, 40]
    assert r"Run folder: \u5b9e\u9a8c" in shown
    assert "--max-restarts" in shown
    assert r"\u2500" not in shown


def test_evaluate_changes_only_the_arguments_that_are_given():
    train(Args(env_id=f"{toy.TOY}:Odd-v0", env_kwargs={"reward": 5, "reset_value": 1}, run_dir="run"))
    for args in (
        Args(evaluate="run", env_kwargs={"reset_value": 2}),
        parse_args(Args, ["--evaluate", "run", "--env-kwargs", "reset_value=2"]),
    ):
        assert (args.env_kwargs, train(args)["eval_return"]) == ({"reward": 5, "reset_value": 2}, 7)


def test_a_gpu_without_kernels_gives_way_to_the_cpu(monkeypatch, capsys):
    def ones(*shape, device=None, usual=torch.ones, **more):
        if device == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice")
        return usual(*shape, device=device, **more)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    with toy.Run(Args(cuda=True)) as run:
        assert run.device.type == "cpu"
    (line,) = capsys.readouterr().out.splitlines()
    assert "no kernel image" in line


def test_a_graph_that_cannot_be_captured_runs_eagerly(monkeypatch, capsys):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock())
    cuda.graph.side_effect = RuntimeError("operation not permitted when stream is capturing")
    count = torch.zeros(())
    step = Replayed(lambda by: count.add_(by).clone(), count.device, CudaGraphs())
    assert [step(torch.tensor(2.0)).item() for _ in range(6)] == [2, 4, 6, 8, 10, 12]
    assert (cuda.graph.call_count, capsys.readouterr().out.count("goes on eagerly")) == (1, 1)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if hasattr(script(name), "graphed")])
def test_no_graph_waits_for_the_garbage_collector(name, monkeypatch):
    """Collecting one during a later run's capture would spoil that."""

    def as_a_graph(function, device):
        graphs.append(weakref.ref(graph := functools.partial(function)))
        return graph

    module, graphs = script(name), []
    skip_pictures(monkeypatch)
    monkeypatch.setattr(module, "graphed", as_a_graph)
    gc.disable()
    try:
        module.train(parse_args(module.Args, tiny_flags(name)))
        assert {graph() for graph in graphs} == {None}
    finally:
        gc.enable()
