"""PettingZoo's parallel environments."""

import functools
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import check_env
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.test import parallel_api_test
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from tests.scripts import script, skip_pictures, tiny_flags
from tests.wrappers.envs.teams import Shifts, Unlike
from tests.wrappers.training.toy import Args, load_policy, train
from wrappers import UsageError
from wrappers.commands import check
from wrappers.commands.export import export
from wrappers.envs import TeamEnv, make_env
from wrappers.training import gamma_for, load_agent, parse_args

HERE = "tests.wrappers.envs.teams"


def trained(name, env_id, *flags):
    module, argv = script(name), tiny_flags(name)
    if "--env-kwargs" in argv:
        del argv[argv.index("--env-kwargs") : argv.index("--env-kwargs") + 2]
    return module.train(parse_args(module.Args, [*argv, "--env-id", env_id, "--run-dir", "run", *flags]))


def play(policy, env):
    """The agents' mean return, in PettingZoo's own loop."""
    (observations, infos), total = env.reset(seed=0), 0.0
    while env.agents:
        observations, rewards, _, _, infos = env.step(policy({a: observations[a] for a in env.agents}, infos))
        total += sum(rewards.values())
    return total / len(env.possible_agents)


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    skip_pictures(monkeypatch)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("masks", [None, "info"])
def test_the_team_of_these_tests_passes_pettingzoos_own(masks):
    parallel_api_test(Shifts(masks))


@pytest.mark.filterwarnings("ignore:.*(WARN|precision)")
@pytest.mark.parametrize(
    "build",
    [
        functools.partial(Shifts, None),
        simple_spread_v4.parallel_env,
        functools.partial(simple_speaker_listener_v4.parallel_env, continuous_actions=True),
    ],
)
def test_the_adapter_passes_gymnasiums_checker(build):
    check_env(TeamEnv(build()), skip_render_check=True)


@pytest.mark.parametrize("masks", ["info", "observation"])
@pytest.mark.parametrize(("ending", "ends"), [("truncated", (False, True)), ("terminated", (True, False))])
def test_agents_join_and_leave(masks, ending, ends):
    env = make_env(Shifts, masks=masks, ending=ending)
    observation, info = env.reset(seed=0)
    assert [row.tolist() for row in info["action_mask"]] == [[0, 1, 1], [1, 0, 1], [1, 0, 0]]
    assert info["wage"] == 1.5
    presence, rewards = [], []
    for tools in (2, 2, 2), (2, 1, 1), (2, 1, 2), (0, 2, 1):
        assert observation in env.observation_space
        presence.append([part["present"][0] for part in observation])
        observation, reward, *flags, info = env.step([{"tool": tool, "force": [1]} for tool in tools])
        rewards.append(reward)
        assert tuple(flags) == (ends if len(rewards) == 4 else (False, False))
    assert presence == [[1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 1, 1]]
    assert rewards == [4 / 3, 4 / 3, 1, 1]
    last = [part["own"] if masks == "info" else part["own"]["observation"] for part in observation]
    np.testing.assert_array_equal(last, np.array([[0, 0], [5, 2], [5, 3]]) * (ending == "truncated"))


@pytest.mark.parametrize("name", ["simple_spread_v4", "simple_spread-v4", "mpe/simple_spread-v4"])
def test_an_id_in_pettingzoos_registry_is_a_name(name):
    assert make_env(f"mpe2:{name}", N=2).agents == ["agent_0", "agent_1"]


def test_a_mask_of_zeros_leaves_the_first_value():
    team = Shifts("observation")
    team.mask = lambda agent: np.zeros(3, np.int8)
    assert [row.tolist() for row in TeamEnv(team).reset()[1]["action_mask"]] == [[1, 0, 0]] * 3


@pytest.mark.parametrize("kwargs", [{}, {"masks": "observation"}, {"agents": [7, 0, 1]}, {"agents": [(0, 1), (1, 0)]}])
def test_the_loaded_policy_takes_and_gives_pettingzoos_dicts(kwargs):
    summary = train(Args(env_id=functools.partial(Shifts, **kwargs), run_dir="run", log_info=["wage"]))
    policy = load_policy("run")
    assert play(policy, Shifts(**kwargs)) == pytest.approx(summary["eval_return"])
    assert policy.trusted(*Shifts(**kwargs).reset())
    assert "is one of the agents" in policy.doubt({"nobody": np.zeros(2)})
    assert len(policy(*policy.make_env().reset())) == len(Shifts(**kwargs).possible_agents)


def test_a_policy_that_was_trained_with_masks_asks_for_them():
    train(Args(env_id=Shifts, run_dir="run"))
    with pytest.raises(UsageError, match=r"policy\(observation, info\)"):
        load_policy("run")(Shifts().reset()[0])


def test_like_agents_are_units_whose_number_may_change(capsys):
    summary = trained("ppo_units", f"{HERE}:Shifts")
    assert "Units: 3 alike" in (said := capsys.readouterr().out)
    assert "Team: early, day, late. One policy sees them all" in said
    load = script("ppo_units").load_policy
    assert play(pickle.loads(pickle.dumps(load("run"))), Shifts()) == pytest.approx(summary["eval_return"])
    assert play(load("run", Shifts(agents="abcde")), Shifts(agents="abcde")) > 0


def test_only_a_teams_agents_have_weights_of_their_own_and_a_horizon_as_short_as_its_episodes(monkeypatch):
    module, gammas = script("ppo_units"), []
    monkeypatch.setattr(module, "gamma_for", lambda *given: gammas.append(gamma_for(*given)) or gammas[-1])
    trained("ppo_units", "mpe2:simple_spread_v4", "--max-episode-steps", "25")
    assert [gammas[0], gammas[-1]] == [0.99, 1 - 1 / 25]  # no episode has ended in the first rollout
    roles = load_agent("run", module.Args, module.Agent).critic.roles
    assert roles.shape[0] == 3
    assert not roles[0].allclose(roles[1])

    module.train(parse_args(module.Args, [*tiny_flags("ppo_units"), "--run-dir", "units"]))
    assert gammas[-1] == 0.99
    assert load_agent("units", module.Args, module.Agent).critic.roles is None


def test_unlike_agents_go_to_ppo_with_their_own_masks_and_bounds():
    with pytest.raises(UsageError, match=r"unlike action spaces.*Use algos/ppo\.py"):
        trained("ppo_units", f"{HERE}:Unlike")
    with pytest.raises(UsageError, match="unlike observation spaces"):
        trained("ppo_units", "mpe2:simple_tag_v4")
    assert trained("ppo", f"{HERE}:Unlike", "--baseline", f"{__name__}:lift")["baseline_return"] == 2
    assert play(script("ppo").load_policy("run"), Unlike()) == 2


def lift(observations, info):
    assert info["crane"]["action_mask"].tolist() == [0, 1, 0, 0, 1]
    return {"crane": np.array([1, 2]), "winch": info["winch"]["action_bounds"]["action"][1]}


def best_tool(observations, info):
    return {agent: {"tool": np.flatnonzero(info[agent]["action_mask"])[-1], "force": [1]} for agent in observations}


def test_a_rule_takes_and_gives_the_dicts_too():
    assert train(Args(env_id=Shifts, baseline=best_tool, run_dir="run"))["baseline_return"] == pytest.approx(16 / 3)
    with pytest.raises(UsageError, match="an action for each agent that it is shown"):
        train(Args(env_id=Shifts, baseline=lambda observations: {}))


def test_a_real_team_trains_resumes_and_is_wrapped():
    def shorter(team):
        team.unwrapped.max_cycles = 2
        return team

    wrappers = [shorter, "gymnasium.wrappers:ClipReward", "min_reward=1"]
    train(Args(env_id="mpe2.simple_spread_v4:parallel_env", env_wrappers=wrappers, run_dir="run"))
    assert train(Args(resume="run", total_timesteps=50, vectorization="async"))["eval_return"] == 2
    assert play(load_policy("run"), simple_spread_v4.parallel_env(max_cycles=2)) < 0


@pytest.mark.slow
def test_check_and_export_take_a_team(capsys):
    check.main([f"{HERE}:Shifts", "--seconds", "0.1"])
    assert "ppo_units" in capsys.readouterr().out
    trained("ppo_units", f"{HERE}:Shifts")
    assert export(Path("run"), Path("policy.onnx"))[1].differing == 0


class Growing(Shifts):
    def __init__(self, kind):
        super().__init__(None)
        self.time, usual = 0, getattr(self, kind)
        setattr(self, kind, lambda agent: Discrete(9) if (agent, self.time) == ("day", 3) else usual(agent))


class Tied(Unlike):
    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed, options)
        return observations, infos | {"crane": {"action_mask": np.array([1, 0, 0, 0, 1, 0])}}


def altered(**attributes):
    return lambda: vars(team := Shifts()).update(attributes) or team


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (simple_spread_v4.env, r"simple_spread_v4 is turn-based.*parallel_env"),
        (lambda: turn_based_aec_to_parallel(simple_spread_v4.env()), "simple_spread_v4 is turn-based"),
        ("pettingzoo:classic/tictactoe-v3", "tictactoe_v3 is turn-based"),
        (lambda: Growing("action_space"), r"action space of day has changed from Dict.* to Discrete\(9\).*mask"),
        (lambda: Growing("observation_space"), "observation space of day has changed.*Declare one"),
        (altered(possible_agents=[]), "shifts_v0 has no possible_agents"),
        (altered(observation_space={"day": Box(0, 1)}), "has no spaces for early.*methods"),
        (altered(observe=lambda agents: ({}, {})), "early, day must act, but .* has no observation"),
        (altered(step=lambda actions: ({}, {}, {}, {})), "step returned .* dicts by agent"),
        (Tied, "action mask of crane forbids combinations.*one Discrete"),
        (altered(mask=lambda agent: np.ones(4, np.int8)), "action mask of early"),
    ],
)
def test_a_bad_team_is_refused_with_its_cure(factory, message):
    with pytest.raises(UsageError, match=message):
        train(Args(env_id=factory))
