"""Opens the dump, the record and the debug buffer that the user gave."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

from numgap.devtools.etdump.recording import Recording
from numgap.errors import InputError, summarize
from numgap.formats.executorch.etrecord import Record

File = str | os.PathLike[str]


def open_recording(
    etdump: File | bytes,
    etrecord: Any,
    buffer: File | None,
    *,
    method: str | None = None,
    trust: bool | None = False,
) -> Recording:
    is_data = isinstance(etdump, bytes | bytearray | memoryview)
    return Recording(
        bytes(etdump) if is_data else _path(etdump, "dump"),  # type: ignore[arg-type]
        None if etrecord is None else open_record(etrecord),
        None if buffer is None else _path(buffer, "debug buffer"),
        method=method,
        trust=trust,
    )


def open_record(etrecord: Any) -> Record:
    if isinstance(etrecord, Record):
        return etrecord
    if not hasattr(etrecord, "edge_dialect_program"):
        return Record.open(_path(etrecord, "record"))
    saved = io.BytesIO()
    try:
        etrecord.save(saved)
    except Exception as error:
        raise InputError(
            f"The ETRecord cannot save itself ({summarize(error)}). "
            "Take it from the program that to_executorch() returns."
        ) from error
    return Record(saved, "The given record")


def _path(file: Any, what: str) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"The {what} is of type {type(file).__name__}. Give the path of its file.")
    return Path(file).expanduser()
