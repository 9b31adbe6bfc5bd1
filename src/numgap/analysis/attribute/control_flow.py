"""Gives the share of an error that comes back from Python to the sites where it arose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import Replay
from numgap.analysis.attribute.shares import attribute_error
from numgap.analysis.detect.control_flow import differing_reads, is_decision
from numgap.analysis.explain.amplifiers import Amplifiers
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.ir.graph import Op

_SMALLEST_SHARE, _MOST_READS = 0.02, 8
# As a part of the bar for a fault: about three noise floors.
_BEYOND_ROUNDING = 0.2


class PythonRead(NamedTuple):
    op: Op
    amplifiers: Amplifiers
    """The steps that amplify errors on their way to this operator."""


def follow_python_reads(
    measurement: Measurement, replay: Replay, sources: Sequence[Source], shares: list[float]
) -> dict[Source, PythonRead]:
    """Changes `shares` in place. Returns the sources that gained, each with the read it feeds."""
    returning: dict[Op, list[int]] = defaultdict(list)
    for index, source in enumerate(sources):
        if abs(shares[index]) >= _SMALLEST_SHARE and (
            op := python_read_behind(measurement, source)
        ):
            returning[op].append(index)
    feeding = {}
    # The last first, since its error may itself have come back through an earlier one.
    for op, indices in list(returning.items())[::-1][:_MOST_READS]:
        name = op.inputs[0]
        right, seen = (
            [[values[name]] for values in run]
            for run in (measurement.reference, measurement.actual)
        )
        upstream, error = replay.ending_at(name), OutputError(right, seen)
        parts, _ = attribute_error(upstream, error, len(sources), replay.active)
        way = PythonRead(op, Amplifiers(measurement, upstream, error))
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


def python_read_behind(measurement: Measurement, source: Source) -> Op | None:
    """Returns the value read by Python that may explain why a faultless site is off."""
    if source.qdqs or source.is_fault:
        return None
    check, position = source.checks[0], measurement.graph.position
    kernel = measurement.kernel(check.subgraph.end.name)
    if check.excess <= (_BEYOND_ROUNDING if kernel and kernel.is_trusted else 1):
        return None
    earlier = [
        op
        for op in differing_reads(measurement)
        if position[op.name] < position[check.subgraph.end.name]
    ]
    decisions = [op for op in earlier if is_decision(measurement, op)]
    return next(iter(decisions or earlier[::-1]), None)
