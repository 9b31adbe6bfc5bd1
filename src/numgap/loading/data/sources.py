"""Lists the records of a file, a folder or an iterable."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from numgap.errors import InputError, summarize
from numgap.loading.data import media, tensor_files, text_files
from numgap.loading.data.folders import KNOWN, SUFFIXES, sample_files
from numgap.loading.data.records import Arrays, DataKind, DataRecord, Raw
from numgap.loading.data.spool import Spool
from numgap.storage.scratch import scratch_folder


class DataSource(NamedTuple):
    records: list[DataRecord]
    fingerprint: str
    """It changes when the data does."""
    notes: tuple[str, ...] = ()


@contextlib.contextmanager
def open_source(
    given: object, column: str | None = None, takes: Collection[DataKind] = tuple(SUFFIXES)
) -> Iterator[DataSource]:
    """`takes` is what the model can take, which decides in a folder of several kinds."""
    check_exists(given)
    with scratch_folder() as scratch, contextlib.closing(Spool()) as spool:
        records: list[DataRecord] = []
        notes: list[str] = []
        if isinstance(given, str | os.PathLike):
            path = Path(given).expanduser()
            for file in sample_files(path, takes, notes) if path.is_dir() else [path]:
                name = file.relative_to(path).as_posix() if path.is_dir() else file.name
                records += _file_records(file, name, column, scratch, spool)
        else:
            records += _item_records(given, spool)
        if not records:
            named = given if isinstance(given, str | os.PathLike) else "The data"
            raise InputError(f"{named} holds no sample. Give at least one.")
        yield DataSource(records, spool.digest.hexdigest(), tuple(notes))


def check_exists(given: object) -> None:
    if isinstance(given, str | os.PathLike) and not (path := Path(given).expanduser()).exists():
        raise InputError(f"There is no {path}. Name a file of samples, or a folder of such files.")


def _file_records(
    file: Path, name: str, column: str | None, scratch: Path, spool: Spool
) -> Iterable[DataRecord]:
    suffix = file.suffix.lower()
    try:
        status = file.stat()
        spool.digest.update(repr((name, column, status.st_size, status.st_mtime_ns)).encode())
        if suffix in text_files.SUFFIXES:
            return text_files.read_texts(file, name, column, spool)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Name another file.") from error
    if suffix in tensor_files.SUFFIXES:
        return tensor_files.open_tensors(file, name, scratch, spool)
    if suffix in (*media.IMAGES, *media.SOUNDS):
        return [Raw(name, file)]
    raise InputError(f"numgap cannot tell what {file} holds. Give a file that ends in {KNOWN}.")


def _item_records(given: Any, spool: Spool) -> Iterator[DataRecord]:
    if isinstance(given, torch.Tensor | Mapping) or hasattr(given, "__array__"):
        yield Arrays("data", spool.keep("The data", given))
        return
    if not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise InputError(
            f"The data is of type {type(given).__name__}. Give a path, a DataLoader or another "
            "iterable."
        )
    index = -1
    try:
        for index, item in enumerate(given):
            name = f"item {index}"
            if isinstance(item, str | Path):
                spool.digest.update(repr(item).encode())
                yield Raw(name, item)
            elif isinstance(item, tuple | list) and item and all(isinstance(t, str) for t in item):
                spool.digest.update(repr(item).encode())
                yield from (Raw(f"{name}[{at}]", text) for at, text in enumerate(item))
            else:
                yield Arrays(name, spool.keep(f"Item {index} of the data", item), is_one_call=True)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The data failed after {index + 1} items with {summarize(error)}\nMend it."
        ) from error
