"""P-DQN's target, the actor's objective, and what each update moves."""

import copy

import pytest
import torch
from torch.testing import assert_close

from algos.pdqn import total_value
from tests.algos.pdqn.support import make_learner
from tests.algos.support import READINGS, Known, paid, transition


@pytest.mark.parametrize(
    ("settings", "sequence", "expected"),
    [
        ({}, [transition(1, [0.5, 0, 0, 0])], 1 + 0.5 * 4),
        ({}, [transition(1, [-0.5, 0, 0, 0])], 1 + 0.5 * 2),
        ({}, [transition(1, [3.0, 0, 0, 0])], 1 + 0.5 * 8),  # the proposal is clipped to 1
        ({}, [transition(1, [0.5, 0, 0, 0], terminated=True)], 1),
        ({"masked": True}, [transition(1, [0.5, 0, 0, 0, 0, 1, 1])], 1 + 0.5 * 1),
        ({"reward_factor": 0.1}, [transition(1, [0.5, 0, 0, 0])], 0.1 + 0.5 * 4),
        ({"discount_by_duration": True}, [transition(1, [0.5, 0, 0, 0], duration=3.0)], 1 + 0.125 * 4),
        ({}, [transition(1.0, continues=True), transition(2, [0.5, 0, 0, 0])], 1 + 0.5 * 2 + 0.25 * 4),
        ({}, [transition(1, [0.5, 0, 0, 0])] * 2, 1 + 0.5 * 4),  # a truncation ends the sum, and still bootstraps
    ],
)
def test_the_target_takes_the_best_allowed_value_of_the_target_networks(settings, sequence, expected):
    learner = make_learner(gamma=0.5, **settings)
    learner.actor_target = Known(lambda state: state[:, 0, None, None].repeat(1, 3, 2))
    learner.critic_target = Known(lambda state, proposals: proposals[:, :, 0] * torch.tensor([8, -4, 2]))
    assert learner.target(sequence).item() == pytest.approx(expected)


def test_the_actor_climbs_the_sum_of_the_allowed_values():
    values = torch.tensor([[1.0, 2, 4], [8, 16, 32]])
    assert total_value(values, None) == 63 / 2
    assert total_value(values, torch.tensor([[True, False, True], [False, True, False]])) == 21 / 2


def test_every_allowed_proposal_improves_and_none_runs_past_its_bound():
    learner = make_learner(masked=True, learning_rate=0.01, hidden_size=8, hidden_layers=1)
    # The first choice is always worse, and wants its parameters at 0.5 and at infinity. The second is forbidden.
    learner.agent.critic = Known(
        lambda state, x: torch.stack([x[:, 0, 1] - (x[:, 0, 0] - 0.5) ** 2, x[:, 1, 0], x[:, 2, 0] + 9], dim=1)
    )
    torch.nn.init.zeros_(learner.agent.actor.output.weight)
    torch.nn.init.zeros_(learner.agent.actor.output.bias)
    state = torch.zeros(1, READINGS + 3)
    for _ in range(300):
        learner.update_actor(state + 0.5, torch.tensor([[True, False, True]]))
    assert_close(learner.agent.actor(state + 0.5)[0], torch.tensor([[0.5, 1], [0, 0], [0, 0]]), atol=0.03, rtol=0)


def changed(before, after):
    return {name.removeprefix("agent.").split(".")[0] for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("multi_pass", [True, False])
def test_each_loss_moves_only_its_own_network(multi_pass):
    learner = make_learner(multi_pass=multi_pass)
    before = copy.deepcopy(learner.state_dict())
    learner.update(with_actor=False)
    between = copy.deepcopy(learner.state_dict())
    learner.update_actor(torch.randn(8, READINGS), None)
    assert changed(before, between) == {"critic"}
    assert changed(between, learner.state_dict()) == {"actor", "actor_target", "critic_target"}


def test_each_target_network_follows_by_its_own_tau():
    learner = make_learner(tau=0.5, actor_tau=0.25, learning_rate=0.1)
    agent, before = learner.agent, copy.deepcopy(learner.agent)
    learner.update(with_actor=True)
    assert_close(learner.critic_target.output.bias, 0.5 * before.critic.output.bias + 0.5 * agent.critic.output.bias)
    assert_close(learner.actor_target.output.bias, 0.75 * before.actor.output.bias + 0.25 * agent.actor.output.bias)


def test_both_gradient_norms_are_limited():
    learner = make_learner(max_grad_norm=1e-3)
    learner.update(with_actor=True)
    for network in learner.agent.actor, learner.agent.critic:
        norm = torch.nn.utils.get_total_norm([weights.grad for weights in network.parameters()])
        assert norm == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(("scale_rewards", "expected"), [(True, 0.5 * (1 - 10) / 20), (False, 0.5)])
def test_rewards_are_scaled_by_a_typical_return_and_then_by_the_factor(scale_rewards, expected):
    learner = make_learner(scale_rewards=scale_rewards, reward_factor=0.5)
    learner.observe(paid([30, -10] * 5, terminated=True))
    assert learner.target([transition(1, terminated=True)]).item() == pytest.approx(expected)
