"""Makes one finding of a mistake that many layers repeat."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping

from numgap.analysis.attribute.replay import Replay
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.sources import Source
from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.results.comparison import Finding, Repeat


def without_repeats(
    replay: Replay, findings: Mapping[Source, Finding], explanations: Mapping[Source, Explanation]
) -> dict[Source, Finding]:
    """Returns the first finding of each mistake. `replay` learns the repeats."""
    merged = merge_repeats(findings, explanations)
    for source, repeats in merged.items():
        replay.followers[source] += repeats
    return {source: findings[source] for source in merged}


def merge_repeats(
    findings: Mapping[Source, Finding], explanations: Mapping[Source, Explanation]
) -> dict[Source, list[Source]]:
    """Folds later faults into the first with the same mistake, and returns each one's repeats.

    `findings` are in execution order.
    """
    repeats: dict[Source, list[Source]] = {}
    firsts: dict[object, Source] = {}
    wrong: dict[str, Source] = {}
    for source, finding in findings.items():
        ops = [op for check in source.checks for op in check.subgraph.ops] if finding.fault else []
        if finding.direction == "forward":
            wrong |= {op.name: source for op in ops if op.role is Role.CALL}
        elif cause := next((wrong[op.forward] for op in ops if _derives(op, wrong)), None):
            # The backward of a wrong operator is wrong with it.
            first = next((own for own in repeats if cause in repeats[own]), cause)
            repeats[first].append(source)
            findings[first].share += finding.share
            continue
        keys = _keys(finding, explanations[source]) if finding.fault else []
        known = next((firsts[key] for key in keys if key in firsts), None)
        if known is None:
            repeats[source] = []
            firsts |= {key: source for key in (*keys, *_place(finding)) if key not in firsts}
        else:
            repeats[known].append(source)
            findings[known].share += finding.share
            findings[known].repeats.append(Repeat(finding.site, finding.module))
    return repeats


def _derives(op: Op, forward: Container[str]) -> bool:
    """An alias only holds the gradient of an operator's result, which later ones have made."""
    return op.forward in forward and op.role is Role.CALL and traits.short_name(op) != "alias"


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
