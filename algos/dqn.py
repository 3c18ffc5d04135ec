"""DQN: Q-learning with a neural network, a replay and a target network.

The network gives each choice a value, and the agent takes the best one except when it explores. Each value is pulled
towards the reward plus the value of the next state, as judged by a copy of the network that changes only now and then.

Mnih et al., "Human-level control through deep reinforcement learning", Nature 518, 2015
van Hasselt et al., "Deep Reinforcement Learning with Double Q-learning", AAAI 2016, https://arxiv.org/abs/1509.06461

    python algos/dqn.py --env-id CartPole-v1

`--preset paper` is plain DQN with published settings. The other presets are built for time to score: double Q-learning,
targets that sum several rewards, and many copies of the environment. docs/dqn.md lists every departure.
"""

import copy
import itertools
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
    CentredRMSprop,
    Count,
    Finite,
    ObservationScaler,
    ObservationScaling,
    Positive,
    PositiveCount,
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
    set_learning_rate,
)

__all__ = ["Args", "load_policy", "load_q_values", "train"]

# The defaults of Args are the general preset. The others list what they change, for the env ids that a key matches.
# fmt: off
ATARI = {
    "hidden_size": 512, "hidden_layers": 1, "batch_size": 32, "buffer_size": 1_000_000, "train_frequency": 4,
    "kappa": 1.0, "centre_errors": False,
    "eval_e": 0.05, "eval_frequency": 250_000, "validation_episodes": 10, "eval_episodes": 30,
    "log_frequency": 10_000, "checkpoint_seconds": 3600.0,  # a checkpoint holds the replay's 7.6 GB
}
MINATAR = {"hidden_size": 128, "hidden_layers": 1, "kappa": 1.0, "centre_errors": False, "eval_frequency": 50_000}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "CartPole-v1": {
            "total_timesteps": 200_000, "n_step": 12, "centre_errors": False, "train_frequency": 16, "end_e": 0.02,
            "exploration_fraction": 0.04, "eval_frequency": 4000, "validation_episodes": 32, "stop_return": 500.0,
        },
        "Acrobot-v1": {
            "total_timesteps": 400_000, "num_envs": 32, "hidden_layers": 3, "learning_rate": 4e-3, "n_step": 6,
            "target_network_frequency": 250, "train_frequency": 16, "end_e": 0.02, "exploration_fraction": 0.1,
            "hold_probability": 0.8, "eval_frequency": 80_000, "validation_episodes": 16,
        },
        "ALE/*": ATARI | {  # CleanRL's schedule
            "total_timesteps": 10_000_000, "num_envs": 8, "learning_rate": 1e-4, "learning_starts": 80_000,
            "target_network_frequency": 1000, "end_e": 0.01, "exploration_fraction": 0.1,
        },
        "MinAtar/*": MINATAR | {
            "total_timesteps": 1_000_000, "num_envs": 40, "learning_rate": 1e-3, "batch_size": 64,
            "buffer_size": 200_000, "learning_starts": 5000, "train_frequency": 20,
            "target_network_frequency": 2000, "end_e": 0.02, "exploration_fraction": 0.1, "log_frequency": 10_000,
        },
    },
    "general": {},
    "paper": {
        "*": {
            "scale_rewards": False, "fade_penalties": False,
            "num_envs": 1, "double": False, "gamma": 0.99, "n_step": 1, "kappa": 1.0, "anneal_lr": False,
            "observation_scaling": "none", "centre_errors": False,
        },
        "CartPole-v1": {  # RL Baselines3 Zoo
            "total_timesteps": 50_000, "hidden_size": 256, "learning_rate": 2.3e-3, "batch_size": 64,
            "buffer_size": 100_000, "learning_starts": 1000, "train_frequency": 256, "gradient_steps": 128,
            "target_network_frequency": 10, "end_e": 0.04, "exploration_fraction": 0.16, "max_grad_norm": 10.0,
        },
        "Acrobot-v1": {  # the same
            "total_timesteps": 100_000, "hidden_size": 256, "learning_rate": 6.3e-4, "batch_size": 128,
            "buffer_size": 50_000, "learning_starts": 0, "train_frequency": 4, "gradient_steps": 4,
            "target_network_frequency": 250, "end_e": 0.1, "exploration_fraction": 0.12, "max_grad_norm": 10.0,
        },
        "MinAtar/*": MINATAR | {  # Young and Tian (2019)
            "total_timesteps": 5_000_000, "optimiser": "rmsprop", "learning_rate": 2.5e-4, "batch_size": 32,
            "buffer_size": 100_000, "learning_starts": 5000, "train_frequency": 1,
            "target_network_frequency": 1000, "end_e": 0.1, "exploration_fraction": 0.02,
        },
        "ALE/*": ATARI | {  # Mnih et al., whose games had no sticky actions
            "total_timesteps": 50_000_000, "env_kwargs": {"repeat_action_probability": 0.0},
            "optimiser": "graves", "learning_rate": 2.5e-4, "loss_reduction": "sum", "learning_starts": 50_000,
            "target_network_frequency": 10_000, "end_e": 0.1, "exploration_fraction": 0.02,
        },
    },
}
# fmt: on
WARM_START = {"fade_penalties": False, "learning_rate": 7e-4, "start_e": 0.2}  # for --init-from
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "n_step": [1, 3, 5],
    "exploration_fraction": {"low": 0.05, "high": 0.6, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train DQN. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "dqn"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 10_000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_rewards")
    takes_images = True

    env_id: str = "CartPole-v1"
    """a Gymnasium id, my_module:MyEnv-v0, or a class or factory as my_module:Name or path/to/file.py:Name"""
    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all; images go to [0, 1]"""
    scale_rewards: bool = True
    """scale training rewards so that they are near 1 in size, and share rare large ones among like steps"""
    fade_penalties: bool = True
    """forgive penalties for 30% of the run, so that giving up gains nothing; they are back in full at 60%"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    hidden_size: Width = 64
    """units in each dense layer"""
    hidden_layers: Annotated[int, Range(0, 16)] = 2
    """dense layers, after any convolutions"""
    optimiser: Literal["adam", "rmsprop", "graves"] = "adam"
    """rmsprop is centred, with ε outside the root as in MinAtar's paper; graves has it inside, as in DQN's"""
    learning_rate: Positive = 2e-3
    """the optimiser's rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0 over the second half of the run"""
    kappa: Positive | None = None
    """a Huber threshold: larger errors count linearly, so rare large rewards count too little; None squares all"""
    loss_reduction: Literal["mean", "sum"] = "mean"
    """how the batch's losses are combined, which matters to RMSprop's large ε"""
    max_grad_norm: Positive | None = None
    """limit of the gradient's norm"""

    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    n_step: Annotated[int, Range(1, 100)] | None = None
    """rewards summed before the target bootstraps; None for 3, 1 beside large penalties, or more for late rewards"""
    double: bool = True
    """the online network picks the next choice, and the target network only values it"""
    centre_errors: bool = True
    """correct a batch's mean error through the output bias alone, and train the network on what is left"""
    target_network_frequency: PositiveCount = 500
    """env steps between copies to the target network"""
    batch_size: BatchSize = 128
    """transitions in each update"""
    buffer_size: PositiveCount = 100_000
    """transitions in the replay"""
    learning_starts: Count = 1000
    """env steps of uniform actions before the first update"""
    train_frequency: PositiveCount = 8
    """env steps between rounds of updates"""
    gradient_steps: PositiveCount = 1
    """updates in each round"""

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


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    if task.actions.num_parameters:
        raise UsageError(
            f"DQN needs discrete actions, but those of {args.env_id} have continuous parameters: "
            f"{task.actions.space!s:.200}. Use ppo.py or ddpg.py, or cut them into steps with "
            "wrappers.actions.GridAction."
        )
    if args.centre_errors and args.batch_size == 1:
        raise UsageError(
            "A batch of one has no error left once centred. Raise --batch-size, or add --no-centre-errors."
        )


# Networks. B is the batch, S the observation size and K the number of choices.

State = tuple[list[Tensor], Tensor]  # any images, and the scaled vector of all other readings


class QNetwork(nn.Module):
    """Convolutions for each image, dense layers on their features and the vector, then each choice's value: [B, K]."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        torsos = [image_torso(*shape) for shape in task.image_shapes]
        self.torsos = nn.ModuleList(torso for torso, _ in torsos)
        sizes = [sum(size for _, size in torsos) + task.vector_size, *[args.hidden_size] * args.hidden_layers]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.output = nn.Linear(sizes[-1], task.actions.num_choices)
        # All values start nearly equal and a little low, so that the first maxima are not just noise.
        nn.init.uniform_(self.output.weight, -0.003, 0.003)
        nn.init.constant_(self.output.bias, -0.2)

    def forward(self, state: State) -> Tensor:
        images, x = state
        if images:
            x = torch.cat([*(torso(image) for torso, image in zip(self.torsos, images, strict=True)), x], dim=1)
        for layer in self.hidden:
            x = layer.forward(x).relu_()  # calling a module costs as much as a small layer's product
        return self.output.forward(x)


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
        self.task, self.args, self.q_network = task, args, QNetwork(task, args)
        self.scale = ObservationScaler(task, args.observation_scaling)
        may_centre = args.gamma != 1 and not args.discount_by_duration
        self.scale_reward = RewardScaler(0, args.scale_rewards, may_centre=may_centre, undoable=True)

    def state(self, observation: Tensor) -> State:
        """What the networks read of observations [B, S]."""
        return self.scale.split(observation)

    @torch.inference_mode()
    def q_values(self, observation: Tensor) -> Tensor:
        return only_allowed(self.q_network(self.state(observation)), self.task.allowed(observation))

    def act(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Greedy choices. They have no parameters."""
        values = self.q_values(observation)
        return values.argmax(dim=1), values[:, :0]


def evaluation_policy(agent: Agent, args: Args) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Greedy but for a share `eval_e` of uniform allowed choices, whose draws leave training's alone."""
    generator = torch.Generator().manual_seed(args.seed)

    def act(observation: Tensor) -> tuple[Tensor, Tensor]:
        values = agent.q_values(observation)
        draws = torch.rand(len(values), 1 + values.shape[1], generator=generator).to(values.device)
        uniform = only_allowed(draws[:, 1:], agent.task.allowed(observation))
        return torch.where(draws[:, :1] < args.eval_e, uniform, values).argmax(dim=1), values[:, :0]

    return act if args.eval_e else agent.act


# Losses and targets

BIAS_RATE = 0.3  # with centred errors, the share of their mean that one update moves the output bias by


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


def next_value(picking: Tensor, target_values: Tensor, allowed: Tensor | None) -> Tensor:
    """The target network's value of the allowed choice that `picking` rates highest. Both are [B, K]."""
    return target_values.gather(1, only_allowed(picking, allowed).argmax(dim=1, keepdim=True)).squeeze(1)


def eased_target(value: Tensor, target: Tensor, best: Tensor) -> Tensor:
    """Pull an action down ever more gently once it is rated over 1 below the `best`, where it will not be taken anyway.

    Fitting the whole depth of a large penalty would drown the small differences between all the other actions.
    """
    behind = (best - value - 1).relu()
    return torch.where(target < value, value + (target - value) / (1 + behind.square()), target).detach()


def epsilon_at(args: Args, global_step: int) -> float:
    decayed = min(global_step / max(args.exploration_fraction * args.total_timesteps, 1), 1)
    return args.start_e + decayed * (args.end_e - args.start_e)


class Learner:
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        self.args, self.agent = args, agent.to(device)
        self.target_network = copy.deepcopy(agent.q_network).requires_grad_(False)
        self.online: list[Tensor] = [*agent.q_network.parameters()]
        self.targets: list[Tensor] = [*self.target_network.parameters()]
        self.replay = Replay(agent.task, args.buffer_size, args.num_envs, device, share_rare_rewards=args.scale_rewards)
        self.optimiser = (
            adam(agent.parameters(), args.learning_rate)
            if args.optimiser == "adam"
            else CentredRMSprop(agent.parameters(), args.learning_rate, epsilon_inside=args.optimiser == "graves")
        )

    @torch.no_grad()
    def target(self, sequence: list[Batch]) -> Tensor:
        """n rewards, then the target network's value of the best next choice."""
        args, agent = self.args, self.agent
        sequence = [step._replace(reward=agent.scale_reward(step.reward, step.terminated)) for step in sequence]
        reward, discount, observation = n_step_return(
            sequence, gamma_for(agent.task, args.gamma), args.discount_by_duration
        )
        state = agent.state(observation)
        values = self.target_network(state)
        picking = agent.q_network(state) if args.double else values
        return reward + discount * next_value(picking, values, agent.task.allowed(observation))

    def update(self) -> dict[str, Tensor]:
        """One step on the squared error, or the Huber loss."""
        args, agent = self.args, self.agent
        cliffs = agent.scale_reward.has_large_penalties  # then a sum would charge exploration's falls to earlier steps
        n_step = args.n_step or max(agent.task.reward_delay, 1 if cliffs else 3)
        sequence = self.replay.sample_sequence(args.batch_size, n_step)
        observation, choice = sequence[0].observation, sequence[0].choice
        all_values, target = agent.q_network(agent.state(observation)), self.target(sequence)
        values = all_values.gather(1, choice[:, None]).squeeze(1)
        with torch.no_grad():
            if cliffs:
                best = only_allowed(all_values, agent.task.allowed(observation)).amax(dim=1)
                target = eased_target(values, target, best)
            if args.scale_rewards:  # an error counts beside its value's size, or states of early, poor play would rule
                weight = 1 / (1 + values.abs() / 10)
                target = values.lerp(target, weight / weight.mean())
            if args.centre_errors and not cliffs:
                # ReLU layers would fit a common level with a function that grows with distance from the usual states.
                mean_error = (target - values).mean()
                target -= mean_error
                agent.q_network.output.bias.add_(mean_error, alpha=BIAS_RATE)
        loss = F.huber_loss(values, target, reduction=args.loss_reduction, delta=args.kappa or 1e30)
        self.optimiser.zero_grad()
        loss.backward()
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.online, args.max_grad_norm)
        self.optimiser.step()
        return {"losses/td_loss": loss.detach(), "losses/q_values": values.detach().mean()}

    @torch.no_grad()
    def copy_to_target(self) -> None:
        for target, online in zip(self.targets, self.online, strict=True):
            target.copy_(online)


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation (and its `info`, for masks) to an action for `env.step`."""
    agent = load_agent(run_dir, Args, Agent, sample)
    return agent.task.user_policy(agent.act)


def load_q_values(run_dir: str | Path) -> Callable[..., np.ndarray]:
    """The same, to the value of each joint choice, [K]. One that the mask forbids has −inf."""
    agent = load_agent(run_dir, Args, Agent)

    def q_values(observation: Any, info: Any = None) -> np.ndarray:
        values = agent.q_values(agent.task.user_observation(observation, info))[0]
        return agent.scale_reward.undo(values, gamma_for(agent.task, agent.args.gamma)).numpy()

    return q_values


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
    agent, policy = learner.agent, evaluation_policy(learner.agent, args)
    q_values, update = graphed(agent.q_values, run.device), graphed(learner.update, run.device)
    random = np.random.default_rng([args.seed, run.global_step])
    no_parameters, last = np.empty((args.num_envs, 0), np.float32), np.full(args.num_envs, -1)

    while run.running():
        warming_up = run.global_step < args.learning_starts and not args.init_from
        epsilon = 1.0 if warming_up else epsilon_at(args, run.global_step)
        progress = run.global_step / args.total_timesteps
        agent.scale_reward.soften(args.fade_penalties * np.interp(progress, [0.3, 0.6], [1, 0]))
        rate = args.learning_rate * (min(2 - 2 * progress, 1) if args.anneal_lr else 1)
        rate *= run.ease_in(args.learning_starts)
        set_learning_rate(learner.optimiser, rate)
        run.log({"charts/epsilon": epsilon, "charts/learning_rate": rate})

        agent.scale.observe(observation := run.observation)
        exploring = random.random(args.num_envs) < epsilon
        count = np.count_nonzero(exploring)  # with few copies, only one kind of action is usually needed
        choice = exploring_choices(run, last, args.hold_probability, random) if count else last
        if count < args.num_envs:
            choice = np.where(exploring, choice, q_values(observation).cpu().numpy().argmax(axis=1))
        step = run.step(choice, no_parameters)
        last = np.where(step.terminated | step.truncated, -1, choice)
        agent.scale_reward.observe(step)
        learner.replay.add(step)

        for _ in range(args.gradient_steps * run.passed(args.train_frequency, args.learning_starts)):
            run.updates += 1
            run.log(update())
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
            agent=agent, target_network=learner.target_network, replay=learner.replay, optimiser=learner.optimiser
        )
        learn(run, learner, args)
        run.note(*agent.scale_reward.summary())
        return run.finish(evaluation_policy(agent, args))


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
