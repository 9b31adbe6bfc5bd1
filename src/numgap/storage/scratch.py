"""Folders that last as long as a run, and turns for runs that write to one folder.

Both rest on a lock that the system drops when its process ends, however that happens. Where files
cannot be locked, runs do not wait for each other, and what a killed one left stays.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

_LOCK = ".numgap-lock"
_SCRATCH = re.compile(r"\.?numgap-scratch-[0-9a-f]{32}")
_turns: contextvars.ContextVar[tuple[Path, ...]] = contextvars.ContextVar("turns", default=())


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder, hidden in `parent` or else temporary. It removes those of dead runs."""
    prefix = "numgap-scratch-" if parent is None else ".numgap-scratch-"
    parent = parent or Path(tempfile.gettempdir())
    _sweep(parent)
    while True:
        with contextlib.ExitStack() as stack:
            folder = parent / f"{prefix}{uuid.uuid4().hex}"
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir(mode=0o700)
            try:
                stack.enter_context(_locked(folder))
                (folder / "files").mkdir()
            except FileNotFoundError:
                # Another run swept it away before it was locked.
                continue
            # Before the lock goes, and another run starts on the same files.
            stack.callback(shutil.rmtree, folder / "files", ignore_errors=True)
            yield folder / "files"
            return


@contextlib.contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Waits until no other run writes to the folder. Turns may nest."""
    place = folder.resolve()
    if place in _turns.get():
        yield
        return
    with _locked(place):
        token = _turns.set((*_turns.get(), place))
        try:
            yield
        finally:
            _turns.reset(token)


def _sweep(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in [path for path in parent.iterdir() if _SCRATCH.fullmatch(path.name)]:
            if folder.is_symlink():
                continue
            with _locked(folder, waits=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, *, waits: bool = True) -> Iterator[bool]:
    """Yields whether it has the lock, whose file goes with it."""
    path = folder / _LOCK
    descriptor = _acquire(path, waits)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            try:
                with contextlib.suppress(OSError):
                    if _is_at(descriptor, path):
                        path.unlink()
            finally:
                os.close(descriptor)


def _acquire(path: Path, waits: bool) -> int | None:
    if sys.platform == "win32":
        return None
    import fcntl

    with contextlib.suppress(OSError):
        while True:
            with contextlib.ExitStack() as stack:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
                # The last holder may have removed the file meanwhile.
                if _is_at(descriptor, path):
                    stack.pop_all()
                    return descriptor
    return None


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
