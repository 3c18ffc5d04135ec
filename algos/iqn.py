"""IQN: Q-learning of the whole distribution of returns, with a network that gives any of its quantiles.

The network takes a state and a fraction τ, and gives for each choice the return that a share τ of outcomes fall below.
The agent takes the choice with the best mean over some fractions. Drawing those from the low end makes it avoid risk.

Dabney et al., "Implicit Quantile Networks for Distributional Reinforcement Learning", ICML 2018,
https://arxiv.org/abs/1806.06923

    python algos/iqn.py --env-id CartPole-v1

`--preset paper` has published settings. The other presets are built for time to score: few fractions, targets that sum
several rewards, and many copies of the environment. `--prioritised`, `--recurrent` and `--dataset` go beyond the paper,
and evaluation spaces its fractions evenly. docs/iqn.md lists every departure.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.training import (
    Batch,
    BatchSize,
    Count,
    Fingerprint,
    Finite,
    ObservationScaler,
    ObservationScaling,
    Positive,
    PositiveCount,
    Priorities,
    Range,
    Replay,
    RewardScaler,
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
    read_dataset,
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "load_quantiles", "train"]

# The defaults of Args are the general preset. The others list what they change, for the env ids that a key matches.
# fmt: off
ATARI = {
    "hidden_size": 512, "hidden_layers": 0, "embedding_size": 64, "learning_rate": 5e-5, "adam_epsilon": 0.01 / 32,
    "batch_size": 32, "buffer_size": 1_000_000, "learning_starts": 50_000, "train_frequency": 4,
    "target_network_frequency": 10_000, "end_e": 0.01, "eval_e": 0.001, "eval_frequency": 250_000,
    "validation_episodes": 10, "eval_episodes": 30, "log_frequency": 10_000,
    "checkpoint_seconds": 3600.0,  # a checkpoint holds the replay's 7.6 GB
}
FEW_FRACTIONS = {"num_quantiles": 4, "num_target_quantiles": 4, "num_action_quantiles": 4}
REVISITING_RAINBOW = {"num_quantiles": 32, "num_target_quantiles": 32, "learning_rate": 1e-4, "adam_epsilon": 3.125e-4}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "CartPole-v1": {
            "total_timesteps": 200_000, "hidden_layers": 2, "head_layers": 0, "n_step": 12,
            "batch_size": 128, "train_frequency": 16, "end_e": 0.02, "exploration_fraction": 0.04,
            "eval_frequency": 4000, "validation_episodes": 32, "stop_return": 500.0,
        },
        "Acrobot-v1": FEW_FRACTIONS | {
            "total_timesteps": 240_000, "num_envs": 32, "hidden_layers": 3, "head_layers": 0, "embedding_size": 4,
            "learning_rate": 4e-3, "n_step": 6, "target_network_frequency": 250, "batch_size": 128,
            "train_frequency": 16, "end_e": 0.02, "exploration_fraction": 0.1, "hold_probability": 0.8,
            "eval_frequency": 48_000, "validation_episodes": 8,
        },
        "benchmark.cartpole:CartPolePositions-v0": FEW_FRACTIONS | {
            "total_timesteps": 160_000, "num_envs": 32, "recurrent": True, "burn_in_steps": 2, "learning_rate": 5e-3,
            "n_step": 6, "batch_size": 32, "buffer_size": 30_000, "train_frequency": 32, "end_e": 0.02,
            "exploration_fraction": 0.03, "eval_frequency": 4000, "validation_episodes": 32, "stop_return": 400.0,
        },
        "MinAtar/*": {
            "total_timesteps": 1_000_000, "num_envs": 40, "hidden_size": 128, "head_layers": 0, "learning_rate": 1e-3,
            "learning_starts": 5000, "train_frequency": 20, "target_network_frequency": 1000, "end_e": 0.02,
            "exploration_fraction": 0.03, "eval_frequency": 50_000, "log_frequency": 10_000,
        },
        "ALE/*": ATARI | {
            "total_timesteps": 10_000_000, "num_envs": 8, "num_action_quantiles": 32, "exploration_fraction": 0.1,
        },
    },
    "general": {},
    "paper": {
        "*": {
            "scale_rewards": False, "fade_penalties": False,
            "num_envs": 1, "num_quantiles": 64, "num_target_quantiles": 64, "num_action_quantiles": 32,
            "embedding_size": 64, "n_step": 1, "anneal_lr": False, "observation_scaling": "none", "stratify": False,
            "gamma": 0.99, "dueling": False, "fit_level": False, "hold_probability": 0.0,
        },
        "CartPole-v1": {  # JohanSamir/revisiting_rainbow
            "total_timesteps": 30_000, "hidden_size": 512, "hidden_layers": 2, "head_layers": 0, "batch_size": 128,
            "buffer_size": 50_000, "learning_starts": 500, "train_frequency": 2, "target_network_frequency": 100,
            "start_e": 0.01, "end_e": 0.01, "observation_scaling": "bounds", **REVISITING_RAINBOW,
        },
        "MinAtar/*": {  # the same, with the ε of MinAtar's paper
            "total_timesteps": 10_000_000, "hidden_layers": 0, "head_layers": 0, "batch_size": 32,
            "buffer_size": 100_000, "learning_starts": 1000, "train_frequency": 4, "target_network_frequency": 1000,
            "end_e": 0.1, "exploration_fraction": 0.01, "eval_frequency": 50_000, **REVISITING_RAINBOW,
        },
        "ALE/*": ATARI | {  # Dabney et al., whose games had no sticky actions
            "total_timesteps": 50_000_000, "env_kwargs": {"repeat_action_probability": 0.0},
            "exploration_fraction": 0.02,
        },
    },
}
# fmt: on
# The default preset's κ, without a risk measure. These draw all quantiles to the mean, which hides any risk.
NEUTRAL_KAPPA = {"CartPole-v1": 10.0, "Acrobot-v1": 100.0, "CartPolePositions-v0": 30.0}
USUAL_ETA = {"neutral": 0.0, "cvar": 0.25, "wang": -0.75, "cpw": 0.71, "pow": -2.0}
Quantiles = Annotated[int, Range(1, 1024)]
WARM_START = {"fade_penalties": False, "learning_rate": 7e-4, "start_e": 0.2}  # for --init-from
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "n_step": [1, 3, 5],
    "exploration_fraction": {"low": 0.05, "high": 0.6, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train IQN. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "iqn"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 10_000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_rewards")
    uninherited_settings = free_settings = ("dataset",)  # it may have moved, and a checksum guards it
    takes_images = True

    env_id: str = "CartPole-v1"
    """a Gymnasium id, my_module:MyEnv-v0, or a class or factory as my_module:Name or path/to/file.py:Name"""
    dataset: str | None = None
    """learn without acting, from a run's folder or a local Minari dataset; a step is then one update"""
    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all; images go to [0, 1]"""
    scale_rewards: bool = True
    """scale training rewards to near 1, and share rare large ones among like steps; a dataset's stay as they are"""
    fade_penalties: bool = True
    """forgive penalties for 30% of the run, so that giving up gains nothing; they are back in full at 60%"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    risk_measure: Literal["neutral", "cvar", "wang", "cpw", "pow"] = "neutral"
    """how the fractions that rate a choice are distorted; neutral rates it by its mean return"""
    risk_eta: Annotated[float, Range(-100, 100)] | None = None
    """the measure's η; by default 0.25 for cvar, -0.75 for wang, 0.71 for cpw and -2 for pow"""
    num_quantiles: Quantiles = 8
    """N, the fractions at which each prediction is trained"""
    num_target_quantiles: Quantiles = 8
    """N′, the fractions drawn for each target"""
    num_action_quantiles: Quantiles = 8
    """K, the fractions that rate a choice in training"""
    stratify: bool = True
    """draw each of a set of fractions from its own part of [0, 1], which gives the same mean with less noise"""

    hidden_size: Width = 64
    """units in each dense layer, and in the LSTM"""
    hidden_layers: Annotated[int, Range(0, 16)] = 1
    """dense layers before the fraction enters, after any convolutions"""
    head_layers: Annotated[int, Range(0, 16)] = 1
    """dense layers after it, which run once for each fraction"""
    dueling: bool = True
    """give all choices one output for their common level, so that small differences between them are not lost in it"""
    fit_level: bool = True
    """before the first update, start all returns at what the replay's mean reward would add up to, rather than at 0"""
    embedding_size: Annotated[int, Range(1, 1024)] = 16
    """cosines that describe a fraction"""
    learning_rate: Positive = 2e-3
    """Adam's rate"""
    adam_epsilon: Positive = 1e-8
    """Adam's ε"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the second half of the run"""
    kappa: Positive = 1.0
    """the Huber threshold; keep it below the spread of the returns, or the quantiles are drawn towards the mean"""

    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    n_step: Annotated[int, Range(1, 100)] | None = None
    """rewards summed before the target bootstraps; None for 3, or as many steps as a late reward takes"""
    target_network_frequency: PositiveCount = 500
    """env steps between copies to the target network"""
    batch_size: BatchSize = 64
    """transitions in each update, or sequences of --unroll-steps"""
    buffer_size: PositiveCount = 100_000
    """transitions in the replay; a dataset is loaded whole"""
    learning_starts: Count = 1000
    """env steps of uniform actions before the first update"""
    train_frequency: PositiveCount = 8
    """env steps between rounds of updates"""
    gradient_steps: PositiveCount = 1
    """updates in each round"""

    prioritised: bool = False
    """replay a transition more often the larger its last loss was"""
    priority_exponent: Share = 0.6
    """a priority is that loss to this power"""
    importance_exponent: Share = 0.4
    """how much of the resulting bias the loss weights undo at step 0; it rises to 1 at the end of the run"""

    recurrent: bool = False
    """give the network a memory, an LSTM, for tasks that one observation does not describe"""
    unroll_steps: Annotated[int, Range(1, 1000)] | None = None
    """consecutive transitions trained together, as far as a gradient reaches back; by default 8 if recurrent, else 1"""
    burn_in_steps: Annotated[int, Range(0, 1000)] | None = None
    """transitions before those that only warm the memory; by default 4 if recurrent, else 0"""

    start_e: Share = 1.0
    """ε, the share of steps that take a uniform action, at step 0"""
    end_e: Share = 0.05
    """its final value"""
    exploration_fraction: Share = 0.2
    """share of the run over which it falls"""
    hold_probability: Share = 0.0
    """chance that an exploring step repeats the last choice instead, which builds up motion that jitter would cancel"""
    eval_e: Share = 0.0
    """ε in validation and evaluation; a little keeps an Atari game from stalling"""

    def derived(self) -> dict[str, Any]:
        kappa = NEUTRAL_KAPPA.get(self.env_id.rpartition(":")[2])
        return {"kappa": kappa} if kappa and (self.preset, self.risk_measure) == ("default", "neutral") else {}


def sequence_steps(args: Args) -> tuple[int, int]:
    """W and U: the transitions of a replayed sequence that warm the memory, and those that are trained."""
    burn_in, unroll = (4, 8) if args.recurrent else (0, 1)
    return burn_in if args.burn_in_steps is None else args.burn_in_steps, args.unroll_steps or unroll


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    if task.actions.num_parameters:
        raise UsageError(
            f"IQN needs discrete actions, but those of {args.env_id} have continuous parameters: "
            f"{task.actions.space!s:.200}. Use ppo.py or ddpg.py, or cut them into steps with "
            "wrappers.actions.GridAction."
        )
    if args.dataset == "":
        raise UsageError("--dataset is empty. Name a run's folder or a Minari dataset.")
    if args.risk_eta is not None:
        if args.risk_measure == "neutral":
            raise UsageError("--risk-eta does nothing without a --risk-measure. Choose cvar, wang, cpw or pow.")
        # Below about 0.28, CPW's β is no longer increasing.
        limits = {"cvar": Range(0, 1, exclude_low=True), "cpw": Range(0.28, 100)}.get(args.risk_measure, Range())
        if args.risk_eta not in limits:
            raise UsageError(f"For {args.risk_measure}, --risk-eta must be {limits}, but is {args.risk_eta}.")
    fractions = args.num_quantiles + args.num_target_quantiles + args.num_action_quantiles
    widest = max(task.actions.num_choices, args.hidden_size, args.embedding_size, args.num_target_quantiles)
    if (numbers := args.batch_size * sequence_steps(args)[1] * fractions * widest) > 2**28:
        raise UsageError(
            f"One layer of an update would hold {numbers:,} numbers, and the limit is {2**28:,}. Lower --batch-size, "
            "--unroll-steps or the numbers of quantiles."
        )


# Networks. B is the batch, L a number of consecutive steps, M a number of fractions and A the number of choices.

State = tuple[list[Tensor], Tensor]  # any images, and the scaled vector of all other readings


class QuantileNetwork(nn.Module):
    """Z(s, τ) = head(ψ(s) ⊙ φ(τ)), equation 4 of the paper. If recurrent, an LSTM is the last layer of ψ.

    A memory [B, memory_size] is the LSTM's output and then its cell. Without an LSTM it is empty.
    """

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        torsos = [image_torso(*shape) for shape in task.image_shapes]
        self.torsos = nn.ModuleList(torso for torso, _ in torsos)
        size = sum(size for _, size in torsos) + task.vector_size
        self.hidden, size = dense_layers(size, args.hidden_size, args.hidden_layers)
        self.lstm = nn.LSTMCell(size, args.hidden_size) if args.recurrent else None
        size, self.memory_size = (args.hidden_size, 2 * args.hidden_size) if args.recurrent else (size, 0)
        self.frequencies = nn.Buffer(math.pi * torch.arange(1, args.embedding_size + 1), persistent=False)
        self.embedding = nn.Linear(args.embedding_size, size)
        self.head, size = dense_layers(size, args.hidden_size, args.head_layers)
        self.output = nn.Linear(size, task.actions.num_choices)
        self.level = nn.Linear(size, 1) if args.dueling else None

    def encode(self, state: State) -> Tensor:
        """The layers of ψ that have no memory: convolutions for each image, then dense ones on those and the vector."""
        images, x = state
        if images:
            x = torch.cat([*(torso(image) for torso, image in zip(self.torsos, images, strict=True)), x], dim=1)
        for layer in self.hidden:
            x = layer.forward(x).relu_()  # calling a module costs as much as a small layer's product
        return x

    def features(self, state: State, memory: Tensor) -> tuple[Tensor, Tensor]:
        """ψ of states [B, ...], and the memory after them."""
        if self.lstm is None:
            return self.encode(state), memory
        output, cell = memory.chunk(2, dim=1)
        output, cell = self.lstm.forward(self.encode(state), (output, cell))
        return output, torch.cat([output, cell], dim=1)

    def unroll(self, states: State, memory: Tensor, kept: Tensor) -> Tensor:
        """The memory after each of L × B consecutive states. Where `kept` [L, B] is 0, it is cleared first."""
        assert self.lstm is not None
        inputs = self.encode(states).unflatten(0, kept.shape)
        (output, cell), outputs, cells = memory.chunk(2, dim=1), [], []
        for x, keep in zip(inputs, kept[:, :, None], strict=True):
            output, cell = self.lstm.forward(x, (output * keep, cell * keep))
            outputs.append(output)
            cells.append(cell)
        return torch.cat([torch.stack(outputs), torch.stack(cells)], dim=2)

    def quantiles(self, features: Tensor, fractions: Tensor) -> Tensor:
        """Returns [B, M, A] at fractions [B, M], or [1, M] if all states share them."""
        x = features[:, None] * self.embedding.forward((fractions[:, :, None] * self.frequencies).cos_()).relu()
        for layer in self.head:
            x = layer.forward(x).relu()
        returns = self.output.forward(x)
        if self.level is None:
            return returns
        return returns + (self.level.forward(x) - returns.mean(dim=2, keepdim=True))  # Wang et al. (2016)


def dense_layers(size: int, width: int, count: int) -> tuple[nn.ModuleList, int]:
    sizes = [size, *[width] * count]
    return nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes)), sizes[-1]


def image_torso(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Convolutions and how many features they give: Mnih et al.'s where the image is large enough, else MinAtar's."""
    shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(height, width) >= 36 else [(16, 3, 1)]
    torso = nn.Sequential()
    for filters, kernel, stride in shapes:
        torso.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return torso.append(nn.Flatten()), channels * height * width


class Agent(nn.Module):
    """All that is needed to act."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, self.args, self.network = task, args, QuantileNetwork(task, args)
        self.scale = ObservationScaler(task, args.observation_scaling)
        may_centre = args.gamma != 1 and not args.discount_by_duration
        self.scale_reward = RewardScaler(0, args.scale_rewards, may_centre=may_centre, undoable=True)

    def state(self, observation: Tensor) -> State:
        """What the networks read of observations [B, S] or [L, B, S], as one batch."""
        return self.scale.split(observation.flatten(0, -2))

    def fractions(self, rows: int, count: int, device: torch.device) -> Tensor:
        """Fresh fractions [rows, count]. One taken at random from a row is uniform on [0, 1]."""
        draws = torch.rand(rows, count, device=device)
        return (torch.arange(count, device=device) + draws) / count if self.args.stratify else draws

    def action_fractions(self, count: int, device: torch.device) -> Tensor:
        """For each of `count` states, fresh fractions to rate its choices by."""
        fractions = self.fractions(count, self.args.num_action_quantiles, device)
        return distort(fractions, self.args.risk_measure, self.args.risk_eta)

    @torch.inference_mode()
    def quantiles(self, observation: Tensor, memory: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [B, M, A], which are −inf for a choice that is not allowed, and the memory after the observation."""
        features, memory = self.network.features(self.state(observation), memory)
        allowed = self.task.allowed(observation[:, None])
        return only_allowed(self.network.quantiles(features, fractions), allowed), memory

    def best_choice(self, observation: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The greedy choices of training, equation 5, and the memory after the observation."""
        quantiles, memory = self.quantiles(
            observation, memory, self.action_fractions(len(observation), observation.device)
        )
        return quantiles.mean(dim=1).argmax(dim=1), memory


class Policy:
    """Acting outside training, with a memory of its own. It is greedy but for a share `epsilon` of uniform choices."""

    def __init__(self, agent: Agent, epsilon: float = 0.0) -> None:
        self.agent, self.epsilon, args = agent, epsilon, agent.args
        count = max(args.num_action_quantiles, args.embedding_size)  # enough to follow the fastest cosine
        fractions = even_fractions(count).to(agent.network.frequencies.device)
        self.fractions = distort(fractions, args.risk_measure, args.risk_eta)
        self.memory = fractions.new_zeros(1, agent.network.memory_size)

    def reset(self, ended: Tensor) -> None:
        self.memory = torch.where(ended[:, None], 0, self.memory if len(ended) == len(self.memory) else self.memory[:1])

    def quantiles(self, observation: Tensor, fractions: Tensor) -> Tensor:
        quantiles, self.memory = self.agent.quantiles(observation, self.memory, fractions)
        return quantiles

    def __call__(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Choices. They have no parameters."""
        values = self.quantiles(observation, self.fractions).mean(dim=1)
        if self.epsilon:
            uniform = only_allowed(torch.rand_like(values), self.agent.task.allowed(observation))
            values = torch.where(torch.rand_like(values[:, :1]) < self.epsilon, uniform, values)
        return values.argmax(dim=1), values[:, :0]


# Losses and targets


def only_allowed(values: Tensor, allowed: Tensor | None) -> Tensor:
    return values if allowed is None else torch.where(allowed, values, -torch.inf)


def even_fractions(count: int) -> Tensor:
    """The middles of `count` equal parts of [0, 1], as [1, count]."""
    return (torch.arange(count)[None] + 0.5) / count


def distort(fractions: Tensor, measure: str, eta: float | None) -> Tensor:
    """β(τ), section 3.1 of the paper. Where it lies below τ, bad outcomes count for more."""
    eta = USUAL_ETA[measure] if eta is None else eta
    match measure:
        case "cvar":  # the mean of the worst share η
            return eta * fractions
        case "wang":
            return torch.special.ndtr(torch.special.ndtri(fractions) + eta)
        case "cpw":
            return fractions**eta / (fractions**eta + (1 - fractions) ** eta) ** (1 / eta)
        case "pow":
            return fractions ** (1 / (1 + eta)) if eta >= 0 else 1 - (1 - fractions) ** (1 / (1 - eta))
    return fractions


def n_step_return(reward: Tensor, discount: Tensor, continues: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """From consecutive transitions [U + n − 1, B], for each of the first U: the discounted sum of up to n rewards, the
    weight of the value after them, and how many transitions further on the last of them is."""
    reward, discount, continues = (each.unfold(0, n, 1) for each in (reward, discount, continues))  # [U, B, n]
    counted = F.pad(continues[..., :-1], (1, 0), value=True).cumprod(dim=2)
    weights = torch.where(counted > 0, discount, 1.0).cumprod(dim=2)
    total = (reward * counted * F.pad(weights[..., :-1], (1, 0), value=1.0)).sum(dim=2)
    return total, weights[..., -1], counted.sum(dim=2) - 1


def quantile_loss(quantiles: Tensor, fractions: Tensor, targets: Tensor, kappa: float) -> Tensor:
    """Equation 3 for each row: a sum over its quantiles [B, N] at these fractions, and a mean over targets [B, N′]."""
    quantiles, targets = torch.broadcast_tensors(quantiles[:, :, None], targets[:, None])
    weights = torch.where(targets < quantiles, 1 - fractions[:, :, None], fractions[:, :, None])
    huber = F.smooth_l1_loss(quantiles, targets, reduction="none", beta=kappa)  # already divided by κ
    return (weights * huber).sum(dim=(1, 2)) / targets.shape[2]


def epsilon_at(args: Args, global_step: int) -> float:
    decayed = min(global_step / max(args.exploration_fraction * args.total_timesteps, 1), 1)
    return args.start_e + decayed * (args.end_e - args.start_e)


class Learner:
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it.

    It reads windows of W + U + n − 1 consecutive transitions: W to warm the memory, U to train, and the rest for the
    last targets. Plain IQN has W = 0 and U = 1. The windows' U × B trained transitions are the rows of the loss.
    """

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        self.args, self.agent = args, agent.to(device)
        self.burn_in, self.unroll = sequence_steps(args)
        self.trained = slice(self.burn_in, self.burn_in + self.unroll)
        self.target_network = copy.deepcopy(agent.network).requires_grad_(False)
        self.online: list[Tensor] = [*agent.network.parameters()]
        self.targets: list[Tensor] = [*self.target_network.parameters()]
        # A few fractions would miss a tail of one in a thousand. Sharing keeps its mean, but would hide its risk.
        # It would also pass on what --reward-min and --reward-max cut off, as those act on sampled rewards.
        share = args.scale_rewards and (args.risk_measure, args.reward_min, args.reward_max) == ("neutral", None, None)
        self.replay = (
            read_dataset(args.dataset, agent.task, device)
            if args.dataset
            else Replay(agent.task, args.buffer_size, args.num_envs, device, agent.network.memory_size, share)
        )
        self.priorities = Priorities(self.replay, device) if args.prioritised else None
        self.importance_exponent = torch.tensor(args.importance_exponent, device=device)  # a CUDA graph sees it change
        self.optimiser = adam(agent.parameters(), args.learning_rate)
        self.optimiser.param_groups[0]["eps"] = args.adam_epsilon

    @property
    def n_step(self) -> int:
        return self.args.n_step or max(self.agent.task.reward_delay, 3)

    def parts(self) -> dict[str, Any]:
        """What a checkpoint holds beside the agent. A dataset is read again instead."""
        parts: dict[str, Any] = {"target_network": self.target_network, "optimiser": self.optimiser}
        parts |= {"dataset": Fingerprint(self.replay)} if self.args.dataset else {"replay": self.replay}
        return parts | {"priorities": self.priorities} if self.priorities else parts

    def reward_and_discount(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each transition's training reward, and the weight of what follows it."""
        args, reward = self.args, batch.reward
        if args.reward_min is not None or args.reward_max is not None:  # for a dataset's, which `run.step` never saw
            reward = reward.clamp(args.reward_min, args.reward_max)
        gamma = gamma_for(self.agent.task, args.gamma)
        discount = (1 - batch.terminated) * (gamma**batch.duration if args.discount_by_duration else gamma)
        return self.agent.scale_reward(reward, batch.terminated), discount

    @torch.no_grad()
    def fit_level(self) -> None:
        """Set the output bias to the value of a typical state.

        ReLU layers would fit that level with a function that grows with distance from the usual states. Under
        penalties they would then rate every new state as worse, and the agent would keep still.
        """
        batch = self.replay.sample(min(len(self.replay), 1024))
        reward, discount = self.reward_and_discount(batch)
        level = reward.mean() / (1 - discount.mean()).clamp(min=1e-3)
        for network in self.agent.network, self.target_network:
            (network.level or network.output).bias.fill_(level)

    def first_memory(self, window: Batch) -> Tensor:
        """The memory that the agent had at the start of each window. A dataset has none of this network's."""
        stored = window.extra[0]
        return stored.new_zeros(len(stored), self.agent.network.memory_size) if self.args.dataset else stored

    def kept(self, window: Batch) -> Tensor:
        """[L, B]: 1 where the memory goes on into a transition, and 0 where a new episode clears it."""
        return F.pad(window.continues[:-1].float(), (0, 0, 1, 0), value=1.0)

    def features(self, window: Batch) -> Tensor:
        """The online network's ψ of the trained transitions, [U × B, size]."""
        network, burn_in, trained = self.agent.network, self.burn_in, self.trained
        state = self.agent.state(window.observation[trained])
        if not self.args.recurrent:
            return network.encode(state)
        memory, kept = self.first_memory(window), self.kept(window)
        if burn_in:
            with torch.no_grad():
                memory = network.unroll(self.agent.state(window.observation[:burn_in]), memory, kept[:burn_in])[-1]
        return network.unroll(state, memory, kept[trained]).flatten(0, 1).chunk(2, dim=1)[0]

    @torch.no_grad()
    def target(self, window: Batch, held: Tensor) -> Tensor:
        """n rewards, then the target network's quantiles of the choice that it rates best: [U × B, N′]."""
        args, agent, network = self.args, self.agent, self.target_network
        reward, discount = self.reward_and_discount(window)
        reward, discount, continues = (each[self.burn_in :] for each in (reward, discount, window.continues))
        reward, discount, further = n_step_return(reward, discount, continues, self.n_step)

        # Where each sum ends, among the L × B transitions.
        places = torch.arange(held.numel(), device=held.device).view_as(held)
        last = (places[self.trained] + held.shape[1] * further).flatten()
        observation = window.next_observation.flatten(0, 1).index_select(0, last)
        memory = self.first_memory(window)
        if args.recurrent:
            memories = network.unroll(agent.state(window.observation), memory, self.kept(window))
            memory = memories.flatten(0, 1).index_select(0, last)
        features, _ = network.features(agent.state(observation), memory)

        # Risk distorts the fractions that pick the choice, and never those that value it.
        picking = agent.action_fractions(len(last), last.device)
        fractions = torch.cat([picking, agent.fractions(len(last), args.num_target_quantiles, last.device)], dim=1)
        ratings, quantiles = network.quantiles(features, fractions).tensor_split([picking.shape[1]], dim=1)
        choice = only_allowed(ratings.mean(dim=1), agent.task.allowed(observation)).argmax(dim=1)
        return reward.view(-1, 1) + discount.reshape(-1, 1) * of_choice(quantiles, choice)

    def losses(self, window: Batch, held: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of each trained transition [U, B], which is 0 past the newest, and the quantiles behind it."""
        args = self.args
        features, choice = self.features(window), window.choice[self.trained].flatten()
        fractions = self.agent.fractions(len(features), args.num_quantiles, features.device)
        quantiles = of_choice(self.agent.network.quantiles(features, fractions), choice)
        factor = self.agent.scale_reward.factor  # κ is in the task's own units
        losses = factor * quantile_loss(quantiles / factor, fractions, self.target(window, held) / factor, args.kappa)
        return losses.view(self.unroll, -1) * held[self.trained], quantiles

    def update(self) -> dict[str, Tensor]:
        """One step on the quantile loss."""
        args, priorities = self.args, self.priorities
        rows, relative = priorities.draw(args.batch_size) if priorities else (self.replay.draw(args.batch_size), None)
        window, held = self.replay.window(rows, self.burn_in, self.unroll + self.n_step - 2)
        losses, quantiles = self.losses(window, held)
        if priorities and relative is not None:  # Schaul et al. (2016)
            errors = losses.detach().sum(dim=0) / held[self.trained].sum(dim=0)
            priorities.set(rows, (errors + 1e-8) ** args.priority_exponent)
            losses = losses * relative**-self.importance_exponent
        loss = losses.sum() / args.batch_size
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"losses/q_loss": loss.detach(), "losses/q_values": quantiles.detach().mean()}

    @torch.no_grad()
    def copy_to_target(self) -> None:
        for target, online in zip(self.targets, self.online, strict=True):
            target.copy_(online)


def of_choice(quantiles: Tensor, choice: Tensor) -> Tensor:
    """From quantiles [B, M, A], those of each row's choice: [B, M]."""
    return quantiles.gather(2, choice[:, None, None].expand(-1, quantiles.shape[1], 1)).squeeze(2)


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    If the run was recurrent, call its `reset()` before each episode.
    """
    agent = load_agent(run_dir, Args, Agent, sample)
    return agent.task.user_policy(Policy(agent))


def load_quantiles(run_dir: str | Path, count: int = 100) -> Callable[..., np.ndarray]:
    """The same, to each joint choice's returns at the fractions (i + ½) / count: [A, count], or −inf if forbidden."""
    if count < 1:
        raise UsageError(f"count is {count}. Ask for at least one quantile.")
    policy, fractions = Policy(load_agent(run_dir, Args, Agent)), even_fractions(count)
    gamma = gamma_for(policy.agent.task, policy.agent.args.gamma)

    def quantiles(observation: Any, info: Any = None) -> np.ndarray:
        returns = policy.quantiles(policy.agent.task.user_observation(observation, info), fractions)[0]
        return policy.agent.scale_reward.undo(returns, gamma).numpy().T

    vars(quantiles)["reset"] = lambda: policy.reset(torch.ones(1, dtype=torch.bool))
    return quantiles


def follow_schedules(run: Run, learner: Learner, args: Args) -> None:
    progress = run.global_step / args.total_timesteps
    learner.agent.scale_reward.soften(args.fade_penalties * np.interp(progress, [0.3, 0.6], [1, 0]))
    rate = args.learning_rate * (min(2 - 2 * progress, 1) if args.anneal_lr else 1)
    rate *= run.ease_in(0 if args.dataset else args.learning_starts)
    set_learning_rate(learner.optimiser, rate)
    run.log({"charts/learning_rate": rate})
    if args.prioritised:
        exponent = args.importance_exponent + progress * (1 - args.importance_exponent)
        learner.importance_exponent.fill_(exponent)
        run.log({"charts/importance_exponent": exponent})


def exploring_choices(run: Run, last: np.ndarray, hold_probability: float, random: np.random.Generator) -> np.ndarray:
    """Uniform choices, but for some copies that keep their last one. That is -1 at the start of an episode."""
    uniform = run.envs.random_actions()[0]
    if not hold_probability:
        return uniform
    held = (random.random(len(last)) < hold_probability) & (last >= 0)
    if (allowed := run.task.allowed(torch.as_tensor(run.envs.observation))) is not None:
        held &= allowed.numpy()[np.arange(len(last)), last]
    return np.where(held, last, uniform)


def learn(run: Run, learner: Learner, args: Args) -> None:
    agent, policy = learner.agent, Policy(learner.agent, args.eval_e)
    best_choice, update = graphed(agent.best_choice, run.device), graphed(learner.update, run.device)
    random = np.random.default_rng([args.seed, run.global_step])
    no_parameters, last = np.empty((args.num_envs, 0), np.float32), np.full(args.num_envs, -1)
    memory = np.zeros((args.num_envs, agent.network.memory_size), np.float32)

    while run.running():
        follow_schedules(run, learner, args)
        warming_up = run.global_step < args.learning_starts and not args.init_from
        epsilon = 1.0 if warming_up else epsilon_at(args, run.global_step)
        run.log({"charts/epsilon": epsilon})

        agent.scale.observe(observation := run.observation)
        exploring = random.random(args.num_envs) < epsilon
        count = np.count_nonzero(exploring)  # with few copies, only one kind of action is usually needed
        choice = exploring_choices(run, last, args.hold_probability, random) if count else last
        next_memory = memory
        if count < args.num_envs or args.recurrent:  # a memory must see every step
            outputs = best_choice(observation, torch.as_tensor(memory, device=run.device))
            best, next_memory = (each.cpu().numpy() for each in outputs)
            choice = np.where(exploring, choice, best)
        step = run.step(choice, no_parameters)
        last = np.where(step.terminated | step.truncated, -1, choice)
        agent.scale_reward.observe(step)
        learner.replay.add(step, memory)
        memory = next_memory * ~(step.terminated | step.truncated)[:, None]
        if learner.priorities:
            learner.priorities.refresh()

        for _ in range(args.gradient_steps * run.passed(args.train_frequency, args.learning_starts)):
            if args.fit_level and not (run.updates or args.init_from):
                learner.fit_level()
            run.updates += 1
            run.log(update())
        if run.passed(args.target_network_frequency):
            learner.copy_to_target()
        run.validate(policy)


def learn_offline(run: Run, learner: Learner, args: Args) -> None:
    """Each step is one update. The environment serves only to score the policy."""
    agent, policy = learner.agent, Policy(learner.agent, args.eval_e)
    update = graphed(learner.update, run.device)
    if not run.global_step:
        for batch in learner.replay.batches(4096):
            agent.scale.observe(batch.observation)
    if args.fit_level and not (run.updates or args.init_from):
        learner.fit_level()

    while run.running():
        follow_schedules(run, learner, args)
        run.advance(1)
        run.updates += 1
        run.log(update())
        if run.passed(args.target_network_frequency):
            learner.copy_to_target()
        run.validate(policy)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        check_settings(args, run.task)
        agent = Agent(run.task, args).to(run.device)
        if args.evaluate:  # this needs no replay, and no dataset
            run.start(agent=agent)
        else:
            learner = Learner(agent, args, run.device)
            run.start(agent=agent, **learner.parts())
            (learn_offline if args.dataset else learn)(run, learner, args)
        run.note(*agent.scale_reward.summary())
        return run.finish(Policy(agent, args.eval_e))


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
