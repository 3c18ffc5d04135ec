"""Workers that step several copies, and the default that chooses them."""

import contextlib
import itertools
import multiprocessing
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.wrappers.envs import slow
from tests.wrappers.training.simulators import Flaky, Licensed, allow_failures
from tests.wrappers.training.toy import Args, train
from wrappers.envs import pace, supervisor
from wrappers.envs.environments import Environments
from wrappers.envs.hosts import Worker
from wrappers.envs.reading import read_task
from wrappers.envs.surroundings import CallersGenerators, Surroundings
from wrappers.training import read_episodes

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there do copies move")


@pytest.fixture(autouse=True)
def _every_step_is_slow(monkeypatch):
    monkeypatch.setattr(pace, "_SECONDS_FOR_A_PROCESS", 1e-9)
    monkeypatch.setattr(pace, "_SECONDS_BEFORE_A_MOVE", 0)
    monkeypatch.setattr(pace, "available_cores", lambda: 3)
    monkeypatch.setattr(pace, "available_memory", lambda: 2**50)
    monkeypatch.setattr(supervisor, "_SECONDS_BETWEEN_TRIES", 0)
    yield
    assert multiprocessing.active_children() == []


def play(env_id=slow.Plant, **settings):
    """All that five copies give in training and then in scoring, and the number of workers at the end."""
    args, seen = Args(env_id=env_id, **settings), []
    random.seed(0)
    task = read_task(args)
    with contextlib.closing(Environments(args, task, 5, training=True)) as envs:
        envs.reset(3)
        for number in range(50):
            if number == 30:
                envs.copies.part_ways(np.array([1, 4]))
            if number == 38:
                envs.reset(9, 4, numbered=True)
            step, _ = envs.step(*envs.random_actions(), np.array([0, 9, 1, 9]) if number > 45 else None)
            seen.append(np.column_stack([*step, *step.info.values(), envs.observation]))
        return np.concatenate(seen), len(multiprocessing.active_children())


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        ({"num_workers": 1}, 1),
        ({"num_workers": 2}, 2),
        ({"vectorization": "async"}, 5),
        ({"vectorization": "async", "num_workers": 3}, 3),
        ({"vectorization": "sync", "num_workers": 3}, 0),
        pytest.param({}, 2, marks=on_linux),
    ],
)
def test_a_seed_gives_the_same_steps_with_any_workers(settings, workers):
    (expected, _), (steps, count) = play(vectorization="sync", log_info=["gear"]), play(**settings, log_info=["gear"])
    np.testing.assert_array_equal(steps, expected)
    assert count == workers


@on_linux
def test_a_run_that_moves_its_copies_is_the_run_that_does_not(capsys):
    settings = {"env_id": slow.Plant, "num_envs": 4, "total_timesteps": 160, "eval_frequency": 40, "eval_episodes": 40}
    scores = [train(Args(**settings, share_envs=True, vectorization=mode, run_dir=mode)) for mode in ("sync", "auto")]
    assert capsys.readouterr().out.count("3 processes share the environments") == 1
    assert scores[0]["eval_return"] == scores[1]["eval_return"]
    np.testing.assert_array_equal(*(read_episodes(mode)["return"] for mode in ("sync", "auto")))


@on_linux
@pytest.mark.parametrize(
    ("habit", "variables", "reason"),
    [
        ("lock", {}, "more than data"),
        ("handle", {}, "keep a file or a connection open"),
        ("counts", {}, "they change Plant.ended"),
        ("file", {}, "writing a file"),
        ("device", {}, "fail in a fork"),
        ("library", {}, "without the others'"),
        ("torch", {}, "torch's global generator"),
        ("generator", {}, "slow.RANDOM"),
        ("", {"SERVER": sys.__stdin__}, "more than data"),
        (object(), {}, "objects of your program"),
    ],
)
def test_copies_that_might_play_otherwise_apart_stay_together(habit, variables, reason, monkeypatch, capsys):
    monkeypatch.setattr(slow.torch, "calls", itertools.count(), raising=False)
    for name, value in variables.items():
        monkeypatch.setattr(slow, name, value, raising=False)
    assert play(env_kwargs={"habit": habit})[1] == 0
    assert reason in capsys.readouterr().out


@on_linux
def test_an_error_that_comes_in_any_process_only_puts_the_move_off(monkeypatch):
    args = Args(env_id=slow.Echo)
    monkeypatch.setattr(pace.Pace, "_is_due", lambda *_: True)
    with contextlib.closing(Environments(args, read_task(args), 2, supervisor=supervisor.Supervisor(1))) as envs:
        envs.reset(0)
        for choice in 0, 0, 0, 0, 3, 0, 0:  # the fifth step is the first to be rehearsed
            envs.step(np.array([[0], [choice]]), np.empty((2, 0)))
        assert len(multiprocessing.active_children()) == 1


@on_linux
def test_copies_that_log_move_and_log_each_step_once():
    assert play(env_kwargs={"habit": "log"})[1] == 2
    lines = Path("plant.log").read_text()
    play(env_kwargs={"habit": "log"}, vectorization="sync")
    assert Path("plant.log").read_text() == 2 * lines != ""


@on_linux
@pytest.mark.parametrize(("habit", "warnings"), [("late", 1), ("", 0)])
def test_a_change_after_the_move_is_reported_once_unless_it_comes_from_opening_a_copy(habit, warnings, capfd):
    args = Args(env_id=slow.Plant, env_kwargs={"habit": habit}, num_envs=4, total_timesteps=200, eval_episodes=4)
    train(args)
    said = capfd.readouterr().out
    assert "3 processes share" in said
    assert said.count("has changed in one of them") == said.count("slow.CRASHES has changed") == warnings


@on_linux
def test_quick_steps_and_a_single_core_start_no_worker(monkeypatch, capsys):
    monkeypatch.setattr(pace, "available_cores", lambda: 1)
    assert play()[1] == 0
    monkeypatch.setattr(pace, "available_cores", lambda: 3)
    monkeypatch.setattr(pace, "_SECONDS_FOR_A_PROCESS", 100)
    assert (play()[1], capsys.readouterr().out) == (0, "")


@pytest.mark.parametrize(("how", "lost"), [("raise", [1]), ("die", [2])])
def test_a_failure_costs_one_copys_episode_and_a_crash_those_of_its_worker(how, lost):
    allow_failures(1)
    args = Args(env_id=Flaky, env_kwargs={"how": how}, num_workers=2)
    run = supervisor.Supervisor(max_restarts=1)
    with contextlib.closing(Environments(args, read_task(args), 4, supervisor=run)) as envs:
        envs.reset(0)
        steps = [envs.step(*envs.random_actions())[0] for _ in range(8)]
    assert [step.lost.sum() for step in steps if step.lost.any()] == lost
    for step in steps:
        assert (step.next_observation - step.observation).tolist() == [[0, not each] for each in step.lost]


@pytest.mark.parametrize("settings", [{"vectorization": "sync"}, {"num_workers": 1}])
def test_each_copy_gets_its_own_action_after_a_restart(settings):
    args = Args(env_id=slow.Echo, **settings)
    with contextlib.closing(Environments(args, read_task(args), 3, supervisor=supervisor.Supervisor(1))) as envs:
        envs.reset(0)
        assert envs.step(np.array([[3], [1], [2]]), np.empty((3, 0)))[0].lost.tolist() == [True, False, False]
        assert envs.step(np.array([[0], [1], [2]]), np.empty((3, 0)))[0].reward.tolist() == [0, 1, 2]


def test_a_worker_is_hung_only_once_none_of_its_copies_returns():
    worker = Worker(lambda: time, "two copies", progress=itertools.count().__next__)
    worker.receive()
    worker.send("sleep", 0.3)
    worker.receive(0.15)
    worker.send("sleep", 60)
    worker._progress = int
    with pytest.raises(TimeoutError):
        worker.receive(0.15)
    worker.close(deadline=0)


@pytest.mark.parametrize("workers", [None, 1])
def test_each_step_and_reset_of_a_copy_shows_progress(workers):
    args = Args(num_workers=workers)
    with contextlib.closing(Environments(args, read_task(args), 2)) as envs:
        envs.reset(0)  # two builds and two resets
        envs.step(*envs.random_actions())
        assert envs.copies._board["calls"].tolist() == [5, 6]


def test_copies_that_share_a_worker_have_their_own_numbers():
    settings = {"num_envs": 3, "num_workers": 2, "share_envs": True}
    train(Args(env_id=Licensed, index_kwarg="seat", **settings))
    assert set(np.loadtxt("opened", int)[:, 0]) == {0, 1, 2}


def test_each_copy_has_its_own_global_generators_and_the_caller_keeps_its():
    random.gauss()  # which keeps a second number for the next call
    before, drawn = (random.getstate(), np.random.get_bit_generator()), {1: [], 2: []}
    with CallersGenerators():
        own = {seed: Surroundings(seed) for seed in drawn}
        for seed in [1, 2, 2, 1] * 400:  # past the 624 words of a state
            own[seed].call(lambda each: each.append((random.random(), np.random.rand())), drawn[seed])
    assert (random.getstate(), np.random.get_bit_generator()) == before
    python, numpy = random.Random(2), np.random.RandomState(np.random.MT19937(2))
    assert drawn[2] == [(python.random(), numpy.rand()) for _ in range(800)]
