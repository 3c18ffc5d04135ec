"""P-DQN's updates can be replayed from CUDA graphs: checked on the meta device always, and on a GPU if there is one."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from algos import pdqn
from tests.algos.pdqn.support import BRIEF, make_learner
from tests.device_check import META, DeviceCheck, HostSyncError
from wrappers.training import graphed

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

OPTIONS = {"masked": True, "n_step": 3, "discount_by_duration": True, "max_grad_norm": 10.0}
SETTINGS = {"mp-dqn": {}, "p-dqn, every option": OPTIONS | {"multi_pass": False}}


def graphed_functions(learner, device):
    """Everything that `train` captures, as functions without arguments."""
    observation = torch.ones(8, learner.agent.task.observation_size, device=device)
    return {
        "explore": partial(learner.agent.explore, observation, observation[:, :1, None], observation[0, 0] / 2),
        "critic": partial(learner.update, with_actor=False),
        "all": partial(learner.update, with_actor=True),
    }


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_nothing_that_is_captured_touches_the_host(settings):
    learner = make_learner(device=META, **settings)
    functions = graphed_functions(learner, META)
    with DeviceCheck():
        results = {name: function() for name, function in functions.items()}
    assert all(output.is_meta for output in (*results["explore"], *results["all"].values()))
    assert all(tensor.is_meta for tensor in learner.state_dict().values())


def test_the_check_catches_a_planted_host_sync(monkeypatch):
    learner = make_learner(device=META)
    monkeypatch.setattr(pdqn, "inverted_gradient", lambda gradient, action: gradient.cpu())
    with pytest.raises(HostSyncError, match="copies between devices"), DeviceCheck():
        learner.update(with_actor=True)


@needs_gpu
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_eager_and_graphed_updates_agree(settings):
    def trained(wrap):
        learner = make_learner(device=CUDA, **settings)
        functions = [wrap(function) for function in graphed_functions(learner, CUDA).values()]
        for seed, function in enumerate(functions * 6):
            torch.cuda.manual_seed(seed)
            function()
        return learner.state_dict()

    assert_close(trained(partial(graphed, device=CUDA)), trained(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    pdqn.train(pdqn.Args(**BRIEF, preset="paper", cuda=True, run_dir=tmp_path))
    assert pdqn.train(pdqn.Args(resume=tmp_path, cuda=False, total_timesteps=500))["global_step"] == 500
