"""Whole runs of REINFORCE: its batches of episodes, and its limits."""

import gymnasium as gym
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, Tuple

from algos import reinforce
from algos.reinforce import Args, check_settings, load_policy
from tests.algos.support import trainer
from wrappers import UsageError
from wrappers.actions import ActionLayout
from wrappers.training import Run, Task, load_run
from wrappers.training.plot.episodes import plot_episodes

COUNTER = "tests.tasks:Counter-v0"  # every episode lasts three steps
run_briefly = trainer(reinforce, total_timesteps=400, eval_episodes=1)


@pytest.fixture
def batches(monkeypatch):
    """The episodes of each update."""
    batches, update = [], reinforce.Learner.update
    monkeypatch.setattr(
        reinforce.Learner, "update", lambda self, batch, *graphs: batches.append(batch) or update(self, batch, *graphs)
    )
    return batches


@pytest.mark.parametrize(
    ("num_envs", "steps", "size", "expected"),
    [(1, 21, 5, [5, 2]), (1, 23, 5, [5, 2]), (7, 21, 5, [5, 2]), (7, 42, 5, [5, 5, 4]), (2, 12, 1, [1, 1, 1, 1])],
)
def test_every_finished_episode_is_in_exactly_one_batch(num_envs, steps, size, expected, batches, tmp_path):
    summary = run_briefly(tmp_path, env_id=COUNTER, num_envs=num_envs, total_timesteps=steps, episodes_per_update=size)
    assert [len(batch) for batch in batches] == expected
    assert summary["updates"] == len(expected)


def test_a_run_that_stops_on_a_validation_keeps_the_policy_that_was_validated(batches, tmp_path):
    settings = {"num_envs": 1, "episodes_per_update": 2, "eval_frequency": 9, "stop_return": 3.0}
    assert run_briefly(tmp_path, env_id=COUNTER, **settings)["global_step"] == 9
    assert [len(batch) for batch in batches] == [2]


def test_a_batch_has_returns_of_clipped_rewards_and_the_rate_is_annealed(batches, tmp_path):
    settings = {"num_envs": 1, "total_timesteps": 30, "reward_max": 0.25, "gamma": 1.0, "learning_rate": 0.03}
    run_briefly(tmp_path, env_id=COUNTER, **settings)
    assert batches[0][0].returns.tolist() == [0.75, 0.5, 0.25]
    # The last step begins at 29/30 of the run, where a fifteenth of the rate is left.
    assert load_run(tmp_path, Args)[2]["optimiser"]["param_groups"][0]["lr"] == pytest.approx(0.002)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Platform-v0"])
def test_the_paper_preset_runs_with_its_tapering_network(env_id, tmp_path):
    assert run_briefly(tmp_path, env_id=env_id, preset="paper", total_timesteps=200)["updates"] > 0
    weights, env = load_run(tmp_path, Args)[2]["agent"], gym.make(env_id)
    assert [len(weights[f"network.{layer}.bias"]) for layer in (0, 2, 4)] == [64, 32, 16]
    assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


def test_a_run_in_which_no_episode_ends_says_so(tmp_path, capsys):
    assert run_briefly(tmp_path, env_id=COUNTER, total_timesteps=32)["updates"] == 0
    assert "No episode ended" in capsys.readouterr().out


def test_an_endless_episode_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reinforce, "MAX_EPISODE_STEPS", 20)
    monkeypatch.setattr(Run, "finish", lambda *args: pytest.fail("the run went on"))
    with pytest.raises(UsageError, match=r"has lasted 20 steps\. Set --max-episode-steps"):
        run_briefly(tmp_path, env_id=COUNTER, max_episode_steps=1000)


@pytest.mark.parametrize("space", [MultiBinary(40), Tuple((Discrete(2**15), Box(-1, 1)))])
def test_too_many_outputs_are_refused_before_the_choices_are_listed(space):
    with pytest.raises(UsageError, match=r"limit is 65,536\. Use algos/ppo\.py"):
        check_settings(Args(), Task(Discrete(2), ActionLayout(space)))


def test_equal_episodes_draw_a_level_moving_mean(tmp_path):
    run_briefly(tmp_path, env_id=COUNTER, num_envs=10, total_timesteps=360)
    length, episode_return = (set(axes.lines[-1].get_ydata()) for axes in plot_episodes(tmp_path).axes)
    assert length == episode_return == {3}
