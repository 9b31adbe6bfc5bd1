"""Announces how far a long loop has come, and the time that it still needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

# A log gets a line for each announcement.
_QUIET_SECONDS = 2.0


def with_progress(
    items: Iterable[T], count: int, step: str, announce: Callable[[str], None]
) -> Iterator[T]:
    """Yields the `count` items. The estimate takes them to need equal times."""
    start = last = monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if (now := monotonic()) - last >= _QUIET_SECONDS and done < count:
            last, left = now, (now - start) / done * (count - done)
            announce(f"{step}: {done / count:.0%} done, about {_duration(left)} left")


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
