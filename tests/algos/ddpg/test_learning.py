"""DDPG learns tiny tasks with known answers, in every action layout and observation form.

They use the general preset, with shorter runs. The loaded policy plays the user's own environment, which
refuses any action that is outside its space or masked.
"""

import gymnasium as gym
import numpy as np
import pytest

from algos.ddpg import Args, load_policy, train
from tests.algos.ddpg.support import DDPG, PA_DDPG
from tests.tasks import LAYOUTS, OBSERVATIONS
from wrappers.training import read_metrics

SHORT = {"total_timesteps": 4000, "learning_starts": 1500, "batch_size": 128, "eval_episodes": 1}
IMAGES = {"learning_starts": 800, "train_frequency": 4, "batch_size": 32, "hidden_size": 32}


def learned_return(folder, env_id, env_kwargs=None, **settings):
    env_kwargs = env_kwargs or {}
    train(Args(env_id=env_id, env_kwargs=env_kwargs, run_dir=folder, **SHORT | settings))
    policy, env, returns = load_policy(folder), gym.make(env_id, **env_kwargs), np.zeros(30)
    for episode in range(len(returns)):
        (observation, info), ended = env.reset(seed=episode), False
        while not ended:
            if hasattr(env.unwrapped, "action_masks"):
                info = {"action_mask": env.unwrapped.action_masks()}
            observation, reward, terminated, truncated, info = env.step(policy(observation, info))
            returns[episode], ended = returns[episode] + reward, terminated or truncated
    return returns.mean()


@pytest.mark.parametrize(("settings", "nested"), [({}, False), (DDPG | {"loss": "huber"}, True)], ids=["td3", "ddpg"])
def test_it_finds_a_point_in_a_box_with_unequal_bounds(settings, nested, tmp_path):
    assert learned_return(tmp_path, "Aim-v0", {"nested": nested}, **settings) > 0.93


@pytest.mark.parametrize(("layout", "observation"), list(zip(LAYOUTS, 2 * [*OBSERVATIONS], strict=False)))
def test_pa_td3_answers_a_cue(layout, observation, tmp_path):
    assert learned_return(tmp_path, "Cue-v0", {"layout": layout, "observation": observation}) > 0.85


def test_it_reads_an_image_and_a_vector_together(tmp_path):
    assert learned_return(tmp_path, "tests.mixed:TwoCues-v0", {"continuous": True}, **IMAGES) > 0.85


def test_it_answers_a_cue_in_an_image_with_a_hybrid_action(tmp_path):
    assert learned_return(tmp_path, "tests.mixed:ImageCue-v0", **IMAGES) > 0.85


def test_a_rare_huge_penalty_does_not_drown_the_other_rewards(tmp_path):
    assert learned_return(tmp_path, "Cliff-v0", total_timesteps=8000, loss="huber") > 0.85


def test_pa_ddpg_uses_declared_ownership_with_rewards_in_the_thousands(tmp_path):
    settings = PA_DDPG | {"ownership": {"0": ["accelerate"], "1": ["turn"]}}
    assert learned_return(tmp_path, "Cue-v0", {"layout": "dict", "reward_scale": 5000}, **settings) > 4250


@pytest.mark.parametrize(("source", "candidates"), [("info", 1), ("observation", 3), ("method", 2)])
def test_dict_actions_an_offset_a_changing_mask_and_dict_observations_near_1000(source, candidates, tmp_path):
    settings = {"total_timesteps": 5000, "candidate_choices": candidates}
    assert learned_return(tmp_path, "Market-v0", {"mask_source": source}, **settings) > 2.55  # of 3


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 1.0), (True, 0.5)])
def test_a_long_detour_pays_only_if_its_duration_is_not_discounted(by_duration, expected, tmp_path):
    # At gamma 0.85 the detour is worth 0.85 as one step, and 0.85 ** 10 = 0.2 as ten time units.
    assert learned_return(tmp_path, "Detour-v0", gamma=0.85, discount_by_duration=by_duration, n_step=2) == expected


def test_a_time_limit_is_not_the_end_of_the_rewards(tmp_path):
    # Reward 1 for ever at gamma 0.9 is worth 10. Were the limit of 3 an end, the mean target would settle at 2.5.
    settings = SHORT | DDPG | {"total_timesteps": 2000, "learning_starts": 0, "gamma": 0.9, "tau": 1.0}
    train(Args(env_id="Idle-v0", run_dir=tmp_path, observation_scaling="none", scale_rewards=False, **settings))
    assert read_metrics(tmp_path)[-1]["losses/qf1_values"] == pytest.approx(10, abs=1)
