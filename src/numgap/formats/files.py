"""Opens other tools' files, and turns whatever is wrong with one into a clear error."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from numgap.errors import InputError, summarize
from numgap.formats.flatbuffers.schema import FormatError

ETDUMP, ETRECORD, PTE, GZIP = "an ETDump", "an ETRecord", "a .pte program", "compressed with gzip"
_MARKS = (
    (8, b"ED00", ETDUMP),
    (4, b"ET12", PTE),
    (30, b"ETRECORD_V0", ETRECORD),
    (0, b"\x1f\x8b", GZIP),
    (0, b"version https://git-lfs", "a Git LFS pointer"),
)
_FORM_ERRORS: tuple[type[Exception], ...] = (AttributeError, LookupError, TypeError, ValueError)
_FORM_ERRORS += (OverflowError, RecursionError, StopIteration)


def map_file(path: Path, kind: str, *, copy: bool = False) -> mmap.mmap:
    """Map a file that should be of `kind`, such as `ETDUMP`.

    With `copy`, a temporary copy is mapped, so the user may overwrite the file meanwhile.
    """
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a file. Name {kind}.")
        if status.st_size == 0:
            raise InputError(f"{path} is empty. Write or copy it again; it should be {kind}.")
        with path.open("rb") as file, tempfile.TemporaryFile() if copy else file as mapped:
            if copy:
                shutil.copyfileobj(file, mapped)
                mapped.flush()
            return mmap.mmap(mapped.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError as error:
        raise InputError(f"There is no file {path}. Name {kind}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name {kind}.") from error


def map_own_file(path: Path) -> memoryview:
    """Map a file of a build, which may be empty, so that its weights take no memory."""
    with path.open("rb") as file:
        return memoryview(file.peek(1) and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def kind_of(data: bytes | memoryview | mmap.mmap) -> str | None:
    return next((kind for at, mark, kind in _MARKS if data[at : at + len(mark)] == mark), None)


@contextlib.contextmanager
def reading(
    name: str | os.PathLike[str], kind: str, head: bytes | memoryview = b"", hint: str = ""
) -> Iterator[None]:
    """`head` is the file's start, which may show that it is something else."""
    try:
        yield
    except FormatError as error:
        if (actual := kind_of(head)) not in (None, kind):
            raise InputError(f"{name} is {actual}, and should be {kind}. Name one.") from error
        raise InputError(
            f"{name} cannot be read as {kind}: {error}. Write or copy it again.{hint}"
        ) from error


@contextlib.contextmanager
def malformed(problem: str, *further: type[Exception]) -> Iterator[None]:
    """Report the errors that data of the wrong form causes as a `FormatError`.

    `problem` may have `{}` for the error's own text.
    """
    try:
        yield
    except FormatError:
        raise
    except _FORM_ERRORS + further as error:
        raise FormatError(problem.format(summarize(error))) from error
