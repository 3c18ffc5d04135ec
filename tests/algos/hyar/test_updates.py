"""What each of HyAR's networks and updates does, and leaves alone."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from algos.hyar import TwinCritics
from tests.algos.hyar.support import make_learner
from tests.algos.support import READINGS, paid, transition


class Critics(nn.Module):
    """Stands in for the critics: the first is `function(state, action)`, and the second is that plus `gap`."""

    def __init__(self, function, gap=0.0):
        super().__init__()
        self.first, self.gap = function, gap

    def forward(self, state, action):
        return torch.stack([self.first(state, action), self.first(state, action) + self.gap])

    def first_of_each(self, state, actions):
        return torch.stack([self.first(state, action.expand(len(state), -1)) for action in actions], dim=1)


def output_constant(linear, values):
    with torch.no_grad():
        linear.weight.zero_()
        linear.bias.copy_(torch.as_tensor(values))


def set_rows(agent, firsts):
    """Put the table's rows on the first axis."""
    with torch.no_grad():
        agent.representation.table.zero_()[:, 0] = tensor(firsts).atanh()


def changed(module, update):
    before = copy.deepcopy(dict(module.named_parameters()))
    update()
    return {name for name, value in module.named_parameters() if not torch.equal(value, before[name])}


def test_twin_critics_are_two_separate_networks():
    critics, state, action = TwinCritics(3, 8), torch.randn(5, 2), torch.randn(5, 1)
    for i in range(2):
        x = (torch.cat([state, action], 1) @ critics.weight1[i] + critics.bias1[i]).relu()
        x = (x @ critics.weight2[i] + critics.bias2[i]).relu() @ critics.weight3[i] + critics.bias3[i]
        assert_close(critics(state, action)[i], x[:, 0])
    assert_close(critics.first(state, action), critics(state, action)[0])


def test_the_paper_preset_has_the_published_networks():
    agent = make_learner(preset="paper").agent
    condition, trunk = (READINGS + 6 + 1) * 256, 2 * 257 * 256
    encoder = condition + 3 * 256 + trunk + 2 * 257 * 6
    decoder = condition + 7 * 256 + trunk + 257 * 2 + 257 * 256 + 257 * READINGS
    sizes = [sum(p.numel() for p in part.parameters()) for part in (agent.representation, agent.actor, agent.critics)]
    assert sizes == [
        3 * 6 + encoder + decoder,
        (READINGS + 1) * 256 + 257 * 256 + 257 * 12,
        2 * ((READINGS + 12 + 1) * 256 + 257 * 256 + 257),
    ]


def test_each_update_trains_its_own_networks_only():
    learner = make_learner()
    names = set(dict(learner.named_parameters()))

    def under(*prefixes):
        return {name for name in names if name.startswith(prefixes)}

    assert changed(learner, lambda: learner.update_representation(True)) == under("agent.representation")
    assert changed(learner, lambda: learner.update(with_actor=False)) == under("agent.critics")
    assert changed(learner, lambda: learner.update(with_actor=True)) == names - under("agent.representation")


def test_targets_move_by_tau():
    learner = make_learner(tau=0.25)
    before = learner.actor_target[0].weight.clone()
    learner.update(with_actor=True)
    assert_close(learner.actor_target[0].weight, 0.75 * before + 0.25 * learner.agent.actor[0].weight)


@pytest.mark.parametrize(("invert", "expected"), [(False, [-1.5, 1.5]), (True, [-0.375, 1.125])])
def test_the_actors_gradient(invert, expected):
    # The output is 0.5, where tanh has slope 0.75. Q = 2 a0 - 2 a1, and inverting scales these by 1/4 and 3/4.
    learner = make_learner(candidate_rows=1, invert_gradients=invert)
    output_constant(learner.agent.actor[-2], tensor(0.5).atanh())
    learner.agent.critics = Critics(lambda state, action: 2 * action[:, 0] - 2 * action[:, 1])
    learner.update_actor(torch.zeros(8, READINGS), None)
    assert_close(learner.agent.actor[-2].bias.grad[:2], tensor(expected))


def test_under_ranking_u_climbs_at_the_chosen_row_and_e_where_it_stands():
    # Q = e u + e². At the critic's favourite row, 0.8, dQ/de = 1.6 and dQ/du = 0.8. At the actor's (0, 0) both are 0.
    learner = make_learner(embed_dim=1, latent_dim=1, invert_gradients=False)
    set_rows(learner.agent, [-0.5, 0.1, 0.8])
    output_constant(learner.agent.actor[-2], 0.0)
    learner.agent.critics = Critics(lambda state, action: action[:, 0] * action[:, 1] + action[:, 0] ** 2)
    assert learner.update_actor(torch.zeros(8, READINGS), None).item() == pytest.approx(-0.64)
    assert_close(learner.agent.actor[-2].bias.grad, tensor([0.0, -0.8]))


@pytest.mark.parametrize("preset", ["general", "paper"])
def test_the_target_follows_the_target_actor(preset):
    learner = make_learner(preset=preset, policy_noise=0.0, gamma=0.5)
    learner.critics_target = Critics(lambda state, action: action[:, -1], gap=-1.0)
    (batch,) = learner.replay.sample_sequence(64, 1)
    for output in (-0.3, 0.8):
        output_constant(learner.actor_target[-2], tensor(output).atanh())
        assert_close(learner.target([batch]), batch.reward + 0.5 * (1 - batch.terminated) * (output - 1))


@pytest.mark.parametrize(("multiple", "stale"), [(1.5, False), (4.9, False), (5.1, True)])
def test_a_code_is_stale_only_past_five_times_the_average_error(multiple, stale):
    learner = make_learner(preset="paper")
    output_constant(learner.agent.representation.dynamics_head[1], 0.0)
    batch = learner.replay.sample(16)
    batch = batch._replace(next_observation=batch.observation + 0.1)  # so every error is 0.01
    learner.dynamics_error.fill_(0.01 / multiple)
    action, shares = learner.relabel(batch)
    assert torch.equal(action[:, 6:], batch.extra[:, 6:]) != stale
    assert shares["charts/relabelled_u"] == stale


def test_a_stale_code_is_encoded_again_and_unstretched():
    learner = make_learner(latent_dim=2, relabel_threshold=0.0)
    agent = learner.agent
    output_constant(agent.representation.encoder[1], [2.0, 9.0, -4.0, -4.0])  # z is (2, 9), give or take 0.02
    agent.latent_middle.fill_(1.0)
    agent.latent_half.fill_(4.0)
    _, u = agent.split(learner.relabel(learner.replay.sample(16))[0])
    assert_close(u, tensor([0.25, 1.0]).expand(16, 2), atol=0.02, rtol=0)


@pytest.mark.parametrize("raw", [False, True])
def test_the_staleness_test_decodes_the_stretched_code_unless_told_otherwise(raw):
    learner = make_learner(preset="paper", relabel_raw_latent=raw)
    learner.agent.latent_middle.fill_(3.0)
    learner.agent.latent_half.fill_(2.0)
    decoded, batch = [], learner.replay.sample(4)
    learner.agent.representation.decoder_input.register_forward_pre_hook(lambda _, inputs: decoded.extend(inputs))
    learner.relabel(batch)
    assert_close(decoded, [batch.extra[:, 6:] if raw else 3 + 2 * batch.extra[:, 6:]])


def test_an_embedding_is_kept_while_its_nearest_row_is_the_choice_made():
    learner = make_learner(candidate_rows=1, relabel_noise=0.0, embed_dim=1, latent_dim=1)
    set_rows(learner.agent, [-0.8, 0.0, 0.8])
    batch = learner.replay.sample(2)._replace(choice=tensor([2, 0]), extra=tensor([[0.5, 0.0], [0.5, 0.0]]))
    action, shares = learner.relabel(batch)
    assert_close(action[:, 0], tensor([0.5, -0.8]))
    assert shares["charts/relabelled_e"] == 0.5


def test_the_constraint_records_the_range_of_sampled_codes_and_the_dynamics_error():
    learner = make_learner(preset="paper", latent_dim=1)
    output_constant(learner.agent.representation.encoder[1], [3.0, 0.0])  # z ~ N(3, 1), whose 98th percentile is 5.054
    output_constant(learner.agent.representation.dynamics_head[1], 0.0)
    learner.update_constraint(pretraining=True)
    assert learner.agent.latent_middle.item() == pytest.approx(3, abs=0.1)
    assert learner.agent.latent_half.item() == pytest.approx(2.054, abs=0.1)
    batch = learner.vae_replay.sample(5000)
    assert_close(
        learner.dynamics_error, (batch.next_observation - batch.observation).square().mean(), rtol=0.05, atol=0
    )


def test_unused_slots_are_zero_whatever_the_decoder_says():
    agent = make_learner().agent
    choice, parameters, _ = agent.explore(torch.randn(256, READINGS), torch.ones(256, 1), random_share=0.5)
    assert set(choice.tolist()) == {0, 1, 2}
    assert torch.equal(parameters[:, 1] != 0, choice == 0)


@pytest.mark.parametrize(("candidates", "expected"), [(1, 0), (2, 1), (3, 2)])
def test_the_critic_picks_among_the_nearest_rows(candidates, expected):
    agent = make_learner(candidate_rows=candidates, embed_dim=1, latent_dim=1).agent
    set_rows(agent, [-0.8, 0.0, 0.8])
    critics = Critics(lambda state, action: action[:, 0])
    assert agent.choose(torch.zeros(1, READINGS), tensor([[-1.0, 0.0]]), None, critics).item() == expected


@pytest.mark.parametrize("candidates", [1, 3])
def test_a_masked_value_of_100_is_neither_chosen_nor_a_target(candidates):
    learner = make_learner(masked=True, candidate_rows=candidates, embed_dim=1, gamma=1.0)
    agent = learner.agent
    set_rows(agent, [-0.8, 0.0, 0.8])
    agent.critics = learner.critics_target = Critics(lambda state, action: torch.where(action[:, 0] > 0.4, 100.0, 1.0))
    for actor in agent.actor, learner.actor_target:
        output_constant(actor[-2], 5.0)  # straight at the forbidden row
    (batch,) = learner.replay.sample_sequence(256, 1)
    batch.next_observation[:, -1] = 0
    assert_close(learner.target([batch]), batch.reward + 1 - batch.terminated)
    assert 2 not in agent.act(batch.next_observation)[0]
    assert set(agent.explore(batch.next_observation, torch.ones(256, 1), 0.5)[0].tolist()) == {0, 1}


def test_later_vae_batches_keep_their_share_of_warm_up_data():
    learner = make_learner(vae_warm_up_share=0.25)
    state = learner.vae_replay.state_dict()
    learner.vae_replay.load_state_dict(state | {"rows": torch.zeros_like(state["rows"])})
    assert (learner.vae_batch(100, pretraining=False).observation[:, 0] == 0).sum() == 25


@pytest.mark.learning
def test_pretraining_learns_to_reconstruct_parameters_and_predict_changes():
    learner = make_learner(vae_learning_rate=3e-3, observed=True)
    first, *_, last = (learner.update_representation(pretraining=True) for _ in range(200))
    for loss in "losses/reconstruction_loss", "losses/dynamics_loss":
        assert last[loss] < 0.1 * first[loss]


def test_targets_use_rewards_scaled_by_all_seen_so_far():
    learner = make_learner(gamma=0.0)  # so that a value is one reward
    learner.observe(paid([7.0, -3.0] * 5))
    (batch,) = learner.replay.sample_sequence(8, 1)
    assert_close(learner.target([batch]), (batch.reward - 2) / 5)


def test_waves_are_octaves_of_u_alone():
    features = TwinCritics(2, 8, latent_dim=1, octaves=2).with_fourier_features(tensor([[0.9, 0.5]]))
    assert_close(features, tensor([[0.9, 0.5, 1.0, 0.0, 0.0, -1.0]]))  # sin and cos of π/2 and π


def test_valuing_each_action_in_each_state_agrees_with_valuing_pairs():
    critics, states, actions = TwinCritics(5, 8, latent_dim=2, octaves=3), torch.randn(4, 2), torch.randn(6, 3)
    pairs = critics(states.repeat_interleave(6, dim=0), actions.repeat(4, 1))[0]
    assert_close(critics.first_of_each(states, actions), pairs.view(4, 6))


def searching_learner(function, **settings):
    """Its actor stands at row 0 with u = -0.5."""
    learner = make_learner(**{"search_actions": 16, "candidate_rows": 1, "embed_dim": 1, "latent_dim": 1} | settings)
    set_rows(learner.agent, [-0.8, 0.0, 0.8])
    for actor in learner.agent.actor, learner.actor_target:
        output_constant(actor[-2], tensor([-0.9, -0.5]).atanh())
    learner.agent.critics = learner.critics_target = Critics(function)
    return learner


@pytest.mark.parametrize(
    ("peak", "allowed", "choice", "action"),
    [
        ([0.8, 0.6], [True, True, True], 2, [0.8, 0.5]),
        ([0.8, 0.6], [True, True, False], 1, [0.0, 0.75]),
        ([-0.8, -0.4], [True, True, True], 0, [-0.8, -0.5]),
    ],
    ids=["a point wins", "the best is masked", "the actor wins"],
)
def test_a_search_takes_the_best_allowed_of_the_points_and_the_actors_action(peak, allowed, choice, action):
    agent = searching_learner(lambda state, action: -(action - tensor(peak)).square().sum(dim=1)).agent
    state, candidates = torch.zeros(1, READINGS), (tensor([2, 1, 0]), tensor([[0.5], [0.75], [0.0]]))
    found = agent.search(state, agent.actor(state), tensor([allowed]), agent.critics, candidates)
    assert_close(found, (tensor([choice]), tensor([action])))


def test_a_heated_search_draws_from_the_softmax():
    agent = searching_learner(lambda state, action: torch.where(action[:, 0] > 0, 2 * np.log(3), 0.0)).agent
    state, heat = torch.zeros(4000, READINGS), torch.full((4000, 1), 2.0)
    choice, _ = agent.search(state, agent.actor(state), None, agent.critics, (tensor([2]), tensor([[0.0]])), heat)
    assert (choice == 2).float().mean() == pytest.approx(3 / 4, abs=0.02)


def test_exploration_heats_the_search_by_the_temperature_times_the_noise():
    agent = searching_learner(lambda state, action: np.log(3) * (action[:, 0] > 0.4), search_temperature=4.0).agent
    agent.candidates = lambda training: (tensor([2]), tensor([[0.0]]))
    choice, _, _ = agent.explore(torch.zeros(4000, READINGS), torch.full((4000, 1), 0.25), 0.0)
    assert (choice == 2).float().mean() == pytest.approx(3 / 4, abs=0.02)


def test_acting_exploring_and_targets_all_search():
    learner = searching_learner(lambda state, action: 1.0 * (action[:, 0] > 0.4), policy_noise=0.0, gamma=1.0)
    (batch,) = learner.replay.sample_sequence(8, 1)
    assert learner.agent.act(batch.observation)[0].tolist() == [2] * 8
    assert learner.agent.explore(batch.observation, torch.zeros(8, 1), 0.0)[0].tolist() == [2] * 8
    learner.agent.critics = Critics(lambda state, action: -action[:, 0])  # which a target must not ask
    assert_close(learner.target([batch]), batch.reward + 1 - batch.terminated)


def test_shifted_points_move_together_and_stay_even():
    agent = make_learner(search_actions=8, latent_dim=1).agent
    first, second = (agent.candidates(training=True)[1][:, 0].sort().values for _ in range(2))
    assert_close(first.diff(), torch.full((7,), 0.25))
    assert -1 <= first[0] < -0.75
    assert not torch.equal(first, second)


@pytest.mark.parametrize("training", [True, False])
def test_every_choice_has_an_equal_share_of_a_search_wherever_its_row_is(training):
    agent = make_learner(search_actions=256, embed_dim=1).agent
    set_rows(agent, [0.7, 0.8, 0.9])
    assert sorted(agent.candidates(training)[0].bincount().tolist()) == [85, 85, 86]


def test_a_search_also_weighs_actions_of_the_latest_batch():
    learner = make_learner(search_actions=8, search_taken=3, batch_size=16, vae_updates=0)
    batch = learner.replay.sample(16)
    learner.replay.sample_sequence = lambda size, steps: [batch]
    learner.update(with_actor=False)
    for training, spread, taken in (True, 8, 3), (False, 256, 16):
        choices, u = learner.agent.candidates(training)
        assert_close(
            (choices[spread:], u[spread:]), (batch.choice[:taken], learner.agent.split(batch.extra)[1][:taken])
        )


@pytest.mark.parametrize("by_state", [True, False])
def test_a_code_depends_on_the_state_only_if_asked_and_on_the_choice_always(by_state):
    agent = make_learner(code_by_state=by_state).agent
    vae, action = agent.representation, torch.full((3, agent.action_size), 0.5)
    state, choice = tensor([[1.0], [-1.0], [1.0]]).expand(3, READINGS), tensor([1, 1, 2])
    encoded = vae.encode(vae.condition(state, choice), action[:, :2])[1]
    for first, other_state, other_choice in encoded, agent.parameters_for(state, choice, action):
        assert torch.allclose(first, other_state) != by_state
        assert not torch.allclose(first, other_choice)


@pytest.mark.parametrize(("dynamics_weight", "reads_state"), [(0.0, False), (1.0, True)])
def test_without_state_in_the_codes_only_the_dynamics_learn_from_it(dynamics_weight, reads_state):
    learner = make_learner(code_by_state=False, dynamics_weight=dynamics_weight)
    learner.update_representation(pretraining=True)
    assert learner.agent.representation.decoder_condition[0].weight.grad[:, :READINGS].any() == reads_state


def test_the_latent_range_is_stretched_about_its_middle():
    def constraint(stretch):
        learner = make_learner(latent_stretch=stretch)
        learner.update_constraint(pretraining=True)
        return learner.agent.latent_middle, learner.agent.latent_half

    middle, half = constraint(1.0)
    assert_close(constraint(1.5), (middle, 1.5 * half))


def test_under_value_max_a_target_is_a_share_of_it():
    learner = make_learner(value_max=10.0, reward_min=0.0, gamma=0.8)
    learner.critics_target = Critics(lambda state, action: torch.zeros(len(state)), gap=np.log(3))  # the second is 3/4
    steps = [transition(2), transition(2, terminated=True), transition(9), transition(0, terminated=True)]
    targets = [learner.target([step]).item() for step in steps]
    assert targets == pytest.approx([0.2 + 0.8 * 0.75, 0.2, 1.0, 0.005])


def test_under_value_max_the_loss_is_a_cross_entropy():
    learner = make_learner(value_max=10.0, reward_min=0.0)
    with torch.no_grad():
        learner.agent.critics.weight3.zero_()
        learner.agent.critics.bias3.zero_()
    assert learner.update(with_actor=False)["losses/qf_loss"].item() == pytest.approx(2 * np.log(2))


def test_the_codes_of_a_frozen_representation_are_not_relabelled():
    learner = make_learner(vae_updates=0, relabel_threshold=0.0)
    batch = learner.replay.sample(16)
    assert torch.equal(learner.agent.split(learner.relabel(batch)[0])[1], learner.agent.split(batch.extra)[1])
