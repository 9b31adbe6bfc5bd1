"""What a pass promises beside its figures: threads, memory, side effects and falling back."""

import multiprocessing
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from numgap.numerics.statistics import torch_backend
from numgap.numerics.statistics.blockwise import blockwise_dynamic_range
from numgap.numerics.statistics.passes import finish, ready, start_extremes, start_summary
from numgap.numerics.statistics.summary import NAMES, STANDARD, Extras

EVERYTHING = Extras(kurtosis=True, histogram=True)


def figures(tensor):
    return [ready(start_summary(tensor, NAMES)).to_list(), ready(start_extremes(tensor)).to_list()]


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_thread_count_changes_no_bit(set_threads):
    tensor, results = torch.randn(1500, 1001), []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(figures(tensor) + figures(tensor[:, 1:]))
        assert torch.get_num_threads() == threads
    assert results[0] == results[1] == results[2]


def test_python_threads_may_call_at_once():
    tensors = [torch.randn(200_000) for _ in range(4)] * 5
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(figures, tensors)) == list(map(figures, tensors))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_does_not_wait_for_its_parents_threads(set_threads):
    set_threads(2)
    tensor = torch.randn(200_000)
    wanted = figures(tensor)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: os._exit(figures(tensor) != wanted))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_mean_near_zero_keeps_its_digits_over_16m_elements():
    tensor = torch.randn(2**24)
    tensor -= tensor.mean()
    mean = tensor.sum(dtype=torch.float64).item() / 2**24
    assert ready(start_summary(tensor, STANDARD)).statistic("mean") == pytest.approx(mean, 1e-5, 0)


def test_a_pass_in_a_hook_leaves_no_trace():
    layer, seen = torch.nn.Linear(8, 8), []

    def measure(tensor):
        seen.extend([start_summary(tensor, NAMES), torch_backend.summarize(tensor, EVERYTHING)])

    inputs, random_state = torch.randn(4, 8), torch.get_rng_state()
    with torch.autocast("cpu"):
        output = layer(inputs)
        with torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("a graph"), id):
            measure(output)
            measure(layer.weight)
    output.register_hook(measure)
    output.sum().backward()
    alive = weakref.ref(output)
    del output
    assert alive() is None
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [summary.statistic("l1_norm") for summary in finish(seen)[-2:]] == [32, 32]


class Operators(TorchDispatchMode):
    """Notes the operators that run, and the largest buffer that one makes."""

    def __init__(self, tensor):
        super().__init__()
        self.address = tensor.untyped_storage().data_ptr()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.add(operator.__name__.partition(".")[0])
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() != self.address:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.mT, lambda x: x[..., ::2], lambda x: x[:1].expand(2, -1, -1)]
)
def test_nothing_copies_the_tensor_or_reads_a_value_early(view):
    tensor = view(torch.randn(2, 32, 8192))
    with Operators(tensor) as operators:
        figures(tensor)
        assert not operators.names
        torch_backend.summarize(tensor, EVERYTHING)
        torch_backend.extremes(tensor)
        for dims in (1, 2):
            blockwise_dynamic_range(tensor, 32, dims)
    assert 0 < operators.largest <= tensor.numel() // 4
    assert not operators.names & {"_local_scalar_dense", "nonzero", "bincount", "masked_select"}


def test_finish_keeps_the_order_and_transfers_once():
    first, second, third = (torch.full((3,), value) for value in (1.0, 2.0, 3.0))
    waiting = torch_backend.summarize(first, EVERYTHING)
    pendings = [waiting, start_summary(second, ()), torch_backend.extremes(third)]
    assert ready(waiting) is None
    transfer = mock.Mock(side_effect=torch.Tensor.tolist)
    with mock.patch.object(torch.Tensor, "tolist", lambda tensor: transfer(tensor)):
        assert [summary.max for summary in finish(pendings)] == [1, 2, 3]
    assert transfer.call_count == 1


def test_without_numba_torch_takes_over_with_one_warning():
    script = """
import sys, torch, warnings
from numgap.numerics.statistics.public import tensor_stats
assert "numba" not in sys.modules
sys.modules["numba"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for dtype in (torch.float32, torch.float16, torch.float32):
        assert tensor_stats(torch.tensor([3, -4], dtype=dtype))["l1_norm"] == 7
print(*(warning.message for warning in caught))
"""
    assert run_python(script).count("Numba could not") == 1


def test_float16_is_right_without_its_instructions_or_a_cache_folder():
    script = """
import torch, warnings
from numba.core import caching
from numgap.numerics.statistics.passes import start_summary
warnings.filterwarnings("error", ".*statistics kernels")
def refuse(locator):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
patterns = torch.arange(-2**15, 2**15, dtype=torch.int16).view(torch.float16)
for value, copies in zip(patterns.tolist(), patterns[:, None].repeat(1, 33)):
    summary = start_summary(copies, ())
    assert repr(summary.max) == repr(value), value
    assert summary.total == 33 * value or value != value, value
"""
    run_python(script, NUMBA_CPU_NAME="generic")


@pytest.mark.parametrize(
    ("dtype", "run", "variant"),
    [
        ("bf16", 8, {}),
        ("fp32", 4, {"SUMS": False}),
        ("fp64", 2, {"KURTOSIS": True}),
        ("fp16", 8, {"DENSE": False, "KURTOSIS": True, "BINS": 512}),
    ],
)
def test_the_triton_kernels_compile_for_an_h100(dtype, run, variant):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from numgap.numerics.statistics.cuda import backend, kernels

    def compiled(kernel, types, constants, aligned):
        signature = types | dict.fromkeys(constants, "constexpr")
        hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
        source = triton.compiler.ASTSource(kernel, signature, constants, hints)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), backend.OPTIONS)
        assert binary.asm["cubin"]
        return binary.asm["ptx"]

    constants = {"RUN": run, "DENSE": True, "SUMS": True, "KURTOSIS": False, "BINS": 0} | variant
    types = {"data": f"*{dtype}", "rows": "*fp64", "length": "i64", "span": "i32"}
    ptx = compiled(kernels.reduce_spans, types | {"layout": ("i32",) * 5}, constants, (0, 1, 3))
    has_wide_loads = "ld.global.v4.b32" in ptx or "ld.global.v2.b64" in ptx
    assert has_wide_loads == constants["DENSE"]
    types = {"rows": "*fp64", "merged": "*fp64", "row_count": "i32"}
    sizes = {"MAX_ROWS": backend.MAX_ROWS, "BINS": constants["BINS"]}
    compiled(kernels.merge_rows, types, sizes, (0, 1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:.*statistics kernels")
def test_a_cuda_pass_does_not_wait_for_the_device():
    tensor = torch.randn(2**25 + 5, device="cuda")
    [first] = finish([start_summary(tensor, NAMES)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = start_summary(tensor, NAMES)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ready(pending) is None
    assert finish([pending]) == [first]
    assert first.statistic("std") == pytest.approx(tensor.double().std().item())
