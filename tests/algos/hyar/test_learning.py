"""HyAR learns tiny tasks with known answers, in every action layout and observation form.

They use the general preset, with shorter runs. The loaded policy plays the user's own environment, which
refuses any action that is outside its space or masked.
"""

import gymnasium as gym
import numpy as np
import pytest

from algos.hyar import Args, load_policy, train
from tests.tasks import LAYOUTS, OBSERVATIONS

SHORT = {"total_timesteps": 8000, "pretrain_steps": 1500, "pretrain_updates": 200}


def learned_return(folder, env_id, env_kwargs=None, **settings):
    env_id, env_kwargs = f"tests.tasks:{env_id}", env_kwargs or {}
    train(Args(env_id=env_id, env_kwargs=env_kwargs, run_dir=folder, **SHORT | settings))
    policy, env, returns = load_policy(folder), gym.make(env_id, **env_kwargs), np.zeros(30)
    for episode in range(len(returns)):
        (observation, info), ended = env.reset(seed=episode), False
        while not ended:
            if hasattr(env.unwrapped, "action_masks"):
                info = {"action_mask": env.unwrapped.action_masks()}
            observation, reward, ended, _, info = env.step(policy(observation, info))
            returns[episode] += reward
    return returns.mean()


@pytest.mark.parametrize(("layout", "observation"), list(zip(LAYOUTS, 2 * [*OBSERVATIONS], strict=False)))
def test_it_answers_a_cue(layout, observation, tmp_path):
    steps = 16_000 if layout in ("two_choices", "multi_binary") else 8000  # these have 16 and 8 choices
    env_kwargs = {"layout": layout, "observation": observation}
    assert learned_return(tmp_path, "Cue-v0", env_kwargs, total_timesteps=steps) > 0.85


def test_it_learns_by_search_with_a_frozen_representation_under_a_mask(tmp_path):
    settings = {"search_actions": 16, "latent_waves": 2, "value_max": 3.0, "reward_min": 0.0, "vae_updates": 0}
    settings |= {"search_taken": 4, "code_by_state": False, "latent_stretch": 1.3}
    assert learned_return(tmp_path, "Market-v0", **settings) > 2.55  # of 3


def test_a_rare_huge_penalty_does_not_drown_the_other_rewards(tmp_path):
    assert learned_return(tmp_path, "Cliff-v0", total_timesteps=16_000) > 0.85


def test_it_uses_declared_ownership_with_rewards_in_the_thousands(tmp_path):
    ownership = {"0": ["accelerate"], "1": ["turn"]}
    assert learned_return(tmp_path, "Cue-v0", {"layout": "dict", "reward_scale": 5000}, ownership=ownership) > 4250


@pytest.mark.parametrize(("source", "vectorization"), [("info", "auto"), ("observation", "auto"), ("method", "async")])
def test_dict_actions_an_offset_a_changing_mask_and_dict_observations_near_1000(source, vectorization, tmp_path):
    settings = {"vectorization": vectorization, "num_envs": 8}
    assert learned_return(tmp_path, "Market-v0", {"mask_source": source}, **settings) > 2.55  # of 3


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 1.0), (True, 0.5)])
def test_a_long_detour_pays_only_if_its_duration_is_not_discounted(by_duration, expected, tmp_path):
    # At gamma 0.85 the detour is worth 0.85 as one step, and 0.85 ** 10 = 0.2 as ten time units.
    result = learned_return(tmp_path, "Detour-v0", gamma=0.85, discount_by_duration=by_duration, n_step=2)
    assert result == pytest.approx(expected, abs=0.15)
