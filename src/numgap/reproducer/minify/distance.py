"""Tells the fault that is being shrunk from others that a cut may run into."""

from __future__ import annotations

from numgap.results.comparison import Comparison, Finding

# A cut can bring these about by itself, through the layout of an input or a buffer's first values.
_MADE_BY_CUTS = ("state", "layout", "frozen_branch")


def is_alike(found: Finding, draft: Comparison, wanted: Finding, whole: Comparison) -> bool:
    """`found` is of the draft, and `wanted` of the whole model."""
    if "exported" in (found.stage, wanted.stage):
        return found.stage == wanted.stage and _has_like_cause(found, wanted)
    if _is_of_first_values(found) != _is_of_first_values(wanted):
        return False
    # Random values can make a NaN, and what a kernel does with one is another matter.
    if _meets_nonfinite(found, draft) and not _meets_nonfinite(wanted, whole):
        return False
    return _has_like_cause(found, wanted) and _shares_an_operator(found, wanted)


def _has_like_cause(found: Finding, wanted: Finding) -> bool:
    return found.cause not in _MADE_BY_CUTS or wanted.cause in (found.cause, "unknown")


def _is_of_first_values(finding: Finding) -> bool:
    """The runtime does not load what a buffer starts with."""
    return finding.ops == ["state_read"] and finding.evidence.get("first_sample") == 0


def _meets_nonfinite(finding: Finding, result: Comparison) -> bool:
    return any(s.local.reference_nonfinite for s in result.sites if s.name == finding.site)


def _shares_an_operator(found: Finding, wanted: Finding) -> bool:
    # A wrong write is seen wherever the buffer is read, and a cut opens a `cond`.
    if wanted.cause == "state" or "cond" in wanted.ops:
        return True
    ours, theirs = (
        {op.rstrip("_") for op in finding.ops if op.startswith("aten.")}
        for finding in (found, wanted)
    )
    return not ours or not theirs or bool(ours & theirs)
