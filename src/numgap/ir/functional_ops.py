"""Pure functions that stand for in-place operators and for writes through views."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

ALLOCATING = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
)
# Their schemas do not say that they update these in training.
_UNDECLARED = ("running_mean", "running_var")


@dataclass(frozen=True)
class Geometry:
    """Where a tensor's elements lie in its storage."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset()))

    def within(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.size, self.stride, self.offset)


def read_view(base: Tensor, whole: Geometry, part: Geometry) -> Tensor:
    return part.within(_storage_with(base, whole))


def write_view(base: Tensor, value: Tensor, whole: Geometry, part: Geometry) -> Tensor:
    storage = _storage_with(base, whole)
    part.within(storage).copy_(value)
    return whole.within(storage)


def _storage_with(base: Tensor, whole: Geometry) -> Tensor:
    """Geometries fit the recorded memory order, which a target's tensor need not have."""
    last = sum((size - 1) * stride for size, stride in zip(whole.size, whole.stride, strict=True))
    storage = base.new_zeros(whole.offset + max(last, 0) + 1)
    whole.within(storage).copy_(base)
    return storage


def written_by(function: Any, args: Any, kwargs: Any) -> list[Tensor]:
    parameters = getattr(getattr(function, "_schema", None), "arguments", [])
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(parameter.name) for parameter in parameters if _is_written(parameter)]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, Tensor)]


def writes_undeclared(function: Any) -> bool:
    parameters = getattr(getattr(function, "_schema", None), "arguments", [])
    return any(parameter.name in _UNDECLARED for parameter in parameters)


def _is_written(parameter: Any) -> bool:
    return bool(parameter.alias_info and parameter.alias_info.is_write)


@dataclass(frozen=True)
class Zeroed:
    """An operator that only allocates, and so would give something else each time."""

    function: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(*args, **kwargs).zero_()


@dataclass(frozen=True)
class Wrapped:
    """A function that stands for an operator, and has its tags and its schema."""

    function: Any

    @property
    def tags(self) -> Any:
        return self.function.tags

    @property
    def _schema(self) -> Any:
        return self.function._schema


@dataclass(frozen=True)
class OnCopies(Wrapped):
    """An operator that is given copies of the tensors that it writes to."""

    returns_copies: bool
    """Its results are then what the operator returns, followed by those copies."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parameters = self._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        for parameter in parameters:
            name = parameter.name
            if name in given and (_is_written(parameter) or name in _UNDECLARED):
                given[name] = pytree.tree_map_only(Tensor, Tensor.clone, given[name])
        positional = list(given.values())[: len(args)]
        keywords = {name: given[name] for name in kwargs}
        result = self.function(*positional, **keywords)
        copies = written_by(self.function, positional, keywords)
        return (result, *copies) if self.returns_copies else result
