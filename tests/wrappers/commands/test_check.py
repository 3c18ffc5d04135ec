import itertools
import os
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from algos import ppo
from tests.released.depot import TiedDepot
from tests.scripts import ROOT
from tests.wrappers.training import toy
from tests.wrappers.training.simulators import Clock, Licensed, Tightrope, Trader
from wrappers.commands import _trial, main
from wrappers.envs.names import name_of
from wrappers.envs.reading import read_task
from wrappers.training import parse_args


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Returns the description, the problems and notes as one line each, and the settings of the last command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_trial, "_ENOUGH_STEPS", 200)
    monkeypatch.setattr(_trial, "_MOST_STEPS", 2000)
    monkeypatch.setattr("wrappers.commands.check._SLOW_STEP_SECONDS", np.inf)

    def check(env, *flags):
        main(["check", name_of(env), "--seconds", "60", *flags])
        report, command = capsys.readouterr().out.split("Train with:")
        report, _, notes = report.partition("Notes:")
        report, _, problems = report.partition("Problems:")
        assert shlex.split(command)[:3] == ["python", "-m", "algos.ppo"]
        return (
            report,
            " ".join(problems.split()),
            " ".join(notes.split()),
            parse_args(ppo.Args, shlex.split(command)[3:]),
        )

    return check


def test_a_sound_environment_is_described(check):
    report, problems, notes, args = check(Clock, "--env-kwargs", "length=4", "--seed", "2")
    for line in (
        "Actions: 2 choices, 1 parameter",
        "Episodes: 4 to 4 steps, 4 on average; 100 terminated and 0 truncated",
        "Rewards: from 1 to 1",
        "Random play: return 4 ± 0 over 100 episodes",
        "No problems found.",
    ):
        assert line in report
    assert (problems, notes, args.env_id, args.env_kwargs) == ("", "", name_of(Clock), {"length": 4})


def test_a_discrete_reading_is_shown_by_its_values(check):
    assert "hour from 0 to 23" in check("benchmark.applied:Energy-v0")[0]


def test_masks_are_obeyed_by_gymnasiums_checker_too(check):
    report, problems, notes, _ = check("tests.tasks:Market-v0")  # which asserts that the stall is open
    assert "Masks: they allow" in report
    assert (problems, "stopped at" in notes) == ("", False)


class Worn(Clock):
    """Counts its episodes, up to `most`, and shares nothing."""

    def __init__(self, most=1, password=None):
        super().__init__()
        self.most, self.wear = most, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wear = min(self.wear + 1, self.most)
        return np.float32([0, self.wear / self.most]), {}


@pytest.mark.parametrize("most", [1, 10**4])
def test_state_that_survives_reset_is_named_as_that(check, most):
    _, problems, _, args = check(Worn, "--env-kwargs", f"most={most}")
    assert "State survives reset" in problems
    assert ("share" in problems, "seed is ignored" in problems, args.vectorization) == (False, False, "auto")


def test_a_secret_is_not_printed(capsys):
    main(["check", name_of(Worn), "--seconds", "0.1", "--env-kwargs", "password=open sesame"])
    printed = capsys.readouterr().out
    assert ("password=REDACTED" in printed, "sesame" in printed) == (True, False)


class Deaf(Clock):
    def reset(self, *, seed=None, options=None, names=itertools.count()):  # noqa: B008
        super().reset(seed=0)
        self.name = next(names)
        return np.float32([self.name, 0]), {}


class Repeating(Clock):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=self.np_random_seed if seed is None else seed)


class Overflowing(Clock):
    observation_space = gym.spaces.Box(np.float32([0, 0]), np.float32([2**20, 2]))


class OneSimulator(Clock):
    clock = [0]  # noqa: RUF012
    time = property(lambda self: self.clock[0], lambda self, value: self.clock.__setitem__(0, value))


class Crashing(Clock):
    open_here = 0

    def __init__(self):
        super().__init__()
        Crashing.open_here += 1
        if Crashing.open_here > 1:
            os._exit(1)

    def close(self):
        Crashing.open_here = 0


class GlobalDraws(Clock):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.rand(), *rest


@pytest.mark.parametrize(
    ("env", "flags", "problem", "settings"),
    [
        (Deaf, [], "The seed is ignored", {}),
        (Repeating, [], "every later episode begins as the first did", {}),
        (Overflowing, [], "observation[1] was 4 and is declared in [0, 2]", {}),
        (OneSimulator, [], "the copies share state", {"vectorization": "async"}),
        (Crashing, [], "two copies crash", {"vectorization": "async"}),
        (Licensed, [], "--index-kwarg", {"num_envs": 1, "share_envs": True}),
        (Trader, ["--env-kwargs", "limit=1e10"], "very wide bounds: lots[0]", {}),
        (Clock, ["--env-kwargs", "length=-5"], "did not end in 2,000 steps", {"max_episode_steps": 1000}),
    ],
)
def test_each_habit_is_found_alone_and_the_command_allows_for_it(check, env, flags, problem, settings):
    _, problems, _, args = check(env, *flags)
    assert problem in problems
    assert problems.count("- ") == 1
    assert vars(args).items() >= settings.items()


@pytest.mark.parametrize(
    ("env", "flags"), [(GlobalDraws, []), (Licensed, ["--index-kwarg", "seat"]), (Licensed, ["--share-envs"])]
)
def test_what_does_no_harm_is_no_problem(check, env, flags):
    assert check(env, *flags)[1] == ""


def test_a_first_step_that_compiles_is_not_taken_for_the_speed(check, monkeypatch):
    class Compiling(Clock):
        def step(self, action):
            clock.append(clock[-1] + (100 if len(clock) == 1 else 2**-10))
            return super().step(action)

    clock = [0]
    monkeypatch.setattr(_trial, "time", types.SimpleNamespace(perf_counter=lambda: clock[-1]))
    assert "Speed: 0.977 ms a step, resets included, over 400 steps" in check(Compiling, "--share-envs")[0]


@pytest.mark.parametrize(("may_fork", "workers"), [(True, None), (False, 3)])
def test_notes_on_a_missing_limit_and_slow_steps(check, monkeypatch, may_fork, workers):
    monkeypatch.setattr("wrappers.commands.check.may_fork", lambda: may_fork)
    monkeypatch.setattr("wrappers.commands.check.available_cores", lambda: 3)
    monkeypatch.setattr("wrappers.commands.check._SLOW_STEP_SECONDS", 0)
    _, _, notes, args = check(Tightrope)
    assert ("no time limit in sight" in notes, "Steps are slow" in notes, args.num_workers) == (True, True, workers)


@pytest.mark.parametrize(
    ("words", "message"),
    [([name_of(Trader)], "--parameter-bounds"), (["Platfrom-v0"], "Did you mean"), (["x", "--seconds=0"], "above 0")],
)
def test_what_cannot_be_trained_on_ends_with_status_2(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *words])
    assert message in capsys.readouterr().err


def test_plot_is_a_command_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wrappers.training.run.record.save_curves", lambda *_: None)
    toy.train(toy.Args(run_dir="run"))
    main(["plot", "episodes", "run"])
    assert Path("run/episodes.png").read_bytes().startswith(b"\x89PNG")


def test_the_module_and_the_console_script_are_one_program():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {"hybridrl": name_of(main)}
    shown = subprocess.run([sys.executable, "-m", "wrappers", "--help"], cwd=ROOT, capture_output=True, text=True)
    assert "{check,plot" in shown.stdout


def test_combinations_that_are_forbidden_only_after_the_reset_need_no_cure(check):
    _, problems, _, args = check(TiedDepot, "--max-episode-steps", "5")
    assert (problems, list(args.env_wrappers)) == ("", [])
    assert read_task(args).joint_mask
