"""The memory and the time that a module needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from numgap.frontend.eager.module_tensors import slots_of
from numgap.ir.inputs import Inputs
from numgap.targets.stopwatch import median_seconds


def held_bytes(model: torch.nn.Module) -> int:
    """Tensors that are tied count once."""
    sizes = {}
    for tensor in slots_of(model).values():
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
        size = tensor.numel() * tensor.element_size()
        sizes[tensor.data_ptr() if is_plain else id(tensor), size] = size
    return sum(sizes.values())


def seconds_a_call(model: Callable[..., Any], sample: Inputs, device: torch.device) -> float | None:
    """None if the calls fail, as when repeating one fills the model's cache."""

    def call(inputs: Inputs) -> None:
        model(*inputs.args, **inputs.kwargs)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    try:
        with torch.no_grad():
            return median_seconds(call, sample.copy)
    except Exception:
        return None
