"""Keeps what can only be read once, such as a `DataLoader`'s batches, on disk for later passes."""

from __future__ import annotations

import functools
import hashlib
import math
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from numgap.errors import InputError, summarize
from numgap.loading.data.records import StoredArray
from numgap.storage.limits import check_nesting


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self.digest = hashlib.sha256()

    def close(self) -> None:
        self._file.close()

    def keep(self, name: str, item: Any) -> dict[str, StoredArray]:
        """Writes the tensors in a nest of tuples and dictionaries to the file, and returns their
        readers.
        """
        nest = item if isinstance(item, Mapping | tuple | list) else (item,)
        check_nesting(nest, name)
        arrays = {path: self._keep(tensor) for path, tensor in _tensors_in(name, nest, ())}
        if not arrays:
            raise InputError(
                f"{name} holds no tensor. Give tensors, or tuples or dictionaries of them."
            )
        return arrays

    def _keep(self, tensor: torch.Tensor) -> StoredArray:
        shape, flat = tuple(tensor.shape), tensor.detach().cpu().flatten()
        content = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        self.digest.update(repr((shape, tensor.dtype)).encode())
        self.digest.update(content.data)
        start = self._file.seek(0, 2)
        try:
            self._file.write(content.data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"The data could not be kept on disk ({summarize(error)}). Free some space, or "
                "set TMPDIR to another folder."
            ) from error
        return StoredArray(shape, functools.partial(self._read, start, shape, tensor.dtype))

    def _read(
        self, start: int, shape: tuple[int, ...], dtype: torch.dtype, index: Any
    ) -> torch.Tensor:
        if index is not ...:
            rows = range(shape[0])[index]
            first, count = (rows.start, (len(rows),)) if isinstance(rows, range) else (rows, ())
            start += first * math.prod(shape[1:]) * dtype.itemsize
            shape = (*count, *shape[1:])
        tensor = torch.empty(math.prod(shape), dtype=dtype)
        self._file.seek(start)
        self._file.readinto(tensor.view(torch.uint8).numpy().data)
        return tensor.reshape(shape)


def from_numpy(name: str, array: numpy.ndarray[Any, Any]) -> torch.Tensor:
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} holds values of type {array.dtype}. Store numbers.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _tensors_in(name: str, nest: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(nest, torch.Tensor):
        yield ".".join(path), nest
    elif isinstance(nest, numpy.ndarray):
        if nest.dtype.kind not in "OSU":
            yield ".".join(path), from_numpy(name, nest)
    elif isinstance(nest, Mapping | tuple | list):
        for key, value in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from _tensors_in(name, value, (*path, str(key)))
