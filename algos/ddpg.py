"""DDPG and TD3 for continuous actions, and PA-DDPG and PA-TD3 for hybrid ones.

A critic learns Q(s, a) from replay, and a deterministic actor climbs it. TD3 adds twin critics, noise on the target
action and a delayed actor. All three are on here, and each has its own switch. For hybrid actions the actor outputs a
score for each choice beside every parameter: the highest score is the choice, and the critic sees the whole vector.

Lillicrap et al., "Continuous control with deep reinforcement learning", ICLR 2016, https://arxiv.org/abs/1509.02971
Fujimoto et al., "Addressing Function Approximation Error in Actor-Critic Methods", ICML 2018,
https://arxiv.org/abs/1802.09477
Hausknecht and Stone, "Deep Reinforcement Learning in Parameterized Action Space", ICLR 2016,
https://arxiv.org/abs/1511.04143

    python algos/ddpg.py --env-id Pendulum-v1
    python algos/ddpg.py --env-id Pendulum-v1 --no-twin-critics --policy-noise 0 --policy-frequency 1  # plain DDPG

`--preset paper` has the published settings. The other presets are built for time to score, and Platform's adds an idea:
the critic ranks the choices with the highest scores. docs/ddpg.md lists every departure.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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
PAPER_TD3 = {  # CleanRL's settings for MuJoCo
    "total_timesteps": 1_000_000, "num_envs": 1, "observation_scaling": "none", "scale_rewards": False,
    "hidden_size": 256, "learning_rate": 3e-4, "anneal_lr": False, "tau": 0.005, "buffer_size": 1_000_000,
    "learning_starts": 25_000, "train_frequency": 1, "invert_gradients": False,
    "gamma": 0.99, "n_step": 1, "exploration_noise": 0.1, "random_choice_share": 0.0,
}
PAPER_PA_TD3 = {  # the baseline of Li et al., arXiv 2109.05490
    "batch_size": 128, "buffer_size": 100_000, "learning_starts": 128, "invert_gradients": True, "max_grad_norm": 10.0,
    "exploration_noise_start": 1.0, "noise_decay_episodes": 1000, "eval_frequency": 5000, "validation_episodes": 100,
}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "Pendulum-v1": {"total_timesteps": 30_000, "gamma": 0.98, "eval_episodes": 200},
        "InvertedPendulum-v5": {"eval_frequency": 3000, "validation_episodes": 32, "stop_return": 1000.0},
        "Platform-v0": {
            "total_timesteps": 300_000, "num_envs": 64, "train_frequency": 32, "observation_scaling": "bounds",
            "gamma": 0.95, "tau": 0.1, "learning_starts": 5000, "policy_noise": 0.1, "candidate_choices": 3,
            "exploration_noise": 0.4, "random_choice_share": 0.2, "eval_episodes": 1000,
            "eval_frequency": 6000, "validation_episodes": 500, "stop_return": 0.995,
        },
    },
    "general": {},
    "paper": {
        "*": PAPER_TD3 | {"fade_penalties": False},
        "Pendulum-v1": {  # RL Baselines3 Zoo's
            "total_timesteps": 20_000, "hidden_size": 400, "second_hidden_size": 300, "learning_rate": 1e-3,
            "gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000,
        },
        "Platform-v0": PAPER_PA_TD3 | {"total_timesteps": 200_000, "observation_scaling": "bounds"},
        "Goal-v0": PAPER_PA_TD3 | {"total_timesteps": 300_000, "observation_scaling": "bounds"},
        "HardGoal-v0": PAPER_PA_TD3 | {"total_timesteps": 300_000, "observation_scaling": "bounds"},
        "CatchPoint-v0": PAPER_PA_TD3,
        "HardMove-v0": PAPER_PA_TD3,
    },
}
# fmt: on
WARM_START = {"fade_penalties": False, "learning_rate": 1e-3}  # for --init-from
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 3e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "tau": {"low": 0.005, "high": 0.2, "log": True},
    "exploration_noise": {"low": 0.05, "high": 0.5, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train DDPG or TD3. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "ddpg"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 20_000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_rewards", "linear_actor")
    takes_images = True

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
    """units in each of the two hidden layers of the actor and the critics"""
    second_hidden_size: Width | None = None
    """units in the second of those layers; None for --hidden-size"""
    learning_rate: Positive = 3e-3
    """Adam's rate for the actor and the critics"""
    actor_learning_rate: Positive | None = None
    """another rate for the actor; None for --learning-rate"""
    anneal_lr: bool = True
    """lower the learning rates linearly to 0 over the second half of the run"""
    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    n_step: Annotated[int, Range(1, 100)] | None = None
    """rewards summed before the target bootstraps; None for 1, or as many steps as a late reward takes"""
    loss: Literal["squared", "huber"] = "squared"
    """the critics' loss; huber learns past a huge penalty in one corner of the actions, but underrates rare ones"""
    tau: PositiveShare = 0.05
    """how far the target networks move with each actor update"""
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

    twin_critics: bool = True
    """train two critics and take the lower value in targets, as TD3 does; DDPG has one"""
    policy_noise: NonNegative = 0.2
    """deviation of TD3's noise on the target action, as a share of each dimension's half-range; 0 for DDPG"""
    noise_clip: NonNegative = 0.5
    """limit of that noise"""
    policy_frequency: PositiveCount = 2
    """critic updates for each actor update; 1 for DDPG"""

    invert_gradients: bool = True
    """shrink the actor's gradient as its output nears the bound it is pushed towards"""
    linear_actor: bool = False
    """leave out the actor's tanh, so that only inverted gradients hold it within bounds, as in PA-DDPG"""
    max_grad_norm: Positive | None = None
    """limit of the actor's gradient norm"""
    candidate_choices: Annotated[int, Range(1, 1024)] = 1
    """highest scores among which the critic picks; 1 takes the highest, as PA-DDPG and PA-TD3 do"""

    exploration_noise: NonNegative = 0.2
    """deviation of the Gaussian noise on actions, as a share of each dimension's half-range"""
    exploration_noise_start: NonNegative | None = None
    """start from this deviation and fall to that one; None to keep it constant"""
    random_choice_share: Share = 0.1
    """share of exploring steps that make a uniform choice, if actions are hybrid"""
    random_choice_share_start: Share | None = None
    """start from this share and fall to that one; None to keep it constant"""
    noise_decay_episodes: PositiveCount | None = None
    """episodes over which both fall; None to go by --noise-decay-share"""
    noise_decay_share: PositiveShare = 0.4
    """share of the run's steps over which both fall"""


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    if task.actions.num_parameters == 0:
        raise UsageError(
            f"DDPG needs continuous or hybrid actions, but {args.env_id} has no continuous parameters (a Box): its "
            f"action space is {task.actions.space!s:.200}. Use algos/dqn.py or algos/ppo.py."
        )
    if args.linear_actor and not args.invert_gradients:
        raise UsageError("Nothing would keep --linear-actor within the action's bounds. Add --invert-gradients.")


# Networks. B is the batch, K the number of choices, D all their parameters, and P the most that one choice uses.

OUTPUT_WEIGHT = 0.003  # output layers start this small, so that first actions and values are near 0

Critic = Callable[[Tensor, Tensor], Tensor]
Executed = tuple[Tensor, Tensor, Tensor]  # choices, their parameters, and the actions that the replay keeps


def image_torso(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Convolutions and how many features they give: Mnih et al.'s where the image is large enough, else MinAtar's."""
    shapes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(height, width) >= 36 else [(16, 3, 1)]
    torso = nn.Sequential()
    for filters, kernel, stride in shapes:
        torso.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)])
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return torso.append(nn.Flatten()), channels * height * width


class Encoder(nn.Module):
    """Puts `width` features of each image before the vector of other readings. Only the critics' loss trains it."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.size, self.torsos = width * len(task.image_shapes) + task.vector_size, nn.ModuleList()
        for shape in task.image_shapes:
            torso, size = image_torso(*shape)
            # Thousands of unbounded features would drown the action and the vector.
            self.torsos.append(torso.extend([nn.Linear(size, width), nn.LayerNorm(width), nn.Tanh()]))

    def forward(self, images: list[Tensor], vector: Tensor) -> Tensor:
        return torch.cat([*(torso(image) for torso, image in zip(self.torsos, images, strict=True)), vector], dim=1)


class Critics(nn.Module):
    """One or two Q-networks with stacked weights, so that each layer of both is one batched product."""

    def __init__(self, count: int, inputs: int, first: int, second: int) -> None:
        super().__init__()

        def stacked(limit: float, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(count, *shape).uniform_(-limit, limit))

        self.weight1, self.bias1 = stacked(inputs**-0.5, first, inputs), stacked(inputs**-0.5, first, 1)
        self.weight2, self.bias2 = stacked(first**-0.5, second, first), stacked(first**-0.5, second, 1)
        self.weight3, self.bias3 = stacked(OUTPUT_WEIGHT, 1, second), stacked(OUTPUT_WEIGHT, 1, 1)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Every network's values, [1 or 2, B]. Inside, the batch is the last axis, which a CPU multiplies faster."""
        x = torch.cat([state, action], dim=1).T.expand(len(self.weight1), -1, -1)
        x = torch.baddbmm(self.bias1, self.weight1, x).relu_()
        x = torch.baddbmm(self.bias2, self.weight2, x).relu_()
        return torch.baddbmm(self.bias3, self.weight3, x).squeeze(1)

    def first(self, state: Tensor, action: Tensor) -> Tensor:
        """The first network's values, [B]."""
        x = torch.addmm(self.bias1[0], self.weight1[0], torch.cat([state, action], dim=1).T).relu_()
        x = torch.addmm(self.bias2[0], self.weight2[0], x).relu_()
        return torch.addmm(self.bias3[0], self.weight3[0], x).squeeze(0)


class Agent(nn.Module):
    """All that is needed to act. An action is K scores, if there is a choice, then D parameters, all within [-1, 1].

    The toolkit maps [-1, 1] to each parameter's own bounds, so noise here is a share of the half-range there.
    """

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, layout = task, task.actions
        self.num_scores = layout.num_choices if layout.num_choices > 1 else 0
        self.action_size = self.num_scores + layout.num_slots
        self.num_candidates = min(args.candidate_choices, layout.num_choices)
        self.slots = nn.Buffer(torch.tensor(layout.slots), persistent=False)  # [K, P], -1 where unused

        self.scale = ObservationScaler(task, args.observation_scaling)
        first, second = args.hidden_size, args.second_hidden_size or args.hidden_size
        self.encoder = Encoder(task, first)
        output = nn.Linear(second, self.action_size)
        for weights in output.parameters():
            nn.init.uniform_(weights, -OUTPUT_WEIGHT, OUTPUT_WEIGHT)
        self.actor = nn.Sequential(
            *(nn.Linear(self.encoder.size, first), nn.ReLU(inplace=True)),
            *(nn.Linear(first, second), nn.ReLU(inplace=True)),
            *(output, nn.Identity() if args.linear_actor else nn.Tanh()),
        )
        self.critics = Critics(2 if args.twin_critics else 1, self.encoder.size + self.action_size, first, second)

    def state(self, observation: Tensor, encoder: Encoder | None = None) -> Tensor:
        """What the actor and the critics read of observations, through the agent's own encoder or another."""
        images, vector = self.task.split(observation)
        return (encoder or self.encoder)(images, self.scale(vector)) if images else self.scale(vector)

    def mask(self, action: Tensor, observation: Tensor, floor: float = -1.0) -> Tensor:
        """Put the scores of forbidden choices at the bottom, so that no critic is asked what those are worth."""
        allowed = self.task.allowed(observation)
        if allowed is None or not self.num_scores:
            return action
        return torch.where(F.pad(allowed, (0, self.action_size - self.num_scores), value=True), action, floor)

    def best_choices(self, action: Tensor, observation: Tensor, count: int) -> Tensor:
        """The allowed choices with the highest scores, [B, count]. If too few are allowed, the best one repeats."""
        # An allowed score can be -1 too, and must not tie with a forbidden one.
        scores, choices = self.mask(action, observation, -torch.inf)[:, : self.num_scores].topk(count, dim=1)
        return torch.where(scores.isinf(), choices[:, :1], choices)

    def isolate(self, action: Tensor, choice: Tensor) -> Tensor:
        """Only what would be executed: a score of 1 for the choice, its own parameters, and 0 elsewhere."""
        slots, score = self.slots.index_select(0, choice), choice[:, None]
        columns = torch.cat([score, torch.where(slots >= 0, self.num_scores + slots, score)], dim=1)
        kept = torch.zeros_like(action).scatter_(1, columns, 1.0)
        return kept * F.pad(action[:, self.num_scores :], (self.num_scores, 0), value=1.0)

    def rank(self, critic: Critic, state: Tensor, action: Tensor, observation: Tensor) -> tuple[Tensor, Tensor]:
        """The candidate choices [B, m], and `critic`'s value of each one in isolation, [..., B, m]."""
        count = self.num_candidates
        choices = self.best_choices(action.detach(), observation, count)
        candidates = self.isolate(action.repeat_interleave(count, dim=0), choices.flatten())
        return choices, critic(state.repeat_interleave(count, dim=0), candidates).unflatten(-1, (-1, count))

    def execute(self, action: Tensor, observation: Tensor, random_share: Tensor | None = None) -> Executed:
        """An action's choice [B], that choice's parameters [B, P], and the action as the critics are to see it."""
        if not self.num_scores:
            return action.new_zeros(len(action), dtype=torch.int64), action, action
        if random_share is not None:
            at_random, scores = torch.rand_like(action[:, :1]) < random_share, action[:, : self.num_scores]
            scores.copy_(torch.where(at_random, 2 * torch.rand_like(scores) - 1, scores))
        if self.num_candidates == 1:
            choice = self.best_choices(action, observation, 1).squeeze(1)
            action = self.mask(action, observation)
        else:
            choices, values = self.rank(self.critics.first, self.state(observation), action, observation)
            pick = values.argmax(dim=1, keepdim=True)
            if random_share is not None:
                pick = torch.where(at_random, 0, pick)  # the highest of the redrawn scores, not the critic's pick
            choice = choices.gather(1, pick).squeeze(1)
            action = self.isolate(action, choice)
        slots = self.slots.index_select(0, choice)
        return choice, action.gather(1, self.num_scores + slots) * (slots >= 0), action

    @torch.no_grad()
    def act(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Choices and parameters without exploration."""
        return self.execute(self.actor(self.state(observation)), observation)[:2]

    @torch.no_grad()
    def explore(self, observation: Tensor, noise: Tensor, random_share: Tensor) -> Executed:
        """Act with noise of deviation `noise`, and make a uniform choice in a share of the rows."""
        action = self.actor(self.state(observation))
        return self.execute(action.addcmul_(noise, torch.randn_like(action)).clamp_(-1, 1), observation, random_share)

    @torch.no_grad()
    def act_at_random(self, observation: Tensor) -> Executed:
        action = torch.empty(len(observation), self.action_size, device=observation.device).uniform_(-1, 1)
        return self.execute(action, observation, action.new_ones(()))


# Losses and targets


def add_clipped_noise(x: Tensor, deviation: float, limit: float) -> Tensor:
    return x + (deviation * torch.randn_like(x)).clamp(-limit, limit)


def n_step_return(sequence: list[Batch], gamma: float, by_duration: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted rewards of consecutive transitions, the weight of the value after them, and its observation."""
    discounts = [(1 - step.terminated) * (gamma**step.duration if by_duration else gamma) for step in sequence]
    total, discount = sequence[-1].reward, discounts[-1]
    for step, own_discount in zip(sequence[-2::-1], discounts[-2::-1], strict=True):
        total = step.reward + own_discount * step.continues * total
        discount = own_discount * torch.where(step.continues, discount, 1.0)
    return total, discount, sequence[-1].next_observation  # a sequence that ends early repeats its last transition


def critic_loss(values: Tensor, target: Tensor, kind: str) -> Tensor:
    """Each critic's mean error against the one target [B], summed over the critics [1 or 2, B]."""
    error = F.huber_loss if kind == "huber" else F.mse_loss
    return len(values) * error(values, target.expand_as(values))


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
        self.critics_target = copy.deepcopy(agent.critics).requires_grad_(False)
        self.encoder_target = copy.deepcopy(agent.encoder).requires_grad_(False)
        self.scale_reward = RewardScaler(
            gamma_for(agent.task, args.gamma), args.scale_rewards, may_centre=not args.discount_by_duration
        )
        self.to(device)
        self.replay = Replay(
            agent.task,
            args.buffer_size,
            args.num_envs,
            device,
            agent.action_size,
            share_rare_rewards=args.scale_rewards,
        )
        self.actor_optimiser = adam(agent.actor.parameters(), args.actor_learning_rate or args.learning_rate)
        self.critic_optimiser = adam([*agent.critics.parameters(), *agent.encoder.parameters()], args.learning_rate)
        online, targets = (
            (agent.actor, agent.critics, agent.encoder),
            (self.actor_target, self.critics_target, self.encoder_target),
        )
        self.online: list[Tensor] = [weights for network in online for weights in network.parameters()]
        self.targets: list[Tensor] = [weights for network in targets for weights in network.parameters()]

    def observe(self, step: Step) -> None:
        """Follow the scale of new transitions. The replay holds them unscaled."""
        self.agent.scale.observe(step.observation)
        self.scale_reward.observe(step)

    @torch.no_grad()
    def target(self, sequence: list[Batch]) -> Tensor:
        """n rewards, then the target critics' lowest value of the target actor's action at the state after them."""
        args, agent = self.args, self.agent
        sequence = [step._replace(reward=self.scale_reward(step.reward, step.terminated)) for step in sequence]
        reward, discount, observation = n_step_return(
            sequence, gamma_for(agent.task, args.gamma), args.discount_by_duration
        )
        state = agent.state(observation, self.encoder_target)
        action = self.actor_target(state)
        if args.policy_noise:
            action = add_clipped_noise(action, args.policy_noise, args.noise_clip)
        action = action.clamp_(-1, 1)
        if agent.num_candidates == 1:
            value = self.critics_target(state, agent.mask(action, observation)).amin(dim=0)
        else:
            value = agent.rank(self.critics_target, state, action, observation)[1].amin(dim=0).amax(dim=1)
        return reward + discount * value

    def update(self, with_actor: bool) -> dict[str, Tensor]:
        """One step on the critics, and if asked one on the actor and the target networks."""
        sequence = self.replay.sample_sequence(self.args.batch_size, self.args.n_step or self.agent.task.reward_delay)
        observation, action = sequence[0].observation, sequence[0].extra
        state, target = self.agent.state(observation), self.target(sequence)
        values = self.agent.critics(state, action)
        if self.scale_reward.has_large_penalties:
            with torch.no_grad():
                best = self.agent.critics(state, self.agent.execute(self.agent.actor(state), observation)[2])
            target = eased_target(values, target, best)
        loss = critic_loss(values, target, self.args.loss)
        self.critic_optimiser.zero_grad()
        loss.backward()
        self.critic_optimiser.step()
        metrics = {"losses/qf_loss": loss.detach(), "losses/qf1_values": values.detach()[0].mean()}
        if with_actor:
            metrics["losses/actor_loss"] = self.update_actor(state.detach(), observation)
        return metrics

    def update_actor(self, state: Tensor, observation: Tensor) -> Tensor:
        """Climb the first critic, then move the target networks. Returns the loss, −Q."""
        args, agent = self.args, self.agent
        action = agent.actor(state)
        if agent.num_candidates == 1:
            value = agent.critics.first(state, agent.mask(action, observation)).mean()
        else:
            # Each candidate's parameters climb its value, and the scores move towards the better candidates.
            choices, values = agent.rank(agent.critics.first, state, action, observation)
            value = (action.gather(1, choices).softmax(dim=1) * values).sum(dim=1).mean()
        (gradient,) = torch.autograd.grad(value, action)  # skips the gradients of the critic's weights
        if args.invert_gradients:
            gradient = inverted_gradient(gradient, action.detach())
        self.actor_optimiser.zero_grad()
        action.backward(-gradient)
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(agent.actor.parameters(), args.max_grad_norm)
        self.actor_optimiser.step()
        with torch.no_grad():
            for target, online in zip(self.targets, self.online, strict=True):
                target.lerp_(online, args.tau)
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
    update_critics = graphed(partial(learner.update, with_actor=False), run.device)
    update_all = graphed(partial(learner.update, with_actor=True), run.device)

    while run.running():
        progress = run.global_step / args.total_timesteps
        noise, random_share = exploration(args, run.episodes, progress)
        learner.scale_reward.soften(args.fade_penalties * np.interp(progress, [0.3, 0.6], [1, 0]))
        rate = (min(2 * (1 - progress), 1) if args.anneal_lr else 1) * run.ease_in(args.learning_starts)
        set_learning_rate(learner.actor_optimiser, rate * (args.actor_learning_rate or args.learning_rate))
        set_learning_rate(learner.critic_optimiser, rate * args.learning_rate)
        run.log({"charts/exploration_noise": noise, "charts/learning_rate": rate * args.learning_rate})

        if run.global_step < args.learning_starts and not args.init_from:
            choice, parameters, action = agent.act_at_random(run.observation)
        else:  # as tensors, since a CUDA graph would freeze Python numbers
            amounts = (torch.full((), x, device=run.device) for x in (noise, random_share))
            choice, parameters, action = explore(run.observation, *amounts)
        step = run.step(choice, parameters)
        learner.observe(step)
        learner.replay.add(step, extra=action.cpu().numpy())

        for _ in range(args.gradient_steps * run.passed(args.train_frequency, args.learning_starts)):
            run.updates += 1
            run.log(update_critics() if run.updates % args.policy_frequency else update_all())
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
        learn(run, learner, args)
        run.note(*learner.scale_reward.summary())
        return run.finish(agent.act)


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
