"""SAC from a rule and from logs."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete
from minari.data_collector import EpisodeBuffer

from algos import sac
from tests.algos.support import learned_return, record_calls, saved, train_tiny, witness
from tests.tasks import box
from wrappers import UsageError
from wrappers.training import Run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")  # it asks for an author, a link and more


class Valve(gym.Env):
    """One step. The second pipe pays 1, less the distance of its flow from 30. A flow above 60 costs 5."""

    observation_space, action_space = box(0, 1), Dict(pipe=Discrete(2, start=1), flow=box(0, 100))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.np_random.random()]), {}

    def step(self, action):
        flow = float(action["flow"][0])
        return self.reset()[0], (action["pipe"] == 2) - abs(flow - 30) / 50 - 5 * (flow > 60), True, False, {}


gym.register("Valve-v0", entry_point=Valve)


def sloppy(observation):
    return {"pipe": 2, "flow": np.float32([45])}  # which earns 0.7


def log(name, flows):
    """One episode for each flow. Two in three use the worse pipe."""
    env, episodes = Valve(), []
    for row, flow in enumerate(np.float32(flows)):
        first, pipe = env.reset(seed=row)[0], 1 + (row % 3 == 0)
        last, reward, *_ = env.step({"pipe": pipe, "flow": [flow]})
        actions, ends = {"pipe": np.array([pipe]), "flow": np.array([[flow]])}, ([True], [False])
        episodes.append(EpisodeBuffer(None, None, None, np.array([first, last]), actions, [reward], *ends))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers(name, episodes, **spaces)
    return name


@pytest.fixture(autouse=True)
def _local_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


class WornValve(Valve):
    def step(self, action):
        return *super().step(action)[:4], {"wear": float(action["flow"][0])}


def best(observation):
    return {"pipe": 2, "flow": np.float32([30])}


def worst(observation):
    return {"pipe": 1, "flow": np.float32([100])}


@pytest.mark.parametrize(
    ("teacher", "limit", "last"), [(best, {}, (10, True)), (worst, {}, (0.1, False)), (best, {"wear": 5}, (0, False))]
)
def test_a_better_teacher_draws_it_back_unless_it_breaks_a_limit(teacher, limit, last, monkeypatch):
    calls = record_calls(monkeypatch, sac.Learner, "follow_schedules")
    settings = {"total_timesteps": 400, "learning_starts": 40, "train_frequency": 1000}  # so it never learns
    train_tiny("sac", env_id=WornValve, env_kwargs={}, teacher=teacher, limit=limit, **settings)
    assert calls[0][1][2:] == (1, False)
    assert calls[-1][1][2:] == last


@pytest.mark.learning
def test_it_passes_a_sloppy_teacher():
    assert learned_return("sac", "run", "Valve-v0", teacher=sloppy) > 0.9
    assert json.loads(Path("run/summary.json").read_text())["teacher_return"] == pytest.approx(0.7)


@pytest.mark.learning
def test_it_beats_its_logs_without_acting_and_stays_among_their_actions(monkeypatch):
    steps = record_calls(monkeypatch, Run, "step")
    dataset = log("logs/valve-v0", np.linspace(42, 55, 60))  # the best flow, 30, was never tried
    assert learned_return("sac", "run", "Valve-v0", dataset=dataset, total_timesteps=300) > 0.6
    assert 36 < sac.load_policy("run")(np.float32([0.5]))["flow"][0] < 48
    assert not steps


def test_it_goes_on_online_and_resumes_in_either_phase(monkeypatch):
    train_tiny("sac", "logs")
    steps = record_calls(monkeypatch, Run, "step")
    monkeypatch.setattr(sac, "check_settings", lambda *_: None)  # so that the first part may end offline
    assert train_tiny("sac", dataset="logs", offline_steps=8, total_timesteps=4)["updates"] == 4
    assert not steps
    summary = sac.train(sac.Args(resume="run", total_timesteps=136))
    assert (len(steps), saved()["parts"]["replay"]["added"]) == (128 / 4, 128)
    assert summary["updates"] == 8 + 3  # at steps 64, 96 and 128, as the first 32 after the offline ones only act
    assert sac.train(sac.Args(resume="run", total_timesteps=168))["updates"] == 8 + 4

    shutil.rmtree("logs")
    assert np.isfinite(sac.train(sac.Args(evaluate="run"))["eval_return"])


@pytest.mark.parametrize("copies", [1, 7])
def test_it_goes_on_online_from_logs_of_another_number_of_copies(copies):
    train_tiny("ddpg", "logs", env_id="Valve-v0", num_envs=copies, total_timesteps=497, buffer_size=1000)
    summary = train_tiny("sac", env_id="Valve-v0", dataset="logs", offline_steps=8, total_timesteps=136)
    assert summary["updates"] == 8 + 3


@pytest.mark.parametrize("name", ["ddpg", "pdqn", "hyar"])
def test_it_learns_from_the_replay_of_another_script(name):
    task = witness(name, actions="multi_discrete", masks="info")  # it stores joint choices, and SAC keeps them apart
    train_tiny(name, "logs", **task)
    assert train_tiny("sac", dataset="logs", total_timesteps=4, **task)["updates"] == 4


def test_logs_of_other_spaces_are_refused_before_anything_is_written():
    with pytest.raises(UsageError, match=r"has the observations Box\(0.0, 1.0, \(1,\).*but the environment has"):
        train_tiny("sac", dataset=log("logs/valve-v0", [50]))
    assert not Path("run").exists()
