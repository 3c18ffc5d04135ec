"""The cores that a process may use, under control groups, Slurm and our own launcher."""

import pytest

from wrappers import cores


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({}, {}, 32),
        ({"max": "max 100000"}, {}, 32),
        ({"max": "450000 100000"}, {}, 4),
        ({"max": "50000 100000"}, {}, 1),
        ({"cfs_quota_us": "-1", "cfs_period_us": "100000"}, {}, 32),
        ({"cfs_quota_us": "300000", "cfs_period_us": "100000"}, {}, 3),
        ({}, {"SLURM_CPUS_PER_TASK": "6", "SLURM_CPUS_ON_NODE": "12"}, 6),
        ({}, {"HYBRIDRL_CORES": "8"}, 8),
    ],
)
def test_the_lowest_limit_counts(files, variables, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(cores, "control_groups", lambda _: [tmp_path])
    for name, text in files.items():
        (tmp_path / f"cpu.{name}").write_text(f"{text}\n")
    assert cores.available_cores() == expected
