"""A real junction in SUMO: choose the traffic light's next green phase, and its seconds.

An episode is an hour of the demand that was recorded there. libsumo holds one simulation in a process, so train with
`--vectorization async`. The maps are RESCO's (Ault and Sharon, 2021), and are read from the sumo-rl package.
"""

import importlib
from importlib import metadata
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from wrappers import UsageError

MAPS = ("cologne1", "ingolstadt1")
MIN_GREEN, MAX_GREEN, HOUR = 5, 40, 3600  # seconds
SCORING_EPISODES = 5  # each has thousands of vehicles
SIGHT, STANDING = 200.0, 0.1  # metres before the light, and metres a second

Observation = dict[str, Any]


class Junction(gym.Env):
    """The reward is minus the seconds that all vehicles lose during a step, those that cannot get in included."""

    running: ClassVar["Junction | None"] = None

    def __init__(self, town: str = "cologne1") -> None:
        if town not in MAPS:
            raise UsageError(f"There is no map of {town!r}. Choose from: {', '.join(MAPS)}.")
        try:
            self.sumo: Any = importlib.import_module("libsumo")
            self.file = metadata.distribution("sumo-rl").locate_file(f"sumo_rl/nets/RESCO/{town}/{town}.sumocfg")
        except ImportError:
            raise UsageError("The junction needs the sumo extra. In the clone, run: pip install '.[sumo]'") from None
        self.start(seed=0)
        (self.light,) = self.sumo.trafficlight.getIDList()
        plan = self.sumo.trafficlight.getAllProgramLogics(self.light)[0].phases  # greens and yellows by turns
        self.greens, self.planned_seconds = [each.state for each in plan[::2]], [each.duration for each in plan[::2]]
        self.yellow_seconds, links = int(plan[1].duration), len(plan[0].state)
        self.close()
        self.action_space = Dict(phase=Discrete(len(self.greens)), seconds=Box(MIN_GREEN, MAX_GREEN, (1,)))
        self.observation_space = Dict(  # a link is one way across the junction, from one lane
            phase=Discrete(len(self.greens)), queued=Box(0, np.inf, (links,)), coming=Box(0, np.inf, (links,))
        )

    def start(self, seed: int) -> None:
        if Junction.running not in (None, self):
            raise UsageError("libsumo runs one simulation in a process. Train with --vectorization async.")
        self.close()
        quiet = ["--no-step-log", "--no-warnings", "--xml-validation", "never"]
        self.sumo.start(["sumo", "-c", str(self.file), "--seed", str(seed), "--time-to-teleport", "-1", *quiet])
        Junction.running = self

    def close(self) -> None:
        if Junction.running is self:
            self.sumo.close()
            Junction.running = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self.start(int(self.np_random.integers(2**31)))
        self.phase = self.seconds = 0
        return self.observe(), {}

    def observe(self) -> Observation:
        vehicle = self.sumo.vehicle
        queued, coming = np.zeros((2, len(self.greens[0])), np.float32)
        for name in vehicle.getIDList():
            for _, link, distance, _ in vehicle.getNextTLS(name):
                if distance < SIGHT:
                    (queued if vehicle.getSpeed(name) < STANDING else coming)[link] += 1
        return {"phase": self.phase, "queued": queued, "coming": coming}

    def show(self, lights: str, seconds: int) -> float:
        """Keep these lights on for so long, or to the end of the hour. Return the seconds that vehicles lose."""
        vehicle, lost = self.sumo.vehicle, 0.0
        self.sumo.trafficlight.setRedYellowGreenState(self.light, lights)
        for _ in range(min(seconds, HOUR - self.seconds)):
            self.sumo.simulationStep()
            self.seconds += 1
            lost += sum(1 - vehicle.getSpeed(name) / vehicle.getAllowedSpeed(name) for name in vehicle.getIDList())
            lost += len(self.sumo.simulation.getPendingVehicles())
        return lost

    def step(self, action: dict[str, Any]) -> tuple[Observation, float, bool, bool, dict]:
        began, lost, old, new = self.seconds, 0.0, self.greens[self.phase], self.greens[action["phase"]]
        yellow = "".join("y" if now != "r" and then == "r" else now for now, then in zip(old, new, strict=True))
        if "y" in yellow:
            lost += self.show(yellow, self.yellow_seconds)
        lost += self.show(new, round(float(action["seconds"][0])))
        self.phase = int(action["phase"])
        return self.observe(), -lost, False, self.seconds == HOUR, {"steps": self.seconds - began}


def fixed_time(env: Junction, seen: Observation) -> dict[str, Any]:
    """The plan that came with the map."""
    phase = (seen["phase"] + 1) % len(env.greens) if env.seconds else 0
    return {"phase": phase, "seconds": np.array([env.planned_seconds[phase]], np.float32)}


def longest_queue(env: Junction, seen: Observation, seconds: float = 10) -> dict[str, Any]:
    """Green for the phase that serves the most vehicles in sight, queued or still coming."""
    served = np.array([[light != "r" for light in lights] for lights in env.greens])
    demand = served @ (seen["queued"] + seen["coming"])
    demand[seen["phase"]] += 1e-3  # a tie keeps the phase
    return {"phase": int(demand.argmax()), "seconds": np.array([seconds], np.float32)}


expert = longest_queue
