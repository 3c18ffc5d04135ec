"""Clipping and scaling change what is learned, and never what is reported."""

import pytest

from tests.algos.support import having, identical, known, record_calls, saved, train_tiny, witness
from wrappers.training import RewardScaler, read_episodes


@pytest.mark.parametrize("name", having("reward_min", "reward_max"))
def test_rewards_are_clipped_for_training_only(name):
    summaries = {
        "plain": train_tiny(name, "plain", **witness(name)),
        "clipped": train_tiny(name, "clipped", **witness(name), reward_min=-0.5, reward_max=0.25),
        "paid less": train_tiny(name, "paid less", **witness(name, pay=[-0.5, 0.25])),
    }
    plain, clipped, paid_less = (saved(folder)["parts"]["agent"] for folder in summaries)
    assert identical(clipped, paid_less)
    assert not identical(clipped, plain)
    plain, clipped, paid_less = (
        (read_episodes(folder)["return"].tolist(), summary["eval_return"]) for folder, summary in summaries.items()
    )
    assert plain == clipped != paid_less


@pytest.mark.parametrize("name", having("fade_penalties"))
def test_penalties_are_forgiven_at_first_and_count_in_full_at_the_end(name, monkeypatch):
    softened, read = (record_calls(monkeypatch, RewardScaler, method) for method in ("soften", "forward"))
    train_tiny(name, "faded", **known(name, num_steps=2))
    softness = [call[1][0] for call in softened]
    assert (softness[0], softness[-1]) == (1, 0)
    assert softness == sorted(softness, reverse=True)
    assert any(0 < each < 1 for each in softness)
    assert {len(call[1]) for call in read} == {2}  # it is told which rewards end an episode
    softened.clear()
    train_tiny(name, "true", fade_penalties=False)
    assert {call[1][0] for call in softened} == {0}
