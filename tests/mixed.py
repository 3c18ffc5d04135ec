"""Tasks that show an image, alone or beside other readings. Importing this registers them."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from tests.tasks import Cue

MIXED = Dict(altitude=Box(0, 2000), camera=Box(0, 255, (6, 6, 3), np.uint8))


def bright_row(cue):
    image = np.zeros(MIXED["camera"].shape, np.uint8)
    image[1 + 3 * cue] = 255
    return image


class ImageCue(Cue):
    def __init__(self):
        super().__init__(layout="reversed")
        self.observation_space, self.show = MIXED["camera"], bright_row


class TwoCues(gym.Env):
    """One step: a bright row shows one cue, and a reading near 1000 another. The right answer needs both.

    Ignoring either earns at most 0.5 of 1. A continuous answer is a point, with one coordinate for each cue.
    """

    observation_space = MIXED

    def __init__(self, continuous=False):
        self.continuous, self.action_space = continuous, Box(0, 1, (2,)) if continuous else Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues = self.np_random.integers(2, size=2)
        self.shown = {"altitude": np.float32([1000 + self.cues[1]]), "camera": bright_row(self.cues[0])}
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        error = np.abs(action - self.cues).sum() if self.continuous else action != self.cues @ (2, 1)
        return self.shown, 1 - float(error), True, False, {}


gym.register("ImageCue-v0", entry_point=ImageCue)
gym.register("TwoCues-v0", entry_point=TwoCues, disable_env_checker=True)
