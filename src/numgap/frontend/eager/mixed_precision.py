"""Casts a model that is partly in half precision to float32, and back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from numgap.frontend.eager.module_calls import wrap_forward
from numgap.frontend.export.exporter import copy_model
from numgap.ir.inputs import Inputs
from numgap.numerics.float_formats import LOW_PRECISION


@dataclass(frozen=True)
class Mixture:
    """What the user left in float32 beside half-precision weights."""

    wide: frozenset[str]
    """The paths of those weights and buffers."""
    samples: list[Inputs]
    """The samples in the formats that the user gave."""


def mixture_of(model: torch.nn.Module, samples: Sequence[Inputs]) -> Mixture | None:
    """Returns None unless some weights are in half precision already."""
    if not _has_half_weights(model):
        return None
    wide = (path for path, tensor in _tensors(model) if tensor.dtype not in LOW_PRECISION)
    return Mixture(frozenset(wide), list(samples))


def widened(model: torch.nn.Module) -> torch.nn.Module:
    """A copy in float32. Until it is cast again, the casts in its code give float32 too."""
    is_low_precision = _has_half_weights(model)
    wide = copy_model(model, share_parameters=True).float()
    if is_low_precision:
        wrap_forward(wide, _in_float32, wide)
    return wide


def under_autocast(model: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """A copy whose forward runs under the CPU's autocast."""
    private = copy_model(model, share_parameters=True)
    wrap_forward(private, autocast_call, "cpu", dtype)
    return private


def autocast_call(
    device: str, dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device, dtype, cache_enabled=False):
        return forward(*args, **kwargs)


def cast_down(model: torch.nn.Module, dtype: torch.dtype, wide: frozenset[str]) -> torch.nn.Module:
    """Cast the model in place, but for the tensors at the paths in `wide`."""
    kept = {path: tensor.data for path, tensor in _tensors(model) if path in wide}
    model = model.half() if dtype is torch.float16 else model.bfloat16()
    for path, tensor in _tensors(model):
        if path in kept:
            tensor.data = kept[path]
    return model


def _tensors(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    named = itertools.chain(model.named_parameters(), model.named_buffers(remove_duplicate=False))
    return ((path, tensor) for path, tensor in named if tensor.is_floating_point())


def _has_half_weights(model: torch.nn.Module) -> bool:
    return any(weight.dtype in LOW_PRECISION for weight in model.parameters())


def _in_float32(
    model: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if _has_half_weights(model):
        return forward(*args, **kwargs)
    with _Widening():
        return forward(*args, **kwargs)


class _Widening(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(dtype: torch.dtype) -> torch.dtype:
            # A view under another type reads the bits, and casts nothing.
            is_cast = dtype in LOW_PRECISION and func is not torch.ops.aten.view.dtype
            return torch.float32 if is_cast else dtype

        args, kwargs = pytree.tree_map_only(torch.dtype, widen, (args, kwargs or {}))
        return func(*args, **kwargs)
