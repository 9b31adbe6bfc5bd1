"""Keeps Python's garbage collector from slowing a build, and its garbage from outliving it."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

import psutil

_SLACK_BYTES = 96 * 2**20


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


@contextlib.contextmanager
def releasing_build_garbage() -> Iterator[None]:
    """torch would keep each lowered module, with its weights, and the code of every graph."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.graph_module import _loader

    earlier = set(_loader.eval_cache)
    with collecting_rarely():
        yield
    for key in _loader.eval_cache.keys() - earlier:
        del _loader.eval_cache[key]
    FakeTensorMode.cache_clear()
    release_garbage()


def release_garbage() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps the gaps that freed tensors leave between live objects, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class HeapWatch:
    """Trims the heap only when it has grown, since taking its pages back is slow."""

    def __init__(self) -> None:
        self._lowest = 0

    def look(self) -> None:
        self._lowest = min(self._lowest, now := _anonymous_bytes())
        if now > self._lowest + _SLACK_BYTES:
            trim_heap()
            self._lowest = _anonymous_bytes()


def _anonymous_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
