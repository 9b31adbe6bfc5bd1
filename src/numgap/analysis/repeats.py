"""Makes one finding of a mistake that many layers repeat."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from numgap.analysis.attribute.replay import Replay
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.ir import traits
from numgap.results.comparison import Finding, Repeat
from numgap.traversal import reachable


def without_repeats(
    measurement: Measurement,
    replay: Replay,
    findings: Mapping[Source, Finding],
    explanations: Mapping[Source, Explanation],
) -> dict[Source, Finding]:
    """Returns the first finding of each mistake. `replay` learns the repeats."""
    merged = merge_repeats(measurement, findings, explanations)
    for source, repeats in merged.items():
        replay.followers[source] += repeats
    return {source: findings[source] for source in merged}


def merge_repeats(
    measurement: Measurement,
    findings: Mapping[Source, Finding],
    explanations: Mapping[Source, Explanation],
) -> dict[Source, list[Source]]:
    """Folds later faults into the first with the same mistake, and returns each one's repeats.

    `findings` are in execution order.
    """
    # The model's own outputs come after the backward pass in the graph.
    findings = dict(sorted(findings.items(), key=lambda pair: pair[1].direction == "backward"))
    repeats: dict[Source, list[Source]] = {}
    firsts: dict[object, Source] = {}
    causes = _consequences(measurement, [source for source in findings if findings[source].fault])
    for source, finding in findings.items():
        keys = _keys(finding, explanations[source]) if finding.fault else []
        first = next((firsts[key] for key in keys if key in firsts), None)
        if cause := causes.get(source):
            first = next((own for own in repeats if cause in repeats[own]), cause)
        if first is None:
            repeats[source] = []
            firsts |= {key: source for key in (*keys, *_place(finding)) if key not in firsts}
        else:
            repeats[first].append(source)
            findings[first].share += finding.share
            findings[first].repeats += [] if cause else [Repeat(finding.site, finding.module)]
    return repeats


def _consequences(measurement: Measurement, faults: Sequence[Source]) -> dict[Source, Source]:
    """Finds the faults of the backward pass that follow from an earlier one, each with that one.

    The backward of a wrong operator is wrong with it. And once the ranks hold different gradients,
    their parts of any later one make no whole.
    """
    graph, parts = measurement.graph, measurement.trace.counterparts
    wrong: dict[str, Source] = {}
    parted: dict[str, Source] = {}
    causes = {}
    for source in (source for source in faults if source.checks):
        subgraph = source.checks[0].subgraph
        end = subgraph.end
        if not end.is_backward:
            wrong |= {op.name: source for op in subgraph.calls}
            if any(name in parts and parts[name].first_terms for name in subgraph.inputs):
                parted = dict.fromkeys(graph.ops, source) | parted
            continue
        # An alias only holds the gradient of an operator's result, which later ones have made.
        origins = (op.forward for op in subgraph.calls if traits.short_name(op) != "alias")
        if cause := parted.get(end.name) or next(filter(None, map(wrong.get, origins)), None):
            causes[source] = cause
        elif end.name in parts and parts[end.name].rank_means:
            later = reachable([end], lambda op: graph.users[op.name])
            parted |= {op.name: source for op in later}
    return causes


def _keys(finding: Finding, why: Explanation) -> list[object]:
    """A fault without an explanation, which may be too small for one, goes by its place alone."""
    if why.mistake is None:
        return _place(finding)
    if finding.cause == "reduction":
        # One setting of a parallel wrapper reaches all parameters.
        return [why.mistake]
    lines = [*(finding.other.lines[:1] if finding.other else ()), *finding.lines[:1]]
    places = [*lines, re.sub(r"\d+", "", finding.module)]
    number = why.number and f"{why.number:.2g}"
    keys: list[object] = [(why.mistake, number, why.other_operators, place) for place in places]
    # Two lines of code are wrong in one way, but the weights that they read need not be.
    return keys + [(finding.cause, finding.direction, *lines)] * (
        finding.cause != "weights" and len(lines) == 2
    )


def _place(finding: Finding) -> list[object]:
    module = re.sub(r"\d+", "", finding.module)
    return [(module, finding.direction, *finding.lines[:1])] if finding.fault else []
