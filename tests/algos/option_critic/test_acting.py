"""How options are picked, followed and stopped, in training and outside it, on the tables of `tabular`."""

import pytest
import torch

from algos.option_critic import EvaluationPolicy
from tests.algos.option_critic.support import make_learner, states, tabular

COUNT = 4000


def explore(state, option, starting, epsilon):
    inputs = states(*[state] * COUNT), torch.full((COUNT,), option), torch.full((COUNT,), starting)
    return tabular().agent.explore(*inputs, torch.tensor(epsilon))


def share(happened):
    return pytest.approx(happened.float().mean().item(), abs=0.03)


def evaluation(epsilon=0.0, actions=True, termination=True):
    learner = tabular(eval_deterministic_actions=actions, eval_deterministic_termination=termination)
    policy = EvaluationPolicy(learner.agent, learner.args, epsilon)
    policy.reset(torch.ones(COUNT, dtype=torch.bool))
    return policy


def test_an_option_stops_as_often_as_its_termination_says_and_the_best_takes_over():
    _, option, new = explore(state=1, option=0, starting=False, epsilon=0.0)
    assert share(new) == 0.25
    assert torch.equal(option, new.long())


def test_epsilon_applies_only_to_new_options():
    _, option, new = explore(state=0, option=0, starting=False, epsilon=1.0)
    assert share(new) == 0.1
    assert not option[~new].any()
    assert option[new].any()


@pytest.mark.parametrize(("epsilon", "best"), [(0.0, 1), (0.4, 0.8), (1.0, 0.5)])
def test_an_episode_starts_with_an_epsilon_greedy_option(epsilon, best):
    _, option, new = explore(state=1, option=0, starting=True, epsilon=epsilon)
    assert new.all()
    assert share(option) == best


def test_a_choice_is_drawn_from_the_option_that_is_now_in_charge():
    choice, option, _ = explore(state=1, option=0, starting=True, epsilon=1.0)
    assert [share(choice[option == each]) for each in (0, 1)] == [0.5, 0.1]


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-24])
def test_the_most_extreme_draws_give_a_real_option_and_an_allowed_choice(draw):
    agent, draws = make_learner(masked=True, num_options=7).agent, torch.tensor([[0, 0, draw, 1 - 2**-24, draw]])
    observation = torch.tensor([[0.0, 0, 0, 0, 0, 1]])
    choice, option, _ = agent.act(observation, torch.tensor([3]), torch.tensor([True]), torch.tensor(1.0), draws)
    assert (choice.item(), option.item()) == (1, 6 * round(draw))


@pytest.mark.parametrize(("deterministic", "likelier"), [(True, 1), (False, 0.75)])
def test_evaluation_takes_the_likeliest_action_or_draws_one(deterministic, likelier):
    choice, _ = evaluation(actions=deterministic)(states(*[0] * COUNT))
    assert choice.all() if deterministic else share(choice) == likelier


@pytest.mark.parametrize(("deterministic", "stopped"), [(True, [0, 1]), (False, [0.25, 0.9])])
def test_evaluation_stops_where_that_is_likelier_than_not_or_draws(deterministic, stopped):
    for first in 0, 1:  # option `first` is the best in state `first`, and the other in the other
        policy = evaluation(termination=deterministic)
        policy(states(*[first] * COUNT))
        policy(states(*[1 - first] * COUNT))
        assert share(policy.option != first) == stopped[first]


def test_evaluation_picks_an_episodes_first_option_greedily_and_later_ones_with_epsilon():
    policy = evaluation(epsilon=1.0)
    policy(states(*[1] * COUNT))
    assert policy.option.all()
    policy(states(*[1] * COUNT))  # where option 1 stops
    assert share(policy.option) == 0.5


def test_evaluation_forgets_only_the_copies_that_are_reset():
    policy, ended = evaluation(), torch.arange(COUNT) % 2 == 0
    policy(states(*[0] * COUNT))
    policy.reset(ended)
    policy(states(*[1] * COUNT))  # where option 0 goes on, though 1 is better
    assert torch.equal(policy.option, ended.long())
