"""A compiled function has the effect of an eager one, or else says that it stays eager."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from wrappers.training import Scaler, adam, adamw, graphed, set_learning_rate
from wrappers.training.compiler.toolchain import Toolchain
from wrappers.training.cuda_graphs import compiling

CPU = torch.device("cpu")
CALLS = 8  # the eager calls, the recording and several replays


class Learner:
    def __init__(self, network, build=adam, gamma=0.9):
        self.network, self.target, self.gamma = copy.deepcopy(network), copy.deepcopy(network), gamma
        self.optimiser, self.calls = build(self.network.parameters(), 0.01), []

    def update(self, x):
        self.calls.append(None)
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


def test_updates_agree_draw_the_same_noise_and_follow_the_rate(compiler, cache):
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
        return len(learner.calls), (losses, state, learner.network.weight.grad, torch.rand(1))

    for settings in (adam, 0.9), (with_decay, 0.5), (lambda *given: adamw(*given, 0.5), 0.1):
        (python_calls, compiled), (_, eager) = trained(graphed, *settings), trained(lambda f, _: f, *settings)
        assert_close(compiled, eager)
        assert python_calls == 4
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


def test_other_shapes_get_recordings_of_their_own(compiler):
    calls = []
    total = graphed(lambda x: calls.append(len(x)) or x.sum(), CPU)
    assert [total(torch.ones(size)) for size in (4, 4, 4, 4, 1, 4, 1)] == [4, 4, 4, 4, 1, 4, 1]
    assert calls == [4, 4, 4, 4, 1]


BONUS = 0.0


class Edited(nn.Linear):
    """It reads Python values in the ways that an edited script might."""

    def __init__(self):
        super().__init__(1, 1)
        self.args, self.notes, self.coef = SimpleNamespace(weight=1.0, unread=0), {"shift": 0.0}, 1.0
        self.level = nn.Buffer(torch.zeros(()))

    @property
    def shift(self):
        return self.notes["shift"]

    @torch.no_grad()
    def score(self, x):
        return self.coef * x + self.level + self.shift + BONUS


def gradient_and_score(agent, args, x):
    agent.zero_grad(set_to_none=False)
    (args.weight * agent(x).square()).sum().backward()
    return agent.bias.grad + agent.weight.grad[0] + agent.score(x)


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda agent, patch: patch(agent.args, "weight", 2.0), id="a setting"),
        pytest.param(lambda agent, patch: patch(agent, "coef", 2.0), id="a number that a method reads"),
        pytest.param(lambda agent, patch: patch(agent, "level", agent.level + 1), id="another tensor"),
        pytest.param(lambda agent, patch: patch(agent.weight, "data", agent.weight.data + 1), id="data"),
        pytest.param(lambda agent, patch: patch(agent.weight, "requires_grad", False), id="freezing"),
        pytest.param(lambda agent, patch: agent.notes.update(shift=1.0), id="an entry that a property reads"),
        pytest.param(lambda agent, patch: patch(f"{__name__}.BONUS", 1.0), id="a global"),
    ],
)
def test_a_change_in_python_is_followed(edit, compiler, monkeypatch, capsys):
    monkeypatch.setattr("wrappers.training.compiler.recording.loops_for", lambda *_: None)  # spares the C++ compiler
    agent, x = Edited(), torch.ones(1)
    compiled = graphed(eager := partial(gradient_and_score, agent, agent.args), CPU)
    for agent.args.unread in range(20):
        before = compiled(x)
    edit(agent, monkeypatch.setattr)
    for _ in range(2):
        assert_close(compiled(x), eager(x))
    assert eager(x) != before
    assert capsys.readouterr().out == ""


def test_a_number_that_was_nan_at_the_recording_is_followed(compiler):
    args, calls = SimpleNamespace(limit=np.nan), []
    fill = graphed(lambda x: calls.append(None) or torch.full_like(x, args.limit), CPU)
    assert all(fill(torch.ones(())).isnan() for _ in range(CALLS))
    args.limit = 2.0
    assert (fill(torch.ones(())), len(calls)) == (2, 5)


@pytest.mark.parametrize("number", [2, 2.0, np.float64(2)], ids=type)
def test_a_number_may_become_a_tensor_of_any_size(number, compiler):
    args, calls = SimpleNamespace(scale=number), []
    scaled = graphed(lambda x: calls.append(None) or x * args.scale, CPU)
    for _ in range(CALLS):
        args.scale = type(number)(2)  # equal, if not the same object
        assert scaled(torch.ones(2)).tolist() == [2, 2]
    args.scale = torch.tensor([2.0, 3.0])
    assert [scaled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 3]] * 2
    assert len(calls) == 5


def test_a_closures_variable_that_the_function_rebinds_keeps_it_eager(compiler, capsys):
    total = torch.zeros(())

    def add(x):
        nonlocal total
        total = total + x
        return total

    compiled = graphed(add, CPU)
    assert [compiled(torch.ones(())) for _ in range(15)] == [*range(1, 16)]
    assert capsys.readouterr().out.endswith("add stays eager, because total keeps changing.\n")


@pytest.mark.parametrize("build", [adam, torch.optim.SGD])
def test_a_rate_that_is_assigned_as_a_number_is_still_followed(build, compiler, capsys):
    weight = nn.Parameter(torch.zeros(()))
    optimiser = build([weight], 1.0)

    def update():
        optimiser.zero_grad()
        weight.backward()
        optimiser.step()

    step = graphed(update, CPU)
    for rate in range(15):
        optimiser.param_groups[0]["lr"] = float(rate)
        step()
    assert weight.item() == pytest.approx(
        -sum(range(15)), rel=1e-4
    )  # under a constant gradient, Adam moves by its rate
    assert capsys.readouterr().out.endswith("update stays eager, because the optimiser's lr keeps changing.\n")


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
    ],
)
def test_what_cannot_be_replayed_stays_eager_and_says_so_once(function, reason, compiler, capsys):
    wrapped = graphed(function, CPU)
    for value in range(CALLS):
        ours, theirs = torch.full((2,), value / 1), torch.full((2,), value / 1)
        assert_close((wrapped(ours), ours), (function(theirs), theirs))
    (line,) = capsys.readouterr().out.splitlines()
    assert "<lambda> stays eager" in line
    assert reason in line


def test_torchs_distributions_compile_and_go_on_checking_their_arguments_elsewhere(compiler, capsys):
    draw = graphed(lambda mean: torch.distributions.Normal(mean, 1e-3).rsample(), CPU)
    assert [draw(torch.tensor(mean / 1)).round() for mean in range(CALLS)] == [*range(CALLS)]
    assert capsys.readouterr().out == ""
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def doubles():
    double = graphed(lambda x: 2 * x, CPU)
    return [double(torch.tensor(value)) for value in range(CALLS)] == [*range(0, 2 * CALLS, 2)]


def test_without_a_compiler_it_says_so_and_is_eager(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with compiling(True, CPU):
        assert graphed(len, CPU) is len
    assert capsys.readouterr().out.startswith("--compile needs a C++ compiler (no-such-compiler: ")


def test_a_compiler_that_fails_costs_no_call(cache, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "c++ -Dkernels=?")
    with compiling(True, CPU):
        assert doubles()
    assert "stays eager, because the compiler failed" in capsys.readouterr().out


def test_the_cache_spares_the_compiler_unless_it_is_damaged(compiler, cache, monkeypatch):
    compilations, run = [], Toolchain._run
    monkeypatch.setattr(Toolchain, "_run", lambda *given: compilations.append(None) or run(*given))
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
    with compiling(True, CPU):
        assert doubles()
    assert capsys.readouterr().out == ""
