"""Finds torch's own OpenMP threads. They spin between operators, and would fight a second pool."""

from __future__ import annotations

import ctypes
import os

import torch

# Smaller tensors take less time than waking the threads.
_GRAIN = 2**16


def _entry_points() -> tuple[int, ...]:
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
    try:
        # A lookup in this library also searches those that it links to.
        library = ctypes.CDLL(torch._C.__file__)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
    except (AttributeError, OSError):
        return 0, 0, 0


ENTRY_POINTS = _entry_points()
_is_usable = all(ENTRY_POINTS) and torch.backends.openmp.is_available()


def threads_for(count: int) -> int:
    """Returns all of torch's threads or one, since for a team in between OpenMP would end the
    others.
    """
    return torch.get_num_threads() if count >= _GRAIN and _is_usable else 1


def _abandon() -> None:
    """Stops using the pool.

    A forked child has none of the pool's threads, and would wait for them forever.
    """
    global _is_usable
    _is_usable = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
