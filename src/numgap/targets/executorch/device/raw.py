"""Encodes values as `executor_runner` does: the elements alone, in memory order."""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.targets.executorch.device.manifest import RawLayout

_NUMBERS = {bool: "<?", int: "<q", float: "<d"}


def to_bytes(value: Any, dim_order: Sequence[int]) -> bytes:
    if not isinstance(value, Tensor):
        return struct.pack(_NUMBERS[type(value)], value) if type(value) in _NUMBERS else b""
    stored = value.detach().permute(tuple(dim_order))
    flat = torch.empty(stored.shape, dtype=stored.dtype).copy_(stored).view(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def size_of(layout: RawLayout) -> int:
    return math.prod(layout.shape) * getattr(torch, str(layout.dtype)).itemsize


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
