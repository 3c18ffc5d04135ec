"""PPO for like units that pick among like things, such as machines and jobs, with one network for every pair of them.

The observation becomes a table with a row for each unit and a column for each value of its choice. Every cell passes
through the same network, and hears the means of its row and its column. Units then choose in turn, each seeing what the
earlier ones took, and set their parameters from the cell that they picked. With no things, a row has one cell. All
units climb one advantage, each with a clipped ratio of its own. A policy runs on any number of units and things.

Schulman et al., "Proximal Policy Optimization Algorithms", 2017, https://arxiv.org/abs/1707.06347
Yu et al., "The Surprising Effectiveness of PPO in Cooperative Multi-Agent Games", 2021, https://arxiv.org/abs/2103.01955
Hartford et al., "Deep Models of Interactions Across Sets", ICML 2018, https://arxiv.org/abs/1803.02879
Mao et al., "Variance Reduction for Reinforcement Learning in Input-Driven Environments", ICLR 2019,
https://arxiv.org/abs/1807.02264

    python algos/ppo_units.py --env-id benchmark.applied:Dispatch-v0

docs/ppo-units.md says how units and things are read from the spaces.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.nested import MultiCategorical, Neighbours
from wrappers.training import (
    Advice,
    BatchWeight,
    NonNegative,
    Positive,
    PositiveCount,
    Range,
    RewardFence,
    Rollout,
    Run,
    RunArgs,
    Scaler,
    Share,
    Task,
    Teacher,
    Units,
    Width,
    adam,
    command_line,
    gamma_for,
    graphed,
    in_chunks,
    load_agent,
    minibatches,
    set_learning_rate,
    with_other_units,
)

__all__ = ["Args", "load_policy", "train"]

# The defaults of Args are the general preset, and no task has another.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {"default": {}, "general": {}}
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 5e-4, "high": 2e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "gae_lambda": [0.3, 0.6, 0.8, 0.9],
    "ent_coef": {"low": 1e-3, "high": 0.1, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train PPO with one network shared by like units and like things."""

    algorithm = "ppo_units"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 20_000
    fixed_settings = ("ordered_choices",)
    takes_many_choices = True
    can_sample_actions = True
    takes_any_number_of_units = True
    takes_things = True
    takes_limits = True

    env_id: str = "benchmark.applied:Offloading-v0"
    total_timesteps: PositiveCount = 400_000
    num_envs: Annotated[int, Range(1, 2**16)] = 32
    group_size: Annotated[int, Range(1, 64)] = 4
    """environments that share a seed, so that their luck can be taken out of the advantages, for as long as it helps"""
    teacher: str | None = None
    """first copy this rule, a function from an observation to an action, as module:name or path/to/file.py:name"""

    hidden_size: Width = 32
    """features of a cell in each of the hidden layers of the actor and the critic"""
    turns: Annotated[int, Range(1, 1024)] = 8
    """turns in which the units choose, each seeing what was taken in earlier ones; more units than this share turns"""
    ordered_choices: bool = False
    """let neighbouring values of a choice of 8 or more share what they learn, as amounts or taps can"""
    initial_log_std: Annotated[float, Range(-10, 2)] = -0.7
    """log deviation of the parameters at the start, before the tanh that bounds them"""

    num_steps: PositiveCount = 32
    """steps of each environment in a rollout; by default, enough for a 150th of the run, from 256 to 1024 in all"""
    num_minibatches: PositiveCount | None = None
    """minibatches that a rollout is cut into, each one update; None for 12 in all its passes, or more to save memory"""
    update_epochs: PositiveCount | None = None
    """passes over each rollout; None for 64 / the table's cells, from 1 to 3, as more cells give more samples"""
    learning_rate: Positive = 5e-3
    """Adam's rate at the start; it falls linearly to 0"""
    target_kl: Positive = 0.03
    """lower the rate for as long as a rollout moves the policy further than this KL divergence"""
    max_grad_norm: Positive | None = None
    """limit of the gradient's norm; with one, rare disasters count too little"""

    gamma: Share | None = None
    """discount for each env step; None for 0.99, more where rewards come late, less for a team's short episodes"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    gae_lambda: Share | None = None
    """0 takes advantages from the critic, and 1 from the rewards; None for 0.8, more if late or with --limit"""
    clip_coef: Positive = 0.2
    """how far a unit's probability ratio can move from 1 and still gain"""
    ent_coef: NonNegative = 0.01
    """weight of the choices' entropy at the start; it falls linearly to 0"""
    target_entropy: Share = 0.4
    """raise --ent-coef while the choices have less than this share of their most entropy; it falls to 0 at 80%"""

    def derived(self) -> dict[str, Any]:
        """A short run needs small rollouts to get many of them."""
        rollout_size = min(max(self.total_timesteps // 150, 512 if self.teacher else 256), 1024)
        return {
            **({"target_entropy": 0.0} if self.teacher or self.init_from else {}),
            "num_steps": max(rollout_size // self.num_envs, 4),
            "eval_frequency": max(self.total_timesteps // 10, 2048),
        }


def passes(args: Args, units: Units) -> tuple[int, int]:
    """The epochs for each rollout, and the minibatches in each epoch. It refuses what would not fit in memory."""
    cells, rollout_size = units.count * max(units.num_values, 1), args.num_envs * args.num_steps
    epochs = args.update_epochs or min(max(64 // cells, 1), 3)
    count = args.num_minibatches or min(max(12 // epochs, rollout_size * cells // 2**16, 1), rollout_size)
    numbers = 20 * cells * args.hidden_size * max(rollout_size // count, args.num_envs // 4)
    numbers += 6 * rollout_size * cells * (len(units.pairs_low) + 1)
    if (gibibytes := 4 * numbers / 2**30) > 16:
        raise UsageError(
            f"Learning from a rollout takes about {gibibytes:,.1f} GiB, and the limit is 16. Raise --num-minibatches, "
            "or lower --num-steps, --num-envs or --hidden-size."
        )
    return epochs, count


# Networks. B is the batch, U the number of units, and V the values by which each picks a thing, or else 1.

ROLE_GAIN = 8  # an agent's own weights learn this much faster, so that roles form before the shared ones settle


class State(NamedTuple):
    """Scaled readings. Each kind ends with any mask that belongs to it."""

    own: Tensor  # [B, U, features]
    common: Tensor  # [B, features]
    things: Tensor  # [B, V, features]
    pairs: Tensor  # [B, U, V, features]


class Action(NamedTuple):
    """Parameters are given before the tanh that bounds them, so that noise shrinks near a bound."""

    picks: Tensor  # [B, U], the cell of each unit
    choices: Tensor  # [B, U, C], its other choices
    parameters: Tensor  # [B, U, D]
    common_choices: Tensor  # [B, C'], of the part that is no unit's
    common_parameters: Tensor  # [B, D']


class Features(nn.Module):
    """Standardised readings, and the logarithms of those that cannot be negative, which may span orders of magnitude.

    All units, or all things, share the statistics. A reading that is not `present` is 0.
    """

    def __init__(self, low: np.ndarray, present: Tensor | None = None) -> None:
        super().__init__()
        self.positive = nn.Buffer(torch.tensor(np.flatnonzero(low >= 0)))
        self.size = len(low) + len(self.positive)
        self.scale = Scaler(self.size, robust=True)
        present = torch.ones(len(low)) if present is None else present
        self.present = nn.Buffer(torch.cat([present, present[..., self.positive]], dim=-1).float(), persistent=False)

    def unscaled(self, readings: Tensor) -> Tensor:
        return torch.cat([readings, readings[..., self.positive].clamp(min=1e-20).log()], dim=-1)

    def forward(self, readings: Tensor) -> Tensor:
        return self.scale(self.unscaled(readings)) * self.present


class Round(nn.Module):
    """A residual block in which each cell [B, U, V, width] hears the means over the units, and over the values."""

    def __init__(self, width: int, has_things: bool) -> None:
        super().__init__()
        self.own, self.pooled = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)
        self.over_values = nn.Linear(width, width, bias=False) if has_things else None

    def heard(self, cells: Tensor) -> Tensor:
        x = cells.relu()
        heard = self.own(x) + self.pooled(x.mean(dim=1, keepdim=True))
        return heard + self.over_values(x.mean(dim=2, keepdim=True)) if self.over_values else heard

    def answer(self, cells: Tensor, heard: Tensor) -> Tensor:
        return cells + self.output(heard.relu())

    def forward(self, cells: Tensor) -> Tensor:
        return self.answer(cells, self.heard(cells))


class Table(nn.Module):
    """From a `State` to cells [B, U, V, width].

    A learned vector for each value, and for each of a few units, stands for what the readings do not show of it.
    A team's few agents also weigh their readings each in its own way. With shared weights alone, they would all want
    the same, and not share out the work.
    """

    def __init__(self, units: Units, sizes: list[int], width: int, rounds: int) -> None:
        super().__init__()
        own, common, things, pairs = sizes
        self.units, self.input = units, nn.Linear(max(own + common, 1), width)
        self.rounds = nn.Sequential(*(Round(width, bool(units.num_values)) for _ in range(rounds)))
        self.things, self.pairs = (nn.Linear(size, width, bias=False) if size else None for size in (things, pairs))
        self.of_unit, self.of_value = (
            nn.Parameter(0.3 * torch.randn(count, width)) if count else None
            for count in (units.num_unit_numbers, units.num_value_numbers)
        )
        self.roles = nn.Parameter(torch.zeros(units.num_roles, own + common, width)) if units.num_roles else None

    def forward(self, state: State) -> Tensor:
        seen = torch.cat([state.own, state.common[:, None].expand(-1, self.units.count, -1)], dim=2)
        rows = self.input(seen if seen.shape[2] else F.pad(seen, (0, 1)))
        if self.roles is not None:
            rows = rows + (seen.transpose(0, 1) @ (ROLE_GAIN * self.roles[self.units.unit_numbers])).transpose(0, 1)
        if self.of_unit is not None:
            rows = rows + self.of_unit[self.units.unit_numbers]
        cells = rows[:, :, None]
        if self.of_value is not None:
            columns = self.of_value[self.units.value_numbers]
            cells = cells + ((columns + self.things(state.things))[:, None] if self.things else columns)
        return self.rounds(cells + self.pairs(state.pairs) if self.pairs else cells)


def output_layer(width: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(width, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Head(nn.Module):
    """Choices and Gaussian parameters from rows of features. Each choice made adds a part to the mean."""

    def __init__(self, choice_sizes: tuple[int, ...], num_parameters: int, args: Args) -> None:
        super().__init__()
        self.chooses, sizes = bool(choice_sizes), choice_sizes or (1,)  # no choice is a choice among one
        self.categoricals, self.num_logits = MultiCategorical(sizes), sum(sizes)
        self.blur = Neighbours(sizes) if args.ordered_choices else nn.Identity()
        self.log_std = nn.Parameter(torch.full((num_parameters,), args.initial_log_std))
        self.layer = output_layer(args.hidden_size, self.num_logits + (self.num_logits + 1) * num_parameters, gain=0.01)

    def logits(self, features: Tensor) -> Tensor:
        return self.blur(F.linear(features, self.layer.weight[: self.num_logits], self.layer.bias[: self.num_logits]))

    def mean(self, features: Tensor, choices: Tensor) -> Tensor:
        parts = self.layer(features)[:, self.num_logits :].unflatten(1, (self.num_logits + 1, len(self.log_std)))
        places = self.categoricals.places(choices)[:, :, None].expand(-1, -1, len(self.log_std))
        return parts[:, -1] + parts.gather(1, places).sum(dim=1)

    def choose(self, features: Tensor, allowed: Tensor | None, sample: bool) -> Tensor:
        if not self.chooses:
            return features.new_zeros(features.shape[0], 1, dtype=torch.int64)
        return (self.categoricals.sample if sample else self.categoricals.mode)(self.logits(features), allowed)

    def draw(self, features: Tensor, choices: Tensor, sample: bool) -> Tensor:
        mean = self.mean(features, choices)
        return mean + self.log_std.exp() * torch.randn_like(mean) if sample else mean

    def score(
        self, features: Tensor, allowed: Tensor | None, choices: Tensor, parameters: Tensor, used: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's log-probability, in which only the parameters that are used count, and its choices' entropy."""
        log_probs = self.categoricals.log_probs(self.logits(features), allowed)
        of_choices = log_probs.gather(1, self.categoricals.places(choices)).sum(dim=1)
        z = (parameters - self.mean(features, choices)) / self.log_std.exp()
        of_parameters = (used * (-z.square() / 2 - self.log_std - math.log(2 * math.pi) / 2)).sum(dim=1)
        return of_choices + of_parameters, -(log_probs.exp() * log_probs).sum(dim=1)


class Turns(nn.Module):
    """What a unit takes is told to the cells of later units, in the column that it picked."""

    def __init__(self, units: Units, num_logits: int, turns: int, width: int) -> None:
        super().__init__()
        turn = torch.arange(units.count) * turns // units.count
        self.sizes = turn.bincount().tolist()
        self.turn = nn.Buffer(turn, persistent=False)
        self.earlier = nn.Buffer((turn < torch.arange(turns)[:, None]).float(), persistent=False)  # [turns, U]
        self.share = min((units.num_values or num_logits) / units.count, 1)  # so that it is alike at any size
        self.message, self.of_choice = nn.Linear(width, width), nn.Parameter(torch.randn(num_logits, width))

    def forward(self, cells: Tensor, picks: Tensor, places: Tensor) -> Tensor:
        """The messages [B, U, V, width] of these units, whose other choices stand at `places` [B, U, C]."""
        message = self.message(picked(cells, picks).relu()) * F.embedding(places, self.of_choice).sum(dim=2)
        columns = torch.arange(cells.shape[2], device=cells.device)
        return (picks[:, :, None] == columns)[..., None] * (self.share * message[:, :, None])

    def taken(self, messages: Tensor) -> Tensor:
        """For each unit, the sum of the messages of earlier turns."""
        return (self.earlier @ messages.flatten(2)).index_select(1, self.turn).view_as(messages)


def picked(cells: Tensor, picks: Tensor) -> Tensor:
    """Each unit's cell [B, U, width]."""
    return cells.gather(2, picks[:, :, None, None].expand(-1, -1, 1, cells.shape[3])).squeeze(2)


class Agent(nn.Module):
    """The actor and the critic."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, self.units, width = task, (units := Units(task)), args.hidden_size
        own_choices = units.choice_sizes[bool(units.num_values) :]
        self.own_features, self.common_features = Features(units.own_low, units.own_present), Features(units.common_low)
        self.thing_features = Features(units.things_low, units.things_present) if units.num_values else None
        self.pair_features = Features(units.pairs_low, units.pairs_present) if units.num_values else None
        self.kinds = self.own_features, self.common_features, self.thing_features, self.pair_features
        self.scalers = [kind.scale for kind in self.kinds if kind and kind.size]
        sizes = [part.shape[-1] for part in self.state(torch.zeros(1, task.observation_size))]

        self.actor, self.last_round = Table(units, sizes, width, rounds=2), Round(width, bool(units.num_values))
        self.head = Head(own_choices, units.num_parameters, args)
        self.critic, self.value_layer = Table(units, sizes, width, rounds=1), output_layer(width, 1, gain=1)
        self.pick_layer = output_layer(width, 1, gain=0.01) if units.num_values else None
        turns = min(args.turns, units.count) if units.choice_sizes else 1
        self.turns = Turns(units, self.head.num_logits, turns, width) if turns > 1 else None
        has_common = units.common_choice_sizes or units.num_common_parameters
        self.common_head = Head(units.common_choice_sizes, units.num_common_parameters, args) if has_common else None
        # The critic predicts standardised returns, so that a cost far from 0 is as easy as any other.
        self.return_mean, self.return_std = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def readings(self, observation: Tensor) -> list[Tensor]:
        """For each of the `scalers`, the rows that it scales."""
        parts = *self.units.split(observation)[:2], *self.units.split_rest(observation)[:2]
        pairs = zip(self.kinds, parts, strict=True)
        return [kind.unscaled(part).flatten(0, -2) for kind, part in pairs if kind and kind.size]

    def observe(self, readings: list[Tensor]) -> None:
        for scaler, rows in zip(self.scalers, readings, strict=True):
            scaler.update(rows)

    def state(self, observation: Tensor) -> State:
        """What the networks read."""
        own, common, allowed = self.units.split(observation)
        things, pairs, common_allowed = self.units.split_rest(observation)
        own, common = self.own_features(own), self.common_features(common)
        if self.thing_features and self.pair_features:
            things, pairs = self.thing_features(things), self.pair_features(pairs)
        if allowed is None or common_allowed is None:
            return State(own, common, things, pairs)
        values = self.units.num_values
        own, common = torch.cat([own, allowed[:, :, values:]], dim=2), torch.cat([common, common_allowed], dim=1)
        return State(own, common, things, torch.cat([pairs, allowed[:, :, :values, None]], dim=3) if values else pairs)

    def allowed(self, features: Tensor, head: Head) -> Tensor | None:
        """The mask of a head's choices, with a row for each of its rows."""
        return features.flatten(0, -2)[:, -head.num_logits :] > 0 if self.task.masked and head.chooses else None

    def pick_logits(self, cells: Tensor, pairs: Tensor) -> Tensor:
        """[B, U, V], from the last round's cells."""
        logits = self.pick_layer(cells).squeeze(3) if self.pick_layer else torch.zeros_like(cells[..., 0])
        return torch.where(pairs[..., -1] > 0, logits, -1e9) if self.task.masked and self.pick_layer else logits

    def choose(self, state: State, sample: bool) -> Action:
        """Drawn, or else the likeliest. Only the end of the last round has to wait for a unit's turn."""
        table, head, taken, chosen = self.actor(state), self.head, torch.zeros((), device=state.own.device), []
        parts = table, self.last_round.heard(table), state.own, state.pairs
        sizes = self.turns.sizes if self.turns else [self.units.count]
        for before, heard, own, pairs in zip(*(part.split(sizes, dim=1) for part in parts), strict=True):
            cells = self.last_round.answer(before, heard + taken).relu()
            logits = self.pick_logits(cells, pairs)
            if sample:  # with Gumbel noise added, each logit is the largest as often as the softmax says
                logits = logits - torch.rand_like(logits).clamp(min=1e-30).log().neg().log()
            picks = logits.argmax(dim=2)
            features = picked(cells, picks)
            choices = head.choose(features.flatten(0, 1), self.allowed(own, head), sample).unflatten(0, picks.shape)
            chosen.append((picks, choices, features))
            if self.turns and len(chosen) < len(sizes):
                taken = taken + self.turns(before, picks, head.categoricals.places(choices)).sum(dim=1, keepdim=True)

        picks, choices, features = (torch.cat(part, dim=1) for part in zip(*chosen, strict=True))
        parameters = head.draw(features.flatten(0, 1), choices.flatten(0, 1), sample).unflatten(0, picks.shape)
        if not self.common_head:
            return Action(picks, choices, parameters, picks[:, :0], features[:, 0, :0])
        head, pooled = self.common_head, features.mean(dim=1)
        common = head.choose(pooled, self.allowed(state.common, head), sample)
        return Action(picks, choices, parameters, common, head.draw(pooled, common, sample))

    def score(self, state: State, action: Action, used: Tensor, common_used: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy [B, U] of each unit's action, and after those of any common part."""
        table, head = self.actor(state), self.head
        heard = self.last_round.heard(table)
        if self.turns:
            heard = heard + self.turns.taken(self.turns(table, action.picks, head.categoricals.places(action.choices)))
        cells = self.last_round.answer(table, heard).relu()
        of_picks, features = self.pick_logits(cells, state.pairs).log_softmax(dim=2), picked(cells, action.picks)
        rows = (part.flatten(0, 1) for part in (action.choices, action.parameters, used))
        log_prob, entropy = head.score(features.flatten(0, 1), self.allowed(state.own, head), *rows)
        log_prob = log_prob.view_as(action.picks) + of_picks.gather(2, action.picks[:, :, None]).squeeze(2)
        entropy = entropy.view_as(action.picks) - (of_picks.exp() * of_picks).sum(dim=2)
        if not self.common_head:
            return log_prob, entropy
        taken = action.common_choices, action.common_parameters, common_used
        common = self.common_head.score(features.mean(dim=1), self.allowed(state.common, self.common_head), *taken)
        return torch.column_stack([log_prob, common[0]]), torch.column_stack([entropy, common[1]])

    @torch.no_grad()
    def randomness(self, state: State) -> Tensor:
        """The entropy of the choices, as a share of the most that the masks leave possible."""
        action = self.choose(state, sample=True)
        _, entropy = self.score(state, action, action.parameters, action.common_parameters)
        most = torch.zeros((), device=state.own.device)
        for head, features in (self.head, state.own), (self.common_head, state.common):
            if head:
                logits = features.new_zeros(features.shape[:-1].numel(), head.num_logits)
                most += torch.special.entr(
                    head.categoricals.log_probs(logits, self.allowed(features, head)).exp()
                ).sum()
        if self.pick_layer:
            allowed = state.pairs[..., -1] if self.task.masked else state.pairs.new_ones(state.pairs.shape[:3])
            most += allowed.sum(dim=2).log().sum()
        return entropy.sum() / most

    def value(self, state: State) -> Tensor:
        """The standardised return [B]."""
        return self.value_layer(self.critic(state).relu().mean(dim=(1, 2))).squeeze(1)

    def for_task(self, action: Action) -> tuple[Tensor, Tensor]:
        """The task's choices, and its parameters before the tanh."""
        choices = torch.cat([action.picks[:, :, None], action.choices], dim=2) if self.pick_layer else action.choices
        return self.units.canonical(choices, action.parameters, action.common_choices, action.common_parameters)

    def from_task(self, choices: Tensor, parameters: Tensor) -> Action:
        """The inverse of `for_task`, with 0 for the parameters that are not used."""
        (own, numbers), common = self.units.of_each(choices, parameters), self.units.of_all(choices, parameters)
        own = own if self.pick_layer else F.pad(own, (1, 0))
        others = own[:, :, 1:] if self.head.chooses else torch.zeros_like(own)
        return Action(own[:, :, 0], others, numbers, F.pad(common[0], (0, not common[0].shape[1])), common[1])

    @torch.no_grad()
    def act(self, observation: Tensor, sample: bool = False) -> tuple[Tensor, Tensor]:
        """The task's choices and parameters outside training: the likeliest, or else drawn."""
        choices, parameters = self.for_task(self.choose(self.state(observation), sample))
        return choices, parameters.tanh()

    @torch.no_grad()
    def explore(self, observation: Tensor) -> tuple[Tensor, Tensor, State]:
        """Drawn choices and parameters, and the state behind them. Updates need that, as the scaling moves on."""
        state = self.state(observation)
        return *self.for_task(self.choose(state, sample=True)), state


# Losses and targets. T is the length of a rollout, and N the number of parallel environments.

MEMORY = 10  # rollouts over which returns and advantages are standardised, so that a rare disaster keeps its weight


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


def policy_loss(log_ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:
    """PPO's clipped surrogate for each unit's log-ratio [B, U], averaged. All units use the same advantages [B].

    No ratio counts beyond 3 (Ye et al., arXiv 1912.09729), or one of a narrow Gaussian could wreck the policy.
    """
    ratio, advantage = log_ratio.clamp(max=math.log(3)).exp(), advantage[:, None]
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage).mean()


def unpacked(columns: Sequence[Tensor]) -> tuple[State, Action, list[Tensor], list[Tensor]]:
    """A minibatch is a flat list: a state, an action, which own and common parameters it uses, and any teacher's."""
    rest = iter(columns)
    state, action = State(*islice(rest, len(State._fields))), Action(*islice(rest, len(Action._fields)))
    return state, action, [next(rest), next(rest)], list(rest)


class Learner:
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, run: Run) -> None:
        self.args, self.agent, device = args, agent.to(run.device), run.device
        self.epochs, count = passes(args, agent.units)
        self.rollout = Rollout(run, args.num_steps, count)
        self.minibatch_size = self.rollout.minibatch_size
        self.optimiser = adam(agent.parameters(), args.learning_rate)
        self.ent_coef = torch.tensor(args.ent_coef, device=device)
        self.batch_weight, self.weight = BatchWeight(MEMORY).to(device), torch.ones((), device=device)

    @property
    def waiting(self) -> int:
        """The newest steps of a rollout wait for the next one if their reward is still to come."""
        return self.agent.task.reward_delay - 1 if self.args.gae_lambda is None else 0

    @property
    def gae_lambda(self) -> float:
        usual = max(1 - 0.25 / self.agent.task.reward_delay, 0.95 if self.args.limit else 0.8)
        return usual if self.args.gae_lambda is None else self.args.gae_lambda

    def gamma(self, longest_episode: int) -> float:
        """Values that reach far beyond any episode are mostly guesses, whose errors drown an agent's small part."""
        is_short = self.agent.units.plan.roles and 0 < longest_episode < 100
        return gamma_for(self.agent.task, self.args.gamma, max(1 - 1 / longest_episode, 0.95) if is_short else 0.99)

    def score(self, *columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, entropies and standardised values, for a `State`, an `Action` and what it uses."""
        state, action, used, _ = unpacked(columns)
        return *self.agent.score(state, action, *used), self.agent.value(state)

    def action_columns(self, choices: Tensor, parameters: Tensor) -> list[Tensor]:
        """The task's actions as `score` takes them."""
        ones = self.agent.from_task(choices, torch.ones_like(parameters))
        return [*self.agent.from_task(choices, parameters), ones.parameters, ones.common_parameters]

    def value(self, observation: Tensor) -> Tensor:
        return self.agent.return_mean + self.agent.return_std * self.agent.value(self.agent.state(observation))

    @torch.no_grad()
    def samples(self, rollout: Rollout, score: Callable[..., Any]) -> list[Tensor]:
        """Standardised advantages and returns, old log-probabilities, and the arguments of `score`."""
        args, agent = self.args, self.agent
        columns = [rollout[name].flatten(0, 1) for name in State._fields]
        columns += self.action_columns(rollout["choice"].flatten(0, 1), rollout["parameters"].flatten(0, 1))
        log_prob, _, value = in_chunks(score, *columns, size=args.num_envs)  # which gives them all one shape

        value = agent.return_mean + agent.return_std * value.view(len(rollout), -1)
        next_value = rollout.next_values(value, partial(in_chunks, self.value, size=self.minibatch_size))
        discount = rollout.discount(self.gamma(rollout.longest_episode), args.discount_by_duration)
        ends = rollout["terminated"], rollout["truncated"]
        advantage = generalised_advantages(rollout["reward"], value, next_value, *ends, discount, self.gae_lambda)
        returns = rollout.ripe(value + advantage).flatten()  # luck and all, for a group also shares the critic's errors
        advantage = rollout.ripe(without_luck(advantage, rollout.others(advantage))).flatten()

        weight = torch.where(agent.return_std > 0, 1 / MEMORY, 1.0)  # the first rollout sets the scale
        agent.return_mean.lerp_(returns.mean(), weight)
        agent.return_std.lerp_(returns.std(correction=0), weight)
        target = (returns - agent.return_mean) / agent.return_std.clamp(min=1e-20)
        self.weight.copy_(self.batch_weight(advantage))
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0).clamp(min=1e-20)
        return [column[: len(target)] for column in (advantage, target, log_prob, *columns)]

    def update(self, advantage: Tensor, target: Tensor, old_log_prob: Tensor, *columns: Tensor) -> dict[str, Tensor]:
        """One step on a minibatch of `samples`, and any `Advice`."""
        args, agent = self.args, self.agent
        log_prob, entropy, value = self.score(*columns)
        log_ratio, entropy = log_prob - old_log_prob, entropy.mean()
        actor, critic = policy_loss(log_ratio, advantage, args.clip_coef), F.mse_loss(value, target) / 2
        if advice := unpacked(columns)[-1]:  # the policy is held near its teacher
            observation, choices, parameters, hold = advice
            taught = self.action_columns(choices, parameters.clamp(-0.995, 0.995).atanh())
            actor = actor + 0.3 * hold * imitation_loss(self, *agent.state(observation), *taught)[0]
        self.optimiser.zero_grad()
        # A unit's part in the advantage shrinks as 1 / √U, and the bonus must not outgrow it.
        (self.weight * (actor - self.ent_coef / agent.units.count**0.5 * entropy) + critic).backward()
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
        self.optimiser.step()
        losses = {
            "losses/policy_loss": actor,
            "losses/value_loss": critic,
            "losses/entropy": entropy,
            "losses/approx_kl": (log_ratio.expm1() - log_ratio).mean(),
            "losses/clipfrac": (log_ratio.expm1().abs() > args.clip_coef).float().mean(),
        }
        return {name: loss.detach() for name, loss in losses.items()}


def load_policy(run_dir: str | Path, env: gym.Env | None = None, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    Give `env` if it has other numbers of units or things. With `sample` it draws its actions, as in training.
    """
    agent = load_agent(run_dir, Args, lambda task, args: Agent(with_other_units(task, env) if env else task, args))
    advice = "For other numbers of units or things, call load_policy(run_dir, env)."
    return agent.task.user_policy(partial(agent.act, sample=sample), advice)


def learn(run: Run, learner: Learner, args: Args) -> None:
    """Collect a rollout, learn from it, and throw it away."""
    agent, rollout, fence = learner.agent, learner.rollout, RewardFence()
    readings, explore = graphed(agent.readings, run.device), graphed(agent.explore, run.device)
    score, update = graphed(learner.score, run.device), graphed(learner.update, run.device)
    act = graphed(partial(agent.act, sample=args.sample_actions), run.device)
    advice = Advice(run, learner.update, 512 // agent.units.count + 1)
    pace, boost = run.notes.get("pace", 1.0), run.notes.get("entropy_boost", 1.0)
    while run.running():
        agent.observe(readings(run.observation))
        choices, parameters, state = explore(run.observation)
        step = run.limits.charge(run.step(choices, parameters.tanh()))
        rollout.add(step._replace(reward=fence(step.reward) * ~step.lost), parameters=parameters, **state._asdict())

        if rollout.is_ready(learner.waiting):
            remaining = 1 - rollout.progress
            learning_rate = pace * remaining * args.learning_rate * run.ease_in(run.notes.get("teacher_steps", 0))
            set_learning_rate(learner.optimiser, learning_rate)
            learner.ent_coef.fill_(remaining * args.ent_coef * boost)
            run.log({"charts/learning_rate": learning_rate})

            if run.hold:  # with a teacher, until the policy has surely done better
                advice.collect(rollout["observation"])
            samples, losses = learner.samples(rollout, score), dict[str, Tensor]()
            for _ in range(learner.epochs):
                for minibatch in minibatches(samples, learner.minibatch_size):
                    run.log(losses := (advice.update if run.hold else update)(*minibatch))
                    run.updates += 1
            pace = pace / 1.2 if losses.get("losses/approx_kl", 0) > args.target_kl else min(pace * 1.1, 1)
            too_sure = agent.randomness(state) < args.target_entropy * (1 - rollout.progress / 0.8)
            boost = min(boost * 1.2, 1000) if too_sure else max(boost / 1.2, 1)
            run.notes |= {"pace": pace, "entropy_boost": boost}
            rollout.advance()

        run.validate(act)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        agent = Agent(run.task, args)
        learner = Learner(agent, args, run)
        run.start(agent=agent, optimiser=learner.optimiser)
        print(agent.units.describe(), flush=True)
        if run.origin:
            for scaler, rows in zip(agent.scalers, agent.readings(run.observation), strict=True):
                scaler.recentre_constants(rows)
            loosen_choices(agent, run.play_until_choice(agent.act))
        if run.teacher:
            copy_teacher(run, run.teacher, learner, args)
        learn(run, learner, args)
        return run.finish(partial(agent.act, sample=args.sample_actions))


# Starting from a policy or from a rule. A plain run uses none of this.


@torch.no_grad()
def loosen_choices(agent: Agent, observation: Tensor) -> None:
    """A choice that is never drawn cannot be learned. Shrinking all logits alike keeps the likeliest ones the same."""
    while agent.randomness(agent.state(observation)) < 0.2:
        for head in filter(None, (agent.head, agent.common_head)):
            for weights in head.layer.parameters():
                weights[: head.num_logits] *= 0.8
        for weights in agent.pick_layer.parameters() if agent.pick_layer else ():
            weights.mul_(0.8)


def imitation_loss(learner: Learner, *columns: Tensor) -> tuple[Tensor, Tensor]:
    """The teacher's actions made likely, and the states' values. Noise and an entropy bonus leave room to explore."""
    state, action, used, _ = unpacked(columns)
    noisy = (part + 0.3 * torch.randn_like(part) if part.is_floating_point() else part for part in action)
    log_prob, entropy, value = learner.score(*state, *noisy, *used)
    return -log_prob.mean() - 0.3 * entropy.mean(), value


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
    agent, rollout, fence = learner.agent, Rollout(run, (end - run.global_step) // args.num_envs + 1), RewardFence()
    while run.global_step < end and run.running():
        agent.observe(agent.readings(run.observation))
        choices, parameters = (
            torch.as_tensor(x, device=run.device) for x in teacher.act(run.envs.observation, apart=True)
        )
        own_choices, own_parameters, state = agent.explore(run.observation)
        obey = torch.rand(args.num_envs, 1, device=run.device) < 0.5 ** (run.global_step // round_size - first_round)
        step = run.step(torch.where(obey, choices, own_choices), torch.where(obey, parameters, own_parameters.tanh()))
        step = run.limits.charge(step)
        taught = {"choice": choices, "parameters": parameters.clamp(-0.995, 0.995).atanh()}
        rollout.add(step._replace(reward=fence(step.reward) * ~step.lost), **taught, **state._asdict())

        if run.passed(round_size):  # learn from all rounds so far
            _, target, _, *columns = learner.samples(rollout, learner.score)
            for rate in np.linspace(2 * args.learning_rate, 0, min(len(target) // 2 + 1, 400), endpoint=False):
                set_learning_rate(learner.optimiser, float(rate))
                rows = torch.randint(len(target), (512 // agent.units.count + 1,), device=run.device)
                loss, value = imitation_loss(learner, *(column[rows] for column in columns))
                loss = loss + F.mse_loss(value, target[rows]) / 2
                learner.optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                learner.optimiser.step()
                run.updates += 1
            run.log({"losses/imitation_loss": loss.detach()})
        run.validate(partial(agent.act, sample=args.sample_actions))
    run.keep_as_floor()


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
