"""Scratch folders that last as long as a run, and locks for runs that write to one folder.

The system drops a lock when its process ends, however that happens. Where files cannot be locked,
runs do not wait for each other, and the scratch folders of a killed one stay.
"""

from __future__ import annotations

import contextlib
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from numgap.storage.full_disk import SCRATCH_PREFIX, noticing_full_disk, temporary_folder

_LOCK = ".numgap-lock"
_SCRATCH = re.compile(rf"\.?{SCRATCH_PREFIX}[0-9a-f]{{32}}")


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder, hidden in `parent` or else temporary. Removes those of dead runs."""
    is_temporary = parent is None
    prefix = SCRATCH_PREFIX if is_temporary else f".{SCRATCH_PREFIX}"
    parent = parent or temporary_folder()
    _sweep(parent)
    while True:
        with contextlib.ExitStack() as stack:
            folder = parent / f"{prefix}{uuid.uuid4().hex}"
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir(mode=0o700)
            try:
                stack.enter_context(locked(folder))
                (folder / "files").mkdir(mode=0o700)
            except FileNotFoundError:
                # Another run swept it away before it was locked.
                continue
            # Before the lock goes, and another run starts on the same files.
            stack.callback(shutil.rmtree, folder / "files", ignore_errors=True)
            if is_temporary:
                # The look at the free space must come before the files are removed.
                stack.enter_context(noticing_full_disk())
            yield folder / "files"
            return


def _sweep(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in [path for path in parent.iterdir() if _SCRATCH.fullmatch(path.name)]:
            if folder.is_symlink():
                continue
            with locked(folder, waits=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def locked(folder: Path, *, waits: bool = True) -> Iterator[bool]:
    """Locks a folder that exists, and yields whether that worked. Locks that wait may nest."""
    from filelock import FileLock

    path = folder.resolve() / _LOCK
    lock = FileLock(path, is_singleton=waits, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        # Another run has it, or the file system has no locks.
        with contextlib.suppress(OSError):
            if folder.is_dir():
                stack.enter_context(lock.acquire(blocking=waits))
        try:
            yield lock.is_locked
        finally:
            # filelock would leave its file among the user's. It notices when the file is gone.
            # After a sweep, a file of that name may already be another run's.
            if waits and lock.lock_counter == 1:
                with contextlib.suppress(OSError):
                    path.unlink()
