"""Runs a layer's three GEMMs with the operands that its plan asks for. Dynamo can trace it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from numgap.errors import InputError
from numgap.training import shards
from numgap.training.plan import LayerPlan
from numgap.training.taps import compiled

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A function of the activation, the weight and the bias."""


class Simulator:
    def __init__(self, plan: LayerPlan) -> None:
        self.plan = plan
        self._key = compiled.key_for(self)
        self._data_axis = plan.layout.data_axis
        modified = {bound.use.tensor for actors in plan.actors.values() for bound in actors}
        self._untouched = tuple(
            role for role in ("output", "dgrad", "wgrad") if role not in modified
        )

    def is_needed(self) -> bool:
        """Returns whether to simulate this call.

        A compiled graph serves all steps, and so cannot leave the simulation out of some.
        """
        return torch.compiler.is_compiling() or self.plan.is_changed()

    def run(self, product: Product, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        device = x.device.type
        if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
            x, w, bias = x.to(dtype), w.to(dtype), None if bias is None else bias.to(dtype)
        with torch.autocast(device, enabled=False):
            return _Gemms.apply(self, product, x, w, bias)

    def prepared(self, gemm: str, role: str, tensor: Tensor) -> Tensor:
        if role in self._untouched:
            return tensor
        if torch.compiler.is_compiling():
            return shards.mapped(tensor, lambda part: compiled.prepare(part, self._key, gemm, role))
        return shards.mapped(tensor, lambda part: self.plan.prepared(gemm, role, part))

    def bias_gradient(self, dy: Tensor) -> Tensor:
        moved = dy.movedim(self._data_axis, -1)
        return moved.reshape(-1, moved.shape[-1]).sum(0)


def linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, w, bias)


def transposed_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, w.T, bias)


class _Gemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, simulator: Simulator, product: Product, x: Tensor, w: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.simulator, ctx.product = simulator, product
        ctx.needs = x.requires_grad, w.requires_grad, bias is not None and bias.requires_grad
        ctx.save_for_backward(x, w)
        prepared = simulator.prepared
        y = product(prepared("fprop", "activation", x), prepared("fprop", "weight", w), bias)
        y = prepared("fprop", "output", y)
        # Autograd refuses to let a view that was made in here be changed in place.
        return y.clone() if torch.compiler.is_compiling() else y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise InputError(
                f"{ctx.simulator.plan.layer.name!r} is simulated in low precision, which has no "
                "second derivative. Leave out create_graph, or use DisableQuantizationLayer there."
            )
        prepared, (x, w) = ctx.simulator.prepared, ctx.saved_tensors
        dx = dw = db = None
        with torch.autocast(dy.device.type, enabled=False):
            if ctx.needs[0]:
                operands = prepared("dgrad", "gradient", dy), x, prepared("dgrad", "weight", w)
                dx = prepared("dgrad", "dgrad", _dgrad(ctx.product, *operands))
            if ctx.needs[1]:
                operands = prepared("wgrad", "gradient", dy), prepared("wgrad", "activation", x), w
                dw = prepared("wgrad", "wgrad", _wgrad(ctx.product, *operands))
            if ctx.needs[2]:
                db = ctx.simulator.bias_gradient(dy)
        return None, None, dx, dw, db


# A convolution runs once more for each gradient, which leaves its padding and stride to PyTorch.


def _dgrad(product: Product, dy: Tensor, x: Tensor, w: Tensor) -> Tensor:
    if product is linear or product is transposed_linear:
        return dy @ (w if product is linear else w.T)
    return torch.func.vjp(lambda x: product(x, w, None), x)[1](dy)[0]


def _wgrad(product: Product, dy: Tensor, x: Tensor, w: Tensor) -> Tensor:
    if product is linear or product is transposed_linear:
        dy, x = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
        return dy.T @ x if product is linear else x.T @ dy
    return torch.func.vjp(lambda w: product(x, w, None), w)[1](dy)[0]
