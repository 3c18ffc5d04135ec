"""The planner, in models written by hand."""

import math

import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch.testing import assert_close

from algos.mpc import MENU_SIZE, REMEMBERED, hold, plan_return, refit
from tests.algos.mpc.support import make_agent, whole_menu, with_model
from tests.algos.support import CONTINUOUS
from wrappers.training import Step

LINE = Box(-1, 1, (1,))


def pushes(*plans):
    """Plans for one copy on LINE, each given as its parameters."""
    parameters = torch.tensor(plans).T[:, None, :, None]
    return torch.cat([torch.ones_like(parameters), parameters], dim=3)


def returns_of(agent, *plans, start=0.0, curiosity=None):
    return agent.simulate(torch.tensor([[start]]), pushes(*plans), whole_menu(agent), curiosity)[0][0].tolist()


def push(observation, action):
    return action[..., 1:]


def test_a_reward_is_discounted_by_the_steps_before_it_only():
    assert plan_return(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0.5, 0.25, 0.0])) == 1 + 0.5 * 2 + 0.125 * 4
    assert plan_return(torch.tensor([3.0]), torch.tensor([0.0])) == 3


def test_changes_add_up_along_a_plan():
    agent = with_model(make_agent(LINE, 1, gamma=0.5), change=push, reward=lambda s, a: s)
    expected = [10 + 11 / 2 + 12 / 4, 10 + 9 / 2 + 9.5 / 4]
    assert returns_of(agent, [1.0, 1.0, 1.0], [-1.0, 0.5, 0.0], start=10.0) == expected


def test_an_end_pays_the_last_reward_and_nothing_after_it():
    outputs = {"reward": lambda s, a: 4, "last_reward": lambda s, a: 20, "termination": lambda s, a: -math.log(3)}
    agent = with_model(make_agent(LINE, 1, gamma=1.0), **outputs)  # a step ends with probability 1/4, so it pays 8
    assert returns_of(agent, [0.0, 0.0]) == pytest.approx([8 + 0.75 * 8])


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 1.9), (True, 1.5)])
def test_the_predicted_discount_replaces_gamma_if_asked(by_duration, expected):
    agent = make_agent(LINE, 1, gamma=0.9, discount_by_duration=by_duration)
    assert returns_of(with_model(agent, reward=lambda s, a: 1), [0.0, 0.0]) == pytest.approx([expected])


def test_each_member_follows_its_own_path_and_their_returns_are_averaged():
    change = torch.tensor([1.0, 3.0]).view(2, 1, 1)
    agent = with_model(make_agent(LINE, 1, gamma=1.0), change=lambda s, a: change, reward=lambda s, a: s**2)
    assert returns_of(agent, [0.0, 0.0]) == [(1 + 9) / 2]


def test_a_probabilistic_model_is_sampled_with_one_noise_for_all_plans():
    agent = make_agent(LINE, 1, gamma=1.0, ensemble_size=1, probabilistic=True, std_transform="exp")
    with_model(agent, change=lambda s, a: 5, raw_std=lambda s, a: math.log(2), reward=lambda s, a: s)
    first, second = torch.tensor([returns_of(agent, [0.0, 0.0], [1.0, 1.0]) for _ in range(300)]).T
    assert torch.equal(first, second)
    assert (first.mean().item(), first.std().item()) == pytest.approx((5, 2), abs=0.3)


def test_a_known_reward_sees_each_transition_and_still_ends():
    def known(observation, choice, parameters, next_observation):
        return 100 * observation[:, 0] + 10 * next_observation[:, 0] + parameters[:, 0] + choice

    agent = make_agent(LINE, 1, function=known, gamma=1.0)
    with_model(agent, change=push, reward=lambda s, a: 1e6, termination=lambda s, a: 0)
    assert returns_of(agent, [1.0, -1.0], [0.0, 1.0]) == [11 + 99 / 2, 0 + 11 / 2]


def test_a_plan_whose_return_is_not_a_number_is_never_taken():
    agent = with_model(make_agent(LINE, 1, function=lambda s, k, x, _: -x[:, 0].sqrt(), horizon=1))
    parameters = agent.act(torch.zeros(20, 1))[1]
    assert 0 <= parameters.min() <= parameters.max() < 0.1


def test_held_draws_repeat_the_last_fresh_one():
    draws, keep = torch.arange(5.0).view(5, 1, 1, 1), torch.tensor([True, True, False, True, True]).view(5, 1, 1)
    assert hold(draws, keep).flatten().tolist() == [0, 0, 2, 2, 2]


@pytest.mark.parametrize("probability", [0.0, 0.5, 1.0])
def test_plans_range_from_never_holding_to_the_hold_probability(probability):
    draws = make_agent(LINE, num_plans=3, horizon=20, hold_probability=probability).draw(torch.zeros(100, 2))
    held = (draws[1:] == draws[:-1]).all(dim=3).float().mean(dim=(0, 1))
    assert held.tolist() == pytest.approx([0, probability / 2, probability], abs=0.04)


def test_a_column_is_refitted_to_the_elites_that_used_it():
    actions, used = torch.tensor([[[[1.0, 0.0], [0.5, 0.0], [0.0, 0.0]]]]), torch.tensor([[[[1, 0], [1, 0], [0, 0]]]])
    mean, variance = refit(actions, used, torch.tensor([0.0, 0.7]), torch.tensor([0.5, 0.2]))
    assert_close(mean.flatten(), torch.tensor([1.5 / 3, 0.7]))
    assert_close(variance.flatten(), torch.tensor([(0.5 + 0.25 + 0) / 3, 0.2]))


def test_the_cross_entropy_method_beats_as_many_random_plans_and_keeps_copies_apart():
    def error(**settings):
        agent = make_agent(CONTINUOUS, horizon=3, hold_probability=0.0, **settings)
        with_model(agent, reward=lambda s, a: -(a[..., 1:] - s).square().sum(dim=2, keepdim=True))
        best = torch.rand(60, 2) * 2 - 1  # several groups of copies
        return (agent.act(best)[1] - best).abs().mean()

    assert 2 * error(num_plans=100, cem_iterations=6) < error(planner="shooting", num_plans=600) < 0.25


def test_choices_are_refitted_until_one_sequence_in_65536_is_found():
    wanted = torch.tensor([2, 0, 3, 3, 1, 0, 2, 1])
    agent = make_agent(Discrete(4), 1, horizon=8, num_plans=100, cem_iterations=8, gamma=1.0)
    with_model(agent, change=lambda s, a: 1, reward=lambda s, a: a.gather(2, wanted[s.long()]))
    best, simulate = [], agent.simulate

    def recorded(*inputs):
        returns, actions = simulate(*inputs)
        best.append(returns.amax(dim=1))
        return returns, actions

    agent.simulate = recorded
    assert agent.search(torch.zeros(10, 1))[0].tolist() == [2] * 10
    assert best[0].mean() < 6.5
    assert best[-1].mean() > 7.75
    assert torch.stack(best).diff(dim=0).min() >= 0  # the best plan is never lost


def test_a_hybrid_plan_finds_the_choice_whose_best_parameter_pays_most():
    def reward(observation, action):  # choice 2 pays 0.8, and choice 1 more only within 0.2 of its best parameter
        return 0.8 * action[..., 2:3] + action[..., 1:2] * (1 - (action[..., 5:] + 0.6).abs())

    choice, parameters = with_model(make_agent(horizon=1, num_plans=128), reward=reward).act(torch.zeros(10, 2))
    assert choice.tolist() == [1] * 10
    assert_close(parameters, torch.tensor([[-0.6, 0.0]] * 10), atol=0.03, rtol=0)


def test_the_first_choice_is_allowed_however_well_another_pays():
    agent = with_model(
        make_agent(masked=True, horizon=2), reward=lambda s, a: a[..., :3] @ torch.tensor([[3.0], [2], [1]])
    )
    masks = torch.tensor([[1, 1, 1], [0, 1, 1], [0, 0, 1], [1, 0, 0]])
    assert agent.act(torch.cat([torch.zeros(4, 2), masks], dim=1))[0].tolist() == [0, 1, 2, 0]


def test_later_choices_obey_the_predicted_mask():
    # Choice 2 pays 10 but is shut. Choice 0 pays 1, and choice 1 pays nothing but opens choice 2.
    agent = make_agent(Discrete(3), 1, masked=True, horizon=2)
    opens, pays = torch.tensor([0, 0, 0, 0.9]), torch.tensor([[1.0], [0], [10]])
    with_model(agent, change=lambda s, a: a[..., 1:2] * opens + 0.05, reward=lambda s, a: a @ pays)
    assert agent.act(torch.tensor([[0.0, 1, 1, 0]] * 5))[0].tolist() == [1] * 5


def test_a_plan_that_goes_on_ends_with_the_value_of_its_last_observation():
    agent = make_agent(LINE, 1, gamma=0.5, terminal_value=True)
    with_model(agent, change=push, reward=lambda s, a: 1, last_reward=lambda s, a: 1, termination=lambda s, a: 0)
    agent.critic.forward = lambda observation: 8 * observation
    agent.scale_value.factor.fill_(0.5)  # so that a value of 8 is a return of 16
    assert returns_of(agent, [1.0, 1.0], [1.0, -1.0]) == [1 + 1 / 4 + 2 * 16 / 16, 1 + 1 / 4]


def test_curiosity_pays_for_disagreement_in_deviations_of_the_reward():
    gains = torch.tensor([1.0, 3.0]).view(2, 1, 1)
    agent = with_model(make_agent(LINE, 1), change=lambda s, a: gains * push(s, a))
    agent.model.scale_reward.spread.fill_(10)
    assert returns_of(agent, [0.0], [0.5], [-1.0], curiosity=torch.tensor(2.0)) == [0, 10, 20]
    assert returns_of(agent, [0.0], [0.5], [-1.0]) == [0, 0, 0]


def remember(agent, observation, choice, parameters):
    agent.memory.add(Step(observation, choice, parameters, *[None] * 5))


def test_the_memory_gives_the_nearest_of_the_newest_actions():
    agent, numbers = make_agent(Discrete(5), 1, recall=True), torch.arange(REMEMBERED + 2)
    remember(agent, numbers[:, None].float(), numbers, torch.zeros(len(numbers), 0))
    choice, _ = agent.memory.recall(torch.tensor([[0.0], [7.25]]), agent.model.scale, 2)
    assert choice.tolist() == [[2, 3], [7, 8]]


@pytest.mark.parametrize("choices", [3, 200])
def test_a_recalled_action_is_found_however_narrow_its_prize(choices):
    agent = make_agent(Tuple((Discrete(choices), Tuple([LINE] * choices))), 1, recall=True, horizon=1)
    observation, choice, parameters = torch.tensor([[1.0], [2]]), torch.tensor([1, 2]), torch.tensor([[0.25], [-0.5]])

    def reward(s, a):  # at observation k, choice k pays for one value of its parameter
        return 1.0 * (a.gather(2, choices + s.long()) == 1 - 0.75 * s)

    remember(with_model(agent, reward=reward), observation, choice, parameters)
    assert_close(agent.act(observation), (choice, parameters))


def test_a_menu_holds_recalled_and_random_choices_and_all_allowed_ones_before_any_other():
    agent, masks = make_agent(Discrete(40), 1, masked=True, recall=True, horizon=1), torch.ones(2, 40)
    masks[1, :37] = 0
    observation = torch.cat([torch.zeros(2, 1), masks], dim=1)
    menus = [agent.shortlist(observation, torch.tensor([[5, 6, 6]] * 2)).tolist() for _ in range(30)]
    assert {len(set(free)) for free, _ in menus} == {MENU_SIZE}
    assert set.intersection(*(set(free) for free, _ in menus)) == {5, 6}
    assert set().union(*(free for free, _ in menus)) == set(range(40))
    assert set.intersection(*(set(masked) for _, masked in menus)) == {5, 6, 37, 38, 39}
    with_model(agent, reward=lambda s, a: -a.argmax(dim=2, keepdim=True))
    assert agent.act(observation)[0][1] == 37
