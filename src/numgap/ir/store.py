"""Keeps tensors in memory up to a budget, and in mapped files beyond it.

A tensor on disk is an ordinary tensor, whose pages the system reads in and drops as it needs. Its
file has no name, and is gone with the last tensor in it.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeGuard, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import _disable_current_modes

from numgap.errors import InputError
from numgap.storage.full_disk import temporary_folder
from numgap.storage.garbage import HeapWatch
from numgap.storage.mapping import temporary_mapping

T = TypeVar("T")

# Below this, a tensor's Python object is as large as its elements.
_SMALLEST_BYTES = 1024
# Many tensors share one file, since a process may have only some 65,000 mappings.
_FILE_BYTES, _ALIGNMENT = 64 * 2**20, 64

_known: dict[int, weakref.ref[UntypedStorage]] = {}
"""By id, the live storages that a store has counted or written, or was told to leave alone."""


class TensorStore:
    def __init__(self, budget: float) -> None:
        self.budget = budget
        """The bytes that may stay in memory."""
        self.in_memory = self._made = 0
        self._moved = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]()
        self._file: IO[bytes] | None = None
        self._mapping: Any = ()
        self._lock, self._heap = threading.Lock(), HeapWatch()

    @contextlib.contextmanager
    def active(self) -> Iterator[TensorStore]:
        """Makes this the store of `keep`."""
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)
            self._close()

    def note_made(self, value: T) -> T:
        """Count a short-lived result. Once tensors go to disk, freed memory goes back too."""
        if self._file is not None and is_dense(value):
            self._made += value.nbytes
            if self._made > _FILE_BYTES:
                self._made = 0
                self._heap.look()
        return value

    def has_room(self, size: int) -> bool:
        return self.in_memory + size <= self.budget

    def keep(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        size = tensor.untyped_storage().nbytes() if _is_plain(tensor) else 0
        if size < _SMALLEST_BYTES:
            return tensor.clone() if copy else tensor
        # A clone leaves the rest of a view's base behind.
        if copy and (size != tensor.nbytes or self.has_room(size)):
            return self.keep(tensor.clone())
        storage = tensor.untyped_storage()
        if id(storage) in _known and not copy:
            return tensor
        if not copy and self.has_room(size):
            self.count(storage, size)
            return tensor
        mapped = None if copy else self._moved.get(storage)
        if mapped is None:
            self.count(mapped := self._write(storage), 0)
            if not copy:
                self._moved[storage] = mapped
        with _unobserved():
            geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
            return torch.empty(0, dtype=tensor.dtype).set_(mapped, *geometry)

    def count(self, storage: UntypedStorage, size: int) -> None:
        """Take `size` bytes from the budget for as long as the storage lives."""

        def forget(_: object, key: int = id(storage), known: dict[int, Any] = _known) -> None:
            self.in_memory -= size
            del known[key]

        self.in_memory += size
        _known[id(storage)] = weakref.ref(storage, forget)

    def _write(self, storage: UntypedStorage) -> UntypedStorage:
        with self._lock, _unobserved():
            data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            try:
                if self._file is None or self._file.tell() + len(data) > len(self._mapping):
                    self._open(max(len(data), _FILE_BYTES))
                assert self._file is not None
                start = self._file.tell()
                # Through the mapping, a full disk would be a signal and not an error.
                self._file.write(data.data)
                self._file.flush()
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"Tensors could not be kept in {temporary_folder()} ({error}). Free some "
                    "space there, or set TMPDIR to another folder."
                ) from error
            self._file.seek(-len(data) % _ALIGNMENT, os.SEEK_CUR)
            return torch.from_numpy(self._mapping[start : start + len(data)]).untyped_storage()

    def _open(self, size: int) -> None:
        self._close()
        self._file, self._mapping = temporary_mapping(size)

    def _close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
        self._file, self._mapping = None, ()


_active = contextvars.ContextVar("store", default=TensorStore(384 * 2**20))  # noqa: B039


def active_store() -> TensorStore:
    return _active.get()


def keep(value: T, *, copy: bool = False) -> T:
    """Returns the value, with any tensors that do not fit the budget replaced by copies on disk.

    Call it on each tensor that outlives the step which made it, and let go of the original. A view
    of a kept tensor costs nothing. With `copy`, the result never shares memory with the value.
    """
    if isinstance(value, Tensor):
        return _active.get().keep(value, copy=copy)  # type: ignore[return-value]
    if type(value) in (tuple, list):
        return type(value)(keep(item, copy=copy) for item in value)  # type: ignore[call-arg,attr-defined]
    return value


def leave_in_place(values: Iterable[Any]) -> None:
    """Mark tensors that are held anyway, such as weights, so that `keep` copies no view of them."""
    for storage in (value.untyped_storage() for value in values if _is_plain(value)):
        if id(storage) not in _known:
            _active.get().count(storage, 0)


def saving_for_backward() -> contextlib.AbstractContextManager[None]:
    """While it is open, autograd keeps what a backward pass needs in the store."""
    store = active_store()
    return torch.autograd.graph.saved_tensors_hooks(lambda t: keep(t.detach()), store.note_made)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """The eager tracer keeps tensors while it runs, and must not record that."""
    with _disable_current_modes(), torch.inference_mode(False):
        yield


def is_dense(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def _is_plain(value: Any) -> bool:
    """Only such a tensor can be rebuilt from its bytes."""
    if not is_dense(value) or value.requires_grad or not value.is_cpu:
        return False
    return not (value.is_quantized or value.is_conj() or value.is_neg())
