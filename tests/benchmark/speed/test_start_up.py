import pytest

from benchmark.speed import start_up
from wrappers import UsageError

# Its steps are a tree's own number, times the seed, times the runs that have used this cache.
JOB = """
import os, pathlib, sys
seed, folder = (word.split("=")[1] for word in sys.argv[2:])
(cache := pathlib.Path(os.environ["XDG_CACHE_HOME"])).mkdir(exist_ok=True)
(cache / pathlib.Path(folder).name).touch()
os.mkdir(folder)
pathlib.Path(folder, "summary.json").write_text('{"global_step": %d}' % (STEPS * int(seed) * len(os.listdir(cache))))
"""


def tree(folder, steps):
    (folder / "algos").mkdir()
    (folder / "algos/hyar.py").write_text(JOB.replace("STEPS", str(steps)))
    return folder


def test_each_side_runs_its_own_job_twice_on_a_new_cache_for_each_seed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(start_up, "ROOT", tree(tmp_path, 1000))
    monkeypatch.setattr(start_up, "extract", lambda commit, folder: tree(folder, 4000))
    start_up.main(start_up.Args(turns=2))
    assert capsys.readouterr().out.endswith("| Steps | 3,000 | 12,000 | 0.25 | 0.25 to 0.25 |\n")


def test_a_base_that_is_no_commit_is_refused():
    with pytest.raises(UsageError, match="Name a commit"):
        start_up.main(start_up.Args("no such commit"))
