"""What a second implementation adds to a diagnosis: its own places, and one finding a mistake."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import Replay
from numgap.analysis.detect.checks import SUSPECT, Check, check_all, check_of
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.faults import explain_fault
from numgap.analysis.explain.hypotheses.simulation import FaultSimulator
from numgap.analysis.explain.ports.faults import known_mistake
from numgap.analysis.measurement import Measurement
from numgap.analysis.padding import unpadded
from numgap.analysis.repeats import merge_repeats
from numgap.analysis.sources import Source
from numgap.analysis.subgraphs import Subgraph, counterpart_of, next_observed, subgraph_ending_at
from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.ir.raw_trace import Counterpart, RawValue
from numgap.ir.store import is_dense
from numgap.ir.trace import Trace
from numgap.numerics.closeness import output_snr
from numgap.numerics.float_formats import LOW_PRECISION, format_name, rounded_to
from numgap.numerics.levels import FLOAT32_DB
from numgap.results.comparison import Finding, OtherPlace, Site

_MOST_LINES, _MOST_NAMES = 6, 12
_SMALLEST_SHARE = 0.01
_LARGE_SHARE = 0.25
_LARGEST_FORMAT_EXCESS = 2e4
_UNRELATED_DB = 3.0
_MOST_GAIN = 5
"""How many times a site is expected to magnify the roundings inside it."""


def confirmed(
    measurement: Measurement, checks: dict[str, Check], snr_db: float
) -> dict[str, Check]:
    """Returns the checks without those whose fault may be no more than a mistaken match."""
    # Two implementations may differ inside in any way that leaves the outputs alone.
    if snr_db >= FLOAT32_DB:
        return {name: check.excused() for name, check in checks.items()}
    if _has_same_outputs(measurement):
        ops = measurement.graph.ops
        return {n: check if ops[n].is_backward else check.excused() for n, check in checks.items()}
    if [name for name, check in checks.items() if _has_rounded_weights(measurement, check)]:
        checks = check_all(measurement)
    graph, parts, observed = measurement.graph, measurement.trace.counterparts, measurement.observed
    doubtful = {name for name in checks if name in parts and parts[name].is_doubtful}
    # A site that rounds inside is never blamed, and its readers need its tensor to be judged.
    doubtful = {name for name in doubtful if not measurement.trace.kernels[name].inner_error}

    forward = (name for name in checks if not graph.ops[name].is_backward)
    faulty = {name for name in forward if checks[name].faulty_calls}

    @functools.cache
    def is_known(subgraph: Subgraph) -> bool:
        if not (check := check_of(measurement, subgraph)).faulty_calls:
            return True
        site = FaultSimulator(measurement, check)
        return site.expected.shape == site.seen.shape and known_mistake(site) is not None

    # Two mistakes in a row are assumed only where no single one does as well.
    wrong = {name for name in doubtful if not is_known(checks[name].subgraph)}
    readers = next_observed(graph, doubtful, observed)
    for name in {name for name in readers if not graph.ops[name].is_backward} | faulty:
        inputs = set(checks[name].subgraph.inputs)
        # A fault of the same line in the layer before is a repeat, not a second mistake.
        others = {n for n in faulty & inputs if not _is_same_line(graph.ops[n], graph.ops[name])}
        before = doubtful & inputs | (others if name in faulty else set())
        if before and is_known(subgraph_ending_at(graph, name, observed, without=before)):
            wrong |= before
        elif (
            before & doubtful
            and name in faulty
            and explain_fault(measurement, checks[name]).cause == "unknown"
        ):
            wrong |= before & doubtful
    if wrong:
        measurement.discard(sorted(wrong), "it only resembles the other side's tensor")
        checks = check_all(measurement)
    return {name: _with_small_mistake(measurement, check) for name, check in checks.items()}


def _has_same_outputs(measurement: Measurement) -> bool:
    """Whether it is the gradients alone that differ."""
    graph = measurement.graph
    names = [op.name for op in graph.with_role(Role.OUTPUT) if not op.is_backward]
    runs = (measurement.reference, measurement.actual)
    outputs = ([[values[name] for name in names] for values in run] for run in runs)
    return bool(graph.gradients) and output_snr(*outputs) >= FLOAT32_DB


def _is_same_line(one: Op, other: Op) -> bool:
    return (one.operator.op, one.operator.source) == (other.operator.op, other.operator.source)


def _has_rounded_weights(measurement: Measurement, check: Check) -> bool:
    """Allows a site the format of a half-precision checkpoint, if that gives its tensor."""
    name, ops = check.subgraph.end.name, measurement.graph.ops
    values = {n: measurement.actual[0][n] for n in check.subgraph.inputs if ops[n].is_constant}
    weights = {n: t for n, t in values.items() if is_dense(t) and t.is_floating_point()}
    is_small = check.excess < _LARGEST_FORMAT_EXCESS
    if not (check.faulty_calls and weights and is_small) or measurement.format_of(
        check.subgraph.ops
    ):
        return False
    site = FaultSimulator(measurement, check)
    # Some converters leave biases and gains in float32.
    for dtype, fewest in itertools.product(LOW_PRECISION, (0, 2)):
        rounded = {n: rounded_to(t, dtype) for n, t in weights.items() if t.dim() >= fewest}
        if site.miss(site.guess(inputs=rounded)) <= 1:
            measurement.assume_format([name], "the other side", precision=format_name(dtype))
            return True
    return False


def _with_small_mistake(measurement: Measurement, check: Check) -> Check:
    """An error near the bar is a fault if a known mistake gives the tensor far better."""
    is_excused = any(judgement.is_excused for judgement in check.judgements)
    if (
        is_excused
        or check.subgraph.end.is_backward
        or not SUSPECT < check.excess <= 1
        or not measurement.format_of(check.subgraph.ops)
    ):
        return check
    raised = [replace(each, excess=each.excess / SUSPECT) for each in check.judgements]
    suspect = Check(check.subgraph, raised)
    return suspect if known_mistake(FaultSimulator(measurement, suspect)) else check


def across_sides(
    measurement: Measurement,
    replay: Replay,
    error: OutputError,
    findings: Mapping[Source, Finding],
    explanations: Mapping[Source, Explanation],
    sites: Mapping[Source, Site],
) -> dict[Source, Finding]:
    """Returns one finding for each mistake that reaches the output. `replay` learns the repeats."""
    for source, finding in findings.items():
        if source.qdqs:
            part = measurement.trace.counterparts.get(source.qdqs[0].name)
        elif finding.direction == "backward":
            finding.other = _gradient_place(measurement, source, explanations[source])
            continue
        else:
            part = counterpart_of(measurement, source.checks[0].subgraph)
        if part:
            finding.other = _other_place(part, source, explanations[source])
    kept, order = {}, list(sites)
    for source, repeats in merge_repeats(measurement, findings, explanations).items():
        finding, members = findings[source], {source, *repeats}
        replay.followers[source] += repeats
        if (
            finding.fault
            and abs(finding.share) < _SMALLEST_SHARE
            and error.is_finite
            and error.is_comparable
        ):
            alone = error.by_call(replay.scaled([int(each in members) for each in order]))
            # Such as other values at the padded positions, or another number in a mask.
            if output_snr(error.reference_calls, unpadded(alone, error.masks)) >= FLOAT32_DB:
                for member in members:
                    sites[member].fault = False
                continue
        if finding.fault and _parts_at_draw(measurement, source, explanations[source]):
            finding.fault, finding.cause = False, "unknown"
            for member in members:
                sites[member].fault = False
        kept[source] = finding
    return kept


def _parts_at_draw(measurement: Measurement, source: Source, why: Explanation) -> bool:
    """Whether a site's error may be only that the other side makes other use of random numbers."""
    ops = measurement.graph.ops
    if not source.checks or why.mistake or source.checks[0].subgraph.end.is_backward:
        return False
    return any(ops[name].is_drawn for name in source.checks[0].subgraph.inputs)


def other_draws(findings: Mapping[Source, Finding]) -> Iterator[str]:
    """Yields a sentence for each difference that `across_sides` could not call a fault."""
    for source, finding in findings.items():
        if source.is_fault and not finding.is_urgent and finding.cause == "unknown":
            line = next((f" at {each.file}:{each.line}" for each in finding.lines), "")
            yield (
                f"The two sides part where they use random numbers{line}. They may only draw them "
                "in another way, so compare them with that dropout at 0."
            )


def is_unrelated(trace: Trace, error: OutputError) -> bool:
    """Of an output that has nothing of the model's, the last mistake gets all the share."""
    return bool(trace.counterparts) and error.snr_db < _UNRELATED_DB


def near_the_bar(measurement: Measurement, sites: Mapping[Source, Site]) -> Iterator[str]:
    """Yields a sentence if much of the error is neither clearly rounding nor clearly a fault."""
    for source, site in sites.items():
        check = source.checks[0] if source.checks and not source.qdqs else None
        kernel = check and measurement.kernel(check.subgraph.end.name)
        if not (check and kernel and site.share > _LARGE_SHARE):
            continue
        owner = f"{site.module or 'The root'} ({site.name}) makes {site.share:.0%} of the error."
        is_plain = kernel.precision and not (kernel.is_trusted or kernel.operands)
        is_excused = any(judgement.is_excused for judgement in check.judgements)
        if is_plain and not is_excused and SUSPECT < check.excess <= 1:
            yield (
                f"{owner} It loses more than {kernel.precision} usually does, but too little to be "
                "sure of a fault. Compare the other side in float32."
            )
        elif kernel.inner_error and site.local.snr_db < -20 * math.log10(
            _MOST_GAIN * kernel.inner_error
        ):
            yield (
                f"{owner} It loses more than the roundings inside it suggest, and they hide why. "
                "Compare the other side before it is quantized."
            )


def _other_place(part: Counterpart, source: Source, why: Explanation) -> OtherPlace:
    """The step that the evidence points to comes first, and then the others from the last on."""
    own = {traits.short_name(op) for check in source.checks for op in check.subgraph.calls}
    culprit = why.culprit and traits.short_name(why.culprit)
    computing = [step for step in part.computing[::-1] if not step.only_rounds] or [part.steps[-1]]
    telling: list[Iterable[RawValue]] = [
        (step for step in computing if _reads(step, why.other_weight)),
        (step for step in part.steps[::-1] if why.number and _has_number(step, why.number)),
        (step for step in computing if step.op in why.other_operators),
        (step for step in computing if step.op == culprit),
        (step for step in computing if not source.is_fault and _reads_rounded(step)),
        (step for step in computing if not source.is_fault and step.is_quantized),
        (step for step in computing if step.op not in own and not traits.selects(step.op)),
        (step for step in computing if not traits.selects(step.op)),
    ]
    steps = list(dict.fromkeys([*(step for kind in telling for step in kind), *computing]))
    lines = dict.fromkeys(step.source for step in steps if step.source)
    names = dict.fromkeys(step.node or step.name for step in steps if not step.is_constant)
    module = next((step.module for step in steps if step.module), "")
    return OtherPlace(module, list(lines)[:_MOST_LINES], list(names)[:_MOST_NAMES])


def _gradient_place(measurement: Measurement, source: Source, why: Explanation) -> OtherPlace:
    """The other side's own rules for this gradient come first, and then its forward lines."""
    graph, parts = measurement.graph, measurement.trace.counterparts
    own = parts.get(source.checks[0].subgraph.end.name, Counterpart(())).steps
    blamed = why.culprit or source.owner
    origin = {blamed.forward if blamed.is_backward else blamed.name} & graph.ops.keys()
    ends = origin & parts.keys() or next_observed(graph, origin, set(parts))
    names = sorted(
        (n for n in ends if not graph.ops[n].is_backward), key=graph.position.__getitem__
    )
    forward = [step for name in names[:1] for step in parts[name].computing[::-1]]
    steps = [*own[:-1], *forward, *own[-1:]] if source.is_fault else [*forward, *own[-1:]]
    lines = dict.fromkeys(line for s in steps for line in (s.backward_source, s.source) if line)
    module = next((step.module for step in steps if step.module), "")
    listed = list(dict.fromkeys(step.name for step in steps))
    return OtherPlace(module, list(lines)[:_MOST_LINES], listed[:_MOST_NAMES])


def _reads(step: RawValue, weight: RawValue | None) -> bool:
    def is_made_of(value: RawValue) -> bool:
        return value is weight or (value.is_constant and any(map(is_made_of, value.inputs)))

    return any(map(is_made_of, step.inputs))


def _reads_rounded(step: RawValue) -> bool:
    return any(each.is_constant and each.original.rounding for each in step.inputs)


def _has_number(step: RawValue, number: float) -> bool:
    """A factor may be written as a divisor."""
    forms = [number, 1 / number]
    return any(math.isclose(own, form, rel_tol=0.01) for own in step.numbers for form in forms)
