"""What scoring plays, where it cuts, and what the run's last lines make of it."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from algos import ppo
from tests.scripts import SCRIPTS, script, tiny_flags
from tests.wrappers.training.simulators import Clock, Maze, Tightrope
from tests.wrappers.training.toy import TOY, Args, train
from wrappers import UsageError
from wrappers.training import Run, parse_args, read_metrics
from wrappers.training.run import evaluator
from wrappers.training.run.evaluation import Score
from wrappers.training.run.history import History
from wrappers.training.run.reward_sizes import RewardSizes, WildPenalties
from wrappers.training.run.verdict import Verdict


def always_one(observation):
    return torch.ones(len(observation), dtype=torch.int64), torch.zeros(len(observation), 1)


def explore_and_score(args):
    with Run(args) as run:
        run.start()
        while run.running():
            run.step(*run.envs.random_actions())
            run.validate(always_one)
        return run.finish(always_one)


@pytest.mark.parametrize("share_envs", [False, True])
def test_a_policy_that_never_fails_is_scored_cheaply_and_told_so(share_envs, monkeypatch, capsys):
    monkeypatch.setattr(Tightrope, "steps", 0)
    settings = {"total_timesteps": 6000, "num_envs": 16, "eval_episodes": 100, "log_frequency": 6000}
    summary = explore_and_score(Args(env_id=Tightrope, share_envs=share_envs, **settings))
    assert Tightrope.steps - 6000 < 2300
    assert (summary["eval_episodes"], summary["eval_cut_episodes"], summary["verdict"]) == (16, 16, [])
    assert 0 < summary["eval_return"] - 2000 / 16 < 16  # a copy's overtime, and the length of a long training episode
    assert summary["random_return"] == pytest.approx(2, abs=1)
    assert "Set --max-episode-steps" in (shown := capsys.readouterr().out)
    assert f"(16 of 16 cut, at up to {summary['eval_return']:.0f} steps)" in shown


@pytest.fixture
def little_overtime(monkeypatch):
    monkeypatch.setattr("wrappers.training.run.history._UNKNOWN_LENGTH", 50)
    monkeypatch.setattr("wrappers.training.run.history._LEAST_OVERTIME", 200)


def test_a_time_limit_is_played_out(little_overtime):
    summary = explore_and_score(Args(env_id=Tightrope, max_episode_steps=150))
    assert (summary["eval_return"], summary["eval_episodes"], summary["eval_cut_episodes"]) == (150, 4, 0)


@pytest.mark.parametrize("truncates", [False, True])
def test_a_clock_that_only_scoring_reaches_is_played_out_too(truncates, little_overtime):
    class Timed(Tightrope):
        def reset(self, *, seed=None, options=None):
            self.time = 0
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, fell, _, info = super().step(action)
            self.time += 1
            return observation, reward, fell or (self.time == 80 and not truncates), self.time == 80 and truncates, info

    summary = explore_and_score(Args(env_id=Timed, eval_episodes=6, num_envs=1 if truncates else 2))
    assert (summary["eval_return"], summary["eval_episodes"], summary["eval_cut_episodes"]) == (80, 6, 0)


def test_a_task_that_keeps_its_own_clock_is_not_cut():
    history = History(episodes=900, steps=9000, longest=700, times_longest=2)
    assert history.limit(episodes=20, training_steps=50_000) == (700, 10_000)
    history.times_longest = 1
    assert history.limit(episodes=500, training_steps=0) == (30, 10_000)


def test_random_play_is_cut_where_the_policy_was(little_overtime, capsys):
    summary = train(Args(env_id=f"{TOY}:Endless-v0", eval_frequency=10, eval_episodes=9))
    assert [summary[name] for name in ("eval_return", "random_return", "eval_episodes")] == [150, 150, 2]
    assert capsys.readouterr().out.count("no episode has ended") == 3


def test_twenty_episodes_on_sixteen_copies_are_twenty(monkeypatch):
    ends, step = [], Clock.step
    monkeypatch.setattr(Clock, "step", lambda env, action: ends.append((result := step(env, action))[2]) or result)
    train(Args(env_id=Clock, num_envs=16, total_timesteps=16, eval_episodes=20))
    assert sum(ends) == 3 * 20  # the policy's, random play's and a constant action's


def test_a_long_scoring_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(evaluator, "_SECONDS_BETWEEN_REPORTS", 0)
    train(Args())
    assert "2 of 4 episodes, 3 steps a copy" in capsys.readouterr().out


def test_random_play_has_the_evaluations_seeds_and_obeys_masks():
    summary = train(Args(env_id=Clock, eval_episodes=3, run_dir="run"))
    assert summary["random_return"] == summary["eval_return"] != round(summary["eval_return"])
    assert summary["eval_return_error"] == pytest.approx(1 / 3)
    assert train(Args(env_id="tests.tasks:Market-v0"))["random_episodes"] == 4  # which asserts that the stall is open


def test_a_simulator_that_breaks_in_random_play_costs_no_score(capsys):
    class Brittle(Clock):
        def step(self, action):
            assert action[0] == 1, "the solver broke"
            return super().step(action)

    with Run(Args(env_id=Brittle, run_dir="run", max_restarts=1)) as run:
        run.start()
        while run.running():
            run.step(np.ones(2, np.int64), np.zeros((2, 1)))
        with pytest.warns(UserWarning, match="failed in random play.*the solver broke"):
            run.finish(always_one)
    summary = json.loads(Path("run/summary.json").read_text())
    assert [summary[name] for name in ("eval_return", "random_return", "random_episodes")] == [3.5, None, 0]
    assert capsys.readouterr().out.splitlines()[-1].startswith("Final policy: return 3.5")


def noisy(mean, deviation=1.0, episodes=100, seed=0, success=np.nan):
    returns = np.random.default_rng(seed).normal(mean, deviation, episodes)
    return Score(returns, np.full(episodes, success))


def verdict(curve, final, random=None, training=None, stopped=False, seed=0):
    """`curve` holds the true levels at evenly spaced validations of 20 episodes, in a run of 1000 steps."""
    history = History(episodes=1000, recent_returns=[] if training is None else training.returns.tolist())
    for index, level in enumerate(curve, 1):
        history.add_validation(1000 * index // (len(curve) + 1), noisy(level, episodes=20, seed=[seed, index]))
    return Verdict(ppo.Args(num_envs=4), final, {"random": random or noisy(0, seed=[seed, 99])}, history, 1000, stopped)


@pytest.mark.parametrize(
    ("curve", "final", "more", "name", "cure"),
    [
        ([0] * 9, noisy(0), {}, "no_better_than_random", "`hybridrl check` finds faults"),
        ([-5] * 9, noisy(-5), {}, "no_better_than_random", "another script"),
        (range(1, 10), noisy(10), {}, "still_improving", "more --total-timesteps, such as 2000"),
        ([2, 6, 10, 10, 9, 7, 6, 5, 5], noisy(5), {}, "fell", "a lower learning rate"),
        ([5] * 9, noisy(5, success=0), {}, "rarely_succeeds", "(--gamma) nearer 1"),
        ([5] * 9, noisy(5), {"training": noisy(9)}, "sampling_did_better", "add --sample-actions"),
    ],
)
def test_each_finding_names_what_to_try(curve, final, more, name, cure):
    found = verdict(curve, final, **more)
    assert found.figures()["verdict"] == [name]
    assert cure in found.lines(1.0)
    assert found.lines(1.0).endswith("docs/troubleshooting.md has more on what to try.")


def test_two_findings_point_to_check_once():
    found = Verdict(ppo.Args(), noisy(0), {"random": noisy(0), "constant": noisy(9)}, History(), 1000, False)
    assert list(found.findings) == ["no_better_than_random", "worse_than_constant"]
    assert found.lines(1.0).count("`hybridrl check`") == 1


def test_sampling_is_named_where_it_matches_random_play_but_not_where_both_are_far_below():
    assert next(iter(verdict([], noisy(-50), noisy(-9), noisy(-12)).findings)) == "sampling_did_better"
    assert list(verdict([], noisy(-50), noisy(-9), noisy(-35)).findings) == ["no_better_than_random"]


@pytest.mark.parametrize(
    ("rare", "expected"),
    [
        ([-1e6] * 5, (5, 2**19)),
        ([-2000] * 3 + [-1e9] * 3, (6, 1024)),
        ([-64], (1, 64)),
        ([-63] * 5, None),  # under five powers of two beyond the usual 2
        ([1e6] * 5, None),
        ([-1e6] * 11, None),  # over one in a hundred is no rarity
    ],
)
def test_penalties_are_wild_if_rare_and_far_beyond_all_other_rewards(rare, expected):
    sizes = RewardSizes([])
    for reward in [*rare, 1e-9, *[0.0, -0.3, 2.0] * 500]:
        sizes.add(np.array([reward]))
    assert sizes.wild_penalties() == RewardSizes(sizes.to_data()).wild_penalties() == expected


class Faulty(gym.Env):
    """One reading spans six powers of ten, and each copy's tenth step costs a million."""

    observation_space, action_space, steps = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([10 ** self.np_random.uniform(-6, 0), self.np_random.uniform(0.5, 1)]), {}

    def step(self, action):
        self.steps += 1
        return self.reset()[0], -1e6 if self.steps == 10 else 1.0 + action, True, False, {}


def test_a_run_names_wild_penalties_also_once_it_is_resumed_and_counts_wide_readings(monkeypatch, capsys):
    summary = ppo.train(ppo.Args(env_id=Faulty, total_timesteps=1024, num_envs=8, eval_episodes=8, run_dir="run"))
    assert (summary["verdict"], summary["logarithmic_readings"]) == (["wild_penalties"], 1)
    assert "--eval-episodes 1280." in capsys.readouterr().out  # ten, at one in 128 steps
    monkeypatch.setattr(Faulty, "steps", 10)
    assert ppo.train(ppo.Args(resume="run", total_timesteps=2048))["verdict"] == ["wild_penalties"]
    assert "Training met 8 penalties of -524288 or worse" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("times", "found", "glitches"),
    [
        (2, ["wild_penalties", "no_better_than_random"], True),
        (99, ["wild_penalties"], False),
        (100, ["no_better_than_random"], False),
    ],
)
def test_wild_penalties_are_named_where_the_score_would_hold_under_ten(times, found, glitches):
    final = dataclasses.replace(noisy(0), steps=100)
    judged = Verdict(ppo.Args(), final, {"random": noisy(0)}, History(), 1000, False, wild=WildPenalties(times, 64.0))
    assert list(judged.findings) == found
    assert ("taken for glitches" in judged.lines(1.0)) == glitches


def test_a_good_run_raises_no_alarm():
    plateau = [1, 2, 3, *[4] * 30]
    runs = [verdict(plateau, noisy(4, seed=n), training=noisy(3.9, seed=[n, 98]), seed=n) for n in range(100)]
    assert [each.findings for each in runs if each.findings] == []
    assert not verdict(range(1, 10), noisy(10), stopped=True).findings


def test_a_small_gain_shows_through_luck_that_both_share():
    luck = noisy(0, deviation=100)
    assert not verdict([], Score(luck.returns + noisy(1, seed=1).returns, luck.successes), luck).findings


def test_a_task_that_needs_a_random_policy():
    settings = {"total_timesteps": 1024, "num_envs": 8, "num_steps": 16, "max_episode_steps": 30, "eval_episodes": 40}
    greedy = ppo.train(ppo.Args(env_id=Maze, run_dir="run", cuda=False, **settings))
    assert (greedy["eval_return"], greedy["verdict"][0]) == (-30, "sampling_did_better")
    sampled = ppo.train(ppo.Args(evaluate="run", sample_actions=True))
    assert sampled["eval_return"] == pytest.approx(-4, abs=2)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if script(name).Args.can_sample_actions])
def test_every_stochastic_script_draws_only_when_asked(name, monkeypatch):
    def varies(act):
        return len({str(act()) for _ in range(30)}) > 1

    def first_action(policy):
        getattr(policy, "reset", lambda: None)()
        return policy(observation, info)

    module, scored, finish = script(name), [], Run.finish
    monkeypatch.setattr(Run, "finish", lambda run, policy: scored.append((run.task, policy)) or finish(run, policy))
    module.train(parse_args(module.Args, [*tiny_flags(name), "--run-dir", "run", "--eval-episodes", "1"]))
    module.train(module.Args(evaluate="run", sample_actions=True))
    for sample, (task, policy) in zip((False, True), scored, strict=True):
        loaded = module.load_policy("run", sample=sample)
        observation, info = loaded.make_env().reset(seed=0)
        assert (
            varies(partial(first_action, loaded)) == varies(partial(first_action, task.user_policy(policy))) == sample
        )


def test_a_script_without_a_random_policy_refuses_to_sample():
    with pytest.raises(UsageError, match="--sample-actions needs a stochastic policy"):
        train(Args(sample_actions=True))


def test_scoring_a_finished_run_again_leaves_its_files_in_agreement():
    first = train(Args(env_id=Clock, run_dir="run"))
    assert train(Args(resume="run", eval_episodes=3))["eval_return"] != first["eval_return"]
    summary, config = (json.loads(Path("run", name).read_text()) for name in ("summary.json", "config.json"))
    assert summary["eval_episodes"] == config["eval_episodes"] == 4
    assert summary["eval_return"] == read_metrics("run")[-1]["eval/return"] == first["eval_return"]


def test_a_note_is_printed_after_the_first_lines_once_and_saved(capsys):
    with Run(Args(stop_return=7.5)) as run:
        run.note("gamma", np.float32(0.5), "episodes are short")
        run.start()
        run.note("gamma", 0.5, "episodes are short")
        assert run.finish(always_one)["gamma"] == 0.5
    first_lines, after = capsys.readouterr().out.split("gamma: 0.5 (episodes are short)")
    assert "stop early if a validation's return reaches 7.5" in first_lines
    assert "--stop-return None" in first_lines
    assert after.startswith("\nFinal policy")
