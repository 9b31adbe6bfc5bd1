"""The search for the layout in which another implementation holds a tensor."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from numgap.matching.by_value.layouts import Wanted

SHAPES = st.lists(st.integers(1, 5), min_size=2, max_size=5).filter(
    lambda s: torch.Size(s).numel() > 8
)


def drawn(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def found(tensor, other):
    fit = Wanted(tensor).fit(other, good_enough=0)
    assert fit.distance == 0
    return fit.layout.apply(other, tensor.shape)


@given(SHAPES, st.randoms(), st.booleans())
def test_any_permutation_is_undone_whichever_side_has_its_dimensions_merged(shape, draw, merges):
    tensor = drawn(shape)
    other = tensor.permute(draw.sample(range(len(shape)), len(shape)))
    tensor, other = (tensor, other.flatten(1)) if merges else (tensor.flatten(1), other)
    assert found(tensor, other).equal(tensor)


@given(st.integers(1, 4), st.sampled_from([4, 6, 16]), st.booleans(), st.booleans())
def test_rotary_pairs_are_reordered_either_way(heads, head, is_interleaved, is_time_first):
    tensor = drawn([2, 5, heads * head])
    halves = (2, head // 2) if is_interleaved else (head // 2, 2)
    other = tensor.unflatten(-1, (heads, *halves)).transpose(-1, -2).flatten(2)
    assert found(tensor, other.transpose(0, 1) if is_time_first else other).equal(tensor)


@given(st.integers(0, 2), st.integers(0, 30), st.integers(8, 20))
def test_a_block_of_a_larger_tensor_is_found(row, start, width):
    whole = drawn([3, 4, 50])
    tensor = whole[row, :, start : start + width]
    assert Wanted(tensor).fit_block(whole).layout.apply(whole, tensor.shape).equal(tensor)


@given(SHAPES.filter(lambda shape: torch.Size(shape).numel() > 100))
def test_an_unrelated_tensor_is_far_in_every_layout(shape):
    wanted = Wanted(drawn(shape))
    other = torch.randn(shape, generator=torch.Generator().manual_seed(99))
    assert wanted.fit(other, good_enough=0).distance > 0.7 * wanted.chance


def test_a_mask_is_not_found_in_the_scores_that_it_masks():
    mask = torch.zeros(2, 1, 8, 8)
    mask[..., 2:] = torch.finfo(torch.float32).min
    scores = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert Wanted(mask).fit_block(scores.masked_fill(mask < 0, -1e9)).distance > 0.2
