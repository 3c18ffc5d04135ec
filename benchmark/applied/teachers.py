"""Rules for `--teacher`, which read only the observation: each task's expert, and a sloppy rule of thumb.

    python algos/ppo.py --env-id benchmark.applied:Energy-v0 --teacher benchmark.applied.teachers:sloppy_energy

The numbers in a sloppy rule were set so that it scores 0.7 to 0.8 of the expert.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmark.applied import car_park, dispatch, energy, inventory, offloading, workplace

Observation = dict[str, Any]
Action = dict[str, Any]


def _knowing(**facts: Any) -> Any:
    """Stands for the environment, of which an expert needs only what the observation also shows."""
    return SimpleNamespace(**facts)


def expert_inventory(seen: Observation) -> Action:
    return inventory.expert(_knowing(demand=seen["mean_demand"].astype(float)), seen)


def expert_energy(seen: Observation) -> Action:
    return energy.expert(_knowing(), seen)


def expert_offloading(seen: Observation) -> Action:
    return offloading.expert(_knowing(devices=len(seen["bits"])), seen)


def expert_dispatch(queue: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return dispatch.expert(_knowing(), queue)


def expert_car_park(seen: Observation) -> np.ndarray:
    return car_park.expert(_knowing(), seen)


def expert_workplace(seen: Observation) -> np.ndarray:
    return workplace.expert(_knowing(), seen)


def careful_inventory(seen: Observation) -> Action:
    """The expert, with the best factors of a grid that keep `lost_sales` within 25. It had about 52."""
    return inventory.expert(_knowing(demand=seen["mean_demand"].astype(float)), seen, safety=2.6)


def careful_dispatch(queue: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The expert, with the best factors of a grid that keep `late_weight` within 0.15. It had about 0.3."""
    return dispatch.expert(_knowing(), queue, crowding=0.13)


def sloppy_inventory(seen: Observation) -> Action:
    """Once less than a week's demand is in stock or on its way, order four days' demand."""
    position, demand = seen["stock"] + seen["arriving"].sum(axis=1), seen["mean_demand"]
    return {"order": (position < 7 * demand).astype(np.int8), "amount": (4 * demand).clip(0, inventory.MAX_ORDER)}


def sloppy_energy(seen: Observation) -> Action:
    """Run the gas engine while the grid is dear. Charge the battery at night, and drain it in the evening."""
    gas = (1, seen["load"].clip(energy.MIN_KW[0], energy.MAX_KW[0])) if seen["price"][0] > 0.3 else (0, 0)
    charge = 20.0 if seen["hour"] < 6 else -20.0 if 17 <= seen["hour"] < 23 else 0.0
    return {"gas": gas, "diesel": (0, 0), "charge": np.array([charge], np.float32)}


def sloppy_offloading(seen: Observation) -> Action:
    """Send a job that needs many cycles for its bits to the server with the best channel, at a fixed power."""
    is_heavy = seen["cycles"] > 900 * seen["bits"]
    return {"target": is_heavy * (1 + seen["gain"].argmax(axis=1)), "power": np.full(len(is_heavy), 0.2, np.float32)}
