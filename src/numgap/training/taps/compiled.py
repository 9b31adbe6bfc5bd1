"""Taps inside a compiled graph.

They are opaque operators with a side effect, so the graph stays whole. Each decides as it runs
whether anything is due, and so one compilation serves all steps.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from numgap.training import shards
from numgap.training.nan.records import call_site_in

_receivers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def key_for(receiver: object) -> Tensor:
    """Registers the receiver.

    Its key is a tensor, so that layers of one class share compiled code.
    """
    number = next(_numbers)
    _receivers[number] = receiver
    return torch.tensor(number, device="cpu")


@torch.library.custom_op("numgap::show", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _show(tensor: Tensor, key: Tensor, name: str, share: str, place: str) -> None:
    if receiver := _receivers.get(int(key)):
        receiver.receive(name, tensor, share, place)


@_show.register_fake
def _(tensor: Tensor, key: Tensor, name: str, share: str, place: str) -> None:
    return None


_show.register_effect(EffectType.ORDERED)


@torch.library.custom_op("numgap::prepare", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def prepare(tensor: Tensor, key: Tensor, gemm: str, role: str) -> Tensor:
    simulator = _receivers.get(int(key))
    prepared = tensor if simulator is None else simulator.plan.prepared(gemm, role, tensor)
    return prepared.clone(memory_format=torch.contiguous_format)


@prepare.register_fake
def _(tensor: Tensor, key: Tensor, gemm: str, role: str) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


@torch.compiler.assume_constant_result
def traced_place() -> str:
    """Returns the user's line that is being compiled, as `file:line`."""
    stack = torch._guards.TracingContext.extract_stack()
    line = call_site_in((f.filename, f.lineno or 0, f.name) for f in reversed(stack))
    return f"{line.file}:{line.line}" if line else ""


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asks outside Dynamo, which in torch 2.11 answers yes for every compilation."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def has_compiled_autograd() -> bool:
    """It can run neither an operator with a side effect nor a hook that holds tensors."""
    autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    is_enabled = getattr(autograd, "compiled_autograd_enabled", False)
    return bool(is_enabled or torch._dynamo.config.compiled_autograd)


def show(tensor: Tensor, key: Tensor, name: str, place: str) -> None:
    local, share = shards.traced_local_part(tensor.detach())
    _show(local, key, name, share, place)


def showing_gradient(tensor: Tensor, key: Tensor, name: str, place: str) -> Tensor:
    apply: Callable[..., Tensor] = _ShowGradient.apply
    return apply(tensor, key, name, place) if tensor.requires_grad else tensor


class _ShowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, key: Tensor, name: str, place: str) -> Tensor:
        ctx.key, ctx.label, ctx.place = key, name, place
        # A view could not be changed in place afterwards. Inductor removes the copy.
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        show(gradient, ctx.key, ctx.label, ctx.place)
        return gradient, None, None, None
