"""The casts against references in numpy, ml_dtypes and gfloat that go block by block."""

import math

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from numgap.numerics.casts.elements import E2M1, E4M3, E5M2, INT4, INT8, rounded
from numgap.numerics.casts.hadamard import rotated, rotated_back
from numgap.numerics.casts.losses import CAST_STATISTICS, cast_statistic
from numgap.numerics.casts.scaled import integer, mxfp8, nvfp4, per_tensor, power_of_two_blocks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

f32 = np.float32
LARGEST = {E4M3: 448, E5M2: 57344, E2M1: 6, INT8: 127, INT4: 7}
ML_DTYPES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    E2M1: ml_dtypes.float4_e2m1fn,
}
GFLOAT = {
    E4M3: formats.format_info_ocp_e4m3,
    E5M2: formats.format_info_ocp_e5m2,
    E2M1: formats.format_info_ocp_e2m1,
}
F32_MAX = np.finfo(f32).max
each_element = pytest.mark.parametrize("element", LARGEST, ids=lambda element: element.name)
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected, dtype=f32)
    assert (actual.dtype, actual.shape) == (f32, expected.shape)
    bits = [np.where(np.isnan(x), f32("nan"), x).view(np.uint32) for x in (actual, expected)]
    wrong = bits[0] != bits[1]
    assert not wrong.any(), (actual[wrong][:5], expected[wrong][:5])


def cast(x, element):
    x = np.clip(x, f32(-LARGEST[element]), f32(LARGEST[element]))
    result = x.astype(ML_DTYPES[element]).astype(f32) if element in ML_DTYPES else np.rint(x)
    # E2M1 has no NaN of its own.
    return np.where(np.isnan(x), x, result)


def scale_for(largest, amax):
    return min(f32(largest) / amax, F32_MAX) if 0 < amax < np.inf else f32(1)


def current_rule(x, element, amax=None, power_of_two=False):
    scale = scale_for(LARGEST[element], np.abs(x).max() if amax is None else amax)
    if power_of_two:
        scale = f32(2.0 ** (math.frexp(scale)[1] - 1))
    codes = cast(x * scale, element)
    return codes, f32(1) / scale, codes * (f32(1) / scale)


def mx_rule(x, element):
    needed = float(np.abs(x).max() * (f32(1) / f32(LARGEST[element])))
    if math.isnan(needed):
        return x * np.nan, 255, x * np.nan
    exponent = next((e for e in range(-127, 127) if 2.0**e >= needed), 127)
    codes = cast(x * f32(2.0**-exponent), element)
    return codes, exponent + 127, codes * f32(2.0**exponent)


def nvfp4_rule(x, tensor_amax):
    scale = scale_for(2688, tensor_amax)
    decode = cast(np.abs(x).max() * (scale * (f32(1) / f32(6))), E4M3)
    codes = cast(x * np.minimum(f32(1) / (decode * (f32(1) / scale)), F32_MAX), E2M1)
    return codes, decode, codes * decode / scale


def blockwise(x, block, rule, *arguments):
    codes, values = np.empty_like(x), np.empty_like(x)
    scales = np.empty([-(-size // side) for size, side in zip(x.shape, block, strict=True)], f32)
    for i, j in np.ndindex(scales.shape):
        at = np.s_[i * block[0] : (i + 1) * block[0], j * block[1] : (j + 1) * block[1]]
        codes[at], scales[i, j], values[at] = rule(x[at], *arguments)
    return codes, scales, values


CASTS = {
    "current E4M3": (lambda m: per_tensor(m, E4M3), lambda x: current_rule(x, E4M3)),
    "current E5M2": (lambda m: per_tensor(m, E5M2), lambda x: current_rule(x, E5M2)),
    "delayed": (
        lambda m: per_tensor(m, E4M3, torch.tensor([0.7], device=m.device), margin=2),
        lambda x: current_rule(x, E4M3, f32(0.7) * f32(4)),
    ),
    "block rows": (
        lambda m: power_of_two_blocks(m, E5M2, (1, 128)),
        lambda x: blockwise(x, (1, 128), current_rule, E5M2, None, True),
    ),
    "block tiles": (
        lambda m: power_of_two_blocks(m, E4M3, (128, 128)),
        lambda x: blockwise(x, (128, 128), current_rule, E4M3, None, True),
    ),
    "mx E4M3": (lambda m: mxfp8(m, E4M3), lambda x: blockwise(x, (1, 32), mx_rule, E4M3)),
    "mx E5M2": (lambda m: mxfp8(m, E5M2), lambda x: blockwise(x, (1, 32), mx_rule, E5M2)),
    "nvfp4": (nvfp4, lambda x: blockwise(x, (1, 16), nvfp4_rule, np.abs(x).max())),
    "nvfp4 tiles": (
        lambda m: nvfp4(m, (16, 16)),
        lambda x: blockwise(x, (16, 16), nvfp4_rule, np.abs(x).max()),
    ),
    "int8 rows": (
        lambda m: integer(m, INT8, None),
        lambda x: blockwise(x, (1, x.shape[1]), current_rule, INT8),
    ),
    "int4 groups": (
        lambda m: integer(m, INT4, (1, 32)),
        lambda x: blockwise(x, (1, 32), current_rule, INT4),
    ),
}
each_cast = pytest.mark.parametrize("name", CASTS)


def check(name, matrix):
    ours, reference = CASTS[name]
    before = matrix.clone()
    result = ours(matrix)
    codes, scale_inv, values = reference(matrix.float().numpy().copy())
    assert_same_bits(result.scale_inv, scale_inv)
    assert_same_bits(result.dequantized(), values)
    assert_same_bits(result.codes, codes)
    assert_same_bits(matrix.float(), before.float())


@each_half
@each_element
def test_every_16_bit_value_rounds_as_in_the_references(element, dtype):
    values = every_value(dtype)
    x, result = values.float().numpy(), rounded(values, element).numpy()
    assert_same_bits(result, cast(x, element))
    if element in GFLOAT:
        numbers = ~np.isnan(x)
        exact = gfloat.round_ndarray(GFLOAT[element], x[numbers].astype(float), sat=True)
        assert_same_bits(result[numbers], exact)
    assert result[result > 0].min() == element.smallest


@each_element
def test_float32_values_next_to_a_tie_are_not_rounded_twice(element):
    grid = np.unique(cast(every_value(torch.float16).float().nan_to_num().numpy(), element))
    ties = (grid[1:] + grid[:-1]) / 2
    for toward, expected in ((-np.inf, grid[:-1]), (np.inf, grid[1:])):
        near = torch.from_numpy(np.nextafter(ties, f32(toward)))
        assert rounded(near, element).tolist() == expected.tolist()


@each_half
@each_cast
def test_every_16_bit_value_casts_as_in_the_reference(name, dtype):
    values = every_value(dtype)
    check(name, values.reshape(256, 256))
    # Shuffled, so that a block spans many binades, and finite, so that the scales are real ones.
    finite = values.nan_to_num(0, 0, 0)
    check(name, finite[torch.randperm(2**16)].reshape(256, 256))


@each_cast
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_short_blocks_and_any_strides(name, dtype):
    matrix = (torch.randn(150, 260) * torch.randn(150, 1).mul(3).exp()).to(dtype)
    for view in (matrix[:5], matrix[:, :4].T, matrix[::9, 1::2], matrix[:1, :1].expand(3, 40)):
        check(name, view)
    check(name, matrix[:128, :16].contiguous().T)


@each_cast
@pytest.mark.parametrize(
    "odd", [0.0, -0.0, 1e-45, 1e-39, 2.0**-127 * 448, 1e-36, 3.4e38, math.inf, -math.inf, math.nan]
)
def test_zero_subnormal_huge_and_non_finite_blocks(name, odd):
    check(name, torch.full((2, 32), odd))
    matrix = torch.randn(3, 64)
    matrix[0, :32] = torch.linspace(-1, 1, 32) * odd
    matrix[2, 40] = odd
    check(name, matrix)


@each_cast
@given(arrays(f32, st.tuples(st.integers(1, 3), st.integers(1, 40)), elements=st.floats(width=32)))
def test_any_matrix_matches_the_reference_and_keeps_its_nans(name, x):
    matrix = torch.from_numpy(x)
    check(name, matrix)
    assert CASTS[name][0](matrix).dequantized()[matrix.isnan()].isnan().all()


@each_element
@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1))
def test_rounding_is_monotonic_odd_and_idempotent(element, numbers):
    values = torch.tensor(sorted(numbers))
    result = rounded(values, element)
    assert (result.diff() >= 0).all()
    assert_same_bits(rounded(-values, element), -result)
    assert_same_bits(rounded(result, element), result)


def test_scales_come_from_a_true_division():
    amax = torch.rand(2000, 1) + 1
    scales = f32(127) / amax.numpy()
    assert ((127 / amax).numpy() != scales).any()
    assert_same_bits(integer(amax, INT8, None).scale_inv, f32(1) / scales)


def test_an_infinity_saturates_except_under_mxfp8():
    matrix = torch.tensor([[-math.inf, 1.0]])
    assert per_tensor(matrix, E4M3).dequantized().tolist() == [[-448, 1]]
    assert nvfp4(matrix).dequantized().tolist() == [[-2688, 0]]
    assert mxfp8(matrix, E4M3).dequantized().tolist() == [[-math.inf, 0]]


def test_mxfp8_rounds_its_exponent_up_where_the_ocp_rule_clips():
    def by_ocp(block):
        kind = formats.format_info_mxfp8_e4m3
        return gfloat.quantize_block(kind, block[0].double().numpy(), gfloat.compute_scale_amax)

    block = torch.linspace(-3, 400, 32)[None]
    assert mxfp8(block, E4M3).dequantized()[0].tolist() == by_ocp(block).tolist()
    block[0, -1] = 480
    assert (mxfp8(block, E4M3).dequantized()[0, -1], by_ocp(block)[-1]) == (480, 448)
    edges = torch.tensor([[0.0], [447.9], [448.1], [1e-44]])
    assert mxfp8(edges, E4M3).scale_inv.flatten().tolist() == [0, 127, 128, 0]


@each_element
def test_stochastic_rounding_is_unbiased_between_the_neighbours(element):
    grid = np.unique(cast(every_value(torch.float16).float().nan_to_num().numpy(), element))
    generator, draws = torch.Generator().manual_seed(1), 40_000
    for index, share in ((0, 0.3), (len(grid) // 2 - 1, 0.9), (len(grid) // 2, 0.05), (-2, 0.5)):
        low, high = float(grid[index]), float(grid[index + 1])
        result = rounded(torch.full((draws,), low + share * (high - low)), element, generator)
        assert result.unique().tolist() == [low, high]
        assert (result == high).double().mean() == pytest.approx(share, abs=2 / draws**0.5)
    fixed = torch.tensor([*grid, -0.0, math.nan, math.inf, -1e9]).float().repeat(50)
    assert_same_bits(rounded(fixed, element, generator), rounded(fixed, element))


def test_stochastic_nvfp4_follows_its_generator_and_no_other():
    matrix = torch.randn(8, 64)
    state = torch.get_rng_state()
    one, again, other = (
        nvfp4(matrix, generator=torch.Generator().manual_seed(seed), hadamard=True)
        for seed in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(one.codes, again.codes) and not torch.equal(one.codes, other.codes)
    assert torch.equal(one.scale_inv, other.scale_inv)


def test_the_transform_is_a_signed_orthonormal_hadamard_matrix():
    transform = rotated(torch.eye(16))
    sylvester = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    signs = transform[:, :1] * 4
    assert signs.unique().tolist() == [-1, 1] and torch.equal(transform, signs * sylvester / 4)
    a, b = torch.randn(5, 41), torch.randn(41, 3).T
    torch.testing.assert_close(rotated(a) @ rotated(b).T, a @ b.T)
    torch.testing.assert_close(rotated_back(rotated(a)), a)


@pytest.mark.parametrize("columns", [5, 64, 75])
def test_nvfp4_undoes_its_transform_even_under_autocast(columns):
    matrix = torch.randn(columns, 20).T
    before = matrix.clone()
    with torch.autocast("cpu"):
        result = nvfp4(matrix, hadamard=True)
        values = result.dequantized()
    codes, _, expected = CASTS["nvfp4"][1](rotated(matrix).numpy())
    assert_same_bits(result.codes, codes)
    assert_same_bits(values, rotated_back(torch.from_numpy(expected)))
    assert torch.equal(matrix, before) and (values - matrix).norm() < 0.15 * matrix.norm()
    matrix[3, 2] = math.nan
    assert nvfp4(matrix, hadamard=True).dequantized()[3, 2].isnan()


@pytest.mark.parametrize("name", [*CASTS, "hadamard"])
def test_casts_read_no_value_keep_no_graph_and_take_empty_matrices(name):
    run = CASTS[name][0] if name in CASTS else lambda m: nvfp4(m, hadamard=True)
    # A meta tensor has no values, so whatever waited for one would raise.
    meta = torch.empty(3, 40, device="meta", requires_grad=True)
    for matrix in (meta, torch.empty(0, 40), torch.empty(3, 0)):
        result = run(matrix)
        assert result.codes.shape == result.dequantized().shape == matrix.shape
        for statistic in CAST_STATISTICS:
            value = cast_statistic(statistic, matrix, result)
            assert (value.shape, value.device, value.requires_grad) == ((), matrix.device, False)


@each_cast
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 1e4), (torch.float16, 1e-5), (torch.bfloat16, 1e-25), (torch.float32, 1e25)],
    ids=str,
)
def test_statistics_match_float64(name, dtype, size):
    matrix = (torch.randn(20, 70) * torch.rand(20, 70) ** 9 * size).to(dtype)
    matrix[0], matrix[1, :9] = 0, -0.0
    x = matrix.float().numpy()
    codes, scales, values = CASTS[name][1](x)
    scales = np.ravel(scales)
    expected = {
        "underflows%": 100 * (np.count_nonzero(x) - np.count_nonzero(codes)) / x.size,
        "scale_inv_min": min(scales[scales != 0]),
        "scale_inv_max": max(scales),
        "mse": np.mean((x.astype(float) - values) ** 2),
    }
    if name == "delayed":
        expected["overflows%"] = 100 * np.mean(np.abs(x) > f32(448) * scales[0])
    result = CASTS[name][0](matrix)
    actual = {key: cast_statistic(key, matrix, result).item() for key in expected}
    assert actual == pytest.approx(expected, rel=1e-6, abs=0)


def test_the_smallest_scale_of_zeros_is_zero():
    zeros = torch.zeros(2, 32)
    assert cast_statistic("scale_inv_min", zeros, mxfp8(zeros, E4M3)) == 0


def test_a_transform_that_fills_zeros_is_no_negative_underflow():
    matrix = torch.eye(16)
    assert cast_statistic("underflows%", matrix, nvfp4(matrix, hadamard=True)) == 0


def test_counts_are_exact_past_the_integers_of_float32():
    count = 2**24 + 3
    matrix = torch.full((1, count), 2.0, dtype=torch.bfloat16)
    matrix[0, :2] = 1e-9
    result = per_tensor(matrix, E4M3, torch.tensor(1.0))
    assert cast_statistic("underflows%", matrix, result).item() == 100 * 2 / count
    assert cast_statistic("overflows%", matrix, result).item() == 100 * (count - 2) / count
