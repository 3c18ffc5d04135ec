"""One update of MDQ: what each loss is made of, and what it changes."""

import copy
import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from algos.mdq import MAX_ALPHA, MIN_ALPHA
from tests.algos.mdq.support import EVERY_STAGE, make_learner, shaken
from tests.algos.support import paid
from wrappers.training import Batch


def test_the_three_losses_of_a_worked_case():
    settings = {"bins": 2, "alpha": 2.0, "gamma": 0.5, "target_entropy_scale": 0.5, "advantage_replicas": 2}
    learner = make_learner(1, post_layers=0, distill_noise=0.0, distill_uniform_share=0.0, **settings)
    learner.observe(paid([4, -4] * 5, terminated=True))
    # The scores are ±100 x for the first reading x: the first replica is sure of +0.5 at s, and of -0.5 at s′.
    scores = learner.agent.advantage_form.post
    scores.bias0.data.zero_()
    scores.weight0.data.zero_()[:, :, 0] = tensor([[-100.0, 100.0], [200.0, 4.0]])
    learner.free_form.values = lambda state, action: torch.stack([state[0] + action[0], 3 * action[0]])
    learner.free_form_target.values = lambda state, action: torch.stack([state[0] + 2 * action[0], 5 * state[0]])
    batch = Batch(*[None] * len(Batch._fields))._replace(
        observation=tensor([[1.0, 0, 0, 0]]),
        parameters=tensor([[0.25]]),
        reward=tensor([8.0]),
        next_observation=tensor([[-2.0, 0, 0, 0]]),
        terminated=tensor([0.0]),
    )

    bonus = 2 * math.log(2)  # α log M, which is also α KL of a sure policy
    target = 8 / 4 + 0.5 * (min(-3, -10) - bonus)
    expected = {
        "losses/qf_loss": (1.25 - target) ** 2 + (0.75 - target) ** 2,
        "losses/distill_loss": ((100 + bonus - min(2, 5)) ** 2 + (4 + bonus - min(2, 5)) ** 2) / 2,
        "losses/alpha_loss": math.log(2) * (0 - 0.5 * math.log(2)),
        "losses/qf1_values": 1.25,
        "losses/alpha": 2,
        "losses/entropy": 0,
    }
    assert {name: value.item() for name, value in learner.losses(batch).items()} == pytest.approx(expected)


def test_the_next_value_is_that_of_the_online_policys_action_at_the_next_state():
    learner = make_learner(1, bins=2, alpha=MIN_ALPHA, gamma=1.0, replicas=1, post_layers=0)
    scores = learner.agent.advantage_form.post
    scores.bias0.data.zero_()
    scores.weight0.data.zero_()[0, :, 0] = tensor([-1.0, 1.0])  # it takes ±0.5, by the first reading's sign
    learner.free_form_target.values = lambda state, action: action
    batch = learner.replay.sample(32)
    target = batch.reward + (1 - batch.terminated) * 0.5 * batch.next_observation[:, 0].sign()
    learner.free_form.values = lambda state, action: target[None] + 1
    assert learner.losses(batch)["losses/qf_loss"].item() == pytest.approx(1)


def test_distillation_feeds_the_noisy_action_to_both_critics_and_reads_the_nearest_bins(monkeypatch):
    learner = shaken(make_learner(2, bins=2, alpha=0.5, observation_scaling="none"))
    network, batch, noisy = learner.agent.advantage_form, learner.replay.sample(1), tensor([[0.9], [-0.1]])
    monkeypatch.setattr("algos.mdq.distillation_action", lambda *_: noisy)
    alpha, state = learner.agent.log_alpha.exp(), batch.observation.T
    first, second = network(state, noisy)[0, :, :, 0]
    value = first[1] + alpha * (second / alpha).log_softmax(dim=0)[0] + alpha * 2 * math.log(2)
    expected = (value - learner.free_form_target.values(state, noisy).min()) ** 2
    assert_close(learner.losses(batch)["losses/distill_loss"], expected)


@pytest.mark.parametrize(
    ("loss", "owner"), [("qf", "free_form."), ("distill", "agent.advantage_form."), ("alpha", "agent.log_alpha")]
)
def test_each_loss_reaches_all_its_own_weights_and_no_others(loss, owner):
    learner = make_learner(**EVERY_STAGE)
    learner.losses(learner.replay.sample(32))[f"losses/{loss}_loss"].backward()
    for name, weights in learner.named_parameters():
        assert (weights.grad is not None and bool(weights.grad.any())) == name.startswith(owner), name


def test_an_update_moves_every_weight_and_the_target_by_tau():
    learner = make_learner(tau=0.25, **EVERY_STAGE)
    before = copy.deepcopy(dict(learner.named_parameters()))
    assert_close(learner.free_form_target.state_dict(), learner.free_form.state_dict(), atol=0, rtol=0)
    learner.update()
    assert not any(torch.equal(weights, before[name]) for name, weights in learner.named_parameters())
    for name, weights in learner.free_form.named_parameters():
        assert_close(learner.free_form_target.get_parameter(name), 0.75 * before[f"free_form.{name}"] + 0.25 * weights)


@pytest.mark.parametrize(("peak", "autotune", "change"), [(0, True, -0.1), (50, True, 0.1), (50, False, 0)])
def test_the_temperature_falls_for_a_uniform_policy_and_rises_for_a_sure_one(peak, autotune, change):
    learner = make_learner(alpha=1.0, alpha_learning_rate=0.1, autotune=autotune)
    learner.agent.advantage_form.post.bias2.data[:, 0] = peak
    learner.update()
    assert learner.agent.log_alpha.item() == pytest.approx(change, abs=1e-6)  # Adam's first step is its rate


@pytest.mark.parametrize(("peak", "limit"), [(0, MIN_ALPHA), (50, MAX_ALPHA)])
def test_the_temperature_stops_at_its_limits_and_losses_stay_finite(peak, limit):
    learner = make_learner(alpha=1.0, alpha_learning_rate=1000.0)
    learner.agent.advantage_form.post.bias2.data[:, 0] = peak
    learner.update()
    metrics = learner.update()
    assert metrics["losses/alpha"].item() == pytest.approx(limit, rel=1e-4, abs=0)
    assert all(value.isfinite() for value in (*metrics.values(), *(each.sum() for each in learner.parameters())))
