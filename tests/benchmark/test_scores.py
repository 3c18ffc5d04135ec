import json

from benchmark import scores

BRIEF = "algos/hyar.py --total-timesteps 256 --pretrain-updates 1 --eval-episodes 3"


def test_every_seed_is_reported_and_a_failure_is_never_averaged_away(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(scores.SUITES, "brief", (BRIEF, range(-1, 1)))  # -1 is not a valid seed
    assert scores.main(scores.Args("brief", jobs=2, output=tmp_path)) == 1
    failed, finished = json.loads((tmp_path / "brief.json").read_text())["runs"]
    assert "--seed must be at least 0" in failed["error"]
    assert (finished["seed"], finished["global_step"], finished["eval_episodes"]) == (0, 256, 3)
    assert 50 < finished["peak_megabytes"] < 5000
    output = capsys.readouterr().out
    assert "| -1 | failed" in output
    assert scores.table_row(finished) in output
    assert "Mean" not in output
