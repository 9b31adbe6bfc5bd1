"""Keeps builds between runs.

Each is one zip file that appears by a rename, and a reader keeps it open while reading. Runs that
share the cache therefore need no lock, even while one of them evicts.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import stat
import zipfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from numgap.errors import InputError
from numgap.storage.scratch import scratch_folder

PRIVATE = 0o600
"""The mode of every entry, since a build holds the weights."""
_DEFAULT_MEGABYTES = 4096
_ENTRY = re.compile(r"build-[0-9a-f]{64}\.zip|progress-[0-9a-f]{64}\.json")


class BuildCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes

    @classmethod
    def from_environment(cls) -> BuildCache:
        folder = os.environ.get("NUMGAP_CACHE_DIR") or platformdirs.user_cache_dir("numgap")
        size = os.environ.get("NUMGAP_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
        if not size.isdecimal():
            raise InputError(f"NUMGAP_CACHE_MB is {size!r}. Set it to a whole number of megabytes.")
        return cls(Path(folder).expanduser(), int(size) * 2**20)

    def restore(self, key: str, destination: Path) -> bool:
        """Unpack a build into an empty folder. A damaged entry counts as missing."""
        path = self._path(key)
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.comment != _seal(key, archive):
                    raise zipfile.BadZipFile
                archive.extractall(destination)
        # Damage can send zipfile to any decompressor, and each has errors of its own.
        except Exception:
            for file in destination.iterdir():
                shutil.rmtree(file) if file.is_dir() else file.unlink()
            return False
        with contextlib.suppress(OSError):
            os.utime(path)
        return True

    def store(self, key: str, source: Path) -> None:
        """Keep the files of `source`. Raises OSError if the cache cannot be written."""
        files = sorted(source.rglob("*"))
        if sum(file.stat().st_size for file in files) > self.max_bytes:
            return
        self.make_private()
        with scratch_folder(self.folder) as drafts:
            with zipfile.ZipFile(drafts / "draft", "w", strict_timestamps=False) as archive:
                for file in files:
                    archive.write(file, file.relative_to(source))
                archive.comment = _seal(key, archive)
            (drafts / "draft").chmod(PRIVATE)
            (drafts / "draft").replace(self._path(key))
        self._evict()

    def make_private(self) -> None:
        """Make the folder, and close its entries to other users.

        The folder is closed too, unless it holds other files or others may write to it.
        """
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        paths = list(self.folder.iterdir())
        entries = [path for path in paths if _ENTRY.fullmatch(path.name) and not path.is_symlink()]
        for path in entries:
            with contextlib.suppress(OSError):
                path.chmod(PRIVATE)
        if len(entries) == len(paths) and not (mode := self.folder.stat().st_mode) & stat.S_IWOTH:
            with contextlib.suppress(OSError):
                self.folder.chmod(mode & stat.S_IRWXU)

    def progress_file(self, key: str) -> Path:
        """Returns the file for an interruptible run's progress. It is evicted like a build."""
        return self.folder / f"progress-{key}.json"

    def _path(self, key: str) -> Path:
        return self.folder / f"build-{key}.zip"

    def _evict(self) -> None:
        """Remove the least recently used builds beyond the size limit."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):
                status = path.stat()
                if _ENTRY.fullmatch(path.name):
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.max_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()


def _seal(key: str, archive: zipfile.ZipFile) -> bytes:
    """Hashes the key and the listing, since a zip file checks only each file's content."""
    listing = [(entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist()]
    return hashlib.sha256(repr([key, listing]).encode()).hexdigest().encode()


def key_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr([_own_source(), *parts]).encode()).hexdigest()


@functools.cache
def _own_source() -> str:
    """Hashes numgap's code: a build holds a probe plan, which changes between releases too."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
