"""A compiled function has the effect of an eager one, or else says that it stays eager."""

import copy
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.scripts import ROOT, tiny_flags
from wrappers.training import RewardScaler, Scaler, adam, adamw, graphed, set_learning_rate
from wrappers.training.accelerate.compiler.toolchain import Toolchain, compiler_command
from wrappers.training.accelerate.graphed import compiling, record_again

CPU = torch.device("cpu")
CALLS = 8  # the eager calls, the recording and several replays


class Learner:
    def __init__(self, network, build=adam, gamma=0.9):
        self.network, self.target, self.gamma = copy.deepcopy(network), copy.deepcopy(network), gamma
        self.optimiser = build(self.network.parameters(), 0.01)

    def update(self, x):
        loss = (self.network(x + torch.randn_like(x)) - self.gamma * self.target(x).detach()).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 0.1)
        self.optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.target.parameters()], [*self.network.parameters()], 0.1)
        return {"loss": loss.detach()}


def with_decay(parameters, rate):
    optimiser = adam(parameters, rate)
    optimiser.param_groups[0]["weight_decay"] = 0.5
    return optimiser


def test_updates_agree_draw_the_same_noise_and_follow_the_rate(compiler, cache, replays):
    """All three optimisers have one text, and so does any gamma: one library serves them all."""
    network, batches = nn.Linear(3, 2), torch.randn(2 * CALLS, 16, 3)

    def trained(wrap, *settings):
        learner, losses = Learner(network, *settings), []
        update = wrap(learner.update, CPU)
        torch.manual_seed(1)
        for number, batch in enumerate(batches):
            set_learning_rate(learner.optimiser, 0.1 / (1 + number))
            losses.append(update(batch))  # all kept, so a later replay could spoil one
        state = learner.network.state_dict(), learner.target.state_dict(), learner.optimiser.state_dict()["state"]
        return losses, state, learner.network.weight.grad, torch.rand(1)

    for settings in (adam, 0.9), (with_decay, 0.5), (lambda *given: adamw(*given, 0.5), 0.1):
        assert_close(trained(graphed, *settings), trained(lambda f, _: f, *settings))
    assert len(replays) == 3 * (2 * CALLS - 4 - 2)  # without the first calls, and one check
    assert len([*cache.iterdir()]) == 1


def test_a_reading_that_turns_out_wide_after_the_recording_is_compressed(compiler, capsys):
    scaler, x = Scaler(1, robust=True, compress=True), torch.logspace(0, 8, 64)[:, None]
    scale = graphed(lambda x: scaler(x), CPU)
    for _ in range(CALLS):
        assert_close(scale(x), x)
    scaler.update(x)
    assert scaler.knee > 0
    for _ in range(2):
        assert_close(scale(x), scaler(x))
    assert capsys.readouterr().out == ""


def test_other_shapes_get_recordings_of_their_own(compiler, replays):
    total, sizes = graphed(lambda x: x.sum(), CPU), [4, 4, 4, 1, 4, 1, 4, 1]
    assert [total(torch.ones(size)) for size in sizes] == sizes
    assert len(replays) == 2


def forked(x):
    with torch.random.fork_rng(devices=[]):
        return x + torch.rand(2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's value"),
        (lambda x: x if x.sum() > 5 else -x, "reads a tensor's value"),
        (lambda x: x * x.tolist()[0], "reads a tensor's value"),
        (lambda x: torch.from_numpy(x.numpy() + 1), "reads a tensor's value"),
        (lambda x: x[x > 4].sum(), "depends on values"),
        (lambda x: x + 0 * np.random.randn(), "from NumPy or Python"),
        (lambda x: x + 0 * random.random(), "from NumPy or Python"),
        (lambda x: (x, 1), "other than detached tensors"),
        (lambda x: x.mul_(2), "changes its inputs"),
        (lambda x: torch.manual_seed(0) and x + torch.rand(2), "sets the seed"),
        (lambda x: x + torch.rand(2, generator=torch.Generator().manual_seed(0)), "sets the seed"),
        (forked, "sets the seed"),
    ],
)
def test_what_cannot_be_replayed_stays_eager_and_says_so_once(function, reason, compiler, capsys):
    wrapped = graphed(function, CPU)
    for value in range(CALLS):
        ours, theirs = torch.full((2,), value / 1), torch.full((2,), value / 1)
        assert_close((wrapped(ours), ours), (function(theirs), theirs))
    (line,) = capsys.readouterr().out.splitlines()
    assert f"{function.__name__} goes on eagerly" in line
    assert reason in line


def test_torchs_distributions_compile_and_go_on_checking_their_arguments_elsewhere(compiler, capsys):
    draw = graphed(lambda mean: torch.distributions.Normal(mean, 1e-3).rsample(), CPU)
    assert [draw(torch.tensor(mean / 1)).round() for mean in range(CALLS)] == [*range(CALLS)]
    assert capsys.readouterr().out == ""
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_a_constructor_that_no_trace_sees_is_not_blamed_on_the_recording(compiler, capsys):
    shift = graphed(lambda x: x + torch.FloatTensor([1.0]), CPU)
    assert [shift(x) for x in torch.arange(CALLS)] == [*range(1, CALLS + 1)]
    assert "recording.py" not in capsys.readouterr().out


def doubles():
    """As in a run of its own."""
    with compiling(True, CPU):
        double = graphed(lambda x: 2 * x, CPU)
        return [double(torch.tensor(value)) for value in range(CALLS)] == [*range(0, 2 * CALLS, 2)]


def test_without_a_compiler_it_says_so_and_is_eager(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with compiling(True, CPU):
        assert graphed(len, CPU) is len
    assert capsys.readouterr().out.startswith("There is no C++ compiler (no-such-compiler: ")


def test_a_compiler_that_fails_costs_no_call(cache, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "c++ -Dkernels=?")
    assert doubles()
    assert "because the compiler failed" in capsys.readouterr().out


def test_the_cache_spares_the_compiler_unless_it_is_damaged(cache, monkeypatch):
    compilations, run = [], Toolchain._run
    monkeypatch.setattr(Toolchain, "_run", lambda *given: compilations.extend({"-shared"} & {*given}) or run(*given))
    assert doubles()
    assert doubles()
    assert len(compilations) == 1
    (library,) = cache.iterdir()
    start = library.read_bytes()[:1000]
    library.unlink()  # this process has it mapped
    library.write_bytes(start)
    assert doubles()
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(cache, capsys):
    cache.parent.parent.write_text("a file in the way")
    assert doubles()
    assert capsys.readouterr().out == ""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_a_library_that_others_could_have_replaced_is_never_loaded(cache):
    usual = os.umask(0o002)
    try:
        assert doubles()
        (library,) = cache.iterdir()
        assert [each.stat().st_mode & 0o777 for each in (cache.parent, cache, library)] == [0o700, 0o700, 0o600]
        ours = library.read_bytes()
        assert Toolchain().load('extern "C" int run() { return 0; }').run() == 0
        (other,) = set(cache.iterdir()) - {library}
        other.replace(library)
        cache.chmod(0o775)
        assert doubles()
        assert library.read_bytes() == ours
    finally:
        os.umask(usual)


@pytest.mark.parametrize(
    ("system", "text", "command"),
    [
        ("win32", r"C:\mingw\bin\g++.exe -m64", [r"C:\mingw\bin\g++.exe", "-m64"]),
        ("win32", r'"C:\Program Files\LLVM\clang++" \\host\x', [r"C:\Program Files\LLVM\clang++", r"\\host\x"]),
        ("linux", r"ccache my\ g++", ["ccache", "my g++"]),
        ("linux", "my tools/g++", ["my tools/g++"]),
        ("linux", "", ["c++"]),
    ],
)
def test_cxx_is_read_as_the_system_reads_it(system, text, command, monkeypatch):
    monkeypatch.setenv("CXX", text)
    monkeypatch.setattr("shutil.which", lambda path: path == "my tools/g++")
    monkeypatch.setattr(sys, "platform", system)
    assert compiler_command() == command


@pytest.mark.parametrize("version", ["2.99.0+cpu", "3.0.0a0+git1"])
def test_on_an_untested_torch_it_says_so_and_is_eager(version, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", version)
    with compiling(True, CPU):
        assert graphed(len, CPU) is len
    assert capsys.readouterr().out.startswith(f"Compiling is untested on torch {version}, so the run is eager")


@pytest.mark.slow
def test_a_plain_run_needs_none_of_the_private_names_that_recording_does(tmp_path):
    program = """
import sys
sys.modules["wrappers.training.accelerate.compiler.recording"] = None
from algos.sac import Args, train
from wrappers.training import parse_args
train(parse_args(Args))
"""
    command = [sys.executable, "-c", program, *tiny_flags("sac"), "--run-dir", tmp_path / "run"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0


def test_the_toolkits_numbers_are_read_anew_when_asked(compiler, capsys):
    scale = RewardScaler(0.9)
    times = graphed(lambda x: x * (2 + scale.has_large_penalties), CPU)
    assert [times(torch.ones(1)).item() for _ in range(CALLS)] == [2] * CALLS
    scale.has_large_penalties = True
    record_again()
    assert [times(torch.ones(1)).item() for _ in range(CALLS)] == [3] * CALLS
    assert capsys.readouterr().out == ""
