"""IQN's update can be replayed from a CUDA graph: checked on the meta device always, and on a GPU if there is one."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from algos.iqn import Args, train
from tests.algos.dqn.support import IMAGE
from tests.algos.iqn.support import make_learner, run_briefly
from tests.device_check import META, DeviceCheck
from tests.mixed import MIXED
from wrappers.training import graphed, set_learning_rate

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {
    "general": {"dueling": True},
    "paper": {"preset": "paper", "risk_measure": "cpw"},
    "an image beside a reading": {"space": MIXED, "recurrent": True, "unroll_steps": 2, "burn_in_steps": 1},
    "every option": {
        **{"space": IMAGE, "mask": [1, 1], "risk_measure": "wang", "discount_by_duration": True, "reward_max": 1.0},
        **{"prioritised": True, "recurrent": True, "unroll_steps": 2, "burn_in_steps": 1},
    },
}
every_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


@every_setting
def test_nothing_that_is_captured_touches_the_host(settings):
    learner = make_learner(device=META, **settings)
    with DeviceCheck():
        batch = learner.replay.sample(8)
        outputs = [*learner.agent.best_choice(batch.observation, batch.extra), *learner.update().values()]
        learner.copy_to_target()
    assert all(output.is_meta for output in outputs)


@needs_gpu
@every_setting
def test_eager_and_graphed_updates_agree(settings):
    def trained(wrap):
        learner = make_learner(device=CUDA, **settings | {"batch_size": 1})  # no row gets two priorities
        update, best_choice = wrap(learner.update), wrap(learner.agent.best_choice)
        for seed in range(8):
            torch.cuda.manual_seed(seed)
            learner.importance_exponent.fill_(seed / 8)
            update()
            learner.copy_to_target()
            batch = learner.replay.sample(8)
            _, memory = best_choice(batch.observation, batch.extra)
        return memory, learner.agent.state_dict()

    assert_close(trained(partial(graphed, device=CUDA)), trained(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
def test_the_graph_draws_new_fractions_and_follows_the_learning_rate():
    learner = make_learner([1], device=CUDA)
    update, bias = graphed(learner.update, CUDA), learner.agent.network.output.bias
    for _ in range(6):
        update()
    for rate in 0.0, 1e-3:
        before = bias.clone()
        set_learning_rate(learner.optimiser, rate)
        assert update()["losses/q_loss"] != update()["losses/q_loss"]
        assert torch.equal(bias, before) == (rate == 0)


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    run_briefly(tmp_path, cuda=True, recurrent=True, prioritised=True)
    assert train(Args(resume=tmp_path, cuda=False, total_timesteps=320))["global_step"] == 320
