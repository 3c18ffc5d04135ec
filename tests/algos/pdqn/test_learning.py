"""P-DQN learns tiny tasks with known answers, in several action layouts and every observation form.

They use the general preset, with shorter runs. The loaded policy plays the user's own environment, which
refuses any action that is outside its space or masked.
"""

import gymnasium as gym
import numpy as np
import pytest

from algos.pdqn import Args, load_policy, train
from tests.tasks import OBSERVATIONS
from wrappers.training import read_metrics

SHORT = {"total_timesteps": 3000, "learning_starts": 1000, "batch_size": 128, "eval_episodes": 1}
HARD_LAYOUTS = "nested", "one_of", "two_choices", "multi_discrete", "odd_boxes", "at_the_bounds"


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


@pytest.mark.parametrize(("layout", "observation"), list(zip(HARD_LAYOUTS, OBSERVATIONS, strict=True)))
def test_mp_dqn_answers_a_cue(layout, observation, tmp_path):
    assert learned_return(tmp_path, "Cue-v0", {"layout": layout, "observation": observation}) > 0.85


def test_p_dqn_uses_declared_ownership_with_rewards_in_the_thousands(tmp_path):
    settings = {"multi_pass": False, "ownership": {"0": ["accelerate"], "1": ["turn"]}}
    assert learned_return(tmp_path, "Cue-v0", {"layout": "dict", "reward_scale": 5000}, **settings) > 4250


@pytest.mark.parametrize(("source", "multi_pass"), [("info", True), ("observation", False)])
def test_each_allowed_choice_finds_its_own_value_of_a_shared_parameter(source, multi_pass, tmp_path):
    settings = {"total_timesteps": 5000, "multi_pass": multi_pass}
    assert learned_return(tmp_path, "Market-v0", {"mask_source": source}, **settings) > 2.55  # of 3


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 1.0), (True, 0.5)])
def test_a_long_detour_pays_only_if_its_duration_is_not_discounted(by_duration, expected, tmp_path):
    # At gamma 0.85 the detour is worth 0.85 as one step, and 0.85 ** 10 = 0.2 as ten time units.
    settings = {"total_timesteps": 1600, "gamma": 0.85, "discount_by_duration": by_duration, "n_step": 2}
    assert learned_return(tmp_path, "Detour-v0", **settings) == expected


def test_a_time_limit_is_not_the_end_of_the_rewards(tmp_path):
    # Reward 1 for ever at gamma 0.8 is worth 5. Were the limit of 3 an end, the mean value would be 1.75.
    settings = SHORT | {"total_timesteps": 2000, "learning_starts": 0, "gamma": 0.8, "tau": 1.0, "scale_rewards": False}
    train(Args(env_id="Counter-v0", run_dir=tmp_path, **settings))
    assert read_metrics(tmp_path)[-1]["losses/q_values"] > 4
