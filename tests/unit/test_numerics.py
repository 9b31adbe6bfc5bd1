import math

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from numgap.numerics.closeness import bands, output_snr
from numgap.numerics.metrics import identical, measure
from numgap.numerics.qparams import QParams


def tensors(shape, **options):
    return arrays("float32", shape, elements=st.floats(width=32, **options)).map(torch.from_numpy)


ordinary = tensors((3, 5), min_value=-1024, max_value=1024)


@given(ordinary, ordinary)
def test_metrics_follow_their_definitions(reference, target):
    a, b = reference.double().numpy(), target.double().numpy()
    metrics = measure([(reference, target)])
    assert metrics.l1 == pytest.approx(abs(a - b).sum())
    assert metrics.mse == pytest.approx(((a - b) ** 2).mean())
    assert metrics.max_abs == abs(a - b).max()
    if a.any() and (a != b).any():
        expected = 10 * math.log10((a**2).sum() / ((a - b) ** 2).sum())
        assert metrics.snr_db == pytest.approx(expected, abs=1e-6)
    if a.any() and b.any():
        cosine = (a * b).sum() / numpy.linalg.norm(a) / numpy.linalg.norm(b)
        assert metrics.cosine == pytest.approx(cosine, abs=1e-6)


@given(ordinary, ordinary)
def test_several_calls_measure_as_one(reference, target):
    apart, joined = measure(zip(reference, target, strict=True)), measure([(reference, target)])
    assert vars(apart) == pytest.approx(vars(joined), nan_ok=True, abs=1e-9)


@given(tensors(6))
def test_any_tensor_is_exact_against_itself(tensor):
    metrics = measure([(tensor, tensor.clone())])
    assert identical(tensor, tensor.clone())
    assert (metrics.snr_db, metrics.max_abs, metrics.max_ulp) == (math.inf, 0, 0)
    assert metrics.target_nonfinite == (~tensor.isfinite()).sum()


@given(ordinary)
def test_the_next_float_is_one_ulp_away(tensor):
    outward = tensor.nextafter(torch.full_like(tensor, math.inf).copysign(tensor))
    assert measure([(tensor, outward)]).max_ulp == 1


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_difference_never_gives_a_finite_figure(bad):
    metrics = measure([(torch.ones(2), torch.tensor([1.0, bad]))])
    assert not any(map(math.isfinite, (metrics.snr_db, metrics.mse, metrics.max_abs, metrics.l1)))
    assert (metrics.reference_nonfinite, metrics.target_nonfinite) == (0, 1)


def test_shapes_do_not_broadcast():
    assert math.isnan(measure([(torch.ones(2, 3), torch.ones(3))]).snr_db)


@given(tensors((3, 5), min_value=-1024, max_value=1024).map(lambda t: t.round(decimals=3)))
def test_a_spanning_grid_keeps_zero_and_is_within_a_step_of_each_value(values):
    qparams = QParams.from_min_max(values, 1, -128, 127)
    rounded = qparams.dequantize(qparams.quantize(values))
    assert qparams.scale.shape == (3, 1)
    assert ((rounded - values).abs() <= qparams.scale * 0.501).all()
    assert not rounded[values == 0].any()


@given(tensors(12))
def test_bands_hold_each_element_once(tensor):
    assert (torch.stack(bands(tensor)).sum(0) == 1).all()


def test_huge_values_do_not_drown_the_error_in_the_others():
    scores, masks = torch.randn(50), torch.tensor([-1e4, -1e9, -2.1e9, -3e38])
    masked = [[torch.cat([factor * scores, masks])] for factor in (1, 1.1)]
    assert output_snr(masked[:1], masked[1:]) == pytest.approx(20, abs=1e-3)
    stamped = [[factor * scores, torch.tensor(10**9)] for factor in (1, 1.1)]
    assert output_snr(stamped[:1], stamped[1:]) == pytest.approx(20, abs=1e-3)
    alike = [[factor * scores, 3 * scores] for factor in (1, 1.1)]
    assert output_snr(alike[:1], alike[1:]) == pytest.approx(20, abs=1e-3)
