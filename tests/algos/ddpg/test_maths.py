"""DDPG's formulas, against values worked by hand."""

import pytest
import torch
from torch.testing import assert_close

from algos.ddpg import Args, critic_loss, exploration, inverted_gradient, n_step_return
from tests.algos.ddpg.support import transition


@pytest.mark.parametrize(("kind", "one", "both"), [("squared", 4.625, 6.625), ("huber", 1.3125, 2.0625)])
def test_the_critics_mean_errors_are_added(kind, one, both):
    values, target = torch.tensor([[1.5, 5.0], [-1.0, 2.0]]), torch.tensor([1.0, 2.0])  # errors (0.5, 3) and (-2, 0)
    assert critic_loss(values[:1], target, kind).item() == one
    assert critic_loss(values, target, kind).item() == both


def test_gradients_shrink_towards_a_bound_and_turn_round_beyond_it():
    action = torch.tensor([0.5, 0.5, 1.0, -1.0, 1.5, -2.0, 1.5])
    gradient = torch.tensor([2.0, -2.0, 2.0, 2.0, 2.0, -2.0, -2.0])
    assert inverted_gradient(gradient, action).tolist() == [0.5, -1.5, 0, 2, -0.5, 1, -2.5]


def test_an_n_step_sum_discounts_each_reward_and_ends_at_the_last_state():
    sequence = [transition(1, [1.0], continues=True), transition(2, [2.0], continues=True), transition(4, [3.0])]
    assert [part.item() for part in n_step_return(sequence, 0.5, by_duration=False)] == [3, 0.125, 3]


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0)])
def test_an_n_step_sum_stops_at_an_episodes_end(terminated, discount):
    last = transition(2, terminated=terminated)
    total, weight, _ = n_step_return([transition(1, continues=True), last, last], 0.5, by_duration=False)
    assert (total.item(), weight.item()) == (2, discount)


def test_exploration_is_constant_unless_it_is_given_a_start():
    args = Args(preset="general", exploration_noise=0.3, random_choice_share=0.2)
    assert exploration(args, episodes=0, progress=0) == exploration(args, episodes=10**6, progress=1) == (0.3, 0.2)


@pytest.mark.parametrize(("episodes", "expected"), [(0, (1, 1)), (500, (0.55, 0.505)), (3000, (0.1, 0.01))])
def test_exploration_falls_linearly_and_then_holds(episodes, expected):
    ends = {"exploration_noise_start": 1.0, "exploration_noise": 0.1}
    ends |= {"random_choice_share_start": 1.0, "random_choice_share": 0.01}
    assert_close(
        exploration(Args(**ends, noise_decay_episodes=1000), episodes, progress=0.9), expected, check_dtype=False
    )
    assert_close(exploration(Args(**ends, noise_decay_share=0.25), 7, episodes / 4000), expected, check_dtype=False)
