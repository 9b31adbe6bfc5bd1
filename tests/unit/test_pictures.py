import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import ROOT, Composed

import numgap
from numgap.analysis.histograms import histogram, pictures_of
from numgap.results.report.pictures import Mark
from numgap.results.training.log import summary_of
from numgap.training.logs.grid import grid_of

values = st.one_of(*(arrays(kind, st.integers(0, 30)) for kind in (np.float32, np.float64)))
marks = st.lists(st.builds(Mark, st.just("limit"), st.floats(width=32)), max_size=2)


@given(values, values, marks, st.booleans())
def test_a_histogram_counts_every_value_once(reference, target, limits, by_magnitude):
    with np.errstate(all="ignore"):
        bins = histogram([reference], [target], limits, by_magnitude=by_magnitude)
    if bins is None:
        assert not np.isfinite(reference).any() and not np.isfinite(target).any()
        return
    assert math.isfinite(bins.low) and math.isfinite(bins.high) and bins.low < bins.high
    for side, (counts, own) in enumerate([(bins.reference, reference), (bins.target, target)]):
        apart = bins.nonfinite[side] + bins.zeros[side] * bins.is_logarithmic
        assert sum(counts) + apart == own.size


@given(st.integers(0, 2**32 - 1))
def test_even_bins_are_numpys(seed):
    reference, target = np.random.default_rng(seed).normal(size=(2, 300))
    bins = histogram([reference], [target], [Mark("low", -9.0)], by_magnitude=False)
    assert bins.low == -9
    assert bins.target == np.histogram(target, 48, (-9, bins.high))[0].tolist()


@pytest.mark.parametrize(
    ("layer", "shape", "dim"),
    [
        (lambda: torch.nn.Conv2d(3, 6, 1), (1, 3, 4, 5), 1),
        (lambda: torch.nn.Linear(3, 6), (2, 4, 3), 2),
    ],
)
def test_the_worst_channel_and_elements_are_found(layer, shape, dim):
    model = Composed(lambda self, x: self.layer(x), layer=layer())
    model.layer.weight.data[4] *= 500
    result = numgap.compare(model, torch.randn(shape), target="bf16")
    [site] = [s for s in result.sites if s.kind == "kernel" and s.module == "layer"]
    picture = pictures_of(result, 99)[site.name]
    assert (picture.channels.dim, picture.channels.worst) == (dim, 4)
    _, expected, target = result.tensors(site)
    errors = (target.double() - expected).abs()
    found = [errors[tuple(element.position)].item() for element in picture.worst]
    assert found == errors.flatten().topk(5).values.tolist()


@given(st.integers(1, 3000), st.floats(0, 1), st.sampled_from([-1e9, math.inf, math.nan]))
def test_a_long_log_keeps_a_single_spike(steps, place, spike):
    at = int(place * (steps - 1))
    log = numgap.load_log(ROOT / "tests" / "stored" / "log-format-1")
    log.rows = [
        numgap.Row(step, "fc", "weight", "min", spike if step == at else 1.0)
        for step in range(steps)
    ]
    log.first_nan = None
    grid = grid_of(log, summary_of(log))
    [(span, value)] = [
        pair for pair in zip(grid.spans, grid.series["weight min"][0], strict=True) if pair[1] != 1
    ]
    assert span[0] <= at <= span[1] and repr(value) == repr(spike) and len(grid.spans) <= 400


def test_channels_are_followed_into_a_convolution_and_through_a_transposition():
    model = Composed(
        lambda self, x: self.conv(x * 1.7).flatten(2).mT.softmax(-1), conv=torch.nn.Conv2d(3, 6, 1)
    )
    result = numgap.compare(model, torch.randn(1, 3, 4, 5), target="bf16")
    pictures = pictures_of(result, 99)
    counts = {name: each.channels.count for name, each in pictures.items() if each.channels}
    assert (counts["input"], counts["mul"], counts["softmax"]) == (3, 3, 6)
    assert set(counts.values()) == {3, 6}


def test_the_first_nan_is_found_in_the_rows_of_its_rank():
    log = numgap.load_log(ROOT / "tests" / "stored" / "log-format-1")
    nan = log.first_nan = dataclasses.replace(log.first_nan, rank=1)
    log.rows = [
        numgap.Row(nan.step, layer, nan.tensor, "cur_amax", 1.0, rank)
        for layer in ("other", nan.layer)
        for rank in (0, 1)
    ]
    grid = grid_of(log, summary_of(log))
    assert grid.layers[grid.first_nan[1]] == f"{nan.layer} (rank 1)"
    assert grid.leading == (f"{nan.tensor} cur_amax", grid.first_nan[1])
