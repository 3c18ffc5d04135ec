"""What the canonical, flat and grid adapters all promise, single and vector."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, OneOf
from gymnasium.utils.env_checker import check_env
from gymnasium.vector.utils import iterate

from tests.wrappers.actions.support import Recorder, assert_same, box, random_space, started, sync
from wrappers import UsageError
from wrappers.actions import (
    ActionMaskInfo,
    CanonicalAction,
    FlatAction,
    GridAction,
    VectorCanonicalAction,
    VectorFlatAction,
    VectorGridAction,
)

ADAPTERS = {
    "canonical": (CanonicalAction, VectorCanonicalAction, {}),
    "independent": (CanonicalAction, VectorCanonicalAction, {"joint": False}),
    "flat": (FlatAction, VectorFlatAction, {}),
    "grid": (GridAction, VectorGridAction, {"bins": 2}),
}


@pytest.fixture(params=ADAPTERS)
def adapters(request):
    single, vector, settings = ADAPTERS[request.param]
    return functools.partial(single, **settings), functools.partial(vector, **settings)


def test_generated_spaces_get_valid_actions_alike_from_both_forms(adapters):
    single, vector = adapters
    for seed in range(60):
        space = random_space(seed)
        env, copies = single(Recorder(space)), [Recorder(space) for _ in range(3)]
        envs = started(vector(sync(*copies)))
        assert envs.single_action_space == env.action_space
        envs.action_space.seed(seed)
        batch = envs.action_space.sample()
        assert envs.actions(batch) in envs.env.action_space
        envs.step(batch)
        back = envs.reverse_actions(envs.actions(batch))
        assert back in envs.action_space
        rows = zip(copies, iterate(envs.action_space, batch), iterate(envs.action_space, back), strict=True)
        for copy, outer, outer_back in rows:
            action = env.action(outer)
            assert action in space
            assert_same(copy.sent[0], action)
            assert env.reverse_action(action) in env.action_space
            assert_same(env.action(env.reverse_action(action)), action, atol=1e-5)
            assert_same(env.action(outer_back), action, atol=1e-5)


def test_worker_processes_get_the_same_actions(adapters):
    space = Dict(move=OneOf([box(0, 5, 2), Discrete(1)]), gear=Discrete(3, start=-1), lights=MultiBinary(2))
    single, vector = adapters
    envs = started(vector(gym.vector.AsyncVectorEnv([lambda: Recorder(space)] * 2)))
    envs.action_space.seed(0)
    batch = envs.action_space.sample()
    envs.step(batch)
    sent = envs.unwrapped.get_attr("sent")
    envs.close()
    for (action,), outer in zip(sent, iterate(envs.action_space, batch), strict=True):
        assert_same(action, single(Recorder(space)).action(outer))


@pytest.mark.parametrize("space", [Discrete(3, start=-1), box(2, 4, 2)])
def test_plain_spaces_are_layouts_too(adapters, space):
    single, vector = adapters
    env, envs = single(Recorder(space)), vector(sync(Recorder(space)))
    assert env.action(env.action_space.sample()) in space
    assert envs.actions(envs.action_space.sample()) in envs.env.action_space


@pytest.mark.parametrize(
    ("wrapper", "settings"),
    [(CanonicalAction, {"joint": False}), (FlatAction, {}), (GridAction, {"bins": 3}), (ActionMaskInfo, {})],
)
def test_the_spec_rebuilds_the_wrapper(wrapper, settings):
    env = wrapper(gym.make("Platform-v0"), ownership={"2": ["action[1]"]}, **settings)
    rebuilt = gym.make(EnvSpec.from_json(env.spec.to_json()))
    assert type(rebuilt) is wrapper
    assert rebuilt.action_space == env.action_space
    assert rebuilt.layout.slots.tolist() == [[-1, -1, -1], [-1, -1, -1], [0, 1, 2]]


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
def test_passes_the_gymnasium_checker(adapters):
    check_env(adapters[0](gym.make("Goal-v0")), skip_render_check=True)


@pytest.mark.parametrize("env_id", ["Platform-v0", "Goal-v0", "CatchPoint-v0"])
def test_compact_actions_give_the_same_episodes(adapters, env_id):
    native = adapters[1](gym.make_vec(env_id, num_envs=4))
    standard = adapters[1](gym.make_vec(env_id, num_envs=4, vectorization_mode="sync"))
    assert_same(native.reset(seed=1)[0], standard.reset(seed=1)[0])
    native.action_space.seed(1)
    for _ in range(10):
        batch = native.action_space.sample()
        assert_same(native.step(batch)[:4], standard.step(batch)[:4])
    back = [envs.reverse_actions(envs.actions(batch)) for envs in (native, standard)]
    assert_same(*back)


@pytest.mark.parametrize(
    "between",
    [lambda envs: envs, gym.wrappers.vector.RecordEpisodeStatistics, gym.wrappers.vector.NormalizeObservation],
)
def test_native_environments_get_compact_actions(adapters, between):
    envs = started(adapters[1](between(gym.make_vec("HardMove-v0", num_envs=5, n_actuators=10))))
    batch = envs.action_space.sample()
    choices, parameters = envs.actions(batch)
    assert (choices.shape, parameters.shape) == ((5,), (5, 1))
    envs.step(batch)
    assert "action_space" not in vars(envs.unwrapped)
    assert "compact_actions" not in envs.metadata


class AlwaysHop(gym.vector.VectorWrapper):
    def step(self, actions):
        return self.env.step((np.ones_like(actions[0]), actions[1]))


def test_a_wrapper_that_may_change_actions_gets_the_standard_form():
    envs = started(VectorCanonicalAction(AlwaysHop(gym.make_vec("Platform-v0", num_envs=2))))
    batch = np.array([0, 2]), np.array([[1.0], [0.0]])
    assert [part.tolist() for part in envs.actions(batch)[1]] == [[[30], [0]], [[0], [0]], [[0], [215]]]
    assert (envs.step(batch)[4]["steps"] > 20).all()  # a run lasts 20 ticks and a hop longer


def test_a_declared_ownership_gets_the_standard_form():
    envs = VectorCanonicalAction(gym.make_vec("Platform-v0", num_envs=1), ownership={})
    assert [part.item() for part in envs.actions(([1], [[1.0, 0.0, -1.0]]))[1]] == [30, 360, 0]


def test_only_a_joint_choice_is_limited():
    space = Dict(jobs=MultiDiscrete([10] * 6), rate=box(0, 1))
    for build in CanonicalAction, GridAction, lambda env: VectorCanonicalAction(sync(env)):
        with pytest.raises(UsageError, match=r"jobs\[0\] \(10\).* 1,000,000 joint choices, and the limit is 65,536"):
            build(Recorder(space))
    assert CanonicalAction(Recorder(space), joint=False).action_space[0] == MultiDiscrete([10] * 6)
    assert FlatAction(Recorder(space)).action_space.shape == (61,)


def test_refuses_a_batch_of_the_wrong_size(adapters):
    envs, other = (adapters[1](gym.make_vec("Platform-v0", num_envs=size)) for size in (2, 3))
    with pytest.raises(UsageError, match=r"shape \(2,"):
        envs.actions(other.action_space.sample())
