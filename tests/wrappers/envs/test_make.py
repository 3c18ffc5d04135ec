import sys

import gymnasium as gym
import pytest

from wrappers import UsageError
from wrappers.envs import make_env

SOURCE = """
import gymnasium as gym

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, size, fault=None):
        self.size = size
        if fault == "call":
            gym.spaces.Discrete(colour="red")
        if fault == "package":
            import a_simulator_nobody_has

gym.register("Mine-v0", entry_point=Mine)
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "my_env.py").write_text(SOURCE)
    (tmp_path / "my_broken_env.py").write_text("import a_simulator_nobody_has")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_env", None)
    gym.registry.pop("Mine-v0", None)


def test_a_module_in_the_current_folder_is_imported_and_gets_its_arguments():
    env = make_env("my_env:Mine-v0", size=4, max_episode_steps=7)
    assert (env.unwrapped.size, env.spec.max_episode_steps) == (4, 7)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("platform", {}, "registered as 'platform'.*Did you mean Platform-v0"),
        ("Platform-v9", {}, "Did you mean Platform-v0"),
        ("Zzzzz", {}, "'Zzzzz'. For one of your own.*my_module:MyEnv-v0"),
        ("", {}, "No environment is registered"),
        ("my_env:Yours-v0", {}, "my_env registers no 'Yours-v0'.*OldGym-v0"),
        ("my_env:mine", {}, "no class or function.*Did you mean Mine-v0.*classes are: Mine"),
        ("my_env:Platform-v0", {}, """no 'Platform-v0'.*OldGym-v0 --env-kwargs '{"env_id": "my_env:Platform-v0"}'"""),
        ("absent:Mine-v0", {}, "'absent'.*not found.*run from its folder"),
        ("absent.py:Mine", {}, "There is no file .*absent.py"),
        ("envs/my_env:Mine-v0", {}, "not a module name.*ends in .py"),
        ("builtins:dict", {}, "gives a dict. Name a subclass of gymnasium.Env"),
        ("__main__:Gone", {}, "defined by the program that started the run.*pass it again"),
        ("BreakoutNoFrameskip-v9", {}, "No environment is registered"),
        ("BrickoutNoFrameskip-v4", {}, "ALE/Brickout-v5 gets the standard Atari preprocessing"),
        ("my_env:Mine-v0", {}, "missing.*'size'.*--env-kwargs"),
        ("my_env:Mine-v0", {"size": 1, "sise": 2}, "unexpected.*'sise'.*--env-kwargs"),
        ("my_env:Mine-v0", {"size": 1, "env_id": 2}, "unexpected.*'env_id'"),
        ("HardMove-v0", {"actuators": 2}, "'actuators'"),
        ("my_env:Mine-v0", {"size": 1, "max_episode_steps": 0}, "max_episode_steps is 0.*above 0"),
        ("my_env:Mine-v0", {"size": 1, "max_episode_steps": "9"}, "max_episode_steps is '9'"),
        ("my_env:Mine-v0", {"size": 1, "fault": "package"}, "needs another package.*a_simulator_nobody_has"),
    ],
)
def test_a_mistake_in_the_id_or_its_arguments_is_explained(env_id, kwargs, message):
    with pytest.raises(UsageError, match=message):
        make_env(env_id, **kwargs)


def test_a_fault_in_the_users_own_code_keeps_its_traceback():
    with pytest.raises(TypeError, match="colour"):
        make_env("my_env:Mine-v0", size=1, fault="call")
    with pytest.raises(ModuleNotFoundError, match="a_simulator_nobody_has"):
        make_env("my_broken_env:Mine-v0")
