"""A DQN learner with a filled replay, built without a run, and small tasks with discrete actions."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from algos.dqn import Agent, Args, Learner, train
from tests.tasks import OBSERVATIONS, Counter, Detour, Market
from wrappers.actions import ActionLayout
from wrappers.training import Batch, Step, Task

MODULE = "tests.algos.dqn.support"
BRIEF = {"total_timesteps": 160, "learning_starts": 64, "batch_size": 16, "buffer_size": 1000, "eval_episodes": 2}
VECTOR, IMAGE = Box(-1, 1, (4,)), Box(0, 255, (6, 6, 3), np.uint8)


def run_briefly(folder, **settings):
    return train(Args(**{**BRIEF, "preset": "general", "run_dir": folder, "cuda": False, **settings}))


def make_learner(device="cpu", space=VECTOR, masked=False, terminated=False, **settings):
    torch.manual_seed(0)
    args = Args(**{"env_id": "any", "num_envs": 32, "buffer_size": 32, "batch_size": 32, **settings})
    task = Task(space, ActionLayout(Discrete(2)), masked, takes_images=True)
    learner = Learner(Agent(task, args), args, torch.device(device))
    random, count = np.random.default_rng(0), args.num_envs
    seen, later = random.integers(1, 3, (2, count, task.observation_size)).astype(task.observation_dtype)
    choice, ended = np.arange(count) % 2, np.full(count, terminated)
    learner.replay.add(Step(seen, choice, np.empty((count, 0)), 1.0 + 2 * choice, later, ended, ended, np.ones(count)))
    return learner


def fix_values(network, values):
    """Make a Q-network give these values in every state."""
    network.output.weight.data.zero_()
    network.output.bias.data.copy_(torch.tensor(values))


def transition(reward, next_observation=(0.0,) * 4, terminated=False, continues=False, duration=1.0):
    """A batch of one, with only what a target depends on."""
    return Batch(
        **dict.fromkeys(("observation", "choice", "parameters", "extra")),
        reward=torch.tensor([float(reward)]),
        next_observation=torch.tensor([next_observation]),
        terminated=torch.tensor([float(terminated)]),
        duration=torch.tensor([duration]),
        continues=torch.tensor([continues]),
    )


def dot(cue):
    image = np.zeros(IMAGE.shape, np.uint8)
    image[1 + 3 * cue, 2] = 255
    return image


FORMS = OBSERVATIONS | {"image": (IMAGE, dot)}
# For each kind of action: its space, and the right answer to each cue.
ANSWERS = {
    "offset": (Discrete(3, start=-1), [1, -1]),
    "multi_discrete": (MultiDiscrete([2, 3], start=[1, -1]), [[2, 0], [1, 1]]),
    "dict": (Dict(on=MultiBinary(2)), [{"on": [0, 1]}, {"on": [1, 1]}]),
}


class Quiz(gym.Env):
    """One step: see a cue, and earn 1 for its answer."""

    def __init__(self, observation="box", actions="offset"):
        (self.observation_space, self.show), (self.action_space, self.answers) = FORMS[observation], ANSWERS[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        given, right = (gym.spaces.flatten(self.action_space, each) for each in (action, self.answer()))
        return self.show(self.cue), float(np.array_equal(given, right)), True, False, {}

    def answer(self):
        answer = self.answers[self.cue]
        return answer if isinstance(answer, dict) else np.array(answer)


def discrete(env, space, complete):
    return gym.wrappers.TransformAction(env, complete, space)


def stalls(**kwargs):
    """Market, with each stall's best bid filled in."""
    env = Market(**kwargs)
    bid = lambda stall: np.float32([40 + 25 * stall + env.price - 1000])  # noqa: E731
    return discrete(env, env.action_space["stall"], lambda stall: {"stall": stall, "bid": bid(stall)})


def forever():
    """Pays 1 for each step, and shows nothing of the time that is left."""
    env = discrete(Counter(), Discrete(2), lambda choice: None)
    return gym.wrappers.TransformObservation(env, lambda count: 0, Discrete(1))


class Switches(Quiz):
    def __init__(self):
        super().__init__()
        self.action_space = MultiBinary(17)


gym.register("Quiz-v0", entry_point=Quiz, disable_env_checker=True)
gym.register("Switches-v0", entry_point=Switches)
gym.register("Stalls-v0", entry_point=stalls, disable_env_checker=True)
gym.register("Forever-v0", entry_point=forever, max_episode_steps=3)
gym.register("DiscreteDetour-v0", entry_point=lambda: discrete(Detour(), Discrete(2), lambda choice: (choice, None)))
