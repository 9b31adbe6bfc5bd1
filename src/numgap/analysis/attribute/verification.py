"""Confirms findings by undoing them in a replay."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from numgap.analysis.attribute.alone import Harm, Judge
from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import Replay
from numgap.analysis.measurement import Measurement
from numgap.analysis.padding import unpadded
from numgap.analysis.sources import Source
from numgap.numerics.closeness import output_sums, snr_of
from numgap.numerics.metrics import difference
from numgap.results.comparison import Finding

_MOST_VERIFIED = 8
_SMALLEST_GAIN_DB = 0.1
_MATTERS = 0.75
"""In a ruined output, undoing a finding must leave at most this part of the loss."""


def verify(
    replay: Replay,
    measurement: Measurement,
    error: OutputError,
    sources: Sequence[Source],
    findings: Mapping[Source, Finding],
) -> float:
    """Undo the findings one on top of the other, and mark those that improve the output.

    Returns the SNR that the replay starts from.
    """
    reference = unpadded(list(map(measurement.graph.outputs, measurement.reference)), error.masks)

    def quality(undone: Collection[Source]) -> tuple[float, float]:
        """Ranks by the number of wrong infinities and NaN first, and then by SNR."""
        try:
            calls = unpadded(error.by_call(replay.without(undone)), error.masks)
            flat = zip(itertools.chain(*reference), itertools.chain(*calls), strict=True)
            sums = output_sums(reference, calls)
            is_finite = all(math.isfinite(own.whole.error) for own in sums)
            pairs = () if is_finite else flat
            nonfinite = sum(int((~difference(*pair).isfinite()).sum()) for pair in pairs)
        except (RuntimeError, IndexError, ValueError):
            return -math.inf, math.nan
        return -nonfinite, snr_of(sums)

    def is_better(after: tuple[float, float], before: tuple[float, float]) -> bool:
        return after[0] > before[0] or after[1] > before[1] + _SMALLEST_GAIN_DB

    undone: set[Source] = set()
    start = before = quality(undone)
    for source, finding in list(findings.items())[:_MOST_VERIFIED]:
        undone.add(source)
        after = quality(undone)
        finding.verified, finding.replayed_snr_db = is_better(after, before), after[1]
        alike = {other for other, each in findings.items() if _is_same_failure(finding, each)}
        # A line that fails in every layer ruins the output until it is mended in all of them.
        if not finding.verified and alike - undone:
            together = quality(undone | alike)
            if is_better(together, before):
                finding.verified, finding.replayed_snr_db = True, together[1]
                finding.evidence["undone_sites"] = len(alike)
        if finding.fault and not finding.verified:
            # Larger errors can hide a fault, so try it with no other loss left.
            others = {s for s in sources if s is not source and (s.is_fault or s.qdqs)}
            finding.verified = is_better(quality(others | {source}), quality(others))
        before = after
    return start[1]


def _is_same_failure(one: Finding, other: Finding) -> bool:
    is_alike = (one.cause, one.lines[:1]) == (other.cause, other.lines[:1])
    return is_alike and bool(one.lines) and one.is_urgent and other.is_urgent


def verify_hidden(
    replay: Replay, judge: Judge, findings: Mapping[Source, Finding], harms: Mapping[Source, Harm]
) -> None:
    """Where losses hide one another, one is verified if it matters with the others undone."""
    listed = list(findings)[:_MOST_VERIFIED]
    try:
        mended = judge.harm(replay.without(listed))
        for source in listed:
            finding, left = findings[source], judge.harm(replay.without({*listed} - {source}))
            if source in harms:
                finding.evidence["alone_snr_db"] = harms[source].snr_db
                finding.evidence |= {"alone_kl": harms[source].loss} if judge.task else {}
            if not finding.is_urgent:
                finding.verified = mended.loss < _MATTERS * left.loss
                finding.evidence |= {"left_snr_db": left.snr_db, "mended_snr_db": mended.snr_db}
                finding.evidence |= (
                    {"left_kl": left.loss, "mended_kl": mended.loss} if judge.task else {}
                )
    except (RuntimeError, IndexError, ValueError):
        for finding in (each for each in findings.values() if not each.is_urgent):
            finding.verified = False
