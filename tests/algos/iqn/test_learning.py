"""IQN finds the known answers of tiny tasks."""

import gymnasium as gym
import numpy as np
import pytest

from algos.iqn import load_agent, load_policy, load_quantiles
from tests import mixed
from tests.algos.dqn.support import ANSWERS, FORMS
from tests.algos.iqn.support import MODULE, run_briefly

QUICK = {"total_timesteps": 640, "batch_size": 32, "learning_rate": 0.01, "hidden_size": 16, "eval_episodes": 20}
QUICK |= {"train_frequency": 8, "target_network_frequency": 100}
GAMBLE = QUICK | {"env_id": f"{MODULE}:Gamble-v0", "hidden_size": 128, "head_layers": 0, "end_e": 1.0}
GAMBLE |= {"observation_scaling": "none", "n_step": 1}


@pytest.mark.parametrize(
    "kwargs", [{"observation": form} for form in FORMS] + [{"actions": kind} for kind in list(ANSWERS)[1:]], ids=str
)
def test_it_answers_a_cue_in_every_form(kwargs, tmp_path):
    assert run_briefly(tmp_path, env_id=f"{MODULE}:Quiz-v0", env_kwargs=kwargs, **QUICK)["eval_return"] == 1
    policy, env = load_policy(tmp_path), gym.make("Quiz-v0", **kwargs)
    assert [env.step(policy(env.reset(seed=seed)[0]))[1] for seed in range(6)] == [1] * 6


def test_an_image_gets_convolutions_and_a_reading_beside_it_is_scaled_online_and_offline(tmp_path):
    settings = QUICK | {"env_id": f"{mixed.__name__}:TwoCues-v0", "total_timesteps": 1280, "hidden_size": 32}
    settings |= {"end_e": 1.0, "head_layers": 0, "n_step": 1}
    assert run_briefly(tmp_path / "online", **settings)["eval_return"] == 1
    settings |= {"dataset": tmp_path / "online", "total_timesteps": 200}
    assert run_briefly(tmp_path / "offline", **settings)["eval_return"] == 1
    for name in "online", "offline":
        agent = load_agent(tmp_path / name)
        assert [torso[0].in_channels for torso in agent.network.torsos] == [3]
        assert agent.scale.centre.tolist() == pytest.approx([1000.5], abs=0.1)


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_it_takes_the_best_allowed_choice(source, tmp_path):
    settings = QUICK | {"env_kwargs": {"mask_source": source}, "gamma": 0.5, "n_step": 1, "total_timesteps": 1200}
    summary = run_briefly(tmp_path, env_id=f"{MODULE}:Stalls-v0", **settings)  # a forbidden choice raises
    assert summary["eval_return"] == pytest.approx(3)
    values = load_quantiles(tmp_path)({"price": [1000.0], "day": 0}, {"action_mask": [1, 1, 0]}).mean(axis=1)
    assert values[1] > values[0] > values[2] == -np.inf


@pytest.mark.parametrize(
    ("measure", "eta", "choice"),
    [("neutral", None, 1), ("cvar", None, 0), ("wang", None, 0), ("wang", 0.75, 1), ("pow", None, 0)],
)
def test_only_those_averse_to_risk_turn_down_a_good_gamble(measure, eta, choice, tmp_path):
    run_briefly(tmp_path, risk_measure=measure, risk_eta=eta, **GAMBLE | {"total_timesteps": 1600, "kappa": 0.1})
    assert load_policy(tmp_path)(0) == choice


@pytest.mark.parametrize("prioritised", [False, True])
def test_it_learns_both_sides_of_a_coin(prioritised, tmp_path):
    settings = GAMBLE | {"total_timesteps": 3200, "env_kwargs": {"sure": 30, "coin": [0, 100]}}
    run_briefly(tmp_path, prioritised=prioritised, **settings)
    sure, coin = load_quantiles(tmp_path, count=5)(0)  # at 0.1, 0.3, 0.5, 0.7 and 0.9
    assert sure[1:] == pytest.approx([30] * 4, abs=3)
    assert coin[[0, 4]] == pytest.approx([0, 100], abs=5)


@pytest.mark.parametrize("n_step", [1, 3])
def test_values_go_on_past_a_time_limit(n_step, tmp_path):
    settings = {"total_timesteps": 1600, "gamma": 0.9, "n_step": n_step, "target_network_frequency": 16}
    run_briefly(tmp_path, env_id=f"{MODULE}:Forever-v0", **QUICK | settings)
    assert load_quantiles(tmp_path)(0).mean(axis=1) == pytest.approx([10, 10], abs=0.7)


@pytest.mark.parametrize(("by_duration", "walking", "score"), [(False, 0.9, 1), (True, 0.9**10, 0.5)])
def test_it_waits_for_a_reward_unless_the_wait_is_long(by_duration, walking, score, tmp_path):
    settings = QUICK | {"gamma": 0.9, "discount_by_duration": by_duration}
    assert run_briefly(tmp_path, env_id=f"{MODULE}:DiscreteDetour-v0", **settings)["eval_return"] == score
    assert load_quantiles(tmp_path)(0).mean(axis=1) == pytest.approx([0.5, walking], abs=0.05)


RECALL = QUICK | {"env_id": f"{MODULE}:Recall-v0", "total_timesteps": 1600, "eval_episodes": 100, "batch_size": 16}
RECALL |= {"end_e": 1.0, "n_step": 1, "gamma": 0.9, "head_layers": 0, "hidden_size": 32}


def test_without_a_memory_it_cannot_recall_a_cue(tmp_path):
    assert run_briefly(tmp_path, **RECALL)["eval_return"] < 0.7


def test_with_a_memory_it_recalls_a_cue(tmp_path):
    assert run_briefly(tmp_path, recurrent=True, unroll_steps=4, burn_in_steps=2, **RECALL)["eval_return"] == 1
    policy, quantiles = load_policy(tmp_path), load_quantiles(tmp_path)
    for cue in 0, 1, 1, 0:
        policy.reset()
        assert [policy(seen) for seen in (cue, 2, 3)][-1] == cue
        quantiles.reset()
        assert [quantiles(seen) for seen in (cue, 2, 3)][-1].mean(axis=1) == pytest.approx([1 - cue, cue], abs=0.2)
    quantiles.reset()
    assert np.array_equal(quantiles(3), load_quantiles(tmp_path)(3))
