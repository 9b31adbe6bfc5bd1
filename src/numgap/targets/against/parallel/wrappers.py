"""What is known of torch's parallel wrappers. Uses torch's private names."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

_WRAPPING = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?=\.|$)")


def has_several_ranks() -> bool:
    is_started = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_started and torch.distributed.get_world_size() > 1


def is_wrapped(model: torch.nn.Module) -> bool:
    from torch.distributed.tensor import DTensor

    has_shards = any(isinstance(weight, DTensor) for weight in model.parameters())
    return has_shards or data_parallel_place(model) is not None


def uses_collectives(run: Callable[[], object]) -> bool:
    """Runs a model, and says whether it talks to other ranks."""
    with _Listening() as listening:
        run()
    return listening.has_heard


class _Listening(TorchDispatchMode):
    has_heard = False
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_heard |= "c10d" in getattr(func, "namespace", "")
        return func(*args, **(kwargs or {}))


def data_parallel_place(model: torch.nn.Module) -> tuple[int, int] | None:
    """Returns this rank's index among those that divide a batch, and their number."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return module.process_group.rank(), module.process_group.size()
        state: Any = module._get_fsdp_state() if isinstance(module, FSDPModule) else None
        if group := state and next(iter(_parameter_groups(state)), None):
            mesh = group.mesh_info.mesh
            return mesh.mesh.flatten().tolist().index(torch.distributed.get_rank()), mesh.size()
    return None


def _parameter_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass alone, FSDP leaves the root's parameters gathered."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def plain_path(model: torch.nn.Module, path: str) -> str:
    """Returns a module's or a parameter's path as it was before any wrapping."""
    kept, module = [], model
    for name in path.split(".") if path else ():
        if not (isinstance(module, DistributedDataParallel) and name == "module"):
            kept.append(name)
        module = getattr(module, name, module)
    return _WRAPPING.sub("", ".".join(kept)).removeprefix(".")


def local_or_whole(tensor: Tensor) -> Tensor:
    """A DTensor becomes whole, for which all ranks of its mesh must call this."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DTensor

    tensor = tensor.detach()
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    tensor = tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
    return tensor.to_dense() if tensor.is_sparse else tensor


def distributed_like(whole: Tensor, like: Tensor) -> Tensor:
    """Returns the gradient of an output in the form that autograd takes for it."""
    from torch.distributed.tensor import DTensor, Replicate

    whole = whole.to(like.device, like.dtype)
    if not isinstance(like, DTensor):
        return whole
    replicated = DTensor.from_local(whole, like.device_mesh, [Replicate()] * len(like.placements))
    return replicated.redistribute(
        placements=[Replicate() if each.is_partial() else each for each in like.placements]
    )
