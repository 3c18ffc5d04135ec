"""Model-predictive control with a learned model, for discrete, continuous and hybrid actions.

A network learns from replay how an action changes the observation, what it pays and whether it ends the episode. There
is no policy network: at every step the agent plays many plans in that model, and takes the first action of the best.
The model is deterministic or Gaussian, alone or an ensemble. Plans are uniform (random shooting), or redrawn around
the best ones (the cross-entropy method). This needs few env steps, and much computation for each.

Chua et al., "Deep Reinforcement Learning in a Handful of Trials using Probabilistic Dynamics Models", NeurIPS 2018,
https://arxiv.org/abs/1805.12114
The model and the paper preset follow ALF, https://github.com/HorizonRobotics/alf

    python algos/mpc.py --env-id Pendulum-v1
    python algos/mpc.py --env-id CatchPoint-v0 --probabilistic --ensemble-size 5

`--preset paper` has the settings of ALF's Pendulum example. Both sources are given the reward function; here it is
learned, unless `--reward-function` names one. docs/mpc.md lists every departure.
"""

import itertools
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.training import (
    BatchSize,
    Count,
    ObservationScaler,
    ObservationScaling,
    Positive,
    PositiveCount,
    PositiveShare,
    Range,
    Replay,
    RewardFence,
    Run,
    RunArgs,
    Scaler,
    Share,
    Step,
    Task,
    Width,
    adamw,
    command_line,
    graphed,
    load_agent,
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "train"]

# The defaults of Args are the general preset. The others list what they change, for every env id ("*") or for one.
# fmt: off
PAPER = {  # ALF's Pendulum example
    "total_timesteps": 10_000, "num_envs": 1, "observation_scaling": "none", "scale_targets": False,
    "probabilistic": True, "std_transform": "exp", "balance_likelihood": False,
    "ensemble_size": 1, "hidden_size": 500, "hidden_layers": 3,
    "learning_rate": 1e-3, "anneal_lr": False, "weight_decay": 1e-4, "batch_size": 32,
    "learning_starts": 0, "train_frequency": 200, "replay_passes": 5.0,
    "planner": "shooting", "num_plans": 5000, "horizon": 25, "hold_probability": 0.0, "gamma": 1.0,
    "random_action_share": 0.0, "eval_frequency": 0,
}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "Pendulum-v1": {
            "total_timesteps": 4000, "num_envs": 10, "ensemble_size": 1, "eval_episodes": 50, "eval_frequency": 0,
        },
        "CatchPoint-v0": {
            "num_envs": 32, "learning_starts": 2000, "ensemble_size": 3, "hidden_size": 32, "horizon": 10,
            "cem_iterations": 4, "gamma": 0.95, "eval_episodes": 300, "validation_episodes": 32,
        },
    },
    "general": {},
    "paper": {"*": PAPER},
}
# fmt: on
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 1e-3, "high": 3e-2, "log": True},
    "horizon": [3, 8, 15, 25],
    "random_action_share": {"low": 0.02, "high": 0.3, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Learn a model and plan in it. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "mpc"
    presets = PRESETS
    search_space = SEARCH_SPACE
    why_not_exported = "it plans each action anew, by drawing plans at random and playing them out in its model"

    # Planning makes every step costly, so runs and evaluations are shorter than in the other scripts.
    total_timesteps: PositiveCount = 10_000
    """env steps summed over all copies, warm-up included"""
    num_envs: Annotated[int, Range(1, 2**16)] = 8
    """copies of the environment that step together"""
    eval_episodes: Annotated[int, Range(1, 10**7)] = 16
    """fresh episodes that score the final policy"""
    eval_frequency: Count = 5000
    """env steps between validations of the current policy; 0 for none"""
    validation_episodes: Annotated[int, Range(1, 10**7)] = 8
    """episodes in each validation"""

    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all"""
    scale_targets: bool = True
    """standardise the changes and rewards that the model learns"""

    probabilistic: bool = False
    """predict a Gaussian over the change of the observation, and plan with samples of it"""
    std_transform: Literal["softplus", "exp"] = "softplus"
    """what makes that Gaussian's deviation positive"""
    balance_likelihood: bool = True
    """weight each prediction's likelihood by its variance, so that exact ones do not drown the reward's loss"""
    ensemble_size: Annotated[int, Range(1, 64)] = 2
    """models, each with its own batches; a plan is worth its mean return in them"""
    hidden_size: Width = 64
    """units in each hidden layer"""
    hidden_layers: Annotated[int, Range(1, 16)] = 2
    """hidden layers in each model"""
    learning_rate: Positive = 1e-2
    """Adam's rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the second half of the run"""
    weight_decay: Share = 0.0
    """each update shrinks the weights by this times the learning rate, as AdamW does"""
    batch_size: BatchSize = 256
    """transitions for each model in each update"""
    buffer_size: PositiveCount = 100_000
    """transitions in the replay"""
    learning_starts: Count = 1000
    """env steps with uniform actions, before the first update"""
    train_frequency: PositiveCount = 2
    """env steps between rounds of updates"""
    gradient_steps: PositiveCount = 1
    """updates in each round"""
    replay_passes: Annotated[float, Range(0, 10**6, exclude_low=True)] | None = None
    """make each round as long as this many passes over the replay; None to go by --gradient-steps"""

    planner: Literal["cem", "shooting"] = "cem"
    """shooting: one batch of uniform plans; cem: further batches, each drawn around the best of the last"""
    num_plans: Annotated[int, Range(1, 2**16)] = 64
    """plans in each batch, for each copy of the environment"""
    horizon: Annotated[int, Range(1, 1000)] = 15
    """env steps in a plan; rewards beyond them are not seen"""
    cem_iterations: Annotated[int, Range(1, 100)] = 3
    """batches of plans for each action, the uniform one included"""
    elite_share: PositiveShare = 0.1
    """share of a batch that the next one is fitted to"""
    hold_probability: Share = 1.0
    """the most that a plan is likely to keep its last step's random draw; plans range evenly from 0 to this"""
    gamma: Share = 0.99
    """discount for each env step"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead, as the model predicts it"""
    reward_function: str | None = None
    """my_module:my_function, to plan with in place of the learned reward; docs/mpc.md gives its arguments"""
    random_action_share: Share = 0.1
    """share of exploring steps that take a uniform action"""


MAX_CHOICES = 1024
MAX_NUMBERS = 2**27  # in one copy's plans, in the weights, and in an update: half a GiB each


def planning_numbers(args: Args, task: Task) -> int:
    """About how many numbers it takes to play one copy's plans."""
    inputs = task.observation_size + task.actions.num_choices + task.actions.num_slots
    return args.ensemble_size * args.num_plans * (args.hidden_size + args.horizon * inputs)


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    layout = task.actions
    if layout.num_choices > MAX_CHOICES:
        raise UsageError(
            f"{args.env_id} has {layout.num_choices:,} joint choices, and planning takes up to {MAX_CHOICES:,}. "
            "Use algos/ppo.py, which suits many choices."
        )
    units = args.hidden_layers * args.hidden_size + task.observation_size + layout.num_choices + layout.num_slots
    for what, numbers, flags in (
        ("The plans for one action", planning_numbers(args, task), "--num-plans, --horizon"),
        ("The weights", args.ensemble_size * units * args.hidden_size, "--hidden-size, --hidden-layers"),
        ("The activations of an update", args.ensemble_size * units * args.batch_size, "--batch-size, --hidden-size"),
    ):
        if numbers > MAX_NUMBERS:
            raise UsageError(
                f"{what} would hold {numbers:,} numbers, and the limit is {MAX_NUMBERS:,}. Lower {flags} or "
                "--ensemble-size. For images, use algos/ppo.py."
            )
    if args.planner == "cem" and num_elites(args) >= args.num_plans:
        raise UsageError(
            "Every plan would be an elite, so the cross-entropy method would select nothing. "
            "Raise --num-plans, lower --elite-share, or use --planner shooting."
        )


def num_elites(args: Args) -> int:
    return max(round(args.elite_share * args.num_plans), 1)


# From observations [B, S], choices [B], parameters [B, P] in [-1, 1] and next observations [B, S] to rewards [B].
RewardFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
REWARD_FORM = "It must take tensors (observation, choice, parameters, next_observation) and return one reward a row."


def import_reward_function(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"--reward-function {name!r} cannot be imported ({error}). Write it as my_module:my_function, where "
            "my_module is installed or lies in the current folder."
        ) from error


def check_reward_function(function: RewardFunction, task: Task, device: torch.device) -> None:
    """Try it on a batch of zeros. A column of rewards would otherwise fail only once planning begins."""
    rows = 3 if task.observation_size == 2 else 2  # so that mixing up the axes shows
    observation = torch.zeros(rows, task.observation_size, device=device)
    choice, parameters = observation[:, 0].long(), observation.new_zeros(rows, task.actions.num_parameters)
    try:
        reward = function(observation, choice, parameters, observation)
    except TypeError as error:
        raise UsageError(f"The reward function cannot be called ({error}). {REWARD_FORM}") from error
    if not isinstance(reward, Tensor) or reward.shape != (rows,):
        found = f"shape {tuple(reward.shape)}" if isinstance(reward, Tensor) else type(reward).__name__
        raise UsageError(f"The reward function returned {found}, not a tensor of shape ({rows},). {REWARD_FORM}")
    if not reward.is_floating_point():
        raise UsageError(f"The reward function returned a tensor of {reward.dtype}. Convert it with .float().")


# Networks. E is the ensemble, B the batch, S the observation, K the number of choices, D all their parameters, and P
# the most that one choice uses. The model sees an action as K one-hot numbers, then D parameters, 0 where unused.


class TargetScaler(Scaler):
    """Standardises without a limit, since a rare large reward is no outlier, and can undo that."""

    def __init__(self, size: int, robust: bool = False) -> None:
        super().__init__(size, robust)
        self.gain = nn.Buffer(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.spread

    def update(self, batch: Tensor) -> None:
        super().update(batch)
        self.gain.copy_((self.squares.clamp(min=0) / self.count).sqrt())  # what has never varied is predicted exactly

    def undo(self, x: Tensor) -> Tensor:
        return (x * self.gain).add_(self.centre)


class Prediction(NamedTuple):
    """A model's outputs, in scaled units. The reward has two, as an episode's last reward is often unlike the rest."""

    change: Tensor  # [..., S]
    raw_std: Tensor  # [..., S] if the model is probabilistic, else [..., 0]
    reward: Tensor  # [..., 1], if the episode goes on
    last_reward: Tensor  # [..., 1], if it ends
    termination: Tensor  # [..., 1], a logit
    discount: Tensor  # [..., 1], the logit of gamma ** duration


def standard_deviation(raw: Tensor, transform: str) -> Tensor:
    # Without a floor, the likelihood of a feature that has no noise would grow for ever.
    return F.softplus(raw) + 0.01 if transform == "softplus" else raw.clamp(-20, 2).exp()


class Model(nn.Module):
    """An ensemble with stacked weights, so that each layer of all members is one batched product."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.args, size = args, task.observation_size
        self.scale = ObservationScaler(task, args.observation_scaling)
        self.scale_change, self.scale_reward = TargetScaler(size, self.scale.mode == "robust"), TargetScaler(1)
        self.output_sizes = [size, size * args.probabilistic, 1, 1, 1, 1]  # as the fields of Prediction
        inputs = size + task.actions.num_choices + task.actions.num_slots
        widths = [inputs, *[args.hidden_size] * args.hidden_layers, sum(self.output_sizes)]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in itertools.pairwise(widths):
            weight = nn.init.trunc_normal_(torch.empty(args.ensemble_size, fan_out, fan_in))  # cut at two deviations
            self.weights.append(weight * 0.5 / math.sqrt(fan_in))
            self.biases.append(torch.zeros(args.ensemble_size, fan_out, 1))

    def forward(self, observation: Tensor, action: Tensor) -> Prediction:
        """From [E, B, S] and [E, B, K + D]. Inside, the batch is the last axis, which a CPU multiplies faster."""
        *hidden, (last_weight, last_bias) = zip(self.weights.parameters(), self.biases.parameters(), strict=True)
        x = torch.cat([self.scale(observation).mT, action.mT], dim=1)
        for weight, bias in hidden:
            x = F.silu(torch.baddbmm(bias, weight, x), inplace=not torch.is_grad_enabled())
        return Prediction(*torch.baddbmm(last_bias, last_weight, x).mT.split_with_sizes(self.output_sizes, dim=2))

    def next_observation(self, observation: Tensor, prediction: Prediction, noise: Tensor) -> Tensor:
        """s + Δ, where a probabilistic model makes its sample of Δ from standard normal `noise`."""
        change = prediction.change
        if self.args.probabilistic:
            change = change.addcmul(standard_deviation(prediction.raw_std, self.args.std_transform), noise)
        return self.scale_change.undo(change).add_(observation)


# Planning. N is the number of copies, M the plans for each, and H the horizon. A step of a plan is K scores in [0, 1],
# of which the highest allowed one is the choice, then D parameters.


def plan_return(reward: Tensor, discount: Tensor) -> Tensor:
    """Sum rewards [H, ...], each weighted by the discounts [H, ...] of all the steps before it."""
    return reward[0] + (reward[1:] * discount[:-1].cumprod(dim=0)).sum(dim=0)


def hold(draws: Tensor, keep: Tensor) -> Tensor:
    """Where `keep` [H, N, M] is true, repeat the step before in `draws` [H, N, M, K + D]."""
    steps = list(draws)
    for step in range(1, len(steps)):
        steps[step] = torch.where(keep[step, ..., None], steps[step - 1], steps[step])
    return torch.stack(steps)


def refit(actions: Tensor, used: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance over those elites (axis 2) that used it.

    The old distribution counts as one more elite, so a column that none used keeps it, and nothing collapses at once.
    """
    count = used.sum(dim=2, keepdim=True) + 1
    mean = (mean + (used * actions).sum(dim=2, keepdim=True)) / count
    return mean, (variance + (used * (actions - mean).square()).sum(dim=2, keepdim=True)) / count


class Agent(nn.Module):
    """All that is needed to act: the model, and the search for a good plan in it."""

    def __init__(self, task: Task, args: Args, reward_function: RewardFunction | None = None) -> None:
        super().__init__()
        self.task, self.args, self.reward_function = task, args, reward_function
        self.generator: torch.Generator | None = None  # None draws from torch's global one
        self.model = Model(task, args)
        self.num_choices = count = task.actions.num_choices
        self.slots = nn.Buffer(torch.tensor(task.actions.slots), persistent=False)  # [K, P], -1 where unused
        owned = torch.zeros(count, 1 + task.actions.num_slots).scatter_(1, 1 + self.slots, 1.0)[:, 1:]
        self.columns = nn.Buffer(torch.cat([torch.eye(count), owned], dim=1), persistent=False)  # those each uses

    def encode(self, choice: Tensor, parameters: Tensor) -> Tensor:
        """Choices [B] and their parameters [B, P] as the model sees them, [B, K + D]."""
        slots = self.slots.index_select(0, choice)
        one_hot = parameters.new_zeros(len(choice), self.columns.shape[1]).scatter_(1, choice[:, None], 1.0)
        return one_hot.scatter_add_(1, self.num_choices + slots, parameters * (slots >= 0))

    def decode(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `encode`."""
        choice = action[:, : self.num_choices].argmax(dim=1)
        slots = self.slots.index_select(0, choice)
        return choice, action.gather(1, self.num_choices + slots) * (slots >= 0)

    def execute(self, step: Tensor, observation: Tensor) -> Tensor:
        """The actions [B, K + D] that a step of B plans takes at predicted observations [E, B, S]."""
        count = self.num_choices
        if count == 1:
            return step
        scores = step[:, :count]
        # The mask is part of the observation, so after the first step the members predict it.
        if self.task.masked and (allowed := self.task.allowed(observation.mean(dim=0) - 0.5)) is not None:
            scores = scores + 2 * allowed
        return self.columns.index_select(0, scores.argmax(dim=1)) * F.pad(step[:, count:], (count, 0), value=1.0)

    def simulate(self, observation: Tensor, plans: Tensor) -> tuple[Tensor, Tensor]:
        """Play plans [H, N, M, K + D] from observations [N, S]. Gives their returns [N, M], and the actions taken."""
        args, model = self.args, self.model
        horizon, copies, count, _ = plans.shape
        observation = observation.repeat_interleave(count, dim=0).expand(args.ensemble_size, -1, -1)
        # All plans meet the same noise, so that none wins by luck.
        shape = horizon, args.ensemble_size, 1, self.task.observation_size
        noises = torch.randn(shape, device=plans.device, generator=self.generator)
        observations, actions, outcomes = [observation], [], []
        for step, noise in zip(plans.flatten(1, 2), noises, strict=True):
            actions.append(self.execute(step, observations[-1]))
            prediction = model(observations[-1], actions[-1].expand(args.ensemble_size, -1, -1))
            observations.append(model.next_observation(observations[-1], prediction, noise))
            outcomes.append(prediction[2:])

        action = torch.stack(actions)
        reward, last_reward, termination, discount = map(torch.stack, zip(*outcomes, strict=True))  # [H, E, N·M, 1]
        ends = termination.sigmoid()
        if self.reward_function is None:
            reward = model.scale_reward.undo(reward.lerp(last_reward, ends))
        else:
            path, taken = torch.stack(observations), action[:, None].expand(-1, args.ensemble_size, -1, -1)
            before, taken, after = (x.flatten(0, 2) for x in (path[:-1], taken, path[1:]))
            reward = self.reward_function(before, *self.decode(taken), after).reshape(reward.shape)
        returns = plan_return(reward, (1 - ends) * (discount.sigmoid() if args.discount_by_duration else args.gamma))
        return returns.mean(dim=0).view(copies, count).nan_to_num(-math.inf), action.view(plans.shape)

    def draw(self, observation: Tensor) -> Tensor:
        """Uniform numbers [H, N, M, K + D]. Plans hold them, as independent steps rarely push one way for long."""
        args, device = self.args, observation.device
        shape = args.horizon, len(observation), args.num_plans
        draws = torch.rand(*shape, self.columns.shape[1], device=device, generator=self.generator)
        chance = torch.linspace(0, args.hold_probability, args.num_plans, device=device)
        return hold(draws, torch.rand(shape, device=device, generator=self.generator) < chance)

    def search(self, observation: Tensor) -> Tensor:
        """The first action [N, K + D] of each copy's best plan."""
        args, count = self.args, self.num_choices
        is_score = torch.arange(self.columns.shape[1], device=observation.device) < count
        draws = self.draw(observation)
        plans = torch.where(is_score, draws if count > 1 else 1.0, 2 * draws - 1)
        returns, actions = self.simulate(observation, plans)

        # The uniform distribution's moments. The mean of a one-hot column is that choice's probability.
        mean, variance = is_score / count, torch.full_like(self.columns[0], 1 / 3)
        for _ in range(args.cem_iterations - 1 if args.planner == "cem" else 0):
            elites = actions.take_along_dim(returns.topk(num_elites(args), dim=1).indices[None, ..., None], dim=2)
            used = (elites[..., :count] @ self.columns).masked_fill(is_score, 1.0)
            mean, variance = refit(elites, used, mean, variance)
            draws = self.draw(observation)
            scores = draws[..., :count] ** (1 / mean[..., :count]) if count > 1 else torch.ones_like(draws[..., :1])
            normal = math.sqrt(2) * (2 * draws[..., count:] - 1).erfinv()
            parameters = (mean[..., count:] + variance[..., count:].sqrt() * normal).clamp(-1, 1)
            plans = torch.cat([scores, parameters], dim=3)
            plans[:, :, 0] = elites[:, :, 0]  # the best so far stays in
            returns, actions = self.simulate(observation, plans)
        return actions[0].take_along_dim(returns.argmax(dim=1)[:, None, None], dim=1).squeeze(1)

    @torch.no_grad()
    def act(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Choices and parameters without exploration. Copies plan together, as many as fit a CPU's cache or a GPU."""
        room = 2**19 if observation.is_cpu else MAX_NUMBERS
        groups = observation.split(max(room // planning_numbers(self.args, self.task), 1))
        return self.decode(torch.cat([self.search(group) for group in groups]))


# Losses. Each takes tensors [E, B, features], and adds up the members' means.


def squared_loss(prediction: Tensor, target: Tensor) -> Tensor:
    return 0.5 * len(target) * F.mse_loss(prediction, target)


def gaussian_loss(mean: Tensor, std: Tensor, target: Tensor, balance: bool) -> Tensor:
    """−log p(target) under a diagonal Gaussian. Balanced, it has the gradient of `squared_loss` on the mean."""
    loss = 0.5 * ((target - mean) / std).square() + std.log() + 0.5 * math.log(2 * math.pi)
    if balance:  # β-NLL with β = 1 (Seitzer et al., 2022); at each input the best mean and deviation stay the same
        loss = loss * std.detach().square() / target.shape[2]
    return loss.mean(dim=1).sum()


def probability_loss(logit: Tensor, target: Tensor) -> Tensor:
    return len(target) * F.binary_cross_entropy_with_logits(logit, target)


class Learner:
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        self.args, self.agent, self.device = args, agent.to(device), device
        self.replay, self.fence = Replay(agent.task, args.buffer_size, args.num_envs, device), RewardFence()
        self.optimiser = adamw(agent.parameters(), args.learning_rate, args.weight_decay)

    def observe(self, step: Step) -> None:
        """Store new transitions, and follow their scale. The replay holds them unscaled."""
        step = step._replace(reward=self.fence(step.reward))
        self.replay.add(step)
        model = self.agent.model
        model.scale.observe(step.observation)
        if self.args.scale_targets:
            model.scale_change.update(torch.as_tensor(step.next_observation - step.observation, device=self.device))
            model.scale_reward.update(torch.as_tensor(step.reward[:, None], device=self.device))

    def update(self) -> dict[str, Tensor]:
        """One step on every member, each with a batch of its own."""
        args, agent, model = self.args, self.agent, self.agent.model
        batch = self.replay.sample(args.ensemble_size * args.batch_size)

        def by_member(x: Tensor) -> Tensor:
            return x.reshape(args.ensemble_size, args.batch_size, -1)

        prediction = model(by_member(batch.observation), by_member(agent.encode(batch.choice, batch.parameters)))
        # The last transition of an episode holds its true last observation, so no change spans a reset.
        change = model.scale_change(by_member(batch.next_observation - batch.observation))
        if args.scale_targets:
            change = change.clamp(-100, 100)  # or one wild reading would swamp its batch
        reward, terminated = model.scale_reward(by_member(batch.reward)), by_member(batch.terminated)
        if args.probabilistic:
            std = standard_deviation(prediction.raw_std, args.std_transform)
            dynamics_loss = gaussian_loss(prediction.change, std, change, args.balance_likelihood)
        else:
            dynamics_loss = squared_loss(prediction.change, change)
        losses = {
            "losses/dynamics_loss": dynamics_loss,
            "losses/reward_loss": squared_loss(prediction.reward.lerp(prediction.last_reward, terminated), reward),
            "losses/termination_loss": probability_loss(prediction.termination, terminated),
        }
        if args.discount_by_duration:
            discount = args.gamma ** by_member(batch.duration)
            losses["losses/discount_loss"] = probability_loss(prediction.discount, discount)
        self.optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        self.optimiser.step()
        if agent.reward_function is not None:  # shows whether the function agrees with the environment
            with torch.no_grad():
                known = agent.reward_function(batch.observation, batch.choice, batch.parameters, batch.next_observation)
            losses["charts/reward_function_error"] = (known - batch.reward).abs().mean()
        return {name: loss.detach() for name, loss in losses.items()}


def updates_in_round(args: Args, stored: int) -> int:
    return math.ceil(args.replay_passes * stored / args.batch_size) if args.replay_passes else args.gradient_steps


def load_policy(
    run_dir: str | Path, reward_function: RewardFunction | None = None, sample: bool = False
) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    Loading imports nothing that a run names. If it was trained with `--reward-function`, pass the function itself.
    """
    agent = load_agent(run_dir, Args, partial(Agent, reward_function=reward_function), sample)
    if reward_function is not None:
        check_reward_function(reward_function, agent.task, torch.device("cpu"))
    elif agent.args.reward_function is not None:
        raise UsageError(
            f"This run plans with the reward function {agent.args.reward_function!r}, and loading a run never imports "
            "code. Import it yourself, and call load_policy(run_dir, reward_function=that_function)."
        )
    agent.generator = torch.Generator().manual_seed(agent.args.seed)  # planning must not draw the caller's numbers
    return agent.task.user_policy(agent.act)


def learn(run: Run, learner: Learner, args: Args) -> None:
    """Act, store and update until the run ends."""
    plan, update = graphed(learner.agent.act, run.device), graphed(learner.update, run.device)

    while run.running():
        progress = run.global_step / args.total_timesteps
        rate = min(2 * (1 - progress), 1) if args.anneal_lr else 1
        set_learning_rate(learner.optimiser, rate * args.learning_rate)
        run.log({"charts/learning_rate": rate * args.learning_rate})

        choice, parameters = run.envs.random_actions()
        if run.updates:  # before that, there is nothing to plan in
            best_choice, best_parameters = plan(torch.as_tensor(run.envs.observation, device=run.device))
            at_random = (torch.rand(args.num_envs) < args.random_action_share).numpy()
            choice = np.where(at_random, choice, best_choice.cpu().numpy())
            parameters = np.where(at_random[:, None], parameters, best_parameters.cpu().numpy())
        learner.observe(run.step(choice, parameters))

        rounds = run.passed(args.train_frequency, args.learning_starts)
        for _ in range(rounds * updates_in_round(args, len(learner.replay))):
            run.updates += 1
            run.log(update())
        run.validate(learner.agent.act)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        check_settings(args, run.task)
        reward_function = None
        if args.reward_function is not None:
            reward_function = import_reward_function(args.reward_function)
            check_reward_function(reward_function, run.task, run.device)
        agent = Agent(run.task, args, reward_function)
        learner = Learner(agent, args, run.device)
        run.start(agent=agent, replay=learner.replay, optimiser=learner.optimiser)
        learn(run, learner, args)
        return run.finish(agent.act)


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
