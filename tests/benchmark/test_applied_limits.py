import gymnasium as gym
import numpy as np
import pytest

from benchmark.applied import car_park, press, teachers, workplace


def totals(env, rule, key, seed=0):
    (seen, _), earned, cost, ended = env.reset(seed=seed), 0.0, 0.0, False
    while not ended:
        assert env.observation_space.contains(seen)
        seen, reward, terminated, truncated, info = env.step(rule(seen))
        earned, cost, ended = earned + reward, cost + info[key], terminated or truncated
    return earned, cost


@pytest.mark.parametrize(("die", "expected"), [(0, (10, 5)), (1, (15, 40))])
def test_the_press_by_hand(die, expected):
    assert totals(press.Press(), lambda _: {"die": die, "force": np.float32([0.5])}, "cost") == expected


def test_earliest_departure_first_fills_the_transformer_in_that_order():
    seen = {"hours_left": np.arange(8.0, 0, -1), "needed": np.array([30.0] * 7 + [4]), "spare": np.array([20.0])}
    assert teachers.expert_car_park(seen) == pytest.approx([0] * 5 + [5, 11, 4], abs=0.03)


def test_charging_flat_out_overloads_the_transformer_and_the_expert_never_does():
    env, flat_out = gym.make("CarPark-v0"), np.full(car_park.CHARGERS, car_park.MAX_KW, np.float32)
    assert max(totals(env, lambda _: flat_out, "overload_kwh", seed)[1] for seed in range(5)) > 1
    assert not any(totals(env, teachers.expert_car_park, "overload_kwh", seed)[1] for seed in range(5))


def test_the_workplaces_rule_buys_and_sells_in_order_of_departure_within_the_rating():
    steps_left, charge = np.zeros((2, workplace.CHARGERS))
    steps_left[:6], charge[:6] = [6, 5, 4, 3, 2, 1], [0.9, 0.9, 0.9, 0.45, 0.2, 0.2]
    seen = {"steps_left": steps_left, "charge": charge, "rating": [44.4], "building": [11.1]}
    assert teachers.expert_workplace(seen) == pytest.approx([-0.5, -1, -1, 0, 0.5, 1] + [0] * 19)


def test_a_workplaces_day_follows_from_its_seed_and_only_charging_flat_out_overloads_it():
    pytest.importorskip("ev2gym")
    env, flat_out = gym.make("Workplace-v0"), np.ones(workplace.CHARGERS, np.float32)
    days = [totals(env, lambda _: flat_out, "overload_kw", seed) for seed in (0, 1, 0)]
    assert days[0] == days[2] != days[1]
    assert max(overload for _, overload in days) > 1
    assert totals(env, teachers.expert_workplace, "overload_kw")[1] == 0
