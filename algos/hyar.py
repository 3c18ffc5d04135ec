"""HyAR, tuned: TD3 in a learned latent space of hybrid actions.

A latent action is a pair (e, u): e stands for a choice, and u for its parameters. The paper has three ideas:

1. The representation (`Representation`, `Learner.update_representation`). A table embeds each choice as a row, and a
   conditional VAE encodes the parameters. It also predicts the change of state, so that like effects get like codes.
2. The latent space constraint (`Learner.update_constraint`) keeps u to the codes that the decoder was trained on.
3. The representation shift correction (`Learner.relabel`) makes stored latent actions mean what was really done.

Li et al., "HyAR: Addressing Discrete-Continuous Action Reinforcement Learning via Hybrid Action Representation",
ICLR 2022, https://arxiv.org/abs/2109.05490

    python algos/hyar.py --env-id Platform-v0

Unlike the paper, this script trains the representation only once, after a warm-up. Its actor proposes a u for each of
the rows nearest to e, and the critic picks among them. docs/hyar.md lists every departure. hyar_paper.py is the
published method alone, and in hyar_search.py the critic searches the whole latent space.
"""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.training import (
    Batch,
    BatchSize,
    Count,
    Finite,
    NonNegative,
    ObservationScaler,
    ObservationScaling,
    Positive,
    PositiveCount,
    PositiveShare,
    Range,
    Replay,
    RewardScaler,
    Run,
    RunArgs,
    Scaler,
    Share,
    Step,
    Task,
    Width,
    adam,
    command_line,
    gamma_for,
    graphed,
    load_agent,
    plot_embedding,
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "train"]

# The defaults of Args are the general preset. A task's own preset lists what it changes.
# fmt: off
PLATFORM = {
    "total_timesteps": 300_000, "num_envs": 64, "train_frequency": 32, "gamma": 0.95, "n_step": 1,
    "pretrain_steps": 17_000, "pretrain_updates": 500,
    "eval_frequency": 4000, "validation_episodes": 1000, "stop_return": 0.9999, "eval_episodes": 1000,
}
# fmt: on
PRESETS: dict[str, dict[str, dict[str, Any]]] = {"default": {"Platform-v0": PLATFORM}, "general": {}}
WARM_START = {  # for --init-from
    "fade_penalties": False,
    "learning_rate": 1e-3,
    "learning_starts": 4000,
    "exploration_noise_start": 0.2,
    "random_action_share": 0.1,
}
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 3e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "tau": {"low": 0.01, "high": 0.3, "log": True},
    "exploration_noise": {"low": 0.05, "high": 0.5, "log": True},
}
MANY_CHOICES = 4096


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train HyAR. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "hyar"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 20_000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_rewards", "layer_norm", "code_by_state")

    total_timesteps: PositiveCount = 500_000
    """env steps summed over all parallel environments, warm-up included"""
    num_envs: Annotated[int, Range(1, 2**16)] = 32
    """parallel environments"""

    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all"""
    scale_rewards: bool = True
    """scale training rewards so that values are near 1 in size, and share rare large ones among like steps"""
    fade_penalties: bool = True
    """forgive penalties for 30% of the run, so that giving up gains nothing; they are back in full at 60%"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    # TD3
    hidden_size: Width = 64
    """units in each of the two hidden layers of the actor and the critics"""
    layer_norm: bool = True
    """normalise the critics' hidden layers, which bounds their values of actions that were never tried"""
    learning_rate: Positive = 3e-3
    """Adam's rate for the actor and the critics"""
    anneal_lr: bool = True
    """lower that rate linearly to 0 over the second half of the run"""
    gamma: Share | None = None
    """discount for each env step; None for 0.98, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    n_step: Annotated[int, Range(1, 100)] | None = None
    """rewards summed before the target bootstraps; None for 1 to 4, or as many steps as a late reward takes"""
    tau: PositiveShare = 0.1
    """how far the target networks move with each actor update"""
    batch_size: BatchSize = 256
    """transitions in each update; updates wait until the replay holds this many"""
    buffer_size: PositiveCount = 100_000
    """transitions in TD3's replay"""
    learning_starts: Count = 128
    """env steps before the first update, warm-up included"""
    train_frequency: PositiveCount = 32
    """env steps between rounds of updates; by default 32, or down to 16 in a short run"""
    gradient_steps: PositiveCount = 1
    """critic updates in each round"""
    policy_frequency: PositiveCount = 2
    """critic updates for each actor update"""
    policy_noise: NonNegative = 0.05
    """standard deviation of the noise on the target action, which is clipped to ±0.5"""
    candidate_rows: Annotated[int, Range(1, 1024)] = 16
    """nearest rows among which the critic picks; 1 takes the nearest"""

    # Exploration
    exploration_noise_start: NonNegative = 0.5
    """standard deviation of the noise on the latent action just after warm-up"""
    exploration_noise: NonNegative = 0.2
    """its final value"""
    noise_decay_share: PositiveShare = 0.4
    """share of the steps after warm-up over which it falls"""
    random_action_share: Share = 0.2
    """share of exploring steps that take a uniform latent action"""
    anneal_exploration: bool = True
    """on top of that, lower the noise and the share linearly to 0 over the run"""

    # The representation
    embed_dim: Width | None = None
    """size of a choice's embedding e; None for log2 of the number of choices, and at least 3"""
    latent_dim: Width | None = None
    """size of the parameters' latent code; None for one more than the most parameters that a choice has"""
    vae_hidden_size: Width = 64
    """units in each of the VAE's layers"""
    vae_layers: Annotated[int, Range(0, 16)] = 1
    """layers in the trunk of the encoder, and of the decoder"""
    code_by_state: bool = False
    """encode and decode parameters given the state; if not, a code means the same everywhere"""
    reconstruction_weight: NonNegative = 4.0
    """weight of the parameters' squared error"""
    dynamics_weight: NonNegative = 1.0
    """weight of the state change's squared error"""
    kl_weight: NonNegative = 0.05
    """weight of the KL divergence from the unit Gaussian"""
    pretrain_steps: PositiveCount = 20_000
    """warm-up env steps, by default a 20th of the run from 5,000 to 20,000; it takes at most half of the run"""
    pretrain_updates: Count = 1000
    """VAE updates after warm-up"""
    pretrain_batch_size: BatchSize = 256
    """transitions in each of those"""
    pretrain_learning_rate: Positive = 3e-3
    """Adam's rate for those"""
    vae_buffer_size: PositiveCount = 100_000
    """most warm-up transitions that are kept for those"""
    latent_select_range: Annotated[float, Range(0, 100, exclude_low=True)] = 98.0
    """central percentage of the warm-up's codes that the actor can reach"""
    latent_stretch: Positive = 1.5
    """widen that range by this factor, which brings parameters at their bounds within reach"""
    relabel_noise: NonNegative = 0.1
    """standard deviation of the noise on a relabelled embedding, which is clipped to ±0.5"""

    def derived(self) -> dict[str, Any]:
        return {
            "pretrain_steps": min(max(self.total_timesteps // 20, 5000), 20_000),
            "train_frequency": min(max(self.total_timesteps // 6000, 16), 32),
            "log_frequency": max(self.total_timesteps // 200, 1000),
            "eval_frequency": max(self.total_timesteps // 10, 10_000),
        }


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    if not task.actions.choice_sizes or task.actions.num_parameters == 0:
        missing = "continuous parameters (a Box)" if task.actions.choice_sizes else "discrete choice"
        script = "dqn" if task.actions.choice_sizes else "ddpg"
        raise UsageError(
            f"HyAR needs actions with both a choice and parameters, but {args.env_id} has no {missing}: its action "
            f"space is {task.actions.space!s:.200}. Use algos/{script}.py or algos/ppo.py."
        )
    if args.buffer_size < args.batch_size:
        raise UsageError("The replay could never fill a batch. Raise --buffer-size to at least --batch-size.")
    if task.actions.num_choices > MANY_CHOICES:
        warnings.warn(
            f"HyAR measures the distance to each of {task.actions.num_choices:,} joint choices in every update, so it "
            "will be slow, and may not learn to tell them apart. Use algos/ppo.py, whose cost follows the sum of the "
            "choices' sizes and not their product.",
            stacklevel=1,
        )


# Networks. B is the batch, and A the size of a latent action.


class Representation(nn.Module):
    """Idea 1: the embedding table, and the VAE whose condition is the state and a row of that table."""

    def __init__(self, task: Task, embed_dim: int, latent_dim: int, args: Args) -> None:
        super().__init__()
        states, parameters, width = task.observation_size, task.actions.num_parameters, args.vae_hidden_size

        def layers(*inputs: int) -> nn.Sequential:
            return nn.Sequential(*(part for size in inputs for part in (nn.Linear(size, width), nn.ReLU())))

        self.states, self.code_by_state = states, args.code_by_state
        self.table = nn.Parameter(torch.empty(task.actions.num_choices, embed_dim).uniform_(-1, 1))
        self.encoder_condition, self.encoder_input = layers(states + embed_dim), layers(parameters)
        self.encoder = nn.Sequential(layers(*[width] * args.vae_layers), nn.Linear(width, 2 * latent_dim))
        self.decoder_condition, self.decoder_input = layers(states + embed_dim), layers(latent_dim)
        self.decoder = layers(*[width] * args.vae_layers)
        self.parameter_head = nn.Sequential(nn.Linear(width, parameters), nn.Tanh())
        self.dynamics_head = nn.Sequential(layers(width), nn.Linear(width, states))

    def rows(self) -> Tensor:
        return self.table.tanh()

    def condition(self, state: Tensor, choice: Tensor) -> Tensor:
        return torch.cat([state, self.table.index_select(0, choice).tanh()], dim=1)

    def for_coding(self, condition: Tensor) -> Tensor:
        """What a code's meaning may depend on. The dynamics head always gets the whole condition."""
        return condition if self.code_by_state else F.pad(condition[:, self.states :], (self.states, 0))

    def encode(self, condition: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A sampled code z, with its mean and log standard deviation."""
        product = self.encoder_condition(self.for_coding(condition)) * self.encoder_input(parameters)
        mean, log_std = self.encoder(product).chunk(2, dim=1)
        log_std = log_std.clamp(-4, 15)
        return mean + log_std.exp() * torch.randn_like(mean), mean, log_std

    def decode(self, condition: Tensor, z: Tensor) -> Tensor:
        """The features that both heads read."""
        return self.decoder(self.decoder_condition(condition) * self.decoder_input(z))


class TwinCritics(nn.Module):
    """Two Q-networks with stacked weights, so that each layer of both is one batched product, for speed."""

    def __init__(self, inputs: int, width: int, layer_norm: bool) -> None:
        super().__init__()
        self.layer_norm = layer_norm

        def stacked(fan_in: int, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(2, *shape).uniform_(-1, 1) / fan_in**0.5)  # as nn.Linear starts

        self.weight1, self.bias1 = stacked(inputs, inputs, width), stacked(inputs, 1, width)
        self.weight2, self.bias2 = stacked(width, width, width), stacked(width, 1, width)
        self.weight3, self.bias3 = stacked(width, width, 1), stacked(width, 1, 1)

    def activate(self, x: Tensor) -> Tensor:
        return (F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x).relu_()

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Both networks' values, [2, B]."""
        x = torch.cat([state, action], dim=1).expand(2, -1, -1)
        x = self.activate(torch.baddbmm(self.bias1, x, self.weight1))
        x = self.activate(torch.baddbmm(self.bias2, x, self.weight2))
        return torch.baddbmm(self.bias3, x, self.weight3).squeeze(2)

    def first(self, state: Tensor, action: Tensor) -> Tensor:
        """The first network's values, [B]."""
        x = self.activate(torch.addmm(self.bias1[0], torch.cat([state, action], dim=1), self.weight1[0]))
        x = self.activate(torch.addmm(self.bias2[0], x, self.weight2[0]))
        return torch.addmm(self.bias3[0], x, self.weight3[0]).squeeze(1)


class Agent(nn.Module):
    """All that is needed to act. A latent action is e and u side by side, each within [-1, 1].

    One u suits one choice, so the actor outputs e, and an affine map from any row of the table to that row's own u.
    """

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, self.candidate_rows = task, min(args.candidate_rows, task.actions.num_choices)
        states, width = task.observation_size, args.hidden_size
        self.embed_dim = args.embed_dim or max(math.ceil(math.log2(task.actions.num_choices)), 3)
        latent_dim = args.latent_dim or task.actions.num_parameters + 1
        self.action_size = self.embed_dim + latent_dim
        self.used_slots = nn.Buffer(torch.tensor(task.actions.slots >= 0, dtype=torch.float32), persistent=False)

        self.scale = ObservationScaler(task, args.observation_scaling)
        self.representation = Representation(task, self.embed_dim, latent_dim, args)
        self.latent_middle = nn.Buffer(torch.zeros(latent_dim))  # the latent space constraint sets these two
        self.latent_half = nn.Buffer(torch.ones(latent_dim))
        trunk = nn.Linear(states, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.actor = nn.Sequential(*trunk, nn.Linear(width, self.action_size + self.embed_dim * latent_dim))
        self.critics = TwinCritics(states + self.action_size, width, args.layer_norm)

    def split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        return action[:, : self.embed_dim], action[:, self.embed_dim :]

    def proposals(self, output: Tensor, allowed: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the actor's output: e, the R allowed choices nearest to it [B, R], and their rows and u [B, R, A]."""
        e, offset, slopes = output.tensor_split([self.embed_dim, self.action_size], dim=1)
        (e_noise, u_noise), rows = self.split(noise), self.representation.rows().detach()
        e = (e.tanh() + e_noise).clamp(-1, 1)
        distance, choices = nearest_rows(e.detach(), rows, allowed, self.candidate_rows)
        choices = torch.where(distance.isinf(), choices[:, :1], choices)  # fewer may be allowed than were asked for
        near = rows[choices]
        u = torch.baddbmm(offset[:, None], near, slopes.unflatten(1, (self.embed_dim, -1))).tanh()
        return e, choices, torch.cat([near, (u + u_noise[:, None]).clamp(-1, 1)], dim=2)

    @torch.no_grad()
    def favourite(self, state: Tensor, proposals: Tensor, critics: TwinCritics) -> tuple[Tensor, Tensor]:
        """An index of the critic's favourite among each state's proposals."""
        values = critics.first(state.repeat_interleave(self.candidate_rows, dim=0), proposals.flatten(0, 1))
        return torch.arange(len(state), device=state.device), values.view(-1, self.candidate_rows).argmax(dim=1)

    def pick(self, state: Tensor, allowed: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The choice and the latent action to execute, with `noise` [B, A] on the actor's e and u."""
        _, choices, proposals = self.proposals(self.actor(state), allowed, noise)
        best = self.favourite(state, proposals, self.critics)
        return choices[best], proposals[best]

    def no_noise(self, state: Tensor) -> Tensor:
        return state.new_zeros(state.shape[0], self.action_size)

    def parameters_for(self, state: Tensor, choice: Tensor, action: Tensor) -> Tensor:
        """Decode u. The slots that the choice does not use are 0, so that the VAE never has to model them."""
        vae, z = self.representation, self.latent_middle + self.latent_half * self.split(action)[1]
        return vae.parameter_head(vae.decode(vae.for_coding(vae.condition(state, choice)), z)) * self.used_slots[choice]

    @torch.no_grad()
    def act(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Choices and parameters without exploration."""
        state = self.scale(observation)
        choice, action = self.pick(state, self.task.allowed(observation), self.no_noise(state))
        return choice, self.parameters_for(state, choice, action)

    @torch.no_grad()
    def explore(self, observation: Tensor, noise: Tensor, random_share: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Choices, parameters and the latent actions behind them. `noise` is a standard deviation."""
        state, allowed = self.scale(observation), self.task.allowed(observation)
        choice, action = self.pick(state, allowed, noise * torch.randn_like(self.no_noise(state)))
        at_random = torch.rand_like(action[:, :1]) < random_share
        action = torch.where(at_random, 2 * torch.rand_like(action) - 1, action)
        _, nearest = nearest_rows(self.split(action)[0], self.representation.rows(), allowed, 1)
        choice = torch.where(at_random, nearest, choice[:, None]).squeeze(1)  # not the critic's pick
        return choice, self.parameters_for(state, choice, action), action


# Losses and targets


def nearest_rows(e: Tensor, rows: Tensor, allowed: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Squared distances (less |e|², and infinite where not allowed) and indices of the nearest rows, [B, count]."""
    distance = torch.addmm(rows.square().sum(dim=1), e, -2 * rows.T)
    if allowed is not None:
        distance = torch.where(allowed, distance, torch.inf)
    return distance.min(dim=1, keepdim=True) if count == 1 else distance.topk(count, dim=1, largest=False)


def kl_divergence(mean: Tensor, log_std: Tensor) -> Tensor:
    """From the unit Gaussian, averaged over the batch and the components."""
    return 0.5 * (mean.square() + (2 * log_std).exp() - 1 - 2 * log_std).mean()


def central_range(z: Tensor, percentage: float) -> tuple[Tensor, Tensor]:
    """Middle and half-width of the range that holds the central `percentage` of each column."""
    dropped = min(round(len(z) * (100 - percentage) / 200), (len(z) - 1) // 2)  # from each tail
    ordered = z.sort(dim=0).values
    low, high = ordered[dropped], ordered[-1 - dropped]
    return (high + low) / 2, ((high - low) / 2).clamp(min=1e-6)


def clipped_noise(like: Tensor, deviation: float) -> Tensor:
    return (deviation * torch.randn_like(like)).clamp(-0.5, 0.5)


def n_step_return(sequence: list[Batch], gamma: float, by_duration: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted rewards of consecutive transitions, the weight of the value after them, and its observation."""
    discounts = [(1 - step.terminated) * (gamma**step.duration if by_duration else gamma) for step in sequence]
    total, discount = sequence[-1].reward, discounts[-1]
    for step, own_discount in zip(sequence[-2::-1], discounts[-2::-1], strict=True):
        total = step.reward + own_discount * step.continues * total
        discount = own_discount * torch.where(step.continues, discount, 1.0)
    return total, discount, sequence[-1].next_observation  # a sequence that ends early repeats its last transition


def eased_target(value: Tensor, target: Tensor, best: Tensor) -> Tensor:
    """Pull an action down ever more gently once it is rated over 1 below the `best`, where it will not be taken anyway.

    Fitting the whole depth of a large penalty would drown the small differences between all the other actions.
    """
    behind = (best - value - 1).relu()
    return torch.where(target < value, value + (target - value) / (1 + behind.square()), target).detach()


def inverted_gradient(gradient: Tensor, action: Tensor) -> Tensor:
    """Scale an ascent direction by the room left on its side of [-1, 1] (Hausknecht and Stone, 2016)."""
    return gradient * torch.where(gradient > 0, 1 - action, 1 + action) / 2


# Updates


class Learner(nn.Module):
    """The updates, and what only they need. Each has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.agent = args, agent
        self.actor_target = copy.deepcopy(agent.actor).requires_grad_(False)
        self.critics_target = copy.deepcopy(agent.critics).requires_grad_(False)
        self.scale_change = Scaler(agent.task.observation_size, robust=agent.scale.mode == "robust")
        self.scale_reward = RewardScaler(self.gamma(), args.scale_rewards, may_centre=not args.discount_by_duration)
        self.n_step = 1  # until `learn` has seen the warm-up
        self.to(device)
        self.replay = Replay(
            agent.task,
            args.buffer_size,
            args.num_envs,
            device,
            agent.action_size,
            share_rare_rewards=args.scale_rewards,
        )
        self.vae_replay = Replay(agent.task, args.vae_buffer_size, args.num_envs, device)
        self.actor_optimiser = adam(agent.actor.parameters(), args.learning_rate)
        self.critic_optimiser = adam(agent.critics.parameters(), args.learning_rate)
        self.vae_optimiser = adam(agent.representation.parameters(), args.pretrain_learning_rate)
        self.online: list[Tensor] = [*agent.actor.parameters(), *agent.critics.parameters()]
        self.targets: list[Tensor] = [*self.actor_target.parameters(), *self.critics_target.parameters()]

    def gamma(self) -> float:
        return gamma_for(self.agent.task, self.args.gamma, 0.98)

    def observe(self, step: Step) -> None:
        """Follow the scale of new transitions. The replays hold them unscaled."""
        self.agent.scale.observe(step.observation)
        self.scale_reward.observe(step)

    def warm_up_batch(self, size: int) -> tuple[Batch, Tensor, Tensor]:
        """Transitions, the VAE's condition for each, and the scaled change of state that it should predict."""
        batch = self.vae_replay.sample(size)
        condition = self.agent.representation.condition(self.agent.scale(batch.observation), batch.choice)
        return batch, condition, self.scale_change(batch.next_observation - batch.observation)

    def update_representation(self) -> dict[str, Tensor]:
        """Idea 1: one step on the table and the VAE. No reinforcement-learning loss reaches them."""
        args, vae = self.args, self.agent.representation
        batch, condition, change = self.warm_up_batch(args.pretrain_batch_size)
        z, mean, log_std = vae.encode(condition, batch.parameters)
        dynamics = F.mse_loss(vae.dynamics_head(vae.decode(condition, z)), change)
        reconstruction = F.mse_loss(vae.parameter_head(vae.decode(vae.for_coding(condition), z)), batch.parameters)
        kl = kl_divergence(mean, log_std)
        self.vae_optimiser.zero_grad()
        (args.reconstruction_weight * reconstruction + args.dynamics_weight * dynamics + args.kl_weight * kl).backward()
        self.vae_optimiser.step()
        return {
            "losses/reconstruction_loss": reconstruction.detach(),
            "losses/dynamics_loss": dynamics.detach(),
            "losses/kl_loss": kl.detach(),
        }

    @torch.no_grad()
    def update_constraint(self) -> None:
        """Idea 2, the latent space constraint: u in [-1, 1] spans the codes that the decoder has been trained on."""
        batch, condition, _ = self.warm_up_batch(2000)
        z, _, _ = self.agent.representation.encode(condition, batch.parameters)
        middle, half = central_range(z, self.args.latent_select_range)
        self.agent.latent_middle.copy_(middle)
        self.agent.latent_half.copy_(half * self.args.latent_stretch)

    @torch.no_grad()
    def relabel(self, batch: Batch) -> Tensor:
        """Idea 3, the representation shift correction: e becomes the row of the choice that was made, plus noise.

        The paper also encodes a stale u again, as hyar_paper.py does. Here the decoder is frozen, so none goes stale.
        """
        row = self.agent.representation.rows().index_select(0, batch.choice)
        e = (row + clipped_noise(row, self.args.relabel_noise)).clamp(-1, 1)
        return torch.cat([e, self.agent.split(batch.extra)[1]], dim=1)

    @torch.no_grad()
    def target(self, sequence: list[Batch]) -> Tensor:
        """TD3's target: n rewards, then the lower of two values of the target networks' noisy action."""
        args, agent = self.args, self.agent
        sequence = [step._replace(reward=self.scale_reward(step.reward, step.terminated)) for step in sequence]
        reward, discount, observation = n_step_return(sequence, self.gamma(), args.discount_by_duration)
        state, allowed = agent.scale(observation), agent.task.allowed(observation)
        noise = clipped_noise(agent.no_noise(state), args.policy_noise)
        _, _, proposals = agent.proposals(self.actor_target(state), allowed, noise)
        action = proposals[agent.favourite(state, proposals, self.critics_target)]
        return reward + discount * self.critics_target(state, action).amin(dim=0)

    def update(self, with_actor: bool) -> dict[str, Tensor]:
        """One step on the critics, and if asked one on the actor and the target networks."""
        args, agent = self.args, self.agent
        n_step = args.n_step or max(self.n_step, agent.task.reward_delay)
        sequence = self.replay.sample_sequence(args.batch_size, n_step)
        state, allowed = agent.scale(sequence[0].observation), agent.task.allowed(sequence[0].observation)
        values = agent.critics(state, self.relabel(sequence[0]))
        target = self.target(sequence).expand_as(values)
        if self.scale_reward.has_large_penalties:
            with torch.no_grad():
                _, best = agent.pick(state, allowed, agent.no_noise(state))
                target = eased_target(values, target, agent.critics(state, best))
        loss = 2 * F.mse_loss(values, target)  # the sum of the two critics' errors
        self.critic_optimiser.zero_grad()
        loss.backward()
        self.critic_optimiser.step()
        metrics = {"losses/qf_loss": loss.detach(), "losses/qf1_values": values[0].detach().mean()}
        if with_actor:
            metrics["losses/actor_loss"] = self.update_actor(state, allowed)
        return metrics

    def update_actor(self, state: Tensor, allowed: Tensor | None) -> Tensor:
        """Climb the first critic, then move the target networks. Returns the loss, −Q.

        Three things climb: the favourite's u, a random proposal's u so that it can catch up, and e where it is.
        """
        agent = self.agent
        e, _, proposals = agent.proposals(agent.actor(state), allowed, agent.no_noise(state))
        states, best = agent.favourite(state, proposals, agent.critics)
        favourite, other = proposals[states, best], proposals[states, torch.randint_like(best, agent.candidate_rows)]
        actions = torch.cat([favourite, other, torch.cat([e, agent.split(favourite)[1].detach()], dim=1)])
        probe = actions.detach().requires_grad_()
        values = agent.critics.first(state.repeat(3, 1), probe).view(3, -1).mean(dim=1)
        (gradient,) = torch.autograd.grad(values.sum(), probe)
        self.actor_optimiser.zero_grad()
        (-inverted_gradient(gradient, actions.detach()) * actions).sum().backward()
        nn.utils.clip_grad_norm_(agent.actor.parameters(), 10.0)
        self.actor_optimiser.step()
        with torch.no_grad():
            for target, online in zip(self.targets, self.online, strict=True):
                target.lerp_(online, self.args.tau)
        return -values[0].detach()


# Loading and training


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`."""
    agent = load_agent(run_dir, Args, Agent, sample)
    return agent.task.user_policy(agent.act)


def warm_up(run: Run, learner: Learner, args: Args) -> None:
    """Act uniformly, then train the representation on what happened. The notes, which are saved, say when that was."""
    if run.origin and "pretrain_steps" in run.origin.notes:  # --init-from brings a trained one
        run.notes = run.origin.notes | run.notes | {"pretrain_steps": 0, "pretrain_episodes": 0}
    while "pretrain_steps" not in run.notes and run.running():
        step = run.step(*run.envs.random_actions())
        learner.observe(step)
        learner.vae_replay.add(step)
        learner.scale_change.update(torch.as_tensor(step.next_observation - step.observation, device=run.device))
        if run.global_step >= min(args.pretrain_steps, args.total_timesteps / 2):
            update_representation = graphed(learner.update_representation, run.device)
            for _ in range(args.pretrain_updates):
                run.log(update_representation())
            learner.update_constraint()
            run.notes |= {"pretrain_steps": run.global_step, "pretrain_episodes": run.episodes}
            run.note(*learner.scale_reward.summary())
            if not args.n_step:  # more steps bring a late outcome home sooner, but count exploration against an action
                length = run.global_step / max(run.episodes, 1)
                count = min(max(round(length / 20), 1), 4) if learner.scale_reward.ends_early else 1
                run.note("n_step", count, f"warm-up had {length:,.1f} steps for each episode")


def learn(run: Run, learner: Learner, args: Args) -> None:
    """TD3 in the latent space."""
    explore, act = graphed(learner.agent.explore, run.device), graphed(learner.agent.act, run.device)
    update_critics = graphed(partial(learner.update, with_actor=False), run.device)
    update_all = graphed(partial(learner.update, with_actor=True), run.device)
    learner.n_step = run.notes.get("n_step", 1)

    while run.running():
        first_step = run.notes["pretrain_steps"]  # schedules count from the end of warm-up
        progress = (run.global_step - first_step) / (args.total_timesteps - first_step)
        left = 1 - progress if args.anneal_exploration else 1
        noise_range = args.exploration_noise_start, args.exploration_noise
        noise = left * float(np.interp(progress, [0, args.noise_decay_share], noise_range))
        learner.scale_reward.soften(args.fade_penalties * np.interp(progress, [0.3, 0.6], [1, 0]))
        rate = (min(2 * (1 - progress), 1) if args.anneal_lr else 1) * run.ease_in(args.learning_starts)
        set_learning_rate(learner.actor_optimiser, rate * args.learning_rate)
        set_learning_rate(learner.critic_optimiser, rate * args.learning_rate)
        run.log({"charts/exploration_noise": noise, "charts/learning_rate": rate * args.learning_rate})

        amounts = (torch.full((), float(each), device=run.device) for each in (noise, left * args.random_action_share))
        choice, parameters, action = explore(run.observation, *amounts)
        step = run.step(choice, parameters)
        learner.observe(step)
        learner.replay.add(step, extra=action.cpu().numpy())

        if len(learner.replay) >= args.batch_size:
            for _ in range(args.gradient_steps * run.passed(args.train_frequency, args.learning_starts)):
                run.updates += 1
                run.log(update_critics() if run.updates % args.policy_frequency else update_all())

        run.validate(act)


@torch.no_grad()
def draw_embedding(learner: Learner, path: Path) -> None:
    """Show whether actions with like effects have got like codes."""
    vae = learner.agent.representation
    batch, condition, change = learner.warm_up_batch(min(len(learner.vae_replay), 2000))
    plot_embedding(vae.rows(), batch.choice, vae.encode(condition, batch.parameters)[1], change, path)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        check_settings(args, run.task)
        agent = Agent(run.task, args)
        learner = Learner(agent, args, run.device)
        run.start(
            agent=agent,
            learner=learner,
            replay=learner.replay,
            vae_replay=learner.vae_replay,
            actor_optimiser=learner.actor_optimiser,
            critic_optimiser=learner.critic_optimiser,
            vae_optimiser=learner.vae_optimiser,
        )
        warm_up(run, learner, args)
        learn(run, learner, args)
        summary = run.finish(agent.act)
        if not args.evaluate and len(learner.vae_replay):
            draw_embedding(learner, run.folder / "embedding.png")
        return summary


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
