"""Whatever a script passes to `graphed` can be replayed from a CUDA graph.

That is checked on the meta device always, by running the script's own loop there, and on a GPU if there is one.
"""

import collections
import contextlib
import copy
import itertools

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from tests.algos.support import cases, every_script, kinds, known, maskable, saved, tensors, tiny, train_tiny, witness
from tests.algos.tasks import KINDS, Witness
from tests.device_check import META, DeviceCheck, HostSyncError
from tests.scripts import SCRIPTS, script
from wrappers.training import Run, graphed
from wrappers.training.accelerate.trace import Trace

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def variants(name):
    """Label -> settings: each kind of action and of observation, the published method, and the script's own list."""
    found = {kind: witness(name, actions=next(iter(KINDS[kind]))) for kind in kinds(name)}
    if script(name).Args.presets.get("paper", {}) not in ({}, script(name).Args.presets["default"]):
        found["paper"] = witness(name) | {"preset": "paper"}
    masked = {"actions": maskable(name), "masks": "info"} if maskable(name) else {}
    options = known(name, n_step=3, discount_by_duration=True, max_grad_norm=10.0, reward_max=1.0)
    found["masks and options"] = witness(name, **masked) | options
    if script(name).Args.takes_images:
        found["an image and a vector"] = witness(name, observation="mixed", **masked)
    for label, settings in cases(name, "VARIANTS", {}).items():
        found[label] = settings | witness(name, **settings.get("env_kwargs", {}))
    return found


every_variant = pytest.mark.parametrize(
    ("name", "settings"),
    [pytest.param(name, each, id=f"{name}-{label}") for name in SCRIPTS for label, each in variants(name).items()],
)


class Finished(Exception):
    pass


class MetaRun(Run):
    """Trains on the meta device, which has shapes but no values to log, score or save."""

    def __init__(self, args):
        super().__init__(args)
        self.device = META

    def start(self, **parts):
        modules = [part for part in parts.values() if isinstance(part, torch.nn.Module)]
        assert all(tensor.is_meta for module in modules for tensor in (*module.parameters(), *module.buffers()))
        super().start(**parts)

    def log(self, metrics):
        pass

    def validate(self, policy):
        if isinstance(policy, Capture):
            policy(self.observation)

    def finish(self, policy):
        raise Finished


class BlindReads(TorchFunctionMode):
    """Lets the loop read a meta tensor, as it may read a GPU's. It gets 0 or True. A captured function may not."""

    READS = ("cpu", "item", "tolist", "__bool__", "__float__", "__int__")
    allowed = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.allowed and function.__name__ in self.READS and args[0].is_meta:
            return function(torch.full(args[0].shape, args[0].dtype == torch.bool, dtype=args[0].dtype))
        return function(*args, **kwargs or {})


class Capture:
    """Stands in for a graph. It checks the first call, and then replays its outputs, as meta operators are slow."""

    def __init__(self, function, reads):
        self.function, self.reads, self.shapes = function, reads, None

    def __call__(self, *inputs):
        assert all(isinstance(each, torch.Tensor) and each.is_meta for each in inputs), "an input is not on the device"
        shapes = [(each.shape, each.dtype) for each in inputs]
        if self.shapes is None:
            self.shapes, self.reads.allowed = shapes, False
            with DeviceCheck():
                self.outputs = (trace := Trace(self.function, "meta"))(*inputs)
            assert trace.obstacle is None
            self.reads.allowed = True
            assert all(each.is_meta for each in tensors(self.outputs)), "an output is not on the device"
        assert shapes == self.shapes, "the inputs have changed shape"
        return self.outputs


def train_on_meta(name, monkeypatch, **settings):
    """Returns what the script captured."""
    module, reads, captures = script(name), BlindReads(), []

    def capture(function, device):
        assert device == META
        captures.append(Capture(function, reads))
        return captures[-1]

    monkeypatch.setattr(module, "Run", MetaRun)
    monkeypatch.setattr(module, "graphed", capture, raising=False)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *_: None)  # which counts on the CPU unless it is on a GPU
    monkeypatch.setattr(Witness, "check", lambda *_: None)  # choice 0 may be shut
    never = {"eval_frequency": 0, "log_frequency": 10**6, "checkpoint_seconds": 1e6}
    # Few steps of many copies, and every kind of update at least once.
    often = known(name, num_envs=16, num_steps=4, num_minibatches=2, end_e=0.0, start_e=0.0)
    often |= known(name, policy_frequency=2, vae_start_episode=0, vae_frequency=10)
    with reads, pytest.raises(Finished):
        train_tiny(name, **never | often | settings)
    return captures


@every_variant
def test_nothing_that_is_captured_touches_the_host(name, settings, monkeypatch):
    captures = train_on_meta(name, monkeypatch, **settings)
    assert [each.function for each in captures if each.shapes is None] == [], "these were never called"


PLANTED = {
    "item": (lambda x: x * x.sum().item(), RuntimeError, "meta tensors"),
    "if": (lambda x: x if x.sum() > 0 else -x, RuntimeError, "meta tensors"),
    "selection": (lambda x: x * x[x > 0].sum(), NotImplementedError, "nonzero"),
    "download": (lambda x: x.cpu(), HostSyncError, "copies between devices"),
    "upload": (lambda x: x * torch.ones(1).to(x.device), HostSyncError, "copies between devices"),
    "host index": (lambda x: x[torch.arange(len(x))], HostSyncError, "mixes devices"),
    "masked assignment": (lambda x: x.index_put((x > 0,), x.sum()), HostSyncError, "boolean index"),
    "Normal.sample": (lambda x: torch.normal(x, x), HostSyncError, "spread"),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode], ids=["plain", "inference mode"])
@pytest.mark.parametrize(("fault", "error", "message"), PLANTED.values(), ids=PLANTED)
def test_the_check_knows_each_kind_of_host_sync(fault, error, message, mode):
    with BlindReads() as reads, mode(), pytest.raises(error, match=message):
        Capture(fault, reads)(torch.ones(3, device=META))


def test_the_check_catches_a_host_sync_planted_in_a_script(monkeypatch):
    monkeypatch.setattr("algos.ddpg.inverted_gradient", lambda gradient, action: gradient.cpu())
    with pytest.raises(HostSyncError, match="copies between devices"):
        train_on_meta("ddpg", monkeypatch, **witness("ddpg"))


@needs_gpu
@every_variant
def test_eager_and_graphed_runs_agree(name, settings, monkeypatch):
    """Each call has a seed of its own, so a graph that replayed its noise, or a stale schedule, would disagree."""

    def trained(folder, wrap):
        seeds = itertools.count()

        def seeded(function, device):
            function = wrap(function, device)
            return lambda *inputs: (torch.cuda.manual_seed(next(seeds)), function(*inputs))[1]

        monkeypatch.setattr(script(name), "graphed", seeded, raising=False)
        train_tiny(name, folder, cuda=True, total_timesteps=2 * tiny(name).total_timesteps, **settings)
        return tensors(saved(folder)["parts"])

    if getattr(tiny(name, **settings), "prioritised", False):
        settings = settings | {"batch_size": 1}  # no row gets two priorities
    assert_close(trained("graphed", graphed), trained("eager", lambda function, _: function), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=needs_gpu)], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", [name for name in SCRIPTS if hasattr(script(name), "set_learning_rate")])
def test_a_changed_learning_rate_reaches_the_updates(name, cuda, monkeypatch):
    """Over the fourth fifth of a run, long after any capture, every rate that the script sets is 0."""
    module, history, runs = script(name), collections.defaultdict(list), []
    set_learning_rate, start = module.set_learning_rate, Run.start

    def set_or_stop(optimiser, rate):
        fifth = 5 * (runs[0].global_step - 1) // runs[0].args.total_timesteps
        matrices = [weights.detach() for weights in optimiser.param_groups[0]["params"] if weights.ndim > 1]
        history[optimiser].append((fifth, copy.deepcopy(matrices)))
        set_learning_rate(optimiser, 0.0 if fifth == 3 else 0.01)

    monkeypatch.setattr(Run, "start", lambda run, **parts: runs.append(run) or start(run, **parts))
    monkeypatch.setattr(module, "set_learning_rate", set_or_stop)
    settings = known(name, anneal_lr=True, train_frequency=8, num_steps=4, eval_frequency=0)
    train_tiny(name, cuda=cuda, **witness(name), **settings, total_timesteps=320)
    assert history
    for rates in history.values():
        pairs = itertools.pairwise(rates)
        moved = {fifth for (fifth, before), (_, after) in pairs if not all(map(torch.equal, before, after))}
        assert moved & {2, 3, 4} == {2, 4}


@needs_gpu
@every_script
def test_a_run_on_a_gpu_resumes_on_a_cpu(name):
    module, total = script(name), 2 * tiny(name).total_timesteps
    first = train_tiny(name, cuda=True)
    second = module.train(module.Args(resume="run", cuda=False, total_timesteps=total))
    assert second["global_step"] == total
    assert second["updates"] > first["updates"]
