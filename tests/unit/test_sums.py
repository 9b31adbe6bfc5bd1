import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from numgap.analysis.aggregate.tasks import TaskSums
from numgap.numerics.metrics import measure, sums_of
from numgap.numerics.quick_sums import quick_sums

pairs = st.integers(0, 40).flatmap(lambda n: arrays(np.float32, (2, n))).map(torch.from_numpy)


def figures(sums):
    return pytest.approx(dataclasses.astuple(sums)[:8], rel=1e-6, nan_ok=True)


@given(pairs)
def test_the_quick_pass_gives_the_plain_figures(pair):
    assert dataclasses.astuple(measure([pair]))[:4] == pytest.approx(
        dataclasses.astuple(quick_sums(*pair).metrics())[:4], rel=1e-9, nan_ok=True
    )
    assert quick_sums(*pair).max_ulp == pytest.approx(sums_of(*pair).max_ulp, nan_ok=True)


@given(arrays(st.sampled_from([np.int64, np.bool_]), (2, 5)).map(torch.from_numpy), st.booleans())
def test_the_quick_pass_gives_the_plain_figures_of_integers(pair, is_same):
    pair = pair[[0, 0]] if is_same else pair
    assert quick_sums(*pair) == sums_of(*pair)


@given(st.integers(0, 2**32 - 1), st.integers(0, 30))
def test_sums_merge_as_if_the_tensors_were_joined(seed, cut):
    pair = torch.randn(2, 30, generator=torch.Generator().manual_seed(seed))
    merged = sums_of(*pair[:, :cut]) + sums_of(*pair[:, cut:])
    assert dataclasses.astuple(merged)[:8] == figures(sums_of(*pair))


@given(st.integers(0, 2**32 - 1))
def test_the_tasks_figures_are_torchs(seed):
    right, noise = torch.randn(2, 3, 4, 6, generator=torch.Generator().manual_seed(seed)).double()
    seen, mask = right + noise, torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1]]).bool()

    def damage(task):
        return TaskSums.of(task, right, seen, mask, (0, 0)).damage(task)

    last = torch.arange(3), torch.tensor([1, 3, 3])
    for task, rows in (("classify", mask), ("generate", last)):
        both = [torch.distributions.Categorical(logits=each[rows]) for each in (right, seen)]
        assert damage(task).kl_divergence == pytest.approx(
            torch.distributions.kl_divergence(*both).mean()
        )
        agrees = right[rows].argmax(-1) == seen[rows].argmax(-1)
        assert damage(task).top1_agreement == pytest.approx(agrees.double().mean())
    cosines = torch.cosine_similarity(*((each * mask[..., None]).sum(1) for each in (right, seen)))
    assert (damage("embed").cosine, damage("embed").worst_cosine) == pytest.approx(
        (cosines.mean().item(), cosines.min().item())
    )


def test_a_nan_is_no_agreement():
    right = torch.tensor([[2.0, 1.0]])
    damage = TaskSums.of("classify", right, right * math.nan, None, (4, 0)).damage("classify")
    assert damage.top1_agreement == 0 and math.isnan(damage.kl_divergence)
    assert damage.first_difference.sample == 4
