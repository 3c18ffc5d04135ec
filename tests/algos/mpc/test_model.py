"""The model and its losses, against values worked by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch.testing import assert_close

from algos.mpc import TargetScaler, gaussian_loss, probability_loss, squared_loss, standard_deviation, value_target
from tests.algos.mpc.support import as_inputs, make_agent, make_learner, whole_menu
from tests.algos.support import CONTINUOUS, HYBRID, transition
from tests.tasks import LAYOUTS
from wrappers.training import Step

# Two members, one row and two features. The errors are (1, 3) and (0, 2).
MEAN, TARGET = torch.tensor([[[1.0, 3.0]], [[0.0, 2.0]]]), torch.zeros(2, 1, 2)


def test_the_squared_loss_is_half_the_mean_over_features_added_over_members():
    assert squared_loss(MEAN, TARGET) == 0.5 * (1 + 9) / 2 + 0.5 * (0 + 4) / 2


def test_the_gaussian_loss_is_minus_the_log_density_added_over_members():
    std = torch.tensor([[[1.0, 3.0]], [[0.5, 1.0]]])
    expected = (1 + 1 + 0 + 4) / 2 + math.log(3 * 0.5) + 2 * math.log(2 * math.pi)
    assert gaussian_loss(MEAN, std, TARGET, balance=False).item() == pytest.approx(expected)
    rows = (x.expand(-1, 3, -1) for x in (MEAN, std, TARGET))
    assert gaussian_loss(*rows, balance=False).item() == pytest.approx(expected)


def test_a_balanced_likelihood_pulls_on_the_mean_as_the_squared_loss_does():
    mean, std = MEAN.clone().requires_grad_(), torch.tensor([[[0.01, 3.0]], [[0.5, 1.0]]])
    balanced, squared = gaussian_loss(mean, std, TARGET, balance=True), squared_loss(mean, TARGET)
    assert_close(torch.autograd.grad(balanced, mean), torch.autograd.grad(squared, mean))


@pytest.mark.parametrize("balance", [False, True])
def test_the_best_deviation_is_that_of_the_errors(balance):
    std, target = torch.full((1, 2, 1), 5.0, requires_grad=True), torch.tensor([[[1.0], [7.0]]])  # √((1 + 49) / 2)
    gaussian_loss(torch.zeros(1, 2, 1), std, target, balance).backward()
    assert std.grad.sum().item() == pytest.approx(0, abs=1e-6)


def test_the_probability_loss_is_added_over_members():
    logit = torch.tensor([[[0.0]], [[math.log(3)]]])
    assert probability_loss(logit, torch.ones(2, 1, 1)).item() == pytest.approx(math.log(2) + math.log(4 / 3))


def test_both_ways_to_a_positive_deviation():
    raw = torch.tensor([-50.0, 0.0, 50.0])
    assert_close(standard_deviation(raw, "exp").log(), torch.tensor([-20.0, 0.0, 2.0]))
    assert_close(standard_deviation(raw, "softplus"), torch.tensor([0.0, math.log(2), 50.0]) + 0.01)


def test_a_rare_large_target_is_not_clipped_and_a_constant_one_is_exact():
    targets, scaler = torch.tensor([[0.0, 7.0]] * 999 + [[1000.0, 7.0]]), TargetScaler(2)
    scaler.update(targets)
    assert scaler(targets)[-1, 0].item() == pytest.approx(math.sqrt(999))
    assert_close(scaler.undo(scaler(targets) + torch.tensor([0.0, 0.3])), targets)


def test_weights_start_as_a_truncated_normal():
    model = make_agent(hidden_size=256).model
    standard = model.weights[1] * math.sqrt(256) / 0.5
    assert 1.99 < standard.abs().max() <= 2
    assert standard.std().item() == pytest.approx(0.8796, abs=0.01)  # of a unit normal cut at ±2
    assert not torch.equal(*model.weights[1])
    assert not any(bias.any() for bias in model.biases)


def test_the_stacked_ensemble_is_one_swish_network_a_member():
    agent = make_agent(ensemble_size=3, hidden_layers=3, probabilistic=True)
    model = agent.model
    for bias in model.biases:
        torch.nn.init.normal_(bias)
    observation, choice = torch.randn(3, 5, 2), torch.randint(3, (3, 5))
    parameters = torch.randn(3, 5, 2) * model.uses[choice]
    outputs, action = torch.cat(model(observation, choice, parameters), dim=2), as_inputs(agent, choice, parameters)
    for member in range(3):
        x = torch.cat([observation[member], action[member]], dim=1)
        for layer, (weight, bias) in enumerate(zip(model.weights, model.biases, strict=True)):
            x = (x * x.sigmoid() if layer else x) @ weight[member].T + bias[member].T
        assert_close(outputs[member], x)


def test_a_step_holds_a_place_on_the_menu_and_only_its_own_parameters():
    actions = make_agent().encode(torch.tensor([[0, 1, 2]]), torch.tensor([[[0.5, -0.5]] * 3]), torch.arange(3)[None])
    assert actions[0].tolist() == [[1, 0, 0, 0.5, -0.5, 0], [0, 1, 0, 0, 0, 0.5], [0, 0, 1, 0, 0, 0]]


@pytest.mark.parametrize(
    "space",
    [CONTINUOUS, HYBRID, Discrete(4), Tuple((Discrete(1), Box(0, 1))), *(space for space, _ in LAYOUTS.values())],
)
def test_what_a_plan_executes_is_what_the_model_learns_from(space):
    agent = make_agent(space, horizon=1, num_plans=20)
    seen, simulate = [], agent.simulate
    agent.simulate = lambda *inputs: seen.append(simulate(*inputs)) or seen[-1]
    agent.act(torch.randn(3, 2))
    actions = torch.cat([taken.flatten(0, 2) for _, taken in seen])
    assert torch.equal(as_inputs(agent, *agent.decode(actions[None], whole_menu(agent)))[0], actions)
    assert actions.abs().max() <= 1


def test_members_learn_from_batches_of_their_own():
    learner = make_learner()
    weights = learner.agent.model.weights
    with torch.no_grad():
        for weight in weights:
            weight[1] = weight[0]
    learner.update()
    assert not torch.allclose(*weights[0].grad)


def test_weight_decay_is_adamws():
    def after_an_update(weight_decay):
        learner = make_learner(weight_decay=weight_decay, learning_rate=0.1)
        before = learner.agent.model.weights[0].detach().clone()
        learner.update()
        return before, learner.agent.model.weights[0].detach()

    (before, plain), (_, decayed) = after_an_update(0.0), after_an_update(0.5)
    assert_close(plain - decayed, 0.1 * 0.5 * before)


def test_scaling_can_be_left_off():
    scaled, plain = make_learner(), make_learner(observation_scaling="none", scale_targets=False)
    for name in "scale", "scale_change", "scale_reward":
        assert np.all(getattr(scaled.agent.model, name).spread.numpy() < 0.5)
        assert np.all(getattr(plain.agent.model, name).spread.numpy() == 1)


def test_a_value_target_stops_at_a_termination():
    reward, terminated, next_value = torch.tensor([[1.0, 1.0], [0.0, 1.0], [8.0, 8.0]])
    assert value_target(reward, terminated, 0.5, next_value).tolist() == [5, 1]


@pytest.mark.parametrize(("by_duration", "target"), [(False, 1 + 3 / 2), (True, 1 + 3 / 4)])
def test_the_value_loss_discounts_by_duration_if_asked(by_duration, target):
    learner = make_learner(gamma=0.5, discount_by_duration=by_duration, observation_scaling="none")
    batch = transition(reward=1, next_observation=(3, 0), duration=2.0)._replace(observation=torch.tensor([[4.0, 0]]))
    assert learner.value_loss(lambda observation: observation[:, :1], batch) == 0.5 * (4 - target) ** 2


def test_the_value_learns_from_recent_steps_and_the_model_from_all(monkeypatch):
    monkeypatch.setattr("algos.mpc.RECENT", 64)
    learner, batches = make_learner(terminal_value=True, buffer_size=128), []
    learner.observe(Step(*(field.numpy() for field in learner.replay.sample(64)[:5]), *np.ones((3, 64), bool)))
    learner.value_loss = lambda critic, batch: batches.append(batch) or torch.zeros(())
    learner.update()
    assert batches[0].terminated.all()
    assert not learner.replay.sample(64).terminated.all()
