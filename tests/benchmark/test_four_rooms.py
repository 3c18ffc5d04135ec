"""The measurement of recovery from a moved goal."""

import json
import shlex

import pytest
import torch
import tyro

from algos import option_critic
from benchmark import four_rooms
from benchmark.four_rooms import Args, main, mean_length, optimal_length, recovery_steps
from tests.algos.option_critic.support import TABLES, run_briefly
from tests.scripts import ROOT
from wrappers import UsageError
from wrappers.envs import environments
from wrappers.tasks.four_rooms import _LOWER_RIGHT_ROOM, NEXT


@pytest.fixture(autouse=True)
def _without_curves(monkeypatch):
    monkeypatch.setattr("wrappers.training.run.record.save_curves", lambda *_: None)


def test_the_optimal_lengths():
    assert optimal_length(62) == pytest.approx(12.06, abs=0.005)
    assert sum(map(optimal_length, _LOWER_RIGHT_ROOM)) / 20 == pytest.approx(13.86, abs=0.005)


def test_a_policy_that_takes_shortest_paths_measures_near_the_optimum(tmp_path):
    run_briefly(tmp_path, max_episode_steps=5, **TABLES | {"num_options": 1, "eval_deterministic_actions": True})
    distance, reached = torch.full((104,), 100.0), torch.tensor(NEXT)
    for _ in range(30):
        distance[62] = 0
        distance = torch.minimum(distance, 1 + distance[reached].amin(dim=1))
    checkpoint = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    checkpoint["parts"]["agent"]["policy_head.weight"].copy_(-distance[reached].T)
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    assert mean_length(tmp_path, goal=62, episodes=2000) == pytest.approx(12.06, abs=0.5)
    assert 700 < mean_length(tmp_path, goal=0, episodes=10) <= 1000  # it heads the wrong way, to the time limit


def test_recovery_counts_steps_and_episodes_from_the_move():
    counts = {500: 2000, 1000: 3000, 1500: 3999, 2000: 4000, 2500: 4500}
    rows = [{"global_step": step, "charts/episodes": episodes} for step, episodes in counts.items()]
    assert (recovery_steps(rows, moved_at=1000), recovery_steps(rows, moved_at=1500)) == (1000, None)


def test_each_run_goes_on_training_with_the_goal_that_it_reports(tmp_path, monkeypatch, capsys):
    goals, step = [], environments.Environments.step

    def watched(envs, *action):
        if len(envs.observation) > 1:  # evaluation has one copy
            goals.extend({view.unwrapped.goal for view in envs.copies.hosts[0].env.views.values()})
        return step(envs, *action)

    monkeypatch.setattr(environments.Environments, "step", watched)
    tiny = TABLES | {"num_envs": 32, "learning_starts": 0, "learning_rate": 0.01, "max_episode_steps": 5}
    monkeypatch.setitem(option_critic.PRESETS["default"], "FourRooms-v0", tiny)
    monkeypatch.setattr(four_rooms, "mean_length", lambda folder, goal, episodes: goal + 0.5)
    args = Args(seeds=(7,), options=(2, 1), steps=64, episodes=3, picture=tmp_path / "new" / "a.png", output=tmp_path)
    main(args)

    results = json.loads((tmp_path / "four-rooms-recovery.json").read_text())
    assert [(run["options"], run["seed"]) for run in results["recoveries"]] == [(2, 7), (1, 7)]
    (goal,) = {run["goal"] for run in results["recoveries"]}
    assert goal in _LOWER_RIGHT_ROOM
    assert goals == [62, 62, goal, goal] * 2
    assert f"| 2 | 7 | 62.50 | {goal} | not reached | {goal}.50 |" in capsys.readouterr().out
    assert args.picture.read_bytes().startswith(b"\x89PNG")
    assert tyro.cli(Args, args=shlex.split(results["command"])[3:]) == Args((7,), (2, 1), 64, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds -1", "seeds from 0"),
        ("--options", "numbers of options"),
        ("--steps 0", "steps and episodes from 1"),
        ("--options 4 300", "--num-options must be"),
        ("--picture options.txt", r"End the name with \.png"),
    ],
)
def test_bad_input_stops_before_any_run(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        main(tyro.cli(Args, args=[*flags.split(), "--output", str(tmp_path / "results")]))
    assert not any(tmp_path.iterdir())


def test_the_page_shows_the_stored_results():
    results = json.loads((ROOT / "benchmark" / "results" / "four-rooms-recovery.json").read_text())
    page = (ROOT / "benchmark" / "results" / "README.md").read_text(encoding="utf-8")
    assert results["command"] == "python -m benchmark.four_rooms"
    rows = [
        "| " + " | ".join(four_rooms.cell(run[name]) for name in four_rooms.COLUMNS) for run in results["recoveries"]
    ]
    assert " |\n".join(rows) in page
