"""Writes a file whole or not at all, and never over one that numgap did not write."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from numgap.errors import InputError

_HEAD_BYTES = 512


def is_replaceable(path: Path, mark: bytes) -> bool:
    """Files of our own have `mark` near their start."""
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


def write_whole(destination: str | os.PathLike[str], mark: bytes, parts: Iterable[bytes]) -> None:
    path = Path(destination).expanduser()
    check_replaceable(path, mark)
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.writelines(parts)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
