"""DQN's update can be replayed from a CUDA graph: checked on the meta device always, and on a GPU if there is one."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from algos.dqn import Args, train
from tests.algos.dqn.support import IMAGE, make_learner, run_briefly
from tests.device_check import META, DeviceCheck
from tests.mixed import MIXED
from wrappers.training import graphed, set_learning_rate

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {
    "general": {},
    "paper": {"preset": "paper", "optimiser": "rmsprop", "max_grad_norm": 10.0},
    "every option": {"space": IMAGE, "masked": True, "optimiser": "graves", "discount_by_duration": True},
    "an image and a vector": {"space": MIXED, "masked": True, "action_gap": 0.5},
}
every_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


@every_setting
def test_nothing_that_is_captured_touches_the_host(settings):
    learner = make_learner(META, **settings)
    with DeviceCheck():
        outputs = [learner.agent.q_values(learner.replay.sample(8).observation), *learner.update().values()]
        learner.copy_to_target()
    assert all(output.is_meta for output in outputs)


@needs_gpu
@every_setting
def test_eager_and_graphed_updates_agree(settings):
    def trained(wrap):
        learner = make_learner(CUDA, **settings)
        update, q_values = wrap(learner.update), wrap(learner.agent.q_values)
        for seed in range(8):
            torch.cuda.manual_seed(seed)
            update()
            learner.copy_to_target()
            values = q_values(learner.replay.sample(8).observation)
        return values, learner.agent.state_dict()

    assert_close(trained(partial(graphed, device=CUDA)), trained(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
@every_setting
def test_a_changed_learning_rate_reaches_the_graph(settings):
    learner = make_learner(CUDA, **settings)
    update, bias = graphed(learner.update, CUDA), learner.agent.q_network.output.bias
    for _ in range(6):
        update()
    for rate in 0.0, 1e-3:
        before = bias.clone()
        set_learning_rate(learner.optimiser, rate)
        update()
        assert torch.equal(bias, before) == (rate == 0)


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    run_briefly(tmp_path, cuda=True)
    assert train(Args(resume=tmp_path, cuda=False, total_timesteps=320))["global_step"] == 320
