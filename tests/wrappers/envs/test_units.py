import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from torch.testing import assert_close

from tests.scripts import script, skip_pictures, tiny_flags
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.envs.unit_plans import advice_on_units, plan_with_things
from wrappers.envs.units import match_units, pooled_extremes
from wrappers.observations.offsets import choose_offsets
from wrappers.training import Task, Units, parse_args


def box(*shape):
    return Box(-1, 1, shape)


def task_of(observations, actions, masked=False, joint=False, ownership=None, length=3):
    return Task(observations, ActionLayout(actions, ownership), masked, joint=joint, max_sequence_length=length)


def read(*spaces, **more):
    task = task_of(*spaces, **more)
    return Units(task, plan_with_things(task))


def table(units):
    """The own, common, things' and pairs' readings of the observation 1, 2, 3 and so on, with 0 where there is none."""
    observation = 1 + torch.arange(units._task.observation_size)[None]
    (own, common, _), (things, pairs, _) = units.split(observation), units.split_rest(observation)
    parts = own * units.own_present, common, things * units.things_present, pairs * units.pairs_present
    return [part[0].tolist() for part in parts]


def test_readings_and_masks_go_to_their_units():
    observations = Dict(a=box(3), b=box(2), c=box(3, 2))
    units = Units(task_of(observations, Dict(gear=MultiDiscrete([3] * 3), on=MultiBinary(3)), masked=True))
    mask = [1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1]
    own, common, allowed = units.split(torch.tensor([[*range(11), *mask]]))
    assert (own.tolist(), common.tolist()) == ([[[0, 5, 6], [1, 7, 8], [2, 9, 10]]], [[3, 4]])
    assert allowed.int().tolist() == [[[1, 0, 0, 1, 0], [0, 1, 0, 0, 1], [0, 0, 1, 1, 1]]]
    assert units.describe().splitlines()[1:] == [
        "  each sees 3 numbers of its own (a, c), and its mask",
        "  all see 2 common numbers (b)",
        "  each chooses among 3 × 2 values and sets 0 parameters",
    ]


def test_a_part_is_named_only_where_it_gives_numbers():
    said = read(box(3, 20), MultiDiscrete([20] * 3)).describe()
    assert "each sees 0 numbers of its own\n" in said
    assert "a thing has 0 numbers, and 1 numbers (observation) with each unit" in said


def test_each_units_action_reaches_its_place():
    space = Dict(a=MultiDiscrete([3, 3]), b=MultiBinary(2), x=box(2), y=box(2, 1))
    choices, parameters = read(box(2), space).canonical(
        torch.tensor([[[2, 0], [1, 1]]]), torch.tensor([[[0.25, 0.5], [-0.25, -0.5]]])
    )
    action = ActionLayout(space).decode(choices[0].numpy(), parameters[0].numpy())
    expected = {"a": [2, 1], "b": [0, 1], "x": [0.25, -0.25], "y": [[0.5], [-0.5]]}
    assert {key: value.tolist() for key, value in action.items()} == expected


@pytest.mark.parametrize("observations", [box(12), Dict([(f"v{index}", box(1)) for index in range(11, -1, -1)])])
def test_units_in_a_dict_are_paired_by_the_numbers_in_their_keys(observations):
    space = Dict({f"v{index}": Discrete(12) for index in range(12)})  # which Gymnasium sorts as v0, v1, v10, ...
    units, readings = Units(task_of(observations, space)), torch.arange(12)
    own, _, _ = units.split((readings if isinstance(observations, Box) else readings.flip(0))[None])
    choices, _ = units.canonical(own, torch.zeros(1, 12, 0))
    assert ActionLayout(space).decode(choices[0].numpy(), []) == {f"v{index}": index for index in range(12)}
    assert "in the order v0, v1, v2, v3 and 8 more" in units.describe()


def test_a_value_without_a_row_may_come_first_or_last():
    units = read(Dict(gain=box(2, 9, 1), load=box(9, 1), size=box(2)), MultiDiscrete([10, 10]))
    own, common, things, pairs = table(units)
    assert (own, common) == ([[28], [29]], [])
    assert [things[0], things[1], things[9]] == [[19, 0], [20, 19], [0, 27]]
    assert [pairs[1][0], pairs[1][1], pairs[1][9]] == [[10, 0], [11, 10], [0, 18]]


def test_a_value_without_a_row_brings_no_other_reading_into_the_things_statistics():
    units = read(Dict(clock=box(1), jobs=box(4, 2)), Discrete(5))
    things, _, _ = units.split_rest(torch.tensor([[1e4, *[0.5, -0.5] * 4]]))
    assert things[0].tolist() == [[0.5, -0.5] * 2] * 5


def test_a_part_that_fits_both_units_and_things_is_read_as_both():
    own, common, things, _ = table(read(Dict(load=box(4, 1), price=box(4)), MultiDiscrete([4] * 4)))
    assert own == things == [[1, 5], [2, 6], [3, 7], [4, 8]]
    assert common == []


def test_a_short_last_axis_may_as_well_list_features():
    own, common, _, pairs = table(read(Dict(a=box(2, 3), b=box(3)), MultiDiscrete([3, 3])))
    assert own == [[1, 2, 3], [4, 5, 6]]
    assert common == [7, 8, 9]
    assert [[cell[0] for cell in row] for row in pairs] == own


@pytest.mark.parametrize(("length", "features"), [(10, 10), (16, 16), (17, 0)])
def test_a_unit_keeps_a_row_of_features_that_is_nearly_as_long_as_its_choice(length, features):
    assert read(box(4, length), MultiDiscrete([length + 1] * 4)).own_size == features


def test_the_items_of_a_sequence_are_things_and_those_beyond_the_values_are_common():
    own, common, things, _ = table(read(Sequence(box(1)), Discrete(2)))
    assert (own, common, things) == ([[]], [5, 6], [[1, 2, 0, 0], [3, 4, 1, 2]])


@pytest.mark.parametrize("container", [lambda parts: Dict(dict(zip("abc", parts, strict=True))), Tuple])
def test_arrays_that_are_as_many_as_the_values_or_the_units_by_chance_are_still_read_as_features(container):
    observations, rows = container([box(10)] * 3), [[row, 10 + row, 20 + row] for row in range(1, 11)]
    units = read(observations, MultiDiscrete([3] * 10))
    assert table(units)[0] == rows
    assert "in the order" not in units.describe()
    assert table(read(observations, MultiDiscrete([10] * 3)))[2] == rows


def test_arrays_that_were_nearly_as_many_as_the_things_serve_more_things():
    trained, more = (task_of(Dict({name: box(jobs) for name in "abcd"}), Discrete(jobs)) for jobs in (5, 9))
    trained.unit_plan = plan_with_things(trained).to_data()
    match_units(more, trained)
    assert table(Units(more))[2][8][:4] == [9, 18, 27, 36]


def test_a_unit_picks_from_its_own_queue_and_a_things_queue_is_its_own():
    def machines(count):
        return task_of(Tuple([Dict(queue=Sequence(box(1)))] * count), MultiDiscrete([4] * count))

    trained, fewer = machines(5), machines(2)
    trained.unit_plan = plan_with_things(trained).to_data()
    match_units(fewer, trained)
    own, common, things, pairs = table(Units(fewer))
    assert (own[1], common, things) == ([7, 8, 9, 10, 11, 12], [], [[]] * 4)
    assert pairs[1] == [[7, 8, 0, 0], [9, 10, 7, 8], [11, 12, 9, 10], [0, 0, 11, 12]]

    _, common, things, _ = table(read(Tuple([Sequence(box(1))] * 4), Discrete(4)))
    assert (common, things[1]) == ([], [7, 8, 9, 10, 11, 12])


def test_a_units_own_features_stay_in_place_beside_a_list_that_grows_with_the_things():
    trained, more = (
        task_of(Tuple([Dict(fuel=box(1), to=box(jobs))] * 2), MultiDiscrete([jobs] * 2)) for jobs in (4, 9)
    )
    trained.unit_plan = plan_with_things(trained).to_data()
    match_units(more, trained)
    assert table(Units(more))[0] == [[1, 7, 8, 9, 10], [11, 17, 18, 19, 20]]


def test_a_one_hot_reading_is_a_flag_of_each_thing():
    _, _, things, _ = table(read(Dict(at=Discrete(9), cities=box(9, 2)), Discrete(9)))
    assert things[1] == [2, 12, 13]


def random_task(random, units, things):
    """Leaves of every kind. The lengths are drawn so that they often agree by chance."""
    leaves = {
        "own": box(units, 2), "own_flat": box(units), "things": box(things, 3), "things_flat": box(things),
        "pairs": box(units, things), "turned": box(things, units, 2), "common": box(5), "at": Discrete(things),
        "each_at": MultiDiscrete([things] * units), "jobs": Tuple([Dict(due=box(1), fit=box(units))] * things),
    }  # fmt: skip
    observations = Dict({name: leaf for name, leaf in leaves.items() if name == "things" or random.random() < 0.5})
    actions = {"job": MultiDiscrete([things + random.integers(2)] * units), "speed": box(units)}
    actions |= {"price": box(1), "mode": Discrete(2)} if random.random() < 0.5 else {}
    return task_of(observations, Dict(actions))


@pytest.mark.parametrize("seed", range(30))
def test_every_reading_is_seen_and_every_action_comes_back_under_any_numbers(seed):
    numbers = np.random.default_rng([seed, 1]).integers(2, 12, (2, 2)).tolist()
    trained, other = (random_task(np.random.default_rng(seed), *each) for each in numbers)
    trained.unit_plan = plan_with_things(trained).to_data()
    units = Units(Task.from_data(json.loads(json.dumps(trained.to_data()))))
    seen = np.concatenate(table(units), axis=None)
    assert set(seen) - {0} == set(range(1, trained.observation_size + 1))

    match_units(other, trained)
    assert (Units(other).count, Units(other).summary()) == (numbers[1][0], units.summary())
    for task in trained, other:
        units, layout = Units(task), task.actions
        choices = torch.tensor(np.random.default_rng(seed).integers(layout.choice_sizes))[None]
        action = choices, torch.rand(1, layout.num_parameters)
        assert_close(units.canonical(*units.of_each(*action), *units.of_all(*action)), action)


def test_the_parameters_that_a_thing_owns_come_from_its_pair():
    units = read(box(4, 2), Tuple((Discrete(4), Tuple([box(2)] * 4))))
    assert (units.count, units.num_values, units.num_parameters) == (1, 4, 2)
    choices, parameters = units.canonical(torch.tensor([[[2]]]), torch.tensor([[[0.5, -0.5]]]))
    thing, numbers = units._task.actions.decode(choices[0].numpy(), parameters[0].numpy())
    assert (thing, numbers[2].tolist(), numbers[1].tolist()) == (2, [0.5, -0.5], [0, 0])


def test_things_share_their_offsets_under_any_number():
    def task(jobs):
        return task_of(Box(0, np.inf, (jobs, 2), np.float64), Discrete(jobs))

    trained, times = task(3), np.array([[1.7e9 + 60, 1], [1.7e9, 2], [1.7e9 + 30, 3]])
    trained.unit_plan = plan_with_things(trained).to_data()
    trained.set_offsets(choose_offsets(pooled_extremes(trained, {"observation": (times, times)})))
    match_units(more := task(6), trained)
    assert more.flatten(np.tile(times, (2, 1))).tolist() == [60, 1, 0, 2, 30, 3] * 2


def phone(high):
    return Dict(cell=Discrete(4), power=Box(0, high, (1,)))


@pytest.mark.parametrize(
    ("observations", "actions", "expected"),
    [
        (Tuple([box(5)] * 3), Tuple([phone(1), phone(2), phone(3)]), (3, 5, 0, (4,), 1)),
        (Dict(a=box(5), b=box(5)), Dict(a=phone(1), b=phone(1)), (2, 5, 0, (4,), 1)),
        (Tuple((Tuple([Discrete(3)] * 4), box(7))), MultiBinary(4), (4, 3, 7, (2,), 0)),
        (box(8, 3), Tuple((box(8), box(8))), (8, 3, 0, (), 2)),  # not two units of eight parameters
        (
            Dict({name: Dict(xy=box(2), fuel=box(1)) for name in "abc"}),
            Dict(dict.fromkeys("abc", box(2))),
            (3, 3, 0, (), 2),
        ),
        (Dict(r0=box(2), r1=box(2), r2=box(2)), Dict(r0=box(2), r1=box(2), r2=box(2)), (3, 2, 0, (), 2)),
        (Dict(own=box(3), jobs=Sequence(box(1))), MultiDiscrete([[2, 5]] * 3), (3, 3, 0, (2, 5), 0)),
        (box(3), Dict(on=MultiBinary(3), battery=box(1)), (3, 1, 0, (2,), 0)),  # with a common part
        (box(5, 6), Tuple((MultiDiscrete([6] * 3), box(3))), (3, 0, 0, (6,), 1)),  # units with no features
        (Dict(jobs=box(10, 5), at=box(2)), Dict(job=Discrete(10), to=box(2)), (1, 0, 2, (10,), 2)),
    ],
)
def test_forms_of_units(observations, actions, expected):
    units = read(observations, actions)
    assert (units.count, units.own_size, units.common_size, units.choice_sizes, units.num_parameters) == expected


@pytest.mark.parametrize(
    ("observations", "actions"),
    [(box(7), MultiDiscrete([2, 3, 4])), (box(1), Discrete(3)), (box(90), MultiDiscrete([14] * 30)), (box(3), box(1))],
)
def test_other_spaces_are_refused_with_a_pointer_to_ppo(observations, actions):
    with pytest.raises(UsageError, match=r"(?s)no like units, and no like things.*algos/ppo\.py"):
        read(observations, actions)


def test_a_mask_over_combinations_and_too_many_units_are_refused():
    with pytest.raises(UsageError, match=r"over combinations.*algos/ppo\.py"):
        read(box(2), MultiDiscrete([3, 3]), masked=True, joint=True)
    with pytest.raises(UsageError, match=r"400 units × 300 things.*100,000 pairs"):
        read(box(300, 2), MultiDiscrete([300] * 400))
    with pytest.raises(UsageError, match="the limit is 10,000"):
        read(box(10_001), Box(0, 1, (10_001,), np.float32))


@pytest.mark.parametrize(
    ("observations", "actions", "advised"),
    [
        (box(8, 2), MultiDiscrete([3] * 8), True),
        (box(8, 2), box(8), True),
        (box(3, 5), MultiBinary(3), False),
        (box(5), MultiDiscrete([3] * 8), False),  # no readings of their own
        (box(8), box(8), False),  # a robot's joints are not alike
    ],
)
def test_only_plain_like_units_are_pointed_to_their_script(observations, actions, advised):
    advice = advice_on_units(Task(observations, ActionLayout(actions), joint=False))
    assert ("8 like units" in (advice or "")) == advised
    assert bool(advice) == advised


@pytest.mark.parametrize(("name", "advised"), [("ppo", True), ("ppo_units", False)])
def test_a_run_of_ppo_gives_that_advice(name, advised, tmp_path, monkeypatch, capsys):
    skip_pictures(monkeypatch)
    module = script(name)
    flags = [*tiny_flags(name), "--env-id", "benchmark.applied:Offloading-v0", "--run-dir", str(tmp_path)]
    module.train(parse_args(module.Args, flags))
    assert ("use algos/ppo_units.py" in capsys.readouterr().out) == advised
