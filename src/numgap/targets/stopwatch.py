"""Times calls of a program, within a fixed allowance. Needs no torch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_ALLOWED_SECONDS = 2.0
_WARM_UPS, _MOST_CALLS = 3, 51
_MOST_IN_A_BATCH, _BATCHES = 256, 5


def median_seconds(call: Callable[[T], object], fresh_inputs: Callable[[], T]) -> float:
    """A program may write to its inputs, so each call gets new ones, made off the clock."""
    _seconds(call, fresh_inputs())
    deadline, times = time.monotonic() + _ALLOWED_SECONDS, list[float]()
    while not times or (len(times) < _WARM_UPS + _MOST_CALLS and time.monotonic() < deadline):
        times.append(_seconds(call, fresh_inputs()))
    return statistics.median(times[_WARM_UPS:] or times)


def marginal_seconds(run: Callable[[T], object], batch_of: Callable[[int], T]) -> float | None:
    """Time what one more call adds to a run that loads the program, unless it is too noisy."""
    _seconds(run, batch_of(1))
    deadline, extra = time.monotonic() + _ALLOWED_SECONDS, 1
    loads, costs = list[float](), list[float]()
    while not loads or (len(costs) < _BATCHES and time.monotonic() < deadline):
        loads.append(_seconds(run, batch_of(1)))
        added = _seconds(run, batch_of(1 + extra)) - loads[-1]
        if added < loads[-1] / 2 and extra < _MOST_IN_A_BATCH:
            extra *= 4
        else:
            costs.append(added / extra)
    return statistics.median(costs) if costs and min(costs) > 0 else None


def _seconds(call: Callable[[T], object], inputs: T) -> float:
    start = time.perf_counter()
    call(inputs)
    return time.perf_counter() - start
