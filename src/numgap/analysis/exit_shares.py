"""Gives the share of an error that comes back from Python to the sites where it arose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from numgap.analysis.exits import exit_behind
from numgap.analysis.magnifiers import Magnifiers
from numgap.analysis.measurement import Measurement
from numgap.analysis.output_error import OutputError
from numgap.analysis.replay import Replay
from numgap.analysis.shares import divide
from numgap.analysis.sources import Source
from numgap.graph.reference import Op

_SMALLEST_SHARE, _MOST_EXITS = 0.02, 8


class Exit(NamedTuple):
    op: Op
    magnifiers: Magnifiers
    """Of the errors on their way to it."""


def follow_exits(
    measurement: Measurement, replay: Replay, sources: Sequence[Source], shares: list[float]
) -> dict[Source, Exit]:
    """Changes `shares` in place. Returns the sources that gained, each with the exit it feeds."""
    returning: dict[Op, list[int]] = defaultdict(list)
    for index, source in enumerate(sources):
        if abs(shares[index]) >= _SMALLEST_SHARE and (op := exit_behind(measurement, source)):
            returning[op].append(index)
    feeding = {}
    # The last first, since its error may itself have come back through an earlier one.
    for op, indices in list(returning.items())[::-1][:_MOST_EXITS]:
        name = op.inputs[0]
        right, seen = (
            [[values[name]] for values in run]
            for run in (measurement.reference, measurement.actual)
        )
        upstream, error = replay.ending_at(name), OutputError(right, seen)
        parts, _ = divide(upstream, error, len(sources), replay.active)
        way = Exit(op, Magnifiers(measurement, upstream, error))
        if (whole := sum(parts)) < 0.5:
            continue
        moved = sum(shares[index] for index in indices)
        for index in indices:
            shares[index] = 0.0
        for index, part in enumerate(parts):
            shares[index] += moved * part / whole
            if abs(moved * part / whole) >= _SMALLEST_SHARE:
                feeding[sources[index]] = way
        replay.followers[sources[parts.index(max(parts))]] += [sources[i] for i in indices]
    return feeding
