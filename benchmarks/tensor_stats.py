"""Times `tensor_stats` against one torch.sum, separate torch calls and nvdlfw-inspect's logger."""

import logging
import statistics
import tempfile
import time

import nvdlfw_inspect.api as inspect_api
import torch

from numgap.numerics.statistics.passes import start_extremes, start_summary
from numgap.numerics.statistics.public import tensor_stats
from numgap.numerics.statistics.summary import NAMES, STANDARD

DTYPES = torch.float32, torch.bfloat16, torch.float16
SIX = list(STANDARD[:6])


def separate_calls(tensor):
    magnitudes = tensor.abs()
    amax = magnitudes.max()
    smallest = magnitudes.masked_fill_(magnitudes == 0, torch.inf).min()
    figures = [tensor.min(), tensor.max(), tensor.mean(), tensor.std(), tensor.norm(1)]
    return [*figures, tensor.norm(2), amax, amax.log2() - smallest.log2()]


def start_logger(log_dir):
    feature = {"enabled": True, "tensors": ["activation"], "stats": SIX, "freq": 1}
    section = {"enabled": True, "layers": {"layer_types": ["all"]}, "LogTensorStats": feature}
    inspect_api.initialize({"everything": section}, log_dir=log_dir)
    logging.disable(logging.WARNING)


def logged(tensor):
    options = {"tensor": tensor, "tensor_name": "activation", "skip_reduction": True}
    assert list(inspect_api.base.log_tensor_stats("layer", **options)) == SIX


CANDIDATES = {
    "eight statistics": lambda tensor: tensor_stats(tensor, STANDARD),
    "extremes only": start_extremes,
    "with kurtosis and histogram": lambda tensor: tensor_stats(tensor, NAMES),
    "separate torch calls (eight)": separate_calls,
    "nvdlfw-inspect (six)": logged,
}


def seconds(function, tensor, calls=1):
    """After a call that is not timed, so that every function finds the caches equally warm."""
    function(tensor)
    wait = torch.cuda.synchronize if tensor.is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function(tensor)
    wait()
    return (time.perf_counter() - start) / calls


def paired(function, baseline, tensor, rounds, calls=1):
    """Median times of the two, taken in turn so that both meet the same noise."""
    times = [[seconds(f, tensor, calls) for f in (function, baseline)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def on_cpu():
    print("CPU, 16M elements, in multiples of one torch.sum\n")
    print(f"| dtype | threads | torch.sum | {' | '.join(CANDIDATES)} |")
    print("|---" * (3 + len(CANDIDATES)) + "|")
    for threads in sorted({1, 2, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for dtype in DTYPES:
            tensor = torch.randn(2**24).to(dtype)
            times = [paired(function, torch.sum, tensor, 15) for function in CANDIDATES.values()]
            ratios = " | ".join(f"{own / base:.2f}" for own, base in times)
            print(f"| {dtype} | {threads} | {times[0][1] * 1e3:.2f} ms | {ratios} |", flush=True)
    print("\nOne call on 64 elements")
    passes = {"extremes": start_extremes, "summary": lambda x: start_summary(x, STANDARD)}
    for name, function in passes.items():
        own, base = paired(function, torch.sum, torch.randn(64), 15, calls=1000)
        print(f"{name}: {own * 1e6:.1f} us (torch.sum: {base * 1e6:.1f} us)")


def on_cuda():
    print(f"\n{torch.cuda.get_device_name()}, 128M elements")
    for dtype in DTYPES:
        tensor = torch.randn(2**27, device="cuda", dtype=dtype)
        copy = torch.empty_like(tensor).copy_
        own, copying = paired(lambda x: start_summary(x, STANDARD), copy, tensor, 9, calls=20)
        separate, logger = paired(separate_calls, logged, tensor, 5)
        # A copy moves each byte twice.
        print(
            f"{dtype}: {tensor.nbytes / own / 1e9:.0f} GB/s, {copying / own / 2:.0%} of copy "
            f"bandwidth. Separate torch calls take {separate / own:.1f} times as long, and "
            f"nvdlfw-inspect {logger / own:.1f}."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        start_logger(folder)
        on_cpu()
        if torch.cuda.is_available():
            on_cuda()
        else:
            print("\nNo GPU: the Triton kernels were not timed.")
