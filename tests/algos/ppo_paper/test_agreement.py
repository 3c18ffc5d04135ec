"""From the same weights and rollout, the advantages and an update are those of `ppo.py` with the same numbers."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

from algos import ppo, ppo_paper
from tests.algos.support import HYBRID, empty_rollout
from wrappers.actions import ActionLayout
from wrappers.training import Step, Task

CPU = torch.device("cpu")
STEPS, COPIES = 16, 8
SMALL = {"env_id": "Goal-v0", "num_steps": STEPS, "num_envs": COPIES, "hidden_size": 32}


def tuned_like(args):
    """The settings that make ppo.py do what the published script does."""
    plain = {"scale_rewards": False, "fade_penalties": False, "activation": "relu", "squash_mean": True}
    plain |= {"mixture_components": 1, "advantage_memory": 1, "target_entropy": 0.0, "anneal_lr": False}
    names = {each.name for each in dataclasses.fields(ppo.Args)} - {"run_dir"}
    return ppo.Args(**{name: value for name, value in vars(args).items() if name in names} | plain)


def paired_weights(paper, tuned, read=lambda tensor: tensor.detach()):
    """Each of our tensors, and the view of the tuned agent's that does the same job."""
    torso, owned, choices = tuned.torso, tuned.parameter_head.owned, tuned.task.actions.num_choices
    ours, theirs = [], []
    for which, network in enumerate([paper.actor, paper.critic]):
        for layer, weight, bias in (network[0], torso.weight1, torso.bias1), (network[2], torso.weight2, torso.bias2):
            ours += [read(layer.weight), read(layer.bias)]
            theirs += [read(weight)[which].T, read(bias)[which, 0]]
    for name in "weight", "bias":
        logits, means = read(getattr(paper.actor[4], name)).tensor_split([choices])
        ours += [read(getattr(paper.critic[4], name)), logits, means.unflatten(0, (choices, -1))]
        theirs += [read(getattr(tuned.value_head, name)), read(getattr(tuned.choice_head.layer, name))]
        theirs += [read(getattr(owned, name))[:, 0].unflatten(0, (-1, choices)).transpose(0, 1)]
    assert sum(each.numel() for each in (*ours, paper.log_std)) == sum(each.numel() for each in tuned.parameters())
    return [*ours, read(paper.log_std)], [*theirs, read(owned.log_std).view(-1, choices).T]


def shake(paper, tuned):
    """Move our weights, and give the tuned agent the same."""
    for ours, theirs in zip(*paired_weights(paper, tuned), strict=True):
        theirs.copy_(ours.add_(torch.randn_like(ours), alpha=0.1))


def rollout(agent):
    """The agent's actions in a made-up task, with terminations and time limits."""
    random, task, steps = np.random.default_rng(0), agent.task, []

    def look():
        mask = np.arange(3) != random.integers(3, size=(COPIES, 1))
        return np.hstack([random.uniform(-2, 6, (COPIES, 4)), *[mask] * task.masked], dtype=np.float32)

    observation = look()
    for _ in range(STEPS):
        choice, parameters = (each.numpy() for each in agent.explore(torch.from_numpy(observation)))
        following, ends = look(), random.random((2, COPIES)) < 0.15
        steps.append(Step(observation, choice, parameters, random.random(COPIES), following, *ends, np.ones(COPIES)))
        observation = np.where(ends.any(axis=0)[:, None], look(), following)
    return steps


def compare_an_update(masked=False, both=None, **changes):
    torch.manual_seed(0)
    task, settings = Task(Box(-2, 6, (4,)), ActionLayout(HYBRID), masked), SMALL | (both or {})
    args, tuned_args = ppo_paper.Args(**settings, **changes), tuned_like(ppo_paper.Args(**settings))
    paper, tuned = ppo_paper.Agent(task, args), ppo.Agent(task, tuned_args)
    learner, optimiser = ppo.Learner(tuned, tuned_args, CPU), ppo_paper.make_optimiser(paper, args)
    learner.anneal(0.0)
    shake(paper, tuned)

    steps = rollout(paper)
    ours = ppo_paper.score_rollout(paper, steps, args, CPU)
    kept = empty_rollout(task, STEPS, COPIES)
    for step in steps:
        kept.add(step._replace(choice=step.choice[:, None]))  # ppo.py has a column for each choice
    theirs = learner.samples(kept, tuned.scale.state(kept["observation"]))
    assert_close(torch.stack([ours.log_prob_d, ours.log_prob_c], dim=1), theirs.log_prob)
    assert_close((ours.advantage, ours.value_target), (theirs.advantage, theirs.value_target))

    shake(paper, tuned)  # so that some ratios are clipped
    metrics, (log_ratio, expected) = ppo_paper.update(paper, optimiser, args, *ours), learner.update(*theirs)
    clipped = (log_ratio.expm1().abs() > tuned_args.clip_coef).float()
    assert all(0 < share < 1 for share in clipped.mean(dim=0))
    expected |= {"losses/approx_kl": ppo.approximate_kl(log_ratio), "losses/clipfrac": clipped.mean()}
    assert_close(metrics, expected)
    assert_close(*paired_weights(paper, tuned, lambda tensor: tensor.grad), atol=1e-6, rtol=1e-4)
    assert_close(*paired_weights(paper, tuned), atol=1e-5, rtol=0)
    choices, parameters = tuned.act(ours.observation)
    assert_close(paper.act(ours.observation), (choices[:, 0], parameters))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("both", [{}, {"parameter_ent_coef": 0.1, "norm_adv": False, "max_grad_norm": 100.0}])
def test_an_update_agrees(masked, both):
    compare_an_update(masked, both)


CHANGES = {
    "gamma": 0.98,
    "gae_lambda": 0.9,
    "clip_coef": 0.25,
    "vf_coef": 0.55,
    "ent_coef": 0.02,
    "parameter_ent_coef": 0.01,
    "max_grad_norm": 0.6,
    "learning_rate": 2.5e-4,
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_comparison_notices_a_changed_setting(name):
    with pytest.raises(AssertionError, match="not close"):
        compare_an_update(**{name: CHANGES[name]})


def test_a_rollout_that_the_end_cuts_short_makes_as_many_updates():
    """Two whole rollouts of three minibatches, and then enough for one."""
    settings = {"total_timesteps": 80, "num_envs": 4, "num_steps": 8, "num_minibatches": 3, "update_epochs": 2}
    args = ppo_paper.Args(**settings, hidden_size=8, eval_episodes=1, cuda=False)
    assert ppo.train(tuned_like(args))["updates"] == ppo_paper.train(args)["updates"] == 2 * 7
