from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.wrappers.timestep.scripted import Counter
from wrappers import UsageError
from wrappers.timestep import FloatDuration, TransitionStream


def first_step(*env_fns, mode=AutoresetMode.SAME_STEP):
    stream = TransitionStream(SyncVectorEnv(env_fns, autoreset_mode=mode))
    stream.reset()
    return stream.step(np.ones(len(env_fns), int))


def lasting(steps, length=3):
    return Counter(length, info={"steps": steps})


@pytest.mark.parametrize("mode", AutoresetMode)
def test_duration_is_what_was_reported_and_otherwise_one(mode):
    step = first_step(partial(lasting, 3), Counter, partial(lasting, 0), partial(lasting, 7, length=1), mode=mode)
    np.testing.assert_array_equal(step.duration, np.array([3.0, 1.0, 0.0, 7.0]), strict=True)
    np.testing.assert_array_equal(first_step(Counter, mode=mode).duration, np.ones(1), strict=True)


def test_a_truncated_step_of_three_time_units_has_target_8_29():
    step = first_step(partial(lasting, 3, length=1))
    assert step.reward + 0.9**step.duration * ~step.terminated * 10 == pytest.approx([8.29])


@pytest.mark.parametrize("steps", [-1.0, np.nan, np.inf])
@pytest.mark.parametrize("length", [1, 3])
def test_an_impossible_duration_names_its_environment(steps, length):
    with pytest.raises(UsageError, match=f"Got {steps} in environment 1"):
        first_step(Counter, partial(lasting, steps, length))


@pytest.mark.parametrize("steps", ["many", None, np.ones(2), {"done": 1}])
@pytest.mark.parametrize("wrap", [FloatDuration, gym.Wrapper])
def test_a_duration_that_is_not_a_number_is_refused(steps, wrap):
    with pytest.raises(UsageError, match="rename the key"):
        first_step(lambda: wrap(lasting(steps)))


def test_float_duration_keeps_fractions_that_batching_would_drop():
    assert first_step(partial(lasting, 1), partial(lasting, 2.5)).duration.tolist() == [1, 2]
    step = first_step(lambda: FloatDuration(lasting(1)), lambda: FloatDuration(lasting(2.5)))
    assert step.duration.tolist() == [1, 2.5]


def test_float_duration_covers_a_reset_in_the_first_row():
    class ZeroAtReset(Counter):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"steps": 0}

    step = first_step(lambda: FloatDuration(ZeroAtReset(1)), lambda: FloatDuration(lasting(2.5)))
    assert step.duration.tolist() == [1, 2.5]


def test_the_spec_rebuilds_float_duration():
    assert isinstance(gym.make(FloatDuration(gym.make("CartPole-v1")).spec), FloatDuration)
