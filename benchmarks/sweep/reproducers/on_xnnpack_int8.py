"""Faults of static int8 on ExecuTorch's XNNPACK delegate."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch_steps import quantized, run
from showing import Case, filled, show
from torch import nn

X = torch.tensor([[1.0, 2.0]])


def counted(count, x):
    count.add_(1)
    return x * count


def written_in_part(history, x):
    history[0] = x[0]
    return history * 2


CASES = {
    "shared_bias": Case(
        lambda linear, x, y: torch.cat([linear(x), linear(y)]),
        *(X, X * 5),
        layers=[filled(nn.Linear(2, 2), weight=torch.eye(2), bias=1)],
    ),
    "frozen_buffer": Case(counted, X, layers=[torch.zeros(2)], calls=3),
    "stale_read": Case(written_in_part, X, layers=[torch.zeros(2, 2)]),
}


def run_int8(model, calls):
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    model = quantized(model, calls, xnnpack.XNNPACKQuantizer().set_global(config))
    return run(model, calls, XnnpackPartitioner())


if __name__ == "__main__":
    show(CASES, run_int8, "torchao", "executorch", tolerance=0.05)
