"""HyAR's updates can be replayed from CUDA graphs: checked on the meta device always, and on a GPU if there is one."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from algos import hyar
from tests.algos.hyar.support import BRIEF, make_learner
from tests.device_check import META, DeviceCheck, HostSyncError
from wrappers.training import graphed, set_learning_rate

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {
    "general": {},
    "paper": {"preset": "paper"},
    "every option": {"masked": True, "n_step": 3, "discount_by_duration": True},
    "search": {"masked": True, "search_actions": 8, "search_taken": 4, "latent_waves": 2},
    "shares and plain codes": {"value_max": 5.0, "reward_min": 0.0, "code_by_state": False},
}


def graphed_functions(learner, device):
    """Everything that `train` captures, as functions without arguments."""
    observation = torch.ones(8, learner.agent.task.observation_size, device=device)
    return {
        "explore": partial(learner.agent.explore, observation, observation[:, :1], random_share=0.1),
        "pretrain": partial(learner.update_representation, pretraining=True),
        "representation": partial(learner.update_representation, pretraining=False),
        "constraint": partial(learner.update_constraint, pretraining=False),
        "critics": partial(learner.update, with_actor=False),
        "all": partial(learner.update, with_actor=True),
    }


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_nothing_that_is_captured_touches_the_host(settings):
    learner = make_learner(META, **settings)
    functions = graphed_functions(learner, META)
    with DeviceCheck():
        results = {name: function() for name, function in functions.items()}
    assert all(output.is_meta for output in (*results["explore"], *results["all"].values()))
    assert all(tensor.is_meta for tensor in learner.state_dict().values())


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


@pytest.mark.parametrize(("fault", "error", "message"), PLANTED.values(), ids=PLANTED)
def test_the_check_catches_a_planted_host_sync(fault, error, message, monkeypatch):
    learner = make_learner(META)
    monkeypatch.setattr(hyar, "inverted_gradient", lambda gradient, action: fault(gradient))
    with pytest.raises(error, match=message), DeviceCheck():
        learner.update(with_actor=True)


@needs_gpu
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_eager_and_graphed_updates_agree(settings):
    def trained(wrap):
        learner = make_learner(CUDA, **settings)
        functions = [wrap(function) for function in graphed_functions(learner, CUDA).values()]
        for seed, function in enumerate(functions * 6):
            torch.cuda.manual_seed(seed)
            function()
        return learner.state_dict()

    assert_close(trained(partial(graphed, device=CUDA)), trained(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
def test_replays_draw_new_noise():
    explore = graphed(graphed_functions(make_learner(CUDA), CUDA)["explore"], CUDA)
    *_, before, after = (explore()[2] for _ in range(8))
    assert not torch.equal(before, after)


@needs_gpu
def test_a_changed_learning_rate_reaches_the_graph():
    learner = make_learner(CUDA)
    update = graphed(partial(learner.update, with_actor=False), CUDA)
    for _ in range(6):
        update()
    for rate in 0.0, 1e-3:
        before = learner.agent.critics.weight2.clone()
        set_learning_rate(learner.critic_optimiser, rate)
        update()
        assert torch.equal(learner.agent.critics.weight2, before) == (rate == 0)


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    hyar.train(hyar.Args(**BRIEF, preset="general", cuda=True, run_dir=tmp_path))
    assert hyar.train(hyar.Args(resume=tmp_path, cuda=False, total_timesteps=800))["global_step"] == 800
