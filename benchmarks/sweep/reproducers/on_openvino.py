"""Faults of ExecuTorch's OpenVINO delegate in float32."""

import sys

import torch
import torch.nn.functional as F
from executorch_steps import run
from showing import Case, show
from torch import nn, tensor

# Without this module, OpenVINO sends no telemetry.
sys.modules.setdefault("openvino_telemetry", None)
torch.manual_seed(0)
IMAGE = torch.randn(1, 4, 4, 4)

CASES = {
    "channels_last": Case(
        lambda x: x.softmax(1), IMAGE.contiguous(memory_format=torch.channels_last)
    ),
    "floor_divide": Case(lambda x, y: x // y, tensor([1.0]), tensor([0.1])),
    "wide_integers": Case(lambda x: x * 100_003, tensor([2**20])),
    "cast_round_trip": Case(lambda x: x - x.half().float(), tensor([2049.0])),
    "byte_sum": Case(torch.add, *torch.full((2, 1), 200, dtype=torch.uint8)),
    "padded_ceil_pool": Case(lambda x: F.avg_pool2d(x, 3, 2, 1, True), torch.ones(1, 1, 4, 4)),
    "bilinear_to_one": Case(lambda x: F.interpolate(x, (1, 4), mode="bilinear"), IMAGE),
    "weight_and_transpose": Case(
        lambda w, x: F.linear(F.linear(x, w), w.T),
        torch.randn(4, 4),
        layers=[nn.Parameter(torch.randn(4, 4))],
    ),
    "weight_in_two_layouts": Case(
        lambda w, x: F.conv_transpose2d(F.conv2d(x, w), w),
        IMAGE,
        layers=[nn.Parameter(torch.randn(4, 4, 3, 3))],
    ),
}


def run_delegated(model, calls):
    from executorch.backends.openvino.partitioner import OpenvinoPartitioner
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    return run(model, calls, OpenvinoPartitioner([CompileSpec("device", b"CPU")]))


if __name__ == "__main__":
    show(CASES, run_delegated, "executorch", "openvino")
