import pytest

from benchmark.speed import workers
from tests.scripts import skip_pictures


@pytest.mark.slow
def test_every_side_is_timed(monkeypatch, capsys):
    skip_pictures(monkeypatch)
    for name, value in {"STEP_SECONDS": 1e-6, "WAITING_ENVS": 4, "WORKERS": 2, "WAITING_STEPS": 64}.items():
        monkeypatch.setattr(workers, name, value)
    workers.main(workers.Args(turns=1, training_steps=64, seconds=0.01))
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[1] for row in rows[1:4]] == ["The default", "One process", "4 on 2 workers"]
    assert [float(row[2].replace(",", "")) > 0 for row in rows] == [True] * 8
