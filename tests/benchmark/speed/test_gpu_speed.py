import torch

from algos import ppo
from benchmark.speed import gpu_speed
from benchmark.suites.catalogue import ROOT


def test_without_a_gpu_it_says_so_and_reports_nothing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpu_speed.main(gpu_speed.Args())
    assert capsys.readouterr().out == "Torch finds no GPU, so there is nothing to report.\n"


def test_every_script_has_a_case():
    assert {name for name, *_ in gpu_speed.CASES} == {file.stem for file in ROOT.glob("algos/[a-z]*.py")}


def test_a_turn_runs_once_without_graphs_once_with_them_and_once_with_the_peer(monkeypatch):
    captured = []
    monkeypatch.setattr(
        ppo, "graphed", lambda function, _: captured.append(getattr(function, "func", function).__name__) or function
    )
    assert len(gpu_speed.one_turn(ppo, "CartPole-v1", 512, "cpu")) == 3
    assert captured == ["explore", "update", "act"]


def test_the_ratios_are_of_the_graphed_speed():
    assert gpu_speed.table_row("dqn", "A-v0", 100, 400, 50) == "| `dqn.py` | A-v0 | 100 | 400 | 4.0 | 50 | 8.0 |"
