"""Finds the GEMM in a layer's own forward, and runs it with the operands that the plan asks for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from numgap.training.plan import LayerPlan

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Of the activation, the weight and the bias."""

_CONVOLUTIONS = {
    *(F.conv1d, F.conv2d, F.conv3d),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
}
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
        self._plan = plan

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan
        if not plan.is_changed():
            return self.original(*args, **kwargs)
        with _Interception(plan) as mode:
            output = self.original(*args, **kwargs)
        if not mode.has_found:
            plan.run.warn(
                f"{plan.layer.name!r} does not call F.linear, addmm or a convolution with a float "
                "weight, so its precision is NOT simulated."
            )
        return output


def simulated(
    plan: LayerPlan, product: Product, x: Tensor, w: Tensor, bias: Tensor | None
) -> Tensor:
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        x, w, bias = x.to(dtype), w.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(device, enabled=False):
        return _Gemms.apply(plan, product, x, w, bias)


class _Interception(TorchFunctionMode):
    def __init__(self, plan: LayerPlan) -> None:
        super().__init__()
        self._plan, self.has_found = plan, False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found = _gemm_in(func, args, kwargs)
        if found is None or not self._is_own(found[2]):
            return func(*args, **kwargs)
        self.has_found = True
        return simulated(self._plan, *found)

    def _is_own(self, weight: Tensor) -> bool:
        """A subclass may run further products, such as those of an adapter."""
        layer = self._plan.layer
        own = layer.weights().get("weight")
        if own is None or own is weight:
            return weight.is_floating_point()
        return not isinstance(weight, nn.Parameter) and weight.shape == own.shape


def _gemm_in(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Product, Tensor, Tensor, Tensor | None] | None:
    if func is torch.addmm and len(args) == 3 and not kwargs and args[0].dim() == 1:
        return _transposed_linear, args[1], args[2], args[0]
    if func is not F.linear and func not in _CONVOLUTIONS:
        return None
    given = dict(zip(_OPERANDS, args, strict=False)) | kwargs
    rest = {key: value for key, value in kwargs.items() if key not in _OPERANDS}

    def convolution(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return func(x, w, bias, *settings, **rest)

    settings = args[3:]
    product = F.linear if func is F.linear else convolution
    return product, given["input"], given["weight"], given.get("bias")


def _transposed_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, w.T, bias)


class _Gemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: LayerPlan, product: Product, x: Tensor, w: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.plan, ctx.product = plan, product
        ctx.save_for_backward(x, w)
        prepared = functools.partial(plan.prepared, "fprop")
        y = prepared("output", product(prepared("activation", x), prepared("weight", w), bias))
        # Autograd refuses to let a view that was made in here be changed in place.
        return y.detach() if y._is_view() else y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        plan, (x, w) = ctx.plan, ctx.saved_tensors
        dx = dw = db = None
        with torch.autocast(dy.device.type, enabled=False):
            if ctx.needs_input_grad[2]:
                prepared = functools.partial(plan.prepared, "dgrad")
                operands = prepared("gradient", dy), x, prepared("weight", w)
                dx = prepared("dgrad", _gradient(ctx.product, *operands, of_weight=False))
            if ctx.needs_input_grad[3]:
                prepared = functools.partial(plan.prepared, "wgrad")
                operands = prepared("gradient", dy), prepared("activation", x), w
                dw = prepared("wgrad", _gradient(ctx.product, *operands, of_weight=True))
            if ctx.needs_input_grad[4]:
                db = plan.layout.as_matrix("gradient", dy)[0].sum(0)
        return None, None, dx, dw, db


def _gradient(product: Product, dy: Tensor, x: Tensor, w: Tensor, *, of_weight: bool) -> Tensor:
    if product is F.linear or product is _transposed_linear:
        is_plain = product is F.linear
        if not of_weight:
            return dy @ (w if is_plain else w.T)
        dy, x = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
        return dy.T @ x if is_plain else x.T @ dy
    # Running the convolution again leaves every kind of padding and stride to PyTorch.
    with torch.enable_grad():
        x, w = x.detach().requires_grad_(not of_weight), w.detach().requires_grad_(of_weight)
        return torch.autograd.grad(product(x, w, None), w if of_weight else x, dy)[0]
