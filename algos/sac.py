"""Soft Actor-Critic, for continuous, discrete and hybrid actions with any number of masked choices.

The policy draws its choices, and then their parameters. It climbs the lower of two critics' values plus its own
entropy, with one temperature for each part. Parameters follow that value's gradient, and choices are compared among a
few drawn actions, so the cost follows the sum of the choices' sizes. Layers are normalised, and the critics predict
distributions.

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications", 2018, https://arxiv.org/abs/1812.05905
Delalleau et al., "Discrete and Continuous Action Representation for Practical RL in Video Games", 2019,
https://arxiv.org/abs/1912.11077
Bellemare et al., "A Distributional Perspective on Reinforcement Learning", ICML 2017, https://arxiv.org/abs/1707.06887

    python algos/sac.py --env-id Platform-v0

One setting serves every task. With `--teacher` or `--dataset`, the policy is also drawn towards a rule's actions or
logged ones. docs/sac.md lists every departure.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.nested import MultiCategorical
from wrappers.training import (
    Batch,
    BatchSize,
    Count,
    Fingerprint,
    Limits,
    NonNegative,
    ObservationScaler,
    ParameterSlots,
    Positive,
    PositiveCount,
    PositiveShare,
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
    recorded_steps,
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "train"]

PRESETS: dict[str, dict[str, dict[str, Any]]] = {"default": {}, "general": {}}  # both are the defaults of Args
WARM_START = {"fade_penalties": False}  # for --init-from and --teacher
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 3e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "tau": {"low": 0.005, "high": 0.2, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train SAC."""

    algorithm = "sac"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 3000
    warm_start = WARM_START
    uninherited_settings = ("dataset", "offline_steps")
    free_settings = ("dataset",)  # it may have moved, and a checksum guards it
    takes_many_choices = True
    takes_limits = True
    can_sample_actions = True

    total_timesteps: PositiveCount = 30_000
    """env steps summed over all copies, warm-up and --offline-steps included"""
    num_envs: Annotated[int, Range(1, 2**16)] = 4
    """copies of the environment that step together"""
    fade_penalties: bool = True
    """forgive penalties for 30% of the run, so that giving up gains nothing; they are back in full at 60%"""

    hidden_size: Width = 128
    """units in each of a critic's two hidden layers; the actor's have half as many"""
    learning_rate: Positive = 3e-3
    """Adam's rate for the actor and the critics; it falls to 0 over the second half of the run"""
    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    tau: PositiveShare = 0.1
    """how far the target critics move with each update"""
    batch_size: BatchSize = 128
    """transitions in each update"""
    buffer_size: PositiveCount = 200_000
    """transitions in the replay; a dataset is loaded whole"""
    learning_starts: Count = 1000
    """env steps before the first update"""
    train_frequency: PositiveCount = 2
    """env steps between rounds of updates"""
    gradient_steps: PositiveCount = 1
    """updates in each round"""

    teacher: str | None = None
    """a rule to start from, as module:function or path/to/file.py:function, from an observation to an action"""
    dataset: str | None = None
    """logged transitions to learn from: a run's folder or a local Minari dataset"""
    offline_steps: Count | None = None
    """updates on the dataset alone, each counted as a step, before the agent acts; None never to act"""
    imitation_weight: NonNegative = 0.1
    """how strongly the policy is held near the teacher's actions or the logged ones; online, it falls to a tenth"""

    def derived(self) -> dict[str, Any]:
        return {"total_timesteps": 10_000} if self.dataset and self.offline_steps is None else {}


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    if args.dataset == "":
        raise UsageError("--dataset is empty. Name a run's folder or a Minari dataset.")
    if args.dataset and args.teacher:
        raise UsageError("The policy can imitate a --teacher or a --dataset, but not both. Leave one out.")
    if args.dataset and args.limit and not args.evaluate:
        raise UsageError("--limit needs each step's costs, and a --dataset holds none. Leave one out.")
    if args.offline_steps is not None and not args.dataset:
        raise UsageError("--offline-steps has nothing to learn from. Name a --dataset.")
    acts, start = not args.dataset or args.offline_steps is not None, (args.offline_steps or 0) + args.learning_starts
    if acts and args.total_timesteps <= start and not (args.resume or args.evaluate):
        flags = "--learning-starts" + " and --offline-steps" * bool(args.offline_steps)
        raise UsageError(
            f"Learning from the agent's own steps would begin after step {start:,}, and the run ends at "
            f"{args.total_timesteps:,}. Lower {flags}, or raise --total-timesteps."
        )


# Networks. B is the batch, C the number of choices, and P the most parameters that one action uses.

USUAL_ATOMS = torch.linspace(-4.5, 4.5, 65).sinh()  # the values that a return can have: ±45, most densely near 0
FAR_ATOMS = USUAL_ATOMS[-1] * 4 ** torch.arange(1, 8)  # and for rare large rewards, up to 700,000 on either side
DRAWS = 4  # actions that the actor compares in each state


def mlp(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(inplace=True)),
        *(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(inplace=True)),
    )


class Draw(NamedTuple):
    """Actions drawn from the policy."""

    choices: Tensor  # [B, C]
    parameters: Tensor  # [B, P], within [-1, 1], and 0 where unused
    log_prob: Tensor  # [B], of the choices
    entropy: Tensor  # [B, 2], of the choices and of the parameters
    size: Tensor  # [B, 2], the most entropy that the allowed choices could have, and how many parameters are used


class Agent(nn.Module):
    """The policy: a categorical for each choice, and given those, a squashed Gaussian for each parameter."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, width = task, max(args.hidden_size // 2, 2)
        self.scale = ObservationScaler(task, "robust")
        self.categoricals = MultiCategorical(task.choice_sizes)
        self.slots = ParameterSlots(task.actions, joint=task.joint and len(task.actions.choice_sizes) > 1)
        # A parameter has a row of its own under each value of the choice that owns it.
        self.num_values, self.num_rows = sum(task.choice_sizes), len(self.slots.slot_of_row)
        self.torso = mlp(task.observation_size, width)
        self.logits = nn.Linear(width, self.num_values)
        # Through the gate, a parameter can depend on choices that do not own it.
        self.gate = nn.Parameter(torch.zeros(self.num_values, width)) if len(task.choice_sizes) > 1 else None
        self.gaussians = nn.Parameter(torch.zeros(self.num_rows, 2, width + 1))
        for weights in self.logits.parameters():
            nn.init.zeros_(weights)

    def one_hot(self, choices: Tensor) -> Tensor:
        zeros = torch.zeros(len(choices), self.num_values, device=choices.device)
        return zeros.scatter(1, self.categoricals.places(choices), 1.0)

    def encode(self, choices: Tensor, parameters: Tensor) -> Tensor:
        """An action as the critics read it: its choices one-hot, and then each parameter in its row."""
        rows = parameters.new_zeros(len(choices), self.num_rows).scatter(1, self.slots.rows(choices), parameters)
        return torch.cat([self.one_hot(choices), rows], dim=1)

    def gaussian(self, features: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log deviation [B, P] of the parameters that go with these choices, before the tanh."""
        if self.gate is not None:
            features = features * (1 + self.one_hot(choices) @ self.gate)
        features = F.pad(0.3 * features, (0, 1), value=1.0)  # small, as every weight moves at once; the 1 is a bias
        weights = F.embedding(self.slots.rows(choices), self.gaussians.flatten(1)).unflatten(2, (2, -1))
        mean, spread = (weights * features[:, None, None]).sum(dim=3).unbind(2)
        return mean, 6 * torch.sigmoid(spread + 1.1) - 5  # within -5 to 1; the deviation starts at 0.6

    def draw(self, observation: Tensor) -> Draw:
        features, allowed = self.torso(self.scale(observation)), self.task.allowed(observation)
        logits = self.logits(features)
        choices = self.categoricals.sample(logits.detach(), allowed)
        log_probs, uniform = (self.categoricals.log_probs(each, allowed) for each in (logits, torch.zeros_like(logits)))

        mean, log_std = self.gaussian(features, choices)
        raw, used = mean + log_std.exp() * torch.randn_like(mean), self.slots(choices) >= 0
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # of the tanh
        parameter_entropy = (used * (log_std + math.log(2 * math.pi * math.e) / 2 + log_slope)).sum(dim=1)
        return Draw(
            choices,
            used * raw.tanh(),
            log_prob=log_probs.gather(1, self.categoricals.places(choices)).sum(dim=1),
            entropy=torch.stack([-(log_probs.exp() * log_probs).sum(dim=1), parameter_entropy], dim=1),
            size=torch.stack([-(uniform.exp() * uniform).sum(dim=1), used.sum(dim=1)], dim=1),
        )

    @torch.no_grad()
    def act(self, observation: Tensor, sample: bool = False) -> tuple[Tensor, Tensor]:
        """The likeliest choices and their mean parameters, or drawn ones."""
        features = self.torso(self.scale(observation))
        pick = self.categoricals.sample if sample else self.categoricals.mode
        choices = pick(self.logits(features), self.task.allowed(observation))
        mean, log_std = self.gaussian(features, choices)
        raw = mean + log_std.exp() * torch.randn_like(mean) if sample else mean
        return choices, (self.slots(choices) >= 0) * raw.tanh()


class Critics(nn.Module):
    """Two estimates of the return's distribution, as logits over fixed values, the atoms."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.atoms = nn.Buffer(torch.cat([-FAR_ATOMS.flip(0), USUAL_ATOMS, FAR_ATOMS]), persistent=False)
        heads = [nn.Linear(width, len(self.atoms)) for _ in range(2)]
        for head in heads:  # every value starts near 0
            head.weight.data.mul_(0.1)
            head.bias.data.copy_(-3 * self.atoms.abs().clamp(max=5) - 2 * (self.atoms.abs() / 45).clamp(min=1).log())
        self.first, self.second = (mlp(inputs, width).append(head) for head in heads)

    def forward(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([state, action], dim=1)
        return self.first(both), self.second(both)

    def lower(self, state: Tensor, action: Tensor) -> Tensor:
        """The probabilities [B, atoms] of the distribution with the lower mean."""
        first, second = (logits.softmax(dim=1) for logits in self(state, action))
        return torch.where((first @ self.atoms < second @ self.atoms)[:, None], first, second)


# Losses and targets


def n_step_return(sequence: list[Batch], gamma: float, by_duration: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted rewards of consecutive transitions, the weight of the value after them, and its observation."""
    discounts = [(1 - step.terminated) * (gamma**step.duration if by_duration else gamma) for step in sequence]
    total, discount = sequence[-1].reward, discounts[-1]
    for step, own_discount in zip(sequence[-2::-1], discounts[-2::-1], strict=True):
        total = step.reward + own_discount * step.continues * total
        discount = own_discount * torch.where(step.continues, discount, 1.0)
    return total, discount, sequence[-1].next_observation  # a sequence that ends early repeats its last transition


def project(values: Tensor, probs: Tensor, atoms: Tensor) -> Tensor:
    """Split the probability of each value [B, n] between the two atoms around it, so that the mean is kept."""
    values = values.clamp(atoms[0], atoms[-1])
    below = (torch.bucketize(values, atoms) - 1).clamp(0, len(atoms) - 2)
    upper = probs * (values - atoms[below]) / atoms.diff()[below]
    projected = values.new_zeros(len(values), len(atoms))
    return projected.scatter_add(1, below, probs - upper).scatter_add(1, below + 1, upper)


def actor_loss(value: Tensor, log_prob: Tensor) -> Tensor:
    """For several draws [draws, B] in each state. Choices become likelier as their value passes the other draws'."""
    others = (value.sum(dim=0) - value) / max(len(value) - 1, 1)
    return -(value + (value - others).detach() * log_prob).mean()


def imitation_loss(agent: Agent, examples: Batch, strictness: Tensor | float = 0) -> Tensor:
    """The cross-entropy of the examples' choices, and the squared error of the parameters that go with them.

    A squared error leaves room for gains, but blurs a rule's thresholds. `strictness` adds the absolute error.
    """
    features, choices = agent.torso(agent.scale(examples.observation)), examples.choice.view(len(examples.reward), -1)
    log_probs = agent.categoricals.log_probs(agent.logits(features), agent.task.allowed(examples.observation))
    errors = (agent.slots(choices) >= 0) * (agent.gaussian(features, choices)[0].tanh() - examples.parameters)
    distance = 10 * errors.square().sum() + strictness * errors.abs().sum()
    return (distance - log_probs.gather(1, agent.categoricals.places(choices)).sum()) / len(choices)


class Learner(nn.Module):
    """The update, and what only it needs. It has fixed shapes and no host sync, so it can be replayed or compiled."""

    def __init__(self, agent: Agent, args: Args, device: torch.device, limits: Limits | None = None) -> None:
        super().__init__()
        self.args, self.agent, self.limits = args, agent, limits or Limits({}, device)
        self.critics = Critics(agent.task.observation_size + agent.num_values + agent.num_rows, args.hidden_size)
        self.critics_target = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.full((2,), math.log(0.01)))  # for the choices, and for the parameters
        self.scale_reward = RewardScaler(
            gamma_for(agent.task, args.gamma, 0.98), may_centre=not args.discount_by_duration
        )
        self.imitation_weight, self.target_entropy = (nn.Buffer(torch.zeros(n), persistent=False) for n in ((), 2))
        self.strictness = nn.Buffer(torch.zeros(()), persistent=False)
        self.to(device)
        self.replay = Replay(
            agent.task, args.buffer_size, args.num_envs, device, len(args.limit), share_rare_rewards=True
        )
        self.dataset = read_dataset(args.dataset, agent.task, device) if args.dataset else None
        # What the teacher would have done in the agent's states, as in DAgger.
        self.advice = Replay(agent.task, args.buffer_size if args.teacher else 1, args.num_envs, device)
        self.examples = self.advice if args.teacher else self.dataset
        self.actor_optimiser = adam(agent.parameters(), args.learning_rate)
        self.critic_optimiser = adam(self.critics.parameters(), args.learning_rate)
        self.alpha_optimiser = adam([self.log_alpha], 0.01)

    def parts(self) -> dict[str, Any]:
        """What a checkpoint holds beside the agent. A dataset is read again instead."""
        names = "replay", "actor_optimiser", "critic_optimiser", "alpha_optimiser"
        parts = {name: getattr(self, name) for name in names}
        if self.examples is not None:
            parts["examples"] = Fingerprint(self.examples) if self.args.dataset else self.examples
        return parts | {"learner": self}

    def follow_schedules(
        self, progress: float, rate: float, imitation: float = 1, strict: bool = False
    ) -> dict[str, float]:
        """`rate` multiplies the learning rate, and `imitation` the weight of that loss."""
        args = self.args
        self.scale_reward.soften((args.fade_penalties and not args.dataset) * np.interp(progress, [0.3, 0.6], [1, 0]))
        exploring = np.interp(progress, [0, 0.7], [0.25 if args.teacher or args.dataset or args.init_from else 1, 0])
        self.target_entropy[0] = 0.05 + 0.75 * exploring  # a share of the most that the choices can have
        self.target_entropy[1] = exploring - 1  # for each parameter
        self.imitation_weight.fill_(imitation * args.imitation_weight)
        self.strictness.fill_(5.0 * strict)
        learning_rate = rate * min(2 * (1 - progress), 1) * args.learning_rate
        set_learning_rate(self.actor_optimiser, learning_rate)
        set_learning_rate(self.critic_optimiser, learning_rate)
        return {"charts/learning_rate": learning_rate}

    def surplus(self, draw: Draw) -> Tensor:
        """Entropy beyond its target, [B, 2]. It averages 0, so it neither pays to end an episode nor to drag it out."""
        return draw.entropy - self.target_entropy * draw.size

    @torch.no_grad()
    def target(self, sequence: list[Batch]) -> Tensor:
        """The distribution of the rewards plus the soft value of the state after them, [B, atoms]."""
        args, agent = self.args, self.agent
        sequence = [step._replace(reward=self.limits.weigh(step.reward, step.extra)) for step in sequence]
        sequence = [step._replace(reward=self.scale_reward(step.reward, step.terminated)) for step in sequence]
        reward, discount, observation = n_step_return(
            sequence, gamma_for(agent.task, args.gamma), args.discount_by_duration
        )
        draw = agent.draw(observation)
        probs = self.critics_target.lower(agent.scale(observation), agent.encode(draw.choices, draw.parameters))
        bonus = self.surplus(draw) @ self.log_alpha.exp()
        values = reward[:, None] + discount[:, None] * (bonus[:, None] + self.critics.atoms)
        return project(values, probs, self.critics.atoms)

    def critic_loss(self, sequence: list[Batch]) -> Tensor:
        batch = sequence[0]
        action = self.agent.encode(batch.choice.view(len(batch.reward), -1), batch.parameters)
        target, (first, second) = self.target(sequence), self.critics(self.agent.scale(batch.observation), action)
        return F.cross_entropy(first, target) + F.cross_entropy(second, target)

    def update(self, sources: list[Replay]) -> dict[str, Tensor]:
        """One step on the critics, then on the actor. The sources have equal shares of the batch."""
        size = math.ceil(self.args.batch_size / len(sources))
        sequences = [source.sample_sequence(size, self.agent.task.reward_delay) for source in sources]  # usually of 1
        loss = torch.stack([self.critic_loss(sequence) for sequence in sequences]).mean()
        self.critic_optimiser.zero_grad()
        loss.backward()
        self.critic_optimiser.step()
        with torch.no_grad():
            for target, online in zip(self.critics_target.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(online, self.args.tau)
        observation = torch.cat([sequence[0].observation for sequence in sequences])
        return self.update_actor(observation) | {"losses/qf_loss": loss.detach()}

    def update_actor(self, observation: Tensor) -> dict[str, Tensor]:
        """Climb the soft value, and then move each temperature towards its target entropy."""
        agent, alpha, draws = self.agent, self.log_alpha.detach().exp(), 1
        if agent.num_values > 1:  # there are choices to compare
            observation, draws = observation[::2].repeat(DRAWS, 1), DRAWS
        draw = agent.draw(observation)
        probs = self.critics.lower(agent.scale(observation), agent.encode(draw.choices, draw.parameters))
        q, surplus = probs @ self.critics.atoms, self.surplus(draw)
        loss = actor_loss((q + surplus @ alpha).view(draws, -1), draw.log_prob.view(draws, -1))
        if self.examples is not None:
            examples = self.examples.sample(self.args.batch_size)
            loss = loss + self.imitation_weight * imitation_loss(agent, examples, self.strictness)
        self.actor_optimiser.zero_grad()
        loss.backward(inputs=list(agent.parameters()))  # which skips the critics' weights
        self.actor_optimiser.step()

        self.alpha_optimiser.zero_grad()
        (self.log_alpha * surplus.detach()).mean().backward()
        self.alpha_optimiser.step()
        with torch.no_grad():
            self.log_alpha.clamp_(math.log(1e-5), 0)
        metrics = {"actor_loss": loss, "qf1_values": q.mean(), "choice_alpha": alpha[0], "parameter_alpha": alpha[1]}
        return {f"losses/{name}": value.detach() for name, value in metrics.items()}


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`.

    With `sample` it draws its actions, as in training.
    """
    agent = load_agent(run_dir, Args, Agent)
    return agent.task.user_policy(partial(agent.act, sample=sample))


def learn_offline(run: Run, learner: Learner, dataset: Replay, args: Args) -> None:
    """Each step is one update. The environment serves only to score the policy."""
    agent, update = learner.agent, graphed(partial(learner.update, [dataset]), run.device)
    if not run.global_step:
        for batch in dataset.batches(256):
            agent.scale.observe(batch.observation)
        for step in recorded_steps(dataset):
            learner.scale_reward.observe(step)

    while (args.offline_steps is None or run.global_step < args.offline_steps) and run.running():
        run.log(learner.follow_schedules(run.global_step / args.total_timesteps, run.ease_in()))
        run.advance(1)
        run.updates += 1
        run.log(update())
        run.validate(partial(agent.act, sample=args.sample_actions))


def learn(run: Run, learner: Learner, args: Args) -> None:
    """Act, store and update until the run ends."""
    agent, sources, start = learner.agent, [learner.replay], (args.offline_steps or 0) + args.learning_starts
    if learner.dataset is not None:
        learn_offline(run, learner, learner.dataset, args)
        sources.append(learner.dataset)
    explore = graphed(partial(agent.act, sample=True), run.device)
    update = graphed(partial(learner.update, sources), run.device)

    while run.running():
        progress, since_start = (steps / args.total_timesteps for steps in (run.global_step, run.global_step - start))
        action = [output.cpu().numpy() for output in explore(torch.as_tensor(run.envs.observation, device=run.device))]
        if run.teacher:  # it acts at first, and advises ever after
            advice, teaching = run.teacher.act(run.envs.observation), since_start < 0.1
            action = list(advice) if teaching else action
            if teaching and since_start + args.num_envs / args.total_timesteps >= 0.1:  # its last step
                run.keep_as_floor()
        step = run.step(*action)
        agent.scale.observe(step.observation)
        learner.scale_reward.observe(run.limits.charge(step))
        learner.replay.add(step, run.limits.costs(step))  # apart from the reward, as their multipliers will change
        if run.teacher:
            learner.advice.add(step._replace(choice=advice[0], parameters=advice[1]))

        imitation, behind = 10 ** float(np.interp(since_start, [0.1, 0.5], [0, -1])), progress >= 0.7 and run.behind
        if behind:  # an agent that has not caught up with its teacher by the end of exploring is drawn back to it
            imitation = 10
        elif run.teacher_is_over_limit and since_start >= 0.1:
            imitation = 0
        run.log(learner.follow_schedules(progress, run.ease_in(start) if args.init_from else 1, imitation, behind))
        for _ in range(args.gradient_steps * run.passed(args.train_frequency, start)):
            run.updates += 1
            run.log(update())
        run.validate(partial(agent.act, sample=args.sample_actions))


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate the final policy, and return the run's summary."""
    with Run(args) as run:
        check_settings(args, run.task)
        agent = Agent(run.task, args).to(run.device)
        if args.evaluate:  # this needs no replay, and no dataset
            run.start(agent=agent)
        else:
            learner = Learner(agent, args, run.device, run.limits)
            run.start(agent=agent, **learner.parts())
            learn(run, learner, args)
            run.note(*learner.scale_reward.summary())
        return run.finish(partial(agent.act, sample=args.sample_actions))


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
