"""Finds the GEMM in a layer's own forward, and hands it to the simulator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from numgap.training.plan import LayerPlan
from numgap.training.taps.gemms import Product, Simulator, linear, transposed_linear

_CONVOLUTIONS = (
    *(F.conv1d, F.conv2d, F.conv3d),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
)
_OPERANDS = ("input", "weight", "bias")


class Forward:
    """Stands in for a module's `forward`, as an attribute of the instance."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.original = module, module.forward
        self._had_own = "forward" in vars(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets its plain forward back."""
        if self._had_own:
            return functools.partial, (self.original,)
        return functools.partial, (type(self.module).forward, self.module)

    def attach(self) -> None:
        vars(self.module)["forward"] = self

    def detach(self) -> None:
        if vars(self.module).get("forward") is not self:
            return
        del vars(self.module)["forward"]
        if self._had_own:
            vars(self.module)["forward"] = self.original


class SimulatedForward(Forward):
    def __init__(self, plan: LayerPlan) -> None:
        super().__init__(plan.layer.module)
        self._simulator = Simulator(plan)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._simulator.is_needed():
            return self.original(*args, **kwargs)
        mode = _Interception(self._simulator, self.module._parameters.get("weight"))
        with mode:
            output = self.original(*args, **kwargs)
        if not mode.has_found:
            _warn(self._simulator.plan)
        return output


@torch.compiler.disable
def _warn(plan: LayerPlan) -> None:
    plan.run.warn(
        f"{plan.layer.name!r} does not call F.linear, addmm or a convolution with its float "
        "weight, so its precision is NOT simulated."
    )


class _Interception(TorchFunctionMode):
    def __init__(self, simulator: Simulator, parameter: Tensor | None) -> None:
        super().__init__()
        self._simulator, self._parameter, self.has_found = simulator, parameter, False

    def __torch_function__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found = _gemm_in(func, args, kwargs)
        if found is None or not self._is_own(found[2]):
            return func(*args, **kwargs)
        self.has_found = True
        return self._simulator.run(*found)

    def _is_own(self, weight: Tensor) -> bool:
        """A subclass may run further products, such as those of an adapter."""
        own = self._parameter
        if own is None or own is weight:
            return weight.is_floating_point()
        return not isinstance(weight, nn.Parameter) and weight.shape == own.shape


def _gemm_in(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Product, Tensor, Tensor, Tensor | None] | None:
    if func is torch.addmm and len(args) == 3 and not kwargs and args[0].dim() == 1:
        return transposed_linear, args[1], args[2], args[0]
    if func is not F.linear and not any(func is kind for kind in _CONVOLUTIONS):
        return None
    given = dict(zip(_OPERANDS, args, strict=False)) | kwargs
    settings, named = args[3:], {k: value for k, value in kwargs.items() if k not in _OPERANDS}

    def convolution(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return func(x, w, bias, *settings, **named)

    product = linear if func is F.linear else convolution
    return product, given["input"], given["weight"], given.get("bias")
