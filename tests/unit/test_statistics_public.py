"""`tensor_stats` and the blockwise dynamic range."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

from numgap.errors import InputError
from numgap.numerics.statistics import blockwise
from numgap.numerics.statistics.blockwise import BLOCKWISE, blockwise_dynamic_range
from numgap.numerics.statistics.public import tensor_stats
from numgap.numerics.statistics.summary import FREE, NAMES


def test_the_default_is_everything_free():
    stats = tensor_stats(torch.tensor([3.0, -4.0, 0.0, 1.0]))
    assert list(stats) == list(FREE)
    standard = [-4, 3, 0, math.sqrt(26 / 3), 8, math.sqrt(26), 4, 2]
    assert list(stats.values()) == pytest.approx([*standard, math.sqrt(6.5), 0, 0, 0])
    assert {type(value) for value in stats.values()} == {float}


def test_statistics_are_chosen_by_name():
    tensor = torch.ones(32, 32)
    tensor[0, 0], tensor[1, 1] = 8, 0.25
    names = ["exponent_histogram", BLOCKWISE, {BLOCKWISE: {"block_size": 2, "dims": 2}}]
    assert tensor_stats(tensor, names) == {
        "exponent_histogram": {-2: 1, 0: 1022, 3: 1},
        BLOCKWISE: 3,
        f"{BLOCKWISE}_block_size_2_dims_2": 5,
    }
    assert tensor_stats(tensor, "max") == {"max": 8}


def test_undefined_statistics_are_nan():
    def defined(tensor):
        stats = tensor_stats(tensor, [*NAMES, {BLOCKWISE: {"block_size": 1}}])
        return {name: value for name, value in stats.items() if value == value}

    zero = dict.fromkeys(["l1_norm", "l2_norm", "nan_count", "inf_count", "nonfinite_count"], 0)
    assert defined(torch.empty(0, 3)) == zero | {"exponent_histogram": {}}
    assert set(NAMES) - set(defined(torch.tensor(2.0))) == {"std", "kurtosis"}


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


class Subclass(torch.Tensor):
    pass


INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int32, torch.int64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu]


@pytest.mark.parametrize(
    "convert",
    [
        torch.nn.Parameter,
        in_inference_mode,
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x.as_subclass(Subclass),
        lambda x: TwoTensor(x, x.clone()),
        lambda x: torch._efficientzerotensor(x.shape),
        *(lambda x, dtype=dtype: x.to(dtype)[:, 1:].T for dtype in INTEGERS + FLOAT8),
    ],
)
def test_other_kinds_of_tensor(convert):
    tensor = convert(torch.rand(32, 33) * 100)
    plain = torch.empty(tensor.shape, dtype=torch.float64)
    plain.copy_(tensor.detach())
    names = [*FREE, "kurtosis", BLOCKWISE]
    assert tensor_stats(tensor, names) == pytest.approx(tensor_stats(plain, names), nan_ok=True)


def test_a_compiled_function_may_call_it():
    compiled = torch.compile(lambda x: tensor_stats(x + 1)["mean"], backend="eager")
    assert compiled(torch.arange(5.0)) == 3


def freed():
    tensor = torch.ones(8)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: [1.0], "as_tensor"),
        (lambda: torch.ones(2, dtype=torch.complex64), "view_as_real"),
        (lambda: torch.ones(2).to_sparse(), "to_dense"),
        (lambda: torch.ones(2, device="meta"), "real device"),
        (lambda: torch.nested.as_nested_tensor(torch.ones(2, 2), layout=torch.jagged), "values"),
        (lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2), "Unpack"),
        (torch.nn.UninitializedParameter, "Run its module"),
        (freed, "freed"),
    ],
)
def test_what_has_no_statistics_is_refused_with_advice(make, advice):
    with pytest.raises(InputError, match=advice):
        tensor_stats(make())


@pytest.mark.parametrize(
    ("stats", "message"),
    [
        (["l2norm"], "Did you mean 'l2_norm'"),
        ([{BLOCKWISE: {"blocksize": 4}}], "Did you mean 'block_size'"),
        ([{BLOCKWISE: {"dims": 3}}], "Give 1 for runs"),
        ([{BLOCKWISE: {"block_size": 0}}], "positive integer"),
        ([BLOCKWISE], "block_size that divides 24"),
        ([{BLOCKWISE: {"block_size": 4, "dims": 2}}], "4 rows and 6 columns.*divides 2"),
        ([{"std": {}}], "does not name a statistic"),
        (7, "does not name a statistic"),
    ],
)
def test_a_wrong_request_says_what_to_ask_for(stats, message):
    with pytest.raises(InputError, match=message):
        tensor_stats(torch.ones(4, 6), stats)


@given(
    size=st.sampled_from([1, 2, 4]),
    dims=st.sampled_from([1, 2]),
    shape=st.permutations([3, 4, 8]).filter(lambda shape: shape[-1] != 3),
    transposed=st.booleans(),
    chunk=st.sampled_from([1, 20, 50, 1000]),
    seed=st.integers(0, 99),
)
def test_blockwise_range_matches_a_loop_over_blocks(size, dims, shape, transposed, chunk, seed):
    torch.manual_seed(seed)
    tensor = (torch.randn(shape) * 4).exp() * torch.randint(-1, 2, shape)
    tensor = tensor.mT.contiguous().mT if transposed else tensor
    matrix = tensor.double().reshape(-1, shape[-1]).abs()
    tiles = [tile for band in matrix.split(size) for tile in band.split(size, 1)]
    blocks = matrix.flatten().split(size) if dims == 1 else tiles
    ranges = [math.log2(b.max() / b[b > 0].min()) if b.any() else 0 for b in blocks]
    with mock.patch.object(blockwise, "chunk_length", return_value=chunk):
        assert blockwise_dynamic_range(tensor, size, dims).item() == pytest.approx(max(ranges))


@pytest.mark.parametrize("dims", [1, 2])
def test_blockwise_range_of_zeros_is_zero_and_of_nan_is_nan(dims):
    tensor = torch.zeros(512, 256)
    assert blockwise_dynamic_range(tensor, 32, dims).tolist() == 0
    tensor[-1, -1] = math.nan
    assert blockwise_dynamic_range(tensor, 32, dims).isnan()
