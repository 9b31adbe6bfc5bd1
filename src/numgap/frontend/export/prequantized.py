"""Recognises a model that was quantized before numgap got it."""

from __future__ import annotations

import itertools

import torch
from torch.export import ExportedProgram

from numgap.ir.graph import ReferenceGraph, Role

_NAMESPACES = ("quantized", "_quantized", "quantized_decomposed", "torchao")
_LIBRARIES = ("torchao", "optimum", "bitsandbytes")
_CODES = (torch.int8, torch.uint8)


def is_prequantized(model: torch.nn.Module | ExportedProgram, graph: ReferenceGraph) -> bool:
    """Whether `graph`, which numgap has not quantized, lacks some of the model's float weights."""
    operators = (op.operator.op.partition(".")[0] for op in graph.with_role(Role.CALL))
    if graph.with_role(Role.QDQ) or any(namespace in _NAMESPACES for namespace in operators):
        return True
    tensors = itertools.chain(model.parameters(), model.buffers())
    is_packed = any(type(t).__module__.startswith(_LIBRARIES) or t.is_quantized for t in tensors)
    # A buffer of only zeros and ones is a mask.
    buffers = (b for b in model.buffers() if _holds_codes(b) and b.float().unique().numel() > 2)
    return is_packed or any(map(_holds_codes, itertools.chain(model.parameters(), buffers)))


def _holds_codes(weight: torch.Tensor) -> bool:
    is_float8 = weight.is_floating_point() and weight.element_size() == 1
    return weight.dim() > 1 and (weight.dtype in _CODES or is_float8)
