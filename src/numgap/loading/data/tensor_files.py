"""Opens `.npy`, `.npz`, safetensors and `.pt` files, without holding their tensors in memory."""

from __future__ import annotations

import functools
import pickle
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors import SafetensorError, safe_open

from numgap.errors import InputError, summarize
from numgap.formats.archive import Archive
from numgap.loading.data.records import Arrays, StoredArray
from numgap.loading.data.spool import Spool, from_numpy
from numgap.storage.full_disk import NoRoom, is_full

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth")
_DAMAGED = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
    SafetensorError,
)


def open_tensors(path: Path, name: str, scratch: Path, spool: Spool) -> list[Arrays]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            return [Arrays(name, {"0": _npy(path, name)})]
        if suffix == ".npz":
            return [Arrays(name, dict(_npz(path, name, scratch)))]
        if suffix == ".safetensors":
            return [Arrays(name, dict(_safetensors(path)))]
        return list(_pt(path, name, spool))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds pickled objects besides tensors, which numgap does not "
            "load. Save only tensors, in tuples, lists or dictionaries."
        ) from error
    except _DAMAGED as error:
        if isinstance(error, OSError) and is_full(error):
            raise
        raise InputError(
            f"Cannot read {path} ({summarize(error)}). Save it again, as arrays of numbers."
        ) from error


def _npy(path: Path, name: str) -> StoredArray:
    # Mapped anew for each read, so that the pages of earlier samples are let go.
    def read(index: Any) -> torch.Tensor:
        return from_numpy(name, numpy.asarray(numpy.lib.format.open_memmap(path, "r")[index]))

    return StoredArray(numpy.lib.format.open_memmap(path, "r").shape, read)


def _npz(path: Path, name: str, scratch: Path) -> Iterator[tuple[str, StoredArray]]:
    with zipfile.ZipFile(path) as archive:
        # Masks and padding may rightly inflate a thousandfold, so the limit is the room for them.
        size = sum(entry.file_size for entry in archive.infolist())
        if size > shutil.disk_usage(scratch).free:
            raise NoRoom(f"{name} unpacks to {size / 2**20:,.0f} MiB")
        for member in (each for each in archive.namelist() if each.endswith(".npy")):
            with (
                archive.open(member) as packed,
                tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file,
            ):
                shutil.copyfileobj(packed, file)
            key = member.removesuffix(".npy")
            try:
                yield key.removeprefix("arr_"), _npy(Path(file.name), f"{key} in {name}")
            except ValueError:
                # Such as the samples' file names, which the model has no use for.
                if len(archive.namelist()) == 1:
                    raise


def _safetensors(path: Path) -> Iterator[tuple[str, StoredArray]]:
    def read(key: str, index: Any) -> torch.Tensor:
        with safe_open(path, framework="pt") as file:
            whole = file.get_tensor(key) if index is ... else file.get_slice(key)[index]
            return whole.clone()

    with safe_open(path, framework="pt") as file:
        for key in sorted(file.keys()):
            yield (
                key,
                StoredArray(tuple(file.get_slice(key).get_shape()), functools.partial(read, key)),
            )


def _pt(path: Path, name: str, spool: Spool) -> Iterator[Arrays]:
    if is_zip := zipfile.is_zipfile(path):
        with path.open("rb") as file:
            Archive(file)
    content = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    # A tuple is one call's arguments, and a list has an entry for each call.
    if isinstance(content, list):
        for index, item in enumerate(content):
            yield Arrays(f"{name}[{index}]", spool.keep(f"{name}[{index}]", item), True)
    else:
        is_named = isinstance(content, Mapping | tuple)
        yield Arrays(name, spool.keep(name, content if is_named else (content,)))
