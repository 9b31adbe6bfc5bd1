"""Traces a call on a tensor subclass, such as a quantized weight, as one operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from numgap.frontend.eager.tracer import EagerTracer


def subclass_weights(model: torch.nn.Module) -> dict[str, Any]:
    weights = model.named_parameters(remove_duplicate=False)
    return {path: weight for path, weight in weights if is_traceable_wrapper_subclass(weight)}


class SubclassCalls(TorchFunctionMode):
    """The subclass would take itself apart, into tensors that say nothing of its format."""

    def __init__(self, tracer: EagerTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        wrapped = list(map(is_traceable_wrapper_subclass, tensors))
        if all(wrapped) or not any(wrapped):
            return func(*args, **kwargs)
        # A subclass cannot make views of itself in inference mode.
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            return self._tracer.add_call(f"aten.{func.__name__.strip('_')}", func, args, kwargs)
