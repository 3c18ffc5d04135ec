"""Planning and updates can be replayed from CUDA graphs: checked on the meta device always, and on any GPU."""

from functools import partial

import pytest
import torch
from gymnasium.spaces import Discrete
from torch.testing import assert_close

from algos import mpc
from tests.algos.mpc.support import BRIEF, CONTINUOUS, linear_reward, make_learner
from tests.device_check import META, DeviceCheck, HostSyncError
from wrappers.training import graphed, set_learning_rate

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {
    "paper": {"actions": CONTINUOUS, "preset": "paper", "num_plans": 8, "hidden_size": 8},
    "discrete": {"actions": Discrete(3), "cem_iterations": 2, "probabilistic": True},
    "hybrid": {"masked": True, "cem_iterations": 2, "discount_by_duration": True, "function": linear_reward},
}


def graphed_functions(learner, device):
    """Everything that `train` captures, as functions without arguments."""
    observation = torch.ones(8, learner.agent.task.observation_size, device=device)
    return partial(learner.agent.act, observation), learner.update


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_nothing_that_is_captured_touches_the_host(settings):
    plan, update = graphed_functions(make_learner(device=META, **settings), META)
    with DeviceCheck():
        outputs = *plan(), *update().values()
    assert all(output.is_meta for output in outputs)


def test_the_check_catches_a_reward_function_that_leaves_the_device():
    plan, _ = graphed_functions(make_learner(device=META, function=lambda s, *_: s[:, 0].cpu()), META)
    with pytest.raises(HostSyncError, match="copies between devices"), DeviceCheck():
        plan()


@needs_gpu
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_eager_and_graphed_calls_agree(settings):
    def results(wrap):
        learner = make_learner(device=CUDA, **settings)
        plan, update = map(wrap, graphed_functions(learner, CUDA))
        for seed, function in enumerate([update, plan] * 6):
            torch.cuda.manual_seed(seed)
            last = function()
        return learner.agent.state_dict(), last

    assert_close(results(partial(graphed, device=CUDA)), results(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
def test_replays_draw_new_plans():
    plan = graphed(graphed_functions(make_learner(device=CUDA, **SETTINGS["paper"]), CUDA)[0], CUDA)
    *_, before, after = (plan()[1] for _ in range(8))
    assert not torch.equal(before, after)


@needs_gpu
def test_a_changed_learning_rate_reaches_the_graph_and_its_weight_decay():
    learner = make_learner(device=CUDA, weight_decay=0.5)
    update, weight = graphed(learner.update, CUDA), learner.agent.model.weights[0]
    for _ in range(6):
        update()
    for rate in 0.0, 1e-3:
        before = weight.clone()
        set_learning_rate(learner.optimiser, rate)
        update()
        assert torch.equal(weight, before) == (rate == 0)


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    mpc.train(mpc.Args(**BRIEF | {"cuda": True}, env_id="Linear-v0", run_dir=tmp_path))
    assert mpc.train(mpc.Args(resume=tmp_path, cuda=False, total_timesteps=96))["global_step"] == 96
