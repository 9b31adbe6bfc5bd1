"""Reads the tensors that a file stores, and compares them with the model's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.raw_tensors import tensor_from
from numgap.formats.executorch.xnnpack_blob import XnnConstant
from numgap.ir.graph import Op
from numgap.matching.raw_graph import RawTensor

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "quint8": "uint8"}
_DTYPES |= {"qint8": "int8", "qcint8": "int8"}
_BIASES = ("qint32", "qcint32")
_NIBBLES = ("qcint4", "qbint4")


class StoredWeights(NamedTuple):
    tensor: Tensor
    slack: Tensor | float = 0.0
    """What lowering may have lost by rounding it."""


def stored_in(slot: RawTensor, data: PteFile) -> list[StoredWeights]:
    """Return its elements, and then any scales."""
    if not isinstance(slot.content, XnnConstant):
        shape = [slot.shape[dim] for dim in slot.dim_order]
        return [StoredWeights(tensor_from(data.resolve(slot.content), slot.dtype, shape))]
    content, given = data.resolve(slot.content.elements), slot.content.scales
    if isinstance(given, list):
        scales = torch.tensor(given, dtype=torch.float32)
    else:
        scales = tensor_from(data.resolve(given), "float32", [slot.shape[slot.content.channel_dim]])
    if slot.dtype in _BIASES:
        return [StoredWeights(tensor_from(content, "int32", [slot.size]) * scales, scales)]
    if slot.dtype in _NIBBLES:
        pairs = tensor_from(content, "uint8", [len(content)]).view(slot.shape[0], -1)
        nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)[:, : slot.shape[-1]]
        elements = nibbles.to(torch.int8) - 8
    else:
        elements = tensor_from(content, _DTYPES.get(slot.dtype, "int32"), slot.shape)
    return [StoredWeights(elements), *([StoredWeights(scales)] if len(scales) else [])]


def parts_of(op: Op, weight: Tensor) -> list[Tensor]:
    """Return a quantized weight's integer values, scales and zero points."""
    assert op.qdq is not None
    qparams = op.qdq.qparams(weight)
    zero_points = qparams.zero_point.expand(
        torch.broadcast_shapes(qparams.scale.shape, qparams.zero_point.shape)
    )
    return [qparams.quantize(op.qdq.apply(weight)), qparams.scale, zero_points]


def is_among(stored: StoredWeights, candidates: Sequence[Tensor]) -> bool:
    """Compare in any order of dimensions, since back ends transpose weights."""
    flat = stored.tensor.reshape(-1).double()
    dtype = stored.tensor.dtype
    tolerance = 4 * torch.finfo(dtype).eps + 1e-6 if dtype.is_floating_point else 0.0
    for candidate in (c for c in candidates if c.numel() == flat.numel()):
        for turned in _orders(candidate.detach().squeeze()):
            other = turned.reshape(-1).double()
            finite = other.nan_to_num(0, 0, 0).abs()
            # A folded bias is a difference, so it errs in proportion to its neighbours.
            scale = finite + (finite.median() if finite.numel() else 0)
            is_near = (flat - other).abs() <= stored.slack + tolerance * scale
            if (is_near | (flat == other) | (flat.isnan() & other.isnan())).all():
                return True
    return False


def _orders(tensor: Tensor) -> Iterator[Tensor]:
    orders = itertools.permutations(range(tensor.dim()))
    return (tensor.permute(order) for order in itertools.islice(orders, 120))
