"""One network for like units: its maths, its symmetry, and running it on another number of them."""

import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

from algos.ppo_units import Agent, Args, Features, load_policy, policy_loss, train, without_luck
from tests.algos.support import train_tiny
from tests.algos.test_init_from import Lamps
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.commands.export import export
from wrappers.envs import make_env
from wrappers.envs.unit_plans import plan_with_things
from wrappers.training import Task

OFFLOADING = "benchmark.applied:Offloading-v0"


def agent_for(observations, actions, ownership=None, masked=False, **settings):
    torch.manual_seed(0)
    task = Task(observations, ActionLayout(actions, ownership), masked, joint=False)
    task.unit_plan = plan_with_things(task).to_data()
    agent = Agent(task, Args(**settings))
    for layer in agent.head.layer, agent.pick_layer, agent.common_head and agent.common_head.layer:
        if layer:
            layer.weight.data.normal_()
    return agent


def make_agent(units=3, **more):
    observations = Dict(own=Box(-1, 1, (units, 1)), price=Box(-1, 1, (1,)))
    return agent_for(observations, Dict(on=MultiDiscrete([6] * units), power=Box(0, 1, (units, 2))), **more)


def test_luck_that_the_others_also_had_is_taken_out():
    advantage = torch.tensor([3.0, -1.0])
    assert without_luck(advantage, torch.tensor([4.0, 0.0])).tolist() == [0, -1]  # β = 12 / 16
    assert without_luck(advantage, torch.tensor([1.0, 0.0])).tolist() == [2, -1]  # β is at most 1
    assert without_luck(advantage, torch.tensor([-1.0, 0.0])).tolist() == [3, -1]  # and at least 0
    assert without_luck(advantage, torch.zeros(2)).tolist() == [3, -1]


def test_each_unit_is_clipped_by_its_own_ratio():
    log_ratio = torch.tensor([[1.5, 0.5], [1.5, 0.5]]).log()
    assert policy_loss(log_ratio, torch.tensor([1.0, -2.0]), 0.2).item() == pytest.approx(-(1.2 + 0.5 - 3 - 1.6) / 4)


def test_readings_that_cannot_be_negative_also_come_as_logarithms():
    features = Features(np.array([-1.0, 0.0]))
    readings = torch.tensor([[-1.0, 1e-12], [1.0, 1e-9], [0.0, 1e-6]])
    features.scale.update(features.unscaled(readings))
    scaled = features(readings)
    assert scaled.shape == (3, 3)
    assert scaled[:, 2].tolist() == pytest.approx([-math.sqrt(1.5), 0, math.sqrt(1.5)], abs=1e-5)


def test_swapping_two_units_of_one_turn_swaps_their_actions_and_each_hears_of_the_others():
    agent, observation = make_agent(8, turns=1), torch.randn(50, 9)
    choices, parameters = agent.act(observation)
    swapped = agent.act(observation[:, [1, 0, *range(2, 9)]])
    expected = choices[:, [1, 0, *range(2, 8)]], parameters[:, [2, 3, 0, 1, *range(4, 16)]]
    assert_close(swapped, expected, atol=1e-4, rtol=0)
    observation[:, 4] += 1
    assert not torch.allclose(agent.act(observation)[1][:, :2], parameters[:, :2])


def test_a_unit_is_scored_by_its_choice_and_only_the_parameters_that_it_uses():
    agent = make_agent(ownership={"on[i]": {"1": ["power[i][0]"], "2": ["power[i]"]}}, turns=1)
    state = agent.state(torch.randn(200, 4))
    action = agent.choose(state, sample=True)
    used = agent.units.used(choices := action.choices)
    assert torch.equal(used, torch.cat([(choices == 1) | (choices == 2), choices == 2], dim=2))

    outputs = agent.head.layer(agent.last_round(agent.actor(state)).relu()).flatten(0, 2)
    flat, categorical, parts = choices.flatten(), Categorical(logits=outputs[:, :6]), outputs[:, 6:].view(600, 7, 2)
    normal = Normal(parts[:, 6] + parts[torch.arange(600), flat], agent.head.log_std.exp())
    expected = categorical.log_prob(flat) + (normal.log_prob(action.parameters.flatten(0, 1)) * used.flatten(0, 1)).sum(
        1
    )
    assert_close(agent.score(state, action, used, None), (expected.view(200, 3), categorical.entropy().view(200, 3)))


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_units_that_choose_in_turn_draw_each_whole_action_as_often_as_its_score_says(turns):
    actions = Dict(job=MultiDiscrete([2] * 3), mode=Discrete(2))
    agent = agent_for(Box(-1, 1, (2, 5)), actions, masked=True, turns=turns)
    observation = torch.cat([torch.randn(10), torch.tensor([1, 1, 1, 1, 0, 1, 1, 1])])
    state = agent.state(observation.expand(4000, -1))
    action = agent.choose(state, sample=True)
    log_prob, _ = agent.score(state, action, action.parameters, action.common_parameters)
    choices, which, counts = agent.for_task(action)[0].unique(dim=0, return_inverse=True, return_counts=True)
    assert (choices[:, 2] == 1).all()
    assert_close(counts[which] / 4000, log_prob.sum(dim=1).exp(), atol=0.025, rtol=0)

    changed, _ = agent.score(
        state,
        action._replace(picks=action.picks ^ torch.tensor([1, 0, 0])),
        action.parameters,
        action.common_parameters,
    )
    assert torch.allclose(changed[:, 1], log_prob[:, 1]) == (turns < 3)  # with two turns, the first two share one


class Matching(gym.Env):
    """Each van picks a parcel, and guesses its weight. A parcel's worth is earned only once."""

    def __init__(self, vans=2, parcels=4):
        self.action_space = Dict(parcel=MultiDiscrete([parcels] * vans), load=Box(0, 1, (vans,)))
        self.observation_space = Box(0, 1, (parcels, 5))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.parcels = self.np_random.random(self.observation_space.shape, np.float32)
        return self.parcels, {}

    def step(self, action):
        worth, weight = self.parcels[:, :2].T
        best = np.sort(worth)[-len(action["load"]) :].sum()
        error = np.abs(action["load"] - weight[action["parcel"]]).mean()
        return self.parcels.copy(), worth[np.unique(action["parcel"])].sum() / best - error, True, False, {}


@pytest.mark.learning
def test_units_without_features_learn_to_share_out_things_and_do_so_among_more():
    settings = {
        "total_timesteps": 10_000,
        "num_envs": 128,
        "num_steps": 2,
        "update_epochs": 2,
        "num_minibatches": 2,
        "learning_rate": 0.02,
        "target_entropy": 0.0,
        "eval_frequency": 0,
        "hidden_size": 16,
    }
    assert train(Args(env_id=Matching, run_dir="run", **settings))["eval_return"] > 0.85  # random play has 0.35
    assert train(Args(evaluate="run", env_id=Matching, env_kwargs={"parcels": 9}))["eval_return"] > 0.8


@pytest.mark.parametrize("devices", [32, 3])  # with 3, the servers' common readings could be taken for the devices'
def test_a_policy_runs_and_is_evaluated_on_another_number_of_units(devices, capsys):
    train_tiny("ppo_units", ownership={"target[i]": {"1..3": ["power[i]"]}})
    assert "Units: 2 alike" in capsys.readouterr().out
    env = make_env(OFFLOADING, devices=devices)
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(load_policy("run", env)(observation))
    with pytest.raises(UsageError, match=r"does not fit.*load_policy\(run_dir, env\)"):
        load_policy("run")(observation)

    assert train(Args(evaluate="run", env_kwargs={"devices": devices}))["eval_return"] < 0
    assert f"Units: {devices} alike" in capsys.readouterr().out


class Queue(gym.Env):
    """Pays the number of jobs that it showed."""

    def __init__(self, jobs=3):
        self.observation_space, self.action_space = Sequence(Box(0, 1, (2,)), stack=True), Discrete(jobs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = self.np_random.random((self.action_space.n, 2), np.float32)
        return self.jobs, {}

    def step(self, action):
        return self.jobs.copy(), len(self.jobs), True, False, {}


def test_a_policy_picks_from_a_longer_sequence_than_it_was_trained_for():
    train_tiny("ppo_units", env_id=Queue, env_kwargs={}, max_sequence_length=3)
    assert train(Args(evaluate="run", env_id=Queue, env_kwargs={"jobs": 7}, max_sequence_length=7))["eval_return"] == 7
    assert load_policy("run", env := Queue(7))(env.reset()[0]) in env.action_space


def test_other_units_are_refused_with_what_differs():
    train_tiny("ppo_units")
    env = gym.Wrapper(make_env(OFFLOADING, devices=4))
    env.action_space = Dict(target=env.action_space["target"], power=Box(0, 1, (4, 2)))
    with pytest.raises(UsageError, match=r"sets 1 parameter.*sets 2 parameters.*Only the numbers of units and things"):
        load_policy("run", env)


def test_a_run_shows_a_validation_at_every_tenth(capsys):
    assert [Args(total_timesteps=steps).eval_frequency for steps in (350_000, 1000)] == [35_000, 2048]
    settings = {"num_envs": 512, "num_steps": 2, "num_minibatches": 1, "update_epochs": 1, "hidden_size": 4}
    train(Args(env_id=Lamps, total_timesteps=25_600, validation_episodes=1, eval_episodes=1, **settings))
    shown = re.findall(r"step +([\d,]+) .* validation", capsys.readouterr().out)
    assert shown == [f"{2560 * tenth:,}" for tenth in range(1, 10)]


@pytest.mark.slow
def test_a_policy_exports_for_other_numbers_of_units_and_things():
    train_tiny("ppo_units", env_id=Matching, env_kwargs={})
    whole, found = export(Path("run"), Path("more.onnx"), env_id=Matching, env_kwargs={"vans": 3, "parcels": 7})
    assert whole.task.actions.choice_sizes == (7, 7, 7)
    assert found.decisions > found.differing == 0
