"""Simulators that are scarce, and simulators that fail."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

from algos import option_critic, ppo, ppo_paper, reinforce
from tests.scripts import tiny_flags
from tests.wrappers.training import toy
from tests.wrappers.training.simulators import Clock, Flaky, Licensed, allow_failures
from tests.wrappers.training.toy import Args, train
from wrappers import UsageError, signals
from wrappers.envs import hosts, supervisor
from wrappers.training import Replay, Run, load_run, parse_args, read_episodes, read_metrics

both_modes = pytest.mark.parametrize("vectorization", ["sync", "async"])


@pytest.fixture(autouse=True)
def _nothing_is_left(monkeypatch):
    monkeypatch.setattr(supervisor, "_SECONDS_BETWEEN_TRIES", 0)
    monkeypatch.setattr(hosts, "_SECONDS_TO_FINISH_A_CALL", 0)
    yield
    assert [*multiprocessing.active_children(), *Path().glob("seat-*")] == []


def seats():
    """The numbers that copies were given, and the most that were open at once."""
    numbers, counts = np.loadtxt("opened", int).T
    return set(numbers), counts.max()


def assert_only_true_transitions(num_envs):
    """Each is one step of one episode, and one that continues is followed by the next step of that episode."""
    _, task, parts = load_run("run", Args)
    (batch,) = Replay.from_state(parts["replay"], task, 100, num_envs, torch.device("cpu")).batches(999)
    assert (batch.next_observation - batch.observation).unique(dim=0).tolist() == [[0, 1]]
    assert set(batch.reward.tolist()) == {1}
    continuing = batch.continues.nonzero().flatten()
    assert len(continuing) > len(batch.reward) / 3
    assert torch.equal(batch.next_observation[continuing], batch.observation[continuing + num_envs])


@both_modes
@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"eval_frequency": 20, "validation_episodes": 1}, 3),
        ({"eval_frequency": 0}, 2),
        ({"eval_frequency": 20, "share_envs": True}, 2),
    ],
)
def test_each_open_copy_has_its_own_number_and_few_are_open(vectorization, settings, most):
    train(Args(env_id=Licensed, index_kwarg="seat", vectorization=vectorization, run_dir="run", **settings))
    assert seats() == (set(range(most)), most)
    Path("opened").unlink()
    train(Args(evaluate="run", eval_episodes=1))
    assert seats() == ({0}, 1)


def test_numbers_count_up_from_the_given_argument():
    train(Args(env_id=Licensed, index_kwarg="seat", env_kwargs={"seat": 5000}, share_envs=True))
    assert seats() == ({5000, 5001}, 2)


def test_one_licence_trains_validates_and_films():
    pytest.importorskip("imageio_ffmpeg")
    train(Args(env_id=Licensed, num_envs=1, share_envs=True, eval_frequency=25, capture_video=True, run_dir="run"))
    assert (seats(), len(list(Path("run/videos").iterdir()))) == (({0}, 1), 2)


@both_modes
def test_a_second_copy_that_cannot_open_names_the_cures(vectorization):
    with pytest.raises(FileExistsError) as caught:
        train(Args(env_id=Licensed, vectorization=vectorization, max_restarts=3))
    assert "--index-kwarg" in caught.value.__notes__[-1]
    assert not Path("runs").exists()


@both_modes
def test_a_validation_on_shared_copies_leaves_only_true_transitions(vectorization):
    settings = {"share_envs": True, "eval_frequency": 4, "total_timesteps": 100, "validation_episodes": 3}
    train(Args(env_id=Clock, env_kwargs={"length": 4}, vectorization=vectorization, run_dir="run", **settings))
    assert_only_true_transitions(2)
    episodes = read_episodes("run")
    assert set(episodes["length"]) == set(episodes["return"]) == {4, 5}  # each longer than the wait for a validation
    assert [row["global_step"] for row in read_metrics("run") if "eval/seconds" in row] == list(range(10, 100, 10))


def test_a_single_shared_copy_loses_no_step():
    train(Args(env_id=Clock, num_envs=1, share_envs=True, eval_frequency=5, run_dir="run"))
    episodes = read_episodes("run")
    assert episodes["global_step"].tolist() == episodes["length"].cumsum().tolist()
    assert sum("eval/seconds" in row for row in read_metrics("run")) >= 6


@pytest.mark.parametrize(
    ("vectorization", "how", "num_envs"),
    [("sync", "raise", 1), ("sync", "raise", 3), ("async", "raise", 2), ("async", "die", 2), ("async", "hang", 1)],
)
def test_a_copy_that_fails_costs_only_its_unfinished_episode(vectorization, how, num_envs, capsys):
    allow_failures(failures := 1 if how == "hang" else 2)
    settings = {"max_restarts": 2, "step_timeout": 1.5 if how == "hang" else None, "num_envs": num_envs}
    summary = train(Args(env_id=Flaky, env_kwargs={"how": how}, vectorization=vectorization, run_dir="run", **settings))
    assert summary["restarts"] == read_metrics("run")[-1]["charts/restarts"] == failures
    assert capsys.readouterr().out.count("loses its episode") == failures
    assert_only_true_transitions(num_envs)
    lengths = read_episodes("run")["length"]
    assert set(lengths) <= {3, 4}
    assert summary["global_step"] - lengths.sum() <= 2 * failures + 3 * num_envs  # the 5th step is a 1st or 2nd
    assert train(Args(resume="run", total_timesteps=60))["restarts"] == failures


def test_an_episode_counts_though_the_reset_after_it_fails():
    allow_failures(1)
    settings = {"env_kwargs": {"method": "reset", "at": 2}, "max_restarts": 1, "num_envs": 1}
    assert train(Args(env_id=Flaky, run_dir="run", **settings))["restarts"] == 1
    episodes = read_episodes("run")
    assert episodes["global_step"].tolist() == episodes["length"].cumsum().tolist()


def test_an_episode_that_is_lost_in_scoring_is_played_again():
    train(Args(env_id=Flaky, run_dir="run", max_episode_steps=3))
    allow_failures(2)
    summary = train(Args(evaluate="run", max_restarts=2, eval_episodes=6))
    assert [summary[name] for name in ("restarts", "eval_episodes", "eval_return")] == [2, 6, 3]


@pytest.mark.parametrize(("max_restarts", "step"), [(0, 12), (1, 25)])
def test_without_a_restart_left_the_run_saves_and_stops(max_restarts, step):
    allow_failures(2)
    with pytest.raises(RuntimeError, match="the solver broke") as caught:
        train(Args(env_id=Flaky, env_kwargs={"at": 13}, num_envs=1, max_restarts=max_restarts, run_dir="run"))
    assert "--max-restarts" in "".join(caught.value.__notes__)
    assert torch.load("run/checkpoint.pt")["progress"]["global_step"] == read_metrics("run")[-1]["global_step"] == step


def test_a_shared_copy_that_fails_to_begin_again_after_a_validation_is_saved_first():
    allow_failures(1)
    settings = {"num_envs": 1, "share_envs": True, "eval_frequency": 4, "validation_episodes": 1, "log_frequency": 1}

    def break_the_next_reset(run):
        run.envs.copies.hosts[0].env.views[0].unwrapped.calls_left = 2  # the validation's is the first
        steps.append(run.global_step)

    steps = []
    with pytest.raises(RuntimeError, match="the solver broke"):
        train(Args(env_id=Flaky, env_kwargs={"method": "reset"}, run_dir="run", **settings), break_the_next_reset)
    assert torch.load("run/checkpoint.pt")["progress"]["global_step"] == steps[-1] > 1


@pytest.mark.parametrize(("method", "status"), [("step", 0), ("step", -1), ("__init__", 0)])
def test_an_environment_that_exits_does_not_pass_for_a_finished_run(method, status):
    quitter = type("Quitter", (Clock,), {method: lambda *_: sys.exit(status)})
    with pytest.raises(RuntimeError, match=rf"environment called exit\({status}\)"):
        train(Args(env_id=quitter))


def test_an_exit_in_answer_to_a_signal_is_no_failure_of_the_environment(usual_signals, monkeypatch):
    class Interrupted(Clock):
        def step(self, action):
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with pytest.raises(SystemExit, match="0"):
        train(Args(env_id=Interrupted, max_restarts=3))


def test_a_simulator_that_starts_only_once_in_a_process_trains_with_async():
    class Once(Clock):
        def __init__(self):
            super().__init__()
            started.append(True)
            assert len(started) == 1

    started = []
    assert train(Args(env_id=Once, vectorization="async", share_envs=True))["eval_return"] == 3.5


@pytest.mark.parametrize("num_envs", [1, 2])
def test_one_environment_does_not_pass_for_several_copies(num_envs):
    env = Clock()
    with pytest.raises(UsageError, match=r"same environment twice.*--num-envs 1 --share-envs"):
        train(Args(env_id=lambda: env, num_envs=num_envs, eval_frequency=10))
    assert train(Args(env_id=lambda: env, num_envs=1, share_envs=True))["eval_episodes"] == 4


def test_an_argument_that_a_copy_changes_stays_its_own():
    def build(lengths):
        return Clock(lengths.pop())

    args = Args(env_id=build, env_kwargs={"lengths": [9, 3]}, run_dir="run")
    assert (train(args)["eval_return"], args.env_kwargs) == (3.5, {"lengths": [9, 3]})
    assert train(Args(resume="run", total_timesteps=50))["global_step"] == 50


def test_workers_that_are_stopped_in_a_step_still_close_their_simulators(monkeypatch):
    def interrupt(run):
        for host in run.envs.copies.hosts:
            host.send("step")
        raise KeyboardInterrupt

    monkeypatch.setattr(hosts, "_SECONDS_TO_FINISH_A_CALL", 60)
    with pytest.raises(KeyboardInterrupt):
        train(Args(env_id=Licensed, index_kwarg="seat", vectorization="async"), interrupt)
    assert (seats(), list(Path().glob("seat-*"))) == (({0, 1}, 2), [])


def test_bad_input_is_not_cured_by_a_restart():
    with pytest.raises(UsageError, match="as its reward"):
        train(Args(env_id=f"{toy.TOY}:Odd-v0", env_kwargs={"reward": [1, 2]}, max_restarts=5))


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_what_a_dead_worker_started_is_ended_with_it():
    class Launcher(Flaky):
        def step(self, action):
            if not Path("pid").exists():
                Path("pid").write_text(str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid))
            return super().step(action)

    allow_failures(1)
    train(Args(env_id=Launcher, env_kwargs={"how": "die"}, vectorization="async", num_envs=1, max_restarts=1))
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_the_workers_of_a_killed_run_give_up_their_seats():
    def live():
        args = Args(env_id=Licensed, index_kwarg="seat", vectorization="async")
        train(args, lambda run: os.kill(os.getpid(), signal.SIGKILL))

    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=live)).start()
    theirs.close()
    with pytest.raises(EOFError):
        ours.recv()  # until the run and its workers, which all hold the other end, are gone
    process.join()
    assert (seats(), list(Path().glob("seat-*"))) == (({0, 1}, 2), [])


@pytest.mark.skipif(sys.platform == "win32", reason="there os.kill ends a process at once")
@pytest.mark.parametrize(("sent", "patience", "saved"), [(1, 0, 12), (2, 600, 10)])
def test_a_hung_worker_holds_up_no_signal(sent, patience, saved, usual_signals, monkeypatch):
    def send(run):
        if run.global_step == 12:
            for count in range(sent):
                threading.Timer(0.2 * (1 + count), os.kill, [os.getpid(), signal.SIGTERM]).start()

    monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", patience)
    allow_failures(1)
    settings = {"env_kwargs": {"how": "hang", "at": 13}, "vectorization": "async", "num_envs": 1}
    with pytest.raises(SystemExit, match="143"):
        train(Args(env_id=Flaky, run_dir="run", **settings), send)
    assert torch.load("run/checkpoint.pt")["progress"]["global_step"] == saved


def train_script(module, **settings):
    args = parse_args(module.Args, tiny_flags(module.Args.algorithm))
    vars(args).update(env_kwargs={}, ownership=None, num_envs=2, total_timesteps=64, max_restarts=2, **settings)
    args.env_id = Args(env_id=args.env_id).env_id
    allow_failures(2)
    return module.train(args)


@pytest.mark.parametrize(("module", "function"), [(ppo, "generalised_advantages"), (ppo_paper, "gae")])
def test_a_lost_step_has_no_advantage(module, function, monkeypatch):
    lost, advantages, step, estimate = [], [], Run.step, getattr(module, function)
    monkeypatch.setattr(Run, "step", lambda *given: lost.append((result := step(*given)).lost) or result)
    monkeypatch.setattr(module, function, lambda *given: advantages.append(result := estimate(*given)) or result)
    train_script(module, env_id=Flaky, observation_scaling="none")  # or a state would be scaled in two ways
    of_lost = torch.cat(advantages)[np.array(lost)]
    assert of_lost.tolist() == pytest.approx([0, 0], abs=1e-5)


def test_reinforce_learns_from_whole_episodes_alone(monkeypatch):
    lengths, returns = [], reinforce.discounted_returns
    monkeypatch.setattr(
        reinforce, "discounted_returns", lambda *given: lengths.append(len(given[0])) or returns(*given)
    )
    summary = train_script(reinforce, env_id=Flaky, share_envs=True, eval_frequency=10, validation_episodes=1)
    assert lengths == read_episodes(summary["run_dir"])["length"].tolist()
    assert (summary["restarts"], set(lengths)) == (2, {3, 4})


def test_option_critic_learns_from_no_lost_step(monkeypatch):
    class Choosing(Flaky):
        action_space = gym.spaces.Discrete(2)

    seen, batch = [], option_critic.Transitions
    monkeypatch.setattr(option_critic.Learner, "update_policies", lambda _, *new: seen.append(batch(*new)) or {})
    assert train_script(option_critic, env_id=Choosing, learning_starts=2)["restarts"] == 2
    assert torch.cat([new.next_observation - new.observation for new in seen]).unique(dim=0).tolist() == [[0, 1]]
