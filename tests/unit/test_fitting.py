"""The numerics of repairs that keep the scheme: rounding, scales by channel, and intervals."""

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import Composed
from torch import nn

from numgap.frontend.export.exporter import export_model
from numgap.ir.inputs import Inputs
from numgap.numerics.intervals import mean_interval, proportion_interval
from numgap.numerics.layer_weights import (
    WeightFormat,
    least_error_scales,
    migrated,
    round_to_nearest,
    round_with_feedback,
)
from numgap.passes.rewrites import with_recipe
from numgap.repair.bar import Bar, Quality
from numgap.results.recipe import Address, Change, Recipe

FORMATS = [
    WeightFormat(-8, 7, 32, torch.bfloat16),
    WeightFormat(-127, 127, 96),
    WeightFormat(-8, 7, None),
]
seeds = st.integers(0, 10**6)


def scales_for(weight, format_):
    return least_error_scales(weight, format_, torch.ones(()), torch.full((len(weight),), 2.0**-40))


@given(seeds, st.sampled_from(FORMATS), st.sampled_from([1e-6, 1.0, 1e5]))
def test_fitted_scales_can_be_stored_and_beat_the_widest(seed, format_, size):
    weight = size * torch.randn(12, 96, generator=torch.Generator().manual_seed(seed)) ** 3
    weight[0], weight[1, :32] = 0, weight[1, :32].abs()
    scales, widest = scales_for(weight, format_), format_.widest_scales(weight).clamp(min=1e-30)
    assert (scales > 0).all() and scales.equal(scales.to(format_.scale_dtype).float())
    fitted, plain = (round_to_nearest(weight, s, format_).dequantized() for s in (scales, widest))
    assert (fitted - weight).norm() <= 1.001 * (plain - weight).norm()


@given(seeds, st.sampled_from(FORMATS), st.sampled_from([1, 3]))
def test_feedback_lowers_the_error_on_new_inputs(seed, format_, groups):
    torch.manual_seed(seed)
    weight, mixing = torch.randn(12, 96), torch.randn(groups, 12, 96)
    seen, new = torch.randn(2, groups, 400, 12) @ mixing + 0.3 * torch.randn(2, groups, 400, 96)
    scales = scales_for(weight, format_)
    rounded, lost = round_with_feedback(weight, scales, format_, seen.mT @ seen / 400)

    def error(each):
        return (new @ (each.dequantized() - weight).view(groups, -1, 96).mT).square().mean()

    assert format_.qmin <= rounded.integers.min() <= rounded.integers.max() <= format_.qmax
    assert error(rounded) < 0.7 * error(round_to_nearest(weight, scales, format_))
    assert error(rounded) < lost.mean()


@given(seeds, st.sampled_from([1, 2, 6]))
def test_a_migrated_weight_makes_up_for_both_scales(seed, groups):
    torch.manual_seed(seed)
    x, weight = torch.randn(1, 6, 5, 5), torch.randn(12, 6 // groups, 3, 3)
    inputs, outputs = torch.randn(6, 1, 1).exp(), torch.randn(12, 1, 1).exp()
    scaled = F.conv2d(x / inputs, migrated(weight, inputs, outputs), groups=groups)
    assert torch.allclose(scaled * outputs, F.conv2d(x, weight, groups=groups), atol=1e-4)


def block():
    def forward(m, x):
        hidden = m.norm(x)
        gated = F.silu(m.gate(hidden)) * m.up(hidden)
        return F.linear(x + m.down(gated), m.up.weight)

    layers = {"gate": nn.Linear(4, 6), "up": nn.Linear(4, 6), "down": nn.Linear(6, 4)}
    return Composed(forward, norm=nn.LayerNorm(4), **layers), Inputs((torch.randn(3, 4),), {})


def scaling(module, op, **scales):
    tensors = {side: scale.numpy() for side, scale in scales.items()}
    return Change(module, "migrate_scales", (Address(module, op),), tensors=tensors)


def migrated_block(changes):
    model, example = block()
    program = with_recipe(export_model(model, example), Recipe("", tuple(changes)), example, None)
    assert torch.allclose(program.module()(*example.args), model(*example.args), atol=1e-5)
    return sum(node.target is torch.ops.aten.mul.Tensor for node in program.graph.nodes) - 1


def test_scales_fold_into_norms_and_gates_and_any_part_of_them_is_exact():
    narrow, wide = torch.tensor([1.0, 9, 0.1, 3]), torch.tensor([5.0, 1, 0.2, 1, 30, 2])
    changes = [
        scaling("gate", "linear", input=narrow),
        scaling("up", "linear", input=narrow, output=wide),
        scaling("", "mul", other=wide, output=wide),
        scaling("down", "linear", input=wide),
    ]
    assert migrated_block(changes) == 0
    assert migrated_block(changes[1:3]) == 2


def test_scales_that_an_operator_does_not_pass_are_refused():
    wide = torch.arange(1.0, 7)
    with pytest.raises(Exception, match="changes the model's outputs"):
        migrated_block([scaling("", "silu", input=wide, output=wide)])


@given(st.integers(1, 200), st.floats(0, 1))
def test_independent_predictions_get_wilsons_interval(count, part):
    hits = round(part * count)
    expected = scipy.stats.binomtest(hits, count).proportion_ci(method="wilson")
    found = proportion_interval([1] * hits + [0] * (count - hits), [1] * count)
    assert found == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize("clusters", [6, 30])
def test_intervals_cover_the_truth_when_a_texts_tokens_go_together(clusters):
    torch.manual_seed(0)
    covered = torch.zeros(2)
    for chances in torch.rand(400, clusters, 1) * 0.6 + 0.2:
        hits = (torch.rand(clusters, 50) < chances).sum(1).tolist()
        intervals = (f(hits, [50] * clusters) for f in (proportion_interval, mean_interval))
        covered += torch.tensor([low < 0.5 < high for low, high in intervals]) / 400
    assert (covered > 0.9).all() and (covered < 0.99).all()


def test_a_missed_bar_is_tightened_beyond_what_was_expected():
    bar = Bar(min_snr=20, min_top1=0.9, max_kl=0.1)
    expected = Quality(21, None, 0.95, 0.08)
    aim = bar.tightened(expected, Quality(22, None, 0.88, 0.16))
    assert aim.min_snr == 20 and 0.97 < aim.min_top1 <= 1 and aim.max_kl < 0.05
    assert bar.is_met(expected) and not aim.is_met(expected)
