"""Writes a file whole or not at all, and never over one that numgap did not write."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from numgap.errors import InputError
from numgap.storage.full_disk import cannot_write
from numgap.storage.scratch import locked, scratch_folder

_HEAD_BYTES = 512


def is_replaceable(path: Path, mark: bytes) -> bool:
    """Returns whether the file is missing, empty or ours. Ours have `mark` near their start."""
    if not path.exists():
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    return not head or mark in head


def check_replaceable(path: Path, mark: bytes) -> None:
    if not is_replaceable(path, mark):
        raise InputError(f"{path} exists and numgap did not write it. Name another file.")


def write_whole(
    destination: str | os.PathLike[str], mark: bytes, parts: Iterable[bytes], mode: int = 0o666
) -> None:
    path = Path(destination).expanduser()
    check_replaceable(path, mark)
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(path.parent) as drafts:
            (drafts / "draft").touch(mode)
            with (drafts / "draft").open("wb") as file:
                file.writelines(parts)
            (drafts / "draft").replace(path)
    except OSError as error:
        raise cannot_write(path, error, "file") from error


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs from writing to it meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            yield
    except OSError as error:
        raise cannot_write(folder, error) from error


def check_folder(folder: Path) -> None:
    """Refuses a folder that could not be made or written."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot write to {folder}: {nearest} is a file. Name a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {folder}: no permission. Name another folder.")
