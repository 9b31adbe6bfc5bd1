"""Keeps Python's garbage collector from slowing a build, and its garbage from outliving it."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing and lowering make millions of objects, which each collection would walk."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release_garbage() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps the gaps that freed tensors leave between live objects, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
