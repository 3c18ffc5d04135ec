"""What MPC learns beyond the lessons that scripts share."""

import numpy as np
import pytest
import torch

from algos.mpc import Agent, Args, train
from tests.algos.mpc.cases import SHORT
from tests.algos.mpc.support import Linear
from tests.algos.support import learned_return
from wrappers.training import load_run

pytestmark = pytest.mark.learning


@pytest.mark.parametrize(
    "settings",
    [{}, {"probabilistic": True}, {"probabilistic": True, "std_transform": "exp", "balance_likelihood": False}],
    ids=["deterministic", "softplus", "exp"],
)
def test_every_member_recovers_the_mean_and_spread_of_a_linear_system(settings, tmp_path):
    # A fifth of these steps end in a reset. Learning across those would spoil both the mean and the spread.
    run = {"total_timesteps": 4000, "learning_starts": 0, "train_frequency": 8, "batch_size": 128, "ensemble_size": 2}
    uniform = {"random_action_share": 1.0, "planner": "shooting", "num_plans": 1, "horizon": 1}
    train(Args(env_id="Linear-v0", run_dir=tmp_path, eval_episodes=1, **SHORT | run | uniform | settings))
    args, task, parts = load_run(tmp_path, Args)
    agent = Agent(task, args).requires_grad_(False)
    agent.load_state_dict(parts["agent"])

    state, parameters = torch.rand(200, 2) * 4 - 2, torch.rand(200, 1) * 2 - 1
    choice = torch.zeros(2, 200, dtype=torch.int64)
    prediction = agent.model(state.expand(2, -1, -1), choice, parameters.expand(2, -1, -1))
    mean, shifted = (agent.model.next_observation(state, prediction, torch.tensor(z)).numpy() for z in (0.0, 1.0))
    truth = state.numpy() @ Linear.A.T + 2 * parameters.numpy() * Linear.B
    assert np.all(np.abs(mean - truth).mean(axis=1) < Linear.STD / 4)
    spread = Linear.STD * args.probabilistic
    assert np.all(np.abs(shifted - mean - spread).mean(axis=1) <= 0.1 * spread)


@pytest.mark.parametrize(("horizon", "value", "expected"), [(1, False, 2), (5, False, 4), (1, True, 4)])
def test_it_learns_what_ends_an_episode_and_that_a_time_limit_does_not(horizon, value, expected, tmp_path):
    # In training, every step that goes on meets the limit. Were that an end, quitting would pay most at any horizon.
    settings = {"total_timesteps": 800, "max_episode_steps": 1, "horizon": horizon, "terminal_value": value}
    assert learned_return("mpc", tmp_path, "Bait-v0", episodes=2, **settings) == expected
