"""Inventory: each morning, decide for each of four products whether to order, and how many.

An order costs a fixed fee whatever its size, and arrives three days later. Stock on the shelf costs money each night,
and demand that finds none is lost. So the best orders are rare, and far smaller than the most that the supplier takes.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

DAILY_DEMAND = np.array([4.0, 8.0, 14.0, 20.0])  # the means of Poisson distributions
LEAD_DAYS, MAX_ORDER, SHELF = 3, 400, 600
FEE, HOLDING, LOST_SALE = 60.0, 0.25, 8.0  # euros: for an order, for an item a night, and for an item not sold

Observation = dict[str, np.ndarray]


class Inventory(gym.Env):
    """The reward is minus a day's cost. `demand` multiplies the demand for every product."""

    def __init__(self, demand: float = 1.0) -> None:
        self.demand, products = demand * DAILY_DEMAND, len(DAILY_DEMAND)
        self.action_space = Dict(order=MultiBinary(products), amount=Box(0, MAX_ORDER, (products,)))
        self.observation_space = Dict(
            stock=Box(0, SHELF, (products,)),
            arriving=Box(0, MAX_ORDER, (products, LEAD_DAYS)),  # tonight, tomorrow night and the night after
            mean_demand=Box(0, np.inf, (products,)),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self.stock = np.minimum(np.rint(self.demand * self.np_random.uniform(4, 10, len(self.demand))), SHELF)
        self.arriving = np.zeros((len(self.demand), LEAD_DAYS))
        return self.observe(), {}

    def observe(self) -> Observation:
        readings = {"stock": self.stock, "arriving": self.arriving, "mean_demand": self.demand}
        return {name: values.astype(np.float32) for name, values in readings.items()}

    def step(self, action: dict[str, np.ndarray]) -> tuple[Observation, float, bool, bool, dict]:
        left = self.stock - self.np_random.poisson(self.demand)
        kept = np.maximum(left, 0)
        lost = (kept - left).sum()
        cost = FEE * action["order"].sum() + HOLDING * kept.sum() + LOST_SALE * lost
        self.stock = np.minimum(kept + self.arriving[:, 0], SHELF)  # what does not fit goes back
        self.arriving = np.column_stack([self.arriving[:, 1:], np.rint(action["order"] * action["amount"])])
        return self.observe(), -float(cost), False, False, {"lost_sales": lost}


def expert(env: Inventory, seen: Observation, safety: float = 2.1, batch: float = 0.95) -> dict[str, np.ndarray]:
    """An (s, S) rule: once the stock and what is on its way fall to s, order up to S.

    s covers the days until an order can be sold, and S − s is the economic order quantity. The two factors were found
    by a grid search.
    """
    exposed = (LEAD_DAYS + 1) * env.demand
    s = exposed + safety * np.sqrt(exposed)
    position = seen["stock"] + seen["arriving"].sum(axis=1)
    amount = s + batch * np.sqrt(2 * FEE * env.demand / HOLDING) - position
    return {"order": (position <= s).astype(np.int8), "amount": amount.clip(0, MAX_ORDER).astype(np.float32)}
