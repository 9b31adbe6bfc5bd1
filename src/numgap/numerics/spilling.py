"""Moves tensors into mapped files once a budget is used up. The system pages those in and out."""

from __future__ import annotations

import contextlib
import contextvars
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numgap.errors import InputError

# A process may have only some 65,000 mappings.
_SMALLEST_BYTES = 2**18


@dataclass
class _Budget:
    left: float
    known: weakref.WeakSet[Any]

    def give_back(self, size: int) -> None:
        self.left += size


_budget: contextvars.ContextVar[_Budget | None] = contextvars.ContextVar("budget", default=None)


@contextlib.contextmanager
def spilling_beyond(megabytes: float | None) -> Iterator[None]:
    if megabytes is None:
        yield
        return
    token = _budget.set(_Budget(megabytes * 2**20, weakref.WeakSet()))
    try:
        yield
    finally:
        _budget.reset(token)


def is_spilling() -> bool:
    return _budget.get() is not None


def spill(values: Iterable[Any], sources: Iterable[Any] = ()) -> None:
    """Count these tensors, or move them. Views of `sources`, such as weights, are left alone."""
    if (budget := _budget.get()) is None:
        return
    foreign = {id(storage) for storage in _storages(sources)}
    for storage in _storages(values):
        size = storage.nbytes()
        if size < _SMALLEST_BYTES or id(storage) in foreign or storage in budget.known:
            continue
        budget.known.add(storage)
        if size <= budget.left:
            budget.left -= size
            weakref.finalize(storage, budget.give_back, size)
        else:
            # In place, so that views and autograd let go of the memory too.
            mapped = _mapped(size)
            mapped.copy_(storage)
            storage._swap_data_ptr_(mapped)  # type: ignore[attr-defined]


def _storages(values: Iterable[Any]) -> list[torch.UntypedStorage]:
    plain = (value for value in values if type(value) is Tensor and value.layout is torch.strided)
    return [tensor.untyped_storage() for tensor in plain if tensor.is_cpu]


def _mapped(size: int) -> Any:
    try:
        with tempfile.NamedTemporaryFile(prefix="numgap-") as file:
            # A full disk must fail here, and not as a signal at the first write.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            return torch.UntypedStorage.from_file(file.name, True, size)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Tensors beyond --memory could not be kept on disk ({error}). Free some space, set "
            "TMPDIR to another folder, or raise --memory."
        ) from error
