"""The part of a tensor that this rank holds, and how it relates to the other ranks' parts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

Share = Literal["own", "copy", "partial", "unknown"]
"""`partial` is a term of a sum. Under tensor parallelism, `unknown` is `own` or `copy`."""


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> tuple[Tensor, Share]:
    if type(tensor) is Tensor or not is_distributed(tensor):
        return tensor, "unknown"
    return tensor._local_tensor, _share_of(tensor)


def traced_local_part(tensor: Any) -> tuple[Tensor, Share]:
    """Returns what `local_part` does, in a form that Dynamo can trace."""
    if not is_distributed(tensor):
        return tensor, "unknown"
    return tensor.to_local(), _share_of(tensor)


def _share_of(tensor: Any) -> Share:
    places = list(zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False))
    if any(placement.is_partial() for placement, _ in places):
        return "partial"
    is_copy = any(placement.is_replicate() and index > 0 for placement, index in places)
    return "copy" if is_copy else "own"


def readable(tensor: Any) -> Tensor | None:
    """Returns it as a plain tensor, or None if its elements do not lie in memory as floats."""
    if type(tensor) not in (Tensor, nn.Parameter):
        if hasattr(tensor, "trigger_wait"):
            return readable(tensor.trigger_wait())
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            return None
        tensor = tensor.as_subclass(Tensor)
    is_plain = (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        # FSDP frees a gathered weight by emptying its storage.
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
    )
    return tensor if is_plain and tensor.is_floating_point() else None


def mapped(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `change` to this rank's part."""
    if not is_distributed(tensor):
        return change(tensor)
    local = tensor.to_local()
    changed = change(local.trigger_wait() if hasattr(local, "trigger_wait") else local)
    return type(tensor).from_local(
        changed, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


def tensor_parallel_group(models: Sequence[nn.Module]) -> Any:
    """Returns the group over which the parameters stay split while their layers run, if there is
    one.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    modules = (module for model in models for module in model.modules())
    has_fsdp = fsdp is not None and any(isinstance(module, fsdp.FSDPModule) for module in modules)
    parameters: Any = (p for model in models for p in model.parameters() if is_distributed(p))
    for parameter in parameters:
        splits = sum(not placement.is_replicate() for placement in parameter.placements)
        if splits > has_fsdp:
            return parameter.device_mesh.get_group(parameter.device_mesh.ndim - 1)
    return None
