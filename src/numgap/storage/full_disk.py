"""Tells a full disk from other failures, by error numbers and by the room that is left."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from numgap.errors import InputError, summarize

_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SCRATCH_PREFIX = "numgap-scratch-"
_HARDLY_ANY_BYTES = 2**20


class NoRoom(OSError):
    """It is no `NumgapError`, so no search takes it for a build or a probe that does not work."""


def is_full(error: BaseException | None) -> bool:
    """Returns whether the error, or one that led to it, has the number of a full disk."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, NoRoom) or (isinstance(error, OSError) and error.errno in _CODES):
            return True
        error = error.__cause__ or error.__context__
    return False


def lacked_room(error: BaseException) -> bool:
    """Returns whether work in the temporary folder failed for lack of room.

    torch.save, NumPy and flatc give no error number, so it also looks at the folder itself.
    """
    try:
        folder = temporary_folder()
    except FileNotFoundError:
        # tempfile could write to none of the folders that it tried.
        return True
    is_disk_full = is_full(error) or shutil.disk_usage(folder).free < _HARDLY_ANY_BYTES
    return is_disk_full or _has_file_at_limit(folder)


def _has_file_at_limit(folder: Path) -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    files = () if limit == resource.RLIM_INFINITY else folder.glob(f"{SCRATCH_PREFIX}*/**/*")
    with contextlib.suppress(OSError):
        return any(file.stat().st_size == limit for file in files)
    return False


@contextlib.contextmanager
def noticing_full_disk() -> Iterator[None]:
    """Turns a failure for lack of room in the temporary folder into `NoRoom`."""
    try:
        yield
    except (InputError, NoRoom):
        raise
    except Exception as error:
        if lacked_room(error):
            raise NoRoom(summarize(error, max_lines=1, max_length=200)) from error
        raise


@contextlib.contextmanager
def explaining_full_disk() -> Iterator[None]:
    try:
        with noticing_full_disk():
            yield
    except NoRoom as error:
        raise InputError(
            f"There is no room for temporary files in {tempfile.tempdir or 'TMPDIR'} ({error}). "
            "Free some space, or set TMPDIR to another folder."
        ) from error


def cannot_write(place: Path, error: Exception, kind: str = "folder") -> InputError:
    advice = "Free some space, or name" if is_full(error) else "Name"
    cause = getattr(error, "strerror", None) or summarize(error)
    return InputError(f"Could not write to {place}: {cause}. {advice} another {kind}.")


def temporary_folder() -> Path:
    """Returns the system's temporary folder, or /var/tmp in place of a /tmp that is in memory."""
    folder = tempfile.gettempdir()
    is_default = folder == "/tmp" and "TMPDIR" not in os.environ
    if is_default and os.access("/var/tmp", os.W_OK):
        import psutil

        mounts = psutil.disk_partitions(all=True)
        if any((mount.mountpoint, mount.fstype) == (folder, "tmpfs") for mount in mounts):
            return Path("/var/tmp")
    return Path(folder)
