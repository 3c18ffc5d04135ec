import sys

import gymnasium as gym
import numpy as np
import pytest

from wrappers import UsageError
from wrappers.envs import make_env


def test_atari_shows_four_small_grey_frames_and_counts_steps_not_frames():
    env = make_env("ALE/Breakout-v5", max_episode_steps=3)
    before, _ = env.reset(seed=0)
    (after, *_, later), _, (*_, truncated, _) = steps = [env.step(2) for _ in range(3)]
    assert (after.shape, after.dtype) == ((4, 84, 84), np.uint8)
    np.testing.assert_array_equal(after[:3], before[1:])
    assert steps[1][-1]["episode_frame_number"] == later["episode_frame_number"] + 4
    assert (steps[1][3], truncated) == (False, True)


def test_breakout_starts_by_itself_and_goes_on_after_a_lost_life():
    env = make_env("ALE/Breakout-v5", repeat_action_probability=0.0)
    env.reset(seed=0)
    steps = [env.step(3) for _ in range(60)]  # never FIRE, and away from the ball
    assert [(info["lives"], over) for _, _, over, _, info in steps if info["life_lost"]] == [(4, False)]


def test_what_the_preprocessing_decides_is_refused():
    with pytest.raises(UsageError, match=r"sets frameskip.*--env-kwargs"):
        make_env("ALE/Pong-v5", frameskip=2)


def test_a_misspelt_game_is_corrected():
    with pytest.raises(UsageError, match="Did you mean MinAtar/Breakout"):
        make_env("MinAtar/Brekout-v1")


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("ALE/Pong-v5", "cv2", "atari"),
        ("MinAtar/Breakout-v1", "minatar.gym", "minatar"),
        ("InvertedPendulum-v5", "gymnasium.envs.mujoco.inverted_pendulum_v5", "mujoco"),
    ],
)
def test_a_missing_extra_is_named_in_one_line(env_id, module, extra, monkeypatch):
    import stable_baselines3  # noqa: F401  # or it would remember that cv2 was missing

    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(gym.registry, "MinAtar/Breakout-v0", raising=False)
    with pytest.raises(UsageError) as caught:
        make_env(env_id)
    assert str(caught.value).endswith(
        f'needs the {extra} extra. In the HybridRL folder, run: pip install -e ".[{extra}]"'
    )


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_an_id_that_needs_an_old_mujoco_points_to_its_successor():
    with pytest.raises(UsageError, match=r"needs an old MuJoCo.*Use Pusher-v5"):
        make_env("Pusher-v4")


@pytest.mark.slow
def test_a_game_without_a_noop_and_one_by_its_old_name():
    with make_env("ALE/Backgammon-v5") as env:
        assert env.reset(seed=0)[0].shape == (4, 84, 84)
    with pytest.warns(UserWarning, match="used as it is.*ALE/Breakout-v5 gets the standard"):
        make_env("ale_py:BreakoutNoFrameskip-v4").close()


@pytest.mark.slow
@pytest.mark.parametrize(("fire", "lives_lost"), [(False, 1), (True, 5)])
def test_breakout_waits_for_fire_after_a_lost_life_unless_it_is_pressed(fire, lives_lost):
    with make_env("ALE/Breakout-v5", repeat_action_probability=0.0, fire_after_lost_life=fire) as env:
        env.reset(seed=0)
        assert sum(env.step(2)[4]["life_lost"] for _ in range(250)) == lives_lost
