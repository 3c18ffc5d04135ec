import copy
import math
from functools import partial

import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from torch import distributions as td

from wrappers import UsageError
from wrappers.nested import (
    CategoricalHead,
    GaussianHead,
    ProjectionHeads,
    entropy,
    entropy_with_fallback,
    log_prob,
    sample,
    unstack_actions,
)

HYBRID = spaces.Dict(move=spaces.Discrete(3, start=-1), force=spaces.Tuple([spaces.Box(0, 10, (2,))]))
Squashed = partial(GaussianHead, squash="distribution")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random_space(rng, depth=2):
    shape = [(), (0,), (1,), (3,), (2, 2)][rng.integers(5)]
    low = rng.uniform(-9, 9, shape)
    leaves = [
        lambda: spaces.Discrete(rng.integers(1, 5), start=rng.integers(-3, 3)),
        lambda: spaces.MultiDiscrete(rng.integers(1, 5, (2, 2)), np.int32, start=rng.integers(-3, 3, (2, 2))),
        lambda: spaces.MultiBinary(3),
        lambda: spaces.Box(-100, 100, shape, np.int8),
        lambda: spaces.Box(np.array(low), np.array(low + rng.uniform(0.1, 9)), shape, np.float64),
        lambda: spaces.Box(np.array(low, np.float32), np.array(low + rng.uniform(0.1, 9), np.float32), shape),
    ]
    nests = [
        lambda: spaces.Tuple([random_space(rng, depth - 1) for _ in range(2)]),
        lambda: spaces.Dict([(key, random_space(rng, depth - 1)) for key in "zab"]),
    ]
    kinds = nests if depth and rng.random() < 0.7 else leaves
    return kinds[rng.integers(len(kinds))]()


@pytest.mark.filterwarnings("error", "ignore:.*Casting input x")
@pytest.mark.parametrize("seed", range(30))
def test_any_space_gets_legal_actions_and_finite_gradients_even_when_saturated(seed):
    space = random_space(np.random.default_rng(seed))
    heads = ProjectionHeads(4, space, continuous_head=Squashed)
    distributions = heads(torch.randn(6, 4) * torch.logspace(-1, 4, 6)[:, None])
    actions = sample(distributions)
    assert all(action in space for action in unstack_actions(space, actions))
    total = log_prob(distributions, actions) + 5 * entropy_with_fallback(distributions, 2)[1]
    assert total.shape == (6,)
    total.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in heads.parameters())


@pytest.mark.parametrize("batch", [(), (5,), (2, 5)])
def test_the_nest_is_shaped_like_the_space(batch):
    actions = sample(ProjectionHeads(4, HYBRID)(torch.zeros(*batch, 4)))
    assert optree.tree_map(lambda leaf: leaf.shape, actions) == {"move": batch, "force": ((*batch, 2),)}


def test_a_categorical_honours_start():
    head = CategoricalHead(1, spaces.Discrete(3, start=-1))
    head.logits.bias.data = torch.tensor([0.5, 0.2, 0.3]).log()
    distribution = head(torch.zeros(1))
    assert set(distribution.sample((100,)).tolist()) == {-1, 0, 1}
    assert distribution.log_prob(torch.tensor([-1, 0, 1])).exp().tolist() == pytest.approx([0.5, 0.2, 0.3])
    assert distribution.mode == -1
    assert distribution.support.check(torch.tensor([-2, -1, 1, 2])).tolist() == [False, True, True, False]


def test_multi_discrete_sums_one_categorical_an_entry():
    distribution = CategoricalHead(1, spaces.MultiDiscrete([2, 5], start=[1, 0]))(torch.zeros(1))
    assert entropy(distribution).item() == pytest.approx(math.log(10))
    assert log_prob(distribution, torch.tensor([2, 4])).item() == pytest.approx(-math.log(10))


def test_initial_gains_and_spread():
    categorical, gaussian = CategoricalHead(8, spaces.Discrete(3)), GaussianHead(8, spaces.Box(0, 1, (3,)))
    assert categorical.logits.weight.norm(dim=1).tolist() == pytest.approx([0.1] * 3)
    assert gaussian.mean.weight.norm(dim=1).tolist() == pytest.approx([0.3] * 3)
    assert gaussian(torch.randn(8)).stddev.tolist() == pytest.approx([math.log(2)] * 3)


@pytest.mark.parametrize(("squash", "mean"), [("mean", 4 + 2 * math.tanh(1)), ("none", 1)])
def test_the_mean_is_squashed_unless_told_otherwise(squash, mean):
    head = GaussianHead(1, spaces.Box(2, 6), squash)
    head.mean.bias.data += 1
    assert head(torch.zeros(1)).mean.item() == pytest.approx(mean)


def test_the_spread_can_depend_on_the_features():
    head = GaussianHead(1, spaces.Box(0, 1), state_dependent_std=True)
    head.std.weight.data.fill_(1)
    assert head(torch.tensor([[0.0], [2.0]])).stddev.flatten().tolist() == pytest.approx([0.693147, 2.126928])


def test_the_squashed_density_agrees_with_torchs_inside_the_bounds():
    distribution = Squashed(1, spaces.Box(2, 8))(torch.zeros(1))
    reference = td.TransformedDistribution(td.Normal(0, math.log(2)), [td.TanhTransform(), td.AffineTransform(5, 3)])
    for actions in (distribution.rsample((20,)), torch.linspace(2.1, 7.9, 9)[:, None]):
        torch.testing.assert_close(distribution.log_prob(actions), reference.log_prob(actions[:, 0]), atol=1e-4, rtol=0)
    assert distribution.log_prob(torch.tensor([[2.0], [8.0]])).isfinite().all()
    assert distribution.support.check(torch.tensor([[1.0], [8.0]])).tolist() == [False, True]


def test_a_saturated_head_is_pulled_back_by_its_entropy_and_scores_stored_actions_alike():
    head = Squashed(1, spaces.Box(-1, 1))
    head.mean.bias.data += 20
    distribution = head(torch.zeros(1))
    entropy_with_fallback(distribution)[1].backward()
    assert head.mean.bias.grad.item() == pytest.approx(-2)  # log(1 - tanh² x) falls by 2 for each unit of x
    action = distribution.sample()
    assert distribution.log_prob(action) == head(torch.zeros(1)).log_prob(action.clone())


def test_heads_train_save_copy_and_move():
    heads, features = ProjectionHeads(4, HYBRID), torch.ones(4)
    wanted = {"move": torch.tensor(-1), "force": (torch.tensor([2.0, 7.0]),)}
    optimiser = torch.optim.SGD(heads.parameters(), lr=0.002)
    for _ in range(100):
        optimiser.zero_grad()
        (-log_prob(heads(features), wanted)).backward()
        optimiser.step()
    loaded = ProjectionHeads(4, HYBRID)
    loaded.load_state_dict(heads.state_dict())
    distributions = copy.deepcopy(loaded)(features)
    assert distributions["move"].mode == -1
    assert distributions["force"][0].mean.tolist() == pytest.approx([2, 7], abs=0.01)
    on_meta = loaded.to("meta")(features.to("meta"))
    assert log_prob(on_meta, optree.tree_map(lambda leaf: leaf.to("meta"), wanted)).is_meta


def test_either_constructor_can_be_replaced():
    heads = ProjectionHeads(4, HYBRID, lambda n, space: torch.nn.Linear(n, space.n), lambda n, space: torch.nn.ReLU())
    assert optree.tree_map(len, heads(torch.ones(4))) == {"move": 3, "force": (4,)}


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (spaces.Box(0, np.inf), "finite bounds"),
        (spaces.Box(np.float32([0, 1]), 1), "equal bounds"),
        (spaces.Box(-np.inf, np.inf, dtype=np.int64), "logits"),
        (spaces.Discrete(2**20 + 1), "logits"),
        (spaces.OneOf([spaces.Box(0, 1)]), "not a set of choices"),
    ],
)
def test_a_leaf_that_cannot_be_served_is_named(leaf, message):
    with pytest.raises(UsageError, match=rf"^action_space\['arm'\]\[1\]: .*{message}"):
        ProjectionHeads(4, spaces.Dict(arm=spaces.Tuple((spaces.Discrete(2), leaf))), continuous_head=Squashed)


def test_gaussian_options_are_checked():
    with pytest.raises(UsageError, match="squash must be"):
        GaussianHead(1, spaces.Box(0, 1), squash=True)
    with pytest.raises(UsageError, match="float Box"):
        GaussianHead(1, spaces.Discrete(2))
    assert GaussianHead(1, spaces.Box(-np.inf, np.inf), squash="none")(torch.zeros(1)).mean == 0
