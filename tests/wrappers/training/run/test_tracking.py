import json
from pathlib import Path

import psutil
import pytest
import wandb

from tests.wrappers.training import toy
from tests.wrappers.training.offline import Sent, values
from tests.wrappers.training.toy import TOY, Args, train
from wrappers import UsageError
from wrappers.training import parse_args, read_metrics
from wrappers.training.run import tracking

pytestmark = [pytest.mark.usefixtures("offline_client"), pytest.mark.filterwarnings("error:Weights & Biases")]


def test_a_failed_run_and_its_continuation_are_one_run():
    def fail(run):
        if run.global_step == 22:
            raise RuntimeError("the script broke")

    flags = "--run-dir first --track --wandb-project-name trial --preset paper --checkpoint-seconds 0"
    with pytest.raises(RuntimeError, match="the script broke"):
        train(parse_args(Args, [*flags.split(), "--wandb-group", "seeds", "--wandb-tags", "new", "two words"]), fail)
    summary = train(Args(resume="first", total_timesteps=44))

    sent = Sent()
    assert len(sent.pieces) == 2
    assert sent.metrics == read_metrics("first")
    assert [row["global_step"] for row in sent.metrics] == list(range(2, 45, 2))
    run_id = json.loads(Path("first/config.json").read_text())["wandb"]["id"]
    assert {(run.run_id, run.project, run.display_name, run.run_group, *run.tags) for run in sent("run")} == {
        (run_id, "trial", "first", "seeds", "new", "two words")
    }
    configs = [values(run.config.update) for run in sent("run")]
    assert {(config["learning_rate"], config["total_timesteps"]) for config in configs} == {(0.2, 40), (0.2, 44)}
    assert {(each.glob_name, each.step_metric) for each in sent("metric") if each.glob_name} == {("*", "global_step")}
    del summary["run_dir"]
    assert sent.summary.items() >= summary.items()
    assert [record.exit_code for record in sent("exit")] == [1, 0]
    assert sent.artifacts("code") == [{"toy.py": Path(toy.__file__).read_bytes()}] * 2
    assert not sent.artifacts("model")


@pytest.mark.parametrize(("burst_seconds", "sent_by_then"), [(0, [10, 20, 30]), (1e6, [10])])
def test_rows_wait_for_a_burst_but_never_past_a_checkpoint(burst_seconds, sent_by_then, monkeypatch):
    sent, at_saves, seen = [], [], {}
    monkeypatch.setattr(tracking, "_BURST_SECONDS", burst_seconds)
    monkeypatch.setattr(wandb.Run, "log", lambda _, row: sent.append(row["global_step"]))
    monkeypatch.setattr("torch.save", lambda *_: at_saves.append(list(sent)))
    train(Args(track=True, checkpoint_seconds=1e6), lambda run: seen.update({run.global_step: list(sent)}))
    assert seen[38] == sent_by_then
    assert at_saves == [[10], [10, 20, 30]]
    assert sent == [10, 20, 30, 40]


def test_videos_and_the_checkpoint_are_sent_on_request():
    settings = {"capture_video": True, "wandb_checkpoint": True, "eval_frequency": 20}
    train(Args(env_id=f"{TOY}:Film-v0", run_dir="run", track=True, **settings))
    sent = Sent()
    (files,) = Path("wandb").glob("offline-run-*/files")
    assert {row["global_step"]: (files / row["videos.path"]).read_bytes() for row in sent.videos} == {
        step: Path(f"run/videos/step-0000000{step}.mp4").read_bytes() for step in (20, 40)
    }
    assert sent.artifacts("model") == [{"checkpoint.pt": Path("run/checkpoint.pt").read_bytes()}]


def test_the_id_outlasts_an_untracked_stretch_but_not_a_change_of_project():
    train(Args(run_dir="run", track=True))
    train(Args(resume="run", total_timesteps=50, track=False))
    train(Args(resume="run", total_timesteps=60, track=True))
    train(Args(resume="run", total_timesteps=70, wandb_project_name="other"))
    first, again, other = dict.fromkeys((run.start_time.ToNanoseconds(), run.run_id) for run in Sent()("run"))
    assert first[1] == again[1] != other[1]


def test_a_sweeps_run_resumes_where_the_agent_put_it():
    wandb.setup(wandb.Settings(sweep_id="abc", run_id="assigned", project="swept"))
    train(Args(run_dir="run", track=True))
    wandb.teardown()
    wandb.setup(wandb.Settings(mode="offline", x_disable_stats=True, x_disable_meta=True, disable_git=True))
    train(Args(resume="run", total_timesteps=50))
    sent = Sent()
    assert len(sent.pieces) == 2
    assert {(run.project, run.run_id) for run in sent("run")} == {("swept", "assigned")}


def test_a_callers_open_run_gets_the_settings_and_stays_open():
    with wandb.init(project="theirs", config={"study": 7}) as theirs:
        train(Args(run_dir="run", track=True, learning_rate=0.25))
        assert wandb.run is theirs
        assert (theirs.config["study"], theirs.config["learning_rate"]) == (7, 0.25)
        theirs.log({"afterwards": 1})  # a finished run would raise
    sent = Sent()
    assert sent.metrics == read_metrics("run")
    assert len(sent("exit")) == 1


def test_a_client_that_fails_and_draws_numbers_changes_nothing(monkeypatch):
    def fail(*_, **__):
        toy.draw_from_all()
        raise ConnectionError("the client broke")

    def draws(**settings):
        numbers = []
        summary = train(Args(**settings), lambda run: numbers.append(toy.draw_from_all()))
        return numbers, summary | {"seconds": None, "run_dir": None}

    for method in "log", "log_artifact", "log_code", "define_metric":
        monkeypatch.setattr(wandb.Run, method, fail)
    with pytest.warns(UserWarning, match="did not take.*the client broke") as warned:
        tracked = draws(run_dir="run", track=True, wandb_checkpoint=True)
    assert sum("take metrics" in str(warning.message) for warning in warned) == 1
    assert tracked == draws()
    assert len(read_metrics("run")) == 4


def test_training_outlives_the_clients_process():
    def kill_the_client(run):
        if run.global_step == 12:
            (client,) = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
            client.kill()

    with pytest.warns(UserWarning, match="Weights & Biases did not take"):
        assert train(Args(run_dir="run", track=True), kill_the_client)["global_step"] == 40
    assert train(Args(resume="run", total_timesteps=50))["global_step"] == 50  # with a new client, and no warning


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"wandb_tags": ["x" * 65]}, "(?s)--wandb flags.*64 characters"), ({"wandb_project_name": "a/b"}, "project name")],
)
def test_names_that_the_client_refuses(settings, message):
    with pytest.raises(UsageError, match=message):
        train(Args(run_dir="run", track=True, **settings))
    assert not Path("run").exists()
