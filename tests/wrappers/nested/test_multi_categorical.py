import math

import numpy as np
import pytest
import torch
from torch.distributions import Categorical
from torch.testing import assert_close

from wrappers.nested import MultiCategorical


def draw(seed, count):
    torch.manual_seed(seed)
    sizes = np.random.default_rng(seed).integers(1, 6, count).tolist()
    rows = [torch.rand(8, size).argsort(dim=1) <= size // 2 for size in sizes]
    return sizes, torch.randn(8, sum(sizes)), rows


@pytest.mark.parametrize(("seed", "count"), list(enumerate([1, 2, 5, 40, 200])))
def test_each_choice_is_its_own_masked_categorical(seed, count):
    sizes, logits, rows = draw(seed, count)
    many, allowed = MultiCategorical(sizes), torch.cat(rows, dim=1)
    singles = [
        Categorical(logits=own.where(row, -math.inf)) for own, row in zip(logits.split(sizes, 1), rows, strict=True)
    ]
    assert torch.equal(many.mode(logits, allowed), torch.stack([each.mode for each in singles], dim=1))
    choices = many.sample(logits, allowed)
    expected = torch.stack([each.log_prob(own) for each, own in zip(singles, choices.T, strict=True)], dim=1)
    assert expected.isfinite().all()
    assert_close(many.log_probs(logits, allowed).gather(1, many.places(choices)), expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_two_forms_of_a_mask_give_the_same_distribution(seed):
    sizes, logits, rows = draw(seed, 3)
    joint = (rows[0][:, :, None, None] & rows[1][:, None, :, None] & rows[2][:, None, None, :]).flatten(1)
    every, probabilities = torch.cartesian_prod(*map(torch.arange, sizes)), []
    for many, allowed in (MultiCategorical(sizes), torch.cat(rows, 1)), (MultiCategorical(sizes, True), joint):
        probabilities.append(
            (many.log_probs(logits, allowed)[:, many.places(every)].sum(2).exp(), many.mode(logits, allowed))
        )
    assert_close(*probabilities)
