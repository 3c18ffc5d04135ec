"""`--limit`, with a policy that answers any price at once, so that only the shared part is tried."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from tests.wrappers.training import toy
from wrappers import UsageError
from wrappers.training import Limits, Run, Step, load_run, parse_args, read_metrics
from wrappers.training.accelerate.python_state import PythonState
from wrappers.training.run.checks import Checks, best_of
from wrappers.training.run.evaluation import Score
from wrappers.training.run.history import History
from wrappers.training.run.verdict import Verdict


@dataclass(kw_only=True)
class Args(toy.Args):
    takes_limits = True


class Kiln(gym.Env):
    """One step. Each of two heats h in [0, 1] pays h, and costs `unit` × h² plus `idle`: of `cost`, and of `smoke`."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (2,))

    def __init__(self, unit=1.0, idle=0.0, six=False, says=False):
        self.unit, self.idle, self.six, self.says = unit, idle, six, says

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, heat):
        cost, smoke = self.unit * heat.astype(float) ** 2 + self.idle
        if self.six:
            return np.ones(1, np.float32), float(heat.sum()), cost, True, False, {"smoke": smoke}
        cost = cost if self.says is False else self.says
        return np.ones(1, np.float32), float(heat.sum()), True, False, {"cost": cost, "smoke": smoke}


class Stoker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = torch.nn.Buffer(torch.ones(2))

    def forward(self, observation):
        return torch.zeros(len(observation), dtype=torch.int64), (2 * self.heat - 1).expand(len(observation), 2)


def train(after_step=lambda run, agent: None, **settings):
    new = {"env_id": Kiln, "total_timesteps": 200, "num_envs": 1, "validation_episodes": 2, "log_frequency": 100}
    with Run(args := Args(**({} if {"resume", "evaluate"} & settings.keys() else new) | settings)) as run:
        run.start(agent=(agent := Stoker()))
        while run.running():
            run.step(*run.envs.random_actions())
            prices = [run.limits.prices().get(key, 0) * args.env_kwargs.get("unit", 1) for key in ("cost", "smoke")]
            agent.heat.copy_(0.5 / torch.tensor(prices).clamp(min=0.5))  # which maximises h − price × h²
            after_step(run, agent)
            run.validate(agent)
        return run.finish(agent)


@pytest.mark.parametrize("kwargs", [{"six": True}, {"unit": 1e6}, {"unit": 1e-6}, {"idle": 100}, {"idle": -5}])
def test_two_limits_are_just_kept_in_any_unit(kwargs):
    unit, idle = kwargs.get("unit", 1), kwargs.get("idle", 0)
    limit = {"cost": 0.25 * unit + idle, "smoke": 0.09 * unit + idle}
    summary = train(limit=limit, env_kwargs=kwargs, total_timesteps=400)
    assert all(summary[f"eval_{key}_sum"] <= most for key, most in limit.items())
    assert summary["eval_return"] == pytest.approx(0.5 + 0.3, rel=0.03)
    assert (summary["limit_excess"], summary["eval_cost_share_over"], summary["verdict"]) == (0, 0, [])


def test_a_limit_that_does_not_bind_costs_nothing():
    assert train(limit={"cost": 2})["eval_return"] == 2


def test_copies_that_are_shared_serve_for_the_checks_too():
    assert train(limit={"cost": 0.25}, share_envs=True, eval_frequency=0)["eval_cost_sum"] == pytest.approx(
        0.24, abs=0.01
    )


def test_a_limit_that_cannot_be_kept_is_said_with_the_nearest_cost(capsys):
    summary = train(limit={"cost": 0.5}, env_kwargs={"idle": 1})
    assert (summary["verdict"][0], summary["limit_excess"]) == ("over_limit", pytest.approx(1, abs=0.01))
    assert "over its limit: cost is 1 ± 0 against 0.5" in capsys.readouterr().out


def spoil_the_end(run, agent):
    if run.global_step > 150:
        agent.heat.fill_(1)


def test_a_last_policy_over_the_limit_gives_way_to_an_earlier_one_also_on_disk():
    summary = train(spoil_the_end, limit={"cost": 0.25}, run_dir="run", keep_best=True, eval_frequency=20)
    assert summary["delivered_step"] <= 150
    assert summary["best_validation_step"] <= 150
    assert summary["eval_cost_sum"] == pytest.approx(0.24, abs=0.01)
    assert load_run("run", Args)[2]["agent"]["heat"][0] == pytest.approx(0.5, abs=0.02)
    assert train(evaluate="run")["verdict"] == []
    assert train(evaluate="run", limit={"cost": 0.1})["verdict"] == ["over_limit"]


def test_a_run_that_is_killed_as_it_chooses_does_so_when_resumed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Checks, "choose", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(spoil_the_end, limit={"cost": 0.25}, run_dir="run")
    assert train(resume="run")["eval_cost_sum"] == pytest.approx(0.24, abs=0.01)


def test_a_resumed_run_keeps_its_prices():
    train(limit={"cost": 0.25}, run_dir="run")
    prices = []
    train(lambda run, _: prices.append(run.limits.prices()["cost"]), resume="run", total_timesteps=202)
    assert prices[0] == pytest.approx(1, rel=0.02)


def test_a_return_over_the_limit_does_not_stop_the_run():
    summary = train(limit={"cost": 0.25}, stop_return=1.0, eval_frequency=1, run_dir="run")
    assert read_metrics("run")[0]["eval/return"] == 2
    assert 1 < summary["global_step"] < 200
    assert summary["eval_cost_sum"] <= 0.25


def scored(earned, cost):
    """The cost has a standard error of about 0.1."""
    return Score(np.full(100, earned), np.zeros(100), logged={"cost_sum": cost + np.resize([-1.0, 1.0], 100)})


def test_a_validation_that_is_within_the_limit_by_luck_ranks_below_a_sure_one():
    assert scored(2.0, 4.9).rank({"cost": 5}) < scored(1.0, 4.7).rank({"cost": 5}) == (0, 1)


@pytest.mark.parametrize(
    ("costs", "best"), [([4.7, 4.85], 0), ([4.85, 4.9], 1), ([4.85, 4.99], 0), ([4.99, 5.01], 0), ([5.1, 5.11], 0)]
)
def test_a_higher_return_is_delivered_if_neither_is_sure_and_their_costs_differ_by_luck(costs, best):
    assert best_of({earned: scored(earned, cost) for earned, cost in enumerate(costs)}, {"cost": 5}) == best


def test_a_doubtful_excess_raises_a_price_slowly_once_it_drowns_the_rewards():
    def rise(cost_size, totals):
        limits, nothing = Limits({"cost": 1}, torch.device("cpu")), np.zeros(2)
        for size in 1, cost_size:
            before = limits.prices()["cost"]
            limits.observe(Step(*[nothing] * 3, np.arange(2), *[nothing] * 4, info={"cost": np.array([0, size])}), 0.6)
            limits.steer(Score(nothing, nothing, logged={"cost_sum": np.array(totals)}), 0.6, 100)
        return np.log(limits.prices()["cost"] / before)

    assert 0 < rise(1000, [0, 9]) < 0.01 * rise(1, [0, 9])
    assert rise(1000, [9, 9]) == rise(1, [9, 9]) > 0


def test_an_extended_run_does_not_end_below_what_it_had_delivered():
    first = train(limit={"cost": 0.25}, run_dir="run")
    assert train(spoil_the_end, resume="run", total_timesteps=220)["eval_return"] == first["eval_return"]


def test_a_limit_that_doing_nothing_keeps_is_not_called_impossible(capsys):
    assert train(lambda _, agent: agent.heat.fill_(1), limit={"cost": 0.25})["verdict"] == ["over_limit"]
    assert "It can be kept" in capsys.readouterr().out


def test_a_batch_may_give_its_cost_as_a_sixth_value():
    class Kilns(gym.vector.SyncVectorEnv):
        def step(self, heats):
            observation, reward, *ends, info = super().step(heats)
            return observation, reward, reward / 4, *ends, info

    summary = train(env_id=lambda: Kilns([Kiln], autoreset_mode="SameStep"), limit={"cost": 9}, total_timesteps=4)
    assert summary["eval_cost_sum"] == summary["eval_return"] / 4 > 0


def test_the_floor_is_delivered_only_if_it_does_better():
    def rise_and_fall(last):
        def after_step(run, agent):
            agent.heat.fill_(0.5 if run.global_step < 100 else last)
            if run.global_step == 50:
                run.keep_as_floor()

        return after_step

    assert [train(rise_and_fall(last))["eval_return"] for last in (0.25, 0.75)] == [1, 1.5]


def test_the_charged_reward_by_hand():
    limits, nothing = Limits({"cost": 1}, torch.device("cpu")), np.zeros(2)
    step = Step(*[nothing] * 3, np.array([0.0, 6.0]), *[nothing] * 4, info={"cost": np.array([np.nan, 2.0])})
    limits.observe(step, 0)
    limits.steer(Score(nothing, nothing, steps=18, logged={"cost_sum": np.array([9.0, 9.0])}), 0, 100)
    multiplier = np.exp(-1 + 0.25 + 0.5)  # after an error of 1
    unit = 3 / 2**0.5  # rewards deviate by 3, and costs by 1 with half of them 0
    expected = [0, (6 - unit * multiplier * 2) / (1 + multiplier)]
    assert limits.charge(step).reward == pytest.approx(expected)
    assert limits.weigh(torch.tensor(step.reward), torch.tensor(limits.costs(step))).tolist() == pytest.approx(expected)


def test_an_update_that_weighs_costs_stays_compiled_as_the_prices_move():
    limits, ones = Limits({"cost": 1}, torch.device("cpu")), np.ones(2)
    state = PythonState(limits.weigh)
    limits.observe(Step(*[ones] * 8, info={"cost": ones}), 0)
    limits.steer(Score(ones, ones, steps=2, logged={"cost_sum": 9 * ones}), 0, 100)
    assert limits.prices()["cost"] > 0
    assert state.change() is None


@pytest.mark.parametrize(("mean", "checked", "over"), [(5.1, 4.8, False), (5.1, 5.0, True), (5.4, 4.8, True)])
def test_a_small_excess_is_luck_only_if_more_episodes_say_so(mean, checked, over):
    final = scored(0.0, mean)
    verdict = Verdict(Args(limit={"cost": 5}), final, {}, History(checked={"cost": [checked, 900]}), 1000, False)
    assert (list(verdict.findings), "within the error" in verdict.lines(0)) == (["over_limit"] * over, not over)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limit": {"wear": 1}}, "--limit: 'wear' did not come .* cost, smoke"),
        ({"limit": {"cost": "low"}}, "not a finite number"),
        ({"limit": {"cost": 1}, "env_kwargs": {"says": "much"}}, "gave 'much' as its cost"),
        ({"limit": {"cost": 1}, "env_kwargs": {"says": np.nan}}, "NaN or infinite"),
        ({"limit": {"cost": 1}, "env_kwargs": {"says": None}}, "'cost' did not come"),
        ({"limit": {"cost": 1}, "eval_env_kwargs": {"says": None}}, "With --eval-env-kwargs.*'cost' did not come"),
        ({"limit": {"cost": 1}, "eval_env_kwargs": {"says": np.nan}}, "With --eval-env-kwargs.*NaN or infinite"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(UsageError, match=message):
        train(**settings)


def test_another_script_names_those_that_can():
    with pytest.raises(UsageError, match=r"ppo\.py, ppo_units\.py or sac\.py"):
        Run(parse_args(toy.Args, ["--limit", "cost=5", "smoke=0"]))


def test_the_hold_eases_returns_after_a_fall_and_ends_with_a_win():
    @dataclass(kw_only=True)
    class Taught(Args):
        teacher: str | None = None

    holds, heats = [], [0.5, 0.5, 0.4, 0.5, 0.6, 0.1]
    with Run(Taught(env_id=Kiln, teacher=lambda _: np.float32([0.5, 0.5]), total_timesteps=200, num_envs=1)) as run:
        run.start(agent=(agent := Stoker()))
        for heat in heats:
            agent.heat.fill_(heat)
            for _ in range(20):
                run.step(*run.envs.random_actions())
                run.validate(agent)
            holds.append(run.hold)
    assert holds == pytest.approx([0.3, 0.09, 1, 0.3, 0, 0])


@pytest.mark.parametrize(("cost", "found"), [(5.1, ["worse_than_baseline"]), (5.4, [])])
def test_a_better_rule_is_passed_over_only_if_it_is_surely_over_the_limit(cost, found):
    final, rule = scored(1.0, 4.0), scored(2.0, cost)
    assert list(Verdict(Args(limit={"cost": 5}), final, {"baseline": rule}, History(), 1000, False).findings) == found
