"""Starts a pass over a tensor on the best back end for it.

A pass waits for no device, records no graph, makes no full-size temporary and keeps no reference
to the tensor.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from numgap.errors import summarize
from numgap.numerics.statistics import torch_backend
from numgap.numerics.statistics.pending import Pending, finish, ready
from numgap.numerics.statistics.readable import memory_holds_floats, require_readable
from numgap.numerics.statistics.summary import EMPTY, Extras

__all__ = ["Pending", "finish", "ready", "start_extremes", "start_summary"]

_failed_compilers: set[str] = set()
_failure_lock = threading.Lock()


def start_summary(tensor: Tensor, names: Collection[str]) -> Pending:
    """Measures the statistics in `FREE`, and the costly ones that are among `names`."""
    return _start(tensor, False, Extras.needed_for(names))


def start_extremes(tensor: Tensor) -> Pending:
    """Starts the cheapest pass.

    Only the count, minimum and maximum of its summary mean anything.
    """
    return _start(tensor, True)


def _start(tensor: Tensor, only_extremes: bool, *extras: Extras) -> Pending:
    if tensor.numel() == 0:
        return EMPTY
    if not memory_holds_floats(tensor):
        require_readable(tensor)
    elif tensor.is_cpu and (compiled := _numba_pass(tensor.dtype, only_extremes)):
        return compiled(tensor, *extras)
    elif tensor.is_cuda and (launched := _launch_triton(tensor, only_extremes, extras)):
        return launched
    plain: Any = torch_backend.extremes if only_extremes else torch_backend.summarize
    pending = plain(tensor, *extras)
    return finish([pending])[0] if tensor.is_cpu else pending


@functools.cache
def _numba_pass(dtype: torch.dtype, only_extremes: bool) -> Callable[..., Pending] | None:
    if "Numba" not in _failed_compilers:
        try:
            from numgap.numerics.statistics.cpu.backend import CompiledPass

            return CompiledPass(dtype, only_extremes)
        except Exception as error:
            _give_up("Numba", error)
    return None


def _launch_triton(
    tensor: Tensor, only_extremes: bool, extras: tuple[Extras, ...]
) -> Pending | None:
    if "Triton" not in _failed_compilers:
        try:
            from numgap.numerics.statistics.cuda import backend

            return backend.extremes(tensor) if only_extremes else backend.summarize(tensor, *extras)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _give_up("Triton", error)
    return None


def _give_up(compiler: str, error: Exception) -> None:
    with _failure_lock:
        if compiler in _failed_compilers:
            return
        _failed_compilers.add(compiler)
    warnings.warn(
        f"{compiler} could not build numgap's statistics kernels ({summarize(error)}). Plain torch "
        "operators take over, with the same results but much more slowly. To restore the speed, "
        f"install a release of {compiler} that works with this Python and torch.",
        RuntimeWarning,
        stacklevel=2,
    )
