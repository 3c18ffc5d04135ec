"""Every script keeps inside `info["action_bounds"]`, and records the ranges by which its policy is trusted."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import iterate

from tests.algos.support import kinds, train_tiny
from tests.bounded import Squeeze
from tests.scripts import SCRIPTS, script
from wrappers import UsageError
from wrappers.commands import main
from wrappers.training import load_run
from wrappers.training.data.teacher import Teacher

KIND = {name: next((kind for kind in kinds(name) if kind != "discrete"), None) for name in SCRIPTS}


def train(name, folder="run", kind=None, **settings):
    return train_tiny(name, folder, env_id=Squeeze, env_kwargs={"kind": kind or KIND[name]}, **settings)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if KIND[name]])
def test_warm_up_training_evaluation_and_the_loaded_policy_keep_inside(name):
    assert train(name)["updates"] > 0
    policy, env = script(name).load_policy("run"), Squeeze(KIND[name])
    observation, info = env.reset(seed=0)
    env.check(policy(observation, info))
    assert [policy.trusted(observation * unit, info) for unit in (1, 10, 0.1)] == [True, False, False]
    with pytest.raises(UsageError, match=r"policy\(observation, info\)"):
        policy(observation)


@pytest.mark.slow
def test_workers_keep_inside():
    train("ppo", vectorization="async", num_envs=2)


def test_the_policy_sees_the_bounds_and_a_batch_gets_each_its_own():
    train("ppo")
    policy, envs = script("ppo").load_policy("run"), gym.vector.SyncVectorEnv([Squeeze] * 3)
    observations, infos = envs.reset(seed=0)
    for env, action in zip(envs.envs, iterate(envs.action_space, policy(observations, infos)), strict=True):
        env.check(action)
    observations[1] = np.nan
    assert policy.trusted(observations, infos).tolist() == [True, False, True]
    vector = policy.task.user_observation([[1], [2]], {"action_bounds": ([3, 4, 5], [6, 7, 8])})
    assert vector.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]


def test_a_policy_of_two_units_keeps_five_inside_and_knows_their_ranges():
    train("ppo_units")
    policy = script("ppo_units").load_policy("run", env := Squeeze("units", 5))
    observation, info = env.reset(seed=0)
    env.check(policy(observation, info))
    assert policy.doubt(observation, info) is None
    observation[4] = 100
    assert policy.doubt(observation, info).startswith("observation[4][0] is 100")


def test_a_rule_is_shown_the_bounds_and_encoded_onto_them():
    train("ppo", kind="continuous", teacher="tests.bounded:most")
    task = load_run("run", script("ppo").Args)[1]
    task.bounds_by_name = False
    vectors = task.user_observation([[50], [50]], {"action_bounds": ([10, 2.4e9], [30, 2.4e9 + 3])}).numpy()
    assert Teacher("tests.bounded:most", task).act(vectors)[1].tolist() == [[1, 1]]
    with pytest.raises(UsageError, match=r"kw\[0\] = 500, outside \[10, 30\].* named info"):
        Teacher("tests.bounded:heedless", task).act(vectors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info, steps: {"action_bounds": info["action_bounds"][::-1]}, "at most the high one"),
        (lambda info, steps: info if steps else {}, "not from the first reset"),
        (lambda info, steps: {} if steps else info, "is missing"),
    ],
)
def test_faulty_bounds_stop_a_run_by_its_first_step(change, message, monkeypatch):
    monkeypatch.setattr(Squeeze, "check", lambda self, action: None)
    with pytest.raises(UsageError, match=f"^(In training, at step 4: )?info.*{message}"):
        train_tiny("ppo", env_id=lambda: Squeeze(change=change))


def test_a_run_from_before_bounds_were_read_still_opens_and_says_that_it_ignores_them(monkeypatch):
    monkeypatch.setattr(Squeeze, "check", lambda self, action: None)
    with monkeypatch.context() as patch:
        patch.setattr(Squeeze, "look", lambda self: (np.zeros((2, 1), np.float32), {}))
        train("ppo")
    with pytest.warns(UserWarning, match="trained without info"):
        script("ppo").train(script("ppo").Args(evaluate="run"))


def test_ranges_survive_a_resume_and_a_start_from_the_run():
    train("ppo")
    checkpoint = torch.load("run/checkpoint.pt")
    checkpoint["task"]["ranges"]["observation"][1][0][0] = 900.0
    torch.save(checkpoint, "run/checkpoint.pt")
    script("ppo").train(script("ppo").Args(resume="run", total_timesteps=320))
    train("ppo", "next", init_from="run")
    (least, _), (most, other), *_ = np.squeeze(torch.load("next/checkpoint.pt")["task"]["ranges"]["observation"])
    assert (40 <= least < 41, most, 59 < other <= 60) == (True, 900, True)


@pytest.mark.slow
def test_check_keeps_inside_and_says_how_much_the_bounds_leave(capsys):
    main(["check", "tests.bounded:Squeeze", "--env-kwargs", "kind=continuous", "--seconds", "0.1", "--share-envs"])
    said = capsys.readouterr().out
    assert "they leave 8% of a parameter's range" in said
    assert "checker stopped" not in said
