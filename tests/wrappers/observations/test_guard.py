"""When a loaded policy is not to be trusted, and that the tensors of an export say the same."""

from itertools import product

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Sequence

from tests.scripts import ROOT, script
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.commands._leaves import arrays
from wrappers.commands._whole_policy import WholePolicy
from wrappers.training import Task

SPACE = Dict(
    clock=Box(0, np.inf, (), np.float64),
    gear=MultiDiscrete([3, 2], start=[1, 0]),
    jobs=Sequence(Box(1, 9, (1,))),
    kw=Box(0, 250, (2,)),
    on=MultiBinary(1),
    tool=OneOf([Box(0, 1, (1,)), Box(-5, 5, (1,))]),
)
LOW = {"clock": 1.7e9, "gear": [1, 0], "jobs": ([1],), "kw": [0, 40], "on": [0], "tool": (0, [0])}
HIGH = {"clock": 1.7e9 + 10, "gear": [2, 1], "jobs": ([9], [2]), "kw": [100, 200], "on": [0], "tool": (1, [5])}
INFO = {"action_mask": ([1, 0], [0, 1, 1]), "action_bounds": (1, 2)}


def policy_of(task):
    return task.user_policy(lambda x: (torch.zeros(len(x), 2, dtype=int), x[:, :1] * 0))


def trained(*observations, space=SPACE):
    actions = ActionLayout(Dict(a=MultiDiscrete([2, 3]), b=Box(0, 9, (1,))))
    task = Task(space, actions, masked=True, joint=False, max_sequence_length=3, bounded=True)
    task.set_offsets({"clock": np.array(1.7e9)} if space is SPACE else {})
    for observation in observations:
        task.ranges.add(task.user_observation(observation, INFO).numpy())
    return policy_of(Task.from_data(task.to_data()))


def exported(policy, observation, info):
    task = policy.task
    rows = [*arrays(task.unpadded_space, observation, 3), np.int8(np.concatenate(info["action_mask"]))]
    rows.append(np.float64(info["action_bounds"])[:, None])
    *_, parameter, trusted = WholePolicy(policy, joint_mask=False)(*(torch.tensor(row[None]) for row in rows))
    assert 0 <= parameter <= 9
    return bool(trusted)


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        ({}, None),
        ({"kw": [150, 4], "clock": 1.7e9 + 15}, None),  # half the width further, and a tenth of the least
        ({"gear": [3, 0], "on": [1], "jobs": ([9],) * 3}, None),  # values and places that training never had
        ({"kw": [151, 40]}, "kw[0] is 151, and by its space and training it is trusted from 0 to 150"),
        ({"kw": [0, 3.9]}, "kw[1] is 3.9,"),
        ({"kw": [0, 0]}, "trusted from 4 to 250."),
        ({"kw": [0.1, 40]}, "if it is 0 or at least 10 in size"),
        ({"kw": [-0.01, 40]}, "kw[0] is -0.01,"),
        ({"kw": [0, 251]}, "to 250."),
        ({"clock": 1.7e9 + 16}, "clock is 1700000016,"),
        ({"kw": [0, np.nan]}, "NaN"),
        ({"clock": np.inf}, "NaN or infinite"),
        ({"gear": [0, 0]}, "does not fit"),
        ({"on": [2]}, "A reading is 2"),
        ({"jobs": ([5], [0.5])}, "jobs.items is [0.5], which is outside its space"),
        ({"jobs": ([np.nan],)}, "NaN"),
        ({"tool": (0, [3])}, "tool[0] is [3]"),
        ({"action_mask": ([1, 1], [0, 0, 0])}, "allows nothing"),
        ({"action_bounds": (2, 1)}, "at most the high one"),
        ({"action_bounds": (1, np.nan)}, "to nan"),
        ({"action_bounds": (1, 8)}, "action_bounds.b.high[0] is 8"),
    ],
)
def test_the_policy_says_why_it_is_not_trusted_and_the_export_agrees(change, doubt):
    policy = trained(LOW, HIGH)
    observation, info = ({key: change.get(key, value) for key, value in each.items()} for each in (LOW, INFO))
    found = policy.doubt(observation, info)
    assert found is None if doubt is None else doubt in found, found
    assert policy.trusted(observation, info) == exported(policy, observation, info) == (doubt is None)


@pytest.mark.parametrize("stored", ["format1", "format2"])
def test_a_released_run_has_no_ranges_and_all_the_other_checks(stored):
    policy = script("ppo").load_policy(ROOT / "tests" / "released" / stored / "ppo")
    assert [policy.trusted(np.full(9, x)) for x in (1e-9, 1, 1.1, np.nan)] == [True, True, False, False]


def test_a_reading_that_came_near_zero_in_training_may_come_nearer():
    policy = trained([-10], [0.09], [10], space=Box(-99, 99, (1,)))
    assert [policy.trusted([x], INFO) for x in (1e-9, -20, -21)] == [True, True, False]


@pytest.mark.parametrize(("quietest", "trusted"), [(0.5, [True, True, False]), (0.3, [True] * 3)])
def test_readings_that_each_came_near_zero_may_not_all_do_so_at_once(quietest, trusted):
    policy = trained([-10, 0.001], [0.001, 10], [0, 0], [0.001, -quietest], space=Box(-99, 99, (2,)))
    cases = [0, 0], [1e-9, -0.021], [0.019, -0.019]
    assert [policy.trusted(x, INFO) for x in cases] == [exported(policy, x, INFO) for x in cases] == trusted
    assert trusted[2] or "Every reading of observation is under 0.02" in policy.doubt(cases[2], INFO)


def test_without_ranges_only_the_space_counts():
    policy = trained()
    assert [policy.trusted(LOW | {"kw": [kw, 0]}, INFO) for kw in (250, 251, np.nan)] == [True, False, False]


def test_a_space_that_the_environment_itself_left_gives_way_by_twice_as_much():
    policy = trained([0], [11], space=Box(0, 10, (1,)))
    assert [policy.trusted([x], INFO) for x in (12, 12.1, -0.1)] == [True, False, False]


@pytest.mark.parametrize(
    "space",
    [Box(0, 9, (1,), int), MultiBinary(1), MultiDiscrete([3]), Discrete(3), Box(0, 255, (1, 6, 6), np.uint8)],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_gives_no_action_whatever_the_dtype(space):
    for takes_images, form in product((False, True), (np.array, np.ndarray.tolist)):
        policy = policy_of(Task(space, ActionLayout(Discrete(2)), takes_images=takes_images))
        observation = form(np.full(space.shape, np.nan))
        assert not policy.trusted(observation)
        with pytest.raises(UsageError):
            policy(observation)


def test_ranges_pass_to_other_numbers_of_things_and_of_named_units():
    def task(things, vans):
        space = Dict({f"van_{i}": Box(0, 99, (1,)) for i in range(vans)} | {"things": Box(0, 99, (things, 2))})
        return Task(space, ActionLayout(Discrete(2)))

    old, new = task(2, 2), task(3, 3)
    old.ranges.add(np.float32([[1, 20, 3, 40, 5, 6]]))
    new.read_as(old.to_data())
    assert new.ranges.to_data() == {
        "things": [[[1, 20]] * 3, [[3, 40]] * 3, [[1, 20]] * 3, [[40, 40]] * 3],
        "van_0": [[5], [5], [5], [np.inf]],
        "van_1": [[6], [6], [6], [np.inf]],
        "van_2": [[5], [6], [5], [np.inf]],
    }
