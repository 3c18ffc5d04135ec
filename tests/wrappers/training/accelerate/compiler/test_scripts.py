"""Every script's marked functions can be recorded, and replaying them trains as eager calls do."""

import time

import pytest
from torch.testing import assert_close

from tests.algos.support import every_script, identical, known, saved, tensors, tiny, train_tiny, witness
from tests.scripts import script, skip_pictures
from wrappers.training import parse_args
from wrappers.training.accelerate import replayed
from wrappers.training.accelerate.compiler import recording
from wrappers.training.accelerate.compiler.toolchain import Toolchain


@pytest.fixture
def replayed_names(cache, monkeypatch):
    """The names of the functions that have been replayed."""
    names, call = set(), replayed.Replayed.__call__

    def noting(each, *inputs):
        outputs = call(each, *inputs)
        if any(recording.unchecked for recording in each._recordings.values()):
            names.add(replayed._name(each._function))
        return outputs

    monkeypatch.setattr(replayed.Replayed, "__call__", noting)
    monkeypatch.setattr(replayed, "_EAGER_CALLS", 1)  # tiny runs make few
    monkeypatch.setattr("wrappers.training.run.run._LAST_CHECK", 2)
    skip_pictures(monkeypatch)
    return names


def learned(folder):
    return [each for each in tensors(saved(folder)["parts"]) if each.ndim]  # a compiled run's rates are tensors too


def train_both_ways(name, **changes):
    settings = witness(name) | known(name, anneal_lr=True) | changes
    train_tiny(name, "eager", **settings)
    train_tiny(name, "compiled", compile=True, **settings)
    assert_close(learned("compiled"), learned("eager"), atol=1e-3, rtol=1e-3)
    return settings


@every_script
def test_replays_agree_with_eager_calls(name, replayed_names, monkeypatch, capsys):
    """Torch takes every step here, so that nothing waits for the C++ compiler."""
    monkeypatch.setattr(recording, "loops_for", lambda *_: None)
    monkeypatch.setattr(recording, "REWRITES", {})  # Adam makes much of rounding, where the true gradient is 0
    has_few = name == "mpc" or known(name, policy_frequency=None)  # an update needs four calls to be replayed
    train_both_ways(name, **({"total_timesteps": 2 * tiny(name).total_timesteps} if has_few else {}))
    assert "eagerly" not in capsys.readouterr().out
    assert any("update" in each or "accumulate" in each for each in replayed_names)


def test_replays_follow_rmsprops_moments_and_rate(replayed_names, monkeypatch):
    monkeypatch.setattr(recording, "loops_for", lambda *_: None)
    train_both_ways("dqn", optimiser="graves", learning_rate=0.05)
    assert any("update" in each for each in replayed_names)


def test_a_run_says_once_that_it_compiles_and_stops_its_clock(replayed_names, monkeypatch, capsys):
    hours, clock, run = [], time.perf_counter, Toolchain._run
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    monkeypatch.setattr(Toolchain, "_run", lambda *given: hours.append(None) or run(*given))
    assert train_tiny("dqn", compile=True)["seconds"] < 3600
    assert len(hours) > 2
    assert capsys.readouterr().out.count("Compiling") == 1

    monkeypatch.setenv("CXX", "no-such-compiler")
    script("dqn").train(script("dqn").Args(evaluate="run"))
    assert "compile" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_compiled_run_agrees_repeats_and_resumes_in_either_mode(replayed_names, cache):
    settings = train_both_ways("ppo")
    assert replayed_names == {"Agent.explore", "Learner.update"}
    libraries = sorted(cache.iterdir())
    train_tiny("ppo", "again", compile=True, **settings)
    assert identical(saved("again")["parts"], saved("compiled")["parts"])
    train_tiny("ppo", "other", compile=True, seed=7, gamma=0.5, clip_coef=0.1, learning_rate=0.1, **settings)

    ppo, total = script("ppo"), 2 * tiny("ppo").total_timesteps
    for folder, compile_it in ("eager", True), ("compiled", False):
        replayed_names.clear()
        assert ppo.train(ppo.Args(resume=folder, compile=compile_it, total_timesteps=total))["global_step"] == total
        assert bool(replayed_names) == compile_it
    assert_close(learned("compiled"), learned("eager"), atol=1e-3, rtol=1e-3)
    assert sorted(cache.iterdir()) == libraries


@every_script
def test_a_long_run_compiles_by_default_except_in_a_papers_script(name):
    settings = script(name).Args
    assert settings().compile == (not name.endswith("_paper"))
    assert not settings(total_timesteps=1000).compile
    assert not settings(num_threads=2).compile
    assert not parse_args(settings, ["--no-compile"]).compile
