"""Finds the faults that a converter or an optimizer made before the runtime got the model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from numgap.analysis.detect.checks import check_all
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.faults import explain_fault
from numgap.analysis.explain.low_precision import explain_inner_steps
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source, find_sources
from numgap.ir.trace import Trace
from numgap.numerics.metrics import difference, rms
from numgap.results.comparison import StageName

EarlierRuns = Iterable[tuple[StageName, Trace]]


def earlier_stage_faults(
    measurement: Measurement, sources: Sequence[Source], earlier: EarlierRuns
) -> tuple[dict[Source, Explanation], dict[Source, Explanation]]:
    """Returns the sources whose fault an earlier stage made, with that stage's explanation.

    The second result has the sources that only seem faulty, as a float32 stage shows.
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
                is_own = culprit in heir.checks[0].subgraph.ops
                inherited.setdefault(
                    heir, dataclasses.replace(fault, culprit=culprit if is_own else None)
                )
    # A simulation has no kernels to be wrong, so only the format is left.
    others = (s for s in sources if s.is_fault and s not in inherited)
    if not (has_run and measurement.trace.simulated):
        return inherited, {}
    cleared = {source: explain_inner_steps(measurement, source) for source in others}
    return inherited, {source: why for source, why in cleared.items() if why}


def _may_be_same(
    measurement: Measurement, heir: Source, origin: Source, fault: Explanation
) -> bool:
    """The runtime of the earlier stage can have another fault in the same place."""
    name, call = heir.checks[0].subgraph.end.name, int(fault.evidence["first_sample"])
    expected, seen = measurement.expected[call][name], measurement.actual[call][name]
    if name != origin.checks[0].subgraph.end.name or expected.shape != seen.shape:
        return True
    sizes = rms(difference(expected, seen)), fault.evidence.get("rms_error", math.nan)
    return not all(map(math.isfinite, sizes)) or max(sizes) <= 2 * min(sizes)


def _heirs(
    measurement: Measurement, sources: Sequence[Source], origin: Source, fault: Explanation
) -> list[Source]:
    suspects = {fault.culprit} if fault.culprit else set(origin.checks[0].subgraph.ops)
    sharing = [s for s in sources if s.checks and not suspects.isdisjoint(s.checks[0].subgraph.ops)]
    # A low-precision format can hide the fault in its rounding, or give the operator other inputs.
    narrow = [s for s in sharing if measurement.format_of(s.checks[0].subgraph.ops) is not None]
    wrong = [source for source in sharing if source.is_fault]
    if wrong:
        return [s for s in wrong if s in narrow or _may_be_same(measurement, s, origin, fault)]
    return [s for s in narrow if (fault.culprit or origin.owner) in s.checks[0].subgraph.ops][:1]
