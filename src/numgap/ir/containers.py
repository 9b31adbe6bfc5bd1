"""Finds tensors in containers and in plain objects, such as a dataclass or a cache."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_DEPTH = 4
_OPAQUE = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def tensors_in(value: Any, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif depth == 0 or isinstance(value, _OPAQUE):
        return
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{path}[{key!r}]", depth - 1)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{path}[{index}]", depth - 1)
    else:
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        for name in (*getattr(value, "__dict__", ()), *slots):
            yield from tensors_in(getattr(value, name, None), f"{path}.{name}", depth - 1)


def opened(tree: Any) -> Any:
    """Replaces each object that holds tensors and is no pytree by a dict of those tensors."""

    def open_leaf(leaf: Any) -> Any:
        held = {} if isinstance(leaf, Tensor) else dict(tensors_in(leaf))
        return {path.removeprefix("."): tensor for path, tensor in held.items()} or leaf

    has_any = any(open_leaf(leaf) is not leaf for leaf in pytree.tree_leaves(tree))
    return pytree.tree_map(open_leaf, tree) if has_any else tree
