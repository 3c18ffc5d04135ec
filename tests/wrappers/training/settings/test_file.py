"""--settings FILE."""

import json
from pathlib import Path

import pytest

from algos import ppo
from tests.wrappers.training.toy import Args, load_policy, train
from wrappers import UsageError
from wrappers.training import parse_args


def test_a_file_wins_over_the_preset_and_flags_win_over_the_file():
    content = {"env_id": "Goal-v0", "--num-envs": 8, "seed": 3, "env_kwargs": {"a": 1, "b": 1}, "stop_return": 1}
    Path("mine.json").write_text(json.dumps(content))
    args = parse_args(Args, ["--seed", "1", "--settings", "mine.json", "--env-kwargs", "b=2", "--stop-return", "None"])
    assert (args.learning_rate, args.num_envs, args.seed, args.env_kwargs) == (0.5, 8, 1, {"a": 1, "b": 2})
    assert args == Args(settings=Path("mine.json"), seed=1, env_kwargs={"b": 2}, stop_return=None)


def test_derived_defaults_follow_the_files_budget_and_a_flags():
    Path("mine.json").write_text('{"total_timesteps": 1e5, "log_frequency": 7}')
    for flags, total in ([], 10**5), (["--total-timesteps", "3e5"], 3 * 10**5):
        found = parse_args(ppo.Args, ["--settings", "mine.json", *flags])
        assert found == ppo.Args(total_timesteps=total, log_frequency=7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_as_editors_save_it(encoding):
    Path("mine.json").write_bytes('\r\n{\r\n\t"exp_name": "Öl"\r\n}\r\n\r\n'.encode(encoding))
    assert Args(settings="mine.json") == Args(exp_name="Öl")


def test_a_run_does_not_need_the_file_again_and_its_config_serves_as_one():
    Path("mine.json").write_text('{"learning_rate": 0.3}')
    train(Args(settings="mine.json", run_dir="run"))
    Path("mine.json").unlink()
    assert train(Args(resume="run", total_timesteps=50))["global_step"] == 50
    assert load_policy("run").task.observation_size == 1
    assert Args(settings="run/config.json") == Args(learning_rate=0.3, total_timesteps=50)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"learning_rat": 1}', "Did you mean learning_rate"),
        (b'{"learning_rate": "0,1"}', "In mine.json: --learning-rate must be a number"),
        (b'{"env_id": 5}', "--env-id must be text"),
        (b'{"seed": 1,\n}', "line 2.*no comma after the last"),
        (b'{"seed": 1, "seed": 2}', "seed twice"),
        (b'{"num_envs": 1, "num-envs": 2}', "num_envs twice"),
        (b'{"exp_name": "\xd6l"}', "Save it as UTF-8"),
        (b'{"algorithm": "ppo"}', "for ppo, not for toy"),
        (b'{"resume": "run"}', "Give that as a flag"),
        (b"[1]", "JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(content, message):
    Path("mine.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        parse_args(Args, ["--settings", "mine.json"])
