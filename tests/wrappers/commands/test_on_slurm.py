from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster import cluster, requeue_the_running_job, wait_for  # noqa: F401
from wrappers.commands import compare, tune

OUTPUT = Path("it's $(touch oops) here")


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("command", "flags", "table", "scores"),
    [
        (compare, ["--seeds", "2"], "seeds.csv", ["0.5", "0.5"]),
        (tune, ["--trials", "2", "--seeds", "1", "--aim", "0.25"], "trials.csv", ["0.75", "0.5"]),
    ],
    ids=["compare", "tune"],
)
def test_a_requeued_job_goes_on_from_its_checkpoint(command, flags, table, scores, aim, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIM_GATE", str(gate := tmp_path / "gate"))

    def open_the_gate_once_signalled():
        wait_for(lambda: "Saving after this step" in output(), "Slurm's signal")
        gate.touch()

    def output():
        return "".join(file.read_text() for file in OUTPUT.rglob("output.txt"))

    with ThreadPoolExecutor() as pool:
        launch = pool.submit(command.main, [aim, *flags, "--slurm", "--jobs", "1", "--output", str(OUTPUT)])
        try:
            wait_for(lambda: Path("gate.reached").exists() or launch.done(), "a run to start")
            requeue_the_running_job(then=open_the_gate_once_signalled)
        finally:
            gate.touch()
        launch.result(timeout=300)
    assert ", from step 10" in output()
    assert [row.get("return") or row["eval_return"] for row in rows(OUTPUT / table)] == scores
    assert not Path("oops").exists()
