from contextlib import closing
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from tests.wrappers.timestep.scripted import Counter, NestedCounter, counters
from wrappers import UsageError
from wrappers.timestep import TransitionStream

NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
every_mode = pytest.mark.parametrize("mode", AutoresetMode)
sync_and_async = pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])


def run(envs, calls):
    """The transitions of some calls. Each action is 10 more than the call's number."""
    with closing(envs):
        stream = TransitionStream(envs)
        stream.reset(seed=0)
        return [stream.step(np.full(envs.num_envs, 10 + call)) for call in range(calls)]


def rows_of(info, num_envs=3):
    """A batched info as one plain dict a row, by Gymnasium's own reading of the masks."""
    return DictInfoToList(SyncVectorEnv([Counter] * num_envs))._convert_info_to_list(info)


class Native(VectorEnv):
    """Counters that end after 1 and 2 steps, with dense final observations, no masks, and every array reused."""

    def __init__(self):
        self.num_envs, self.metadata = 2, {"autoreset_mode": SAME_STEP}
        self.single_observation_space = spaces.Box(0, 9, (2,))
        self.state, self.final = np.zeros((2, 2), np.float32), np.zeros((2, 2), np.float32)
        self.reward, self.steps, self.final_steps = np.zeros((3, 2))
        self.ended, self.never = np.zeros((2, 2), bool)

    def reset(self, *, seed=None, options=None):
        return self.state, {"steps": self.steps}

    def step(self, actions):
        self.state += 1
        self.reward[:], self.ended[:], self.final[:] = actions, self.state[:, 0] == [1, 2], self.state
        self.final_steps[:] = actions / 2
        self.steps[:] = np.where(self.ended, 0, self.final_steps)
        self.state[self.ended] = 0
        actions[:] = 0
        info = {"steps": self.steps, "final_obs": self.final, "final_info": {"steps": self.final_steps}}
        return self.state, self.reward, self.ended, self.never, info


@every_mode
@sync_and_async
def test_every_mode_gives_the_same_transitions(mode, vector):
    steps = run(counters(mode, vector), 8)
    expected = [
        [(0, 1, False, False), (1, 2, True, False), (0, 1, False, False), (1, 2, True, False)],
        [(0, 1, False, False), (1, 2, False, False), (2, 3, False, True), (0, 1, False, False)],
        [(0, 1, True, True)] * 4,
    ]
    for row in range(3):
        true = [step for step in steps if step.valid[row]][:4]
        seen = [(s.observation[row, 0], s.next_observation[row, 0], s.terminated[row], s.truncated[row]) for s in true]
        assert seen == expected[row]
        assert [step.reward[row] for step in true] == [step.action[row] for step in true]
        assert [rows_of(step.info)[row] for step in true] == [
            {"count": count} | ({"last": {"count": count}} if terminated or truncated else {})
            for _, count, terminated, truncated in expected[row]
        ]


@every_mode
def test_only_the_reset_rows_of_next_step_are_invalid(mode):
    invalid = np.argwhere([~step.valid for step in run(counters(mode), 4)]).tolist()
    assert invalid == ([[1, 2], [2, 0], [3, 1], [3, 2]] if mode is NEXT_STEP else [])


@pytest.mark.parametrize("mode", [SAME_STEP, AutoresetMode.DISABLED])
@sync_and_async
def test_a_restarted_row_shows_the_reset_observation_and_info(mode, vector):
    with closing(counters(mode, vector)) as envs:
        stream = TransitionStream(envs)
        stream.reset()
        for _ in range(2):
            stream.step(np.zeros(3, int))
    assert stream.observation.tolist() == [[0], [2], [0]]
    assert rows_of(stream.info) == [{"count": 0, "fresh": True}, {"count": 2}, {"count": 0, "fresh": True}]


@every_mode
@sync_and_async
def test_nested_observations_end_like_plain_ones(mode, vector):
    for plain, nested in zip(run(counters(mode), 5), run(counters(mode, vector, NestedCounter), 5), strict=True):
        counts = plain.next_observation
        np.testing.assert_array_equal(nested.next_observation["z"], counts, strict=True)
        np.testing.assert_array_equal(nested.next_observation["a"][0], counts[:, 0])
        np.testing.assert_array_equal(nested.next_observation["a"][1], -counts[..., None] * np.ones((2, 2)))


def test_observations_that_batch_as_tuples_keep_their_final_value():
    class Spelt(Counter):
        observation_space = spaces.Text(5, charset="0123")

        def observe(self):
            return str(self.count)

    step = run(counters(SAME_STEP, env=Spelt), 3)[-1]
    assert (step.observation, step.next_observation) == (("0", "2", "0"), ("1", "3", "1"))


@every_mode
@sync_and_async
@pytest.mark.parametrize("env", [Counter, NestedCounter])
def test_later_steps_change_nothing_already_returned(mode, vector, env):
    with closing(counters(mode, vector, env, copy=False)) as envs:
        stream, actions = TransitionStream(envs), np.zeros(3, int)
        returned = [stream.reset()]
        copies = deepcopy(returned)
        for _ in range(5):
            actions += 1
            returned.append((stream.step(actions), stream.observation, stream.info))
            copies.append(deepcopy(returned[-1]))
    np.testing.assert_equal(returned, copies)


def test_a_native_environment_with_dense_final_observations_and_reused_arrays():
    steps = run(Native(), 3)
    assert [step.observation[:, 0].tolist() for step in steps] == [[0, 0], [0, 1], [0, 0]]
    assert [step.next_observation[:, 0].tolist() for step in steps] == [[1, 1], [1, 2], [1, 1]]
    assert [step.terminated.tolist() for step in steps] == [[True, False], [True, True], [True, False]]
    assert [step.action.tolist() for step in steps] == [[10, 10], [11, 11], [12, 12]]
    assert [step.reward.tolist() for step in steps] == [[10, 10], [11, 11], [12, 12]]
    assert [step.duration.tolist() for step in steps] == [[5, 5], [5.5, 5.5], [6, 6]]


def test_gymnasiums_native_cartpole_never_yields_a_jump_back_to_the_start():
    envs = gym.make_vec("CartPole-v1", 4)
    stream = TransitionStream(envs)
    stream.reset(seed=0)
    steps = [stream.step(np.ones(4, int)) for _ in range(30)]
    speeding_up = [step.next_observation[:, 1] > step.observation[:, 1] for step in steps]
    np.testing.assert_array_equal([step.valid for step in steps], speeding_up)
    assert not np.all(speeding_up)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
@pytest.mark.parametrize("on_each_copy", [False, True])
def test_episodes_that_end_together_are_each_reported_once(mode, on_each_copy):
    if on_each_copy:
        envs = SyncVectorEnv([lambda: gym.wrappers.RecordEpisodeStatistics(Counter())] * 2, autoreset_mode=mode)
    else:
        envs = RecordEpisodeStatistics(SyncVectorEnv([Counter] * 2, autoreset_mode=mode))
    stream = TransitionStream(envs)
    stream.reset()
    rows = [row for _ in range(7) for row in rows_of(stream.step(np.ones(2, int)).info, 2)]
    assert [(row["episode"]["r"], row["episode"]["l"]) for row in rows if "episode" in row] == [(3, 3)] * 4


def test_merged_info_keeps_shapes_objects_and_the_wider_dtype():
    infos = [{"x": 1, "mask": np.array([1, 0], np.int8), "name": "a"}, {"x": 2.5, "mask": np.ones(2, np.int8)}]
    envs = SyncVectorEnv(
        [partial(Counter, 2, info=infos[0]), partial(Counter, 1, info=infos[1])], True, "same", SAME_STEP
    )
    info = run(envs, 1)[0].info
    assert info["x"].tolist() == [1, 2.5]
    np.testing.assert_array_equal(info["mask"], np.array([[1, 0], [1, 1]], np.int8), strict=True)
    assert (info["name"][0], info["_name"].tolist()) == ("a", [True, False])


@sync_and_async
def test_a_manual_reset_cancels_the_pending_one(vector):
    with closing(counters(NEXT_STEP, vector)) as envs:
        stream = TransitionStream(envs)
        stream.reset()
        stream.step(np.ones(3, int))
        stream.reset()
        step = stream.step(np.ones(3, int))
    assert step.valid.all()
    assert step.reward.tolist() == [1, 1, 1]


def test_a_reset_that_would_swallow_an_action_is_refused():
    with closing(counters(NEXT_STEP, AsyncVectorEnv, shared_memory=False)) as envs:
        stream = TransitionStream(envs)
        stream.reset()
        stream.step(np.ones(3, int))
        with pytest.raises(UsageError, match="shared_memory=True"):
            stream.reset()
        envs.reset()  # the Gymnasium behaviour that the refusal is about
        assert envs.step(np.ones(3, int))[1].tolist() == [1, 1, 0]


def test_misuse_names_the_cure():
    with pytest.raises(UsageError, match="make_vec"):
        TransitionStream(Counter())
    stream = TransitionStream(counters(SAME_STEP))
    with pytest.raises(gym.error.ResetNeeded):
        stream.step(np.zeros(3, int))
    with pytest.raises(UsageError, match="reset_mask"):
        stream.reset(options={"reset_mask": np.ones(3, bool)})


def test_an_environment_that_misstates_its_mode_is_refused():
    envs = counters(NEXT_STEP)
    envs.metadata = {"autoreset_mode": SAME_STEP}
    with pytest.raises(UsageError, match="final_obs"):
        run(envs, 1)


def test_the_native_platform_gives_the_same_transitions_as_separate_copies():
    native = gym.make_vec("Platform-v0", 3, autoreset_mode=SAME_STEP)
    streams = (
        TransitionStream(native),
        TransitionStream(gym.make_vec("Platform-v0", 3, "sync", {"autoreset_mode": SAME_STEP})),
    )
    native.action_space.seed(0)
    for stream in streams:
        stream.reset(seed=0)
    endings = 0
    for _ in range(20):
        actions = native.action_space.sample()
        steps = [stream.step(actions) for stream in streams]
        np.testing.assert_equal(*steps)
        endings += steps[0].terminated.sum()
    assert endings > 3
