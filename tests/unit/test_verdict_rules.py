"""Properties of the figure that decides a verdict."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numgap.ir.trace import Trace
from numgap.numerics.closeness import output_snr
from numgap.numerics.levels import MATCH_DB
from numgap.results.verdict import verdict_of

SIZES, SEEDS = st.integers(1, 300), st.integers(0, 2**16)


def noisy(size, snr_db, seed):
    random = torch.Generator().manual_seed(seed)
    right, noise = torch.rand(2, size, generator=random, dtype=torch.float64) + 0.5
    return right, right + noise * (right.norm() / noise.norm() * 10 ** (-snr_db / 20))


@given(st.lists(st.tuples(SIZES, st.floats(0, 120), st.floats(1e-3, 1e2)), min_size=1), SEEDS)
def test_the_worst_output_decides_whatever_the_sizes_and_scales(outputs, seed):
    pairs = [[t * scale for t in noisy(size, snr_db, seed)] for size, snr_db, scale in outputs]
    right, seen = zip(*pairs, strict=True)
    assert output_snr([right], [seen]) == pytest.approx(min(o[1] for o in outputs), abs=1e-3)


@given(SIZES, SIZES, st.integers(1, 10**6), st.integers(0, 10**9))
def test_indices_count_by_how_many_are_wrong_and_not_by_how_far(wrong, right, distance, first):
    indices = torch.arange(wrong + right) + first
    seen = indices + distance * (torch.arange(wrong + right) < wrong)
    snr_db = output_snr([[indices]], [[seen]])
    assert snr_db == pytest.approx(10 * math.log10((wrong + right) / wrong))
    assert output_snr([[indices]], [[indices]]) == math.inf


@given(st.floats(), st.lists(st.text(min_size=1), max_size=2))
def test_a_match_needs_its_figure_and_nothing_unchecked(snr_db, unchecked):
    verdict = verdict_of([], snr_db, unchecked)
    assert (verdict == "match") == (snr_db >= MATCH_DB and not unchecked)
    assert (verdict == "inconclusive") == bool(unchecked)


@pytest.mark.parametrize(("snr_db", "is_checked"), [(130, True), (20, False), (math.nan, False)])
def test_a_program_that_does_not_repeat_itself_is_unchecked_beyond_rounding(snr_db, is_checked):
    trace = Trace([])
    trace.mark_unrepeatable(snr_db)
    assert not trace.faithful
    assert (verdict_of([], math.inf, trace.unchecked) == "match") == is_checked
