"""`nn.MultiheadAttention` runs its projections as functions, where no hook would see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from numgap.training.taps.gemms import Forward, simulated
from numgap.training.taps.module_tap import ModuleTap

IS_SUPPORTED = hasattr(torch.overrides, "redispatch_function")


class AttentionForward(Forward):
    def __init__(self, host: nn.MultiheadAttention, taps: Sequence[ModuleTap]) -> None:
        super().__init__(host)
        self._taps = list(taps)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Projections(self._taps):
            return self.original(*args, **kwargs)


class _Projections(TorchFunctionMode):
    def __init__(self, taps: list[ModuleTap]) -> None:
        super().__init__()
        self._taps = taps

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func is F.linear and len(args) == 3:
            return self._project(*args)
        return func(*args, **kwargs)

    def _project(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tap = self._tap_for(weight)
        args = (tap.first(None, (x,), {}) or ((x,), {}))[0]
        tap.before(None, args, {}, weight)
        y = None
        try:
            if tap.plan.is_simulated:
                y = _simulated(tap, args[0], weight, bias)
            else:
                y = F.linear(args[0], weight, bias)
        finally:
            shown = tap.after(None, args, {}, y)
        return y if shown is None else shown

    def _tap_for(self, weight: Tensor) -> ModuleTap:
        for tap in self._taps:
            layer = tap.plan.layer
            if weight is layer.module._parameters.get(layer.weight_name):
                return tap
        # Cross-attention takes the packed weight in parts.
        return self._taps[0]


@torch.compiler.disable
def _simulated(tap: ModuleTap, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if tap.plan.is_changed():
        return simulated(tap.plan, F.linear, x, weight, bias)
    return F.linear(x, weight, bias)
