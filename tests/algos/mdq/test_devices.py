"""MDQ's update can be replayed from a CUDA graph: checked on the meta device always, and on a GPU if there is one."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from algos import mdq
from tests.algos.mdq.support import BRIEF, EVERY_STAGE, READINGS, make_learner
from tests.device_check import META, DeviceCheck, HostSyncError
from wrappers.training import graphed, set_learning_rate

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {
    "paper": {"preset": "paper"},
    "every option": EVERY_STAGE | {"grid": "boundary", "autotune": False, "discount_by_duration": True},
}


def graphed_functions(learner, device):
    """Everything that `train` captures, as functions without arguments."""
    return partial(learner.agent.explore, torch.ones(8, READINGS, device=device)), learner.update


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_nothing_that_is_captured_touches_the_host(settings):
    learner = make_learner(device=META, **settings)
    explore, update = graphed_functions(learner, META)
    with DeviceCheck():
        outputs = *explore(), *update().values()
    assert all(tensor.is_meta for tensor in (*outputs, *learner.parameters(), *learner.buffers()))


def test_the_check_catches_a_planted_host_sync(monkeypatch):
    learner = make_learner(device=META)
    monkeypatch.setattr(mdq, "sample", lambda probabilities: probabilities.cpu())
    with pytest.raises(HostSyncError, match="copies between devices"), DeviceCheck():
        learner.update()


@needs_gpu
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_eager_and_graphed_updates_agree(settings):
    def trained(wrap):
        learner = make_learner(device=CUDA, **settings)
        functions = [wrap(function) for function in graphed_functions(learner, CUDA)]
        for seed, function in enumerate(functions * 6):
            torch.cuda.manual_seed(seed)
            function()
        return learner.state_dict()

    assert_close(trained(partial(graphed, device=CUDA)), trained(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
def test_replays_draw_new_actions_at_the_current_temperature():
    learner = make_learner(device=CUDA)
    explore = graphed(graphed_functions(learner, CUDA)[0], CUDA)
    *_, before, after = (explore()[1] for _ in range(8))
    assert not torch.equal(before, after)
    learner.agent.log_alpha.data.fill_(-18)
    assert torch.equal(explore()[1], explore()[1])


@needs_gpu
def test_a_changed_learning_rate_reaches_the_graph():
    learner = make_learner(device=CUDA)
    update = graphed(learner.update, CUDA)
    for _ in range(6):
        update()
    for rate in 0.0, 1e-3:
        before = learner.free_form.weight1.clone()
        set_learning_rate(learner.optimiser, rate)
        update()
        assert torch.equal(learner.free_form.weight1, before) == (rate == 0)


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    mdq.train(mdq.Args(**BRIEF, preset="general", cuda=True, run_dir=tmp_path))
    assert mdq.train(mdq.Args(resume=tmp_path, cuda=False, total_timesteps=800))["global_step"] == 800
