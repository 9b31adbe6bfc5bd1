"""Keeps a weight's float32 value beside it, where `half()` leaves it alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numgap.numerics.float_formats import LOW_PRECISION

_verdicts = WeakIdKeyDictionary()
"""By weight: its version and memory when it was last checked, and whether it was still the same."""


@dataclass(frozen=True)
class OriginalWeight:
    """The bits are in an integer buffer, which moves with its module and is in no state dict."""

    owner: torch.nn.Module
    name: str

    def keep(self) -> None:
        bits = self.current.detach().view(torch.int32)
        self.owner.register_buffer(self._buffer, bits, persistent=False)

    @property
    def current(self) -> Tensor:
        return getattr(self.owner, self.name)

    def value(self) -> Tensor | None:
        """None unless the weight is narrow, and has not been trained or loaded over since."""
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
    checked, is_same = _verdicts.get(weight, (None, False))
    if state is None or state != checked:
        is_same = torch.equal(original.to(weight.dtype), weight)
        _verdicts[weight] = state, is_same
    return is_same
