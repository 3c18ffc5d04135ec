"""DDPG's networks, and how its action vectors become choices and parameters."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch.testing import assert_close

from tests.algos.ddpg.support import make_learner, worth
from tests.algos.support import CONTINUOUS, HYBRID, READINGS, Known

ROWS = 4000


def agent_that_outputs(action, actions=HYBRID, **settings):
    agent = make_learner(actions, linear_actor=True, **settings).agent
    with torch.no_grad():
        agent.actor[-2].weight.zero_()
        agent.actor[-2].bias.copy_(torch.tensor(action))
    return agent


def observations(mask=()):
    return torch.tensor([[0.0] * READINGS + list(mask)]).expand(ROWS, -1)


def explore(agent, observation, noise=0.0, random_share=0.0):
    return agent.explore(observation, torch.tensor(noise), torch.tensor(random_share))


def shares(choice):
    return pytest.approx((choice.bincount(minlength=3) / len(choice)).tolist(), abs=0.03)


def test_layers_have_their_widths_and_start_within_their_limits():
    learner = make_learner(hidden_size=400, second_hidden_size=300)
    actor, critics = learner.agent.actor, learner.agent.critics
    weights = [actor[0].weight, actor[2].weight, actor[4].weight, critics.weight1, critics.weight2, critics.weight3]
    shapes = [(400, 4), (300, 400), (6, 300), (2, 400, 10), (2, 300, 400), (2, 1, 300)]
    assert [weight.shape for weight in weights] == shapes
    limits = [1 / 2, 1 / 20, 0.003, 10**-0.5, 1 / 20, 0.003]
    assert [weight.abs().max().item() for weight in weights] == pytest.approx(limits, rel=0.02)


def test_the_twins_differ_and_the_first_can_be_asked_alone():
    critics, state, action = make_learner().agent.critics, torch.randn(5, READINGS), torch.randn(5, 6)
    first, second = critics(state, action)
    assert_close(critics.first(state, action), first, atol=1e-8, rtol=1e-4)
    assert not torch.allclose(first, second)


@pytest.mark.parametrize("linear", [False, True])
def test_only_the_linear_actor_can_leave_the_bounds(linear):
    actor = make_learner(linear_actor=linear).agent.actor
    assert (actor(torch.full((1, READINGS), 1e5)).abs().max() > 1) == linear


def test_the_highest_score_is_the_choice_and_takes_its_own_parameters():
    action = torch.cat([torch.eye(3), torch.tensor([[0.25, 0.5, 0.75]] * 3)], dim=1)
    choice, parameters, _ = make_learner().agent.execute(action, observations()[:3])
    assert choice.tolist() == [0, 1, 2]
    assert parameters.tolist() == [[0.25, 0.5], [0.75, 0], [0, 0]]


@pytest.mark.parametrize("actions", [CONTINUOUS, Tuple((Discrete(1), Box(-1, 1, (2,))))], ids=["box", "one choice"])
def test_without_a_choice_to_make_the_action_is_the_parameters(actions):
    choice, parameters = agent_that_outputs([0.25, -0.5], actions).act(observations()[:1])
    assert (choice.tolist(), parameters.tolist()) == ([0], [[0.25, -0.5]])


def test_exploration_adds_gaussian_noise_to_each_dimension_and_clips():
    _, parameters, action = explore(agent_that_outputs([0.0, 1.0], CONTINUOUS), observations(), noise=0.2)
    assert torch.equal(parameters, action)
    assert action[:, 0].std() == pytest.approx(0.2, rel=0.05)
    assert action[:, 1].max() == 1
    assert (action[:, 1] == 1).float().mean() == pytest.approx(0.5, abs=0.03)


def test_a_share_of_steps_redraws_the_scores_and_leaves_the_parameters():
    agent = agent_that_outputs([1.0, -1.0, -1.0, 0.25, 0.5, 0.75])
    choice, _, action = explore(agent, observations(), random_share=0.6)
    assert shares(choice) == [0.6, 0.2, 0.2]
    assert torch.equal(choice, action[:, :3].argmax(dim=1))
    assert action[:, 3:].unique(dim=0).tolist() == [[0.25, 0.5, 0.75]]


@pytest.mark.parametrize(("candidates", "forbidden_score"), [(1, -1), (3, 0)])
def test_warm_up_actions_are_uniform_over_what_is_allowed(candidates, forbidden_score):
    agent = make_learner(masked=True, candidate_choices=candidates).agent
    agent.critics = Known(worth(3, 2, 1))
    choice, parameters, action = agent.act_at_random(observations([1, 0, 1]))
    assert shares(choice) == [0.5, 0, 0.5]
    assert 1 not in choice
    assert action[:, 1].unique().tolist() == [forbidden_score]
    quantiles = parameters[choice == 0].quantile(torch.tensor([0, 0.25, 1]))
    assert quantiles.tolist() == pytest.approx([-1, -0.5, 1], abs=0.05)


def test_warm_up_scores_span_what_the_actor_can_output():
    scores = make_learner().agent.act_at_random(observations())[2][:, :3]
    assert scores.quantile(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx([-1, 0, 1], abs=0.05)


@pytest.mark.parametrize(("noise", "random_share"), [(0.0, 0.0), (3.0, 0.0), (0.1, 1.0)])
def test_a_forbidden_favourite_is_not_chosen_even_when_the_rest_score_the_least_possible(noise, random_share):
    agent, observation = agent_that_outputs([1.0, -1.0, -1.0, 0, 0, 0], masked=True), observations([0, 1, 1])
    choice, _, action = explore(agent, observation, noise, random_share)
    assert 0 not in choice
    assert 0 not in agent.act(observation)[0]
    assert action[:, 0].unique().tolist() == [-1]


@pytest.mark.parametrize(
    ("candidates", "mask", "expected"),
    [(1, [1, 1, 1], 0), (2, [1, 1, 1], 1), (9, [1, 1, 1], 2), (2, [1, 0, 1], 2), (3, [1, 1, 0], 1), (3, [1, 0, 0], 0)],
)
def test_the_critic_picks_among_the_allowed_choices_with_the_highest_scores(candidates, mask, expected):
    agent = agent_that_outputs([0.5, 0.0, -0.5, 0.25, 0.5, 0.75], masked=True, candidate_choices=candidates)
    agent.critics = Known(worth(1, 2, 3))
    assert agent.act(observations(mask))[0].unique().tolist() == [expected]


def test_under_ranking_the_critics_see_only_what_was_executed_and_uniform_choices_overrule_them():
    agent = agent_that_outputs([0.5, 0.0, -0.5, 0.25, 0.5, 0.75], candidate_choices=3)
    agent.critics = Known(worth(1, 2, 3))
    choice, _, action = explore(agent, observations(), random_share=0.6)
    assert shares(choice) == [0.2, 0.2, 0.6]
    executed = torch.tensor([[1, 0, 0, 0.25, 0.5, 0], [0, 1, 0, 0, 0, 0.75], [0, 0, 1, 0, 0, 0]])
    assert torch.equal(action, executed[choice])
