"""PPO's advantages and losses, against numbers worked by hand."""

import math

import pytest
import torch
from torch.testing import assert_close

from algos.ppo import approximate_kl, generalised_advantages, policy_loss

NEVER, MIDDLE = [False, False, False], [False, True, False]
# Rewards 1 and values 0.5, with gamma 0.9 and lambda 0.5: terminated, truncated, successors' values, advantages.
CASES = {
    "no ending": (NEVER, NEVER, [0.5, 0.5, 2], [1.84325, 1.985, 2.3]),
    "terminated": (MIDDLE, NEVER, [0.5, 3, 2], [1.175, 0.5, 2.3]),
    "truncated": (NEVER, MIDDLE, [0.5, 3, 2], [2.39, 3.2, 2.3]),
    "both": (MIDDLE, MIDDLE, [0.5, 3, 2], [1.175, 0.5, 2.3]),
}


@pytest.mark.parametrize("cases", [*([case] for case in CASES.values()), CASES.values()], ids=[*CASES, "side by side"])
def test_advantages_count_the_last_reward_and_stop_at_an_ending_in_their_own_column(cases):
    terminated, truncated, next_value, expected = (torch.tensor(column).T for column in zip(*cases, strict=True))
    ones = torch.ones_like(expected)
    assert_close(generalised_advantages(ones, ones / 2, next_value, terminated, truncated, 0.9, 0.5), expected)


def test_advantages_of_a_rollout_of_one_step_keep_their_shape_and_device():
    one, no = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.bool)
    assert_close(generalised_advantages(one, one / 2, 2 * one, no, no, 0.9, 0.5), torch.tensor([[2.3]]))
    assert generalised_advantages(*(x.to("meta") for x in (one, one, one, no, no)), 0.9, 0.5).is_meta


def test_each_step_has_its_own_discount():
    ones, no, discount = torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.bool), torch.tensor([[0.5], [0.1]])
    # The errors are 1 + 0.5 * 10 = 6 and 1 + 0.1 * 10 = 2, and the first gains 0.5 * 0.5 of the second.
    advantage = generalised_advantages(ones, 0 * ones, 10 * ones, no, no, discount, 0.5)
    assert_close(advantage, torch.tensor([[6.5], [2.0]]))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.0, 2.0, -2.0, -2.0),
        (1.1, 2.0, -2.2, -2.2),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -1.0),  # a move the wrong way is never clipped
        (1.5, -2.0, 3.0, 3.0),
        (0.9, -2.0, 1.8, 1.8),
        (0.5, -2.0, 1.6, 0.0),
    ],
)
def test_the_clipped_surrogate(ratio, advantage, loss, gradient):
    log_ratio = torch.tensor([[math.log(ratio)]], requires_grad=True)
    result = policy_loss(log_ratio.exp(), torch.tensor([advantage]), 0.2)
    result.backward()
    assert (result.item(), log_ratio.grad.item()) == pytest.approx((loss, gradient))


def test_each_row_meets_only_its_own_advantage():
    loss = policy_loss(torch.tensor([[1.1], [0.5]]), torch.tensor([1.0, -3.0]), 0.2)
    assert loss.item() == pytest.approx(-(1.1 - 0.8 * 3) / 2)


def test_separate_ratios_are_clipped_apart_and_added():
    assert policy_loss(torch.tensor([[1.5, 0.5]]), torch.ones(1), 0.2).item() == pytest.approx(-(1.2 + 0.5))


def test_the_kl_estimate_is_for_whole_actions():
    log_ratio = torch.tensor([[4.0, 0.5], [2.0, 0.5]]).log()  # ratios 2 and 1
    assert approximate_kl(log_ratio).item() == pytest.approx((1 - math.log(2)) / 2)
