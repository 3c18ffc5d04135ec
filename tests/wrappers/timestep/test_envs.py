from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation, TransformReward

from tests.wrappers.timestep.scripted import Counter, counters
from wrappers import UsageError
from wrappers.timestep import StepType, TimeStepEnv, VectorTimeStepEnv

FIRST, MID, LAST = StepType
START = (FIRST, 0, 1, 0, 0, 0)


def summary(step, row=()):
    """Type, reward, discount, observation, previous action and the info's count."""
    return tuple(np.asarray(field)[row].item() for field in (*step[:5], step.env_info["count"]))


@pytest.mark.parametrize(("ending", "discount", "target"), [("terminated", 0, 1), ("both", 0, 1), ("truncated", 1, 10)])
def test_an_episode_and_the_start_of_the_next(ending, discount, target):
    env = TimeStepEnv(Counter(2, ending))
    steps = [env.reset(), env.step(7), env.step(1), env.step(9), env.step(4)]
    expected = [START, (MID, 7, 1, 1, 7, 1), (LAST, 1, discount, 2, 1, 2), START, (MID, 4, 1, 1, 4, 1)]
    assert [summary(step) for step in steps] == expected
    assert steps[2].reward + 0.9 * steps[2].discount * 10 == pytest.approx(target)


def test_the_seed_and_close_reach_the_environment():
    env = TimeStepEnv(gym.make("CartPole-v1"))
    np.testing.assert_array_equal(env.reset(seed=4).observation, gym.make("CartPole-v1").reset(seed=4)[0])
    envs = VectorTimeStepEnv(gym.make_vec("CartPole-v1", 2, "sync"))
    np.testing.assert_array_equal(envs.reset(seed=3).observation[1], env.reset(seed=4).observation)
    closed = []
    env.env.close = lambda: closed.append(True)
    env.close()
    envs.close()
    assert [*closed, envs.envs.closed] == [True, True]


def test_an_environment_that_observes_tensors_gives_tensors():
    env = TimeStepEnv(TransformObservation(Counter(), torch.from_numpy, None))
    assert all(torch.is_tensor(field) for step in (env.reset(), env.step(1)) for field in step[:6])


def test_vector_rewards_must_be_declared():
    env = TransformReward(Counter(), lambda reward: np.array([reward, -reward]))
    declared = TimeStepEnv(env, reward_shape=(2,))
    assert [declared.reset().reward.tolist(), declared.step(3).reward.tolist()] == [[0, 0], [3, -3]]
    with pytest.raises(UsageError, match=r"Pass reward_shape=\(2,\)"):
        TimeStepEnv(env).step(3)


def test_vector_rewards_in_a_batch():
    envs = gym.wrappers.vector.TransformReward(counters("SameStep"), lambda rewards: np.stack([rewards, -rewards], 1))
    declared, undeclared = VectorTimeStepEnv(envs, reward_shape=(2,)), VectorTimeStepEnv(envs)
    assert declared.reset().reward.shape == (3, 2)
    outcome, current = declared.step(np.array([1, 2, 3]))
    assert outcome.reward.tolist() == [[1, -1], [2, -2], [3, -3]]
    assert current.reward.tolist() == [[1, -1], [2, -2], [0, 0]]
    undeclared.reset()
    with pytest.raises(UsageError, match=r"Pass reward_shape=\(2,\)"):
        undeclared.step(np.array([1, 2, 3]))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_each_row_matches_a_single_environment_in_every_mode(mode, vector):
    with closing(VectorTimeStepEnv(counters(mode, vector))) as envs:
        first = envs.reset()
        calls = [envs.step(np.full(3, 7)) for _ in range(8)]
    for step in (first, *calls[1]):
        assert [field.dtype for field in (*step[:3], step.env_id)] == [np.int32, np.float32, np.float32, np.int32]
        assert step.env_id.tolist() == [0, 1, 2]
    for row, env in enumerate(map(TimeStepEnv, counters(mode).envs)):
        seen = [summary(first, row)]
        for outcome, current in calls:
            restarted = outcome.is_last()[row] and mode is not AutoresetMode.NEXT_STEP
            assert summary(current, row) == (START if restarted else summary(outcome, row))
            seen += [summary(outcome, row)] + [summary(current, row)] * int(restarted)
        assert seen == [summary(env.reset())] + [summary(env.step(7)) for _ in seen[1:]]


def test_actions_and_observations_that_are_not_arrays():
    class Odd(Counter):
        observation_space = spaces.Text(1, charset="0123")
        action_space = spaces.Dict(a=spaces.OneOf([spaces.Box(1, 2)]), b=spaces.Tuple([spaces.Discrete(2, start=5)]))

        def observe(self):
            return str(self.count)

        def step(self, action):
            return super().step(action["b"][0])

    choice = (0, np.ones(1, np.float32))
    envs = VectorTimeStepEnv(counters("SameStep", env=Odd))
    assert envs.reset().observation == ("0", "0", "0")
    outcome, current = envs.step({"a": (choice,) * 3, "b": (np.full(3, 5),)})
    assert (outcome.observation, current.observation) == (("1", "1", "1"), ("1", "1", "0"))
    assert current.prev_action["a"] == (choice, choice, ())
    assert (outcome.prev_action["b"][0].tolist(), current.prev_action["b"][0].tolist()) == ([5, 5, 5], [5, 5, 0])
    env = TimeStepEnv(Odd())
    assert env.reset().prev_action == {"a": (), "b": (0,)}
    assert env.step({"a": choice, "b": (6,)}).prev_action == {"a": choice, "b": (6,)}


def test_a_vector_environment_is_sent_to_the_vector_class():
    with pytest.raises(UsageError, match="VectorTimeStepEnv"):
        TimeStepEnv(counters("SameStep"))
