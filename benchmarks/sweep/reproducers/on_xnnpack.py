"""Faults of ExecuTorch's XNNPACK delegate in float32."""

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch_steps import run
from showing import Case, show
from torch import nn

torch.manual_seed(0)
ROWS, IMAGE = torch.randn(3, 3), torch.randn(1, 4, 4, 4)


def weights(*shapes):
    return [nn.Parameter(torch.randn(shape)) for shape in shapes]


CASES = {
    "addmm_scales": Case(
        lambda b, w, x: b.addmm(x, w, beta=0.5, alpha=2), ROWS, layers=weights(3, (3, 3))
    ),
    "addmm_column": Case(lambda b, w, x: b.addmm(x, w), ROWS, layers=weights((3, 1), (3, 3))),
    "two_clamps": Case(lambda x: F.hardtanh((x + x).relu()), ROWS),
    "bilinear_scale": Case(lambda x: F.interpolate(x, None, 1.7, "bilinear"), IMAGE),
    "softmax_after_conv": Case(
        lambda w, x: F.conv2d(x, w).softmax(-1), IMAGE, layers=weights((4, 4, 1, 1))
    ),
    "weight_in_two_layouts": Case(
        lambda w, x: F.conv_transpose2d(F.conv2d(x, w), w), IMAGE, layers=weights((4, 4, 3, 3))
    ),
}

if __name__ == "__main__":
    show(CASES, lambda model, calls: run(model, calls, XnnpackPartitioner()), "executorch")
