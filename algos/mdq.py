"""MDQ: multi-dimensional Q-learning, for continuous actions and with no actor.

Each dimension of the action is cut into bins, and the agent picks one dimension after another, knowing its earlier
picks. So it scores d × M bins, where a grid would have M ** d cells. A free-form critic learns Q(s, a) from replay. An
advantage-form critic, whose best action can be read off in that way, is trained to agree with it. Both value entropy
as well as reward, at a temperature that is learned.

The method is that of Horizon Robotics' ALF, https://github.com/HorizonRobotics/alf (alf/algorithms/mdq_algorithm.py)

    python algos/mdq.py --env-id Pendulum-v1

`--preset paper` has ALF's settings. The other presets are built for time to score, and distil some uniform bins too, so
that one which was rated too low can recover. docs/mdq.md lists every departure.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrappers import UsageError
from wrappers.actions import ActionLayout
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
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "Pendulum-v1": {
            "total_timesteps": 12_000, "bins": 9, "grid": "boundary", "learning_rate": 6e-3, "gamma": 0.97, "tau": 0.1,
            "batch_size": 128, "learning_starts": 1000, "eval_frequency": 4000, "eval_episodes": 200,
        },
    },
    "general": {},
    "paper": {
        "*": {  # ALF's settings for MuJoCo
            "total_timesteps": 1_000_000, "num_envs": 1, "observation_scaling": "none", "scale_rewards": False,
            "hidden_size": 256, "advantage_replicas": 2, "learning_rate": 1e-3, "anneal_lr": False, "tau": 0.005,
            "batch_size": 1024, "buffer_size": 1_000_000, "learning_starts": 1000, "train_frequency": 1,
            "distill_uniform_share": 0.0, "alpha": 1.0, "alpha_learning_rate": 5e-4, "target_entropy_scale": None,
            "gamma": 0.99,
        },
        "Pendulum-v1": {"total_timesteps": 10_000, "buffer_size": 10_000, "alpha_learning_rate": 1e-3},
    },
}
# fmt: on

MIN_ALPHA, MAX_ALPHA = 1e-8, 1e8  # where no action matters, the temperature would otherwise fall until it is 0
Depth = Annotated[int, Range(0, 16)]
WARM_START = {"learning_rate": 1e-3}  # for --init-from
SEARCH_SPACE = {  # for `hybridrl tune`
    "learning_rate": {"low": 3e-4, "high": 1e-2, "log": True},
    "gamma": [0.8, 0.9, 0.95, 0.98, 0.99, 0.995],
    "tau": {"low": 0.005, "high": 0.2, "log": True},
}


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train MDQ. The defaults shown are those of the given --env-id and --preset."""

    algorithm = "mdq"
    presets = PRESETS
    search_space = SEARCH_SPACE
    compile_from = 5000
    warm_start = WARM_START
    fixed_settings = ("observation_scaling", "scale_rewards")
    can_sample_actions = True

    env_id: str = "Pendulum-v1"
    """a Gymnasium id, my_module:MyEnv-v0, or a class or factory as my_module:Name or path/to/file.py:Name"""
    observation_scaling: ObservationScaling = "robust"
    """by mean and deviation, robustly or plainly; from the range to [-1, 1]; or not at all"""
    scale_rewards: bool = True
    """scale training rewards so that values are near 1 in size, and share rare large ones among like steps"""
    reward_min: Finite | None = None
    """clip training rewards from below; evaluation uses the true ones"""
    reward_max: Finite | None = None
    """clip training rewards from above"""

    bins: Annotated[int, Range(2, 4096)] = 21
    """values that each dimension of the action can take"""
    grid: Literal["centre", "boundary"] = "centre"
    """those values are the centres of equal intervals, or evenly spaced points that include both bounds"""

    hidden_size: Width = 64
    """units in every hidden layer of both critics"""
    hidden_layers: Depth = 2
    """hidden layers of the free-form critic"""
    encoder_layers: Depth = 0
    """the advantage form's first stage: layers that read only the state"""
    pre_layers: Depth = 0
    """its second: layers of each dimension's own, which also read the earlier dimensions"""
    shared_layers: Depth = 0
    """its third: layers that all dimensions share"""
    post_layers: Depth = 2
    """its fourth: layers of each dimension's own, before that dimension's scores"""
    replicas: Annotated[int, Range(1, 16)] = 2
    """independent free-form critics; targets take their lowest value"""
    advantage_replicas: Annotated[int, Range(1, 16)] = 1
    """independent advantage-form critics; all are trained, but only the first acts"""

    learning_rate: Positive = 3e-3
    """Adam's rate for both critics"""
    anneal_lr: bool = True
    """lower that rate linearly to 0 over the second half of the run"""
    gamma: Share | None = None
    """discount for each env step; None for 0.99, or more where rewards come late"""
    discount_by_duration: bool = False
    """discount a step by gamma ** info["steps"] instead"""
    tau: PositiveShare = 0.05
    """how far the target network moves with each update"""
    batch_size: BatchSize = 256
    """transitions in each update"""
    buffer_size: PositiveCount = 100_000
    """transitions in the replay"""
    learning_starts: Count = 2000
    """env steps with uniform actions, before the first update"""
    train_frequency: PositiveCount = 8
    """env steps between rounds of updates"""
    gradient_steps: PositiveCount = 1
    """updates in each round"""

    distill_noise: NonNegative = 0.01
    """deviation of the noise on the actions where the two critics are compared, as a share of each half-range"""
    distill_uniform_share: Share = 0.2
    """chance that each dimension of such an action is drawn uniformly, and not from the policy"""

    alpha: Annotated[float, Range(MIN_ALPHA, MAX_ALPHA)] = 0.1
    """the first temperature, in training rewards for each nat"""
    autotune: bool = True
    """learn the temperature, so that the policy's entropy meets its target"""
    alpha_learning_rate: Positive = 1e-2
    """Adam's rate for the temperature's logarithm"""
    target_entropy_scale: Share | None = 0.5
    """that target as a share of a uniform policy's entropy; None for ALF's, which depends on the action's units"""


def target_entropy(args: Args, actions: ActionLayout) -> float:
    """In nats, over all dimensions. ALF's is that of a density with entropy −1 in each, once it is cut into bins."""
    uniform = actions.num_slots * math.log(args.bins)
    if args.target_entropy_scale is not None:
        return args.target_entropy_scale * uniform
    return uniform - sum(1 + (math.log(span) if span else -math.inf) for span in actions.high - actions.low)


def check_settings(args: Args, task: Task) -> None:
    """Refuse what no single flag's range rules out."""
    task.require_few_choices()
    actions, dimensions = task.actions, task.actions.num_slots
    if actions.num_choices > 1 or not dimensions:
        others = "algos/hyar.py or algos/ppo.py" if dimensions else "algos/dqn.py or algos/ppo.py"
        raise UsageError(
            f"MDQ needs actions that are all continuous (one or more Boxes), but those of {args.env_id} include a "
            f"choice: {actions.space!s:.200}. Use {others}."
        )
    if dimensions > 256:
        raise UsageError(
            f"MDQ picks one dimension after another, and takes up to 256. The actions of {args.env_id} have "
            f"{dimensions:,}. Use algos/ddpg.py or algos/ppo.py."
        )
    width = max(args.bins, args.hidden_size, task.observation_size + dimensions)
    size = args.advantage_replicas * dimensions * width * max(args.batch_size, args.hidden_size)
    if size > 2**28:
        raise UsageError(
            f"A layer of the advantage form would take {size:,} numbers, and the limit is {2**28:,}. Lower "
            "--batch-size, --bins, --hidden-size or --advantage-replicas, or use algos/ddpg.py."
        )
    entropy, uniform = target_entropy(args, actions), dimensions * math.log(args.bins)
    if args.autotune and not 0 < entropy < uniform:
        raise UsageError(
            f"The target entropy is {entropy:.3g}, but no temperature gives one outside 0 to {uniform:.3g}, which is "
            f"that of a uniform pick from {args.bins} bins. Set --target-entropy-scale above 0 and below 1."
        )


# Networks. B is the batch, S the observation size, d the action's dimensions, M the bins and n the replicas. The batch
# is the last axis, which a CPU multiplies faster: states are [S, B] and actions [d, B].

OUTPUT_WEIGHT = 0.003  # output layers start this small, so that first values are near 0 and the policy near uniform


class Bins(nn.Module):
    """M evenly spaced values within [-1, 1], which the toolkit maps to each dimension's own bounds."""

    def __init__(self, count: int, grid: str) -> None:
        super().__init__()
        self.last, self.intervals = count - 1, count - 1 if grid == "boundary" else count
        self.values = nn.Buffer((2 * torch.arange(count) - self.last) / self.intervals, persistent=False)

    def nearest(self, action: Tensor) -> Tensor:
        return ((action * self.intervals + self.last) / 2).round_().long().clamp_(0, self.last)  # a bound can round out


class Stack(nn.Module):
    """Independent copies of `depth` ReLU layers, then of a linear one if `outputs` is given, with stacked weights."""

    def __init__(self, copies: int, inputs: int, hidden: int, depth: int, outputs: int | None = None) -> None:
        super().__init__()
        sizes = [inputs, *[hidden] * depth, *([outputs] if outputs else [])]
        self.copies, self.depth, self.count, self.outputs = copies, depth, len(sizes) - 1, sizes[-1]
        for number, (before, after) in enumerate(itertools.pairwise(sizes)):
            limit = before**-0.5 if number < depth else OUTPUT_WEIGHT
            weight, bias = (nn.Parameter(torch.empty(copies, after, n).uniform_(-limit, limit)) for n in (before, 1))
            self.register_parameter(f"weight{number}", weight)
            self.register_parameter(f"bias{number}", bias)

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Weights and biases. A `ParameterList` would take as long to read as a small layer takes to run."""
        return [(getattr(self, f"weight{number}"), getattr(self, f"bias{number}")) for number in range(self.count)]

    def forward(self, x: Tensor) -> Tensor:
        """Every copy, each layer in one batched product: [copies, inputs, B] to [copies, outputs, B]."""
        for number, (weight, bias) in enumerate(self.layers()):
            x = torch.baddbmm(bias, weight, x)
            x = x.relu_() if number < self.depth else x
        return x

    def one(self, index: int, x: Tensor) -> Tensor:
        """One copy, from the same weights: [inputs, B] to [outputs, B]."""
        for number, (weight, bias) in enumerate(self.layers()):
            x = torch.addmm(bias[index], weight[index], x)
            x = x.relu_() if number < self.depth else x
        return x


class FreeForm(Stack):
    """F(s, a): plain networks, which can learn any Q but cannot say where it is highest."""

    def __init__(self, task: Task, args: Args) -> None:
        inputs = task.observation_size + task.actions.num_slots
        super().__init__(args.replicas, inputs, args.hidden_size, args.hidden_layers, outputs=1)

    def values(self, state: Tensor, action: Tensor) -> Tensor:
        """Every replica's values, [n, B]."""
        return self.forward(torch.cat([state, action]).expand(self.copies, -1, -1)).squeeze(1)


class AdvantageForm(nn.Module):
    """Scores for each dimension's bins, from the state and the earlier dimensions.

    Where dimensions have their own layers, copy r·d + i is dimension i of replica r.
    """

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        n, d, hidden = args.advantage_replicas, task.actions.num_slots, args.hidden_size
        self.replicas, self.dimensions, self.bins = n, d, Bins(args.bins, args.grid)
        self.earlier = nn.Buffer(torch.ones(d, d).tril(-1)[:, :, None], persistent=False)  # [i, j]: is j before i?
        self.encoder = Stack(n, task.observation_size, hidden, args.encoder_layers)
        self.pre = Stack(n * d, self.encoder.outputs + d, hidden, args.pre_layers)
        self.shared = Stack(n, self.pre.outputs, hidden, args.shared_layers)
        self.post = Stack(n * d, self.shared.outputs, hidden, args.post_layers, outputs=args.bins)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """The training pass. The action is known, so all scores come at once: [n, d, M, B]."""
        n, d = self.replicas, self.dimensions
        code = self.encoder(state.expand(n, -1, -1))[:, None].expand(-1, d, -1, -1)
        x = self.pre(torch.cat([code, (self.earlier * action).expand(n, -1, -1, -1)], dim=2).flatten(0, 1))
        if self.shared.depth:  # to shared layers, the dimensions are more of the batch
            x = self.shared(x.unflatten(0, (n, d)).transpose(1, 2).flatten(2))
            x = x.unflatten(2, (d, -1)).transpose(1, 2).flatten(0, 1)
        return self.post(x).unflatten(0, (n, d))

    @torch.no_grad()
    def pick(self, state: Tensor, alpha: Tensor, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """The acting pass: the first replica's actions [d, B], a dimension at a time, and their log π [B]."""
        code, batch = self.encoder.one(0, state), state.shape[1]
        action, log_pi = state.new_zeros(self.dimensions, batch), state.new_zeros(batch)
        for i in range(self.dimensions):
            scores = self.post.one(i, self.shared.one(0, self.pre.one(i, torch.cat([code, action]))))
            log_probabilities = (scores / alpha).log_softmax(dim=0)
            index = scores.argmax(dim=0) if greedy else sample(log_probabilities.exp())
            action[i] = self.bins.values.index_select(0, index)
            log_pi += log_probabilities.gather(0, index[None]).squeeze(0)
        return action, log_pi


def sample(probabilities: Tensor) -> Tensor:
    """A bin for each column of [M, B]. Unlike `torch.multinomial`, this draws only one number for each."""
    total = probabilities.cumsum(dim=0)
    return (total[:-1] <= total[-1] * torch.rand_like(total[-1])).sum(dim=0)


class Agent(nn.Module):
    """All that is needed to act."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        self.task, self.advantage_form = task, AdvantageForm(task, args)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.scale = ObservationScaler(task, args.observation_scaling)

    @torch.no_grad()
    def act(self, observation: Tensor, greedy: bool = True) -> tuple[Tensor, Tensor]:
        """The only choice, 0, and each dimension's best bin or else a sampled one, [B, d]."""
        action, _ = self.advantage_form.pick(self.scale(observation).T, self.log_alpha.exp(), greedy)
        return action.new_zeros(len(observation), dtype=torch.int64), action.T

    def explore(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        return self.act(observation, greedy=False)


# Losses and targets


def advantage_value(scores: Tensor, index: Tensor, alpha: Tensor) -> Tensor:
    """D(s, a) of every replica, [n, B], from scores [n, d, M, B] and the action's bins [d, B].

    The first dimension's scores carry the state's value. Each later one adds only its advantage, α log π.
    """
    n, d, bins, _ = scores.shape
    picked = scores.gather(2, index[:, None].expand(n, -1, -1, -1)).sum(dim=(1, 2))
    normalisers = (scores[:, 1:] / alpha).logsumexp(dim=2).sum(dim=1)  # α log π = score − α × this
    return picked + alpha * (d * math.log(bins) - normalisers)


def soft_target(batch: Batch, next_value: Tensor, penalty: Tensor, gamma: float, by_duration: bool) -> Tensor:
    """The reward, then the next action's value less its `penalty`, α KL(π ‖ uniform)."""
    discount = (1 - batch.terminated) * (gamma**batch.duration if by_duration else gamma)
    return batch.reward.addcmul(discount, next_value - penalty)


def critic_loss(values: Tensor, target: Tensor) -> Tensor:
    """Each critic's mean squared error against the one target [B], summed over the critics [n, B]."""
    return len(values) * F.mse_loss(values, target.expand_as(values))


def distillation_loss(values: Tensor, target: Tensor) -> Tensor:
    """The same, but averaged over the replicas."""
    return F.mse_loss(values, target.expand_as(values))


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target: float) -> Tensor:
    """Lowers the temperature while the entropy is above its target."""
    return log_alpha * (entropy - target)


def distillation_action(action: Tensor, noise: float, uniform_share: float) -> Tensor:
    """Where the two critics are compared: near the policy's action, but for a share of uniform dimensions."""
    action = action.add(torch.randn_like(action), alpha=noise).clamp_(-1, 1)
    if not uniform_share:
        return action
    return torch.where(torch.rand_like(action) < uniform_share, torch.empty_like(action).uniform_(-1, 1), action)


class Learner(nn.Module):
    """The update, and what only it needs. It has fixed shapes and no host sync, so a CUDA graph can replay it."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.agent, self.free_form = args, agent, FreeForm(agent.task, args)
        self.free_form_target = copy.deepcopy(self.free_form).requires_grad_(False)
        self.scale_reward = RewardScaler(
            gamma_for(agent.task, args.gamma), args.scale_rewards, may_centre=not args.discount_by_duration
        )
        self.to(device)
        self.replay = Replay(agent.task, args.buffer_size, args.num_envs, device, share_rare_rewards=args.scale_rewards)
        self.optimiser = adam([*self.free_form.parameters(), *agent.advantage_form.parameters()], args.learning_rate)
        self.alpha_optimiser = adam([agent.log_alpha], args.alpha_learning_rate)
        self.online: list[Tensor] = [*self.free_form.parameters()]
        self.targets: list[Tensor] = [*self.free_form_target.parameters()]
        self.target_entropy = target_entropy(args, agent.task.actions) if args.autotune else 0.0
        self.uniform_entropy = agent.task.actions.num_slots * math.log(args.bins)

    def observe(self, step: Step) -> None:
        """Follow the scale of new transitions. The replay holds them unscaled."""
        self.agent.scale.observe(step.observation)
        self.scale_reward.observe(step)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """The three losses, each of which reaches only its own weights, and what is logged beside them."""
        args, agent, advantage_form = self.args, self.agent, self.agent.advantage_form
        with torch.no_grad():
            batch = batch._replace(reward=self.scale_reward(batch.reward))
            # s and s′ go through the policy, and then the target network, as one batch.
            states, alpha = agent.scale(torch.cat([batch.observation, batch.next_observation])).T, agent.log_alpha.exp()
            actions, log_pis = advantage_form.pick(states, alpha)
            (action, next_action), (log_pi, next_log_pi) = actions.chunk(2, dim=1), log_pis.chunk(2)
            action = distillation_action(action, args.distill_noise, args.distill_uniform_share)
            lowest = self.free_form_target.values(states, torch.cat([action, next_action], dim=1)).amin(dim=0)
            value, next_value = lowest.chunk(2)
            penalty, entropy = alpha * (next_log_pi + self.uniform_entropy), -log_pi.mean()
            gamma = gamma_for(agent.task, args.gamma)
            target = soft_target(batch, next_value, penalty, gamma, args.discount_by_duration)

        state, _ = states.chunk(2, dim=1)
        values = self.free_form.values(state, batch.parameters.T)
        distilled = advantage_value(advantage_form(state, action), advantage_form.bins.nearest(action), alpha)
        return {
            "losses/qf_loss": critic_loss(values, target),
            "losses/distill_loss": distillation_loss(distilled, value),
            "losses/alpha_loss": temperature_loss(agent.log_alpha, entropy, self.target_entropy),
            "losses/qf1_values": values.detach()[0].mean(),
            "losses/alpha": alpha,
            "losses/entropy": entropy,
        }

    def update(self) -> dict[str, Tensor]:
        """One step on both critics and the temperature, after which the target network moves."""
        metrics = self.losses(self.replay.sample(self.args.batch_size))
        self.optimiser.zero_grad()
        self.alpha_optimiser.zero_grad()
        (metrics["losses/qf_loss"] + metrics["losses/distill_loss"] + metrics["losses/alpha_loss"]).backward()
        self.optimiser.step()
        with torch.no_grad():
            if self.args.autotune:
                self.alpha_optimiser.step()
                self.agent.log_alpha.clamp_(math.log(MIN_ALPHA), math.log(MAX_ALPHA))
            for target, online in zip(self.targets, self.online, strict=True):
                target.lerp_(online, self.args.tau)
        return {name: value.detach() for name, value in metrics.items()}


def load_policy(run_dir: str | Path, sample: bool = False) -> Callable[..., Any]:
    """The trained policy, as a function from an observation to an action for `env.step`.

    With `sample` it draws its actions, as in training.
    """
    agent = load_agent(run_dir, Args, Agent)
    return agent.task.user_policy(agent.explore if sample else agent.act)


def learn(run: Run, learner: Learner, args: Args) -> None:
    """Act, store and update until the run ends."""
    agent = learner.agent
    explore, update = graphed(agent.explore, run.device), graphed(learner.update, run.device)

    while run.running():
        rate = args.learning_rate * (min(2 - 2 * run.global_step / args.total_timesteps, 1) if args.anneal_lr else 1)
        rate *= run.ease_in(args.learning_starts)
        set_learning_rate(learner.optimiser, rate)
        run.log({"charts/learning_rate": rate})

        warming_up = run.global_step < args.learning_starts and not args.init_from
        choice, parameters = run.envs.random_actions() if warming_up else explore(run.observation)
        step = run.step(choice, parameters)
        learner.observe(step)
        learner.replay.add(step)

        for _ in range(args.gradient_steps * run.passed(args.train_frequency, args.learning_starts)):
            run.updates += 1
            run.log(update())
        run.validate(agent.explore if args.sample_actions else agent.act)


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
            optimiser=learner.optimiser,
            alpha_optimiser=learner.alpha_optimiser,
        )
        learn(run, learner, args)
        run.note(*learner.scale_reward.summary())
        return run.finish(agent.explore if args.sample_actions else agent.act)


if __name__ == "__main__":
    with command_line(Args) as args:
        train(args)
