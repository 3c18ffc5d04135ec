"""Usual edits of a script, beside an eager run. Each trains alike, or else the function says what it missed."""

import copy
import itertools
import logging
import os
import random
import time
import weakref
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.wrappers.training import toy
from tests.wrappers.training.numbered import add, make
from wrappers.training import Run, adam, graphed, set_learning_rate
from wrappers.training.accelerate import replayed
from wrappers.training.accelerate.trace import Trace

CPU = torch.device("cpu")
CALLS, HALFWAY = 24, 9  # the capture is call 4, and the first check is in calls 14 and 15
BONUS = CALLED = 0.0


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")),
    ]
)
def device(request, compiler, monkeypatch):
    """Torch takes every step on a CPU, so that nothing waits for the C++ compiler."""
    monkeypatch.setattr("wrappers.training.accelerate.compiler.recording.loops_for", lambda *_: None)
    with torch.device(request.param):
        yield torch.device(request.param)


class Config:
    offset = 0.0

    def __call__(self):
        return CALLED


@dataclass(slots=True)
class Slotted:
    slot: float = 0.0


losses = ModuleType("losses")
vars(losses).update(COEF=0.0)


class Student:
    """It reads Python values in the ways that an edited script might."""

    default = 0.0

    def __init__(self):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Dropout(0.0), nn.Linear(3, 2))
        self.network[0].bias.requires_grad = False
        self.optimiser, self.loss = adam(self.network.parameters(), 0.1), F.mse_loss
        self.args, self.notes, self.slotted = SimpleNamespace(weight=1.0), {"shift": 0.0}, Slotted()
        self.level, self.weights, self.table, self.extras = torch.zeros(()), [[0.0]], np.zeros(2), []
        self.steps, self.limit = 0, np.nan

    def target(self):
        own = self.level + self.notes["shift"] + self.default + self.slotted.slot + float(self.limit > 0)
        held = self.weights[0][0] + float(self.table[1]) + len(self.extras)
        return own + held + BONUS + Config.offset + losses.COEF + Config()()

    def update(self, x):
        loss = self.args.weight * self.loss(self.network(x), x + self.target())
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def between_calls(self, number):
        pass


def trained(student, wrap, edit=None):
    """The losses, the gradients as a log would read them, and the final weights. The edit comes halfway."""
    update, seen = wrap(student.update, student.level.device), []
    with pytest.MonkeyPatch.context() as patch:
        for number, batch in enumerate(torch.randn(CALLS, 4, 2)):
            if edit and number == HALFWAY:
                edit(student, patch.setattr)
            student.between_calls(number)
            seen += [update(batch), student.network[0].weight.grad.sum()]
        return torch.cat([torch.stack(seen), nn.utils.parameters_to_vector(student.network.parameters()).detach()])


def eager(function, _):
    return function


def reload_with_another_rate(optimiser):
    saved = copy.deepcopy(optimiser.state_dict())
    saved["param_groups"][0]["lr"] *= 2
    optimiser.load_state_dict(saved)


EDITS = {
    "a setting": lambda it, patch: patch(it.args, "weight", 2.0),
    "a global": lambda it, patch: patch(f"{__name__}.BONUS", 1.0),
    "a global of __call__": lambda it, patch: patch(f"{__name__}.CALLED", 1.0),
    "a dict's entry": lambda it, patch: it.notes.update(shift=1.0),
    "an entry of a list in a list": lambda it, patch: it.weights[0].__setitem__(0, 1.0),
    "a list that was empty": lambda it, patch: it.extras.append(None),
    "an array's entry": lambda it, patch: it.table.fill(1),
    "a class's default": lambda it, patch: patch(it, "default", 1.0),
    "a class's attribute": lambda it, patch: patch(Config, "offset", 1.0),
    "a slot": lambda it, patch: patch(it.slotted, "slot", 1.0),
    "a module's constant": lambda it, patch: patch(losses, "COEF", 1.0),
    "a number that was NaN": lambda it, patch: patch(it, "limit", 1.0),
    "a number that becomes a tensor": lambda it, patch: it.notes.update(shift=torch.tensor([1.0, 2.0])),
    "another function": lambda it, patch: patch(it, "loss", F.l1_loss),
    "another layer": lambda it, patch: it.network.__setitem__(1, nn.ReLU()),
    "a layer's setting": lambda it, patch: patch(it.network[2], "p", 1.0),
    "a hook": lambda it, patch: it.network[1].register_forward_hook(lambda _, __, out: 2 * out),
    "a weight's hook": lambda it, patch: it.network[0].weight.register_hook(torch.neg),
    "another weight": lambda it, patch: patch(it.network[3], "bias", nn.Parameter(torch.ones(2))),
    "another tensor": lambda it, patch: patch(it, "level", it.level + 1),
    "a tensor, in place": lambda it, patch: it.level.add_(1),
    "a tensor's data": lambda it, patch: patch(it.level, "data", it.level + 1),
    "a weight's data": lambda it, patch: patch(it.network[3].bias, "data", torch.ones(2)),
    "a late freeze": lambda it, patch: it.network[3].requires_grad_(False),
    "a late unfreeze": lambda it, patch: it.network.requires_grad_(True),
    "another optimiser": lambda it, patch: patch(it, "optimiser", adam(it.network.parameters(), 0.1)),
    "a cleared optimiser": lambda it, patch: it.optimiser.state.clear(),
    "a reloaded optimiser": lambda it, patch: reload_with_another_rate(it.optimiser),
    "another moment": lambda it, patch: it.optimiser.state[it.network[0].weight].update(exp_avg=torch.ones(3, 2)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_change_between_calls_is_followed_and_replayed(edit, device, replays, capsys):
    expected = trained(Student(), eager, edit)
    assert not expected.allclose(trained(Student(), eager))
    assert_close(trained(Student(), graphed, edit), expected)
    assert len(replays) > HALFWAY + 4
    assert capsys.readouterr().out == ""


def student_with(target=lambda _: 0.0, between_calls=Student.between_calls, **parts):
    """`parts` are functions of the student, which make more attributes."""
    student = type("Edited", (Student,), {"target": target, "between_calls": between_calls})()
    vars(student).update({name: build(student) for name, build in parts.items()})
    return student


def counted(student):
    student.steps += 1
    return float(student.steps % 20 == 0)


def late_unfreeze(student):
    student.network.requires_grad_(True) if counted(student) else None
    return 0.0


def running_total(student):
    student.level = student.level + 1
    return student.level


def scheduled(student):
    return torch.optim.lr_scheduler.StepLR(student.optimiser, 20)


HABITS = {
    "a counter in the function": ("steps", {"target": counted}),
    "an unfreeze by that counter": ("steps", {"target": late_unfreeze}),
    "a counter in the loop": (
        "steps",
        {"target": lambda it: it.steps // 20, "between_calls": lambda it, _: counted(it)},
    ),
    "a schedule": ("weight", {"between_calls": lambda it, number: setattr(it.args, "weight", 1 + number)}),
    "a rate as a number": ("lr", {"between_calls": lambda it, n: it.optimiser.param_groups[0].update(lr=n / 99)}),
    "a list of losses": ("extras", {"target": lambda it: it.extras.append(0) or len(it.extras) // 20}),
    "a tensor that is rebound": ("level", {"target": running_total}),
    "a long cycle": ("turn", {"target": lambda it: next(it.turn), "turn": lambda _: itertools.cycle([0] * 19 + [1])}),
    "a count": ("turn", {"target": lambda it: next(it.turn) // 20, "turn": lambda _: itertools.count()}),
    "an iterator": ("turn", {"target": lambda it: next(it.turn) // 20, "turn": lambda _: iter(range(99))}),
    "NumPy's generator": (
        "rng",
        {"target": lambda it: it.rng.random() // 0.9, "rng": lambda _: np.random.default_rng(0)},
    ),
    "Python's generator": ("rng", {"target": lambda it: it.rng.random() // 0.9, "rng": lambda _: random.Random(0)}),
    "a scheduler": ("last_epoch", {"between_calls": lambda it, n: n and it.scheduler.step(), "scheduler": scheduled}),
}


@pytest.mark.parametrize(("name", "habit"), HABITS.values(), ids=HABITS)
def test_a_value_that_keeps_changing_is_named_and_followed_eagerly(name, habit, device, capsys):
    assert_close(trained(student_with(**habit), graphed), trained(student_with(**habit), eager))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Student.update goes on eagerly, and more slowly, because {name} keeps changing.")


def test_a_short_cycle_is_found_before_any_replay(device, capsys):
    habit = {"target": lambda it: next(it.turn), "turn": lambda _: itertools.cycle([3, 7])}
    assert_close(trained(student_with(**habit), graphed), trained(student_with(**habit), eager))
    assert f"of {__file__}, add(tensor, 3) took the place of add(tensor, 7). Keep" in capsys.readouterr().out


def test_schedules_in_tensors_are_replayed(device, replays, capsys):
    def anneal(student, number):
        student.level.fill_(number)
        student.args.weight = float("1")  # equal, if not the same object
        set_learning_rate(student.optimiser, 1 / (10 + number))

    habit = {"target": Student.target, "between_calls": anneal}
    assert_close(trained(student_with(**habit), graphed), trained(student_with(**habit), eager))
    assert (len(replays), capsys.readouterr().out) == (CALLS - 4 - 2, "")


@pytest.mark.parametrize("count", [len, lambda replay: replay.added])
def test_a_rare_branch_on_the_replays_length_is_taken(count, device, capsys):
    replay, seen = make(100, device), []
    add(replay, [0])
    rows = len(replay)
    is_due = graphed(lambda: torch.full((), count(replay) == 10 * rows), device)
    for number in range(CALLS):
        add(replay, [number])
        seen.append(is_due().item())
    assert seen == [number == 8 for number in range(CALLS)]
    assert "which keeps changing" in capsys.readouterr().out


def test_what_is_out_of_reach_is_found_by_the_next_check(device, monkeypatch, capsys):
    ready = graphed(lambda: torch.full((), float("READY" in os.environ)), device)
    seen = [ready().item() for _ in range(HALFWAY)]
    monkeypatch.setenv("READY", "1")
    seen += [ready().item() for _ in range(CALLS - HALFWAY)]
    assert seen == [0] * 13 + [1] * (CALLS - 13)
    assert "full([], 1.0) took the place of full([], 0.0). Up to 9 calls were replayed" in capsys.readouterr().out


def test_a_run_checks_once_more_before_it_ends(device, monkeypatch, capsys):
    monkeypatch.setattr(replayed, "_FIRST_GAP", 10**6)
    monkeypatch.setattr(time, "day", 0, raising=False)
    with Run(toy.Args(run_dir="run", total_timesteps=40, compile=True, cuda=device.type == "cuda")) as run:
        run.start()
        today = graphed(lambda: torch.full((), time.day), run.device)
        while run.running():
            run.step(*run.envs.random_actions())
            time.day = run.global_step // 30
            today()
    assert "full([], 1) took the place of full([], 0)" in capsys.readouterr().out


def test_a_step_on_gradients_from_outside_takes_each_new_one(device, capsys):
    weight = nn.Parameter(torch.zeros(()))
    optimiser = torch.optim.SGD([weight], 1.0)
    step = graphed(lambda: optimiser.step(), device)
    for gradient in range(CALLS):
        if gradient % 10 == 0:
            weight.grad = torch.tensor(gradient + 1.0)
        step()
    assert weight == -(10 * 1 + 10 * 11 + 4 * 21)
    assert capsys.readouterr().out == ""


def test_gradients_that_the_loop_steps_on_and_clears_add_up_as_in_an_eager_run(device):
    def weights_after(wrap, set_to_none):
        inner, outer = (torch.optim.SGD([nn.Parameter(torch.ones(()))], 0.01) for _ in range(2))
        weights = [each.param_groups[0]["params"][0] for each in (inner, outer)]

        def update(x):
            inner.zero_grad()
            (x * weights[0] * weights[1]).backward()
            inner.step()

        update = wrap(update, device)
        for number in range(CALLS):
            update(torch.tensor(number / 9))
            if number % 6 == 5:
                outer.step()
                outer.zero_grad(set_to_none)
        return weights

    for set_to_none in True, False:
        assert_close(weights_after(graphed, set_to_none), weights_after(eager, set_to_none))


def test_a_rebound_tensor_is_a_change_even_while_its_value_is_the_same(device, capsys):
    notes = {}
    clipped = graphed(lambda x: notes.update(is_clipped=x > 15), device)
    assert [clipped(x) or bool(notes["is_clipped"]) for x in torch.arange(CALLS)] == [x > 15 for x in range(CALLS)]
    assert "because is_clipped keeps changing." in capsys.readouterr().out


def test_the_callers_no_grad_and_autocast_hold(device):
    layer, x = nn.Linear(2, 2), torch.ones(2)
    forward = graphed(layer, device)
    with torch.inference_mode():
        assert not any(forward(x).requires_grad for _ in range(6))
    with torch.no_grad():
        assert_close(forward(x), layer(x))
        with torch.autocast(device.type):
            assert_close(forward(x), layer(x))
    assert forward(x).requires_grad


def test_arguments_by_name_and_sparse_ones_go_through_eagerly(device, capsys):
    named, dense = graphed(lambda x, by: by * x, device), graphed(torch.Tensor.to_dense, device)
    for x in torch.arange(6.0)[:, None]:
        assert (named(x, by=2), dense(x.to_sparse())) == (2 * x, x)
    assert capsys.readouterr().out.count("goes on eagerly") == 2


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Clipping(Reversal):
    @staticmethod
    def backward(_, gradient):
        return torch.tensor(gradient.cpu().numpy().clip(-1, 1), device=gradient.device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.autograd.grad(Reversal.apply(x.requires_grad_()).square().sum(), x),
        lambda x: torch.autograd.grad(Clipping.apply(x.requires_grad_()).square().sum(), x),
        lambda x: torch.vmap(lambda row: row.square().add_(1).sum())(x),
        lambda x: torch.func.grad(lambda y: y.square().sum())(x),
    ],
    ids=["an input's gradient", "NumPy in a backward pass", "vmap", "torch.func"],
)
def test_other_ways_to_differentiate_and_to_batch_give_eager_results(function, device):
    marked = graphed(function, device)
    for x in torch.randn(8, 3, 2):
        assert_close(marked(x.clone()), function(x.clone()))


def test_loggers_and_objects_that_raise_when_read_are_no_obstacle(device, capsys):
    def log(student, number):
        student.logger.setLevel(number)

    held = [weakref.proxy(Config()), random.SystemRandom(), nn.LazyLinear(1)]
    habit = {"between_calls": log, "logger": lambda _: logging.Logger("losses"), "held": lambda _: held}
    assert_close(trained(student_with(**habit), graphed), trained(student_with(**habit), eager))
    assert capsys.readouterr().out == ""


def test_a_graph_may_not_freeze_a_scalar_or_a_draw_of_the_cpu():
    def obstacle(function):
        (trace := Trace(function, "meta"))(torch.ones(2, device="meta"))
        return trace.obstacle

    coefficient = torch.ones(())
    assert obstacle(lambda x: x * torch.tensor(2.0)) is None
    assert obstacle(lambda x: x * coefficient).endswith(f"{__file__} it uses a tensor that is not on the run's device")
    assert obstacle(lambda x: x * torch.rand(())).startswith("it draws random numbers")


def test_a_proxy_that_answers_to_any_name_is_no_obstacle(device, capsys):
    proxy = type("Proxy", (), {"__slots__": (), "__getattr__": lambda *_: 2})()
    scaled = graphed(lambda x: x * proxy.factor, device)
    assert [scaled(torch.tensor(value)) for value in range(CALLS)] == [*range(0, 2 * CALLS, 2)]
    assert capsys.readouterr().out == ""


def test_a_closures_variable_that_the_function_rebinds_keeps_it_eager(device, capsys):
    total = torch.zeros(())

    def add_up(x):
        nonlocal total
        total = total + x
        return total

    compiled = graphed(add_up, device)
    assert [compiled(torch.ones(())) for _ in range(15)] == [*range(1, 16)]
    assert "because total keeps changing." in capsys.readouterr().out


def test_one_marked_function_may_call_another(compiler, replays, capsys):
    double = graphed(lambda x: 2 * x, CPU)
    quadruple = graphed(lambda x: double(double(x)), CPU)
    assert [(double(x), quadruple(x)) for x in torch.arange(CALLS)] == [(2 * x, 4 * x) for x in range(CALLS)]
    assert len(replays) > CALLS
    assert capsys.readouterr().out == ""


def test_a_loop_at_the_top_of_a_script_is_no_obstacle(compiler, replays, capsys):
    program = "double = graphed(lambda x: 2 * x, CPU)\nfor step in range(8): log.append(double(torch.tensor(step)))"
    exec(program, {"graphed": graphed, "CPU": CPU, "torch": torch, "log": (log := [])})
    assert (log, len(replays), capsys.readouterr().out) == ([*range(0, 16, 2)], 4, "")
