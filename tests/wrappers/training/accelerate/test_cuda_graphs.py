"""Each test that can also runs on the CPU, where `graphed` changes nothing, so that the test itself is checked."""

import copy

import pytest
import torch

from tests.wrappers.training import toy
from tests.wrappers.training.numbered import add, make
from wrappers.training import adam, graphed, load_run, set_learning_rate
from wrappers.training.accelerate.graphed import record_again
from wrappers.training.run.checkpoint import restore

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CALLS = 8  # the eager calls, the capture and several replays


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


class Learner:
    def __init__(self, network):
        self.network = copy.deepcopy(network)
        self.optimiser = adam(self.network.parameters(), 0.01)

    def update(self, x):
        loss = (self.network(x) - 1).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss.detach()}


def test_graphed_and_eager_updates_agree_also_when_two_graphs_share_a_network(device):
    network = torch.nn.Linear(3, 2, device=device)
    eager, fast = Learner(network), Learner(network)
    updates = [graphed(fast.update, device) for _ in range(2)]
    batches = torch.randn(2 * CALLS, 16, 3, device=device)
    losses = [updates[i % 2](batch) for i, batch in enumerate(batches)]  # all kept, so a later replay could spoil one
    torch.testing.assert_close(losses, [eager.update(batch) for batch in batches])
    torch.testing.assert_close(fast.network.state_dict(), eager.network.state_dict())


def test_a_python_number_is_read_anew_when_asked(device):
    factor = [2]
    times = graphed(lambda x: factor[0] * x, device)
    for factor[0] in 2, 3:
        assert [times(torch.ones((), device=device)).item() for _ in range(CALLS)] == factor * CALLS
        record_again()


def test_each_call_draws_new_noise(device):
    draw = graphed(lambda: torch.randn((), device=device), device)
    assert len({draw().item() for _ in range(CALLS)}) == CALLS


def test_sampling_sees_the_replay_grow(device):
    replay = make(100, device)
    newest = graphed(lambda: replay.sample(2000).observation.max(), device)
    for time in range(CALLS):
        add(replay, [time])
        assert newest().item() == 100 + time


@pytest.mark.parametrize("restored", [False, True])
def test_a_changed_learning_rate_takes_effect(device, restored):
    weight = torch.nn.Parameter(torch.zeros((), device=device))
    optimiser = adam([weight], 1.0)

    def update():
        optimiser.zero_grad()
        weight.backward()
        optimiser.step()

    if restored:
        on_the_cpu = adam([other := torch.nn.Parameter(torch.zeros(()))], 1.0)
        other.backward()
        on_the_cpu.step()
        restore(optimiser, on_the_cpu.state_dict())
    step = graphed(update, device)
    for rates in 1.0, 1.0 + 0.25:  # under a constant gradient, Adam moves by its rate
        for _ in range(CALLS):
            step()
        assert weight.item() == pytest.approx(-CALLS * rates, rel=1e-4)
        set_learning_rate(optimiser, 0.25)


def test_another_shape_gets_a_graph_of_its_own(device):
    total, sizes = graphed(lambda x: x.sum(), device), [4] * CALLS + [1, 4] * CALLS
    assert [total(torch.ones(size, device=device)).item() for size in sizes] == sizes


@needs_gpu
def test_a_run_moves_between_devices():
    toy.train(toy.Args(run_dir="run", cuda=True, total_timesteps=10))
    toy.train(toy.Args(resume="run", cuda=False, total_timesteps=20))
    toy.train(toy.Args(resume="run", cuda=True, total_timesteps=30))
    assert load_run("run", toy.Args)[2]["optimiser"]["state"][0]["step"] == 15


def test_adam_on_a_cpu_takes_exactly_torchs_steps():
    def trained(build):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(3)) for _ in range(2)]
        optimiser = build(weights, 0.1)
        optimiser.param_groups[0]["eps"] = 0.01
        for used in 1, 2, 2, 1, 2, 2:  # a parameter without a gradient must sit the step out
            optimiser.zero_grad(set_to_none=used == 1)
            sum(weight.square().sum() for weight in weights[:used]).backward()
            optimiser.step()
            set_learning_rate(optimiser, 0.05 * used)
        return weights, optimiser.state_dict()["state"]

    theirs = trained(lambda weights, rate: torch.optim.Adam(weights, rate, fused=True))
    torch.testing.assert_close(trained(adam), theirs, atol=0, rtol=0)
