"""Finds the faults that a converter or an optimizer made before the runtime got the model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from numgap.analysis.checks import check_all
from numgap.analysis.explanation import Explanation
from numgap.analysis.fault_causes import explain_fault
from numgap.analysis.measurement import Measurement
from numgap.analysis.narrow import format_name
from numgap.analysis.noise import FAULT_FACTOR
from numgap.analysis.sources import Source, find_sources
from numgap.numerics.metrics import difference, rms
from numgap.results.comparison import StageName
from numgap.results.trace import Trace

EarlierRuns = Iterable[tuple[StageName, Trace]]


def inherited_faults(
    measurement: Measurement, sources: Sequence[Source], earlier: EarlierRuns
) -> tuple[dict[Source, Explanation], dict[Source, Explanation]]:
    """For sources of the final run: the fault that the earliest stage has in their operators.

    Second come those that only seem to be faults, as an earlier stage in float32 shows.
    """
    inherited: dict[Source, Explanation] = {}
    has_run = False
    for stage, trace in earlier:
        if not trace.calls:
            continue
        has_run = True
        before = Measurement(measurement.graph, measurement.samples, trace, measurement.reference)
        for origin in find_sources(before, check_all(before)):
            if not origin.is_fault:
                continue
            fault = explain_fault(before, origin.checks[0])
            cause = fault.cause if fault.cause == "state" else "conversion"
            fault = dataclasses.replace(fault, cause=cause, stage=stage)
            for heir in _heirs(measurement, sources, origin, fault):
                culprit = fault.culprit or origin.owner
                is_own = culprit in heir.checks[0].span.ops
                inherited.setdefault(
                    heir, dataclasses.replace(fault, culprit=culprit if is_own else None)
                )
    # A simulation has no kernels to be wrong, so only the format is left.
    others = (s for s in sources if s.is_fault and s not in inherited)
    cleared = {s: _inside_operator(measurement, s) for s in others if measurement.trace.simulated}
    return inherited, {s: why for s, why in cleared.items() if why and has_run}


def _inside_operator(measurement: Measurement, source: Source) -> Explanation | None:
    if (dtype := measurement.format_of(source.checks[0].span.ops)) is None:
        return None
    text = (
        f"It is right in float32, and loses far more in {format_name(dtype)} than rounding does. "
        "A value in the steps that it was converted to may not fit that format."
    )
    return Explanation("unknown", text)


def _may_be_same(
    measurement: Measurement, heir: Source, origin: Source, fault: Explanation
) -> bool:
    """What ran the earlier stage can have a fault of its own in the same place."""
    name, call = heir.checks[0].span.end.name, int(fault.evidence["first_sample"])
    expected, seen = measurement.expected[call][name], measurement.actual[call][name]
    if name != origin.checks[0].span.end.name or expected.shape != seen.shape:
        return True
    sizes = rms(difference(expected, seen)), fault.evidence.get("rms_error", math.nan)
    return not all(map(math.isfinite, sizes)) or max(sizes) <= 2 * min(sizes)


def _heirs(
    measurement: Measurement, sources: Sequence[Source], origin: Source, fault: Explanation
) -> Iterator[Source]:
    suspects = {fault.culprit} if fault.culprit else set(origin.checks[0].span.ops)
    sharing = [s for s in sources if s.checks and not suspects.isdisjoint(s.checks[0].span.ops)]
    if wrong := [source for source in sharing if source.is_fault]:
        yield from (source for source in wrong if _may_be_same(measurement, source, origin, fault))
        return
    # A fault can hide in the rounding of a narrower format. Otherwise it did not reach the runtime.
    for source in sharing:
        check = source.checks[0]
        allowed = FAULT_FACTOR * max(judgement.floor for judgement in check.judgements)
        is_hidden = measurement.format_of(check.span.ops) is not None and (
            fault.evidence.get("rms_error", 0) <= 2 * allowed
            or any(judgement.is_beyond_range for judgement in check.judgements)
        )
        if is_hidden and (fault.culprit or origin.owner) in check.span.ops:
            yield source
            return
