"""REINFORCE can be replayed from CUDA graphs: checked on the meta device always, and on a GPU if there is one."""

import pytest
import torch
from torch.testing import assert_close

from algos import reinforce
from tests.algos.reinforce.support import SPACES, make_episodes, make_learner
from tests.device_check import META, DeviceCheck, HostSyncError

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run_what_is_captured(learner):
    task = learner.agent.task
    observation = torch.ones(8, task.observation_size, device=META)
    chunk = torch.ones(reinforce.CHUNK, task.observation_size + task.actions.num_parameters + 3, device=META)
    with DeviceCheck():
        outputs = *learner.agent.explore(observation), learner.accumulate(chunk)
        learner.step()
    return outputs


@pytest.mark.parametrize("space", SPACES)
def test_r3_noise_and_updates_stay_on_the_device(space):
    learner = make_learner(SPACES[space], device=META, masked=space == "hybrid", weight_decay=0.1)
    assert all(output.is_meta for output in run_what_is_captured(learner))


def test_the_check_catches_a_planted_host_sync(monkeypatch):
    monkeypatch.setattr(reinforce, "gaussian_entropy", lambda variance: variance.cpu())
    with pytest.raises(HostSyncError, match="copies between devices"):
        run_what_is_captured(make_learner(device=META))


@needs_gpu
@pytest.mark.parametrize("space", SPACES)
def test_graphed_updates_agree_with_those_of_a_cpu(space):
    def trained(device):
        learner = make_learner(SPACES[space], device=device)
        for length in range(1, 1500, 200):
            learner.update(make_episodes(learner.agent.task, length, 5))
        return learner.agent.state_dict()

    assert_close(trained("cuda"), trained("cpu"), atol=1e-3, rtol=1e-3, check_device=False)


@needs_gpu
def test_a_run_on_a_gpu_resumes_on_a_cpu(tmp_path):
    reinforce.train(reinforce.Args(total_timesteps=1600, eval_episodes=1, cuda=True, run_dir=tmp_path))
    assert reinforce.train(reinforce.Args(resume=tmp_path, cuda=False, total_timesteps=3200))["global_step"] == 3200
