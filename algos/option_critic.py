"""Option-Critic: learn a few options, each a policy with its own rule for when to stop, from the reward alone.

The agent picks the option that its critic values most, and follows it until it stops. Each option's policy climbs the
critic's advantages, and the option grows likelier to stop wherever another is worth more.

Bacon, Harb and Precup, "The Option-Critic Architecture", AAAI 2017, https://arxiv.org/abs/1609.05140

    python algos/option_critic.py --env-id FourRooms-v0

`--preset paper` has the published Atari settings. The other presets are built for time to score: many copies of the
environment, Adam, and a short replay. docs/option-critic.md lists every departure.
"""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.training import (
    BatchSize,
    BatchWeight,
    CentredRMSprop,
    Count,
    Finite,
    NonNegative,
    ObservationScaler,
    ObservationScaling,
    Positive,
    PositiveCount,
    Range,
    Replay,
    RewardFence,
    Run,
    RunArgs,
    Share,
    Step,
    Task,
    Width,
    adam,
    command_line,
    gamma_for,
    graphed,
    load_agent,
    set_learning_rate,
    sgd,
)

__all__ = ["Args", "Options", "load_options", "load_policy", "train"]

# The defaults of Args are the general preset. The others list what they change, for the env ids that a key matches.
# fmt: off
PAPER = {  # Bacon et al.'s Atari agent, as nnabla-rl reproduces it
    "num_envs": 1, "num_options": 8, "observation_scaling": "none", "layer_norm": False, "initial_head_scale": 1.0,
    "gamma": 0.99, "anneal_lr": False, "norm_adv": False,
    "optimiser": "graves", "learning_rate": 2.5e-4, "kappa": 1.0, "loss_reduction": "sum", "batch_size": 32,
    "train_frequency": 4, "actor_optimiser": "sgd", "actor_learning_rate": 2.5e-4, "termination_learning_rate": 2.5e-4,
    "ent_coef": 0.01, "advantage_offset": 0.01, "end_e": 0.1, "eval_e": 0.05,
    "eval_deterministic_actions": False, "eval_deterministic_termination": False,
}
ATARI = {
    "total_timesteps": 50_000_000, "hidden_size": 512, "hidden_layers": 1, "buffer_size": 1_000_000,
    "learning_starts": 50_000, "target_network_frequency": 10_000, "exploration_fraction": 0.02,
    "eval_frequency": 250_000, "validation_episodes": 10, "eval_episodes": 30,
    "log_frequency": 10_000, "checkpoint_seconds": 3600.0,  # a checkpoint holds the replay's 7.6 GB
}
MINATAR = {"total_timesteps": 1_000_000, "hidden_size": 128, "hidden_layers": 1, "eval_frequency": 50_000}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "FourRooms-v0": {  # tables, as in the paper; summed losses give each transition a step of its own
            "num_envs": 32, "observation_scaling": "none", "hidden_layers": 0, "head_bias": False, "anneal_lr": False,
            "optimiser": "sgd", "learning_rate": 0.1, "loss_reduction": "sum", "target_network_frequency": 32,
            "batch_size": 64, "buffer_size": 1000, "learning_starts": 0, "train_frequency": 32,
            "actor_optimiser": "sgd", "actor_learning_rate": 5.0, "ent_coef": 0.002,
            "termination_learning_rate": 3.0, "advantage_offset": 0.03,
            "norm_adv": False, "start_e": 0.1, "end_e": 0.1,
        },
        "CartPole-v1": {
            "total_timesteps": 200_000, "gamma": 0.97, "advantage_offset": 0.3, "exploration_fraction": 0.1,
            "advantage_memory": 1,
            "eval_frequency": 6400, "validation_episodes": 32, "stop_return": 500.0,
        },
        "ALE/*": PAPER | ATARI,
        "MinAtar/*": MINATAR,
    },
    "general": {},
    "paper": {
        "*": PAPER,
        "ALE/*": ATARI | {"env_kwargs": {"repeat_action_probability": 0.0}},  # its games had no sticky actions
        "MinAtar/*": MINATAR,
    },
}
# fmt: on

Reduction = Literal["mean", "sum"]
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 3e-4, "high": 1e-2, "log": True},
    "actor_learning_rate": {"low": 1e-3, "high": 3e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "ent_coef": {"low": 1e-3, "high": 0.1, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train Option-Critic. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "option_critic"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 10_000
    fixed_settings = ("observation_scaling", "layer_norm", "temperature")
    takes_images = True
    can_sample_actions = True

    env_id: str = "FourRooms-v0"
    """a Gymnasium id, my_module:MyEnv-v0, or a class or factory as my_module:Name or path/to/file.py:Name"""
    num_envs: Annotated[int, Range(1, 2**16)] = 32
    """copies of the environment that step together"""
    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all; images go to [0, 1]"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    num_options: Annotated[int, Range(1, 256)] = 4
    """options to learn; 1 gives a flat actor-critic"""
    hidden_size: Width = 64
    """units in each dense layer of the trunk"""
    hidden_layers: Annotated[int, Range(0, 16)] = 2
    """dense layers, after any convolutions"""
    layer_norm: bool = True
    """normalise each dense layer, so that values do not grow with the size of an observation"""
    head_bias: bool = True
    """give the three heads biases; with neither these nor dense layers, a Discrete observation makes them tables"""
    initial_head_scale: NonNegative = 0.01
    """multiplies the heads' published starting weights; near 0, all options begin alike and uniform"""
    temperature: Positive = 1.0
    """divides the logits of the options' policies"""
    anneal_lr: bool = True
    """lower all three learning rates linearly to 0 over the second half of the run"""
    loss_reduction: Reduction = "mean"
    """how each of the three losses is combined over a batch, which matters to SGD and to RMSprop's large ε"""

    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    optimiser: Literal["adam", "graves", "sgd"] = "adam"
    """for the critic, which is the trunk and the options' values; graves is the centred RMSprop of DQN's paper"""
    learning_rate: Positive = 3e-3
    """the critic's rate"""
    kappa: Positive | None = None
    """a Huber threshold: larger errors count linearly, so rare large rewards count too little; None squares all"""
    target_network_frequency: PositiveCount = 100
    """env steps between copies to the target network"""
    batch_size: BatchSize = 128
    """transitions from the replay in each update of the critic"""
    buffer_size: PositiveCount = 5000
    """transitions in the replay; old ones show how the options used to act"""
    learning_starts: Count = 1000
    """env steps of uniform actions and options before the first update"""
    train_frequency: PositiveCount = 32
    """env steps between rounds of the critic's updates"""
    gradient_steps: PositiveCount = 1
    """updates in each round"""

    actor_optimiser: Literal["adam", "sgd"] = "adam"
    """for the options' policies, and for their terminations"""
    actor_learning_rate: Positive = 1e-2
    """the policies' rate"""
    subtract_value: bool = True
    """subtract the option's value, as a baseline, from the target that weighs an action"""
    norm_adv: bool = True
    """standardise the advantages within each batch of more than one"""
    advantage_memory: PositiveCount = 600
    """batches that the standard deviation is taken over; with 1, a rare disaster counts too little"""
    ent_coef: NonNegative = 0.03
    """weight of the entropy bonus"""

    termination_learning_rate: Positive = 1e-3
    """the terminations' rate"""
    advantage_offset: NonNegative = 0.01
    """ξ, in units of return: an option within this of the best learns to go on, so more makes options longer"""

    start_e: Share = 1.0
    """ε, the share of new options that are picked uniformly, when learning starts"""
    end_e: Share = 0.3
    """its final value"""
    exploration_fraction: Share = 0.2
    """share of the run over which it falls"""
    eval_e: Share = 0.0
    """ε in validation and evaluation, for all but an episode's first option"""
    eval_deterministic_actions: bool = True
    """outside training, take an option's likeliest action rather than draw one"""
    eval_deterministic_termination: bool = True
    """outside training, stop an option where that is likelier than not, rather than draw"""


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    if task.actions.num_parameters:
        raise UsageError(
            f"Option-Critic needs discrete actions, but those of {args.env_id} have continuous parameters: "
            f"{task.actions.space!s:.200}. Use ppo.py or ddpg.py, or cut them into steps with "
            "wrappers.actions.GridAction."
        )
    if args.num_options * task.actions.num_choices > 65_536:
        raise UsageError(
            f"Option-Critic has an output for each option and joint choice, and takes up to 65,536. {args.env_id} has "
            f"{args.num_options} × {task.actions.num_choices:,}. Lower --num-options, or use ppo.py, which keeps "
            "independent choices apart."
        )
    if args.learning_starts >= args.buffer_size:
        raise UsageError(
            f"A replay of {args.buffer_size:,} transitions would drop some of the {args.learning_starts:,} that come "
            "before learning. Keep --learning-starts below --buffer-size."
        )


# Networks. B is the batch, S the observation size, O the number of options and K the number of choices.

NEVER = -1e9  # the logit of what cannot be chosen; -inf would make the entropy NaN
State = tuple[list[Tensor], Tensor]  # any images, and the scaled vector of all other readings


def initialised(layer: nn.Linear | nn.Conv2d, bias: float = 0.0) -> Any:
    nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def image_torso(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Convolutions and how many features they give: Mnih et al.'s where the image is large enough, else MinAtar's."""
    shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(height, width) >= 36 else [(16, 3, 1)]
    torso = nn.Sequential()
    for filters, kernel, stride in shapes:
        torso.extend([initialised(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU(inplace=True)])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return torso.append(nn.Flatten()), channels * height * width


class Critic(nn.Module):
    """The trunk, whose features all three heads read, and the head that gives each option's value: [B, O]."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.layer_norm = args.layer_norm
        torsos = [image_torso(*shape) for shape in task.image_shapes]
        self.torsos = nn.ModuleList(torso for torso, _ in torsos)
        sizes = [sum(size for _, size in torsos) + task.vector_size, *[args.hidden_size] * args.hidden_layers]
        self.hidden = nn.ModuleList(initialised(nn.Linear(*pair)) for pair in itertools.pairwise(sizes))
        self.output = initialised(nn.Linear(sizes[-1], args.num_options, args.head_bias), bias=0.1)

    def forward(self, state: State) -> tuple[Tensor, Tensor]:
        """Features and values. The features carry no gradient: only the critic's loss trains the trunk."""
        images, x = state
        if images:
            x = torch.cat([*(torso(image) for torso, image in zip(self.torsos, images, strict=True)), x], dim=1)
        for layer in self.hidden:
            x = layer.forward(x)  # calling a module costs as much as a small layer's product
            x = (F.layer_norm(x, x.shape[1:]) if self.layer_norm else x).relu_()
        return x.detach(), self.output.forward(x)


def of_option(table: Tensor, option: Tensor) -> Tensor:
    """Each row's entry for its own option, from [B, O] to [B]."""
    return table.gather(1, option[:, None]).squeeze(1)


class Agent(nn.Module):
    """All that is needed to act."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, self.args, self.num_options, self.temperature = task, args, args.num_options, args.temperature
        self.scale = ObservationScaler(task, args.observation_scaling)
        self.critic = Critic(task, args)
        width = self.critic.output.in_features
        self.termination_head = initialised(nn.Linear(width, args.num_options, args.head_bias), bias=0.1)
        self.policy_head = initialised(nn.Linear(width, args.num_options * task.actions.num_choices, args.head_bias))
        nn.init.uniform_(self.policy_head.weight, -1, 1)
        for head in self.critic.output, self.termination_head, self.policy_head:
            for parameter in head.parameters():
                parameter.data *= args.initial_head_scale

    def state(self, observation: Tensor) -> State:
        """What the networks read of observations [B, S]."""
        return self.scale.split(observation)

    def termination(self, features: Tensor, option: Tensor) -> Tensor:
        """β(s, o), the chance that each row's option stops here: [B]."""
        return of_option(self.termination_head.forward(features), option).sigmoid()

    def logits(self, features: Tensor, option: Tensor, allowed: Tensor | None) -> Tensor:
        """Of π(· | s, o), for each row's option: [B, K]."""
        logits = self.policy_head.forward(features).view(len(option), self.num_options, -1)
        logits = logits.take_along_dim(option[:, None, None], dim=1).squeeze(1) / self.temperature
        return logits if allowed is None else torch.where(allowed, logits, NEVER)

    @torch.no_grad()
    def act(
        self, observation: Tensor, option: Tensor, starting: Tensor, epsilon: Tensor, draws: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Go on with each option [B], unless it stops or its episode is `starting`: then pick one ε-greedily.

        `draws` [B, 3 + K] are uniform. They decide whether to stop, whether to explore, the option explored and the
        choice. Returns the choices, the options that made them, and which of those are new.
        """
        features, values = self.critic(self.state(observation))
        new = starting | (draws[:, 0] < self.termination(features, option))
        picked = torch.where(draws[:, 1] < epsilon, (draws[:, 2] * self.num_options).long(), values.argmax(dim=1))
        option = torch.where(new, picked, option)
        # With Gumbel noise added, each logit is the largest as often as the softmax says.
        noise = draws[:, 3:].clamp(min=1e-30).log_().neg_().log_()
        return (self.logits(features, option, self.task.allowed(observation)) - noise).argmax(dim=1), option, new

    def explore(self, observation: Tensor, option: Tensor, starting: Tensor, epsilon: Tensor) -> tuple[Tensor, ...]:
        draws = torch.rand(len(option), 3 + self.task.actions.num_choices, device=option.device)
        return self.act(observation, option, starting, epsilon, draws)


class EvaluationPolicy:
    """The agent outside training, with its own options and random draws. With `sample`, nothing is deterministic."""

    def __init__(self, agent: Agent, args: Args, epsilon: float, sample: bool = False) -> None:
        self.agent, self.args, self.epsilon, self.sample = agent, args, epsilon, sample
        self.generator = torch.Generator().manual_seed(args.seed)

    def reset(self, ended: Tensor) -> None:
        if ended.all():
            self.option, self.starting = torch.zeros_like(ended, dtype=torch.int64), ended
        self.starting = self.starting | ended

    def __call__(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        draws = torch.rand(len(observation), 3 + self.agent.task.actions.num_choices, generator=self.generator)
        if self.args.eval_deterministic_termination and not self.sample:
            draws[:, 0] = 0.5
        if self.args.eval_deterministic_actions and not self.sample:
            draws[:, 3:] = 0.5
        draws, epsilon = draws.to(observation.device), self.epsilon * ~self.starting
        choice, self.option, _ = self.agent.act(observation, self.option, self.starting, epsilon, draws)
        self.starting = torch.zeros_like(self.starting)
        return choice, draws[:, :0]


# Losses and targets. Each loss is for one transition, [B].


def value_on_arrival(next_values: Tensor, option: Tensor, termination: Tensor) -> Tensor:
    """U(s′, o): the option's own value if it goes on, and the best option's if it stops."""
    return of_option(next_values, option).lerp(next_values.amax(dim=1), termination)


def standardised(advantage: Tensor) -> Tensor:
    if len(advantage) == 1:
        return advantage
    deviation, mean = torch.std_mean(advantage)
    return (advantage - mean) / (deviation + 1e-8)


def policy_loss(logits: Tensor, choice: Tensor, advantage: Tensor, ent_coef: float) -> tuple[Tensor, Tensor]:
    """The intra-option policy gradient with an entropy bonus, and that entropy."""
    log_probs = logits.log_softmax(dim=1)
    entropy = -(log_probs.exp() * log_probs).sum(dim=1)
    return -log_probs.gather(1, choice[:, None]).squeeze(1) * advantage - ent_coef * entropy, entropy


def termination_loss(
    termination: Tensor, next_values: Tensor, option: Tensor, terminated: Tensor, offset: float
) -> Tensor:
    """The termination gradient. It is taken at s′, where the option may stop, unless the episode ends there."""
    advantage = of_option(next_values, option) - next_values.amax(dim=1) + offset
    return termination * ((1 - terminated) * advantage)


def reduced(losses: Tensor, reduction: Reduction) -> Tensor:
    return losses.sum() if reduction == "sum" else losses.mean()


def epsilon_at(args: Args, global_step: int) -> float:
    decayed = min((global_step - args.learning_starts) / max(args.exploration_fraction * args.total_timesteps, 1), 1)
    return args.start_e + max(decayed, 0) * (args.end_e - args.start_e)


def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.detach()


class Transitions(NamedTuple):
    """Steps to learn from, each with the option that took it."""

    observation: Tensor  # [B, S]
    option: Tensor  # [B]
    choice: Tensor  # [B]
    reward: Tensor  # [B]
    next_observation: Tensor  # [B, S]
    terminated: Tensor  # [B], 0 or 1
    duration: Tensor  # [B]

    @classmethod
    def of(cls, step: Step, option: Tensor) -> "Transitions":
        """One row for each environment. Where its step was lost, another's stands in."""
        reward, terminated, duration = np.array([step.reward, step.terminated, step.duration], np.float32)
        columns = step.observation, option, step.choice, reward, step.next_observation, terminated, duration
        rows = np.where(step.lost, step.lost.argmin(), np.arange(len(option)))
        return cls(*(torch.as_tensor(column[rows], device=option.device) for column in columns))


class Learner:
    """The updates, and what only they need. They have fixed shapes and no host sync, so CUDA graphs can replay them."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        self.args, self.agent = args, agent.to(device)
        self.target_network = copy.deepcopy(agent.critic).requires_grad_(False)
        self.online: list[Tensor] = [*agent.critic.parameters()]
        self.targets: list[Tensor] = [*self.target_network.parameters()]
        self.replay = Replay(agent.task, args.buffer_size, args.num_envs, device, extra_size=1)
        self.weight = BatchWeight(args.advantage_memory).to(device)
        optimisers: dict[str, Callable[..., Any]] = {"adam": adam, "graves": CentredRMSprop, "sgd": sgd}
        for_critic, for_heads = optimisers[args.optimiser], optimisers[args.actor_optimiser]
        self.critic_optimiser = for_critic(agent.critic.parameters(), args.learning_rate)
        self.actor_optimiser = for_heads(agent.policy_head.parameters(), args.actor_learning_rate)
        self.termination_optimiser = for_heads(agent.termination_head.parameters(), args.termination_learning_rate)

    def anneal(self, share: float) -> None:
        """Set each learning rate to this share of its flag."""
        set_learning_rate(self.critic_optimiser, share * self.args.learning_rate)
        set_learning_rate(self.actor_optimiser, share * self.args.actor_learning_rate)
        set_learning_rate(self.termination_optimiser, share * self.args.termination_learning_rate)

    @torch.no_grad()
    def target(self, batch: Transitions) -> Tensor:
        """The reward, then the target network's value on arrival. The terminations have no target network."""
        args, agent = self.args, self.agent
        state = agent.state(batch.next_observation)
        termination = agent.termination(agent.critic(state)[0], batch.option)
        gamma = gamma_for(agent.task, args.gamma)
        discount = (1 - batch.terminated) * (gamma**batch.duration if args.discount_by_duration else gamma)
        return batch.reward + discount * value_on_arrival(self.target_network(state)[1], batch.option, termination)

    def update_policies(self, *columns: Tensor) -> dict[str, Tensor]:
        """One step on the newest transitions, given as the columns of `Transitions`."""
        args, agent, batch = self.args, self.agent, Transitions(*columns)
        with torch.no_grad():
            features, values = agent.critic(agent.state(batch.observation))
            advantage = self.target(batch) - (of_option(values, batch.option) if args.subtract_value else 0)
            weight = self.weight(advantage) if args.norm_adv else 1
            advantage = standardised(advantage) if args.norm_adv else advantage
        logits = agent.logits(features, batch.option, agent.task.allowed(batch.observation))
        losses, entropy = policy_loss(logits, batch.choice, advantage, args.ent_coef)
        loss = descend(self.actor_optimiser, weight * reduced(losses, args.loss_reduction))
        return {"losses/policy_loss": loss, "losses/entropy": entropy.detach().mean()}

    def update_terminations(self, *columns: Tensor) -> dict[str, Tensor]:
        """The same, for where the options stop."""
        args, agent, batch = self.args, self.agent, Transitions(*columns)
        with torch.no_grad():
            features, values = agent.critic(agent.state(batch.next_observation))
        termination = agent.termination(features, batch.option)
        losses = termination_loss(termination, values, batch.option, batch.terminated, args.advantage_offset)
        loss = descend(self.termination_optimiser, reduced(losses, args.loss_reduction))
        return {"losses/termination_loss": loss}

    def update_critic(self) -> dict[str, Tensor]:
        """One step on the squared error, or the Huber loss, of a batch from the replay."""
        args, agent, sample = self.args, self.agent, self.replay.sample(self.args.batch_size)
        columns = sample._asdict() | {"option": sample.extra.squeeze(1).long()}
        batch = Transitions(*(columns[name] for name in Transitions._fields))
        values = of_option(agent.critic(agent.state(batch.observation))[1], batch.option)
        loss = F.huber_loss(values, self.target(batch), reduction=args.loss_reduction, delta=args.kappa or 1e30)
        return {"losses/td_loss": descend(self.critic_optimiser, loss), "losses/q_values": values.detach().mean()}

    @torch.no_grad()
    def copy_to_target(self) -> None:
        for target, online in zip(self.targets, self.online, strict=True):
            target.copy_(online)


class OptionUse:
    """How long options last and how many steps each takes, which show the two usual ways of collapsing."""

    def __init__(self, num_envs: int, num_options: int) -> None:
        self.ages, self.steps = np.zeros(num_envs, np.int64), np.zeros(num_options, np.int64)
        self.ended = self.ended_steps = 0

    def add(self, option: np.ndarray, new: np.ndarray) -> dict[str, float]:
        """Count a step of each copy, and give the metrics since `clear`."""
        self.ended += int(np.count_nonzero(self.ages[new]))
        self.ended_steps += int(self.ages[new].sum())
        self.ages = np.where(new, 1, self.ages + 1)
        self.steps += np.bincount(option, minlength=len(self.steps))
        metrics = {f"options/share_{index}": share for index, share in enumerate(self.steps / self.steps.sum())}
        return metrics | {"options/length": self.ended_steps / self.ended} if self.ended else metrics

    def clear(self) -> None:
        self.steps[:] = self.ended = self.ended_steps = 0


class Options(NamedTuple):
    """What every option makes of one observation."""

    values: np.ndarray  # [O], Q(s, o)
    terminations: np.ndarray  # [O], β(s, o)
    policies: np.ndarray  # [O, K], π(a | s, o) for each joint choice


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    It remembers its option, so call its `reset()` before each episode. With `sample` it draws its actions and its
    options' ends, whatever the run's settings for evaluation.
    """
    agent = load_agent(run_dir, Args, Agent).requires_grad_(False)
    return agent.task.user_policy(EvaluationPolicy(agent, agent.args, epsilon=0.0, sample=sample))


def load_options(run_dir: str | Path) -> Callable[..., Options]:
    """A function from an observation (and its `info`, for masks) to each option's value, termination and policy."""
    agent = load_agent(run_dir, Args, Agent).requires_grad_(False)

    def options(observation: Any, info: Any = None) -> Options:
        vector, option = agent.task.user_observation(observation, info), torch.arange(agent.num_options)
        features, values = agent.critic(agent.state(vector))
        features = features.expand(len(option), -1)
        policies = agent.logits(features, option, agent.task.allowed(vector)).softmax(dim=1)
        return Options(values[0].numpy(), agent.termination(features, option).numpy(), policies.numpy())

    return options


def learn(run: Run, learner: Learner, args: Args) -> None:
    agent, policy = learner.agent, EvaluationPolicy(learner.agent, args, args.eval_e, args.sample_actions)
    explore, update_critic = graphed(agent.explore, run.device), graphed(learner.update_critic, run.device)
    update_policies = graphed(learner.update_policies, run.device)
    update_terminations = graphed(learner.update_terminations, run.device)
    option = torch.zeros(args.num_envs, dtype=torch.int64, device=run.device)
    starting, use = np.ones(args.num_envs, bool), OptionUse(args.num_envs, args.num_options)
    no_parameters = np.empty((args.num_envs, 0), np.float32)
    fence = RewardFence()

    while run.running():
        warming_up = run.global_step < args.learning_starts and not args.init_from
        epsilon = 1.0 if warming_up else epsilon_at(args, run.global_step)
        share = min(2 - 2 * run.global_step / args.total_timesteps, 1) if args.anneal_lr else 1
        share *= run.ease_in(args.learning_starts)
        learner.anneal(share)
        run.log({"charts/epsilon": epsilon, "charts/learning_rate": share * args.learning_rate})

        agent.scale.observe(observation := run.observation)
        must_pick = torch.as_tensor(starting | warming_up, device=run.device)
        choice, option, new = explore(observation, option, must_pick, torch.tensor(epsilon, device=run.device))
        step = run.step(run.envs.random_actions()[0] if warming_up else choice, no_parameters)
        step = step._replace(reward=fence(step.reward))
        starting, taken = step.terminated | step.truncated, option.cpu().numpy()
        learner.replay.add(step, extra=taken[:, None])
        run.log(use.add(taken, new.cpu().numpy()))
        if run.passed(args.log_frequency):
            use.clear()

        if not (warming_up or step.lost.all()):
            newest = Transitions.of(step, option)
            run.log(update_policies(*newest))
            run.log(update_terminations(*newest))
        for _ in range(args.gradient_steps * run.passed(args.train_frequency, args.learning_starts)):
            run.updates += 1
            run.log(update_critic())
        if run.passed(args.target_network_frequency):
            learner.copy_to_target()
        run.validate(policy)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        check_settings(args, run.task)
        agent = Agent(run.task, args)
        learner = Learner(agent, args, run.device)
        run.start(
            agent=agent,
            target_network=learner.target_network,
            replay=learner.replay,
            critic_optimiser=learner.critic_optimiser,
            actor_optimiser=learner.actor_optimiser,
            termination_optimiser=learner.termination_optimiser,
        )
        learn(run, learner, args)
        return run.finish(EvaluationPolicy(agent, args, args.eval_e, args.sample_actions))


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
