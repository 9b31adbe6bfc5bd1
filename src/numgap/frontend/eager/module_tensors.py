"""Finds the tensors that a module keeps, wherever it keeps them."""

from __future__ import annotations

import torch
from torch import Tensor

from numgap.ir.containers import tensors_in

_MODULE_OWN = frozenset(vars(torch.nn.Module()))


def slots_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Returns the parameters, buffers and tensors in attributes, such as a cache, by path."""
    slots: dict[str, Tensor] = dict(model.named_parameters())
    slots |= model.named_buffers(remove_duplicate=False)
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _MODULE_OWN:
                slots |= tensors_in(value, f"{path}.{name}" if path else name)
    return slots
