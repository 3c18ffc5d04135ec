"""Job dispatch: each minute, give each of three machines one of the waiting jobs, or none, and a speed.

A machine can do only some kinds of job, and not equally well. Its power grows with the square of its speed. A job costs
money while it waits, and more once it is late. If two machines pick one job, the second works for nothing.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, MultiDiscrete, Tuple

RATES = np.array([[1.0, 0.7, 0.0], [0.0, 1.0, 0.7], [0.7, 0.0, 1.0]])  # [machine, kind]: work done at a speed of 1
PLACES, ARRIVAL_CHANCE, MAX_SPEED = 5, 0.7, 3.0
POWER, WAITING, LATE, TURNED_AWAY = 0.3, 0.2, 2.0, 15.0  # euros; waiting and lateness are times the job's weight
WORK, DUE, WEIGHT, RATE = 0, 1, 2, 3  # the columns of a job; from RATE on, each machine's


class Dispatch(gym.Env):
    """The reward is minus a minute's cost. The queue is sorted by deadline, and a machine's last value is to idle."""

    def __init__(self) -> None:
        machines = len(RATES)
        self.action_space = Tuple((MultiDiscrete([PLACES + 1] * machines), Box(0, MAX_SPEED, (machines,))))
        self.observation_space = Box(-np.inf, np.inf, (PLACES, RATE + machines))  # an empty place is all 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.queue = np.zeros((PLACES, RATE + len(RATES)), np.float32)
        self.refill([self.new_job(), self.new_job()])
        return self.queue.copy(), {}

    def action_masks(self) -> np.ndarray:
        return np.column_stack([self.queue[:, RATE:].T > 0, np.ones(len(RATES), bool)]).ravel()

    def new_job(self) -> np.ndarray:
        work, haste, weight, kind = self.np_random.uniform([1, 0.7, 0.5, 0], [6, 2, 2, RATES.shape[1]])
        return np.array([work, np.ceil(work * haste), weight, *RATES[:, int(kind)]])

    def refill(self, jobs: list[np.ndarray]) -> None:
        ordered = np.reshape(sorted(jobs, key=lambda job: job[DUE]), (-1, self.queue.shape[1]))
        self.queue[: len(jobs)], self.queue[len(jobs) :] = ordered, 0

    def step(self, action: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, float, bool, bool, dict]:
        cost, taken = 0.0, set()
        for machine, (place, speed) in enumerate(zip(*action, strict=True)):
            if place < PLACES:
                cost += POWER * speed**2
                if place not in taken:
                    self.queue[place, WORK] -= speed * self.queue[place, RATE + machine]
                    taken.add(place)
        self.queue[:, DUE] -= 1
        jobs = [job for job in self.queue if job[WORK] > 0]
        late = sum(job[WEIGHT] for job in jobs if job[DUE] <= 0)
        cost += WAITING * sum(job[WEIGHT] for job in jobs) + LATE * late

        job, arrives = self.new_job(), self.np_random.random() < ARRIVAL_CHANCE
        if arrives and len(jobs) == PLACES:
            cost += TURNED_AWAY
        elif arrives:
            jobs.append(job)
        self.refill(jobs)
        return self.queue.copy(), -float(cost), False, False, {"late_weight": late}


def expert(
    env: Dispatch, queue: np.ndarray, pace: float = 0.9, crowding: float = 0.1, patience: float = -0.9
) -> tuple[np.ndarray, np.ndarray]:
    """A priority rule: pair off jobs and machines by weight times rate over the time that is left.

    A machine goes fast enough to meet the deadline, faster when the queue is long, and evenly to the end of a minute.
    The three factors were found by a grid search.
    """
    places, speeds = np.full(len(RATES), PLACES), np.zeros(len(RATES), np.float32)
    minutes = np.maximum(queue[:, DUE], 1)
    priority = queue[:, RATE:] ** 2 * (queue[:, WEIGHT] / (minutes + patience))[:, None]
    usual_speed = pace + crowding * queue[:, WEIGHT].sum()
    while priority.max() > 0:
        place, machine = np.unravel_index(priority.argmax(), priority.shape)
        effort = queue[place, WORK] / queue[place, RATE + machine]
        taken = min(max(round(effort / usual_speed), 1), minutes[place])
        places[machine], speeds[machine] = place, min(1.001 * effort / taken, MAX_SPEED)
        priority[place], priority[:, machine] = 0, 0
    return places, speeds
