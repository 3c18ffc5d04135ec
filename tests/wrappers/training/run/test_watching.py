"""--log-info, --keep-best, --tensorboard, a caller that watches, and --evaluate in another environment."""

import csv
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.tasks import Counter
from tests.wrappers.training.toy import Args, train
from wrappers import UsageError
from wrappers.training import load_run, on_validation, read_metrics


class Meter(Counter):
    """Three steps, which use 1, 2 and 6 of energy. Only the last has a bill. Each pays `Meter.pay`."""

    pay = 1.0

    def step(self, action):
        observation, *_ = super().step(action)
        count = int(observation[0])
        info = {"energy": np.array([[1, 2, 6][count - 1]]), "note": "text"} | ({"bill": 7} if count == 3 else {})
        return observation, Meter.pay, count == 3, False, info


gym.register("Meter-v0", Meter, disable_env_checker=True)
LOGGED = {"energy_sum": 9, "energy_mean": 3, "energy_last": 6, "bill_sum": 7, "bill_mean": 7, "bill_last": 7}


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_info_is_logged_for_training_validation_and_each_episode_of_the_evaluation(vectorization):
    settings = {"vectorization": vectorization, "eval_frequency": 20, "validation_episodes": 3, "eval_episodes": 3}
    summary = train(Args(env_id="Meter-v0", log_info=["energy", "bill"], run_dir="run", **settings))
    assert {name: summary[f"eval_{name}"] for name in LOGGED} == LOGGED
    validated = read_metrics("run")[1]
    assert [{name: validated[f"{kind}/{name}"] for name in LOGGED} for kind in ("charts", "eval")] == [LOGGED] * 2
    expected = {"return": "3.0", "success": "nan", "length": "3", "cut": "False"}
    assert table("run/evaluation.csv") == [expected | {name: f"{value}.0" for name, value in LOGGED.items()}] * 3


def test_a_compiled_batch_logs_what_single_copies_do():
    summary = train(Args(env_id="Goal-v0", log_info=["is_success", "steps"], eval_episodes=20, run_dir="run"))
    assert summary["eval_is_success_last"] == summary["eval_success"]
    assert all(float(row["steps_sum"]) >= int(row["length"]) > 0 for row in table("run/evaluation.csv"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log_info": ["enrgy"]}, "'enrgy' did not come in .* had: bill, energy, note"),
        ({"log_info": ["note"]}, "'text' as its note. Make that one number"),
        ({"keep_best": True, "eval_frequency": 0}, "--keep-best needs validations"),
        ({"tensorboard": True}, r'pip install "\.\[tensorboard\]"'),
    ],
)
def test_what_cannot_be_watched_is_refused_before_the_run_starts(settings, message, monkeypatch, disk):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UsageError, match=message):
        train(Args(env_id="Meter-v0", **settings))
    assert disk() == {}


def test_the_best_validations_policy_is_kept_also_across_a_resume(monkeypatch):
    weights = {}

    def peak_at_20(run):
        monkeypatch.setattr(Meter, "pay", -abs(run.global_step - 20.0))
        weights[run.global_step] = run._checkpoints._parts["agent"].head.weight.detach().clone()

    summary = train(Args(env_id="Meter-v0", keep_best=True, eval_frequency=10, run_dir="run"), peak_at_20)
    assert (summary["eval_return"], summary["best_validation_return"]) == (-60, 0)
    assert train(Args(resume="run", total_timesteps=80), peak_at_20)["best_validation_step"] == 20
    assert torch.equal(load_run("run/best", Args)[2]["agent"]["head.weight"], weights[20])
    assert train(Args(evaluate="run/best"))["global_step"] == 20


def test_a_run_without_a_validation_says_that_no_best_policy_was_kept(capsys):
    train(Args(env_id="Meter-v0", keep_best=True, eval_frequency=9, total_timesteps=10, num_envs=2, run_dir="run"))
    assert "--keep-best kept nothing" in capsys.readouterr().out


def test_a_caller_gets_each_validation_and_can_stop_a_run_that_can_then_be_resumed():
    seen = []
    with on_validation(lambda each: seen.append((each.global_step, each.mean_return)) or len(seen) == 2):
        assert train(Args(env_id="Meter-v0", eval_frequency=10, run_dir="run"))["global_step"] == 20
    assert train(Args(resume="run"))["global_step"] == 40
    assert seen == [(10, 3), (20, 3)]


def test_tensorboard_reads_back_the_metrics_of_a_resumed_run():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def fail_at_36(run):
        if run.global_step == 36:
            raise RuntimeError

    with pytest.raises(RuntimeError):  # with rows that are newer than its checkpoint
        train(Args(tensorboard=True, run_dir="run", checkpoint_seconds=1e6), fail_at_36)
    train(Args(resume="run"))
    events, rows = EventAccumulator("run").Reload(), read_metrics("run")
    assert set(events.Tags()["scalars"]) == {name for row in rows for name in row} - {"global_step"}
    found = [(each.step, each.value) for each in events.Scalars("losses/loss")]
    assert found == [(row["global_step"], np.float32(row["losses/loss"])) for row in rows]


def test_evaluate_plays_another_environment_with_the_same_spaces_and_writes_its_episodes():
    assert train(Args(env_kwargs={"reward": 2}, run_dir="run"))["eval_return"] == 6
    own = Path("run/evaluation.csv").read_bytes()
    assert train(Args(evaluate="run", env_id="Meter-v0"))["eval_return"] == 3
    (written,) = Path("run").glob("evaluation-Meter-v0-*.csv")
    assert ([row["return"] for row in table(written)], Path("run/evaluation.csv").read_bytes()) == (["3.0"] * 4, own)
    with pytest.raises(UsageError, match="other spaces"):
        train(Args(evaluate="run", env_id="CartPole-v1"))
    with pytest.raises(UsageError, match="cannot change now"):
        train(Args(resume="run", env_id="Meter-v0"))
