"""SAC's policy, targets and losses, against values worked by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, MultiDiscrete
from torch import tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from algos import sac
from tests.algos.support import CONTINUOUS, HYBRID, READINGS, VECTOR, Known, transition
from tests.tasks import box
from wrappers.actions import ActionLayout
from wrappers.training import Task

SEEN, ATOMS = torch.zeros(1, READINGS), 7 + 65 + 7


def sure_of(atom):
    return Known(lambda both: torch.eye(ATOMS)[[atom]].log())


def make_learner(actions=HYBRID, masked=False, **settings):
    torch.manual_seed(0)
    args = sac.Args(**{"env_id": "any", "buffer_size": 4, "hidden_size": 8} | settings)
    agent = sac.Agent(Task(VECTOR, ActionLayout(actions), masked, joint=False), args)
    return sac.Learner(agent, args, torch.device("cpu"))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param([0.0, 1.0], [0, 0.25, 0.75, 0], id="on atoms"),
        pytest.param([-0.5, 3.0], [0.125, 0.125, 0.25, 0.5], id="between atoms of unequal spacing"),
        pytest.param([-9.0, 9.0], [0.25, 0, 0, 0.75], id="beyond the ends"),
    ],
)
def test_probability_is_split_between_the_nearest_atoms(values, expected):
    projected = sac.project(tensor([values]), tensor([[0.25, 0.75]]), tensor([-1.0, 0, 1, 4]))
    assert_close(projected, tensor([expected], dtype=torch.float32))


def test_a_choice_is_compared_with_the_other_draws_in_its_state():
    value, log_prob = tensor([[1.0], [2], [6]], requires_grad=True), torch.zeros(3, 1, requires_grad=True)
    sac.actor_loss(value, log_prob).backward()
    assert_close(-3 * log_prob.grad[:, 0], tensor([1 - 4, 2 - 3.5, 6 - 1.5]))
    assert_close(-3 * value.grad[:, 0], torch.ones(3))


def test_the_critic_reads_each_parameter_in_the_row_of_its_choice():
    encoded = make_learner().agent.encode(tensor([[0], [1], [2]]), tensor([[0.5, -0.5], [0.25, 0], [0, 0]]))
    assert encoded[:, :3].tolist() == torch.eye(3).tolist()
    assert encoded[:, 3:].tolist() == [[0.5, 0, 0, -0.5, 0, 0], [0, 0.25, 0, 0, 0, 0], [0] * 6]


def test_the_critic_with_the_lower_mean_is_taken_row_by_row():
    critics, logits = make_learner().critics, torch.eye(ATOMS).log()
    critics.first, critics.second = Known(lambda both: logits[[10, 50]]), Known(lambda both: logits[[20, 40]])
    assert critics.lower(SEEN, SEEN).argmax(dim=1).tolist() == [10, 40]


def test_forty_choices_cost_their_sum():
    agent = make_learner(Dict(gear=MultiDiscrete([5] * 40), speed=box(0, 1, (40,)))).agent
    draw = agent.draw(SEEN)
    assert agent.encode(draw.choices, draw.parameters).shape == (1, 5 * 40 + 40)
    assert draw.log_prob.item() == pytest.approx(-40 * math.log(5))


def test_entropy_counts_only_allowed_values_and_used_parameters():
    draw = make_learner(masked=True).agent.draw(tensor([[0.0] * READINGS + [0, 1, 1]] * 64))
    is_bare = draw.choices[:, 0] == 2  # it has no parameter, and choice 1 has one
    assert set(draw.choices[:, 0].tolist()) == {1, 2}
    assert_close(draw.entropy[:, 0], torch.full((64,), math.log(2)))
    assert_close(draw.size, torch.stack([torch.full((64,), math.log(2)), (~is_bare).float()], dim=1))
    assert not draw.entropy[is_bare, 1].any()
    assert not draw.parameters[is_bare].any()


def test_the_parameters_entropy_is_that_of_a_squashed_gaussian():
    agent = make_learner(CONTINUOUS).agent
    agent.gaussian = lambda features, choices: (torch.full((len(choices), 2), value) for value in (0.8, -0.5))
    squashed = TransformedDistribution(Normal(0.8, math.exp(-0.5)), TanhTransform())
    expected = -2 * squashed.log_prob(squashed.sample((20_000,))).mean().item()
    assert agent.draw(SEEN.expand(20_000, -1)).entropy[:, 1].mean().item() == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("terminated", [False, True])
def test_the_target_is_the_reward_plus_the_discounted_soft_value(terminated):
    learner = make_learner(MultiDiscrete([2, 2]), gamma=0.5)
    learner.follow_schedules(progress=1, rate=1)  # the target is now a twentieth of the most entropy, ln 4
    atoms = learner.critics.atoms
    learner.critics_target.first, learner.critics_target.second = map(sure_of, (48, 47))
    expected = 3 + 0.5 * (atoms[47].item() + 0.01 * 0.95 * math.log(4)) * (not terminated)
    target = learner.target([transition(3, terminated=terminated)])
    assert (target.sum().item(), (target @ atoms).item()) == pytest.approx((1, expected))


def mean_target(sequence, delay=1, **settings):
    """Where each next state is worth 45 and has no bonus."""
    learner = make_learner(MultiDiscrete([2, 2]), **settings)
    learner.agent.task.reward_delay = delay
    learner.log_alpha.data.fill_(-torch.inf)
    learner.critics_target.first = learner.critics_target.second = sure_of(7 + 64)
    return (learner.target(sequence) @ learner.critics.atoms).item()


WORTH = math.sinh(4.5)


@pytest.mark.parametrize(("reward", "expected"), [(-5000, -5000), (300, 300), (-1e9, -WORTH * 4**7)])
def test_far_atoms_keep_the_mean_of_a_large_reward(reward, expected):
    assert mean_target([transition(reward, terminated=True)]) == pytest.approx(expected, rel=1e-5)


def test_a_new_critic_is_near_0_in_spite_of_its_far_atoms():
    critics = make_learner().critics
    probs = critics.lower(SEEN, torch.zeros(1, 9))
    assert (probs @ critics.atoms.abs()).item() < 0.5


@pytest.mark.parametrize(
    ("settings", "discount"),
    [
        ({}, 0.99),
        ({"delay": 250}, 0.999),
        ({"gamma": 0.5, "delay": 250}, 0.5),
        ({"gamma": 0.5, "discount_by_duration": True}, 0.125),
    ],
)
def test_the_discount_over_two_steps_of_three_time_units(settings, discount):
    sequence = [transition(reward, continues=True, duration=3.0) for reward in (1, 8)]
    assert mean_target(sequence, **settings) == pytest.approx(1 + discount * 8 + discount**2 * WORTH, rel=1e-5)


def test_imitation_is_cross_entropy_and_the_error_of_the_used_parameters():
    examples = transition(rows=2)._replace(
        observation=SEEN.expand(2, -1), choice=tensor([1, 2]), parameters=tensor([[0.5, 0.9], [0.9, 0.9]])
    )
    loss = sac.imitation_loss(make_learner().agent, examples)  # a new policy is uniform, with means of 0
    assert loss.item() == pytest.approx(np.log(3) + 10 * 0.5**2 / 2)
    strict = sac.imitation_loss(make_learner().agent, examples, strictness=5)
    assert (strict - loss).item() == pytest.approx(5 * 0.5 / 2)
