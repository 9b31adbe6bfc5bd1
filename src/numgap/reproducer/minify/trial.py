"""Runs a draft on the target, and says whether it still shows the fault.

It does only if numgap finds a fault of the same kind in it and its outputs miss the tolerance. The
first keeps rounding from passing for a fault, and the second is all that the script can see.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from numgap.ir.graph import Role, rounded, traced_outputs
from numgap.loading.model_spec import ModelSpec, as_inputs, as_samples
from numgap.pipeline.capture import AnalysedRun
from numgap.pipeline.export.check import outputs_of
from numgap.pipeline.run import examine
from numgap.reproducer.codegen import runners
from numgap.reproducer.draft import Draft
from numgap.reproducer.setup import CUSTOM, Fault, Setup
from numgap.reproducer.tolerance import (
    ScriptOutputs,
    first_wrong_call,
    float_tolerances,
    formats_shown,
    quantized_tolerance,
)
from numgap.results.comparison import Comparison, Finding
from numgap.results.reproducer import ScriptTolerance

# A cut can bring these about by itself, through the layout of an input or a buffer's first values.
_MADE_BY_CUTS = ("state", "layout", "frozen_branch")


@dataclass(frozen=True)
class Showing:
    """A draft that shows the fault."""

    draft: Draft
    setup: Setup
    tolerance: ScriptTolerance
    first_call: int
    finding: Finding
    """In the draft, so nothing in it is private."""
    simulated: bool


class DraftTrials:
    def __init__(self, fault: Fault) -> None:
        self._spec, self._target = fault.spec, fault.target
        self._whole, self._finding = fault.whole, fault.finding
        self._options = dataclasses.replace(
            fault.options, announce=lambda step: None, out=None, adds_samples=False
        )
        self._announce = fault.options.announce
        self._known: dict[object, Showing | None] = {}
        self.count = 0
        self.completed = 0
        """How many of them the target could build and run."""
        self.last_error = ""

    def shows(self, draft: Draft, setup: Setup) -> Showing | None:
        if (key := (draft.identity, setup)) not in self._known:
            self._known[key] = self._try(draft, setup)
        return self._known[key]

    def _try(self, draft: Draft, setup: Setup) -> Showing | None:
        with draft.loaded() as module:
            try:
                model, calls = module.build()
                with torch.no_grad():
                    for call in calls:
                        model(*call)
            except Exception:
                # Such as sizes that no longer fit each other. It costs no build.
                return None
            self.count += 1
            size = len(draft.operators)
            self._announce(f"Shrinking: try {self.count}, {size} operator{'s' * (size != 1)}")
            try:
                examined = self._examine(module, draft, setup)
            except Exception as error:
                # The user's own hooks may assume their whole model, and fail in any way.
                self.last_error = str(error).partition("\n")[0]
                return None
            self.completed += 1
            return self._judge(examined, module.build, draft, setup)

    def _examine(self, module: Any, draft: Draft, setup: Setup) -> AnalysedRun:
        model, calls = module.build()
        is_custom = setup.scheme == CUSTOM
        spec = ModelSpec(
            "repro",
            model,
            as_inputs(calls[0]),
            as_samples(calls),
            module.DYNAMIC_SHAPES,
            quantizer=self._spec.quantizer if is_custom else None,
            lower=self._spec.lower if setup.own_lowering else self._lowering(draft, setup),
        )
        options = dataclasses.replace(self._options, quantize=None if is_custom else setup.scheme)
        return examine(spec, self._target, options)

    def _lowering(self, draft: Draft, setup: Setup) -> Callable[..., Any] | None:
        """Returns the script's lowering, where that is not the target's."""
        if runners.stock_name(self._target) != "coreml":
            return None
        scope: dict[str, Any] = {}
        exec(runners.coreml_lowering(draft, setup, self._finding.stage), scope)
        return scope["lower"]

    def _judge(
        self, examined: AnalysedRun, build: Callable[[], Any], draft: Draft, setup: Setup
    ) -> Showing | None:
        result, first = examined.result, examined.runs[0]
        faults = [finding for finding in result.findings if finding.fault]
        by_number = {
            sample.number: (sample.reference, outputs)
            for run in examined.runs
            for sample, outputs in zip(run.samples, traced_outputs(run.trace), strict=True)
        }
        is_same = all(is_alike(found, result, self._finding, self._whole) for found in faults)
        if not faults or not is_same or len(by_number) < len(draft.calls):
            return None
        expected, actual = zip(*(by_number[n] for n in sorted(by_number)), strict=True)
        if first.program.graph.with_role(Role.QDQ):
            tolerances = [quantized_tolerance(first)]
            if not (setup.scheme and is_in_quantizer(self._finding)):
                expected = tuple(outputs_of(first.program.graph, first.samples, rounded))
        else:
            low = self._low_precision(result, setup, expected, actual)
            tolerances = list(float_tolerances(build, expected, low))
        for tolerance in tolerances:
            if (call := first_wrong_call(expected, actual, tolerance)) is not None:
                return Showing(draft, setup, tolerance, call, faults[0], result.simulated)
        return None

    def _low_precision(
        self, result: Comparison, setup: Setup, expected: ScriptOutputs, actual: ScriptOutputs
    ) -> torch.dtype | None:
        formats = _formats_of(result)
        # A closed back end need not say its format, and a draft has no healthy operator to show it.
        code = runners.stock_code(self._target)
        if setup.own_lowering or code is None or code.hides_formats:
            formats += [*_formats_of(self._whole), *formats_shown(expected, actual)]
        return max(formats, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def _formats_of(result: Comparison) -> list[torch.dtype]:
    return [getattr(torch, site.range.format) for site in result.sites if site.range]


def is_in_quantizer(finding: Finding) -> bool:
    """Returns whether the quantized model is wrong itself, so that only the float one can be
    trusted.
    """
    return finding.stage in ("exported", "quantized")


def is_alike(found: Finding, draft: Comparison, wanted: Finding, whole: Comparison) -> bool:
    """Returns whether the draft's fault, `found`, is the whole model's, and not another one."""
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
    """Returns whether the fault is that the runtime does not load a buffer's first values."""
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
