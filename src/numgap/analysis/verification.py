"""Confirms findings by undoing them in a replay."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from numgap.analysis.measurement import Measurement
from numgap.analysis.replay import Replay
from numgap.analysis.sources import Source
from numgap.numerics.metrics import measure
from numgap.results.comparison import Finding

_MOST_VERIFIED = 8
_SMALLEST_GAIN_DB = 0.1


def verify(
    replay: Replay,
    measurement: Measurement,
    sources: Sequence[Source],
    findings: Mapping[Source, Finding],
) -> None:
    """Undo the findings one on top of the other, and mark those that improve the output."""
    reference = [
        out for values in measurement.reference for out in measurement.graph.outputs(values)
    ]

    def quality(undone: Collection[Source]) -> tuple[int, float]:
        try:
            metrics = measure(zip(reference, replay.without(undone), strict=True))
        except (RuntimeError, IndexError):
            return 0, math.nan
        return -metrics.target_nonfinite, metrics.snr_db

    def is_better(after: tuple[int, float], before: tuple[int, float]) -> bool:
        return after[0] > before[0] or after[1] > before[1] + _SMALLEST_GAIN_DB

    undone: set[Source] = set()
    before = quality(undone)
    for source, finding in list(findings.items())[:_MOST_VERIFIED]:
        undone.add(source)
        after = quality(undone)
        finding.verified, finding.replayed_snr_db = is_better(after, before), after[1]
        if finding.fault and not finding.verified:
            # Larger errors can hide a fault, so try it with no other loss left.
            others = {s for s in sources if s is not source and (s.is_fault or s.roundings)}
            finding.verified = is_better(quality(others | {source}), quality(others))
        before = after
