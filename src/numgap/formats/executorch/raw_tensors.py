"""ExecuTorch's numbers for element types, and its layout of a tensor's bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# The torch dtype that holds the elements, and their size. Quantized types read as integers.
SCALAR_TYPES = {
    0: ("uint8", 1),
    1: ("int8", 1),
    2: ("int16", 2),
    3: ("int32", 4),
    4: ("int64", 8),
    5: ("float16", 2),
    6: ("float32", 4),
    7: ("float64", 8),
    8: ("complex32", 4),
    9: ("complex64", 8),
    10: ("complex128", 16),
    11: ("bool", 1),
    12: ("int8", 1),
    13: ("uint8", 1),
    14: ("int32", 4),
    15: ("bfloat16", 2),
    16: ("uint8", 1),
    17: ("uint8", 1),
    22: ("uint16", 2),
    23: ("float8_e5m2", 1),
    24: ("float8_e4m3fn", 1),
    25: ("float8_e5m2fnuz", 1),
    26: ("float8_e4m3fnuz", 1),
    27: ("uint16", 2),
    28: ("uint32", 4),
    29: ("uint64", 8),
}


def tensor_from(data: Any, dtype: str, shape: Sequence[int], order: Sequence[int] = ()) -> Tensor:
    """Read a tensor from the start of a buffer. `order` lists the dimensions, outermost first.

    The tensor shares a writable buffer, and copies any other.
    """
    import torch

    kind, order = getattr(torch, dtype), list(order or range(len(shape)))
    if 0 in shape:
        return torch.empty(tuple(shape), dtype=kind)
    view = memoryview(data)[: math.prod(shape) * kind.itemsize]
    flat = torch.frombuffer(bytearray(view) if view.readonly else view, dtype=kind)
    stored = flat.view([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])
