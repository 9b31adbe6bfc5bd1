"""Finds the tensors that a module keeps, wherever it keeps them."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_MODULE_OWN = frozenset(vars(torch.nn.Module()))
_DEPTH = 4
_OPAQUE = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def slots_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """By path: parameters, buffers, and tensors in attributes such as a cache's list."""
    slots: dict[str, Tensor] = dict(model.named_parameters())
    slots |= model.named_buffers(remove_duplicate=False)
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _MODULE_OWN:
                slots |= _tensors_in(value, f"{path}.{name}" if path else name, _DEPTH)
    return slots


def _tensors_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif depth == 0 or isinstance(value, _OPAQUE):
        return
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors_in(item, f"{path}[{key!r}]", depth - 1)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _tensors_in(item, f"{path}[{index}]", depth - 1)
    else:
        for name, item in getattr(value, "__dict__", {}).items():
            yield from _tensors_in(item, f"{path}.{name}", depth - 1)
