"""The model recovers a known system, and planning in it solves tiny tasks. The loaded policy plays the user's env."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from algos.mpc import Agent, Args, load_policy, train
from tests.algos.mpc.support import Linear
from wrappers.training import load_run

SHORT = {
    **{"total_timesteps": 1200, "num_envs": 40, "learning_starts": 400, "batch_size": 64, "hidden_size": 32},
    **{"ensemble_size": 1, "horizon": 2, "num_plans": 48, "eval_episodes": 1, "cuda": False},
}


def learned_return(folder, env_id, env_kwargs=None, episodes=10, **settings):
    env_kwargs = env_kwargs or {}
    train(Args(env_id=env_id, env_kwargs=env_kwargs, run_dir=folder, **SHORT | settings))
    policy, env, returns = load_policy(folder), gym.make(env_id, **env_kwargs), np.zeros(episodes)
    for episode in range(episodes):
        (observation, info), ended = env.reset(seed=episode), False
        while not ended:
            observation, reward, terminated, truncated, info = env.step(policy(observation, info))
            returns[episode], ended = returns[episode] + reward, terminated or truncated
    return returns.mean()


@pytest.mark.parametrize(
    "settings",
    [{}, {"probabilistic": True}, {"probabilistic": True, "std_transform": "exp", "balance_likelihood": False}],
    ids=["deterministic", "softplus", "exp"],
)
def test_every_member_recovers_the_mean_and_spread_of_a_linear_system(settings, tmp_path):
    # A fifth of these steps end in a reset. Learning across those would spoil both the mean and the spread.
    run = {"total_timesteps": 4000, "learning_starts": 0, "train_frequency": 8, "batch_size": 128, "ensemble_size": 2}
    uniform = {"random_action_share": 1.0, "planner": "shooting", "num_plans": 1, "horizon": 1}
    train(Args(env_id="Linear-v0", run_dir=tmp_path, **SHORT | run | uniform | settings))
    args, task, parts = load_run(tmp_path, Args)
    agent = Agent(task, args).requires_grad_(False)
    agent.load_state_dict(parts["agent"])

    state, parameters = torch.rand(200, 2) * 4 - 2, torch.rand(200, 1) * 2 - 1
    action = agent.encode(torch.zeros(200, dtype=torch.int64), parameters)
    prediction = agent.model(state.expand(2, -1, -1), action.expand(2, -1, -1))
    mean, shifted = (agent.model.next_observation(state, prediction, torch.tensor(z)).numpy() for z in (0.0, 1.0))
    truth = state.numpy() @ Linear.A.T + 2 * parameters.numpy() * Linear.B
    assert np.all(np.abs(mean - truth).mean(axis=1) < Linear.STD / 4)
    spread = Linear.STD * args.probabilistic
    assert np.all(np.abs(shifted - mean - spread).mean(axis=1) <= 0.1 * spread)


@pytest.mark.parametrize(
    ("layout", "observation", "settings"),
    [
        ("flat", "tiny", {}),
        ("multi_discrete", "float64_far", {"total_timesteps": 1600, "hidden_size": 64}),
        ("one_of", "dict", {"probabilistic": True, "ensemble_size": 2}),
        ("dict", "discrete", {"planner": "shooting", "num_plans": 200, "ownership": {0: ["accelerate"], 1: ["turn"]}}),
    ],
)
def test_it_answers_a_cue_with_rewards_in_the_thousands(layout, observation, settings, tmp_path):
    env_kwargs = {"layout": layout, "observation": observation, "reward_scale": 5000}
    assert learned_return(tmp_path, "tests.tasks:Cue-v0", env_kwargs, **settings) > 0.85 * 5000


def test_dict_actions_an_offset_a_changing_mask_and_dict_observations_near_1000(tmp_path):
    assert learned_return(tmp_path, "tests.tasks:Market-v0", total_timesteps=2000, horizon=1) > 2.55  # of 3


@pytest.mark.parametrize(("horizon", "expected"), [(1, 2), (5, 4)])
def test_it_learns_what_ends_an_episode_and_that_a_time_limit_does_not(horizon, expected, tmp_path):
    # In training, every step that goes on meets the limit. Were that an end, quitting would pay most at any horizon.
    settings = {"total_timesteps": 600, "max_episode_steps": 1, "horizon": horizon}
    assert learned_return(tmp_path, "Bait-v0", episodes=2, **settings) == expected


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 1.0), (True, 0.5)])
def test_a_long_detour_pays_only_if_its_duration_is_not_discounted(by_duration, expected, tmp_path):
    # At gamma 0.85 the detour is worth 0.85 as one step, and 0.85 ** 10 = 0.2 as ten time units.
    settings = {"total_timesteps": 800, "gamma": 0.85, "discount_by_duration": by_duration}
    assert learned_return(tmp_path, "tests.tasks:Detour-v0", episodes=3, **settings) == expected
