"""Finds a fault's cause by simulating fault hypotheses until one gives the target's tensor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable

from torch import Tensor

from numgap.analysis.detect.checks import Check
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.gradients import explain_gradient, explain_partial_sum
from numgap.analysis.explain.hypotheses import arguments, channels, layout, state
from numgap.analysis.explain.hypotheses.sensitivity import most_sensitive
from numgap.analysis.explain.hypotheses.simulation import CLOSE_FIT, FaultSimulator, Guesses
from numgap.analysis.explain.ports.faults import explain_difference
from numgap.analysis.measurement import Measurement
from numgap.ir import traits
from numgap.numerics.metrics import difference, rms

_Hypothesis = Callable[[FaultSimulator], Guesses]
_KNOWN: tuple[_Hypothesis, ...] = (
    state.stale_state,
    arguments.dropped_cast,
    arguments.skipped,
    arguments.ignored,
    channels.saturated_products,
    layout.misplaced,
)
# A correct build of a slightly different model gives these too.
_OF_ANOTHER_MODEL: tuple[_Hypothesis, ...] = (
    arguments.other_choices,
    arguments.shifted_padding,
    arguments.other_numbers,
    channels.other_range,
    channels.other_channels,
)


def is_known_fault(measurement: Measurement, check: Check) -> bool:
    site = FaultSimulator(measurement, check)
    return site.expected.shape == site.seen.shape and _first(site, _KNOWN) is not None


def explain_fault(measurement: Measurement, check: Check) -> Explanation:
    site = FaultSimulator(measurement, check)
    expected, seen = measurement.expected[site.call][check.subgraph.end.name], site.seen
    evidence: dict[str, float] = {"first_sample": site.call}
    if expected.shape != seen.shape:
        text = f"The result has the shape {list(seen.shape)}, not {list(expected.shape)}."
        return Explanation("unknown", text, evidence)
    evidence |= {"rms_error": rms(difference(expected, seen)), "noise_floor": site.tolerance.floor}
    explanation = (
        (check.subgraph.end.is_backward and explain_gradient(site))
        or explain_partial_sum(site)
        or (site.other and explain_difference(site))
        or _first(site, _KNOWN)
        or state.explain_by_state(site)
        or _closest(site, _OF_ANOTHER_MODEL)
        or _unreproduced(site)
    )
    return dataclasses.replace(explanation, evidence=evidence)


def _first(site: FaultSimulator, hypotheses: Iterable[_Hypothesis]) -> Explanation | None:
    return next((explanation for explanation, _ in _reproducing(site, hypotheses)), None)


def _closest(site: FaultSimulator, hypotheses: Iterable[_Hypothesis]) -> Explanation | None:
    """Takes the first hypothesis that fits, unless another on its operator fits far better."""
    best, least = None, math.inf
    for explanation, guess in _reproducing(site, hypotheses):
        is_rival = best is None or explanation.culprit is best.culprit
        if is_rival and (miss := site.miss(guess)) < least / 1.5:
            best, least = explanation, miss
        if least <= CLOSE_FIT:
            break
    return best


def _reproducing(site: FaultSimulator, hypotheses: Iterable[_Hypothesis]) -> Guesses:
    guesses = (pair for hypothesis in hypotheses for pair in hypothesis(site))
    return (pair for pair in guesses if site.reproduces(pair[1]))


def _unreproduced(site: FaultSimulator) -> Explanation:
    if (site.expected.isnan() & ~site.seen.isnan()).any():
        return Explanation("kernel", f"{site.actor} gives numbers where PyTorch gives NaN.")
    names, calls = " + ".join(map(traits.short_name, site.computing)), site.subgraph.calls
    if suspect := most_sensitive(site):
        text = (
            f"The result of {names} is wrong, and nothing between them could be observed. The "
            f"smallest error that explains it would be in the {traits.short_name(suspect)}."
        )
        return Explanation("fusion" if site.is_fused else "unknown", text, culprit=suspect)
    if site.is_fused and len(site.computing) > 1:
        text = f"{site.actor} fuses {names}, and its result is not theirs."
        culprit = channels.before_clamps(site)
        if culprit not in (None, site.computing[-1]):
            text += f" It keeps the bounds of the {traits.short_name(site.computing[-1])}."
        return Explanation("fusion", text, culprit=culprit)
    if site.kernel is not None:
        may_reorder = site.kernel.opaque and any(map(traits.reorders, calls))
        if (len(site.computing) == 1 and not may_reorder) or len(calls) == 1:
            name = names or traits.short_name(calls[0])
            text = f"{site.actor} does not compute the {name} of the inputs that it got."
            if any(_is_weight(site.measurement, name) for name in site.subgraph.inputs):
                text += " Its weights were not observed, so lowering may have changed them."
                return Explanation("kernel", text, {"unobserved_weights": 1.0})
            return Explanation("kernel", text)
    text = "The result is wrong, and no known mistake reproduces it."
    return Explanation("unknown", text, culprit=channels.before_clamps(site))


def _is_weight(measurement: Measurement, name: str) -> bool:
    value = measurement.actual[0][name]
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.dim() > 1 and measurement.graph.ops[name].is_constant
