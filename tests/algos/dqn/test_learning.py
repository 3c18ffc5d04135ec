"""DQN finds the known answers of tiny tasks."""

import gymnasium as gym
import numpy as np
import pytest

from algos.dqn import load_policy, load_q_values
from tests.algos.dqn.support import ANSWERS, FORMS, MODULE, run_briefly

QUICK = {"total_timesteps": 640, "batch_size": 32, "learning_rate": 0.01, "hidden_size": 16, "eval_episodes": 20}
QUICK |= {"train_frequency": 8, "target_network_frequency": 100}


@pytest.mark.parametrize(
    "kwargs", [{"observation": form} for form in FORMS] + [{"actions": kind} for kind in list(ANSWERS)[1:]], ids=str
)
def test_it_answers_a_cue_in_every_form(kwargs, tmp_path):
    assert run_briefly(tmp_path, env_id=f"{MODULE}:Quiz-v0", env_kwargs=kwargs, **QUICK)["eval_return"] == 1
    policy, env = load_policy(tmp_path), gym.make("Quiz-v0", **kwargs)
    assert [env.step(policy(env.reset(seed=seed)[0]))[1] for seed in range(6)] == [1] * 6


def test_it_reads_an_image_and_a_vector_together(tmp_path):
    run_briefly(tmp_path, env_id="tests.mixed:TwoCues-v0", **QUICK | {"total_timesteps": 1280})
    policy, env = load_policy(tmp_path), gym.make("TwoCues-v0")
    assert [env.step(policy(env.reset(seed=seed)[0]))[1] for seed in range(20)] == [1] * 20


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_it_takes_the_best_allowed_choice(source, tmp_path):
    settings = QUICK | {"env_kwargs": {"mask_source": source}, "gamma": 0.5, "n_step": 1}
    summary = run_briefly(tmp_path, env_id=f"{MODULE}:Stalls-v0", **settings)  # a forbidden choice raises
    assert summary["eval_return"] == pytest.approx(3)
    values = load_q_values(tmp_path)({"price": [1000.0], "day": 0}, {"action_mask": [1, 1, 0]})
    assert values[1] > values[0] > values[2] == -np.inf


@pytest.mark.parametrize("n_step", [1, 3])
def test_values_go_on_past_a_time_limit(n_step, tmp_path):
    settings = {"total_timesteps": 1200, "gamma": 0.9, "n_step": n_step, "target_network_frequency": 16}
    run_briefly(tmp_path, env_id=f"{MODULE}:Forever-v0", **QUICK | settings | {"learning_rate": 0.05})
    assert load_q_values(tmp_path)(0) == pytest.approx([10, 10], abs=0.5)


@pytest.mark.parametrize(("by_duration", "walking", "score"), [(False, 0.9, 1), (True, 0.9**10, 0.5)])
def test_it_waits_for_a_reward_unless_the_wait_is_long(by_duration, walking, score, tmp_path):
    settings = QUICK | {"gamma": 0.9, "discount_by_duration": by_duration}
    assert run_briefly(tmp_path, env_id=f"{MODULE}:DiscreteDetour-v0", **settings)["eval_return"] == score
    assert load_q_values(tmp_path)(0) == pytest.approx([0.5, walking], abs=0.05)
