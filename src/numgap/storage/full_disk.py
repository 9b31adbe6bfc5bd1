"""Tells a full disk from other failures, however a library reports it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from numgap.errors import InputError, summarize

_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Then come tempfile, a child that passed its file size limit, torch.save and NumPy.
_SIGNS = re.compile(
    "|".join(map(os.strerror, _CODES))
    + r"|No usable temporary directory|SIGXFSZ|PytorchStreamWriter failed writing"
    + r"|unexpected pos \d+ vs \d+|iostream error|\d+ requested and \d+ written"
)
_HARDLY_ANY_BYTES = 2**20


class NoRoom(OSError):
    """Not a `NumgapError`, so no search takes it for a build or a probe that does not work."""


def is_full(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, NoRoom) or _SIGNS.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


@contextlib.contextmanager
def noticing_full_disk() -> Iterator[None]:
    """Around work in the temporary folder."""
    try:
        yield
    except (InputError, NoRoom):
        raise
    except Exception as error:
        # Some tools, such as flatc, do not say why they failed.
        if is_full(error) or shutil.disk_usage(tempfile.gettempdir()).free < _HARDLY_ANY_BYTES:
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
