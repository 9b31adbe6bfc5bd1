"""What tying and vouching both have to know about the reference graph's operators."""

from __future__ import annotations

import math

import torch

from numgap.ir.graph import Op

CLAMPS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "clip"}
WEIGHTED = {
    *("addmm", "conv1d", "conv2d", "conv3d", "convolution", "linear", "matmul", "mm"),
    *("Conv2d", "ConvTranspose2d", "DepthwiseConv2d", "FullyConnected"),
}


def name_of(op: Op) -> str:
    return op.operator.op.rpartition(".")[2]


def static_qparams(op: Op) -> tuple[float, int] | None:
    """The scale and zero point of a rounding that has one of each for good."""
    if op.qdq is None or op.qdq.is_dynamic or op.qdq.kind != "per_tensor":
        return None
    qparams = op.qdq.qparams(torch.zeros(1))
    return qparams.scale.item(), int(qparams.zero_point.item())


def has_same_qparams(one: tuple[float, int] | None, other: tuple[float, int] | None) -> bool:
    """Calibration on another machine may differ in the last digits."""
    if one is None or other is None:
        return False
    return math.isclose(one[0], other[0], rel_tol=1e-5) and one[1] == other[1]
