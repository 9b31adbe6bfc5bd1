"""Maps files that have no name any more, so that they go when their last tensor does.

Windows cannot remove a file while it is mapped, unless it was opened to go with its last handle.
"""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from numgap.storage.full_disk import temporary_folder

_REMOVES_MAPPED_FILES = sys.platform != "win32"


def take_file(path: Path) -> Any:
    """Removes the file, and returns its bytes as an array whose changes stay private."""
    import numpy

    data = (
        _mapped(path, path.stat().st_size, False)
        if _REMOVES_MAPPED_FILES
        else numpy.fromfile(path, "uint8")
    )
    path.unlink()
    return data


def temporary_mapping(size: int) -> tuple[IO[bytes], Any]:
    """Returns a new file to write to, and an array that shows what was written."""
    import numpy

    options: dict[str, Any] = {"prefix": "numgap-", "dir": temporary_folder()}
    if not _REMOVES_MAPPED_FILES:
        file = tempfile.TemporaryFile(**options)  # noqa: SIM115 - the caller closes it
        file.truncate(size)
        return file, numpy.frombuffer(mmap.mmap(file.fileno(), size), "uint8")
    descriptor, path = tempfile.mkstemp(**options)
    try:
        file = os.fdopen(descriptor, "r+b")
        file.truncate(size)
        return file, _mapped(Path(path), size, True)
    finally:
        Path(path).unlink()


def _mapped(path: Path, size: int, is_shared: bool) -> Any:
    """Unlike Python's own mappings, torch's hold no file descriptor, of which there are few."""
    import torch

    return torch.from_file(str(path), is_shared, size, dtype=torch.uint8).numpy()
