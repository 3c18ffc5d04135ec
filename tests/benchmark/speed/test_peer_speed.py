import pytest

from benchmark.speed import peer_speed
from tests.scripts import skip_pictures


@pytest.mark.slow
@pytest.mark.parametrize("case", peer_speed.CASES, ids=lambda case: f"{case.script}-{case.label}")
def test_the_peer_takes_as_many_gradient_steps(case, monkeypatch):
    skip_pictures(monkeypatch)
    if case.script == "ppo":
        case = case._replace(changes={**case.changes, "num_steps": 8})
    case = case._replace(steps=256 if case.script == "ppo" else 4 if "num_envs" in case.changes else 16)
    ours, theirs = peer_speed.our_turns(case, compile=False), peer_speed.peer_turns(case, "stable_baselines3")
    assert ours()[1] == theirs()[1] > 0


def test_sides_that_do_unequal_work_are_refused(monkeypatch):
    monkeypatch.setattr(peer_speed, "our_turns", lambda case, **changes: lambda: (1.0, 8))
    monkeypatch.setattr(peer_speed, "peer_turns", lambda case, library: lambda: (1.0, 7))
    with pytest.raises(RuntimeError, match=r"gradient steps: \[7, 8\]"):
        peer_speed.measure(peer_speed.CASES[0]._replace(steps=1), 1, ["stable_baselines3"])


def test_the_ratios_are_of_our_speeds_to_the_peers():
    case = peer_speed.Case("dqn", "module:A-v0", "small", 1)
    found = {"eager": 100, "plain": 400, "stable_baselines3": 50, "environment": 2000}
    assert (
        peer_speed.table_row(case, found) == "| `dqn.py` | A-v0 | small | 400 | 100 | 50 |  | 2,000 | 2.0 | 8.0 |  |  |"
    )
    row = peer_speed.table_row(case, found | {"sbx": 250, "sbx warm-up": 3})
    assert row.endswith("| 250 | 2,000 | 2.0 | 8.0 | 1.6 | 3.0 |")
