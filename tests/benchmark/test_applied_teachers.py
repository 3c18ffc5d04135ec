import gymnasium as gym
import pytest

from benchmark.applied import score, teachers


@pytest.mark.parametrize("task", ["inventory", "energy", "offloading"])
def test_the_applied_tasks_rules_are_as_good_as_they_are_said_to_be(task):
    env = gym.make(f"{task.title()}-v0")
    own = vars(teachers)[task].expert
    expert = score.mean_cost(env, lambda seen, _: own(env.unwrapped, seen), 6)
    for kind, low, high in ("expert", 0.999, 1.001), ("sloppy", 0.7, 0.8):
        rule = getattr(teachers, f"{kind}_{task}")
        assert low < expert / score.mean_cost(env, lambda seen, _, rule=rule: rule(seen), 6) < high
