"""Whole runs of HyAR: schedules, presets, saved policies and bad input."""

import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from algos import hyar
from algos.hyar import Args, load_policy, train
from tests.algos.hyar.support import BRIEF
from wrappers import UsageError
from wrappers.training import Run, load_run, parse_args, read_metrics

COUNTER = "tests.tasks:Counter-v0"  # every episode lasts three steps


def run_briefly(folder, **settings):
    return train(Args(**{**BRIEF, "run_dir": folder, "cuda": False, **settings}))


def record_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def recorded(self, *args, **kwargs):
        calls.append((self, args, kwargs))
        return method(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("env_id", ["Platform-v0", "Goal-v0", "HardGoal-v0", "CatchPoint-v0", "HardMove-v0"])
def test_it_runs_on_every_benchmark_task(env_id, preset, tmp_path):
    summary = run_briefly(tmp_path, env_id=env_id, preset=preset, num_envs=16, train_frequency=32)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert (summary["global_step"], summary["pretrain_steps"], summary["updates"]) == (
        400,
        208,
        5,
    )  # a batch is stored by 240
    env = gym.make(env_id)
    assert env.action_space.contains(load_policy(tmp_path)(env.reset(seed=0)[0]))


def test_the_paper_preset_is_the_published_method():
    published = {
        **{"gamma": 0.99, "tau": 0.005, "batch_size": 128, "learning_rate": 3e-4, "learning_starts": 128},
        **{"buffer_size": 100_000, "policy_frequency": 2, "policy_noise": 0.1, "noise_clip": 0.5, "n_step": 1},
        **{"target_action_min": -1, "target_action_max": 1, "exploration_noise_start": 1, "exploration_noise": 0.1},
        **{"noise_decay_episodes": 1000, "latent_dim": 6, "embed_dim": 6, "pretrain_episodes": 20_000},
        **{"pretrain_updates": 5000, "pretrain_batch_size": 64, "vae_frequency": 10, "vae_updates": 1},
        **{"vae_batch_size": 64, "vae_learning_rate": 1e-4, "vae_buffer_size": 2_000_000, "vae_start_episode": 1000},
        **{"latent_select_batch_size": 5000, "latent_select_range": 96, "relabel_threshold": 5, "max_grad_norm": 10},
        **{"reconstruction_weight": 2, "dynamics_weight": 1, "kl_weight": 0.5, "train_frequency": 1},
        **{"gradient_steps": 1, "num_envs": 1, "candidate_rows": 1, "random_action_share": 0, "vae_warm_up_share": 0},
        **dict.fromkeys(("anneal_lr", "scale_rewards", "linear_dynamics", "relabel_raw_latent"), False),
        **dict.fromkeys(("stop_return", "reward_min", "reward_max", "pretrain_learning_rate")),
        **{"invert_gradients": True, "search_actions": 0, "latent_waves": 0, "value_max": None},
        **{"code_by_state": True, "latent_stretch": 1},
    }
    args = parse_args(Args, ["--env-id", "Goal-v0", "--preset", "paper"])
    assert {name: getattr(args, name) for name in published} == published


def test_updates_follow_the_step_count(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, hyar.Learner, "update")
    settings = {"num_envs": 20, "learning_starts": 300, "train_frequency": 8, "gradient_steps": 3}
    summary = run_briefly(tmp_path, env_id=COUNTER, policy_frequency=3, **settings)
    assert summary["updates"] == 3 * len(range(304, 401, 8))
    assert [kwargs["with_actor"] for _, _, kwargs in calls] == [False, False, True] * 13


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
    run_briefly(tmp_path, env_id=COUNTER, num_envs=3, exploration_noise=0.2)
    assert_close(calls[0][1][1], torch.tensor([[0], [0.75], [3]]))
    assert_close(calls[-1][1][1], torch.tensor([[0], [0.15], [0.6]]))


def test_rewards_are_clipped_for_training_only(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, hyar.Learner, "update")
    assert run_briefly(tmp_path, env_id=COUNTER, reward_max=0.25)["eval_return"] == 3
    assert set(calls[0][0].replay.sample(50).reward.tolist()) == {0.25}
    assert read_metrics(tmp_path)[-1]["charts/episodic_return"] == 3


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
    run_briefly(tmp_path, env_id="Goal-v0", num_envs=16)
    trained = finishes[0][1][0].__self__
    searches = record_calls(monkeypatch, hyar.Agent, "search")
    load_policy(tmp_path)(gym.make("Goal-v0").reset(seed=0)[0])
    choices, u = searches[0][1][4]
    assert len(choices) == 256 + BRIEF["batch_size"]
    assert u[256:].all()
    assert_close((choices, u), trained.candidates(training=False))


def test_b4_no_replay_holds_anything_in_unused_slots(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, hyar.Learner, "update")
    run_briefly(tmp_path, env_id="Goal-v0", preset="general", candidate_rows=1)
    for replay in calls[0][0].replay, calls[0][0].vae_replay:
        batch = replay.sample(1000)
        assert 0 < (batch.choice == 0).sum() < 1000
        assert torch.equal(batch.parameters[:, 1] != 0, batch.choice == 0)


def test_b5_the_loaded_policy_is_the_trained_one(tmp_path, monkeypatch):
    calls = record_calls(monkeypatch, Run, "finish")
    run_briefly(tmp_path, env_id="Goal-v0", preset="general", pretrain_updates=50)
    run, (trained,), _ = calls[0]
    assert not torch.allclose(trained.__self__.latent_half, torch.ones(1), atol=0.1)  # so forgetting it would show
    policy, env = load_policy(tmp_path), gym.make("Goal-v0")
    for seed in range(5):
        observation, _ = env.reset(seed=seed)
        np.testing.assert_equal(policy(observation), run.task.user_policy(trained)(observation))


def test_a_seed_decides_the_weights_whether_or_not_it_is_validated(tmp_path):
    def weights(name, **settings):
        run_briefly(tmp_path / name, preset="general", **settings)
        return load_run(tmp_path / name, Args)[2]["agent"]

    first = weights("first", seed=1)
    assert_close(weights("again", seed=1, eval_frequency=50), first, atol=0, rtol=0)
    assert not torch.equal(weights("other", seed=2)["actor.0.weight"], first["actor.0.weight"])


def test_a_resumed_run_goes_on_without_another_warm_up(tmp_path):
    first = run_briefly(tmp_path, env_id=COUNTER, train_frequency=16)
    second = train(Args(resume=tmp_path, total_timesteps=800))
    assert (second["pretrain_steps"], second["updates"]) == (first["pretrain_steps"], first["updates"] + 25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "CartPole-v1"}, "CartPole-v1 has no continuous parameters.* algos/dqn.py"),
        ({"env_id": "Pendulum-v1"}, "Pendulum-v1 has no discrete choice.* algos/ddpg.py"),
        ({"target_action_max": -1.0}, "--target-action-min must be below --target-action-max"),
        ({"reward_min": 1.0, "reward_max": 0.0}, "--reward-min must be below --reward-max"),
        ({"value_max": 1.0}, "cannot represent negative returns. Give --reward-min 0"),
        ({"value_max": 1.0, "reward_min": -1.0}, "cannot represent negative returns"),
        ({"buffer_size": 8}, "Raise --buffer-size"),
        ({"buffer_size": 10**11}, "GiB"),
        ({"latent_select_range": 101.0}, "--latent-select-range must be above 0 and at most 100"),
    ],
)
def test_bad_input_stops_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_briefly(tmp_path / "run", **settings)
    assert not any(tmp_path.iterdir())


def test_a_renamed_copy_runs_from_another_folder(tmp_path):
    shutil.copy(hyar.__file__, tmp_path / "my_idea.py")
    command = [sys.executable, "my_idea.py", *(f"--{name}={value}" for name, value in BRIEF.items()), "--run-dir=run"]
    first, second = (subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert "preset default" in first.stdout.splitlines()[0]
    files = {path.name for path in (tmp_path / "run").iterdir()}
    pictures = {"curves.png", "embedding.png"}
    assert files == {"config.json", "metrics.jsonl", "episodes.csv", "checkpoint.pt", "summary.json", *pictures}
    assert second.returncode == 2
    assert "already holds a run" in second.stderr
    assert "Traceback" not in second.stderr
