"""Results that are still on a device, and their way to the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from numgap.numerics.statistics.summary import Summary


class OnDevice:
    """`figures` is one-dimensional, of the device's widest float, and perhaps not yet written."""

    def __init__(self, figures: Tensor, decode: Callable[[list[float]], Summary]) -> None:
        self.figures = figures
        self.decode = decode
        self.stream = torch.cuda.current_stream(figures.device) if figures.is_cuda else None


Pending: TypeAlias = Summary | OnDevice


def ready(pending: Pending) -> Summary | None:
    """Returns the result, if it is known without waiting for a device."""
    return pending if isinstance(pending, Summary) else None


def finish(pendings: Sequence[Pending]) -> list[Summary]:
    """Returns the results in order, at the cost of one transfer from each device."""
    summaries: dict[int, Summary] = {}
    by_device: defaultdict[torch.device, dict[int, OnDevice]] = defaultdict(dict)
    for index, pending in enumerate(pendings):
        if isinstance(pending, Summary):
            summaries[index] = pending
        else:
            by_device[pending.figures.device][index] = pending
    for waiting in by_device.values():
        summaries.update(zip(waiting, _fetch(list(waiting.values())), strict=True))
    return [summaries[index] for index in range(len(pendings))]


def _fetch(pendings: list[OnDevice]) -> list[Summary]:
    for stream in {pending.stream for pending in pendings}:
        if stream is not None:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
    figures = torch.cat([pending.figures for pending in pendings]).tolist()
    summaries, start = [], 0
    for pending in pendings:
        stop = start + pending.figures.numel()
        summaries.append(pending.decode(figures[start:stop]))
        start = stop
    return summaries
