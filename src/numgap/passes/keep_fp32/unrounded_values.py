"""Keeps the float32 values that low-precision tensors and weights were rounded from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numgap.numerics.float_formats import LOW_PRECISION

_checks = WeakIdKeyDictionary()
"""By weight: its version and memory when it was last checked, and whether it was still the same."""


class _Remembered(NamedTuple):
    wide: Tensor
    stride: tuple[int, ...]
    offset: int | torch.SymInt
    fills_storage: bool


class WideValues:
    """Finds values by memory, so a view of a rounded tensor gets the same view of its value."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    def remember(self, rounded: Tensor, wide: Tensor) -> None:
        if (storage := storage_of(rounded)) is not None:
            fills = _fills_storage(rounded) and _fills_storage(wide)
            fills = fills and rounded.stride() == wide.stride()
            self._entries[storage] = _Remembered(
                wide, rounded.stride(), rounded.storage_offset(), fills
            )

    def forget(self, rounded: Tensor) -> None:
        if (storage := storage_of(rounded)) is not None:
            self._entries.pop(storage, None)

    def widened(self, rounded: Tensor) -> Tensor:
        storage = storage_of(rounded)
        entry = None if storage is None else self._entries.get(storage)
        if entry is None:
            return rounded.float()
        geometry = (rounded.shape, rounded.stride(), rounded.storage_offset())
        if geometry == (entry.wide.shape, entry.stride, entry.offset):
            wide = entry.wide
        elif entry.fills_storage:
            wide = entry.wide.as_strided(*geometry)
        else:
            return rounded.float()
        return wide if rounded.requires_grad or not wide.requires_grad else wide.detach()


@dataclass(frozen=True)
class OriginalWeight:
    """Keeps a weight's float32 value beside it, where `half()` leaves it alone.

    The bits are in an integer buffer, which moves with its module and is in no state dict.
    """

    owner: torch.nn.Module
    name: str

    def keep(self) -> None:
        bits = self.current.detach().view(torch.int32)
        self.owner.register_buffer(self._buffer, bits, persistent=False)

    @property
    def current(self) -> Tensor:
        return getattr(self.owner, self.name)

    def value(self) -> Tensor | None:
        """Returns the float32 value, or None unless the weight is in low precision and unchanged
        since.
        """
        weight, bits = self.current, getattr(self.owner, self._buffer)
        is_alike = (weight.shape, weight.device) == (bits.shape, bits.device)
        if weight.dtype not in LOW_PRECISION or bits.dtype is not torch.int32 or not is_alike:
            return None
        original = bits.view(torch.float32)
        if torch.compiler.is_exporting():
            return torch.where(original.to(weight.dtype) == weight, original, weight.float())
        if not _is_rounded_from(weight, original):
            return None
        if weight.requires_grad and torch.is_grad_enabled():
            carrier = weight.float()
            # The gradient still reaches the weight.
            carrier.detach().copy_(original)
            return carrier
        return original

    @property
    def _buffer(self) -> str:
        return f"_float32_{self.name}"


def _is_rounded_from(weight: Tensor, original: Tensor) -> bool:
    state = None if weight.is_inference() else (weight._version, weight.data_ptr())
    checked, is_same = _checks.get(weight, (None, False))
    if state is None or state != checked:
        is_same = torch.equal(original.to(weight.dtype), weight)
        _checks[weight] = state, is_same
    return is_same


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Returns None for sparse tensors and those under `vmap`, which have no storage."""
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
