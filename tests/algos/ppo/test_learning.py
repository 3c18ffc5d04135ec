"""PPO learns tiny tasks with known answers, in every action layout and observation form.

The runs are short, so they start with less noise than the general preset. The loaded policy plays the user's own
environment, which refuses any action that is outside its space or masked.
"""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from algos.ppo import Agent, Args, load_policy, train
from tests.tasks import LAYOUTS, OBSERVATIONS, Cue, box, closeness
from wrappers.training import load_run

SHORT = {"total_timesteps": 2048, "num_steps": 4, "num_minibatches": 1, "update_epochs": 4, "learning_rate": 5e-3}
SHORT |= {"initial_log_std": -1.2, "eval_frequency": 0, "eval_episodes": 1, "validation_episodes": 1}

SWITCHES = np.random.default_rng(0).integers(2, size=(2, 20))
# Layouts that HyAR refuses, in the form of LAYOUTS.
MORE_LAYOUTS = {
    "discrete": (Discrete(3, start=-1), lambda a, cue: a == 2 * cue - 1),
    "continuous": (box(0, 50, (2,)), lambda a, cue: closeness(a, [40, 10] if cue else [10, 30], 50)),
    "twenty_switches": (MultiBinary(20), lambda a, cue: 2 * (a == SWITCHES[cue]).mean() - 1),
}


class OtherCue(Cue):
    """The cue with those layouts, or shown as a bright row in an image."""

    def __init__(self, layout, image=None):
        self.action_space, self.reward = (LAYOUTS | MORE_LAYOUTS)[layout]
        self.observation_space, self.show = OBSERVATIONS["box"]
        self.reward_scale = 1
        if image:
            self.observation_space = Box(0, 255, image, np.uint8)
            self.show = lambda cue: 255 * (np.indices(image)[0] == 1 + 3 * cue).astype(np.uint8)


class Seats(gym.Env):
    """Take the last free seat of a 2 × 3 block. A row and a column may each have room, yet meet at a taken one."""

    observation_space = Dict(action_mask=MultiBinary(6))
    action_space = MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free = self.np_random.permutation(np.int8([1, 1, 1, 0, 0, 0]))
        return {"action_mask": self.free}, {}

    def step(self, action):
        seat = 3 * action[0] + action[1]
        assert self.free[seat], action
        return {"action_mask": self.free.copy()}, float(seat == np.flatnonzero(self.free)[-1]), True, False, {}


class Annuity(gym.Env):
    """Pays 1 a step for ever, and always looks the same."""

    observation_space = action_space = Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


gym.register("Annuity-v0", entry_point=Annuity, max_episode_steps=3)
gym.register("OtherCue-v0", entry_point=OtherCue)
gym.register("Seats-v0", entry_point=Seats, disable_env_checker=True)


def learned_return(folder, env_id, env_kwargs=None, **settings):
    env_kwargs = env_kwargs or {}
    train(Args(env_id=env_id, env_kwargs=env_kwargs, run_dir=folder, **SHORT | settings))
    policy, env, returns = load_policy(folder), gym.make(env_id, **env_kwargs), np.zeros(30)
    for episode in range(len(returns)):
        (observation, info), ended = env.reset(seed=episode), False
        while not ended:
            if hasattr(env.unwrapped, "action_masks"):
                info = {"action_mask": env.unwrapped.action_masks()}
            observation, reward, ended, _, info = env.step(policy(observation, info))
            returns[episode] += reward
    return returns.mean()


@pytest.mark.parametrize(("layout", "observation"), list(zip(LAYOUTS, 2 * [*OBSERVATIONS], strict=False)))
def test_it_answers_a_cue_with_the_right_choices_and_parameters(layout, observation, tmp_path):
    assert learned_return(tmp_path, "Cue-v0", {"layout": layout, "observation": observation}) > 0.85


@pytest.mark.parametrize("layout", MORE_LAYOUTS)
def test_it_answers_a_cue_with_only_choices_or_only_parameters(layout, tmp_path):
    assert learned_return(tmp_path, "OtherCue-v0", {"layout": layout}) > 0.85


def test_it_reads_an_image_and_a_vector_together(tmp_path):
    assert learned_return(tmp_path, "tests.mixed:TwoCues-v0") == 1


def test_it_answers_a_cue_in_an_image_with_a_hybrid_action(tmp_path):
    assert learned_return(tmp_path, "OtherCue-v0", {"layout": "reversed", "image": [6, 6, 3]}) > 0.85


def test_it_uses_declared_ownership_with_rewards_in_the_thousands(tmp_path):
    ownership = {"0": ["accelerate"], "1": ["turn"]}
    assert learned_return(tmp_path, "Cue-v0", {"layout": "dict", "reward_scale": 5000}, ownership=ownership) > 4250


@pytest.mark.parametrize("source", ["info", "method"])
def test_dict_actions_an_offset_a_changing_mask_and_dict_observations_near_1000(source, tmp_path):
    assert learned_return(tmp_path, "Market-v0", {"mask_source": source}) > 2.55  # of 3


def test_a_mask_that_ties_two_choices_together(tmp_path):
    assert learned_return(tmp_path, "Seats-v0", total_timesteps=1280) == 1


@pytest.mark.parametrize(("by_duration", "expected"), [(False, 1.0), (True, 0.5)])
def test_a_long_detour_pays_only_if_its_duration_is_not_discounted(by_duration, expected, tmp_path):
    # At gamma 0.85 the detour is worth 0.85 as one step, and 0.85 ** 10 = 0.2 as ten time units.
    settings = {"gamma": 0.85, "discount_by_duration": by_duration, "total_timesteps": 640}
    assert learned_return(tmp_path, "Detour-v0", **settings) == expected


def test_the_value_looks_past_a_time_limit(tmp_path):
    # At gamma 0.9 the annuity is worth 10. Taking its limit of three steps for an end would give about 2.
    settings = {"num_envs": 1, "num_steps": 6, "total_timesteps": 180, "update_epochs": 4, "learning_rate": 0.02}
    settings |= {"gamma": 0.9, "gae_lambda": 1.0, "scale_rewards": False, "observation_scaling": "none"}
    train(Args(env_id="Annuity-v0", run_dir=tmp_path, **SHORT | settings))
    args, task, parts = load_run(tmp_path, Args)
    agent = Agent(task, args)
    agent.load_state_dict(parts["agent"])
    assert agent.value(torch.ones(1, 1)).item() == pytest.approx(10, abs=0.5)
