"""Model-predictive control with a learned model, for discrete, continuous and hybrid actions.

A network learns from replay how an action changes the observation, what it pays and whether it ends the episode. There
is no policy network: at every step the agent plays many plans in that model, and takes the first action of the best.
The model is deterministic or Gaussian, alone or an ensemble. Plans are uniform (random shooting), or redrawn around
the best ones (the cross-entropy method). A learned value stands for all that follows a plan, so plans can be short.

Chua et al., "Deep Reinforcement Learning in a Handful of Trials using Probabilistic Dynamics Models" (PETS),
NeurIPS 2018, https://arxiv.org/abs/1805.12114
The value at a plan's end is as in TD-MPC (Hansen et al., ICML 2022), https://arxiv.org/abs/2203.04955
The model and the paper preset follow ALF, https://github.com/HorizonRobotics/alf

    python algos/mpc.py --env-id HardGoal-v0
    python algos/mpc.py --env-id CatchPoint-v0 --no-terminal-value --probabilistic --ensemble-size 5

`--preset paper` has the settings of ALF's Pendulum example. PETS and ALF are given the reward function; here it is
learned, unless `--reward-function` names one. docs/mpc.md lists every departure.
"""

import contextlib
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
    Batch,
    BatchSize,
    Count,
    NonNegative,
    ObservationScaler,
    ObservationScaling,
    Positive,
    PositiveCount,
    PositiveShare,
    Range,
    Replay,
    RewardFence,
    RewardScaler,
    Run,
    RunArgs,
    Scaler,
    Share,
    Step,
    Task,
    Width,
    adamw,
    command_line,
    gamma_for,
    graphed,
    load_agent,
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "train"]

# The defaults of Args are the general preset. The others list what they change, for every env id ("*") or for one.
# fmt: off
PETS = {"terminal_value": False, "recall": False, "curiosity": 0.0, "fade_penalties": False}  # none of our additions
WARM_START = {"curiosity": 0.0, "fade_penalties": False}  # for --init-from
PAPER = PETS | {  # ALF's Pendulum example
    "total_timesteps": 10_000, "num_envs": 1, "observation_scaling": "none", "scale_targets": False,
    "probabilistic": True, "std_transform": "exp", "balance_likelihood": False,
    "ensemble_size": 1, "hidden_size": 500, "hidden_layers": 3,
    "learning_rate": 1e-3, "anneal_lr": False, "weight_decay": 1e-4, "batch_size": 32,
    "learning_starts": 0, "train_frequency": 200, "replay_passes": 5.0,
    "planner": "shooting", "num_plans": 5000, "horizon": 25, "hold_probability": 0.0, "gamma": 1.0,
    "random_action_share": 0.0, "eval_episodes": 16, "eval_frequency": 0,
}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "Pendulum-v1": PETS | {
            "total_timesteps": 4000, "num_envs": 10, "ensemble_size": 1, "weight_decay": 0.0, "learning_starts": 1000,
            "train_frequency": 2, "cem_iterations": 3, "gamma": 0.99, "random_action_share": 0.1,
            "eval_episodes": 50, "eval_frequency": 0,
        },
    },
    "general": {},
    "paper": {"*": PAPER},
}
# fmt: on
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 1e-3, "high": 3e-2, "log": True},
    "horizon": [1, 2, 4, 8],
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99],
    "random_action_share": {"low": 0.02, "high": 0.3, "log": True},
}
LONG_HORIZON = 15  # for plans that end with no value


@dataclass(kw_only=True)
class Args(RunArgs):
    """Learn a model and plan in it. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "mpc"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 5000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_targets", "std_transform")
    why_not_exported = "it plans each action anew, by drawing plans at random and playing them out in its model"

    total_timesteps: PositiveCount = 30_000
    """env steps summed over all copies, warm-up included"""
    num_envs: Annotated[int, Range(1, 2**16)] = 16
    """copies of the environment that step together"""

    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all"""
    scale_targets: bool = True
    """standardise the changes and rewards that the model learns, and share rare large rewards among like steps"""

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
    weight_decay: Share = 0.05
    """each update shrinks the weights by this times the learning rate, as AdamW does"""
    batch_size: BatchSize = 256
    """transitions for each model in each update"""
    buffer_size: PositiveCount = 100_000
    """transitions in the replay"""
    learning_starts: Count = 2000
    """env steps with uniform actions, before the first update"""
    train_frequency: PositiveCount = 4
    """env steps between rounds of updates"""
    gradient_steps: PositiveCount = 1
    """updates in each round"""
    replay_passes: Annotated[float, Range(0, 10**6, exclude_low=True)] | None = None
    """make each round as long as this many passes over the replay; None to go by --gradient-steps"""

    planner: Literal["cem", "shooting"] = "cem"
    """shooting: one batch of uniform plans; cem: further batches, each drawn around the best of the last"""
    num_plans: Annotated[int, Range(1, 2**16)] = 64
    """plans in each batch, for each copy of the environment"""
    horizon: Annotated[int, Range(1, 1000)] = 1
    """env steps in a plan; by default 1, or 15 where plans end with no value"""
    terminal_value: bool = True
    """learn the value of an observation, and add that of a plan's last one to its return"""
    recall: bool = True
    """begin some plans with the actions lately taken at the most similar observations"""
    cem_iterations: Annotated[int, Range(1, 100)] = 2
    """batches of plans for each action, the uniform one included"""
    elite_share: PositiveShare = 0.1
    """share of a batch that the next one is fitted to"""
    hold_probability: Share = 1.0
    """the most that a plan is likely to keep its last step's random draw; plans range evenly from 0 to this"""
    gamma: Share | None = None
    """discount for each env step; None for 0.95, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead, as the model predicts it"""
    reward_function: str | None = None
    """my_module:my_function, to plan with in place of the learned reward; docs/mpc.md gives its arguments"""

    random_action_share: Share = 0.05
    """share of exploring steps that take a uniform action"""
    curiosity: NonNegative = 2.0
    """reward for the members' disagreement about a step, in deviations of the reward; it is gone by half of the run"""
    fade_penalties: bool = True
    """forgive penalties for 30% of the run, so that giving up gains nothing; they are back in full at 60%"""

    def derived(self) -> dict[str, Any]:
        if self.terminal_value and self.reward_function is None:
            return {}
        return {"horizon": LONG_HORIZON} | ({} if self.reward_function is None else {"terminal_value": False})


MAX_CHOICES = 1024
MAX_NUMBERS = 2**27  # in one copy's plans, in the weights, and in an update: half a GiB each
MENU_SIZE = 16  # with --recall, the most choices that one search considers
RECALLED, REMEMBERED = 8, 2048  # a search recalls this many actions, of this many newest ones
RECENT = 8192  # the value is that of the behaviour in this many newest steps


def plan_layout(args: Args, task: Task) -> tuple[Tensor, int]:
    """The parameter slots [K, P] of each choice that a search considers, -1 where unused, and how many there are."""
    layout = task.actions
    if args.recall and layout.num_choices > MENU_SIZE:  # any choice can have any place on the menu
        count = MENU_SIZE * layout.num_parameters
        return torch.arange(count).view(MENU_SIZE, layout.num_parameters), count
    return torch.tensor(layout.slots), layout.num_slots


def planning_numbers(args: Args, task: Task) -> int:
    """About how many numbers it takes to play one copy's plans."""
    slots, num_slots = plan_layout(args, task)
    inputs = task.observation_size + len(slots) + num_slots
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
    if args.recall and REMEMBERED * task.observation_size > MAX_NUMBERS:
        raise UsageError(
            f"Observations of {task.observation_size:,} numbers are too large to remember {REMEMBERED:,} of. "
            "Pass --no-recall. For images, use algos/ppo.py."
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
        with contextlib.chdir(Path.cwd()):  # come back, if the module changes folder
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
        slots = torch.tensor(task.actions.slots)
        own_inputs = size + torch.cat([torch.arange(len(slots))[:, None], len(slots) + slots], dim=1)
        self.own_inputs = nn.Buffer(own_inputs, persistent=False)  # [K, 1 + P]: the only ones that are not 0
        self.uses = nn.Buffer(slots >= 0, persistent=False)  # [K, P]

    def forward(self, observation: Tensor, choice: Tensor, parameters: Tensor) -> Prediction:
        """From [E, B, S], [E, B] and [E, B, P], where unused parameters are 0."""
        (first, bias), *rest = zip(self.weights.parameters(), self.biases.parameters(), strict=True)
        x = torch.baddbmm(bias.mT, self.scale(observation), first[..., : observation.shape[2]].mT)
        x = x.add_(self.embed(choice, parameters, first.mT))
        for weight, bias in rest:
            x = torch.baddbmm(bias.mT, F.silu(x, inplace=not torch.is_grad_enabled()), weight.mT)
        return Prediction(*x.split_with_sizes(self.output_sizes, dim=2))

    def embed(self, choice: Tensor, parameters: Tensor, weight: Tensor) -> Tensor:
        """The action's K + D inputs times their weights. For speed with many choices, it skips those that are 0."""
        members, inputs, width = weight.shape
        table = weight.reshape(members * inputs, width).contiguous()  # one member's rows after another's
        first_rows = inputs * torch.arange(members, device=choice.device)
        rows = (first_rows[:, None, None] + F.embedding(choice, self.own_inputs)).flatten(0, 1)
        factors = F.pad(parameters, (1, 0), value=1.0).flatten(0, 1)
        return F.embedding_bag(rows, table, mode="sum", per_sample_weights=factors).view(members, -1, width)

    def next_observation(self, observation: Tensor, prediction: Prediction, noise: Tensor) -> Tensor:
        """s + Δ, where a probabilistic model makes its sample of Δ from standard normal `noise`."""
        change = prediction.change
        if self.args.probabilistic:
            change = change.addcmul(standard_deviation(prediction.raw_std, self.args.std_transform), noise)
        return self.scale_change.undo(change).add_(observation)


class Critic(nn.Sequential):
    """The value [..., 1] of scaled observations [..., S], in the units of a `RewardScaler`."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__(nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))


class Memory(nn.Module):
    """The newest actions, and where they were taken. It proposes plans, as a policy network does in TD-MPC."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.observation = nn.Buffer(torch.zeros(REMEMBERED, task.observation_size))
        self.choice = nn.Buffer(torch.zeros(REMEMBERED, dtype=torch.int64))
        self.parameter = nn.Buffer(torch.zeros(REMEMBERED, task.actions.num_parameters))

    def add(self, step: Step) -> None:
        for old, new in zip(self.buffers(), (step.observation, step.choice, step.parameters), strict=True):
            old.copy_(torch.cat([old, torch.as_tensor(new).to(old)])[-REMEMBERED:])

    def recall(self, observation: Tensor, scale: Scaler, count: int) -> tuple[Tensor, Tensor]:
        """The choices [N, count] and parameters [N, count, P] that were taken nearest to observations [N, S]."""
        nearest = torch.cdist(scale(observation), scale(self.observation)).topk(count, largest=False).indices
        return self.choice[nearest], self.parameter[nearest]


# Planning. N is the number of copies, M the plans for each, and H the horizon. A search picks from a menu [N, K] of
# choices, which is all of them unless there are many. A step of a plan is K scores in [0, 1], of which the highest
# allowed one is the choice, then D parameters.


def plan_return(reward: Tensor, discount: Tensor) -> Tensor:
    """Sum rewards [H, ...], each weighted by the discounts [H, ...] of all the steps before it."""
    return reward[0] + (reward[1:] * discount[:-1].cumprod(dim=0)).sum(dim=0)


def disagreement(change: Tensor) -> Tensor:
    """How far the members' predictions [E, B, S] lie from their mean, [B, 1]. It is large where data is scarce."""
    return (change - change.mean(dim=0)).abs().mean(dim=0).mean(dim=1, keepdim=True)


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
        self.critic = Critic(task.observation_size, args.hidden_size) if args.terminal_value else None
        self.scale_value = RewardScaler(
            self.gamma, args.terminal_value, may_centre=not args.discount_by_duration, undoable=True
        )
        self.memory = Memory(task) if args.recall else None
        slots, num_slots = plan_layout(args, task)
        self.num_choices = count = len(slots)
        self.slots = nn.Buffer(slots, persistent=False)
        owned = torch.zeros(count, 1 + num_slots).scatter_(1, 1 + slots, 1.0)[:, 1:]
        self.columns = nn.Buffer(torch.cat([torch.eye(count), owned], dim=1), persistent=False)  # those each uses

    @property
    def gamma(self) -> float:
        return gamma_for(self.task, self.args.gamma, usual=0.95)

    def shortlist(self, observation: Tensor, recalled: Tensor) -> Tensor:
        """A menu from too many choices: those `recalled` [N, R], then others at random. Allowed ones come first."""
        shape = len(observation), self.task.actions.num_choices
        scores = torch.rand(shape, device=observation.device, generator=self.generator).scatter_(1, recalled, 1.0)
        if (allowed := self.task.allowed(observation)) is not None:
            scores = scores + 2 * allowed
        return scores.topk(MENU_SIZE).indices

    def encode(self, choice: Tensor, parameters: Tensor, menu: Tensor) -> Tensor:
        """Choices [N, M] and their parameters [N, M, P] as steps of plans, [N, M, K + D]."""
        place = (choice[..., None] == menu[:, None]).byte().argmax(dim=2)
        slots = self.slots[place]
        one_hot = parameters.new_zeros(*choice.shape, self.columns.shape[1]).scatter_(2, place[..., None], 1.0)
        return one_hot.scatter_add_(2, self.num_choices + slots, parameters * (slots >= 0))

    def decode(self, action: Tensor, menu: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `encode`."""
        place = action[..., : self.num_choices].argmax(dim=2)
        choice, slots = menu.gather(1, place), F.embedding(place, self.slots)
        return choice, action.gather(2, self.num_choices + slots) * F.embedding(choice, self.model.uses)

    def execute(self, step: Tensor, observation: Tensor, menu: Tensor) -> Tensor:
        """The actions [N, M, K + D] that a step of the plans takes at predicted observations [E, N·M, S]."""
        count = self.num_choices
        if count == 1:
            return step
        scores = step[..., :count]
        # The mask is part of the observation, so after the first step the members predict it.
        if self.task.masked and (allowed := self.task.allowed(observation.mean(dim=0) - 0.5)) is not None:
            scores = scores + 2 * allowed.unflatten(0, step.shape[:2]).take_along_dim(menu[:, None], dim=2)
        return F.embedding(scores.argmax(dim=2), self.columns) * F.pad(step[..., count:], (count, 0), value=1.0)

    def simulate(
        self, observation: Tensor, plans: Tensor, menu: Tensor, curiosity: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Play plans [H, N, M, K + D] from observations [N, S]. Gives their returns [N, M], and the actions taken."""
        args, model = self.args, self.model
        horizon, copies, count, _ = plans.shape
        observation = observation.repeat_interleave(count, dim=0).expand(args.ensemble_size, -1, -1)
        # All plans meet the same noise, so that none wins by luck.
        shape = horizon, args.ensemble_size, 1, self.task.observation_size
        noises = torch.randn(shape, device=plans.device, generator=self.generator)
        actions, rewards, discounts = [], [], []  # the last two of [E, N·M, 1]
        for step, noise in zip(plans, noises, strict=True):
            actions.append(self.execute(step, observation, menu))
            choice, parameters = (torch.stack([x.flatten(0, 1)] * len(noise)) for x in self.decode(actions[-1], menu))
            prediction = model(observation, choice, parameters)
            next_observation = model.next_observation(observation, prediction, noise)
            ends = prediction.termination.sigmoid()
            if self.reward_function is None:
                reward = model.scale_reward.undo(prediction.reward.lerp(prediction.last_reward, ends))
            else:
                transition = (x.flatten(0, 1) for x in (observation, choice, parameters, next_observation))
                reward = self.reward_function(*transition).reshape(ends.shape)
            if curiosity is not None:
                reward = reward + curiosity * model.scale_reward.spread * disagreement(prediction.change)
            rewards.append(reward)
            discounts.append((1 - ends) * (prediction.discount.sigmoid() if args.discount_by_duration else self.gamma))
            observation = next_observation

        if self.critic is not None:
            value = self.scale_value.undo(self.critic(model.scale(observation)), self.gamma)
            rewards[-1] = rewards[-1] + discounts[-1] * value
        returns = plan_return(torch.stack(rewards), torch.stack(discounts))
        return returns.mean(dim=0).view(copies, count).nan_to_num(-math.inf), torch.stack(actions)

    def draw(self, observation: Tensor) -> Tensor:
        """Uniform numbers [H, N, M, K + D]. Plans hold them, as independent steps rarely push one way for long."""
        args, device = self.args, observation.device
        shape = args.horizon, len(observation), args.num_plans
        draws = torch.rand(*shape, self.columns.shape[1], device=device, generator=self.generator)
        chance = torch.linspace(0, args.hold_probability, args.num_plans, device=device)
        return hold(draws, torch.rand(shape, device=device, generator=self.generator) < chance)

    def search(self, observation: Tensor, curiosity: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The choice [N] and parameters [N, P] with which each copy's best plan begins."""
        args, count = self.args, self.num_choices
        is_score = torch.arange(self.columns.shape[1], device=observation.device) < count
        draws = self.draw(observation)
        plans = torch.where(is_score, draws if count > 1 else 1.0, 2 * draws - 1)
        menu = torch.arange(count, device=observation.device).expand(len(observation), -1)
        if self.memory is not None:
            recalled = min(RECALLED, args.num_plans // 8)
            choice, parameters = self.memory.recall(observation, self.model.scale, recalled)
            if count < self.task.actions.num_choices:
                menu = self.shortlist(observation, choice)
            plans[0, :, :recalled] = self.encode(choice, parameters, menu)
        returns, actions = self.simulate(observation, plans, menu, curiosity)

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
            returns, actions = self.simulate(observation, plans, menu, curiosity)
        choice, parameters = self.decode(actions[0].take_along_dim(returns.argmax(dim=1)[:, None, None], dim=1), menu)
        return choice.squeeze(1), parameters.squeeze(1)

    @torch.no_grad()
    def act(self, observation: Tensor, curiosity: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Choices and parameters. Copies plan together, as many as fit a CPU's cache or a GPU."""
        room = 2**19 if observation.is_cpu else MAX_NUMBERS
        groups = observation.split(max(room // planning_numbers(self.args, self.task), 1))
        choices, parameters = zip(*(self.search(group, curiosity) for group in groups), strict=True)
        return torch.cat(choices), torch.cat(parameters)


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


def value_target(reward: Tensor, terminated: Tensor, discount: Tensor | float, next_value: Tensor) -> Tensor:
    """r + γ V(s′), from real steps only: the best plan's return would pass the model's most hopeful errors on."""
    return reward + discount * (1 - terminated) * next_value


class Learner:
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        self.args, self.agent, self.device = args, agent.to(device), device
        self.replay = Replay(agent.task, args.buffer_size, args.num_envs, device, share_rare_rewards=args.scale_targets)
        self.fence = RewardFence()
        self.recent = Replay(agent.task, min(RECENT, args.buffer_size), args.num_envs, device)
        self.optimiser = adamw(agent.parameters(), args.learning_rate, args.weight_decay)

    def observe(self, step: Step) -> None:
        """Store new transitions, and follow their scale. The replay holds them unscaled."""
        step = step._replace(reward=self.fence(step.reward))
        self.replay.add(step)
        self.recent.add(step)
        self.agent.scale_value.observe(step)
        if self.agent.memory is not None:
            self.agent.memory.add(step)
        model = self.agent.model
        model.scale.observe(step.observation)
        if self.args.scale_targets:
            model.scale_change.update(torch.as_tensor(step.next_observation - step.observation, device=self.device))
            model.scale_reward.update(torch.as_tensor(step.reward[:, None], device=self.device))

    def value_loss(self, critic: Critic, batch: Batch) -> Tensor:
        args, scale = self.args, self.agent.model.scale
        with torch.no_grad():
            reward = self.agent.scale_value(batch.reward, batch.terminated)
            discount = self.agent.gamma**batch.duration if args.discount_by_duration else self.agent.gamma
            target = value_target(reward, batch.terminated, discount, critic(scale(batch.next_observation)).squeeze(1))
        return 0.5 * F.mse_loss(critic(scale(batch.observation)).squeeze(1), target)

    def update(self) -> dict[str, Tensor]:
        """One step on every member, each with a batch of its own."""
        args, agent, model = self.args, self.agent, self.agent.model
        batch = self.replay.sample(args.ensemble_size * args.batch_size)

        def by_member(x: Tensor) -> Tensor:
            return x.unflatten(0, (args.ensemble_size, args.batch_size))

        parameters = batch.parameters * F.embedding(batch.choice, model.uses)
        prediction = model(by_member(batch.observation), by_member(batch.choice), by_member(parameters))
        # The last transition of an episode holds its true last observation, so no change spans a reset.
        change = model.scale_change(by_member(batch.next_observation - batch.observation))
        if args.scale_targets:
            change = change.clamp(-100, 100)  # or one wild reading would swamp its batch
        reward = agent.scale_value(batch.reward, batch.terminated) / agent.scale_value.factor + agent.scale_value.centre
        reward, terminated = model.scale_reward(by_member(reward[:, None])), by_member(batch.terminated[:, None])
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
            discount = agent.gamma ** by_member(batch.duration[:, None])
            losses["losses/discount_loss"] = probability_loss(prediction.discount, discount)
        if agent.critic is not None:
            losses["losses/value_loss"] = self.value_loss(agent.critic, self.recent.sample(args.batch_size))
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
        if agent.critic is not None and agent.args.reward_function is None:  # its values are those of another goal
            agent.critic, agent.args.horizon = None, max(agent.args.horizon, LONG_HORIZON)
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
        learner.agent.scale_value.soften(args.fade_penalties * np.interp(progress, [0.3, 0.6], [1, 0]))
        curiosity = torch.tensor(args.curiosity * float(np.interp(progress, [0.2, 0.5], [1, 0])), device=run.device)
        rate = (min(2 * (1 - progress), 1) if args.anneal_lr else 1) * run.ease_in(args.learning_starts)
        set_learning_rate(learner.optimiser, rate * args.learning_rate)
        run.log({"charts/learning_rate": rate * args.learning_rate})

        if run.updates or args.init_from:
            choice, parameters = (each.cpu().numpy() for each in plan(run.observation, curiosity))
            if (at_random := (torch.rand(args.num_envs) < args.random_action_share).numpy()).any():
                choice[at_random], parameters[at_random] = (each[at_random] for each in run.envs.random_actions())
        else:  # there is nothing to plan in yet
            choice, parameters = run.envs.random_actions()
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
        recent = {"recent": learner.recent} if args.terminal_value else {}
        run.start(agent=agent, replay=learner.replay, optimiser=learner.optimiser, **recent)
        learn(run, learner, args)
        return run.finish(agent.act)


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
