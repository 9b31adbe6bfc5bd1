"""Each back end, and merging, against float64 torch."""

import json
import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import shortcuts
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numgap.numerics.statistics import torch_backend
from numgap.numerics.statistics.passes import finish, start_extremes, start_summary
from numgap.numerics.statistics.summary import FREE, NAMES, STANDARD, Extras, Summary, merged

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INF, NAN = math.inf, math.nan
# Triton reads this as it is imported, so one test runs this file again with it set.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
BACK_ENDS = ["triton"] if INTERPRETING else ["numba", "torch", "torch_without_float64", "cuda"]
EXAMPLES = settings(max_examples=6 if INTERPRETING else 60)
# Several blocks, chunks or programs, and a remainder.
SEVERAL = 20_011 if INTERPRETING else 140_003

if INTERPRETING:
    shortcuts.patch_triton_once_per_launch()


def expected(tensor):
    x = tensor.detach().cpu().double().flatten()
    sizes, distances = x.abs(), x - x.mean()
    nonzero = sizes[sizes != 0]
    is_constant = bool(x.min() == x.max()) and bool(x.isfinite().all())
    m2 = x.new_zeros(()) if is_constant else distances.square().sum()
    figures = {
        "min": x.min(),
        "max": x.max(),
        "mean": x.mean(),
        "std": (m2 / (len(x) - 1)).sqrt(),
        "l1_norm": sizes.sum(),
        "l2_norm": x.square().sum().sqrt(),
        "cur_amax": sizes.max(),
        "dynamic_range": nonzero.max().log2() - nonzero.min().log2() if len(nonzero) else 0,
        "rms": x.square().mean().sqrt(),
        "kurtosis": NAN if is_constant else len(x) * distances.pow(4).sum() / m2 / m2,
        "nan_count": x.isnan().sum(),
        "inf_count": x.isinf().sum(),
        "nonfinite_count": (~x.isfinite()).sum(),
    }
    exponents, counts = (nonzero[nonzero.isfinite()].frexp().exponent - 1).unique(
        return_counts=True
    )
    histogram = dict(zip(exponents.tolist(), counts.tolist(), strict=True))
    return len(x), {name: float(value) for name, value in figures.items()}, histogram


def assert_agrees(summary, reference, names, mean_slack=0.0):
    """`mean_slack` allows for terms that cancel to below this share of the largest."""
    count, figures, histogram = reference
    assert summary.count == count
    for name in figures.keys() & set(names):
        slack = mean_slack * figures["cur_amax"] if name == "mean" else 0.0
        slack = slack if math.isfinite(slack) else 0.0
        close = pytest.approx(figures[name], rel=1e-5, abs=slack, nan_ok=True)
        assert summary.statistic(name) == close, name
    if "exponent_histogram" in names:
        assert summary.exponents == histogram


class BackEnd:
    def __init__(self, name):
        self.name = name

    def _finished(self, public, method, tensor, names=None):
        if self.name in ("numba", "cuda"):
            placed = tensor if self.name == "numba" else on_cuda(tensor)
            return finish([public(placed) if names is None else public(placed, names)])[0]
        module = torch_backend
        if self.name == "triton":
            from numgap.numerics.statistics.cuda import backend as module
        narrow = self.name == "torch_without_float64" and tensor.dtype != torch.float64
        wide = torch.float32 if narrow else torch.float64
        extras = [] if names is None else [Extras.needed_for(names)]
        with mock.patch.object(torch_backend, "widest_float", return_value=wide):
            return finish([getattr(module, method)(tensor, *extras)])[0]

    def summary(self, tensor, names=NAMES):
        return self._finished(start_summary, "summarize", tensor, names)

    def extremes(self, tensor):
        return self._finished(start_extremes, "extremes", tensor)

    def check(self, tensor, **options):
        """The costly statistics take another path through a kernel, so both are checked."""
        reference = expected(tensor)
        assert_agrees(self.summary(tensor), reference, NAMES, **options)
        assert_agrees(self.summary(tensor, STANDARD), reference, FREE, **options)
        assert_agrees(self.extremes(tensor), reference, ["min", "max"])

    def pooled(self, *parts, dtype=torch.float32):
        return merged([self.summary(torch.tensor(part, dtype=dtype)) for part in parts])


def on_cuda(tensor):
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).cuda()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.fixture(scope="module", params=BACK_ENDS)
def back_end(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return BackEnd(request.param)


# A back end that falls back says so.
pytestmark = pytest.mark.filterwarnings("error:.*statistics kernels")


@st.composite
def values(draw, dtype):
    """Odd numbers among normal ones of any scale and offset."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    length = draw(st.sampled_from([0, 1, 31, 33, 100, 4097, 9000]))
    limit = 4 if dtype == torch.float16 else 33
    scale, offset = 10.0 ** draw(st.integers(-limit, limit)), draw(st.sampled_from([0, 3, -1e4]))
    normal = (torch.randn(length, generator=generator, dtype=torch.float64) + offset) * scale
    odd = st.floats(width=16 if dtype == torch.float16 else 32)
    extra = torch.tensor(draw(st.lists(odd, min_size=not length, max_size=4)), dtype=torch.float64)
    joined = torch.cat([normal, extra])
    return joined[torch.randperm(len(joined), generator=generator)].to(dtype)


@EXAMPLES
@given(st.sampled_from(FLOATS).flatmap(values))
def test_statistics_match_float64(back_end, tensor):
    back_end.check(tensor, mean_slack=1e-12)


@EXAMPLES
@given(
    st.sampled_from(FLOATS).flatmap(lambda dtype: st.lists(values(dtype), min_size=1, max_size=3))
)
def test_merging_is_concatenation(back_end, parts):
    summaries = [back_end.summary(part) for part in parts]
    received = [Summary.from_list(json.loads(json.dumps(s.to_list()))) for s in summaries]
    assert repr(received) == repr(summaries)
    assert [s.to_list() for s in received] == [s.to_list() for s in summaries]
    reference = expected(torch.cat(parts))
    for pooled in merged(received), merged([merged(received[1:]), merged([]), received[0]]):
        assert_agrees(pooled, reference, NAMES, mean_slack=1e-12)


def with_element(value, at):
    return lambda x: x.index_fill(0, torch.tensor(at), value)


HARD = {
    "large mean": lambda x: 1e4 + 1e-2 * x,
    "centered": lambda x: x - x.mean(),
    "squares overflow": lambda x: x * 1e30,
    "sums overflow": lambda x: (x * 1e37).bfloat16(),
    "squares underflow": lambda x: (x * 1e-30).bfloat16(),
    "subnormal": lambda x: x * 1e-42,
    "subnormal half": lambda x: (x * 1e-6).half(),
    "outlier first": with_element(3e20, 0),
    "terms too small for float32": lambda x: with_element(2.0**24, 0)(torch.full_like(x, 0.99)),
    "ramp": lambda x: torch.arange(len(x)).float(),
    "negative": lambda x: -x.abs(),
    "constant": lambda x: torch.full_like(x, 0.1).double() / 3,
    "zeros": lambda x: x * 0,
    "mostly zeros": lambda x: with_element(-3.0, len(x) - 1)(x * 0),
    "nan last": with_element(NAN, SEVERAL - 1),
    "negative nan": with_element(-NAN, 5000),
    "one infinity": with_element(-INF, 9000),
    "both infinities": lambda x: with_element(INF, 0)(with_element(-INF, 17000)(x)),
}


@pytest.mark.parametrize("kind", HARD)
def test_hard_data(back_end, kind):
    back_end.check(HARD[kind](torch.randn(SEVERAL)))


LAYOUTS = {
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "rows cut": lambda x: x[..., 3:-2],
    "every other": lambda x: x.flatten()[1::2],
    "three strides": lambda x: x[:, 1:, :, ::4].transpose(0, 3),
    "four strides": lambda x: x[::2, ::2, ::2, ::4],
    "expanded": lambda x: x[:, :1, :, 5:6].expand(-1, 7, -1, 9),
    "gradient of a sum": lambda x: x[1, 2, 3, 4].expand(300, 300),
    "overlapping": lambda x: x.flatten()[:999].unfold(0, 5, 2),
    "scalar": lambda x: x[1, 2, 3, 4],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_tensors(back_end, layout):
    whole = torch.randn(5, 7, 9, SEVERAL // 630 * 2 + 1)
    for dtype in [torch.bfloat16] if INTERPRETING else FLOATS:
        back_end.check(LAYOUTS[layout](whole.to(dtype)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern(back_end, dtype):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_agrees(back_end.summary(patterns), expected(patterns), NAMES)
    negative = patterns[patterns.isfinite() & (patterns < 0)]
    assert_agrees(back_end.summary(negative), expected(negative), NAMES)


def test_merged_variance_adds_the_term_between_parts(back_end):
    assert back_end.pooled([1, 3], [5, 7]).statistic("std") == pytest.approx(2.582, abs=1e-3)


def test_float16_sums_and_squares_neither_overflow_nor_underflow(back_end):
    large = back_end.pooled([6e4] * 50, [6e4] * 50, dtype=torch.float16)
    small = back_end.pooled([2.0**-20] * 50, [-(2.0**-20)] * 50, dtype=torch.float16)
    assert large.statistic("l1_norm") == pytest.approx(6e6)
    assert large.statistic("l2_norm") == pytest.approx(6e5)
    assert small.statistic("l2_norm") == pytest.approx(10 * 2.0**-20)


def test_an_all_zero_micro_batch_leaves_the_dynamic_range_finite(back_end):
    assert back_end.pooled([0, 0], [1, -8], [0]).statistic("dynamic_range") == 3


def test_nan_in_a_later_micro_batch_reaches_the_extremes(back_end):
    pooled = back_end.pooled([1, 2], [3, NAN], [4])
    assert all(math.isnan(pooled.statistic(name)) for name in ("min", "max", "cur_amax"))
    extremes = merged([back_end.extremes(torch.tensor([value])) for value in (1.0, NAN, 2.0)])
    assert math.isnan(extremes.min) and math.isnan(extremes.max)


def test_what_was_not_measured_is_not_invented(back_end):
    cheap, full = (back_end.summary(torch.randn(99), names) for names in (STANDARD, NAMES))
    assert math.isnan(merged([full, cheap]).statistic("kurtosis"))
    with pytest.raises(ValueError, match="exponent_histogram"):
        _ = merged([full, cheap]).exponents


def test_the_triton_kernels_pass_all_of_this_in_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [*command, "-k", "not interpreter"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
