"""REINFORCE for discrete, continuous and hybrid actions.

The policy plays whole episodes, and each action then becomes likelier in proportion to the return that followed it.
There is no critic and no bootstrap. Each choice is drawn from a categorical distribution, and its parameters from a
Gaussian whose mean and variance the network outputs.

Williams, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning", Machine
Learning 8, 1992

    python algos/reinforce.py --env-id CartPole-v1

`--preset paper` has the settings of the Neodroid agent's REINFORCE: one environment, and an update after each episode.
The other presets play many copies at once and compare their episodes. docs/reinforce.md lists every departure.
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

from wrappers import UsageError
from wrappers.nested import MultiCategorical
from wrappers.training import (
    BatchSize,
    BatchWeight,
    Finite,
    NonNegative,
    ObservationScaler,
    ObservationScaling,
    ParameterSlots,
    Positive,
    PositiveCount,
    Range,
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
)

__all__ = ["Args", "load_policy", "train"]

# The defaults of Args are the general preset. The others list what they change, for every env id ("*") or for one.
# fmt: off
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "CartPole-v1": {
            "advantage_memory": 1, "eval_frequency": 10_000, "validation_episodes": 64, "stop_return": 500.0,
        },
    },
    "general": {},
    "paper": {
        "*": {  # the Neodroid agent's defaults, which set no budget
            "num_envs": 1, "observation_scaling": "none", "hidden_layers": 3, "halve_layers": True,
            "squash_mean": False, "learning_rate": 1e-4, "anneal_lr": False, "weight_decay": 1e-5,
            "episodes_per_update": 1, "standardise_returns": "episode", "ent_coef": 1e-4, "gamma": 0.99,
        },
    },
}
# fmt: on
WARM_START = {"learning_rate": 1e-3}  # for --init-from
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 3e-4, "high": 2e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "ent_coef": {"low": 1e-3, "high": 0.1, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train REINFORCE. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "reinforce"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 100_000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "squash_mean")
    takes_many_choices = True
    can_sample_actions = True

    env_id: str = "CartPole-v1"
    """a Gymnasium id, my_module:MyEnv-v0, or a class or factory as my_module:Name or path/to/file.py:Name"""
    total_timesteps: PositiveCount = 500_000
    """env steps summed over all copies"""
    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    hidden_size: Width = 64
    """units in each hidden layer"""
    hidden_layers: Annotated[int, Range(0, 16)] = 2
    """hidden layers"""
    halve_layers: bool = False
    """give each hidden layer after the first half the units of the one before"""
    squash_mean: bool = True
    """keep the parameters' mean within their bounds, with a tanh"""
    min_variance: Positive = 1e-3
    """floor of the Gaussian's variance, where each parameter's bounds are -1 and 1"""

    learning_rate: Positive = 3e-3
    """Adam's rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the second half of the run"""
    weight_decay: NonNegative = 0.0
    """this times each weight is added to its gradient"""
    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    episodes_per_update: BatchSize = 16
    """finished episodes whose mean loss makes one update; 1 updates after each"""
    standardise_returns: Literal["episode", "batch", "none"] = "batch"
    """to mean 0 and deviation 1 within each episode, across all the episodes of an update, or not at all"""
    advantage_memory: PositiveCount = 50
    """batches that the standard deviation is taken over; with 1, a rare disaster counts too little"""
    ent_coef: NonNegative = 0.01
    """weight of the entropy bonus"""


MAX_OUTPUTS = 2**16
MAX_EPISODE_STEPS = 100_000


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    choices, parameters = task.actions.num_choices, task.actions.num_parameters
    if task.joint and (outputs := choices * (1 + 2 * parameters)) > MAX_OUTPUTS:
        raise UsageError(
            f"REINFORCE outputs a logit for each choice, and a mean and a variance for each of its parameters: "
            f"{outputs:,} on {args.env_id}, and the limit is {MAX_OUTPUTS:,}. Use algos/ppo.py, which needs far fewer."
        )
    if args.halve_layers and args.hidden_size < 2 ** (args.hidden_layers - 1):
        raise UsageError("--halve-layers leaves the last layer no units. Raise --hidden-size or lower --hidden-layers.")


# Networks. B is the batch, C the number of choices made at once, and P the most parameters that an action uses.


def output_places(tables: list[tuple[int, ...]]) -> list[Tensor]:
    """Where the logits, means and spreads stand among the outputs, given each choice's size and its parameters' count.

    Each value has a logit, then its means, then its spreads. The shared parameters come last, and have no logit.
    """
    blocks, start = [], 0
    for index, (size, width) in enumerate(tables):
        widths = [int(index < len(tables) - 1), width, width]
        blocks.append(torch.arange(start, start := start + size * sum(widths)).view(size, sum(widths)).T.split(widths))
    return [torch.cat([block.flatten() for block in kind]) for kind in zip(*blocks, strict=True)]


class Agent(nn.Module):
    """The policy. For each value of each choice it outputs a logit, and the means and variances of its parameters."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, self.squash_mean, self.min_variance = task, args.squash_mean, args.min_variance
        self.categoricals, self.slots = MultiCategorical(task.choice_sizes), ParameterSlots(task.actions, task.joint)
        self.scale = ObservationScaler(task, args.observation_scaling)

        places = output_places([table.shape for table in self.slots.tables])
        self.logit_at, self.mean_at, self.spread_at = (nn.Buffer(each, persistent=False) for each in places)
        # Among several choices, a shared parameter has one output. It learns what was chosen in a second pass.
        self.num_fed_back = 0 if task.joint or not len(task.actions.shared_slots) else sum(task.choice_sizes)
        self.network, inputs = nn.Sequential(), task.observation_size + self.num_fed_back
        for layer in range(args.hidden_layers):
            width = args.hidden_size // 2**layer if args.halve_layers else args.hidden_size
            self.network.extend([nn.Linear(inputs, width), nn.ReLU(inplace=True)])
            inputs = width
        self.network.append(nn.Linear(inputs, sum(map(len, places))))

    def forward(self, state: Tensor) -> Tensor:
        """The outputs before any choice is made."""
        return self.network(F.pad(state, (0, self.num_fed_back)) if self.num_fed_back else state)

    def gaussian(self, state: Tensor, outputs: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance [B, P] of the parameters of the choices made."""
        if self.num_fed_back:
            one_hot = state.new_zeros(len(state), self.num_fed_back).scatter_(1, self.categoricals.places(choices), 1.0)
            outputs = self.network(torch.cat([state, one_hot], dim=1))
        rows = self.slots.rows(choices)
        mean, spread = outputs.gather(1, self.mean_at[rows]), outputs.gather(1, self.spread_at[rows])
        return mean.tanh() if self.squash_mean else mean, F.softplus(spread) + self.min_variance

    def choose(self, state: Tensor, sample: bool) -> tuple[Tensor, Tensor]:
        """Choices [B, C] and their parameters [B, P]: drawn, or else the likeliest. Only the task clips them."""
        outputs = self(state)
        logits = outputs.index_select(1, self.logit_at)
        if sample:  # with Gumbel noise added, each logit is the largest as often as the softmax says
            logits = logits - torch.empty_like(logits).exponential_().log_()
        choices = self.categoricals.mode(logits, self.task.allowed(state))
        if not self.task.actions.num_parameters:
            return choices, state.new_empty(len(state), 0)
        mean, variance = self.gaussian(state, outputs, choices)
        return choices, torch.addcmul(mean, variance.sqrt(), torch.randn_like(mean)) if sample else mean

    def score(self, state: Tensor, choices: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's log-probability, and the entropy of its choices plus that of their parameters. Both [B]."""
        outputs = self(state)
        log_probs = self.categoricals.log_probs(outputs.index_select(1, self.logit_at), self.task.allowed(state))
        log_prob = log_probs.gather(1, self.categoricals.places(choices)).sum(dim=1)
        entropy = -(log_probs.exp() * log_probs).sum(dim=1)
        if self.task.actions.num_parameters:
            (mean, variance), used = self.gaussian(state, outputs, choices), self.slots(choices) >= 0
            log_prob = log_prob + (used * gaussian_log_density(parameters, mean, variance)).sum(dim=1)
            entropy = entropy + (used * gaussian_entropy(variance)).sum(dim=1)
        return log_prob, entropy

    @torch.no_grad()
    def act(self, observation: Tensor, sample: bool = False) -> tuple[Tensor, Tensor]:
        """Choices and parameters outside training: the likeliest, or else drawn."""
        return self.choose(self.scale(observation), sample)

    @torch.no_grad()
    def explore(self, observation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Drawn choices and parameters, and the states behind them. Updates need those, as the scaling moves on."""
        state = self.scale(observation)
        return *self.choose(state, sample=True), state


# Returns and losses. T is the length of an episode.


def gaussian_log_density(x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return -0.5 * ((x - mean).square() / variance + (2 * math.pi * variance).log())


def gaussian_entropy(variance: Tensor) -> Tensor:
    return 0.5 * (2 * math.pi * math.e * variance).log()


def discounted_returns(reward: np.ndarray, discount: np.ndarray) -> np.ndarray:
    """G_t = r_t + discount_t · G_{t+1} over one episode [T]. Nothing follows its end, even at a time limit."""
    returns = [0.0]
    for own_reward, own_discount in zip(reward[::-1].tolist(), discount[::-1].tolist(), strict=True):
        returns.append(own_reward + own_discount * returns[-1])
    return np.array(returns[:0:-1])


def standardised(returns: np.ndarray) -> np.ndarray:
    return returns if len(returns) == 1 else (returns - returns.mean()) / (returns.std(ddof=1) + 1e-8)


def advantages(returns: list[np.ndarray], standardise: str) -> np.ndarray:
    """What weighs each step's log-probability, with the episodes end to end."""
    joined = np.concatenate([standardised(own) for own in returns] if standardise == "episode" else returns)
    return standardised(joined) if standardise == "batch" else joined


def step_losses(log_prob: Tensor, entropy: Tensor, advantage: Tensor, ent_coef: float) -> Tensor:
    """An episode's loss is the sum of these over its steps."""
    return -log_prob * advantage - ent_coef * entropy


class Episode(NamedTuple):
    rows: np.ndarray  # [T, S + C + P]: each step's state, choices and unclipped parameters
    returns: np.ndarray  # [T]


class Episodes:
    """Follows each copy of the environment, and queues its episodes as they finish."""

    def __init__(self, task: Task, args: Args) -> None:
        self.task, self.args, self.fence = task, args, RewardFence()
        self.playing: list[list[np.ndarray]] = [[] for _ in range(args.num_envs)]
        self.finished: list[Episode] = []

    def add(self, state: np.ndarray, step: Step, interrupted: np.ndarray | None = None) -> None:
        """Episodes that the run `interrupted` [N] have no return, and are dropped."""
        args = self.args
        reward = self.fence(step.reward)
        duration = step.duration if args.discount_by_duration else np.ones_like(reward)
        columns = state, step.choice, step.parameters, reward[:, None], duration[:, None]
        for steps, row in zip(self.playing, np.concatenate(columns, axis=1, dtype=np.float32), strict=True):
            steps.append(row)
        for index in np.flatnonzero(step.terminated | step.truncated):
            rows, self.playing[index] = np.array(self.playing[index]), []
            if interrupted is None or not interrupted[index]:
                discount = gamma_for(self.task, args.gamma) ** rows[:, -1]
                self.finished.append(Episode(rows[:, :-2], discounted_returns(rows[:, -2], discount)))
        if max(map(len, self.playing)) >= MAX_EPISODE_STEPS:
            raise UsageError(
                f"REINFORCE keeps each episode until it ends, and one has lasted {MAX_EPISODE_STEPS:,} steps. "
                "Set --max-episode-steps, or use algos/ppo.py."
            )

    def take(self, count: int) -> list[Episode]:
        """Remove and return the oldest `count` finished episodes, or as many as there are."""
        taken, self.finished = self.finished[:count], self.finished[count:]
        return taken


CHUNK = 512  # steps whose gradient is taken at once


class Learner:
    """The update. Episodes differ in length, so their gradient is summed over chunks that a CUDA graph can replay."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        self.args, self.agent, self.device = args, agent.to(device), device
        self.weights = list(agent.parameters())
        self.gradients = [torch.zeros_like(weights) for weights in self.weights]
        for weights, gradient in zip(self.weights, self.gradients, strict=True):
            weights.grad = gradient
        self.batch_weight = BatchWeight(args.advantage_memory if args.standardise_returns == "batch" else 1)
        self.optimiser = adam(self.weights, args.learning_rate)
        self.optimiser.param_groups[0]["weight_decay"] = args.weight_decay

    def accumulate(self, chunk: Tensor) -> Tensor:
        """Add a chunk's part of the gradient. Returns its parts of the loss and of the entropy, [2]."""
        task = self.agent.task
        widths = [task.observation_size, len(task.choice_sizes), task.actions.num_parameters, 2]
        state, choices, parameters, rest = chunk.split(widths, dim=1)
        advantage, weight = rest.unbind(dim=1)
        log_prob, entropy = self.agent.score(state, choices.long(), parameters)
        loss = weight.dot(step_losses(log_prob, entropy, advantage, self.args.ent_coef))
        for total, gradient in zip(self.gradients, torch.autograd.grad(loss, self.weights), strict=True):
            total.add_(gradient)
        return torch.stack([loss, weight.dot(entropy)]).detach()

    def step(self) -> None:
        self.optimiser.step()
        self.optimiser.zero_grad(set_to_none=False)

    def update(
        self, episodes: list[Episode], accumulate: Callable[[Tensor], Tensor], step: Callable[[], None]
    ) -> dict[str, Tensor]:
        """One step on the mean of the episodes' losses, by the two methods above or by their graphs."""
        returns = [episode.returns for episode in episodes]
        advantage = advantages(returns, self.args.standardise_returns)
        steps, weight = len(advantage), self.batch_weight(torch.tensor(np.concatenate(returns)).float()).item()
        columns = (
            np.concatenate([episode.rows for episode in episodes]),
            advantage,
            np.full(steps, weight / len(episodes)),
        )
        rows = torch.as_tensor(np.column_stack(columns), dtype=torch.float32, device=self.device)
        chunks = F.pad(rows, (0, 0, 0, -steps % CHUNK)).split(CHUNK)  # the padding has weight 0
        loss, entropy = torch.stack([accumulate(chunk) for chunk in chunks]).sum(dim=0)
        step()
        return {"losses/policy_loss": loss, "losses/entropy": entropy * len(episodes) / (steps * weight)}


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    With `sample` it draws its actions, as in training.
    """
    agent = load_agent(run_dir, Args, Agent)
    return agent.task.user_policy(partial(agent.act, sample=sample))


def learn(run: Run, learner: Learner, args: Args) -> None:
    """Play, and learn from each batch of finished episodes once."""
    explore, episodes = graphed(learner.agent.explore, run.device), Episodes(run.task, args)
    # Kept in the learner, these would form a cycle with it, and outlive the run.
    accumulate, step = graphed(learner.accumulate, run.device), graphed(learner.step, run.device)
    while run.running():
        progress = run.global_step / args.total_timesteps
        learner.agent.scale.observe(run.envs.observation)
        choice, parameters, state = explore(run.observation)
        episodes.add(state.cpu().numpy(), run.step(choice, parameters), run.envs.interrupted)

        needed = args.episodes_per_update if run.global_step < args.total_timesteps else 1  # a last batch may be short
        while len(episodes.finished) >= needed:
            learning_rate = args.learning_rate * run.ease_in() * (min(2 * (1 - progress), 1) if args.anneal_lr else 1)
            set_learning_rate(learner.optimiser, learning_rate)
            run.log(learner.update(episodes.take(args.episodes_per_update), accumulate, step))
            run.log({"charts/learning_rate": learning_rate})
            run.updates += 1
        run.validate(partial(learner.agent.act, sample=args.sample_actions))


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        check_settings(args, run.task)
        agent = Agent(run.task, args)
        learner = Learner(agent, args, run.device)
        run.start(agent=agent, optimiser=learner.optimiser)
        if run.origin:
            loosen_choices(agent, run.play_until_choice(agent.act))
        learn(run, learner, args)
        if not run.updates:
            print("No episode ended, so nothing was learned. Raise --total-timesteps, or set --max-episode-steps.")
        return run.finish(partial(agent.act, sample=args.sample_actions))


@torch.no_grad()
def loosen_choices(agent: Agent, observation: Tensor) -> None:
    """For --init-from: a choice that is never drawn cannot be learned. The likeliest ones stay the same."""
    logits, allowed = agent(agent.scale(observation))[:, agent.logit_at], agent.task.allowed(observation)

    def entropy(factor: float) -> Tensor:
        log_probs = agent.categoricals.log_probs(factor * logits, allowed)
        return -(log_probs.exp() * log_probs).sum()

    factor = 1.0
    while entropy(factor) < 0.2 * entropy(0):
        factor *= 0.8
    for weights in agent.network[-1].parameters():
        weights[agent.logit_at] *= factor


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
