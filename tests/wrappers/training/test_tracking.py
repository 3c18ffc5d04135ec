import json
import struct
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.wrappers.training.toy import Args, train
from wrappers.training import read_metrics

BLOCK, HEADER = 32 * 1024, 7


@pytest.fixture(autouse=True)
def _offline_client(_in_a_scratch_folder, tmp_path, monkeypatch):
    for kind in "", "CACHE_", "CONFIG_", "DATA_":
        monkeypatch.setenv(f"WANDB_{kind}DIR", str(tmp_path))
    wandb.setup(wandb.Settings(mode="offline", x_disable_stats=True, x_disable_meta=True, disable_git=True))
    yield
    wandb.teardown()  # ends the client's own process


def read_records(path):
    """The file is blocks of chunks, each after a checksum, a length and a type. Types 1 and 4 end a record."""
    data, at, pending = path.read_bytes(), HEADER, b""
    while at < len(data):
        if -at % BLOCK < HEADER:
            at += -at % BLOCK
        length, kind = struct.unpack_from("<4xHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_failed_run_and_its_continuation_reach_the_client():
    def fail(run):
        if run.global_step == 22:
            raise RuntimeError("the script broke")

    args = Args(run_dir="first", track=True, wandb_project_name="trial", preset="paper", checkpoint_seconds=0)
    with pytest.raises(RuntimeError, match="the script broke"):
        train(args, fail)
    summary = train(Args(resume="first"))
    wandb.teardown()

    pieces = [list(read_records(path)) for path in Path("wandb").glob("offline-run-*/*.wandb")]
    pieces.sort(
        key=lambda records: next(each.run.start_time.ToNanoseconds() for each in records if each.HasField("run"))
    )

    def sent(kind):
        return [getattr(record, kind) for records in pieces for record in records if record.HasField(kind)]

    history = [{k: v for k, v in values(row.item).items() if not k.startswith("_")} for row in sent("history")]
    assert history == read_metrics("first")
    assert [row["global_step"] for row in history] == list(range(2, 41, 2))
    assert {(run.project, run.display_name, values(run.config.update)["learning_rate"]) for run in sent("run")} == {
        ("trial", "first", 0.2)
    }
    assert {(metric.glob_name, metric.step_metric) for metric in sent("metric") if metric.glob_name} == {
        ("*", "global_step")
    }
    assert values(item for record in sent("summary") for item in record.update).items() >= summary.items()
    assert [record.exit_code for record in sent("exit")] == [1, 0]
