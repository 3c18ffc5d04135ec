"""Whole runs of HyAR: its warm-up, schedules and saved searches."""

import gymnasium as gym
import pytest
import torch
from torch.testing import assert_close

from algos import hyar
from algos.hyar import Args, load_policy
from tests.algos.support import record_calls, trainer
from wrappers.training import Replay, Run, load_run

COUNTER = "tests.tasks:Counter-v0"  # every episode lasts three steps
BRIEF = {"total_timesteps": 400, "pretrain_updates": 5, "batch_size": 32, "latent_select_batch_size": 100}
run_briefly = trainer(hyar, **BRIEF, vae_step_frequency=100, eval_episodes=4)


def test_the_representation_follows_the_episode_count(tmp_path, monkeypatch):
    updates = record_calls(monkeypatch, hyar.Learner, "update_representation")
    constraints = record_calls(monkeypatch, hyar.Learner, "update_constraint")
    settings = {"pretrain_episodes": 10, "vae_start_episode": 20, "vae_frequency": 10, "vae_updates": 2}
    summary = run_briefly(tmp_path, env_id=COUNTER, num_envs=1, total_timesteps=30 + 3 * 45, **settings)
    assert (summary["pretrain_steps"], summary["pretrain_episodes"]) == (30, 10)
    # After 20, 30 and 40 episodes, all of them truncated ones.
    assert [kwargs["pretraining"] for _, _, kwargs in updates] == [True] * 5 + [False] * 6
    assert [kwargs["pretraining"] for _, _, kwargs in constraints] == [True] + [False] * 3


def test_noise_starts_high_and_is_spread_over_the_copies(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, hyar.Agent, "explore")
    noise = {"exploration_noise_start": 1.0, "anneal_exploration": False}
    run_briefly(tmp_path, env_id=COUNTER, num_envs=3, exploration_noise=0.2, noise_ladder=True, **noise)
    assert_close(calls[0][1][1], torch.tensor([[0], [0.75], [3]]))
    assert_close(calls[-1][1][1], torch.tensor([[0], [0.15], [0.6]]))


def test_exploration_falls_to_nothing(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, hyar.Agent, "explore")
    settings = {"total_timesteps": 80, "pretrain_steps": 40, "exploration_noise_start": 0.5, "exploration_noise": 0.5}
    run_briefly(tmp_path, env_id=COUNTER, num_envs=10, random_action_share=0.2, **settings)
    assert [call[1][1][0].item() for call in calls] == pytest.approx([0.5, 0.375, 0.25, 0.125])
    assert [call[1][2].item() for call in calls] == pytest.approx([0.2, 0.15, 0.1, 0.05])


@pytest.mark.parametrize(("env_id", "steps"), [("Goal-v0", 1), ("Moving-v0", 4)])
def test_targets_look_further_where_episodes_are_long_and_end_early(tmp_path, monkeypatch, env_id, steps):
    calls = record_calls(monkeypatch, Replay, "sample_sequence")
    summary = run_briefly(
        tmp_path,
        env_id=env_id,
        preset="general",
        num_envs=8,
        total_timesteps=3300,
        pretrain_steps=1600,
        train_frequency=800,
    )
    assert summary["n_step"] == calls[-1][1][1] == steps


def test_a_reward_above_value_max_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="Raise --value-max"):
        run_briefly(tmp_path, env_id=COUNTER, reward_min=0.0, value_max=0.5)


def test_a_run_from_before_a_setting_existed_loads_without_the_presets_value_of_it(tmp_path):
    run_briefly(tmp_path, env_id="Goal-v0", num_envs=16, latent_waves=0, search_actions=0)
    checkpoint = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    del checkpoint["settings"]["latent_waves"], checkpoint["settings"]["search_actions"]
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    args, _, _ = load_run(tmp_path, Args)
    assert (args.latent_waves, args.search_actions, args.num_envs) == (0, 0, 16)
    assert callable(hyar.load_policy(tmp_path))


def test_a_search_without_taken_actions_saves_nothing_for_them(tmp_path):
    run_briefly(tmp_path, env_id="Goal-v0", num_envs=16, search_taken=0)
    assert not [name for name in load_run(tmp_path, Args)[2]["agent"] if "taken" in name]
    assert callable(load_policy(tmp_path))


def test_a_loaded_policy_searches_the_fixed_points_and_the_trained_ones_taken_actions(tmp_path, monkeypatch):
    finishes = record_calls(monkeypatch, Run, "finish")
    run_briefly(tmp_path, env_id="Goal-v0", num_envs=16, search_taken=8)
    trained = finishes[0][1][0].__self__
    searches = record_calls(monkeypatch, hyar.SearchingAgent, "search")
    load_policy(tmp_path)(gym.make("Goal-v0").reset(seed=0)[0])
    choices, u = searches[0][1][4]
    assert len(choices) == 256 + BRIEF["batch_size"]
    assert u[256:].all()
    assert_close((choices, u), trained.candidates(training=False))


def test_no_replay_holds_anything_in_unused_slots(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, hyar.Learner, "update")
    run_briefly(tmp_path, env_id="Goal-v0", preset="general", candidate_rows=1)
    for replay in calls[0][0].replay, calls[0][0].vae_replay:
        batch = replay.sample(1000)
        assert 0 < (batch.choice == 0).sum() < 1000
        assert torch.equal(batch.parameters[:, 1] != 0, batch.choice == 0)


def test_the_warm_up_takes_at_most_half_of_a_run_and_updates_wait_for_a_whole_batch(tmp_path):
    summary = run_briefly(tmp_path, env_id=COUNTER, num_envs=16, train_frequency=32)
    assert (summary["pretrain_steps"], summary["updates"]) == (208, 5)  # a batch is stored by 240
