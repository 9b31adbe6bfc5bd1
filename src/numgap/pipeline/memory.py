"""Keeps Python's memory management from slowing a build, and its garbage from outliving it."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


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


def on_roomy_stack(work: Callable[[], T]) -> T:
    """CPython maps 16 KB for frames when a call needs it, and unmaps that when it returns.

    A hot loop at such a border doubles a lowering's time. This frame claims over half a megabyte,
    so it gets a whole one, and the rest of that holds all the frames below it.
    """
    return work()


on_roomy_stack.__code__ = on_roomy_stack.__code__.replace(co_stacksize=2**16)


def bytes_in(values: Iterable[Any]) -> int:
    """Of the tensors among the values. Views count once."""
    storages = (value.untyped_storage() for value in values if hasattr(value, "untyped_storage"))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def release_garbage() -> None:
    gc.collect()
    # glibc keeps freed small blocks, where the analysis's large tensors cannot reuse them.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
