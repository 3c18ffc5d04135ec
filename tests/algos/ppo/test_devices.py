"""PPO's update can be replayed from a CUDA graph: checked on the meta device always, and on a GPU if there is one."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

from algos import ppo
from tests.algos.ppo.support import BRIEF, TANGLED, TANGLED_OWNERSHIP, box, make_learner, minibatch
from tests.device_check import META, DeviceCheck, HostSyncError
from tests.mixed import MIXED
from wrappers.training import graphed

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {
    "hybrid": {"observation_scaling": "standardise"},
    "continuous": {"actions": box(2), "clip_vloss": True, "squash_mean": True},
    "two choices": {"actions": TANGLED, "owners": TANGLED_OWNERSHIP, "joint_ratio": True},
    "mixtures": {"actions": TANGLED, "owners": TANGLED_OWNERSHIP, "mixture_components": 3},
    "two masked choices": {"actions": TANGLED, "masked": True, "observation_scaling": "bounds"},
    "images": {"actions": Discrete(3), "observations": Box(0, 1, (10, 10, 4), np.uint8)},
    "an image and a vector": {"observations": MIXED, "masked": True, "observation_scaling": "standardise"},
}


def learner_and_minibatch(device, settings):
    columns = [column.to(device) for column in minibatch(make_learner(**settings))]
    return make_learner(device=device, **settings), columns


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_nothing_that_is_captured_touches_the_host(settings):
    learner, columns = learner_and_minibatch(META, settings)
    explore = ppo.Agent.explore.__wrapped__  # inference mode would hide from the check what operators are made of
    with DeviceCheck():
        with torch.no_grad():
            actions = explore(learner.agent, columns[0])
        learner.anneal(0.5)
        log_ratio, losses = learner.update(*columns)
    assert all(tensor.is_meta for tensor in (*actions, log_ratio, *losses.values(), *learner.buffers()))


def test_the_check_catches_a_planted_host_sync(monkeypatch):
    learner, columns = learner_and_minibatch(META, {})
    monkeypatch.setattr(ppo, "standardised", lambda advantage: advantage.cpu())
    with pytest.raises(HostSyncError, match="copies between devices"), DeviceCheck():
        learner.update(*columns)


@needs_gpu
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_eager_and_graphed_updates_agree_and_follow_the_schedules(settings):
    def trained(wrap):
        learner, columns = learner_and_minibatch(CUDA, settings)
        update = wrap(learner.update)
        for remaining in 1, 1, 1, 1, 1, 0.5, 0.1, 0:
            learner.anneal(remaining)
            update(*columns)
        return learner.state_dict()

    assert_close(trained(partial(graphed, device=CUDA)), trained(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
def test_replays_draw_new_actions_and_update_the_scaling():
    learner, columns = learner_and_minibatch(CUDA, SETTINGS["hybrid"])
    explore = graphed(learner.agent.explore, CUDA)
    *_, before, after = (explore(columns[0]) for _ in range(8))
    assert not torch.equal(before[0], after[0])
    assert not torch.equal(before[1], after[1])
    assert learner.agent.scale.count == 8 * len(columns[0])


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    ppo.train(ppo.Args(**BRIEF, preset="general", cuda=True, run_dir=tmp_path))
    assert ppo.train(ppo.Args(resume=tmp_path, cuda=False, total_timesteps=128))["global_step"] == 128
