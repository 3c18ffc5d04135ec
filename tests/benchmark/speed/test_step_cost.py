import pytest

from benchmark.speed import step_cost


@pytest.mark.slow
def test_it_reports_a_step_of_which_the_toolkit_is_a_part(capsys, monkeypatch):
    monkeypatch.setattr(step_cost, "TASKS", {"Energy": step_cost.Energy})
    monkeypatch.setattr(step_cost, "ROLLOUT", 8)
    step_cost.main(step_cost.Args(num_envs=(3,), turns=1, compile=False))
    task, copies, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    whole, toolkit, pendulum, ratio = map(float, figures)
    assert (task, copies) == ("Energy", "3")
    assert 0 < toolkit < whole
    assert ratio == pytest.approx(whole / pendulum, rel=0.05)
