import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tests.wrappers.actions.support import Recorder, box, gym_hybrid, random_space, started, sync
from wrappers import UsageError
from wrappers.actions import FlatAction, VectorFlatAction


def test_scores_then_slots():
    env = FlatAction(Recorder(Dict(a=MultiDiscrete([2, 3], start=[5, -1]), b=box(0, 8))))
    assert env.action_space == Box(-1, 1, (6,))
    action = env.action([-0.5, -0.2, 0.3, 0.1, 0.2, 0.5])
    assert (action["a"].tolist(), action["b"].tolist()) == ([6, -1], [6])
    assert env.reverse_action(action).tolist() == [-1, 1, 1, -1, -1, 0.5]


def test_a_slot_keeps_its_place_whichever_choice_is_made():
    env = FlatAction(Recorder(gym_hybrid()), {0: [0], 1: [1]})
    assert env.action([1, 0, 0, 0.5, -0.5])[1].tolist() == [0.75, 0]
    assert env.action([0, 1, 0, 0.5, -0.5])[1].tolist() == [0, -0.5]
    assert env.reverse_action((1, [0.75, -0.5])).tolist() == [-1, 1, -1, 0, -0.5]
    assert env.reverse_action((2, [0.75, -0.5])).tolist() == [-1, -1, 1, 0, 0]


def test_the_corners_of_the_box_are_valid_actions():
    for seed in range(60):
        env = FlatAction(Recorder(space := random_space(seed)))
        corner = np.random.default_rng(seed).choice(np.float32([-1, 1]), env.action_space.shape)
        assert all(env.action(flat) in space for flat in (env.action_space.low, env.action_space.high, corner))


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_takes_the_best_allowed_choice(source):
    env = started(FlatAction(Recorder(gym_hybrid(), [[1, 1, 1], [1, 0, 1], [1, 0, 0], [0, 0, 0]], source)))
    for _ in range(3):
        env.step([-1, 1, 0, 0, 0])
    assert [choice for choice, _ in env.unwrapped.sent] == [1, 2, 0]


def test_a_joint_mask_takes_the_best_sum_of_scores():
    # Allowed: (0, 0), (0, 2) and (1, 1), whose sums are 0.9, 1.0 and 0.8. The favourite (0, 1) is not.
    env = started(FlatAction(Recorder(MultiDiscrete([2, 3]), [[1, 0, 1, 0, 1, 0]] * 2)))
    assert env.action([0.9, 0.0, 0.0, 0.8, 0.1]).tolist() == [0, 2]


@pytest.mark.parametrize("source", ["info", "observation"])
def test_each_copy_follows_its_own_mask(source):
    copies = [
        Recorder(Discrete(3), masks, source) for masks in ([[1, 0, 0], [1, 0, 1]] * 2, [[0, 1, 1], [1, 0, 0]] * 2)
    ]
    envs = started(VectorFlatAction(sync(*copies)))
    for _ in range(2):
        envs.step([[-1, 1, 0]] * 2)
    assert [copy.sent for copy in copies] == [[0, 2], [1, 0]]


def test_refuses_too_many_scores():
    with pytest.raises(UsageError, match=r"port \(2000000\) need 2,000,000 scores.*integer Box"):
        FlatAction(Recorder(Dict(port=Discrete(2_000_000))))
