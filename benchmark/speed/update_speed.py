"""What one update costs, eager and with --compile, beside its bare matrix products; and what compiling costs.

    python -m benchmark.speed update_speed

An update is the one that a real run passes to `graphed`, with its sampling, backward pass and optimiser. Its products
are those of an eager call, alone, as calls of torch's, and again as our own loops. The limit
is the quicker of the two. The clock is CPU time on one thread, and each figure is the median of alternating turns.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmark.speed import peer_speed
from benchmark.speed.peer_speed import Case
from benchmark.speed.timing import train_quietly
from wrappers.training import graphed
from wrappers.training.accelerate.compiler.compiled import Compiler
from wrappers.training.accelerate.compiler.program import calls_for
from wrappers.training.accelerate.graphed import compiling

CPU = torch.device("cpu")
CASES = [
    *peer_speed.CASES,
    Case("ppo", "Platform-v0", "general", 4096),
    Case("hyar", "Platform-v0", "general", 4096, {"pretrain_updates": 8}),
]
PRODUCTS = {"mm": torch.mm, "addmm": torch.mm, "bmm": torch.bmm, "baddbmm": torch.bmm}


@dataclass
class Args:
    turns: int = 9
    """Timings behind each figure."""
    only: str = ""
    """Only the cases whose script, task or settings contain this, as the table names them."""


class Products(TorchDispatchMode):
    """Collects the matrix products, without their biases."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if product := PRODUCTS.get(operation.overloadpacket.__name__):
            self.calls.append(partial(product, args[-2].detach(), args[-1].detach()))
        return result

    def run(self) -> None:
        for call in self.calls:
            call()


def with_children() -> float:
    """CPU seconds so far, the C++ compiler's included."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def train(case: Case, compiled: bool) -> tuple[Callable[[], Any], float]:
    """The update that a short run called most, with its last inputs; and the run's CPU seconds of compiling."""
    calls: dict[Callable[..., Any], list[Callable[[], Any]]] = {}
    spent = [0.0]

    def noting(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        replayed = graphed(function, device)
        if "update" not in getattr(function, "func", function).__name__:
            return replayed

        def call(*inputs: torch.Tensor) -> Any:
            calls.setdefault(replayed, []).append(partial(replayed, *inputs))
            return replayed(*inputs)

        return call

    def build(*arguments: Any, usual: Callable[..., Any] = calls_for) -> Any:
        began, result = with_children(), usual(*arguments)
        spent[0] += with_children() - began
        return result

    with mock.patch.object(case.module, "graphed", noting), mock.patch(f"{Compiler.__module__}.calls_for", build):
        train_quietly(case.module, **case.settings(case.steps) | {"compile": compiled, "cuda": False})
    return max(reversed(calls.values()), key=len)[-1], spent[0]  # of TD3's two, the one with the actor


def seconds(function: Callable[[], Any], calls: int = 20) -> float:
    function()
    began = time.process_time()
    for _ in range(calls):
        function()
    return (time.process_time() - began) / calls


def measure(case: Case, turns: int) -> list[float]:
    """Seconds: an update, eager and compiled; its products, by torch and by our loops; compiling, anew and cached."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        (_, anew), (compiled, cached), (eager, _) = train(case, True), train(case, True), train(case, False)
        with Products() as products:
            eager()
        with compiling(True, CPU):
            sides = eager, compiled, products.run, graphed(products.run, CPU)
        rounds = [[seconds(side) for side in sides] for _ in range(turns + 1)][1:]
    return [*map(statistics.median, zip(*rounds, strict=True)), anew, cached]


def table_row(case: Case, *figures: float) -> str:
    *times, anew, cached = figures
    cells = [f"{1e6 * each:,.0f}" for each in times]
    cells += [f"{times[1] / min(times[2:]):.1f}", f"{anew:.1f}", f"{cached:.2f}"]
    return f"{case.cells} {' | '.join(cells)} |"


def main(args: Args) -> None:
    cases = [case for case in CASES if args.only in case.cells]
    if args.turns < 1 or not cases:
        sys.exit("Give --turns of at least 1, and an --only that some case has, such as ppo or general.")
    peer_speed.require_compiler()
    torch.set_num_threads(1)
    columns = "Eager, µs | Compiled | Products, by torch | By our loops | Compiled / limit | Compiling, s | Cached"
    print(f"| Script | Task | Settings | {columns} |\n{'|---' * 3}{'|--:' * 7}|")
    for case in cases:
        print(table_row(case, *measure(case, args.turns)), flush=True)
