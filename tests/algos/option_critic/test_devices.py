"""Option-Critic can be replayed from CUDA graphs: checked on the meta device always, and on a GPU if there is one."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from algos.option_critic import Args, train
from tests.algos.dqn.support import IMAGE
from tests.algos.option_critic.support import TABLES, add_steps, make_learner, run_briefly
from tests.device_check import META, DeviceCheck
from tests.mixed import MIXED
from wrappers.training import graphed

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {
    "general": {},
    "paper": {"preset": "paper"},
    "tables": TABLES | {"learning_rate": 0.001},
    "every option": {"space": IMAGE, "masked": True, "discount_by_duration": True, "baseline": False},
    "an image and a vector": {"space": MIXED, "masked": True},
}
every_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def captured(learner, wrap=lambda function: function):
    """A function that calls everything that a run captures, once each."""
    batch = add_steps(learner)
    functions = learner.agent.explore, learner.update_policies, learner.update_terminations, learner.update_critic
    explore, update_policies, update_terminations, update_critic = map(wrap, functions)
    inputs = batch.observation, batch.option, batch.terminated.bool(), batch.reward.new_tensor(0.5)
    return lambda: (explore(*inputs), update_policies(*batch) | update_terminations(*batch) | update_critic())


@every_setting
def test_nothing_that_is_captured_touches_the_host(settings):
    learner = make_learner(META, **settings)
    step = captured(learner)
    with DeviceCheck():
        acted, metrics = step()
        learner.copy_to_target()
    assert all(output.is_meta for output in (*acted, *metrics.values()))


@needs_gpu
@every_setting
def test_eager_and_graphed_updates_agree(settings):
    def trained(wrap):
        learner = make_learner(CUDA, **settings)
        step = captured(learner, wrap)
        for seed in range(8):
            torch.cuda.manual_seed(seed)
            outputs = step()
            learner.copy_to_target()
        return outputs, learner.agent.state_dict()

    assert_close(trained(partial(graphed, device=CUDA)), trained(lambda function: function), atol=1e-3, rtol=1e-3)


@needs_gpu
@every_setting
def test_the_graphs_draw_new_noise_and_follow_the_learning_rates(settings):
    learner = make_learner(CUDA, **settings | {"advantage_offset": 0.1})
    step, agent = captured(learner, partial(graphed, device=CUDA)), learner.agent
    for _ in range(6):
        step()
    weights = [head.weight for head in (agent.critic.output, agent.policy_head, agent.termination_head)]
    for share in 0.0, 1.0:
        before = [weight.clone() for weight in weights]
        learner.anneal(share)
        assert len({tuple(step()[0][1].tolist()) for _ in range(8)}) > 1
        assert list(map(torch.equal, weights, before)) == [share == 0] * 3


@needs_gpu
@pytest.mark.parametrize("preset", ["general", "paper"])
def test_a_run_on_a_gpu_resumes_on_a_cpu(preset, tmp_path):
    run_briefly(tmp_path, cuda=True, preset=preset, max_episode_steps=10, actor_batch_size=3)
    assert train(Args(resume=tmp_path, cuda=False, total_timesteps=320))["global_step"] == 320
