"""HyAR's functions of tensors, against values worked by hand."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from algos import hyar
from tests.algos.hyar.support import transition


def test_kl_divergence_is_a_mean_over_components():
    # Mean 1 and deviation 1 give 1/2; mean 0 and deviation 2 give (4 - 1 - 2 ln 2) / 2.
    result = hyar.kl_divergence(tensor([[1.0, 0.0]]), tensor([[0.0, math.log(2)]]))
    assert result.item() == pytest.approx((0.5 + 0.806853) / 2)


def test_b2_a_range_of_96_drops_100_of_5000_from_each_tail():
    z = torch.stack([torch.randperm(5000), 2 * torch.randperm(5000)], dim=1).float()
    middle, half = hyar.central_range(z, 96)
    assert (middle - half).tolist() == [100, 200]
    assert (middle + half).tolist() == [4899, 9798]


@pytest.mark.parametrize(
    ("values", "percentage", "expected"),
    [([1.0, 9.0, 3.0], 100, (5, 4)), ([2.0, 2.0], 96, (2, 1e-6)), ([1.0, 3.0], 0.1, (2, 1))],
)
def test_the_range_is_never_empty(values, percentage, expected):
    middle, half = hyar.central_range(tensor(values)[:, None], percentage)
    assert (middle.item(), half.item()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("magnitude", "non_zero", "episodes", "typical_value"),
    [
        pytest.param(60, 30, 10, 6, id="three rewards of 2 an episode"),
        pytest.param(100, 2, 500, 50, id="a rare reward of 50"),
        pytest.param(2000, 1000, 0, 20, id="endless rewards of 2, at gamma 0.9"),
        pytest.param(1999, 1000, 1000, 1.999, id="one penalty of 1000 among rewards of 1"),
        pytest.param(0, 0, 7, 1, id="no reward yet"),
    ],
)
def test_reward_scale(magnitude, non_zero, episodes, typical_value):
    totals = tensor([magnitude, non_zero, episodes], dtype=torch.float64)
    assert hyar.reward_scale(*totals, gamma=0.9).item() == pytest.approx(1 / typical_value)


def test_inverted_gradient_scales_by_the_room_left():
    result = hyar.inverted_gradient(tensor([2.0, -2.0, 2.0, -2.0]), tensor([0.5, 0.5, 1.0, 1.0]))
    assert result.tolist() == [0.5, -1.5, 0.0, -2.0]


def test_nearest_rows_are_in_order_and_allowed():
    rows, e = tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 0.9], [-1.0, -1.0]]), tensor([[0.8, 0.5]])
    distance, index = hyar.nearest_rows(e, rows, None, 3)
    assert index.tolist() == [[1, 2, 0]]
    assert_close(distance + e.square().sum(), tensor([[0.29, 0.8, 0.89]]))
    assert hyar.nearest_rows(e, rows, tensor([[True, False, False, True]]), 1)[1].tolist() == [[0]]


def test_clipped_noise_has_its_deviation_and_its_limit():
    torch.manual_seed(0)
    assert hyar.add_clipped_noise(torch.ones(10_000), 0.1, 0.5).std().item() == pytest.approx(0.1, rel=0.05)
    assert torch.stack(hyar.add_clipped_noise(torch.ones(1000), 9.0, 0.5).aminmax()).tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("sequence", "by_duration", "expected"),
    [
        pytest.param([transition(1)], False, 10, id="truncation bootstraps"),
        pytest.param([transition(1, terminated=True)], False, 1, id="termination does not"),
        pytest.param([transition(1, duration=3.0)], False, 10, id="durations are ignored"),
        pytest.param([transition(1, duration=3.0)], True, 8.29, id="unless asked for"),
        pytest.param(
            [transition(1, continues=True), transition(2, continues=True), transition(3, continues=True)],
            False,
            1 + 1.8 + 2.43 + 7.29,
            id="three steps",
        ),
        pytest.param([transition(1, continues=True), *[transition(2)] * 2], False, 1 + 1.8 + 8.1, id="cut at two"),
        pytest.param(
            [transition(1, continues=True), *[transition(2, terminated=True)] * 2], False, 2.8, id="ended at two"
        ),
        pytest.param(
            [transition(1, continues=True, duration=2.0), *[transition(2, duration=3.0)] * 2],
            True,
            1 + 0.81 * 2 + 5.9049,
            id="durations through a sum",
        ),
    ],
)
def test_n_step_return_with_gamma_09_and_a_final_value_of_10(sequence, by_duration, expected):
    total, discount, _ = hyar.n_step_return(sequence, 0.9, by_duration)
    assert (total + 10 * discount).item() == pytest.approx(expected)


def test_n_step_return_bootstraps_from_the_last_observation():
    sequence = [transition(1, next_observation=4.0, continues=True), transition(1, next_observation=5.0)]
    assert hyar.n_step_return(sequence, 0.9, False)[2].item() == 5


@pytest.mark.parametrize(("episodes", "expected"), [(0, 1.0), (500, 0.55), (1000, 0.1), (9000, 0.1)])
def test_the_papers_noise_falls_over_1000_episodes(episodes, expected):
    assert hyar.exploration_noise(hyar.Args(preset="paper"), episodes, 0.9) == pytest.approx(expected)


def test_noise_otherwise_falls_over_a_share_of_the_steps():
    args = hyar.Args(exploration_noise=0.2, noise_decay_share=0.4)
    assert hyar.exploration_noise(args, 10**6, 0.1) == pytest.approx(0.8)
