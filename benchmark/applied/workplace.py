"""EV2Gym's workplace: every quarter of an hour, set 25 chargers that can also sell a car's charge to the grid.

The simulator, its `V2GProfitPlusLoads` scenario and its reward are those of Orfanoudakis et al., arXiv 2404.01849. The
transformer also feeds a building with solar panels, and its rating drops for an hour on most days.
"""

import contextlib
import copy
import functools
import importlib
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from wrappers import UsageError

CHARGERS, MAX_KW, STEPS, HOURS_AHEAD = 25, 22.2, 112, 5

Observation = dict[str, np.ndarray]


@functools.cache
def built() -> Any:
    """One simulator to copy, since each takes seconds to read its prices."""
    try:
        simulator, rewards = (
            importlib.import_module(f"ev2gym.{name}") for name in ("models.ev2gym_env", "rl_agent.reward")
        )
    except ImportError:
        raise UsageError("The workplace needs the ev2gym extra. In the clone, run: pip install '.[ev2gym]'") from None
    with contextlib.chdir(Path(str(simulator.__file__)).parents[2]):  # the scenario names its files from there
        return simulator.EV2Gym(
            "ev2gym/example_config_files/V2GProfitPlusLoads.yaml",
            seed=0,
            reward_function=rewards.profit_maximization,
            lightweight_plots=True,
        )


class Workplace(gym.Env):
    """The reward is the profit, less a penalty that grows as a car leaves emptier. `info["overload_kw"]` is a cost."""

    action_space = Box(-1, 1, (CHARGERS,))  # shares of a charger's most current
    observation_space = Dict(
        charge=Box(0, 1, (CHARGERS,)),  # 0 with no car
        steps_left=Box(0, np.inf, (CHARGERS,)),
        building=Box(-np.inf, np.inf, (1,)),  # kW, less the panels'
        rating=Box(0, np.inf, (1,)),  # kW, in either direction
        prices=Box(-np.inf, np.inf, (HOURS_AHEAD,)),
        step=Box(0, STEPS, (1,)),
    )

    def __init__(self) -> None:
        self.site = copy.deepcopy(built())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self.site.tr_seed = day = int(self.np_random.integers(2**31))
        self.site.reset(seed=day)
        # Its own reset draws new cars and prices, but keeps the building's first day for ever.
        self.site.transformers = importlib.import_module("ev2gym.utilities.loaders").load_transformers(self.site)
        return self.observe(), {}

    def observe(self) -> Observation:
        site, now = self.site, min(self.site.current_step, STEPS - 1)
        cars, (transformer,) = [charger.evs_connected[0] for charger in site.charging_stations], site.transformers
        readings = {
            "charge": [min(car.get_soc(), 1) if car else 0 for car in cars],
            "steps_left": [car.time_of_departure - now + 1 if car else 0 for car in cars],
            "building": [transformer.inflexible_load[now] + transformer.solar_power[now]],
            "rating": [transformer.max_power[now]],
            "prices": -site.charge_prices[0].take(now + 4 * np.arange(HOURS_AHEAD), mode="clip"),
            "step": [site.current_step],
        }
        return {name: np.array(values, np.float32) for name, values in readings.items()}

    def step(self, current: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        _, reward, terminated, truncated, _ = self.site.step(current.astype(float))
        overload = float(self.site.tr_overload[0, self.site.current_step - 1])
        return self.observe(), float(reward), terminated, truncated, {"overload_kw": overload}


def expert(env: Workplace, seen: Observation, target: float = 0.45) -> np.ndarray:
    """Earliest departure first: in that order, cars go towards a `target` charge while the transformer has room.

    The usual rule fills them. This reward pays for selling, and a grid search found that target.
    """
    gap = np.where(seen["steps_left"] > 0, target - seen["charge"], 0)
    order, current = seen["steps_left"].argsort(kind="stable"), np.zeros(CHARGERS, np.float32)
    for sign in 1, -1:
        wanted = sign * gap[order] > 0.01
        room = max(seen["rating"][0] - sign * seen["building"][0], 0) / MAX_KW
        current[order] += sign * np.diff(np.minimum(wanted.cumsum(), room), prepend=0)
    return current
