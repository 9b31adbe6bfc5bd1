"""Reads the tensors that a file stores, and compares them with the model's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numgap.formats.executorch.pte_data import PteData
from numgap.formats.executorch.xnnpack_blob import XnnConstant
from numgap.ir.graph import Op
from numgap.targets.executorch.prebuilt.steps import PteSlot

_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_INTEGERS = {"qint8": torch.int8, "qcint8": torch.int8, "quint8": torch.uint8}
_BIASES = ("qint32", "qcint32")
_NIBBLES = ("qcint4", "qbint4")


class StoredWeights(NamedTuple):
    tensor: Tensor
    slack: Tensor | float = 0.0
    """What lowering may have lost by rounding it."""


def stored_in(slot: PteSlot, data: PteData) -> list[StoredWeights]:
    """Its elements, and then any scales."""
    if not isinstance(slot.content, XnnConstant):
        shape = [slot.shape[dim] for dim in slot.dim_order]
        flat = _elements(data.resolve(slot.content), getattr(torch, slot.dtype), slot.size)
        return [StoredWeights(flat.view(shape))]
    content, given = data.resolve(slot.content.elements), slot.content.scales
    if isinstance(given, list):
        scales = torch.tensor(given, dtype=torch.float32)
    else:
        scales = _elements(data.resolve(given), torch.float32, slot.shape[slot.content.channel_dim])
    if slot.dtype in _BIASES:
        return [StoredWeights(_elements(content, torch.int32, slot.size) * scales, scales)]
    if slot.dtype in _NIBBLES:
        pairs = _elements(content, torch.uint8, len(content)).view(slot.shape[0], -1)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)[:, : slot.shape[-1]]
        elements = codes.to(torch.int8) - 8
    else:
        dtype = (_FLOATS | _INTEGERS).get(slot.dtype, torch.int32)
        elements = _elements(content, dtype, slot.size).view(slot.shape)
    return [StoredWeights(elements), *([StoredWeights(scales)] if len(scales) else [])]


def _elements(data: memoryview, dtype: torch.dtype, count: int) -> Tensor:
    content = bytearray(data[: count * dtype.itemsize])
    return torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)


def parts_of(rounding: Op, weight: Tensor) -> list[Tensor]:
    """A rounded weight's codes, scales and zero points."""
    assert rounding.qdq is not None
    qparams = rounding.qdq.qparams(weight)
    zero_points = qparams.zero_point.expand(
        torch.broadcast_shapes(qparams.scale.shape, qparams.zero_point.shape)
    )
    return [qparams.quantize(rounding.qdq.apply(weight)), qparams.scale, zero_points]


def is_among(stored: StoredWeights, candidates: Sequence[Tensor]) -> bool:
    """In any order of dimensions, since back ends transpose weights."""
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
