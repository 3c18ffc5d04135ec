"""PPO with memory, for tasks in which the present observation does not show all that matters.

A GRU reads each observation and the last action, and the actor and the critic read its hidden state. A rollout is one
sequence for each environment. Updates unroll whole sequences from the memory that they began with, so gradients reach
back through up to --num-steps steps. Actions may be discrete, continuous or hybrid.

Schulman et al., "Proximal Policy Optimization Algorithms", 2017, https://arxiv.org/abs/1707.06347
Cho et al., "Learning Phrase Representations using RNN Encoder-Decoder", 2014, https://arxiv.org/abs/1406.1078

    python algos/ppo_gru.py --env-id Platform-v0
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.nested import MultiCategorical
from wrappers.training import (
    BatchWeight,
    NonNegative,
    ObservationScaler,
    ObservationScaling,
    ParameterSlots,
    Positive,
    PositiveCount,
    Range,
    RewardScaler,
    Rollout,
    Run,
    RunArgs,
    Share,
    Task,
    Width,
    adam,
    command_line,
    gamma_for,
    graphed,
    load_agent,
    minibatches,
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "train"]

PRESETS: dict[str, dict[str, dict[str, Any]]] = {"default": {}, "general": {}}  # both are the defaults of Args
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 5e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "gae_lambda": [0.5, 0.7, 0.8, 0.9, 0.95],
    "ent_coef": {"low": 1e-3, "high": 0.1, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train PPO with a GRU."""

    algorithm = "ppo_gru"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 50_000
    fixed_settings = ("observation_scaling", "scale_rewards")
    takes_many_choices = True
    takes_dependent_choices = True
    can_sample_actions = True

    total_timesteps: PositiveCount = 300_000
    """env steps summed over all environments"""
    num_envs: Annotated[int, Range(1, 2**16)] = 64
    """environments that step together; each gives one sequence to a rollout"""

    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all"""
    scale_rewards: bool = True
    """scale training rewards so that values are near 1 in size, and share rare large ones among like steps"""
    hidden_size: Width = 64
    """units in the GRU and in each other hidden layer"""
    initial_log_std: Annotated[float, Range(-10, 2)] = -0.5
    """log deviation of the parameters at the start, in half-ranges"""

    num_steps: PositiveCount = 32
    """steps of each environment in a rollout, and so the furthest that a gradient reaches back"""
    num_minibatches: PositiveCount = 2
    """minibatches that a rollout's sequences are dealt into; each is one update"""
    update_epochs: PositiveCount = 4
    """passes over each rollout"""
    learning_rate: Positive = 5e-3
    """Adam's rate at the start; it falls linearly to 0"""
    max_grad_norm: Positive | None = None
    """limit of the gradient's norm; with one, rare disasters count too little"""

    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    gae_lambda: Share | None = None
    """0 takes advantages from the critic, 1 from the rewards; None for 0.8, or more where rewards come late"""
    clip_coef: Positive = 0.2
    """how far a probability ratio can move from 1 and still gain"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    ent_coef: NonNegative = 0.01
    """weight of the entropy bonus at the start; it falls linearly to 0"""

    def derived(self) -> dict[str, Any]:
        return {
            "log_frequency": max(self.total_timesteps // 200, 1000),
            "eval_frequency": max(self.total_timesteps // 10, 10_000),
        }


# Networks. B is the batch, T the steps of a sequence, C the number of choices, and P the most parameters in an action.


def head(inputs: int, width: int, outputs: int, gain: float) -> nn.Sequential:
    hidden, last = nn.Linear(inputs, width), nn.Linear(width, outputs)
    nn.init.orthogonal_(last.weight, gain)
    nn.init.zeros_(last.bias)
    return nn.Sequential(hidden, nn.ReLU(), last)


class Agent(nn.Module):
    """Its memory [B, M] is the GRU's hidden state and then the last action. An episode begins with zeros."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, layout, width = task, task.actions, args.hidden_size
        sizes = layout.choice_sizes or (1,)  # no choice is a choice among one
        self.categoricals = MultiCategorical(sizes, joint_mask=task.masked and task.joint)
        self.first_values = nn.Buffer(torch.tensor([0, *sizes[:-1]]).cumsum(0), persistent=False)
        self.slots, self.num_values = ParameterSlots(layout), sum(sizes)
        self.memory_sizes = [width, self.num_values + layout.num_parameters]

        self.scale = ObservationScaler(task, args.observation_scaling)
        self.encoder = nn.Linear(task.state_size + self.memory_sizes[1], width)
        self.gru = nn.GRUCell(width, width)
        self.logits = head(2 * width, width, self.num_values, gain=0.01)
        self.critic = head(2 * width, width, 1, gain=1)
        self.means = head(2 * width + self.num_values, width, layout.num_slots, 0.01) if layout.num_parameters else None
        self.log_std = nn.Parameter(torch.full((layout.num_slots,), args.initial_log_std)) if self.means else None

    def one_hot(self, choices: Tensor) -> Tensor:
        zeros = torch.zeros(len(choices), self.num_values, device=choices.device)
        return zeros.scatter(1, choices + self.first_values, 1.0)

    def encode(self, state: Tensor, last_action: Tensor) -> Tensor:
        return self.encoder(torch.cat([state[..., : self.task.state_size], last_action], dim=-1)).relu()

    def step(self, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The features that the heads read, and the new hidden state."""
        hidden, last_action = memory.split(self.memory_sizes, dim=1)
        hidden = self.gru(seen := self.encode(state, last_action), hidden)
        return torch.cat([seen, hidden], dim=1), hidden

    def unroll(self, state: Tensor, memory: Tensor, ended: Tensor) -> Tensor:
        """The features of sequences [B, T, ...]. Of the stored hidden states, only each one's first is used."""
        stored, last_action = memory.split(self.memory_sizes, dim=2)
        seen, hidden, hiddens = self.encode(state, last_action), stored[:, 0], []
        for now, goes_on in zip(seen.unbind(1), (~ended[:, :, None]).float().unbind(1), strict=True):
            hiddens.append(self.gru(now, hidden))
            hidden = hiddens[-1] * goes_on
        return torch.cat([seen, torch.stack(hiddens, dim=1)], dim=2)

    def gaussian(self, features: Tensor, choices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Means and log deviations [B, P] of the parameters that go with these choices, and which are in use."""
        if self.means is None or self.log_std is None:
            return (features[:, :0],) * 3
        slots = self.slots(choices)
        used, slots = slots >= 0, slots.clamp(min=0)
        return self.means(torch.cat([features, self.one_hot(choices)], 1)).gather(1, slots), self.log_std[slots], used

    def choose(self, state: Tensor, memory: Tensor, sample: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Choices [B, C] and parameters [B, P], drawn or else the likeliest, and the memory that they leave."""
        features, hidden = self.step(state, memory)
        pick = self.categoricals.sample if sample else self.categoricals.mode
        choices = self.task.choose_in_turn(partial(pick, self.logits(features)), state)
        mean, log_std, used = self.gaussian(features, choices)
        parameters = mean + log_std.exp() * torch.randn_like(mean) if sample else mean
        return choices, parameters, torch.cat([hidden, self.one_hot(choices), used * parameters.clamp(-1, 1)], dim=1)

    def score(self, features: Tensor, state: Tensor, choices: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each choice and of each parameter [B, ratios], and the entropy of them all [B]."""
        log_probs = self.categoricals.log_probs(self.logits(features), self.task.allowed(state, choices))
        mean, log_std, used = self.gaussian(features, choices)
        spread = log_std + math.log(2 * math.pi) / 2
        of_parameters = used * (-((parameters - mean) / log_std.exp()).square() / 2 - spread)
        entropy = (used * (spread + 0.5)).sum(dim=1) - (log_probs.exp() * log_probs).sum(dim=1)
        return torch.cat([log_probs.gather(1, self.categoricals.places(choices)), of_parameters], dim=1), entropy

    def value(self, observation: Tensor, memory: Tensor) -> Tensor:
        return self.critic(self.step(self.scale.state(observation), memory)[0]).squeeze(1)

    @torch.no_grad()
    def explore(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        """A drawn action, the memory that it leaves, and the scaled observation."""
        state = self.scale.state(observation)
        return *self.choose(state, memory, sample=True), state

    def for_task(self, choices: Tensor) -> Tensor:
        return choices[:, : len(self.task.actions.choice_sizes)]


class Policy:
    """Acting outside training, with a memory of its own."""

    def __init__(self, agent: Agent, sample: bool = False) -> None:
        self.agent, self.sample = agent, sample
        self.memory = agent.encoder.weight.new_zeros(1, sum(agent.memory_sizes))

    def reset(self, ended: Tensor) -> None:
        self.memory = torch.where(ended[:, None], 0, self.memory if len(ended) == len(self.memory) else self.memory[:1])

    @torch.no_grad()
    def __call__(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        state = self.agent.scale.state(observation)
        choices, parameters, self.memory = self.agent.choose(state, self.memory, self.sample)
        return self.agent.for_task(choices), parameters


# Losses and targets. N is the number of environments.


def generalised_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    discount: Tensor | float,
    gae_lambda: float,
) -> Tensor:
    """GAE (Schulman et al., 2016) over [T, N]. A truncation keeps its successor's value, but still ends the sum."""
    errors = reward + discount * ~terminated * next_value - value
    decays = discount * gae_lambda * ~(terminated | truncated)
    advantages = [torch.zeros_like(errors[0])]
    for error, decay in zip(errors.flip(0), decays.flip(0), strict=True):
        advantages.append(torch.addcmul(error, decay, advantages[-1]))
    return torch.stack(advantages[:0:-1])


def standardised(advantage: Tensor) -> Tensor:
    if len(advantage) == 1:
        return advantage
    deviation, mean = torch.std_mean(advantage)
    return (advantage - mean) / (deviation + 1e-8)


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """Minus PPO's Eq. 7, for each column of probability ratios [B, ratios], added up as in H-PPO."""
    clipped, advantage = ratio.clamp(1 - clip_coef, 1 + clip_coef), advantage[:, None]
    return -torch.minimum(ratio * advantage, clipped * advantage).sum() / len(ratio)


class Samples(NamedTuple):
    """Sequences [B, T, ...] to learn from, with what the networks made of them before any update."""

    state: Tensor
    memory: Tensor  # before each step
    ended: Tensor
    choices: Tensor
    parameters: Tensor  # unclipped
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor


class Learner(nn.Module):
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.agent = args, agent
        gamma = gamma_for(agent.task, args.gamma)
        self.scale_reward = RewardScaler(gamma, args.scale_rewards, may_centre=not args.discount_by_duration)
        self.batch_weight = BatchWeight(memory=160)  # so that standardising leaves a rare disaster its weight
        self.ent_coef = nn.Buffer(torch.tensor(args.ent_coef))
        self.to(device)
        self.optimiser = adam(agent.parameters(), args.learning_rate)

    def replay(self, state: Tensor, memory: Tensor, ended: Tensor, *action: Tensor) -> tuple[Tensor, ...]:
        """Log-probabilities, entropies and values of sequences by the present weights, with B · T rows."""
        features = self.agent.unroll(state, memory, ended).flatten(0, 1)
        log_prob, entropy = self.agent.score(features, *(each.flatten(0, 1) for each in (state, *action)))
        return log_prob, entropy, self.agent.critic(features).squeeze(1)

    @torch.no_grad()
    def samples(self, rollout: Rollout) -> Samples:
        args, task, terminated, truncated = self.args, self.agent.task, rollout["terminated"], rollout["truncated"]
        taken = rollout["state"], rollout["memory"], terminated | truncated, rollout["choices"], rollout["parameters"]
        scores = self.replay(*(each.transpose(0, 1) for each in taken))
        log_prob, _, value = (each.unflatten(0, (-1, len(rollout))).transpose(0, 1) for each in scores)
        # After a truncation, the last observation is valued with the memory of the episode that it ends.
        next_value = rollout.next_values(value, self.agent.value, rollout["next_memory"])

        reward = self.scale_reward(rollout.rewards()) * ~rollout["lost"]
        discount = rollout.discount(gamma_for(task, args.gamma), args.discount_by_duration)
        gae_lambda = max(0.8, 1 - 0.25 / task.reward_delay) if args.gae_lambda is None else args.gae_lambda
        advantage = generalised_advantages(reward, value, next_value, terminated, truncated, discount, gae_lambda)
        columns = *taken, log_prob, advantage, value + advantage
        return Samples(*(each[: args.num_steps].transpose(0, 1) for each in columns))

    def update(self, *columns: Tensor) -> dict[str, Tensor]:
        """One step on a minibatch of sequences, given as the columns of `Samples`."""
        args, old = self.args, Samples(*columns)
        log_prob, entropy, value = self.replay(old.state, old.memory, old.ended, old.choices, old.parameters)
        log_ratio, advantage = log_prob - old.log_prob.flatten(0, 1), old.advantage.flatten()
        actor = policy_loss(log_ratio.exp(), standardised(advantage), args.clip_coef)
        critic = F.mse_loss(value, old.value_target.flatten()) / 2
        self.optimiser.zero_grad()
        (self.batch_weight(advantage) * (actor - self.ent_coef * entropy.mean()) + args.vf_coef * critic).backward()
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.agent.parameters(), args.max_grad_norm)
        self.optimiser.step()
        losses = {
            "losses/policy_loss": actor,
            "losses/value_loss": critic,
            "losses/entropy": entropy.mean(),
            "losses/approx_kl": (log_ratio.expm1() - log_ratio).sum(dim=1).mean(),
        }
        return {name: loss.detach() for name, loss in losses.items()}


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    It remembers the episode, so call its `reset()` before each. With `sample` it draws its actions, as in training.
    """
    agent = load_agent(run_dir, Args, Agent)
    return agent.task.user_policy(Policy(agent, sample))


def learn(run: Run, learner: Learner, rollout: Rollout, args: Args) -> None:
    """Collect a rollout, learn from it, and throw it away. The memory carries on into the next."""
    agent, memory = learner.agent, torch.zeros(args.num_envs, sum(learner.agent.memory_sizes), device=run.device)
    explore, update = graphed(agent.explore, run.device), graphed(learner.update, run.device)
    policy = Policy(agent, args.sample_actions)
    while run.running():
        agent.scale.observe(run.envs.observation)
        choices, parameters, next_memory, state = explore(run.observation, memory)
        step = run.step(agent.for_task(choices), parameters)
        learner.scale_reward.observe(step)
        rollout.add(step, state=state, memory=memory, choices=choices, next_memory=next_memory)
        memory = next_memory * torch.as_tensor(~(step.terminated | step.truncated), device=run.device)[:, None]

        # Where a reward comes late, the newest steps wait for the next rollout.
        is_ready = rollout.is_ready(waiting=run.task.reward_delay - 1 if args.gae_lambda is None else 0)
        if is_ready and len(rollout) >= args.num_steps:  # the run may end before a sequence is whole
            remaining = 1 - rollout.progress
            set_learning_rate(learner.optimiser, learning_rate := remaining * args.learning_rate * run.ease_in())
            learner.ent_coef.fill_(remaining * args.ent_coef)
            samples = learner.samples(rollout)
            for _ in range(args.update_epochs):
                for minibatch in minibatches(samples, max(args.num_envs // args.num_minibatches, 1)):
                    run.log(update(*minibatch) | {"charts/learning_rate": learning_rate})
                    run.updates += 1
            rollout.advance()

        run.validate(policy)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        if args.total_timesteps < args.num_envs * args.num_steps:
            raise UsageError(
                f"A rollout has {args.num_envs * args.num_steps:,} steps, so a run of {args.total_timesteps:,} would "
                "never learn. Raise --total-timesteps, or lower --num-envs or --num-steps."
            )
        rollout = Rollout(run, args.num_steps, share_rare_rewards=args.scale_rewards)
        agent = Agent(run.task, args)
        learner = Learner(agent, args, run.device)
        run.start(agent=agent, optimiser=learner.optimiser, scale_reward=learner.scale_reward)
        learn(run, learner, rollout, args)
        return run.finish(Policy(agent, args.sample_actions))


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
