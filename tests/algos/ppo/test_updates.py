"""What a rollout becomes, and which way an update moves the networks."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from torch.testing import assert_close

from tests.algos.ppo.support import (
    TANGLED,
    TANGLED_OWNERSHIP,
    box,
    make_learner,
    minibatch,
    observations,
    rollout,
    scrambled,
)
from tests.algos.support import HYBRID

LAYOUTS = {
    "discrete": {"actions": Discrete(3)},
    "continuous": {"actions": box(2)},
    "hybrid": {"actions": HYBRID},
    "tangled and masked": {"actions": TANGLED, "owners": TANGLED_OWNERSHIP, "masked": True},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def targets(seen, successors, settings=None, **outcome):
    """The critic's targets for one copy, rewards of 1 and gamma 0.9, where a state's value is the number seen."""
    learner = make_learner(observations=box(1), gamma=0.9, gae_lambda=1.0, **settings or {})
    learner.agent.torso.forward = lambda state: (torch.zeros(len(state), 64), state)
    learner.agent.value_head = torch.nn.Identity()
    seen, successors = (torch.tensor(numbers, dtype=torch.float32)[:, None, None] for numbers in (seen, successors))
    samples = learner.samples(*rollout(learner.agent, seen, 1.0, successors, **outcome))
    return samples.value_target.tolist()


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_a_target_bootstraps_from_the_final_observation_only_if_truncated(terminated, truncated, expected):
    # The second row starts a new episode, worth 500, and the rollout ends before a state worth 20.
    outcome = {"terminated": [[terminated], [False]], "truncated": [[truncated], [False]]}
    assert targets([0, 500], [10, 20], **outcome) == pytest.approx([expected, 19])


def test_within_an_episode_the_rewards_add_up():
    assert targets([3, 7], [7, 20]) == pytest.approx([1 + 0.9 * 19, 19])


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 10), (True, 8.29)])
def test_a_step_of_three_time_units(by_duration, expected):
    assert targets([0], [10], {"discount_by_duration": by_duration}, duration=3.0) == pytest.approx([expected])


def test_copies_that_are_cut_at_different_times_each_get_their_own_successor():
    learner = make_learner(gamma=1.0, gae_lambda=0.0)
    seen, cut = torch.rand(6, 5, 4), np.random.default_rng(0).random((5, 5)) < 0.4
    successors = torch.where(torch.tensor(cut)[:, :, None], torch.rand(5, 5, 4), seen[1:])
    samples = learner.samples(*rollout(learner.agent, seen[:-1], 0.0, successors, truncated=cut))
    assert_close(samples.value_target, learner.agent.value(successors.flatten(0, 1)))


@every_layout
def test_the_first_ratio_is_one_although_the_scaling_moved_during_the_rollout(layout):
    learner = make_learner(**layout, observation_scaling="standardise")
    agent, seen = scrambled(learner.agent), observations(learner.agent.task, 40).view(5, 8, -1)
    seen[:, :, :4] += torch.arange(5.0)[:, None, None]
    steps, states = rollout(agent, seen, 1.0, seen)
    samples = learner.samples(steps, states)
    assert not torch.allclose(states[0], agent.scale.state(seen[0]), atol=0.5)
    assert torch.equal(samples.state[:8], states[0])
    assert samples.choice.dtype == torch.int64
    assert not any(column.requires_grad for column in samples)
    first, second = (learner.update(*samples)[0] for _ in range(2))
    assert_close(first, torch.zeros_like(first))
    assert second.abs().max() > 1e-3


@every_layout
@pytest.mark.parametrize("sign", [1, -1])
def test_an_action_becomes_likelier_if_its_advantage_is_positive(layout, sign):
    learner = make_learner(**layout, norm_adv=False, ent_coef=0.0, learning_rate=1e-4)
    samples = minibatch(learner, 1, advantage=torch.tensor([float(sign)]))
    learner.update(*samples)
    assert sign * learner.update(*samples)[0].sum() > 0


@every_layout
def test_without_advantages_a_step_raises_the_entropy(layout):
    learner = make_learner(**layout)
    scrambled(learner.agent)
    samples = minibatch(learner, advantage=torch.zeros(64))
    before, after = (learner.update(*samples)[1]["losses/entropy"] for _ in range(2))
    assert after > before


@pytest.mark.parametrize(("weight", "widens"), [(None, True), (0.0, False)])
def test_the_parameters_entropy_can_have_its_own_weight(weight, widens):
    learner = make_learner(parameter_ent_coef=weight, initial_log_std=0.0)
    learner.update(*minibatch(learner, advantage=torch.zeros(64)))
    assert learner.agent.parameter_head.owned.log_std.any() == widens


def test_the_critics_error_falls():
    learner = make_learner()
    samples = minibatch(learner)
    samples = samples._replace(value_target=learner.agent.value(samples.state).detach() + 1)
    first, *_, last = (learner.update(*samples)[1]["losses/value_loss"].item() for _ in range(20))
    assert first == pytest.approx(0.5)
    assert last < 0.1


def test_the_choice_and_the_parameters_are_clipped_apart():
    learner = make_learner(norm_adv=False)
    samples = minibatch(learner, advantage=torch.ones(64))
    _, losses = learner.update(*samples._replace(log_prob=samples.log_prob - math.log(1.15)))
    assert losses["losses/policy_loss"].item() == pytest.approx(-(1.15 + 1.15))


def test_the_gradient_norm_is_limited_by_the_size_of_the_advantages_until_there_are_disasters():
    learner = make_learner(max_grad_norm=0.01, advantage_memory=4)
    samples = minibatch(learner, advantage=torch.tensor([-1.0, 1.0] * 32))

    def norm(size):
        learner.update(*samples._replace(advantage=size * samples.advantage))
        return torch.cat([weight.grad.flatten() for weight in learner.weights]).norm().item()

    assert [norm(1), norm(3)] == pytest.approx([0.01, 0.01 * 3 / math.sqrt(1 + (9 - 1) / 4)], 1e-3)
    learner.scale_reward.has_large_penalties = True
    assert norm(1) > 0.1


@pytest.mark.parametrize("anneal_lr", [True, False])
def test_schedules(anneal_lr):
    learner = make_learner(anneal_lr=anneal_lr, learning_rate=1.0, ent_coef=2.0, parameter_ent_coef=4.0)
    learner.anneal(0.5)
    rate = learner.anneal(0.75, entropy_boost=3)
    assert rate == learner.optimiser.param_groups[0]["lr"] == (0.25 if anneal_lr else 1)
    assert (learner.ent_coef, learner.parameter_ent_coef) == (1.5, 1)


def test_a_minibatch_pulls_on_the_actor_by_the_size_of_its_advantages():
    def gradient(memory):
        learner = make_learner(advantage_memory=memory, learning_rate=1e-12, max_grad_norm=None)
        samples = minibatch(learner, advantage=torch.tensor([-1.0, 1.0] * 32))
        for size in 1, 3:
            learner.update(*samples._replace(advantage=size * samples.advantage))
        return learner.agent.choice_head.layer.bias.grad

    assert_close(gradient(4), 3 / math.sqrt(1 + (9 - 1) / 4) * gradient(1))
