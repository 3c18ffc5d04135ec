import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Tuple

from tests.wrappers.actions.support import (
    assert_same,
    box,
    box_per_choice,
    count_choices,
    gym_hybrid,
    pair,
    random_space,
)
from wrappers import UsageError
from wrappers.actions import ActionLayout

GOAL = box_per_choice(box(0, 40, 2), box(-7, 7), box(-7, 7))


@pytest.mark.parametrize(
    ("space", "sizes", "slots"),
    [
        (GOAL, (3,), [[0, 1], [2, -1], [3, -1]]),
        (Tuple(GOAL.spaces[::-1]), (3,), [[0, 1], [2, -1], [3, -1]]),
        (box_per_choice(box(0, 1), box(0, 1, 0)), (2,), [[0], [-1]]),
        (OneOf([box(0, 1, 2), Discrete(1), box(0, 1)]), (3,), [[0, 1], [-1, -1], [2, -1]]),
        (OneOf([Discrete(2), OneOf([box(0, 1), box(0, 1)])]), (4,), [[-1], [-1], [0], [1]]),
        (Dict(arm=box_per_choice(box(0, 1), box(0, 1)), base=box(0, 1)), (2,), [[0, 2], [1, 2]]),
        (
            pair(OneOf([box(0, 1), Discrete(1)]), OneOf([box(0, 1), box(0, 1)])),
            (2, 2),
            [[0, 1], [0, 2], [-1, 1], [-1, 2]],
        ),
        (Discrete(2, start=-1), (2,), [[], []]),
        (Box(0, 1, (2, 2)), (), [[0, 1, 2, 3]]),
        (Dict(a=MultiDiscrete([1, 2]), b=MultiBinary(1), c=box(0, 1)), (1, 2, 2), [[0]] * 4),
    ],
)
def test_reads_what_the_space_states(space, sizes, slots):
    layout = ActionLayout(space)
    assert layout.choice_sizes == sizes
    assert layout.slots.tolist() == slots
    assert layout.slots.dtype == np.int64
    assert layout.slots.shape == (layout.num_choices, layout.num_parameters)


@pytest.mark.parametrize(
    "space",
    [
        pair(Discrete(2), box(0, 1, 2)),
        Tuple((Discrete(2), box(0, 1), box(0, 1))),
        Tuple((Discrete(4), box(0, 1), box(0, 1, 2), box(0, 1, 2))),
        pair(Discrete(3), pair(box(0, 1), box(0, 1))),
        pair(Discrete(2), Dict(turn=box(0, 1), accelerate=box(0, 1))),
        Dict(action_type=Discrete(2), action_args=pair(box(0, 1), box(0, 1))),
    ],
)
def test_never_guesses_ownership(space):
    layout = ActionLayout(space)
    assert (layout.slots == np.arange(layout.num_slots)).all()


def test_decodes_by_hand():
    layout = ActionLayout(box_per_choice(box(10, 40, 2), box(-7, 7), box(-9, -5), start=-1))
    assert (layout.low.tolist(), layout.high.tolist()) == ([10, 10, -7, -9], [40, 40, 7, -5])
    f = np.float32
    assert_same(layout.decode(0, [-1, 0.5]), (np.int64(-1), (f([10, 32.5]), f([0]), f([-5]))))
    assert_same(layout.decode(1, [0.5, 1]), (np.int64(0), (f([10, 10]), f([3.5]), f([-5]))))


def test_the_last_choice_varies_fastest():
    layout = ActionLayout(Tuple((Discrete(4), Discrete(4, start=1), box(0, 50))))
    expected = (np.int64(1), np.int64(3), np.float32([40]))
    assert_same(layout.decode(6, [0.6]), expected)
    assert_same(layout.decode([1, 2], [0.6]), expected)
    assert layout.encode(expected)[0] == 6
    assert layout.encode(expected, joint=False)[0].tolist() == [1, 2]


def test_integers_get_even_shares():
    layout = ActionLayout(Box(-1, 2, (), np.int8))
    values = [int(layout.decode(0, [parameter])) for parameter in np.linspace(-1, 1, 400)]
    assert values == [-1] * 100 + [0] * 100 + [1] * 100 + [2] * 100
    assert [layout.encode(np.int8(value))[1][0] for value in (-1, 0, 1, 2)] == [-0.75, -0.25, 0.25, 0.75]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_scaling_never_leaves_the_box(dtype):
    low, high = np.sort(np.random.default_rng(0).normal(0, 100, (2, 1000)), axis=0).astype(dtype)
    layout = ActionLayout(space := Box(low, high, dtype=dtype))
    for end, bound in [(-1, low), (1, high), (np.inf, high), (-np.inf, low)]:
        action = layout.decode(0, np.full(1000, end, np.float32))
        assert action in space
        np.testing.assert_allclose(action, bound, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", range(150))
def test_generated_spaces_round_trip(seed):
    space, rng = random_space(seed), np.random.default_rng(seed)
    layout = ActionLayout(space)
    assert layout.num_choices == count_choices(space)
    width = layout.num_parameters
    for parameters in [np.ones(width), -np.ones(width), rng.normal(0, 3, width), rng.uniform(-1, 1, width)]:
        choice = int(rng.integers(layout.num_choices))
        action = layout.decode(choice, parameters.astype(np.float32))
        assert action in space
        choice_back, parameters_back = layout.encode(action)
        assert choice_back == choice
        assert parameters_back in Box(-1, 1, (width,))
        assert not parameters_back[layout.slots[choice] < 0].any()
        assert_same(layout.decode(choice, parameters_back), action, atol=1e-5)


def test_sampled_actions_come_back():
    for seed in range(150):
        layout = ActionLayout(random_space(seed, unused_boxes=False))
        action = layout.space.sample()
        assert_same(layout.decode(*layout.encode(action)), action, atol=1e-5)


def test_a_thousand_choices_make_one_new_box_a_step():
    layout = ActionLayout(space := box_per_choice(*[box(-2, 2) for _ in range(1024)]))
    assert (layout.num_choices, layout.num_slots, layout.num_parameters) == (1024, 1024, 1)
    first, second = layout.decode(700, [0.5]), layout.decode(3, [-1])
    assert first in space
    assert (first[1][700], second[1][700], second[1][3]) == (1, 0, -2)
    assert [k for k in range(1024) if first[1][k] is not second[1][k]] == [3, 700]
    with pytest.raises(ValueError, match="read-only"):
        first[1][5] *= 2


def test_an_environment_may_write_to_a_small_action():
    layout = ActionLayout(GOAL)
    for part in layout.decode(0, [0, 0])[1]:
        part += 100
    assert layout.decode(0, [0, 0]) in GOAL


def test_a_huge_product_works_choice_by_choice():
    space = Dict(switches=MultiBinary(70), level=box(0, 8))
    layout = ActionLayout(space, {"switches[69]": {1: ["level"]}})
    assert layout.num_choices == 2**70
    assert layout.choice_slots[69].tolist() == [[-1], [0]]
    assert layout.choice_slots[0].shape == (2, 0)
    assert layout.shared_slots.tolist() == []
    action = layout.decode(2**69 + 1, [0.5])
    assert (np.flatnonzero(action["switches"]).tolist(), action["level"]) == ([0, 69], 6)
    assert layout.encode(action)[0] == 2**69 + 1
    assert_same(layout.decode(*layout.encode(action, joint=False)), action)
    with pytest.raises(UsageError, match=r"switches\[0\] \(2\).*limit is 65,536.*joint=False"):
        _ = layout.slots


def test_survives_pickling():
    layout = ActionLayout(Dict(a=GOAL, b=OneOf([box(0, 1), Discrete(2)])))
    assert_same(pickle.loads(pickle.dumps(layout)).decode(3, [0.1, 0.2, 0.3]), layout.decode(3, [0.1, 0.2, 0.3]))


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (Box(0, np.inf, (2,)), "parameter args.speed .* unbounded.*Give the range"),
        (Box(-np.inf, 3, (2,), np.int32), "args.speed .* unbounded"),
        (Box(0, np.finfo(np.float32).max, (1,)), "args.speed .* unbounded"),
        (Box(0, np.iinfo(np.int64).max, (1,), np.int64), "args.speed .* unbounded"),
        (OneOf([box(0, 1), Box(0, np.inf, (1,))]), r"args.speed\[1\] .* unbounded"),
        (spaces.Text(5), "args.speed .*Text. Build the space from"),
        (spaces.Sequence(Discrete(2)), "args.speed .*Sequence"),
    ],
)
def test_refuses_a_leaf_by_name(leaf, message):
    with pytest.raises(UsageError, match=message):
        ActionLayout(Dict(kind=Discrete(2), args=Dict(speed=leaf)))


def test_refuses_an_empty_space():
    with pytest.raises(UsageError, match="is empty"):
        ActionLayout(Dict())


@pytest.mark.parametrize(
    ("choice", "parameters", "message"),
    [
        (3, [0, 0], "from 0 to 2"),
        (-1, [0, 0], "from 0 to 2"),
        (1.5, [0, 0], "integer choices"),
        ([0, 1], [0, 0], "integer choices"),
        (0, [0], r"shape \(2,\)"),
        (0, [0, np.nan], "NaN"),
    ],
)
def test_refuses_a_bad_canonical_action(choice, parameters, message):
    with pytest.raises(UsageError, match=message):
        ActionLayout(GOAL).decode(choice, parameters)


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (gym_hybrid(), (3, [0, 0]), r"3 at action\[0\]"),
        (gym_hybrid(), (0.5, [0, 0]), r"0.5 at action\[0\]"),
        (gym_hybrid(), (0, [0]), r"shape \(1,\) at action\[1\]"),
        (gym_hybrid(), 0, "tuple of 2"),
        (Discrete(3, dtype=np.int8), 257, "257 at action"),
        (Dict(a=Discrete(2)), {"b": 0}, r"keys \['a'\]"),
        (OneOf([box(0, 1)]), (1, [0]), "OneOf takes"),
    ],
)
def test_refuses_to_encode_a_foreign_action(space, action, message):
    with pytest.raises(UsageError, match=message):
        ActionLayout(space).encode(action)
