"""The float32 values that narrow tensors were rounded from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class _Remembered(NamedTuple):
    wide: Tensor
    stride: tuple[int, ...]
    offset: int | torch.SymInt
    fills_storage: bool


class WideValues:
    """They are found by memory, so a view of a narrow tensor gets that view of its value."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    def remember(self, narrow: Tensor, wide: Tensor) -> None:
        if (storage := storage_of(narrow)) is not None:
            fills = _fills_storage(narrow) and _fills_storage(wide)
            fills = fills and narrow.stride() == wide.stride()
            self._entries[storage] = _Remembered(
                wide, narrow.stride(), narrow.storage_offset(), fills
            )

    def forget(self, narrow: Tensor) -> None:
        if (storage := storage_of(narrow)) is not None:
            self._entries.pop(storage, None)

    def widened(self, narrow: Tensor) -> Tensor:
        storage = storage_of(narrow)
        entry = None if storage is None else self._entries.get(storage)
        if entry is None:
            return narrow.float()
        geometry = (narrow.shape, narrow.stride(), narrow.storage_offset())
        if geometry == (entry.wide.shape, entry.stride, entry.offset):
            wide = entry.wide
        elif entry.fills_storage:
            wide = entry.wide.as_strided(*geometry)
        else:
            return narrow.float()
        return wide if narrow.requires_grad or not wide.requires_grad else wide.detach()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Sparse tensors, and those under `vmap`, have none."""
    try:
        return None if tensor.is_nested else tensor.untyped_storage()
    except RuntimeError:
        return None


def tensors_among(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple | dict):
        for value in values.values() if isinstance(values, dict) else values:
            yield from tensors_among(value)


def _fills_storage(tensor: Tensor) -> bool:
    held = tensor.untyped_storage().nbytes()
    return bool(tensor.storage_offset() == 0 and tensor.numel() * tensor.element_size() == held)
