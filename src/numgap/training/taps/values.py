"""The float tensors among a module's arguments or results. Dynamo can trace all of this."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

_DEPTH = 4


def floats_in(value: Any, depth: int = _DEPTH) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if depth and isinstance(value, (tuple, list)):
        items = value
    elif depth and isinstance(value, Mapping):
        items = list(value.values())
    elif depth and hasattr(type(value), "__dataclass_fields__"):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return []
    return [tensor for item in items if item is not None for tensor in floats_in(item, depth - 1)]


def floats_in_objects(values: Iterable[Any]) -> list[Tensor]:
    """Returns the floats in the attributes of objects that `floats_in` does not open, such as a
    batch.
    """
    objects = (
        value for value in values if not isinstance(value, nn.Module) and not floats_in(value)
    )
    return floats_in([list(getattr(value, "__dict__", {}).values()) for value in objects], 3)


def version_of(tensor: Tensor) -> int:
    """Returns the tensor's version, or -1 if there is no telling whether it has changed."""
    return -1 if tensor.is_inference() else tensor._version


def has_dummy_gradient(parameter: object) -> bool:
    """Returns whether autograd gets unwritten memory for it, as under Megatron's fused `wgrad`."""
    return hasattr(parameter, "grad_added_to_main_grad")


def with_floats(value: Any, change: Callable[[Tensor, int], Tensor]) -> Any:
    """`change` gets each with its number. Only tuples, lists and dicts are rebuilt."""
    return _changed(value, change, 0, _DEPTH)[0]


def _changed(
    value: Any, change: Callable[[Tensor, int], Tensor], n: int, depth: int
) -> tuple[Any, int]:
    if isinstance(value, Tensor) and value.is_floating_point():
        return change(value, n), n + 1
    if not depth or type(value) not in (tuple, list, dict):
        return value, n + len(floats_in(value, depth))
    items = []
    for item in value.values() if type(value) is dict else value:
        changed, n = _changed(item, change, n, depth - 1)
        items.append(changed)
    return (dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)), n
