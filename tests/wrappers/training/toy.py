"""The smallest script that uses all of the plumbing, and environments for it. It learns nothing of use."""

import ctypes
import os
import random
import signal
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from tests.tasks import Counter
from wrappers.training import (
    PositiveCount,
    PositiveShare,
    Replay,
    Run,
    RunArgs,
    Scaler,
    adam,
    command_line,
    load_run,
    set_learning_rate,
)

TOY = "tests.wrappers.training.toy"


@dataclass(kw_only=True)
class Args(RunArgs):
    algorithm = "toy"
    presets = {  # noqa: RUF012
        "default": {"Goal-v0": {"learning_rate": 0.5, "anneal_lr": False, "num_envs": 64}},
        "paper": {"*": {"learning_rate": 0.2, "buffer_size": 1e3}, "Goal-v0": {"learning_rate": 0.3}},
    }

    env_id: str = "tests.tasks:Counter-v0"
    total_timesteps: PositiveCount = 40
    num_envs: PositiveCount = 2
    log_frequency: PositiveCount = 10
    eval_episodes: PositiveCount = 4
    cuda: bool = False
    learning_rate: PositiveShare = 0.01
    anneal_lr: bool = True
    buffer_size: PositiveCount = 100


class Agent(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task, self.scale = task, Scaler(task.observation_size)
        self.head = torch.nn.Linear(task.observation_size, task.actions.num_choices + task.actions.num_parameters)

    @torch.no_grad()
    def act(self, observation):
        values, parameters = self.head(self.scale(observation)).tensor_split([self.task.actions.num_choices], dim=1)
        if self.task.masked:
            values = values.where(self.task.allowed(observation), -torch.inf)
        return values.argmax(dim=1), parameters.tanh()


def load_policy(run_dir):
    _, task, parts = load_run(run_dir, Args)
    agent = Agent(task)
    agent.load_state_dict(parts["agent"])
    return task.user_policy(agent.act)


def train(args, after_step=lambda run: None):
    with Run(args) as run:
        agent = Agent(run.task).to(run.device)
        optimiser = adam(agent.parameters(), args.learning_rate)
        replay = Replay(run.task, args.buffer_size, args.num_envs, run.device)
        run.start(agent=agent, optimiser=optimiser, replay=replay)
        while run.running():
            if args.anneal_lr:
                set_learning_rate(optimiser, args.learning_rate * (1 - run.global_step / args.total_timesteps))
            step = run.step(*run.envs.random_actions())
            replay.add(step)
            agent.scale.update(torch.as_tensor(step.observation, device=run.device))
            batch = replay.sample(8)
            loss = (agent.head(agent.scale(batch.observation))[:, 0] - batch.reward).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            run.updates += 1
            run.log({"losses/loss": loss.detach(), "charts/learning_rate": optimiser.param_groups[0]["lr"]})
            after_step(run)
            run.validate(agent.act)
        return run.finish(agent.act)


def main():
    with command_line(Args) as args:
        train(args)


class Odd(Counter):
    """A counter whose second step is changed as the arguments say. With `reset_value` it starts from there."""

    def __init__(self, reset_value=0.0, **changes):
        super().__init__()
        self.reset_value, self.changes = reset_value, changes

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation + float(self.reset_value), info

    def step(self, action):
        names = ("observation", "reward", "terminated", "truncated", "info")
        result = dict(zip(names, super().step(action), strict=True))
        if self.count[0] == 2:
            if "error" in self.changes:
                raise RuntimeError(self.changes["error"])
            result |= {name: value if name == "info" else np.array(value) for name, value in self.changes.items()}
        return tuple(result.values())


class Lottery(gym.Env):
    """Shows a random number. A copy with an even seed has episodes of 1 step, any other of 9; each step pays 1."""

    observation_space = Box(0, 1, (1,))
    action_space = Tuple((Discrete(2), Box(-1, 1, (1,))))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 9 if self.np_random_seed % 2 else 1
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        info = {"is_success": True} if self.np_random_seed % 2 else {}
        return self.np_random.random(1, np.float32), 1.0, self.left == 0, False, info


class Timed(Counter):
    """A step lasts the int 1 in a copy with an even seed, and 2.5 in any other."""

    def step(self, action):
        return *super().step(action)[:4], {"steps": 2.5 if self.np_random_seed % 2 else 1}


class Global(Counter):
    """Draws from NumPy's global generator."""

    def reset(self, *, seed=None, options=None):
        return np.random.rand(1).astype(np.float32), {}


class FourValues(Counter):
    def step(self, action):
        return self.count.copy(), 0.0, False, {}


class OldReset(Counter):
    def reset(self):
        return self.count


class Fatal(Counter):
    """Ends its own process at the second step of an episode, if its seed is odd.

    So one of two copies dies. Two crashes at once would interleave their tracebacks.
    """

    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        if self.count[0] == 1 and self.np_random_seed % 2:
            import resource  # which Windows lacks

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if self.how == "crash":
                ctypes.string_at(0)
            os.kill(os.getpid(), signal.SIGKILL) if self.how == "killed" else os._exit(3)
        return super().step(action)


class Film(Counter):
    """Draws its count as a grey level beside a red stripe, in a picture with odd sides."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode=None, frames=np.inf):
        super().__init__()
        self.render_mode, self.frames = render_mode, frames

    def render(self):
        self.frames -= 1
        if self.frames < 0:
            raise RuntimeError("the display is gone")
        frame = np.full((121, 161, 3), 60 * self.count[0] % 256, np.uint8)
        frame[:, :40] = 255, 0, 0
        return frame


def draw_from_all():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Noisy(gym.Wrapper):
    """Any task, drawing from every global generator whenever it can."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, env_id, render_mode=None, **kwargs):
        super().__init__(gym.make(env_id, disable_env_checker=True, **kwargs))
        draw_from_all()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + draw_from_all(), *rest

    def render(self):
        return np.full((2, 130, 3), draw_from_all() / 3)


gym.register("Noisy-v0", entry_point=lambda **kwargs: Noisy(**kwargs), max_episode_steps=8, disable_env_checker=True)
for env in Global, FourValues, OldReset, Fatal, Film:
    gym.register(f"{env.__name__}-v0", entry_point=env, max_episode_steps=3, disable_env_checker=True)
gym.register("Timed-v0", entry_point=Timed, max_episode_steps=3)
gym.register("Odd-v0", entry_point=Odd, max_episode_steps=3, disable_env_checker=True)
gym.register("Lottery-v0", entry_point=Lottery)
gym.register("Endless-v0", entry_point=Counter)
