"""The file that holds the elements of an ETDump's tensors. Each is read when it is asked for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from numgap.errors import InputError
from numgap.formats.executorch.etdump import LoggedTensor
from numgap.formats.executorch.raw_tensors import tensor_from
from numgap.formats.files import GZIP, kind_of, map_file

if TYPE_CHECKING:
    import torch

_KIND = "a debug buffer"


class DebugBuffer:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._map = map_file(path, _KIND)
        self._absolute, self._status = path.absolute(), path.stat()
        self.size = len(self._map)
        if (kind := kind_of(self._map)) not in (None, GZIP):
            raise InputError(f"{path} is {kind}, and should be {_KIND}. Name one.")

    def read(self, tensor: LoggedTensor) -> bytes:
        """Return the elements in memory order."""
        if self._was_rewritten():
            raise InputError(f"{self.path} was written again after it was opened. Open it anew.")
        return self._map[tensor.offset : tensor.offset + tensor.size]

    def tensor(self, logged: LoggedTensor) -> torch.Tensor:
        dims = range(len(logged.strides))
        order = sorted(dims, key=lambda dim: -logged.strides[dim])
        return tensor_from(self.read(logged), logged.dtype, logged.shape, order)

    def _was_rewritten(self) -> bool:
        """If so, the map would show other data, or end the process where the file is shorter."""
        try:
            now = self._absolute.stat()
            is_newer = os.path.samestat(now, self._status) and (
                now.st_mtime_ns != self._status.st_mtime_ns
            )
        except OSError:
            is_newer = False
        return is_newer or self._map.size() != self.size
