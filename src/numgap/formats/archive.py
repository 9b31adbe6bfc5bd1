"""A zip file that cannot inflate beyond a limit."""

from __future__ import annotations

import contextlib
import struct
import zipfile
import zlib
from typing import IO

from numgap.formats.files import malformed
from numgap.formats.flatbuffers.schema import FormatError

MOST_INFLATION = 100
"""An archive may inflate to this many times its size, or to `ALWAYS_ALLOWED` bytes."""
ALWAYS_ALLOWED = 64 * 2**20


class Archive:
    def __init__(self, file: IO[bytes], outer: Archive | None = None) -> None:
        """An archive inside another shares its limit."""
        with _zip_errors():
            own_limit = max(MOST_INFLATION * file.seek(0, 2), ALWAYS_ALLOWED)
            self.limit: int = outer.limit if outer else own_limit
            self._zip = zipfile.ZipFile(file)
        entries = self._zip.infolist()
        self.names = [entry.filename for entry in entries]
        if (total := sum(entry.file_size for entry in entries)) > self.limit:
            raise FormatError(
                f"it would inflate to {total / 2**20:,.0f} MiB, past the limit of "
                f"{ALWAYS_ALLOWED // 2**20} MiB or {MOST_INFLATION} times its size"
            )
        # Python inflates the other methods without a bound.
        if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
            raise FormatError("it is compressed with another method than deflate")

    def read(self, name: str) -> bytes:
        if name not in self.names:
            raise FormatError(f"it has no entry {name}")
        entry = self._zip.getinfo(name)
        with _zip_errors(), self._zip.open(entry) as file:
            # Without a size, an entry that understates its own would first be inflated whole.
            return file.read(entry.file_size + 1)


def _zip_errors() -> contextlib.AbstractContextManager[None]:
    kinds = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError)
    return malformed("it is not a whole zip archive ({})", *kinds)
