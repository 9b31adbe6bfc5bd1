"""Maps files that have no name any more, so that they go when their last tensor does.

Windows cannot remove a file while it is mapped, unless it was opened to go with its last handle.
"""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

from numgap.storage.full_disk import temporary_folder

_REMOVES_MAPPED_FILES = sys.platform != "win32"
_borrowed = weakref.WeakValueDictionary[Path, Any]()


def take_file(path: Path, *, borrows: bool = False) -> Any:
    """Returns the file's bytes as an array whose changes stay private, and removes the file.

    A borrowed file stays, for `reclaim_file`.
    """
    import numpy

    data = (
        _mapped(path, path.stat().st_size, False)
        if _REMOVES_MAPPED_FILES
        else numpy.fromfile(path, "uint8")
    )
    if borrows:
        _borrowed[path] = data
    else:
        path.unlink()
    return data


def reclaim_file(path: Path) -> None:
    """Makes a borrowed file safe to write over, by removing it if an array still shows it.

    Writing over a file's pages takes a third of the time that getting new ones does.
    """
    if _borrowed.pop(path, None) is not None:
        path.unlink(missing_ok=True)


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
