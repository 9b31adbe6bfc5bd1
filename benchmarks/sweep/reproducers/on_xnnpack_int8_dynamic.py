"""Faults of dynamic int8 on ExecuTorch's XNNPACK delegate."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch_steps import quantized, run
from showing import Case, filled, show
from torch import nn

torch.manual_seed(0)
IMAGE = torch.randn(1, 8, 8, 8)


def conv(size):
    return nn.Conv2d(8, 8, size, padding=size // 2)


CASES = {
    "norm_into_shared_conv": Case(
        lambda conv, norm, x: norm(conv(x)) + conv(x + 1),
        IMAGE,
        layers=[conv(3), filled(nn.BatchNorm2d(8), weight=3)],
    ),
    "shared_input": Case(lambda a, b, x: a(x) - b(x), IMAGE, layers=[conv(3), conv(1)]),
}


def run_int8(model, calls):
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True)
    model = quantized(model, calls, xnnpack.XNNPACKQuantizer().set_global(config))
    return run(model, calls, XnnpackPartitioner())


if __name__ == "__main__":
    show(CASES, run_int8, "torchao", "executorch", tolerance=0.05)
