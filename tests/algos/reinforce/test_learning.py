"""REINFORCE learns tiny tasks with known answers, with the general preset and shorter runs.

The loaded policy plays the user's own environment, which refuses any action that is outside its space or masked.
"""

import gymnasium as gym
import numpy as np
import pytest

import tests.algos.reinforce.support  # noqa: F401  (registers Parabola-v0)
from algos.reinforce import Args, load_policy, train
from tests.tasks import LAYOUTS, OBSERVATIONS

SHORT = {"total_timesteps": 3000, "eval_episodes": 1, "eval_frequency": 0}


def learned_return(folder, env_id, env_kwargs=None, **settings):
    env_kwargs = env_kwargs or {}
    train(Args(env_id=env_id, env_kwargs=env_kwargs, run_dir=folder, **SHORT | settings))
    policy, env, returns = load_policy(folder), gym.make(env_id, **env_kwargs), np.zeros(20)
    for episode in range(len(returns)):
        (observation, info), ended = env.reset(seed=episode), False
        while not ended:
            observation, reward, terminated, truncated, info = env.step(policy(observation, info))
            returns[episode], ended = returns[episode] + reward, terminated or truncated
    return returns.mean()


@pytest.mark.parametrize("standardise", ["batch", "none"])
def test_r1_the_mean_of_a_gaussian_moves_to_the_best_action(standardise, tmp_path):
    learned_return(tmp_path, "Parabola-v0", standardise_returns=standardise)
    assert load_policy(tmp_path)(0) == pytest.approx([1], abs=0.15)


@pytest.mark.parametrize(("layout", "observation"), list(zip([*LAYOUTS][::2], OBSERVATIONS, strict=True)))
def test_a_hybrid_policy_answers_a_cue(layout, observation, tmp_path):
    assert learned_return(tmp_path, "Cue-v0", {"layout": layout, "observation": observation}) > 0.75


def test_dict_actions_an_offset_a_changing_mask_and_dict_observations_near_1000(tmp_path):
    assert learned_return(tmp_path, "Market-v0", total_timesteps=10_000, gamma=0.5) > 2.3  # of 3


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 1.0), (True, 0.5)])
def test_a_long_detour_pays_only_if_its_duration_is_not_discounted(by_duration, expected, tmp_path):
    # At gamma 0.85 the detour is worth 0.85 as one step, and 0.85 ** 10 = 0.2 as ten time units.
    settings = {"total_timesteps": 1500, "gamma": 0.85, "discount_by_duration": by_duration}
    assert learned_return(tmp_path, "Detour-v0", **settings) == expected


def test_a_categorical_policy_learns_to_balance_a_pole(tmp_path):
    settings = {"total_timesteps": 8000, "num_envs": 8, "episodes_per_update": 8}
    assert learned_return(tmp_path, "CartPole-v1", stop_return=None, **settings) > 60  # at random, 22
