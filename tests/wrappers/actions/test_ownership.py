import json
import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, OneOf, Tuple

from tests.wrappers.actions.support import box, box_per_choice, gym_hybrid, pair, random_space
from wrappers import UsageError
from wrappers.actions import ActionLayout

CAR = Dict(kind=Discrete(3, start=-1), args=Dict(turn=box(-1, 1), accelerate=box(0, 1, 2)))
TWO_CHOICES = Dict(gear=Discrete(2), tool=Discrete(2), speed=box(0, 1), grip=box(0, 1))
TWO_ARMS = Dict(kind=Discrete(2), left=Dict(x=box(0, 1)), right=Dict(x=box(0, 1)))


@pytest.mark.parametrize(
    ("space", "ownership", "slots"),
    [
        (gym_hybrid(), {0: [0], 1: [1], 2: []}, [[0], [1], [-1]]),
        (gym_hybrid(), {0: [1]}, [[1, 0], [-1, 0], [-1, 0]]),
        (gym_hybrid(), {0: [1, 0], 2: ["action[1][1]"]}, [[0, 1], [-1, -1], [1, -1]]),
        (CAR, {-1: ["turn"], 1: ["args.accelerate"]}, [[0, -1], [-1, -1], [1, 2]]),
        (CAR, {0: ["args"], 1: ["accelerate[1]"]}, [[-1, -1, -1], [0, 1, 2], [2, -1, -1]]),
        (Tuple((Discrete(2), box(0, 1), box(0, 1))), {0: ["action[2]"], 1: ["action[1]"]}, [[1], [0]]),
        (pair(Discrete(2), Box(0, 1, (2, 2))), {0: ["action[1][1][0]"], 1: [0, 1, 3]}, [[2, -1, -1], [0, 1, 3]]),
        (box_per_choice(box(0, 1), box(0, 1)), {}, [[0, 1], [0, 1]]),
        (box_per_choice(box(0, 1), box(0, 1, 0)), {1: ["action[1][0]"], 0: ["action[1][1]"]}, [[-1], [0]]),
        (TWO_CHOICES, {"gear": {1: ["speed"]}, "tool": {0: ["grip"]}}, [[-1, 1], [-1, -1], [0, 1], [0, -1]]),
        # When two choices claim one slot, it appears once.
        (
            TWO_CHOICES,
            {"gear": {1: ["speed"]}, "tool": {1: ["speed"]}},
            [[-1, -1, 1], [-1, 0, 1], [0, -1, 1], [0, -1, 1]],
        ),
        (pair(MultiDiscrete([1, 2]), box(0, 1)), {"action[0][1]": {1: [0]}}, [[-1], [0]]),
        (Dict(a=OneOf([box(0, 1), box(0, 1)]), b=Discrete(1), c=box(0, 1)), {0: ["c"]}, [[0, 2], [1, 2]]),
    ],
)
def test_declares_in_python_and_json(space, ownership, slots):
    for declaration in ownership, json.loads(json.dumps(ownership)):
        layout = ActionLayout(space, declaration)
        assert layout.slots.tolist() == slots
        assert layout.ownership == declaration


@pytest.mark.parametrize("order", [1, -1])
def test_names_hold_whatever_the_key_order(order):
    space = Dict([("turn", box(-90, 90)), ("kind", Discrete(2)), ("accelerate", box(0, 10))][::order])
    layout = ActionLayout(space, {"0": ["accelerate"], "1": ["turn"]})
    assert layout.decode(0, [1]) == {"kind": 0, "accelerate": 10, "turn": 0}
    assert layout.decode(1, [1]) == {"kind": 1, "accelerate": 0, "turn": 90}


@pytest.mark.parametrize(
    ("space", "ownership", "message"),
    [
        (gym_hybrid(), [[0], [1]], "is a mapping such as"),
        (gym_hybrid(), {3: [0]}, r"key 3, but the choice action\[0\] takes the values 0 to 2"),
        (gym_hybrid(), {"turn": [0]}, "key 'turn'"),
        (gym_hybrid(), {0: [2]}, r"entry 2, but the Box action\[1\] has the entries 0 to 1"),
        (gym_hybrid(), {0: [-1]}, "entry -1"),
        (gym_hybrid(), {0: 0}, "owns a list"),
        (gym_hybrid(), {0: [[0]]}, "is no parameter"),
        (gym_hybrid(), {0: ["action[0]"]}, "is no parameter"),
        (CAR, {2: ["turn"]}, "values -1 to 1"),
        (CAR, {0: "turn"}, "owns a list"),
        (CAR, {0: ["trun"]}, '\'trun\'.*Use one of "args.turn", "args.accelerate"'),
        (CAR, {0: [0]}, "several Boxes. List them by name"),
        (TWO_ARMS, {0: ["x"]}, 'fits several parameters. Use one of "left.x", "right.x"'),
        (TWO_CHOICES, {0: ["speed"]}, r"several choices \(gear, tool\)"),
        (TWO_CHOICES, {"brake": {0: ["speed"]}}, "'brake', which is no choice"),
        (OneOf([box(0, 1), box(0, 1)]), {0: [1]}, "no ownership to declare"),
        (Dict(a=OneOf([box(0, 1)]), b=Discrete(2), c=box(0, 1)), {0: ["a"]}, "is no parameter"),
        (Discrete(2), {0: [0]}, "no ownership to declare"),
    ],
)
def test_refuses_a_declaration_that_does_not_fit(space, ownership, message):
    with pytest.raises(UsageError, match=message):
        ActionLayout(space, ownership)


def test_describes_shared_parameters_and_how_to_declare_them():
    assert ActionLayout(gym_hybrid()).describe().splitlines() == [
        "Actions: 3 choices, 2 parameters",
        "  choose action[0] from 0 to 2",
        "  every action uses action[1][0] in [0, 1], action[1][1] in [-1, 1]",
        "  These are shared because the space does not say which choice owns them.",
        """  If each belongs to some choices only, say so in the form --ownership '{"0": [0], "1": [1]}'""",
    ]


def test_describes_ownership_in_the_users_own_terms():
    assert ActionLayout(CAR, {-1: ["turn"], 1: ["accelerate[0]"]}).describe().splitlines() == [
        "Actions: 3 choices, 3 parameters (at most 2 at a time)",
        "  choose kind from -1 to 1",
        "  kind = -1 uses args.turn[0] in [-1, 1]",
        "  kind = 0 uses no parameter",
        "  kind = 1 uses args.accelerate[0] in [0, 1]",
        "  every action uses args.accelerate[1] in [0, 1]",
    ]


def test_a_description_stays_short():
    lines = ActionLayout(box_per_choice(*[box(0, 1) for _ in range(1024)])).describe().splitlines()
    assert len(lines) == 8
    assert lines[-1] == "  and 1019 more"


def test_every_suggested_declaration_is_accepted():
    suggested = 0
    for seed in range(100):
        space = random_space(seed)
        if match := re.search("--ownership '(.*)'", ActionLayout(space).describe()):
            layout = ActionLayout(space, json.loads(match[1]))
            assert "--ownership" not in layout.describe()
            assert layout.decode(layout.num_choices - 1, np.ones(layout.num_parameters)) in space
            suggested += 1
    assert suggested > 10
