"""`nn.MultiheadAttention` runs its projections as functions, where no hook would see them."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from numgap.training.taps.gemms import Simulator, linear
from numgap.training.taps.interception import Forward
from numgap.training.taps.module_tap import ModuleTap

_Projection = tuple[ModuleTap, Simulator | None]


def _opened_function() -> Any:
    """PyTorch's own, but one that runs its body under a mode and does not hand itself over."""
    original = F.multi_head_attention_forward
    # Dynamo finds a function's globals by importing its module.
    home = types.ModuleType(f"{__name__}_globals")
    vars(home).update(vars(F) | vars(home), has_torch_function=lambda _: False)
    sys.modules[home.__name__] = home
    return types.FunctionType(original.__code__, vars(home), argdefs=original.__defaults__)


_opened = _opened_function()


class AttentionForward(Forward):
    def __init__(self, host: nn.MultiheadAttention, taps: Sequence[ModuleTap]) -> None:
        super().__init__(host)
        self._layers = [
            (tap, Simulator(tap.plan) if tap.plan.is_simulated else None) for tap in taps
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Projections(self._layers):
            return self.original(*args, **kwargs)


class _Projections(TorchFunctionMode):
    def __init__(self, layers: list[_Projection]) -> None:
        super().__init__()
        self._layers = layers

    def __torch_function__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return _opened(*args, **kwargs)
        if func is F.linear and len(args) == 3:
            return self._project(*args)
        # Before torch 2.15, Dynamo cannot trace this method from inside a mode.
        return (torch.unflatten if func is Tensor.unflatten else func)(*args, **kwargs)

    def _project(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tap, simulator = self._layer_of(weight)
        args = (tap.first(None, (x,), {}) or ((x,), {}))[0]
        tap.before(None, args, {}, weight)
        if simulator is not None and simulator.is_needed():
            y = simulator.run(linear, args[0], weight, bias)
        else:
            y = F.linear(args[0], weight, bias)
        shown = tap.after(None, args, {}, y)
        return y if shown is None else shown

    def _layer_of(self, weight: Tensor) -> _Projection:
        for tap, simulator in self._layers:
            layer = tap.plan.layer
            if weight is layer.module._parameters.get(layer.weight_name):
                return tap, simulator
        # Cross-attention takes the packed weight in parts.
        return self._layers[0]
