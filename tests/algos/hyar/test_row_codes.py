"""An actor that proposes another code for each row, and the normalised critics that rate them."""

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from algos.hyar import TwinCritics
from tests.algos.hyar.support import make_learner
from tests.algos.hyar.test_updates import Critics, output_constant, set_rows
from tests.algos.support import READINGS


def learner_with(function, slope=1.0, **settings):
    """Its rows are -0.5, 0 and 0.5. Its actor stands at the last, and gives row r the code tanh(slope × r)."""
    sizes = {"embed_dim": 1, "latent_dim": 1, "policy_noise": 0.0, "gamma": 1.0, "invert_gradients": False}
    learner = make_learner(codes_by_row=True, **sizes | settings)
    set_rows(learner.agent, [-0.5, 0.0, 0.5])
    for actor in learner.agent.actor, learner.actor_target:
        output_constant(actor[-1], [tensor(0.5).atanh(), 0.0, slope])
    learner.agent.critics = learner.critics_target = Critics(function)
    return learner


@pytest.mark.parametrize(
    ("rows", "allowed", "choice"), [(3, [1, 1, 1], 0), (2, [1, 1, 1], 1), (3, [0, 1, 1], 1), (3, [0, 0, 1], 2)]
)
def test_the_critic_rates_each_near_and_allowed_row_with_its_own_code(rows, allowed, choice):
    agent = learner_with(lambda state, action: -action[:, 1], candidate_rows=rows).agent
    state, row = torch.zeros(1, READINGS), tensor(choice / 2 - 0.5)
    found = agent.greedy(state, agent.actor(state), tensor([allowed]).bool())
    assert_close(found, (tensor([choice]), tensor([[row, row.tanh()]])))


def test_the_target_values_the_best_row_at_its_own_code():
    learner = learner_with(lambda state, action: -action[:, 1], slope=2.0)
    (batch,) = learner.replay.sample_sequence(16, 1)
    assert_close(learner.target([batch]), batch.reward + (1 - batch.terminated) * tensor(1.0).tanh())


def test_the_favourite_a_random_row_and_e_all_climb():
    # Q = 10 e + u, so the favourite is row 0.5, and a random row is 0 on average. With no slope, every u is 0.
    learner = learner_with(lambda state, action: 10 * action[:, 0] + action[:, 1], slope=0.0)
    assert learner.update_actor(torch.zeros(4000, READINGS), None).item() == pytest.approx(-5)
    assert_close(-learner.agent.actor[-1].bias.grad, tensor([10 * 0.75, 1 + 1, 0.5 + 0]), atol=0.02, rtol=0)


@pytest.mark.parametrize("layer_norm", [True, False])
def test_normalised_critics_stay_bounded_far_from_any_data(layer_norm):
    critics, far = TwinCritics(3, 16, layer_norm=layer_norm), 1e4 * torch.randn(50, 3)
    values = critics(far[:, :2], far[:, 2:])
    assert (values.abs().max() < 5) == layer_norm  # 16 features of norm at most 4, and weights of at most 1/4
    assert_close(critics.first(far[:, :2], far[:, 2:]), values[0], atol=0.01, rtol=1e-4)
