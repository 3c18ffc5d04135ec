"""PPO for discrete, continuous and hybrid actions.

The policy first makes its choices, with a categorical head for each, and then draws the parameters of what it chose
from a Gaussian. No other parameters are computed, so none enter the loss. After each rollout it climbs the advantages
for a few epochs, and gains nothing by moving an action's probability far from what it was.

Schulman et al., "Proximal Policy Optimization Algorithms", 2017, https://arxiv.org/abs/1707.06347
Fan et al., "Hybrid Actor-Critic Reinforcement Learning in Parameterized Action Space", IJCAI 2019,
https://arxiv.org/abs/1903.01344

    python algos/ppo.py --env-id Platform-v0

ppo_paper.py is the published method alone, and docs/ppo.md lists what this script adds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers.nested import MultiCategorical, Neighbours
from wrappers.training import (
    Advice,
    BatchWeight,
    Finite,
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
    Teacher,
    Width,
    adam,
    command_line,
    gamma_for,
    graphed,
    in_chunks,
    load_agent,
    minibatches,
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "train"]

# The defaults of Args are the general preset. The others list what they change, for the env ids that match each key.
# fmt: off
QUICK = {  # for small tasks, which these presets solve in seconds
    "total_timesteps": 100_000, "num_envs": 16, "num_steps": 32, "num_minibatches": 2, "update_epochs": 8,
    "observation_scaling": "standardise", "initial_log_std": -0.5, "mixture_components": 1, "learning_rate": 2e-3,
    "gamma": 0.99, "gae_lambda": 0.9, "advantage_memory": 1, "parameter_ent_coef": None,
    "target_entropy": 0.0, "greedy_share": 0.0, "group_size": 1, "log_frequency": 1000,
}
CLASSIC = QUICK | {
    "total_timesteps": 200_000, "num_envs": 32, "num_minibatches": 4, "update_epochs": 6, "eval_frequency": 50_000,
}
GOAL = QUICK | {  # a lost ball is penalised, so without reward_min the agent learns to lose it cheaply
    "total_timesteps": 1_500_000, "reward_min": 0.0, "num_envs": 1024, "num_steps": 8, "num_minibatches": 8,
    "update_epochs": 2, "hidden_size": 128, "activation": "relu", "gamma": 0.999, "gae_lambda": 0.8, "norm_adv": False,
    "mixture_components": 12, "initial_log_std": 0.0, "ent_coef": 0.03, "parameter_ent_coef": 0.08,
    "log_frequency": 2**14, "eval_frequency": 2**17, "validation_episodes": 500, "eval_episodes": 1000,
}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "Platform-v0": QUICK | {
            "total_timesteps": 1_000_000, "num_envs": 192, "num_steps": 4, "num_minibatches": 2, "update_epochs": 3,
            "observation_scaling": "bounds", "scale_rewards": False, "hidden_size": 48, "activation": "relu",
            "initial_log_std": -0.8, "learning_rate": 9.5e-3, "max_grad_norm": 0.13, "gamma": 0.975, "gae_lambda": 0.92,
            "norm_adv": False, "clip_coef": 0.27, "vf_coef": 0.3, "ent_coef": 0.028, "parameter_ent_coef": 0.001,
            "log_frequency": 4096, "eval_frequency": 8192, "validation_episodes": 1000, "stop_return": 0.9995,
            "eval_episodes": 1000,
        },
        "Goal-v0": GOAL | {"total_timesteps": 2_000_000, "mixture_components": 32},
        "HardGoal-v0": GOAL,
        "CartPole-v1": QUICK | {
            "num_envs": 32, "num_steps": 16, "num_minibatches": 1, "learning_rate": 5e-3, "clip_coef": 0.3,
            "scale_rewards": False, "ent_coef": 0.0, "eval_frequency": 5120, "validation_episodes": 16,
            "stop_return": 500.0,
        },
        "InvertedPendulum-v5": QUICK | {
            "eval_frequency": 10_240, "validation_episodes": 8, "stop_return": 1000.0, "eval_episodes": 20,
        },
        "Acrobot-v1": CLASSIC | {
            "total_timesteps": 500_000, "num_envs": 48, "num_minibatches": 3, "learning_rate": 5e-3,
            "gae_lambda": 0.85, "clip_coef": 0.3, "ent_coef": 0.05, "eval_frequency": 125_000,
        },
        "Pendulum-v1": CLASSIC | {"activation": "relu", "gamma": 0.96, "initial_log_std": 0.0},
        "ALE/*": QUICK | {  # the numbers of CleanRL's ppo_atari.py
            "total_timesteps": 10_000_000, "num_envs": 8, "num_steps": 128, "num_minibatches": 4, "update_epochs": 4,
            "scale_rewards": False, "fade_penalties": False, "hidden_size": 512, "learning_rate": 2.5e-4,
            "gae_lambda": 0.95, "clip_coef": 0.1, "eval_frequency": 250_000, "validation_episodes": 8,
            "eval_episodes": 32,
        },
    },
    "general": {},
}
# fmt: on
WARM_START = {"fade_penalties": False, "learning_rate": 2e-3}  # for --init-from and --teacher
TAUGHT = {"update_epochs": 10, "parameter_ent_coef": 0.01, "target_entropy": 0.0, "max_grad_norm": None}  # --teacher
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 5e-4, "high": 2e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "gae_lambda": [0.5, 0.7, 0.8, 0.9, 0.95],
    "update_epochs": [2, 4, 8],
    "parameter_ent_coef": {"low": 1e-3, "high": 0.1, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train PPO. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "ppo"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 50_000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_rewards", "activation", "squash_mean", "ordered_choices")
    takes_images = True
    takes_many_choices = True
    takes_dependent_choices = True
    takes_limits = True
    can_sample_actions = True

    total_timesteps: PositiveCount = 1_000_000
    """env steps summed over all copies"""
    num_envs: Annotated[int, Range(1, 2**16)] = 32
    """copies of the environment that step together"""
    group_size: Annotated[int, Range(1, 64)] = 4
    """environments that share a seed, so that their luck can be taken out of the advantages, for as long as it helps"""
    teacher: str | None = None
    """first copy this rule, a function from an observation to an action, as module:name or path/to/file.py:name"""

    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all; images go to [0, 1]"""
    scale_rewards: bool = True
    """scale training rewards so that values are near 1 in size, and share rare large ones among like steps"""
    fade_penalties: bool = True
    """forgive penalties for 30% of the run, so that giving up gains nothing; they are back in full at 60%"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    hidden_size: Width = 64
    """units in each of the two hidden layers of the actor and the critic, or in the one after an image torso"""
    activation: Literal["tanh", "relu"] = "tanh"
    """what follows those two layers; an image torso always has ReLU"""
    ordered_choices: bool = False
    """let neighbouring values of a choice of 8 or more share what they learn, as amounts or taps can"""
    initial_log_std: Annotated[float, Range(-10, 2)] | None = None
    """log deviation of the parameters at the start, in half-ranges; None for -0.5, or in a mixture nearly its limit"""
    mixture_components: Annotated[int, Range(1, 64)] | None = None
    """Gaussians in each parameter's distribution; None for 8 in hybrid actions of up to 16 parameters, else 1"""
    squash_mean: bool = False
    """keep a single Gaussian's mean within the bounds, with a tanh"""

    num_steps: PositiveCount = 64
    """steps of each copy in a rollout; by default, enough for a 200th of the run, from 256 to 2048 steps in all"""
    num_minibatches: PositiveCount = 4
    """minibatches that a rollout is cut into; each is one update"""
    update_epochs: PositiveCount = 4
    """passes over each rollout"""
    learning_rate: Positive = 6e-3
    """Adam's rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the run"""
    max_grad_norm: Positive | None = 0.5
    """limit of the whole gradient's norm, for advantages of the usual size; rare disasters lift it"""
    target_kl: Positive | None = None
    """skip a rollout's remaining epochs once one has a mean KL divergence above this"""

    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    gae_lambda: Share | None = None
    """0 takes advantages from the critic, 1 from the rewards; None for 0.8, or more as episodes or delays grow"""
    norm_adv: bool = True
    """standardise the advantages within each minibatch"""
    advantage_memory: PositiveCount = 160
    """minibatches that the standard deviation is taken over; with 1, a rare disaster counts too little"""
    clip_coef: Positive = 0.2
    """how far a probability ratio can move from 1 and still gain"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    ent_coef: NonNegative = 0.01
    """weight of the entropy bonus at the start; it falls linearly to 0"""
    parameter_ent_coef: NonNegative | None = 0.05
    """another weight for the parameters' entropy; None for --ent-coef"""
    target_entropy: Share = 0.7
    """raise --ent-coef while the choices have less than this share of their most entropy; it falls to 0 at 70%"""
    greedy_share: Share = 0.25
    """share of the copies that make the likeliest choices in the run's second half, as the final policy will"""

    def derived(self) -> dict[str, Any]:
        rollout_size = min(max(self.total_timesteps // 200, 256), 2048)
        if self.teacher or self.init_from:  # a good policy has more to lose by a noisy update
            rollout_size = max(rollout_size, min(self.total_timesteps // 20, 1024))
        return {
            **(TAUGHT if self.teacher else {}),
            "num_steps": max(rollout_size // self.num_envs, 4),
            "log_frequency": max(self.total_timesteps // 200, 1000),
            "eval_frequency": max(self.total_timesteps // 10, 10_000),
        }


# Networks. B is the batch, C the number of choices made at once, and P the most parameters that an action uses.


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = 2**0.5) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def constant(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    """A tensor that follows its module to the device, and stays out of checkpoints."""
    return nn.Buffer(torch.tensor(values, dtype=dtype), persistent=False)


def look_up(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows], with a quicker backward pass."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class VectorTorso(nn.Module):
    """Two hidden layers for the actor and two for the critic, stacked so that each pair is one batched product."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.inputs = inputs
        width, self.activation = args.hidden_size, torch.tanh_ if args.activation == "tanh" else torch.relu_

        def stacked(fan_in: int) -> tuple[nn.Parameter, nn.Parameter]:
            return nn.Parameter(torch.empty(2, fan_in, width)), nn.Parameter(torch.zeros(2, 1, width))

        (self.weight1, self.bias1), (self.weight2, self.bias2) = stacked(inputs), stacked(width)
        for weight in (*self.weight1.data, *self.weight2.data):
            nn.init.orthogonal_(weight, 2**0.5)

    def actor(self, state: Tensor) -> Tensor:
        x = self.activation(torch.addmm(self.bias1[0], state[:, : self.inputs], self.weight1[0]))
        return self.activation(torch.addmm(self.bias2[0], x, self.weight2[0]))

    def forward(self, state: Tensor) -> tuple[Tensor, ...]:
        """The actor's features and the critic's."""
        x = self.activation(torch.baddbmm(self.bias1, state[:, : self.inputs].expand(2, -1, -1), self.weight1))
        return self.activation(torch.baddbmm(self.bias2, x, self.weight2)).unbind()


def image_torso(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Convolutions and how many features they give: Mnih et al.'s where the image is large enough, else MinAtar's."""
    shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(height, width) >= 36 else [(16, 3, 1)]
    torso = nn.Sequential()
    for filters, kernel, stride in shapes:
        torso.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return torso.append(nn.Flatten()), channels * height * width


class ImageTorso(nn.Module):
    """Convolutions for each image, then a dense layer on their features and the vector. Actor and critic share it."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        torsos = [image_torso(*shape) for shape in task.image_shapes]
        self.task, self.torsos = task, nn.ModuleList(torso for torso, _ in torsos)
        self.dense = nn.Linear(sum(size for _, size in torsos) + task.vector_size, width)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                initialised(layer)

    def actor(self, state: Tensor) -> Tensor:
        images, vector = self.task.split(state)
        features = [torso(image) for torso, image in zip(self.torsos, images, strict=True)]
        return self.dense(torch.cat([*features, vector], dim=1)).relu_()

    def forward(self, state: Tensor) -> tuple[Tensor, ...]:
        return (self.actor(state),) * 2


class ChoiceHead(nn.Module):
    """A categorical distribution for each choice, so that 20 switches cost 40 logits and not 2²⁰.

    Under a mask with an axis for each choice, each is drawn from the values that the earlier ones leave it.
    """

    def __init__(self, task: Task, width: int, ordered: bool) -> None:
        super().__init__()
        self.task, self.layer = task, initialised(nn.Linear(width, sum(task.actions.choice_sizes)), gain=0.01)
        self.blur = Neighbours(task.actions.choice_sizes) if ordered else nn.Identity()
        self.categoricals = MultiCategorical(task.actions.choice_sizes, joint_mask=task.masked and task.joint)

    def choose(self, features: Tensor, state: Tensor, sample: bool, sharpness: Tensor | None = None) -> Tensor:
        """Choices [B, C]: drawn, or else the likeliest. `sharpness` [B, 1] multiplies the logits."""
        logits = self.blur(self.layer(features))
        logits = logits if sharpness is None else logits * sharpness
        pick = self.categoricals.sample if sample else self.categoricals.mode
        return self.task.choose_in_turn(partial(pick, logits), state)

    def randomness(self, features: Tensor, allowed: Tensor | None) -> Tensor:
        """The entropy of the choices, as a share of the most that the masks leave possible."""
        logits = self.blur(self.layer(features))
        own, uniform = (self.categoricals.log_probs(each, allowed) for each in (logits, 0 * logits))
        return (own.exp() * own).sum() / (uniform.exp() * uniform).sum()

    def score(self, features: Tensor, state: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each choice [B, C], and the entropy of them all [B]."""
        log_probs = self.categoricals.log_probs(self.blur(self.layer(features)), self.task.allowed(state, choices))
        return log_probs.gather(1, self.categoricals.places(choices)), -(log_probs.exp() * log_probs).sum(dim=1)


class OwnedParameters(nn.Module):
    """The parameters that belong to a choice. Each has a row of weights for each value of that choice."""

    def __init__(self, slots: ParameterSlots, width: int, outputs: int, log_std: Tensor) -> None:
        super().__init__()
        self.slots, rows = slots, slots.num_owned_rows
        self.weight = nn.Parameter(0.01 * F.normalize(torch.randn(rows, outputs, width), dim=2))
        self.bias = nn.Parameter(torch.zeros(rows, outputs))
        self.log_std = nn.Parameter(log_std.repeat(rows, 1))
        # Multiplying all rows is quicker than copying out the chosen ones, where those are a good part of many outputs.
        self.all_rows = (outputs > 1 or slots.num_owned >= 8) and rows <= 16 * slots.num_owned

    def forward(self, features: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.slots.rows(choices)[:, : self.slots.num_owned]
        if self.all_rows:
            outputs = F.linear(features, self.weight.flatten(0, 1), self.bias.flatten()).unflatten(1, self.bias.shape)
            outputs = outputs.gather(1, rows.unsqueeze(2).expand(-1, -1, outputs.shape[2]))
        else:
            outputs = (look_up(self.weight, rows) * features[:, None, None]).sum(dim=3) + look_up(self.bias, rows)
        return outputs, look_up(self.log_std, rows)


class SharedParameters(nn.Module):
    """The parameters that every action has. Their best values may depend on the choices.

    So the choice shifts them. Many choices would need choices × parameters shifts, and so scale and shift the features
    instead (FiLM: Perez et al., arXiv 1709.07871).
    """

    def __init__(self, task: Task, width: int, outputs: int, log_std: Tensor) -> None:
        super().__init__()
        count, sizes, self.joint = len(task.actions.shared_slots), task.actions.choice_sizes, task.joint
        self.layer = initialised(nn.Linear(width, count * outputs), gain=0.01)
        self.log_std = nn.Parameter(log_std.repeat(count, 1))
        self.first_rows = constant(np.cumsum([0, *sizes])[:-1])
        self.shift = nn.Parameter(torch.zeros(sum(sizes), count * outputs if self.joint else 2 * width))

    def forward(self, features: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        rows = choices + self.first_rows
        if self.joint:
            outputs = self.layer(features)
            if choices.shape[1]:
                outputs = outputs + look_up(self.shift, rows).sum(dim=1)
        else:
            one_hot = features.new_zeros(len(rows), len(self.shift)).scatter_(1, rows, rows.shape[1] ** -0.5)
            gain, shift = (one_hot @ self.shift).chunk(2, dim=1)
            outputs = self.layer((1 + gain) * features + shift)
        return outputs.unflatten(1, (len(self.log_std), -1)), self.log_std.expand(len(features), -1, -1)


class ParameterHead(nn.Module):
    """A distribution for each of the chosen action's P parameters: those that its choices own, then shared ones.

    It is a Gaussian, or a mixture of M that lie side by side. A mixture can try distant values at once, and can jump
    from one to another between neighbouring states, where one Gaussian's mean would pass through all that lie between.
    """

    def __init__(self, task: Task, width: int, args: Args) -> None:
        super().__init__()
        self.args, self.joint, self.slots = args, task.joint, ParameterSlots(task.actions)
        suits_mixture = task.actions.choice_sizes and task.actions.num_parameters <= 16 and not args.squash_mean
        self.count = count = args.mixture_components or (8 if suits_mixture else 1)
        centres = (2 * np.arange(count) + 1) / count - 1
        self.centres = constant(centres, torch.float32)
        self.parabola = constant(2 * np.stack([centres, centres**2]), torch.float32)
        # A mean for each Gaussian. A mixture adds a logit for each, and a slope and a curvature for them all.
        outputs = 1 if count == 1 else 2 * count + 2
        usual = -0.5 if count == 1 else 1.0  # wide enough to leave no gaps between a mixture's Gaussians
        sizes = width, outputs, torch.full((count,), usual if args.initial_log_std is None else args.initial_log_std)
        self.owned = OwnedParameters(self.slots, *sizes) if self.slots.num_owned else None
        self.shared = SharedParameters(task, *sizes) if len(task.actions.shared_slots) else None

    def gaussians(self, features: Tensor, choices: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Means, log deviations and in a mixture log weights, [B, P, M], given the choices [B, C]."""
        parts = [part(features, choices) for part in (self.owned, self.shared) if part]
        outputs, log_std = parts[0] if len(parts) == 1 else (torch.cat(pair, 1) for pair in zip(*parts, strict=True))
        if (count := self.count) == 1:
            return outputs.tanh() if self.args.squash_mean else outputs, log_std, None
        # Each keeps to its own part of the range. Left free, they would collect the entropy bonus by crowding together.
        offset, logits, tilt = outputs.tensor_split([count, 2 * count], dim=2)
        mean = torch.add(self.centres, offset.tanh(), alpha=1.5 / count)
        logits = logits + tilt @ self.parabola  # so that what one Gaussian learns reaches its neighbours
        return mean, F.logsigmoid(log_std) - math.log(count), logits.log_softmax(dim=2)

    def choose(self, features: Tensor, choices: Tensor, sample: bool) -> Tensor:
        """Parameters [B, P]: drawn, or else the heaviest Gaussian's mean. They are clipped only for the task."""
        mean, log_std, log_weight = self.gaussians(features, choices)
        values = torch.addcmul(mean, log_std.exp(), torch.randn_like(mean)) if sample else mean
        if log_weight is not None:
            if sample:  # with Gumbel noise added, each logit is the largest as often as the softmax says
                log_weight = log_weight - torch.rand_like(log_weight).clamp_(min=1e-30).log_().neg_().log_()
            values = values.gather(2, log_weight.argmax(dim=2, keepdim=True))
        return values.squeeze(2)

    def score(self, features: Tensor, choices: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density of the parameters that each action uses, and their entropy [B].

        The first is [B, 1], or [B, P] beside many choices: one ratio for all units' parameters would always be clipped.
        """
        mean, log_std, log_weight = self.gaussians(features, choices)
        z, entropy = (parameters.unsqueeze(2) - mean) / log_std.exp(), log_std + math.log(2 * math.pi * math.e) / 2
        log_density = torch.addcmul(0.5 - entropy, z, z, value=-0.5)
        if log_weight is not None:  # the entropy is an upper bound, which is exact where the Gaussians do not overlap
            log_density = (log_density + log_weight).logsumexp(dim=2, keepdim=True)
            entropy = (log_weight.exp() * (entropy - log_weight)).sum(dim=2, keepdim=True)
        if self.owned:
            used = (self.slots(choices) >= 0).unsqueeze(2)
            log_density, entropy = log_density * used, entropy * used
        return log_density.sum(dim=1 if self.joint else 2), entropy.sum(dim=(1, 2))


class Agent(nn.Module):
    """The actor and the critic. A task without choices, or without parameters, has no head for them."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, layout, width = task, task.actions, args.hidden_size
        self.scale = ObservationScaler(task, "none" if task.image_shape else args.observation_scaling)  # keeps bytes
        self.torso = ImageTorso(task, width) if task.image_shapes else VectorTorso(task.state_size, args)
        self.choice_head = ChoiceHead(task, width, args.ordered_choices) if layout.choice_sizes else None
        self.parameter_head = ParameterHead(task, width, args) if layout.num_parameters else None
        self.value_head = initialised(nn.Linear(width, 1), gain=1)

    def value(self, state: Tensor) -> Tensor:
        return self.value_head(self.torso(state)[1]).squeeze(1)

    def choose(self, state: Tensor, sample: bool, sharpness: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Choices [B, C] and their parameters [B, P]."""
        features, none = self.torso.actor(state), torch.empty(len(state), 0, device=state.device)
        choices = self.choice_head.choose(features, state, sample, sharpness) if self.choice_head else none.long()
        return choices, self.parameter_head.choose(features, choices, sample) if self.parameter_head else none

    def score(self, state: Tensor, choices: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Log-probabilities, of each choice and then of the parameters; the entropies of both [B]; and values [B]."""
        features, critic_features = self.torso(state)
        of_choices = of_parameters = features.new_zeros(len(state), 0), features.new_zeros(len(state))
        if self.choice_head:
            of_choices = self.choice_head.score(features, state, choices)
        if self.parameter_head:
            of_parameters = self.parameter_head.score(features, choices, parameters)
        log_probs, entropies = zip(of_choices, of_parameters, strict=True)
        return torch.cat(log_probs, dim=1), *entropies, self.value_head(critic_features).squeeze(1)

    @torch.no_grad()
    def act(self, observation: Tensor, sample: bool = False) -> tuple[Tensor, Tensor]:
        """Choices and parameters outside training: the likeliest, or else drawn."""
        return self.choose(self.scale.state(observation), sample)

    @torch.inference_mode()
    def explore(self, observation: Tensor, sharpness: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Drawn choices and parameters, and the states behind them. Updates need those, as the scaling moves on."""
        state = self.scale.state(observation)
        return *self.choose(state, sample=True, sharpness=sharpness), state


# Losses and targets. T is the length of a rollout, and N the number of copies of the environment.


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


def without_luck(advantage: Tensor, others: Tensor) -> Tensor:
    """Less what the other members of a group also got (Mao et al., arXiv 1807.02264), which adds no bias."""
    beta = (advantage * others).sum() / others.square().sum().clamp(min=1e-30)
    return advantage - beta.clamp(0, 1) * others


def standardised(advantage: Tensor) -> Tensor:
    if len(advantage) == 1:
        return advantage
    deviation, mean = torch.std_mean(advantage)
    return (advantage - mean) / (deviation + 1e-8)


def policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """Minus PPO's Eq. 7, for each column of probability ratios [B, ratios], added up as in H-PPO."""
    clipped, advantage = ratio.clamp(1 - clip_coef, 1 + clip_coef), advantage[:, None]
    return -torch.minimum(ratio * advantage, clipped * advantage).sum() / len(ratio)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old ‖ new) for whole actions that is never negative, from log-ratios [B, ratios]."""
    if log_ratio.shape[1] <= 2:  # the product of hundreds of ratios would overflow, so their own estimates are added
        log_ratio = log_ratio.sum(dim=1, keepdim=True)
    return (log_ratio.expm1() - log_ratio).sum(dim=1).mean()


class Samples(NamedTuple):
    """Steps to learn from, with what the networks made of them before any update."""

    state: Tensor  # [B, S]
    choice: Tensor  # [B, C]
    parameters: Tensor  # [B, P], unclipped
    log_prob: Tensor  # [B, ratios]
    advantage: Tensor  # [B]
    value_target: Tensor  # [B]


class Learner(nn.Module):
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.agent, self.task = args, agent, agent.task
        gamma = gamma_for(self.task, args.gamma)
        self.scale_reward = RewardScaler(gamma, args.scale_rewards, may_centre=not args.discount_by_duration)
        self.batch_weight = BatchWeight(args.advantage_memory if args.norm_adv else 1)
        self.ent_coef, self.parameter_ent_coef = constant(0, torch.float32), constant(0, torch.float32)
        self.blur = constant(0.1, torch.float32)  # of a teacher's parameters
        self.to(device)
        self.weights = list(agent.parameters())
        self.optimiser = adam(self.weights, args.learning_rate)
        self.optimiser.param_groups[0]["eps"] = 1e-5

    @property
    def gae_lambda(self) -> float:
        usual = max(0.9 if self.scale_reward.longest_episode > 250 else 0.8, 1 - 0.25 / self.task.reward_delay)
        return usual if self.args.gae_lambda is None else self.args.gae_lambda

    def anneal(self, progress: float, ease_in: float = 1.0, entropy_boost: float = 1.0) -> float:
        """Follow the schedules, given the share of the run that is done. Returns the learning rate."""
        args, remaining = self.args, 1 - progress
        learning_rate = args.learning_rate * ease_in * (remaining if args.anneal_lr else 1)
        set_learning_rate(self.optimiser, learning_rate)
        for_parameters = args.ent_coef if args.parameter_ent_coef is None else args.parameter_ent_coef
        self.ent_coef.fill_(remaining * args.ent_coef * entropy_boost)
        self.parameter_ent_coef.fill_(remaining * for_parameters)
        self.blur.fill_(0.02 + 0.08 * remaining)
        self.scale_reward.soften(args.fade_penalties * np.interp(progress, [0.3, 0.6], [1, 0]))
        return learning_rate

    @torch.no_grad()
    def entropy_boost(self, boost: float, state: Tensor, choices: Tensor, progress: float) -> float:
        """The next factor of --ent-coef. Choices stay random for long, or they would settle before their parameters."""
        if not (head := self.agent.choice_head):
            return boost
        randomness = head.randomness(self.agent.torso.actor(state), self.task.allowed(state, choices))
        too_sure = randomness < self.args.target_entropy * max(1 - progress / 0.7, 0)
        return min(boost * 1.1, 1000.0) if too_sure else max(boost / 1.1, 1.0)

    @torch.no_grad()
    def samples(self, rollout: Rollout, state: Tensor) -> Samples:
        """Score a rollout, with its states [T, N, S], by the weights that acted, and work out its advantages."""
        args, agent = self.args, self.agent
        taken = state, rollout["choice"], rollout["parameters"]
        log_prob, _, _, value = in_chunks(agent.score, *(column.flatten(0, 1) for column in taken))
        log_prob, value = log_prob.unflatten(0, (len(rollout), -1)), value.view(len(rollout), -1)
        next_value = rollout.next_values(value, lambda observation: agent.value(agent.scale.state(observation)))

        terminated, truncated = rollout["terminated"], rollout["truncated"]
        reward = self.scale_reward(rollout.rewards(), terminated) * ~rollout["lost"]
        discount = rollout.discount(gamma_for(self.task, args.gamma), args.discount_by_duration)
        whole = generalised_advantages(reward, value, next_value, terminated, truncated, discount, self.gae_lambda)
        advantage = without_luck(whole, rollout.others(whole))  # [T, N]
        value_target = value + advantage.lerp(whole, 0.3)  # a group also shares the critic's errors, so some luck stays
        return Samples(*(rollout.ripe(each).flatten(0, 1) for each in (*taken, log_prob, advantage, value_target)))

    def update(self, *columns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """One step on a minibatch, as the columns of `Samples` and any `Advice`. Returns its log-ratios and losses."""
        args, old, advice = self.args, Samples(*columns[:6]), columns[6:]
        log_prob, choice_entropy, parameter_entropy, value = self.agent.score(old.state, old.choice, old.parameters)
        log_ratio, advantage = log_prob - old.log_prob, standardised(old.advantage) if args.norm_adv else old.advantage
        actor = policy_loss(log_ratio.exp(), advantage, args.clip_coef)
        if advice:  # the policy is held near its teacher
            observation, choice, parameters, hold = advice
            imitation, _ = imitation_loss(
                self.agent, self.agent.scale.state(observation), choice, parameters, self.blur
            )
            actor = actor + 0.3 * hold * imitation
        critic = F.mse_loss(value, old.value_target) / 2
        bonus = (self.ent_coef * choice_entropy + self.parameter_ent_coef * parameter_entropy).mean()
        weight = self.batch_weight(old.advantage)
        self.optimiser.zero_grad()
        (weight * (actor - bonus) + args.vf_coef * critic).backward()
        if args.max_grad_norm and not self.scale_reward.has_large_penalties:  # which would then count too little
            norm = nn.utils.get_total_norm([each.grad for each in self.weights if each.grad is not None])
            nn.utils.clip_grads_with_norm_(self.weights, args.max_grad_norm, norm / weight)
        self.optimiser.step()
        entropy = (choice_entropy + parameter_entropy).mean()
        losses = {"losses/policy_loss": actor, "losses/value_loss": critic, "losses/entropy": entropy}
        return log_ratio.detach(), {name: loss.detach() for name, loss in losses.items()}


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    With `sample` it draws its actions, as in training.
    """
    agent = load_agent(run_dir, Args, Agent)
    return agent.task.user_policy(partial(agent.act, sample=sample))


def run_epochs(run: Run, update: Callable[..., Any], samples: Samples, minibatch_size: int, args: Args) -> None:
    if len(samples.state) < minibatch_size:  # the run has ended early in this rollout
        return
    for _ in range(args.update_epochs):
        log_ratios, losses = zip(*(update(*each) for each in minibatches(samples, minibatch_size)), strict=True)
        run.updates += len(losses)
        log_ratio = torch.cat(log_ratios)
        if args.target_kl and approximate_kl(log_ratio) > args.target_kl:
            break

    spread = samples.value_target.var(correction=0)
    explained = torch.where(spread > 0, 1 - samples.advantage.var(correction=0) / spread, 0.0)
    clipped = (log_ratio.expm1().abs() > args.clip_coef).float().mean()
    run.log(losses[-1] | {"losses/approx_kl": approximate_kl(log_ratio), "losses/clipfrac": clipped})
    run.log({"losses/explained_variance": explained})


def learn(run: Run, learner: Learner, rollout: Rollout, args: Args) -> None:
    """Collect a rollout, learn from it, and throw it away."""
    agent, boost = learner.agent, run.notes.get("entropy_boost", 1.0)
    explore, update = graphed(agent.explore, run.device), graphed(learner.update, run.device)
    act, advice = graphed(partial(agent.act, sample=args.sample_actions), run.device), Advice(run, learner.update)
    # Drawn choices get out of states in which the likeliest ones would circle for ever, and so never learn to avoid
    # them. Greedy environments do meet those states.
    sharpness = torch.ones(args.num_envs, 1, device=run.device)
    num_greedy = 0 if args.sample_actions else int(args.greedy_share * args.num_envs)
    while run.running():
        agent.scale.observe(run.envs.observation)
        choice, parameters, state = explore(run.observation, sharpness)
        step = run.limits.charge(run.step(choice, parameters))  # under --limit, the reward is r − λ·cost
        learner.scale_reward.observe(step)
        rollout.add(step, state=state)

        # Where a reward comes late, the newest steps wait for the next rollout.
        if rollout.is_ready(waiting=run.task.reward_delay - 1 if args.gae_lambda is None else 0):
            states, progress = rollout["state"], rollout.progress
            if args.target_entropy:
                some = states[::8].flatten(0, 1), rollout["choice"][::8].flatten(0, 1)
                boost = run.notes["entropy_boost"] = learner.entropy_boost(boost, *some, progress)
            ease_in = run.ease_in(run.notes.get("teacher_steps", 0))
            run.log({"charts/learning_rate": learner.anneal(progress, ease_in, boost)})
            if run.hold:  # with a teacher, until the policy has surely done better
                advice.collect(rollout["observation"])
            samples = learner.samples(rollout, states)
            run_epochs(run, advice.update if run.hold else update, samples, rollout.minibatch_size, args)
            sharpness[:num_greedy] = 1e4 if progress >= 0.5 else 1
            rollout.advance()

        run.validate(act)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        rollout = Rollout(run, args.num_steps, args.num_minibatches, share_rare_rewards=args.scale_rewards)
        agent = Agent(run.task, args)
        learner = Learner(agent, args, run.device)
        run.note("rollout", args.num_envs * args.num_steps, f"{args.num_steps} steps of each copy")
        if agent.parameter_head and not args.mixture_components:
            run.note("gaussians", agent.parameter_head.count, "for each parameter, from the action space")
        run.start(agent=agent, optimiser=learner.optimiser, scale_reward=learner.scale_reward)
        if run.origin:
            loosen_choices(agent, run.play_until_choice(agent.act))
        if run.teacher:
            copy_teacher(run, run.teacher, learner, args)
        learn(run, learner, rollout, args)
        if args.gae_lambda is None:
            longest = learner.scale_reward.longest_episode
            run.note("lambda", learner.gae_lambda, f"episodes lasted up to {longest:,} steps")
        if args.scale_rewards:
            run.note(*learner.scale_reward.summary())
        return run.finish(partial(agent.act, sample=args.sample_actions))


# Starting from a policy or from a rule. A plain run uses none of this.


@torch.no_grad()
def loosen_choices(agent: Agent, observation: Tensor) -> None:
    """A choice that is never drawn cannot be learned. Shrinking all logits alike keeps the likeliest ones the same."""
    features, allowed = agent.torso.actor(agent.scale.state(observation)), agent.task.allowed(observation)
    while agent.choice_head and agent.choice_head.randomness(features, allowed) < 0.2:
        for weights in agent.choice_head.parameters():
            weights.mul_(0.8)


def imitation_loss(agent: Agent, state: Tensor, choice: Tensor, parameters: Tensor, blur: Tensor) -> tuple[Tensor, ...]:
    """The teacher's actions made likely, and the states' values. Noise and an entropy bonus leave room to explore."""
    log_prob, choice_entropy, _, value = agent.score(state, choice, parameters + blur * torch.randn_like(parameters))
    return -(log_prob.sum(dim=1) + 3 * blur * choice_entropy).mean(), value


def copy_teacher(run: Run, teacher: Teacher, learner: Learner, args: Args) -> None:
    """DAgger (Ross et al., arXiv 1011.0686): the agent takes over, and learns what the teacher would have done.

    There are five rounds. The teacher takes every step of the first, and half as many in each one after it.
    Checkpoints hold no examples, so a run that is resumed in these rounds begins them again.
    """
    if run.global_step >= run.notes.get("teacher_steps", math.inf):
        return
    round_size = min(args.total_timesteps // 50 + 1, 4000)
    first_round = math.ceil(run.global_step / round_size)
    run.notes["teacher_steps"] = end = (first_round + 5) * round_size
    agent, rollout = learner.agent, Rollout(run, (end - run.global_step) // args.num_envs + 1)
    while run.global_step < end and run.running():
        agent.scale.observe(run.envs.observation)
        choice, parameters = teacher.act(run.envs.observation, apart=True)
        own_choice, own_parameters, _ = (each.cpu() for each in agent.explore(run.observation))
        obey = torch.rand(args.num_envs, 1) < 0.5 ** (run.global_step // round_size - first_round)
        step = run.step(np.where(obey, choice, own_choice), np.where(obey, parameters, own_parameters))
        step = run.limits.charge(step)
        learner.scale_reward.observe(step)
        rollout.add(step._replace(choice=choice, parameters=parameters))

        if run.passed(round_size):  # learn from all rounds so far, as they are scaled now
            samples = learner.samples(rollout, agent.scale.state(rollout["observation"]))
            for rate in np.linspace(3 * args.learning_rate, 0, min(len(samples.state) // 2 + 1, 400), endpoint=False):
                set_learning_rate(learner.optimiser, float(rate))
                rows = torch.randint(len(samples.state), (128,), device=run.device)
                taught = Samples(*(column[rows] for column in samples))
                loss, value = imitation_loss(agent, taught.state, taught.choice, taught.parameters, learner.blur)
                loss = loss + args.vf_coef * F.mse_loss(value, taught.value_target) / 2
                learner.optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(learner.weights, 0.5)
                learner.optimiser.step()
                run.updates += 1
            run.log({"losses/imitation_loss": loss.detach()})
        run.validate(partial(agent.act, sample=args.sample_actions))
    run.keep_as_floor()


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
