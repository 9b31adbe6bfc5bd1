"""Keeps Python's garbage collector from slowing a build, and its garbage from outliving it."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Tracing and lowering make millions of objects, which frequent collections would walk.

    With no collection at all, their garbage would leave hundreds of megabytes of the heap in use.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 2, 2)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def release_garbage() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps the gaps that freed tensors leave between live objects, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
