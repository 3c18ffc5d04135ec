"""P-DQN and MP-DQN: Q-learning over the choices, with an actor that proposes parameters for each.

The actor outputs x_k(s) for every choice k, the critic values each pair (k, x_k), and the best pair is executed.
P-DQN's critic reads all the parameters at once, so one choice's value depends on parameters that it never uses.
MP-DQN, the default, gives each choice a pass of its own, with the other choices' parameters at 0.

Xiong et al., "Parametrized Deep Q-Networks Learning: Reinforcement Learning with Discrete-Continuous Hybrid Action
Space", 2018, https://arxiv.org/abs/1810.06394
Bester et al., "Multi-Pass Q-Networks for Deep Reinforcement Learning with Parameterised Action Spaces", 2019,
https://arxiv.org/abs/1905.04388

    python algos/pdqn.py --env-id Platform-v0
    python algos/pdqn.py --env-id Platform-v0 --no-multi-pass  # P-DQN

`--preset paper` has the settings of Bester et al., and on Platform and Goal their hand-made starting policy. The other
presets start from nothing, and are built for time to score. docs/pdqn.md lists every departure.
"""

import copy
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
)

__all__ = ["Args", "load_policy", "train"]

# The defaults of Args are the general preset. The others list what they change, for every env id ("*") or for one.
# fmt: off
PAPER = {  # cycraig/MP-DQN's settings for Platform
    "total_timesteps": 200_000, "num_envs": 1, "observation_scaling": "bounds", "scale_rewards": False,
    "hidden_size": 128, "hidden_layers": 1, "learning_rate": 1e-3, "actor_learning_rate": 1e-4, "anneal_lr": False,
    "max_grad_norm": 10.0, "gamma": 0.9, "tau": 0.1, "actor_tau": 0.001, "batch_size": 128, "buffer_size": 10_000,
    "learning_starts": 500, "train_frequency": 1, "policy_frequency": 1, "n_step": 1,
    "exploration_noise": 0.0, "noise_ladder": False, "random_choice_share_start": 1.0, "random_choice_share": 0.01,
    "noise_decay_episodes": 1000, "validation_episodes": 100,
}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "Platform-v0": {
            "total_timesteps": 300_000, "num_envs": 64, "train_frequency": 32, "observation_scaling": "bounds",
            "gamma": 0.95, "learning_starts": 5000, "exploration_noise": 0.4, "eval_episodes": 1000,
            "eval_frequency": 6000, "validation_episodes": 500, "stop_return": 0.998,
        },
        "Goal-v0": {  # a lost ball is penalised, and reward_min keeps the agent from learning to lose it cheaply
            "total_timesteps": 800_000, "num_envs": 256, "train_frequency": 64, "reward_min": 0.0, "tau": 0.3,
            "actor_learning_rate": 1e-3, "learning_starts": 20_000,
            "exploration_noise_start": 0.5, "exploration_noise": 0.1, "noise_decay_share": 0.25,
            "eval_frequency": 60_000, "validation_episodes": 200, "eval_episodes": 1000,
        },
    },
    "general": {},
    "paper": {  # the budgets are those of Li et al., arXiv 2109.05490
        "*": PAPER | {"fade_penalties": False},
        "Platform-v0": {"starting_policy": True, "random_parameters": False},
        "Goal-v0": {
            "total_timesteps": 300_000, "starting_policy": True, "random_parameters": False, "reward_factor": 1 / 50,
            "hidden_size": 256, "actor_learning_rate": 1e-5, "max_grad_norm": 1.0, "gamma": 0.95,
            "buffer_size": 20_000, "learning_starts": 128,
        },
    },
}
# fmt: on

# What --starting-policy adds to the actor's output, from cycraig/MP-DQN. Each (choice, parameter) has a constant, and
# weights on entries of the observation. Both parameters and observations are scaled to [-1, 1].
STARTING_POLICIES: dict[str, dict[tuple[int, int], tuple[float, dict[int, float]]]] = {
    "Platform-v0": {  # run 3, hop 10 and leap 400
        (0, 0): (2 * 3 / 30 - 1, {}),
        (1, 0): (2 * 10 / 720 - 1, {}),
        (2, 0): (2 * 400 / 430 - 1, {}),
    },
    "Goal-v0": {  # kick a little way from the ball (10, 11), by where the keeper is (14, 15); shoot inside a post
        (0, 0): (-0.375, {10: 0.5, 14: 0.0625}),
        (0, 1): (0.0, {11: 5 / 6, 15: 1 / 9}),
        (1, 0): (6.01 / 7.01, {}),
        (2, 0): (-6.01 / 7.01, {}),
    },
}
WARM_START = {"fade_penalties": False, "learning_rate": 1e-3}  # for --init-from
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 3e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "tau": {"low": 0.01, "high": 0.3, "log": True},
    "exploration_noise": {"low": 0.05, "high": 0.5, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train MP-DQN or P-DQN. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "pdqn"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 10_000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_rewards")

    multi_pass: bool = True
    """value each choice with only its own parameters, as MP-DQN does; P-DQN makes one pass with them all"""
    starting_policy: bool = False
    """add the published hand-made policy for Platform-v0 or Goal-v0 to the actor's output"""

    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all"""
    scale_rewards: bool = True
    """scale training rewards so that values are near 1 in size, and share rare large ones among like steps"""
    fade_penalties: bool = True
    """forgive penalties for 30% of the run, so that giving up gains nothing; they are back in full at 60%"""
    reward_factor: Positive = 1.0
    """multiply training rewards by this, after any clipping and scaling"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    hidden_size: Width = 64
    """units in each hidden layer of the actor and the critic"""
    hidden_layers: Annotated[int, Range(1, 16)] = 2
    """hidden layers of each"""
    learning_rate: Positive = 3e-3
    """Adam's rate for the actor and the critic"""
    actor_learning_rate: Positive | None = None
    """another rate for the actor; None for --learning-rate"""
    anneal_lr: bool = True
    """lower the learning rates linearly to 0 over the second half of the run"""
    max_grad_norm: Positive | None = None
    """limit of each network's gradient norm"""
    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    n_step: Annotated[int, Range(1, 100)] | None = None
    """rewards summed before the target bootstraps; None for 1, or as many steps as a late reward takes"""
    tau: PositiveShare = 0.1
    """how far the target networks move with each actor update"""
    actor_tau: PositiveShare | None = None
    """another share for the target actor; None for --tau"""
    batch_size: BatchSize = 256
    """transitions in each update"""
    buffer_size: PositiveCount = 100_000
    """transitions in the replay"""
    learning_starts: Count = 2000
    """env steps with uniform actions, before the first update"""
    train_frequency: PositiveCount = 8
    """env steps between rounds of updates"""
    gradient_steps: PositiveCount = 1
    """critic updates in each round"""
    policy_frequency: PositiveCount = 2
    """critic updates for each actor update"""

    exploration_noise: NonNegative = 0.2
    """deviation of the Gaussian noise on parameters, as a share of each one's half-range"""
    exploration_noise_start: NonNegative | None = None
    """start from this deviation and fall to that one; None to keep it constant"""
    noise_ladder: bool = True
    """scale the noise from 0 in the first copy of the environment to 3 in the last"""
    random_choice_share: Share = 0.1
    """ε, the share of exploring steps that make a uniform choice"""
    random_choice_share_start: Share | None = None
    """start from this share and fall to that one; None to keep it constant"""
    random_parameters: bool = True
    """a uniform choice also gets uniform parameters, rather than the actor's"""
    noise_decay_episodes: PositiveCount | None = None
    """episodes over which the noise and ε fall; None to go by --noise-decay-share"""
    noise_decay_share: PositiveShare = 0.4
    """share of the run's steps over which both fall"""


MAX_PROPOSED = 2**16  # parameters that the actor outputs
MAX_NUMBERS = 2**25  # in one layer of one batch: 128 MiB


def numbers_per_state(args: Args, task: Task) -> int:
    """The size of the largest layer that grows with the number of choices."""
    return task.actions.num_choices * max(task.actions.num_parameters, args.hidden_size if args.multi_pass else 1)


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    choices, parameters = task.actions.num_choices, task.actions.num_parameters
    if not task.actions.choice_sizes or parameters == 0:
        missing, script = ("discrete choice", "ddpg") if parameters else ("continuous parameters (a Box)", "dqn")
        raise UsageError(
            f"P-DQN needs actions with both a choice and parameters, but {args.env_id} has no {missing}: its action "
            f"space is {task.actions.space!s:.200}. Use algos/{script}.py or algos/ppo.py."
        )
    if choices * parameters > MAX_PROPOSED:
        raise UsageError(
            f"P-DQN proposes parameters for every choice: {choices:,} × {parameters:,} on {args.env_id}, and the limit "
            f"is {MAX_PROPOSED:,}. Use algos/ppo.py, which computes only those of the choice made."
        )
    for flag, states in ("--batch-size", args.batch_size), ("--num-envs", args.num_envs):
        if (numbers := states * numbers_per_state(args, task)) > MAX_NUMBERS:
            others = " or --hidden-size, add --no-multi-pass" if args.multi_pass else ""
            raise UsageError(
                f"Valuing {choices:,} choices in {states:,} states takes {numbers:,} numbers a layer, and the limit is "
                f"{MAX_NUMBERS:,}. Lower {flag}{others}, or use algos/ppo.py, which suits many choices."
            )
    if args.starting_policy and args.env_id.rpartition(":")[2] not in STARTING_POLICIES:
        raise UsageError(
            f"Starting policies were published for {' and '.join(STARTING_POLICIES)}, but not for {args.env_id}. "
            "Leave out --starting-policy."
        )
    if args.starting_policy and (args.observation_scaling != "bounds" or args.ownership is not None):
        raise UsageError(
            "The starting policy was made for scaled observations and the task's own parameters. "
            "Set --observation-scaling bounds and no --ownership, or --no-starting-policy."
        )


# Networks. B is the batch, K the number of choices, P the most parameters that one has, and H the hidden size.
# Proposals are parameters for every choice, [B, K, P]. Each choice has its own, even of a Box that the task shares.

OUTPUT_STD = 1e-4  # output layers start this small, so that first proposals and values are near 0

Executed = tuple[Tensor, Tensor, Tensor]  # choices, their parameters, and the proposals that these came from


def linear(inputs: int, outputs: int, std: float | None = None) -> nn.Linear:
    """A layer with zero biases and normal weights, of He's deviation unless another is given."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std or (2 / inputs) ** 0.5)
    nn.init.zeros_(layer.bias)
    return layer


def trunk(args: Args) -> nn.Sequential:
    """What lies between a network's first layer and its last."""
    layers = nn.Sequential(nn.ReLU(inplace=True))
    for _ in range(args.hidden_layers - 1):
        layers.extend([linear(args.hidden_size, args.hidden_size), nn.ReLU(inplace=True)])
    return layers


class Actor(nn.Module):
    """Proposals for states. The output is linear: inverted gradients hold it near [-1, 1]."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.used = nn.Buffer(torch.tensor(task.actions.slots >= 0, dtype=torch.float32), persistent=False)  # [K, P]
        self.input, self.trunk = linear(task.observation_size, args.hidden_size), trunk(args)
        self.output = linear(args.hidden_size, self.used.numel(), OUTPUT_STD)
        self.start = starting_policy(task, args.env_id) if args.starting_policy else None

    def forward(self, state: Tensor) -> Tensor:
        proposals = self.output(self.trunk(self.input(state)))
        if self.start:
            proposals = proposals + self.start(state)
        return proposals.view(-1, *self.used.shape) * self.used


def starting_policy(task: Task, env_id: str) -> nn.Linear:
    """The hand-made policy as a layer that never learns."""
    layer = nn.Linear(task.observation_size, task.actions.slots.size).requires_grad_(False)
    weight, bias = layer.weight.zero_(), layer.bias.zero_()
    for (choice, parameter), (constant, weights) in STARTING_POLICIES[env_id.rpartition(":")[2]].items():
        output = choice * task.actions.num_parameters + parameter
        bias[output], weight[output, list(weights)] = constant, torch.tensor(list(weights.values()))
    return layer


class Critic(nn.Module):
    """One network from a state and its proposals to K values. Its first layer is kept in two parts, one for each."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        (choices, parameters), width = task.actions.slots.shape, args.hidden_size
        std = (2 / (task.observation_size + task.actions.num_slots)) ** 0.5
        self.multi_pass = args.multi_pass
        self.state_input = linear(task.observation_size, width, std)
        self.parameter_weight = nn.Parameter(std * torch.randn(choices, parameters, width))
        self.trunk, self.output = trunk(args), linear(width, choices, OUTPUT_STD)

    def one_pass(self, state: Tensor, proposals: Tensor) -> Tensor:
        x = torch.addmm(self.state_input(state), proposals.flatten(1), self.parameter_weight.flatten(0, 1))
        return self.output(self.trunk(x))

    def forward(self, state: Tensor, proposals: Tensor) -> Tensor:
        """The value of each choice, [B, K]."""
        if not self.multi_pass:
            return self.one_pass(state, proposals)
        # Pass k sets the other proposals to 0 and reads only output k, so it needs only its own weights at both ends.
        x = torch.baddbmm(self.state_input(state), proposals.transpose(0, 1), self.parameter_weight)  # [K, B, H]
        x = self.trunk(x.flatten(0, 1)).view_as(x)
        return torch.bmm(x, self.output.weight[:, :, None]).squeeze(2).T + self.output.bias

    def taken(self, state: Tensor, batch: Batch) -> Tensor:
        """The value of each stored action, [B]. MP-DQN needs only that choice's pass, and P-DQN every proposal."""
        proposals, choice = batch.extra, batch.choice[:, None]
        if self.multi_pass:
            is_taken = choice == torch.arange(self.output.out_features, device=choice.device)
            proposals = is_taken[:, :, None] * batch.parameters[:, None]
        return self.one_pass(state, proposals).gather(1, choice).squeeze(1)


class Agent(nn.Module):
    """All that is needed to act. The toolkit maps [-1, 1] to each parameter's own bounds."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, self.random_parameters = task, args.random_parameters
        self.states_at_once = MAX_NUMBERS // numbers_per_state(args, task)
        self.scale = ObservationScaler(task, args.observation_scaling)
        self.actor, self.critic = Actor(task, args), Critic(task, args)

    def propose(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Values [B, K], and the proposals that they belong to."""
        state = self.scale(observation)
        proposals = self.actor(state).clamp_(-1, 1)
        return self.critic(state, proposals), proposals

    def execute(self, values: Tensor, proposals: Tensor, observation: Tensor) -> Executed:
        """The allowed choice with the highest value, and its own parameters."""
        choice = only_allowed(values, self.task.allowed(observation)).argmax(dim=1)
        proposals = proposals * self.actor.used
        return choice, proposals.take_along_dim(choice[:, None, None], dim=1).squeeze(1), proposals.flatten(1)

    @torch.no_grad()
    def act(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Choices and parameters without exploration. An evaluation's batch may be past the limit, so it is cut up."""
        parts = [self.execute(*self.propose(part), part)[:2] for part in observation.split(self.states_at_once)]
        choice, parameters = map(torch.cat, zip(*parts, strict=True))
        return choice, parameters

    @torch.no_grad()
    def explore(self, observation: Tensor, noise: Tensor, random_share: Tensor) -> Executed:
        """Act with noise of deviation `noise` [B, 1, 1], and make a uniform choice in a share of the rows."""
        values, proposals = self.propose(observation)
        proposals.addcmul_(noise, torch.randn_like(proposals)).clamp_(-1, 1)
        at_random = torch.rand_like(values[:, :1]) < random_share
        if self.random_parameters:
            proposals = torch.where(at_random[:, None], torch.empty_like(proposals).uniform_(-1, 1), proposals)
        return self.execute(torch.where(at_random, torch.rand_like(values), values), proposals, observation)

    def act_at_random(self, observation: Tensor) -> Executed:
        proposals = observation.new_empty(len(observation), *self.actor.used.shape).uniform_(-1, 1)
        return self.execute(torch.rand_like(proposals[:, :, 0]), proposals, observation)


# Losses and targets


def only_allowed(values: Tensor, allowed: Tensor | None) -> Tensor:
    return values if allowed is None else torch.where(allowed, values, -torch.inf)


def n_step_return(sequence: list[Batch], gamma: float, by_duration: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted rewards of consecutive transitions, the weight of the value after them, and its observation."""
    discounts = [(1 - step.terminated) * (gamma**step.duration if by_duration else gamma) for step in sequence]
    total, discount = sequence[-1].reward, discounts[-1]
    for step, own_discount in zip(sequence[-2::-1], discounts[-2::-1], strict=True):
        total = step.reward + own_discount * step.continues * total
        discount = own_discount * torch.where(step.continues, discount, 1.0)
    return total, discount, sequence[-1].next_observation  # a sequence that ends early repeats its last transition


def total_value(values: Tensor, allowed: Tensor | None) -> Tensor:
    """What the actor climbs: the sum of the allowed choices' values [B, K], so that every proposal improves."""
    return (values if allowed is None else values * allowed).sum() / len(values)


def eased_target(value: Tensor, target: Tensor, best: Tensor) -> Tensor:
    """Pull an action down ever more gently once it is rated over 1 below the `best`, where it will not be taken anyway.

    Fitting the whole depth of a large penalty would drown the small differences between all the other actions.
    """
    behind = (best - value - 1).relu()
    return torch.where(target < value, value + (target - value) / (1 + behind.square()), target).detach()


def inverted_gradient(gradient: Tensor, action: Tensor) -> Tensor:
    """Scale an ascent direction by the room left on its side of [-1, 1] (Hausknecht and Stone, 2016)."""
    return gradient * torch.where(gradient > 0, 1 - action, 1 + action) / 2


class Learner(nn.Module):
    """The updates, and what only they need. Each has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.agent = args, agent
        self.actor_target = copy.deepcopy(agent.actor).requires_grad_(False)
        self.critic_target = copy.deepcopy(agent.critic).requires_grad_(False)
        self.scale_reward = RewardScaler(
            gamma_for(agent.task, args.gamma),
            args.scale_rewards,
            times=args.reward_factor,
            may_centre=not args.discount_by_duration,
        )
        self.to(device)
        extra_size = 0 if args.multi_pass else agent.actor.used.numel()
        self.replay = Replay(
            agent.task, args.buffer_size, args.num_envs, device, extra_size, share_rare_rewards=args.scale_rewards
        )
        learned = [weights for weights in agent.actor.parameters() if weights.requires_grad]
        self.actor_optimiser = adam(learned, args.actor_learning_rate or args.learning_rate)
        self.critic_optimiser = adam(agent.critic.parameters(), args.learning_rate)
        self.followers: list[tuple[list[Tensor], list[Tensor], float]] = [
            ([*self.actor_target.parameters()], [*agent.actor.parameters()], args.actor_tau or args.tau),
            ([*self.critic_target.parameters()], [*agent.critic.parameters()], args.tau),
        ]

    def observe(self, step: Step) -> None:
        """Follow the scale of new transitions. The replay holds them unscaled."""
        self.agent.scale.observe(step.observation)
        self.scale_reward.observe(step)

    @torch.no_grad()
    def target(self, sequence: list[Batch]) -> Tensor:
        """n rewards, then the target critic's best value among the target actor's proposals at the state after them."""
        args, agent = self.args, self.agent
        sequence = [step._replace(reward=self.scale_reward(step.reward, step.terminated)) for step in sequence]
        reward, discount, observation = n_step_return(
            sequence, gamma_for(agent.task, args.gamma), args.discount_by_duration
        )
        state = agent.scale(observation)
        values = self.critic_target(state, self.actor_target(state).clamp_(-1, 1))
        return reward + discount * only_allowed(values, agent.task.allowed(observation)).amax(dim=1)

    def step(self, optimiser: torch.optim.Optimizer) -> None:
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], self.args.max_grad_norm)
        optimiser.step()

    def update(self, with_actor: bool) -> dict[str, Tensor]:
        """One step on the critic, and if asked one on the actor and the target networks."""
        sequence = self.replay.sample_sequence(self.args.batch_size, self.args.n_step or self.agent.task.reward_delay)
        state = self.agent.scale(sequence[0].observation)
        values = self.agent.critic.taken(state, sequence[0])
        target = self.target(sequence)
        if self.scale_reward.has_large_penalties:
            observation = sequence[0].observation
            best = only_allowed(self.agent.propose(observation)[0], self.agent.task.allowed(observation)).amax(dim=1)
            target = eased_target(values, target, best)
        loss = F.mse_loss(values, target)
        self.critic_optimiser.zero_grad()
        loss.backward()
        self.step(self.critic_optimiser)
        metrics = {"losses/td_loss": loss.detach(), "losses/q_values": values.detach().mean()}
        if with_actor:
            metrics["losses/actor_loss"] = self.update_actor(state, self.agent.task.allowed(sequence[0].observation))
        return metrics

    def update_actor(self, state: Tensor, allowed: Tensor | None) -> Tensor:
        """Climb the critic, then move the target networks. Returns the loss, −ΣQ."""
        proposals = self.agent.actor(state)
        value = total_value(self.agent.critic(state, proposals), allowed)
        (gradient,) = torch.autograd.grad(value, proposals)  # skips the gradients of the critic's weights
        self.actor_optimiser.zero_grad()
        proposals.backward(-inverted_gradient(gradient, proposals.detach()))
        self.step(self.actor_optimiser)
        with torch.no_grad():
            for targets, online, tau in self.followers:
                for target, weights in zip(targets, online, strict=True):
                    target.lerp_(weights, tau)
        return -value.detach()


def exploration(args: Args, episodes: int, progress: float) -> tuple[float, float]:
    """The noise's deviation and the share of uniform choices, given the episodes and the share of the run so far."""
    decayed = episodes / args.noise_decay_episodes if args.noise_decay_episodes else progress / args.noise_decay_share

    def current(start: float | None, end: float) -> float:
        return end if start is None or decayed >= 1 else start + decayed * (end - start)

    return (
        current(args.exploration_noise_start, args.exploration_noise),
        current(args.random_choice_share_start, args.random_choice_share),
    )


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`."""
    agent = load_agent(run_dir, Args, Agent, sample)
    return agent.task.user_policy(agent.act)


def learn(run: Run, learner: Learner, args: Args) -> None:
    """Act, store and update until the run ends."""
    agent = learner.agent
    explore = graphed(agent.explore, run.device)
    update_critic = graphed(partial(learner.update, with_actor=False), run.device)
    update_all = graphed(partial(learner.update, with_actor=True), run.device)
    ladder = torch.ones(args.num_envs, 1, 1, device=run.device)
    if args.noise_ladder and args.num_envs > 1:  # from greedy to wild, with a mean near 1
        ladder *= 3 * torch.linspace(0, 1, args.num_envs, device=run.device)[:, None, None] ** 2

    while run.running():
        progress = run.global_step / args.total_timesteps
        noise, random_share = exploration(args, run.episodes, progress)
        learner.scale_reward.soften(args.fade_penalties * np.interp(progress, [0.3, 0.6], [1, 0]))
        rate = (min(2 * (1 - progress), 1) if args.anneal_lr else 1) * run.ease_in(args.learning_starts)
        set_learning_rate(learner.actor_optimiser, rate * (args.actor_learning_rate or args.learning_rate))
        set_learning_rate(learner.critic_optimiser, rate * args.learning_rate)
        run.log({"charts/exploration_noise": noise, "charts/learning_rate": rate * args.learning_rate})
        run.log({"charts/epsilon": random_share})

        if run.global_step < args.learning_starts and not args.init_from:
            choice, parameters, proposals = agent.act_at_random(run.observation)
        else:  # as tensors, since a CUDA graph would freeze Python numbers
            choice, parameters, proposals = explore(run.observation, noise * ladder, ladder.new_full((), random_share))
        step = run.step(choice, parameters)
        learner.observe(step)
        learner.replay.add(step, extra=None if args.multi_pass else proposals.cpu().numpy())

        for _ in range(args.gradient_steps * run.passed(args.train_frequency, args.learning_starts)):
            run.updates += 1
            run.log(update_critic() if run.updates % args.policy_frequency else update_all())
        run.validate(agent.act)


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
            actor_optimiser=learner.actor_optimiser,
            critic_optimiser=learner.critic_optimiser,
        )
        run.notes["starting_policy"] = args.starting_policy  # scores with and without it do not compare
        learn(run, learner, args)
        run.note(*learner.scale_reward.summary())
        summary = run.finish(agent.act)
        method, start = "MP-DQN" if args.multi_pass else "P-DQN", "on" if args.starting_policy else "off"
        print(f"That is {method}, with the hand-made starting policy {start}.")
        return summary


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
