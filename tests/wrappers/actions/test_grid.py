import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode

from tests.wrappers.actions.support import Recorder, box, box_per_choice, gym_hybrid, sync
from wrappers import UsageError
from wrappers.actions import ActionMaskInfo, GridAction, VectorGridAction

SPACE = box_per_choice(box(0, 4, 2), box(0, 1, 0), box(-1, 1), start=1)  # 4, 1 and 2 points with two bins


def test_lists_only_the_parameters_that_each_choice_uses():
    env = GridAction(Recorder(SPACE), bins=2)
    actions = [env.action(index) for index in range(env.action_space.n)]
    points = [(choice, *boxes[choice - 1]) for choice, boxes in actions]
    assert points == [(1, 0, 0), (1, 0, 4), (1, 4, 0), (1, 4, 4), (2,), (3, -1), (3, 1)]
    assert [env.reverse_action(action) for action in actions] == list(range(7))


@pytest.mark.parametrize(
    ("space", "bins", "values"),
    [
        (box(0, 8), 5, [0, 2, 4, 6, 8]),
        (box(0, 8), 1, [4]),
        (box(3, 3), 5, [3]),
        (Box(-1, 1, (1,), np.int64), 5, [-1, 0, 1]),
        (Box(0, 10, (1,), np.int64), 5, [0, 2, 5, 8, 10]),
        (Box(0, 255, (1,), np.uint8), 256, list(range(256))),
    ],
)
def test_grid_values(space, bins, values):
    env = GridAction(Recorder(space), bins)
    assert [env.action(index).item() for index in range(env.action_space.n)] == values
    assert [env.reverse_action([value]) for value in values] == list(range(len(values)))


def test_reversing_finds_the_nearest_point():
    env = GridAction(Recorder(box(0, 8)))
    assert [env.reverse_action([value]) for value in (-3, 0.9, 1.1, 6.9, 20)] == [0, 0, 1, 3, 4]


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_expands_the_mask(source):
    env = GridAction(Recorder(SPACE, [[0, 1, 1], [1, 0, 0], [0, 0, 0]], source), bins=2)
    assert env.reset()[1]["action_mask"].tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert env.step(4)[4]["action_mask"].tolist() == env.action_masks().tolist() == [1, 1, 1, 1, 0, 0, 0]


def test_without_a_mask_everything_is_allowed():
    env = GridAction(Recorder(SPACE), bins=2)
    assert env.reset()[1] == {}
    assert env.action_masks().tolist() == [True] * 7


def test_expands_vector_masks_and_final_ones():
    short = ActionMaskInfo(Recorder(SPACE, [[0, 1, 1], [1, 0, 0]], "method", "truncated"))
    long = ActionMaskInfo(Recorder(SPACE, [[0, 1, 0], [0, 0, 1], [1, 1, 1]], "method"))
    envs = VectorGridAction(sync(short, long, mode=AutoresetMode.SAME_STEP), bins=2)
    assert envs.reset()[1]["action_mask"].tolist() == [[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 0, 0]]
    infos = envs.step(np.array([4, 4]))[4]
    assert infos["action_mask"].tolist() == [[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1]]
    assert infos["final_info"]["action_mask"][0].tolist() == [1, 1, 1, 1, 0, 0, 0]


def test_refuses_a_grid_past_the_limit():
    with pytest.raises(UsageError, match=r"5 bins, the grid over joints\[0\].*limit of 1,000,000.*fewer bins"):
        GridAction(Recorder(Dict(kind=Discrete(2), joints=box(0, 1, 1000))))


@pytest.mark.parametrize("bins", [0, 2.5, "3", 10**30])
def test_refuses_bad_bins(bins):
    with pytest.raises(UsageError, match="bins must be an integer from 1"):
        GridAction(Recorder(gym_hybrid()), bins)


@pytest.mark.parametrize("index", [-1, 7, 1.0])
def test_refuses_an_index_off_the_grid(index):
    with pytest.raises(UsageError, match="from 0 to 6"):
        GridAction(Recorder(SPACE), bins=2).action(index)
