"""Turns a trace into sites and findings: it detects, attributes, explains and verifies."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.analysis.aggregate.accumulator import Accumulator
from numgap.analysis.attribute.alone import Harm, Judge, are_absurd, attribute_alone
from numgap.analysis.attribute.control_flow import follow_python_reads, python_read_behind
from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import ElementMask, Replay
from numgap.analysis.attribute.shares import attribute_error, most_interventions
from numgap.analysis.attribute.stages import EarlierRuns, earlier_stage_faults
from numgap.analysis.attribute.verification import verify, verify_hidden
from numgap.analysis.detect.checks import check_all
from numgap.analysis.detect.control_flow import way_through
from numgap.analysis.explain.amplifiers import Amplifiers
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.faults import explain_fault
from numgap.analysis.explain.low_precision import (
    OwnedBy,
    explain_low_precision,
    explain_own_overflow,
    explain_range,
)
from numgap.analysis.explain.quantization import (
    explain_kernel_rounding,
    explain_overflow,
    explain_rounding,
    worst_qdq,
)
from numgap.analysis.explain.ties import explain_ties
from numgap.analysis.graph_summary import placement_of
from numgap.analysis.measurement import Measurement
from numgap.analysis.repeats import without_repeats
from numgap.analysis.second_side import (
    across_sides,
    confirmed,
    is_unrelated,
    near_the_bar,
    other_draws,
)
from numgap.analysis.site_records import (
    Comparator,
    by_urgency,
    finding_of,
    point_to_reader,
    point_to_zeros,
    site_of,
    tensors_of,
)
from numgap.analysis.sources import Source, find_sources
from numgap.ir import traits
from numgap.ir.trace import Trace
from numgap.numerics.levels import FLOAT32_DB, MATCH_DB, RUINED_DB
from numgap.passes.program import Reference
from numgap.results.comparison import Attribution, Finding, Site, SiteTensors, StageName
from numgap.results.report.graph_summary import Placement
from numgap.results.workload import Task

_SMALLEST_SHARE, _MOST_LOSSES, _MOST_FOLLOWED = 0.02, 10, 3
_BY_SIZE = "The sites' effects overlap or cancel, so the shares compare their sizes."
_ESTIMATED = (
    "The shares are estimated from a random part of the samples, and all with a large error."
)


@dataclass
class Diagnosis:
    sites: list[Site] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    tensors: dict[tuple[str, int], SiteTensors] = field(default_factory=dict)
    placements: dict[str, Placement] = field(default_factory=dict)
    attribution: Attribution = field(default_factory=lambda: Attribution("none"))
    unmatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


@torch.no_grad()
def diagnose(
    program: Reference,
    samples: Sequence[Sequence[Any]],
    trace: Trace,
    error: OutputError,
    stage: StageName,
    comparator: Comparator | None = None,
    earlier: EarlierRuns = (),
    urgent_only: bool = False,
    totals: Accumulator | None = None,
    task: Task | None = None,
) -> Diagnosis:
    """`stage` made the trace. The shares are of `error`, to which other stages may add.

    If the samples are a few of many, the figures and the shares come from the `totals` of all.
    The `task` ranks the sites where errors hide one another.
    """
    measurement = Measurement(program.graph, samples, trace)
    checks = check_all(measurement)
    if trace.counterparts:
        checks = confirmed(measurement, checks, (totals or error).snr_db)
    sources = find_sources(measurement, checks)
    unmatched = [*trace.unmatched, *measurement.unmatched]
    diagnosis = Diagnosis(unmatched=unmatched, notes=measurement.notes)
    if turn := measurement.turn:
        line = turn.operator.source
        place = f" at {line.file}:{line.line}" if line else ""
        text = (
            f"The {traits.short_name(turn)}{place} picks another number of values on the other "
            "run, so what follows it was not judged."
        )
        # A cast or a compiled model runs the same code, and a second implementation need not.
        (diagnosis.unchecked if trace.counterparts else diagnosis.notes).append(text)
    explanations: dict[Source, Explanation] = {}
    sites: dict[Source, Site] = {}
    for source in sources:
        end = worst_qdq(measurement, source) if source.qdqs else source.checks[0].subgraph.end
        tensors = tensors_of(measurement, source, end)
        site = site_of(measurement, source, end, tensors, stage, program.folded, comparator)
        if totals is not None:
            totals.pool(site, end.name)
        sites[source] = site
        diagnosis.tensors |= {(source.name, call): t for call, t in enumerate(tensors)}
        diagnosis.placements[source.name] = placement_of(
            measurement, source.owner, end, is_kernel=not source.qdqs
        )
        if explanation := _explain_failure(measurement, source, program.frozen):
            explanations[source] = explanation
            site.stage = explanation.stage or site.stage
            site.fault = source.is_fault and explanation.cause not in ("overflow", "underflow")
    diagnosis.sites = list(sites.values())

    is_match = (totals or error).snr_db >= MATCH_DB
    if is_match and not explanations:
        return diagnosis
    for source in () if is_match else sources:
        if source not in explanations and (own := explain_own_overflow(measurement, source)):
            explanations[source] = own
    _assign_stages(measurement, sites, explanations, earlier)
    if urgent_only and not explanations:
        return diagnosis

    replay = Replay(measurement, sources)
    coarse = [i for i, s in enumerate(sources) if not sites[s].local.snr_db > FLOAT32_DB]
    suspects = replay.active.intersection(coarse) if coarse else replay.active
    shares, diagnosis.attribution = attribute_error(replay, error, len(sources), suspects)
    if diagnosis.attribution.method == "intervention" and len(suspects) > most_interventions(
        replay
    ):
        diagnosis.notes.append(
            f"The output has no gradient, so the {len(suspects):,} sites that add an error were "
            "searched by halves. A site that the search did not reach has a share of 0."
        )
    feeding = follow_python_reads(measurement, replay, sources, shares)
    for source, share in zip(sources, shares, strict=True):
        sites[source].share = share

    def owned_by(source: Source, where: ElementMask) -> float:
        """The part of the output error that some of a source's elements cause."""
        whole = error.fraction(replay.scaled([1] * len(sources)))
        return whole - error.fraction(replay.mending(sources.index(source), where))

    for source in [s for s in explanations if explanations[s].may_be_harmless]:
        has_effect = abs(sites[source].share) >= _SMALLEST_SHARE or not error.is_finite
        if not (has_effect and abs(owned_by(source, _is_far_off)) >= _SMALLEST_SHARE):
            del explanations[source]

    names = [source.name for source in sources]
    pooled = totals.shares_of(names) if totals is not None and not feeding else None
    if totals is not None and pooled:
        shares, diagnosis.attribution = pooled, Attribution("gradient", totals.points)
    judge, harms = Judge(error, task), dict[int, Harm]()
    # Only a Q/DQ pair can be run again on the float model's tensor.
    is_quantized = sum(share for own, share in zip(sources, shares, strict=True) if own.qdqs) > 0.5
    is_ruined = (totals or error).snr_db < RUINED_DB and is_quantized and not explanations
    can_replay = error.is_finite and error.is_comparable and not feeding
    is_doubtful = can_replay and (is_ruined or are_absurd(shares))
    if is_doubtful and (found_alone := attribute_alone(replay, judge, shares)):
        (shares, harms), pooled = found_alone, None
        diagnosis.attribution = Attribution("alone", of="metric" if judge.task else "output")
    if are_absurd(shares):
        shares = [abs(share) / sum(map(abs, shares)) for share in shares]
        diagnosis.notes.append(_BY_SIZE)
    if totals is not None and pooled:
        diagnosis.notes += [_ESTIMATED] * totals.is_estimated
    elif totals is not None and not is_match:
        diagnosis.notes.append("The shares are those of the examined samples alone.")
    for source, share in zip(sources, shares, strict=True):
        sites[source].share = share

    losses = sorted((s for s in sources if s not in explanations), key=lambda s: -sites[s].share)
    amplifiers = Amplifiers(measurement, replay, error)
    for rank, source in enumerate([] if is_match else losses[:_MOST_LOSSES]):
        # A loss spread thinly over many sites still has a largest part.
        is_first = rank == 0 and not explanations and sum(shares) > 0.5
        if is_first or sites[source].share >= _SMALLEST_SHARE:
            owned = functools.partial(owned_by, source)
            why = _explain_kink(replay, sources.index(source)) or _explain_loss(
                measurement, source, sites[source], owned, totals
            )
            sentences = [why.text]
            if rank < _MOST_FOLLOWED:
                later = feeding[source].amplifiers if source in feeding else amplifiers
                sentences += filter(None, [later.explain(sources.index(source), source)])
            explanations[source] = dataclasses.replace(why, text=" ".join(sentences))
    for source in feeding.keys() & explanations.keys():
        why, flow = explanations[source], way_through(measurement, feeding[source].op)
        text = f"{why.text} The error reaches the output through {flow}."
        explanations[source] = dataclasses.replace(why, text=text)

    explained = ((source, explanations[source]) for source in sources if source in explanations)
    found = {s: finding_of(sites[s], why.culprit or s.owner, why) for s, why in explained}
    if trace.counterparts:
        found = across_sides(measurement, replay, error, found, explanations, sites)
        diagnosis.unchecked += [*near_the_bar(measurement, sites), *other_draws(found)]
    elif measurement.graph.gradients:
        found = without_repeats(measurement, replay, found, explanations)
    diagnosis.findings = by_urgency(
        list(found.values()), keeps_faults_in_order=is_unrelated(trace, error)
    )
    named = {source.name: source for source in sources}
    for finding in diagnosis.findings:
        point_to_reader(measurement.graph, named[finding.site], finding)
    point_to_zeros(diagnosis.findings)
    for source, why in explanations.items():
        diagnosis.placements[source.name].node = (why.culprit or source.owner).name
    found = {named[finding.site]: finding for finding in diagnosis.findings}
    start_db = verify(replay, measurement, error, sources, found)
    if harms:
        verify_hidden(replay, judge, found, {sources[index]: own for index, own in harms.items()})
    for finding in diagnosis.findings if totals else ():
        finding.evidence["examined_snr_db"] = start_db
    return diagnosis


def _assign_stages(
    measurement: Measurement,
    sites: dict[Source, Site],
    explanations: dict[Source, Explanation],
    earlier: EarlierRuns,
) -> None:
    inherited, cleared = earlier_stage_faults(measurement, list(sites), earlier)
    for source in (source for source in cleared if sites[source].fault):
        explanations[source], sites[source].fault = cleared[source], False
    for source, fault in inherited.items():
        seen_later = explanations[source].evidence if source in explanations else {}
        explanations[source] = dataclasses.replace(fault, evidence=seen_later | fault.evidence)
        sites[source].stage, sites[source].fault = fault.stage or sites[source].stage, True


def _explain_kink(replay: Replay, index: int) -> Explanation | None:
    if (switched := replay.switched(index)) is None:
        return None
    op, fraction = switched
    text = (
        "Earlier rounding has moved some of its inputs across a kink, or changed a choice. So "
        f"{100 * fraction:.2g}% of the gradient's values take another way here."
    )
    return Explanation("rounding", text, {"switched_fraction": fraction}, culprit=op)


def _explain_loss(
    measurement: Measurement,
    source: Source,
    site: Site,
    owned_by: OwnedBy,
    totals: Accumulator | None,
) -> Explanation:
    if source.qdqs:
        fits = totals.fits if totals and totals.is_uniform else {}
        return explain_rounding(measurement, source, fits, site.share, owned_by)
    if ties := explain_ties(measurement, source):
        return ties
    check = source.checks[0]
    kernel = measurement.kernel(check.subgraph.end.name)
    if check.excess > 1 and kernel and kernel.caveat:
        return Explanation("rounding" if kernel.inner_error else "unknown", kernel.caveat)
    if check.excess > 1 and (returned := python_read_behind(measurement, source)):
        return Explanation("unknown", f"It comes after {way_through(measurement, returned)}.")
    if check.excess > 1 and kernel and kernel.extra:
        text = f"The model runs this {kernel.extra.op} only in the narrow format."
        return Explanation(
            "unknown", text, culprit=dataclasses.replace(source.owner, operator=kernel.extra)
        )
    narrow = explain_low_precision(measurement, source, site, owned_by)
    why = narrow or explain_kernel_rounding(measurement, source, site)
    # An operator that only moves values cannot have rounded them.
    rounding = [op for op in check.subgraph.calls if not traits.is_exact(op)]
    is_misplaced = rounding and traits.is_exact(source.owner)
    return dataclasses.replace(why, culprit=rounding[-1]) if is_misplaced else why


def _is_far_off(right: Tensor, seen: Tensor) -> Tensor:
    return ~torch.isclose(seen, right, rtol=0.05, atol=1e-4)


def _explain_failure(
    measurement: Measurement, source: Source, frozen: Container[str]
) -> Explanation | None:
    overflow = explain_overflow(measurement, source)
    if not source.is_fault:
        return _with_range(overflow, explain_range(measurement, source))
    check = source.checks[0]
    if any(op.name in frozen for op in check.subgraph.ops):
        text = (
            "Quantization stores a buffer that the model changes as a constant. "
            "Keep the operators that read it out of the quantizer."
        )
        return Explanation(
            "state", text, {"first_sample": check.faulty_calls[0]}, stage="quantized"
        )
    result = measurement.actual[0][check.subgraph.end.name]
    # PyTorch widens a low-precision format inside its operators, which a kernel need not do.
    if overflow and torch.float16 in (result.dtype, measurement.format_of(check.subgraph.ops)):
        reach = explain_range(measurement, source)
        return dataclasses.replace(_with_range(overflow, reach) or overflow, may_be_harmless=False)
    fault = explain_ties(measurement, source) or explain_fault(measurement, check)
    if overflow is None:
        return fault
    text, evidence = f"{fault.text} {overflow.text}", fault.evidence | overflow.evidence
    return Explanation(fault.cause, text, evidence, fault.culprit)


def _with_range(overflow: Explanation | None, reach: Explanation | None) -> Explanation | None:
    """Joins a site's infinities and the value that did not fit into one explanation."""
    if reach is None or overflow is None:
        return overflow or (reach and dataclasses.replace(reach, may_be_harmless=True))
    text = f"{reach.text} {overflow.evidence['nonfinite']:.0f} results are infinite or NaN."
    evidence = overflow.evidence | reach.evidence
    return dataclasses.replace(
        overflow, cause="overflow", text=text, evidence=evidence, culprit=reach.culprit
    )
