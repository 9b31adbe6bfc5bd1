"""Finds the GEMM in a layer's own forward, and hands it to the simulator."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from numgap.training.plan import LayerPlan
from numgap.training.products.forms import product_in
from numgap.training.products.simulator import Product, Simulator, linear, transposed_linear
from numgap.training.taps.module_tap import ModuleTap

_CONVOLUTIONS = (
    *(F.conv1d, F.conv2d, F.conv3d),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
)
_OPERANDS = ("input", "weight", "bias")
_Gemm = tuple[Product, Tensor, Tensor, Tensor | None]
_Projection = tuple[ModuleTap, Simulator | None]


class Forward:
    """Stands in for a module's `forward`, as an attribute of the instance."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.original = module, module.forward
        self._had_own = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets its plain forward back."""
        if self._had_own:
            return functools.partial, (self.original,)
        return functools.partial, (type(self.module).forward, self.module)

    def attach(self) -> None:
        self.original, self._had_own = self.module.forward, "forward" in vars(self.module)
        # Trainers read the signature of `forward`.
        self.__wrapped__ = self.original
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
        return simulate(self._simulator, self.original, args, kwargs)


def simulate(simulator: Simulator, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not simulator.is_needed():
        return forward(*args, **kwargs)
    mode = _Interception(simulator, simulator.plan.layer.module._parameters.get("weight"))
    with mode:
        output = forward(*args, **kwargs)
    if not mode.has_found and simulator.plan.layer.is_standard:
        _warn(simulator.plan)
    return output


@torch.compiler.disable
def _warn(plan: LayerPlan) -> None:
    plan.run.warn(
        f"{plan.layer.name!r} runs no matrix product or convolution of PyTorch's with its float "
        "weight, so its precision is NOT simulated."
    )


def warn_of_own_backward(plan: LayerPlan) -> None:
    plan.run.warn(
        f"{plan.layer.name!r} has its own backward pass, so only its forward GEMM is simulated."
    )


class _Interception(TorchFunctionMode):
    def __init__(self, simulator: Simulator, parameter: Tensor | None) -> None:
        super().__init__()
        self._simulator, self._parameter, self.has_found = simulator, parameter, False
        self._has_gradients = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found = _gemm_in(func, args, kwargs)
        found = found if found is not None and self._is_own(found[2]) else None
        if not torch.compiler.is_compiling():
            found = found or self._matmul_in(func, args, kwargs)
            if found and self._has_gradients and not torch.is_grad_enabled():
                warn_of_own_backward(self._simulator.plan)
        if found is None:
            return func(*args, **kwargs)
        self.has_found = True
        return self._simulator.run(*found)

    def _matmul_in(self, func: Any, args: Sequence[Any], kwargs: Any) -> _Gemm | None:
        own = self._parameter
        found = product_in(
            func, args, kwargs, lambda x: own is not None and (x is own or x._base is own)
        )
        if (
            found is None
            or found.weight.dim() != 2
            or found.x_axes.features != -1
            or found.y_axes.features != -1
        ):
            return None
        matrix = found.of_weight(found.weight, None)
        if self._simulator.plan.layout.weight_axis == 0:
            return transposed_linear, found.x, matrix.T, found.bias
        return linear, found.x, matrix, found.bias

    def _is_own(self, weight: Tensor) -> bool:
        """Returns whether this is the layer's weight.

        A subclass may run further products, such as those of an adapter.
        """
        own = self._parameter
        if own is None or own is weight:
            return weight.is_floating_point()
        return not isinstance(weight, nn.Parameter) and weight.shape == own.shape


def _gemm_in(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Gemm | None:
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


def _opened_function() -> Any:
    """PyTorch's own, but one that runs its body under a mode and does not hand itself over."""
    original = F.multi_head_attention_forward
    # Dynamo finds a function's globals by importing its module.
    home = types.ModuleType(f"{__name__}_globals")
    vars(home).update(vars(F) | vars(home), has_torch_function=lambda _: False)
    sys.modules[home.__name__] = home
    return types.FunctionType(original.__code__, vars(home), argdefs=original.__defaults__)


opened_attention = _opened_function()


class AttentionForward(Forward):
    """Taps the projections of `nn.MultiheadAttention`, which no hook sees: they are functions."""

    def __init__(self, host: nn.Module, taps: Sequence[ModuleTap]) -> None:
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
                return opened_attention(*args, **kwargs)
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
