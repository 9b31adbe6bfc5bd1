"""Finds the cause of a fault in the backward pass."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Iterator

import torch
from torch import Tensor

from numgap import op_traits
from numgap.analysis.derivatives.reference import Derivative
from numgap.analysis.detect.low_precision import with_rounded_steps
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses.simulation import REFUSALS, FaultSimulator
from numgap.frontend.backward.functions import last_line_of_backward
from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.ir.raw_trace import Counterpart
from numgap.numerics.float_formats import LOW_PRECISION, fits, format_name
from numgap.numerics.metrics import all_finite, difference, measure, rms
from numgap.results.comparison import Cause
from numgap.traversal import reachable

_MOST_TRIED = 24
_FITS = 0.03


def explain_gradient(site: FaultSimulator) -> Explanation | None:
    """Returns None where the hypotheses of the forward pass may do better."""
    if op := next((o for o in site.subgraph.calls if isinstance(o.function, Derivative)), None):
        return _custom_backward(site, op)
    known = _unreduced(site) or _rescaled(site) or _narrower(site)
    return known or (_elsewhere(site) if site.other else None)


def _custom_backward(site: FaultSimulator, op: Op) -> Explanation:
    assert isinstance(op.function, Derivative)
    call, position = op.function.call, op.function.position
    name, right, seen = call.argument_name(position), site.expected, site.seen
    factor = _factor(right, seen)
    if position in call.returned_none:
        what = f"returns None for {name}, on which its forward depends"
    elif not all_finite(seen):
        what = f"returns NaN or infinity for {name}, where the derivative is finite"
    elif not seen.any():
        what = f"returns zeros for {name}, on which its forward depends"
    elif not right.any():
        what = f"returns a gradient for {name}, where the derivative is zero"
    elif other := next(_meant_for(site, op), None):
        what = f"returns for {name} the gradient that belongs to {other}"
    elif _is_near(right * factor, seen, right):
        what = f"returns {factor:.4g} times the derivative for {name}"
    elif any(_is_near(site.actual[g], seen, right) for g in filter(None, call.incoming)):
        what = f"passes its incoming gradient on to {name} unchanged"
    elif right.dim() > 1 and _is_near(right.mT, seen, right):
        what = f"returns the derivative for {name} transposed"
    else:
        what = f"does not return the derivative of its forward for {name}: {_distance(site)}"
    text = f"The backward of {call.name} {what}."
    if op.function.forward is None:
        text += " That was measured by finite differences"
        text += (
            ", in a few directions, so the error may be larger." if op.function.is_partial else "."
        )
    lines = tuple(filter(None, [last_line_of_backward(call.kind), call.place.source]))
    return Explanation("gradient", text, culprit=op, lines=lines, mistake=(call.name, name))


def _meant_for(site: FaultSimulator, op: Op) -> Iterator[str]:
    """Yields the Function's other arguments whose derivative the backward returned here."""
    assert isinstance(op.function, Derivative)
    call, expected = op.function.call, site.measurement.expected[site.call]
    for position, name in call.results.items():
        if (
            name != op.name
            and name in expected
            and _is_near(expected[name], site.seen, site.expected)
        ):
            yield call.argument_name(position)


def _distance(site: FaultSimulator) -> str:
    right, seen = site.expected, site.seen
    figures = measure([(right, seen)])
    wrong = int((difference(right, seen).abs() > 1e-3 * rms(right)).sum())
    few = (
        f", in {wrong:,} of its {seen.numel():,} values" if 0 < wrong <= 0.75 * seen.numel() else ""
    )
    error = 10 ** (-figures.snr_db / 20)
    return f"it is off by {100 * error:.3g}%{few}, and the cosine is {figures.cosine:.4f}"


def _factor(part: Tensor, whole: Tensor) -> float:
    """The multiple of `part` that is nearest to `whole`."""
    size = part.double().square().sum().item()
    return (part.double() * whole).sum().item() / size if size else math.nan


def _is_near(guess: Tensor, seen: Tensor, right: Tensor) -> bool:
    if guess.shape != seen.shape:
        return False
    return rms(difference(guess, seen)) < _FITS * min(rms(difference(right, seen)), rms(seen))


def _scaled_path(site: FaultSimulator, seen: Tensor) -> tuple[Op, float] | None:
    """Finds the operator whose result, times some factor, gives this tensor.

    A gradient is the sum of what each reader sends back, and is linear in each of those.
    """
    ops = site.measurement.graph.ops
    given = [ops[name] for name in site.subgraph.inputs]
    own = [op for op in (*given, *site.subgraph.calls) if op.is_backward]
    found = []
    for op in [op for op in own if _is_float(site.values[op.name])][::-1][:_MOST_TRIED]:
        try:
            rest = site.guess_value(op, torch.zeros_like(site.values[op.name]))()
        except REFUSALS:
            continue
        part = site.expected - rest
        for factor in (0.0, _factor(part, seen - rest)):
            if site.tolerance.excess(rest + factor * part, seen) <= max(1.0, abs(factor)):
                found.append((op, factor))
                break
    if not found:
        return None
    makers = [
        (ops[op.inputs[0]] if traits.short_name(op) == "getitem" else op, x) for op, x in found
    ]
    if made := next((p for p in makers if traits.computes(p[0]) and p[0] not in given), None):
        return made
    # A sum's backward has no operator: it passes on the gradient of its result.
    op, factor = found[-1]
    return ops.get(op.forward, op) if op in given else found[0][0], factor


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _unreduced(site: FaultSimulator) -> Explanation | None:
    """Explains a gradient that differs between ranks which should agree."""
    part = site.measurement.trace.counterparts.get(site.subgraph.end.name)
    if part is None or (mean := part.rank_means.get(site.call)) is None:
        return None
    text, culprit = f"The ranks hold different gradients {_of(site)}", None
    if site.tolerance.excess(site.expected, mean) <= 1:
        text += ", and their mean is the right one: it is never averaged over them."
    elif (path := _scaled_path(site, mean)) and _is_count(1 / (path[1] or math.nan), site):
        text += ", and their sum is the right one: an all-reduce is missing."
        culprit = path[0]
    else:
        text += ", and neither their sum nor their mean is the right one."
    return Explanation("reduction", text, culprit=culprit, mistake=("unreduced", text[-20:]))


def explain_partial_sum(site: FaultSimulator) -> Explanation | None:
    """Explains a forward result for which each rank took its own term, or its own rows."""
    graph, parts = site.measurement.graph, site.measurement.trace.counterparts
    for op in (graph.ops[name] for name in site.subgraph.inputs if name in parts):
        term = parts[op.name].first_terms.get(site.call)
        if term is not None and site.miss(site.guess_value(op, term)) <= 1:
            text = "Each rank goes on with its own term of this result: an all-reduce is missing."
            return Explanation("reduction", text, culprit=op, mistake=("partial",))
    ranks = site.measurement.trace.ranks
    for op in (op for op in site.computing if traits.short_name(op) in op_traits.BATCH_NORMS):
        for count in (count for count in range(2, ranks + 1) if ranks % count == 0):
            if site.miss(site.guess(op, functools.partial(_by_parts, op, count))) <= 1:
                text = (
                    "Each rank normalizes by the statistics of its own rows, and the model by "
                    "those of the whole batch. SyncBatchNorm reduces them over the ranks."
                )
                return Explanation("reduction", text, culprit=op, mistake=("statistics",))
    return None


def _by_parts(op: Op, count: int, values: Values) -> tuple[Tensor, ...]:
    name = op.inputs[0]
    parts = [op.apply(ChainMap({name: rows}, values)) for rows in values[name].chunk(count)]
    return torch.cat([own[0] for own in parts]), *parts[0][1:]


def _is_count(factor: float, site: FaultSimulator) -> bool:
    """Whether it is the size of a group of the ranks."""
    ranks = site.measurement.trace.ranks
    return any(math.isclose(factor, n, rel_tol=0.02) for n in range(2, ranks + 1) if ranks % n == 0)


def _rescaled(site: FaultSimulator) -> Explanation | None:
    if not site.subgraph.calls or (path := _scaled_path(site, site.seen)) is None:
        return None
    op, factor = path
    graph, end = site.measurement.graph, site.subgraph.end
    origin = graph.ops.get(op.forward) if traits.short_name(op) != "alias" else None
    origin = origin if op.is_backward else op
    through = f"through this {traits.short_name(origin)}" if origin else "here"
    subject = f"the gradient of {end.attribute}" if end.attribute else f"the gradient {through}"
    is_whole = _is_near(site.expected * factor, site.seen, site.expected) or not site.seen.any()
    subject = subject if is_whole else f"the gradient {through}"
    if factor == 0:
        text = f"{site.actor} loses {subject}."
        part = site.measurement.trace.counterparts.get(end.name)
        if part and end.attribute and part.steps[-1].stops_gradient:
            text += " That parameter is frozen there."
        elif part and any(step.stops_gradient for step in part.steps):
            text += " It detaches the tensor, or computes without gradients."
            is_untracked = part.steps[-1].is_untracked and end.forward in graph.ops
            op = graph.ops[end.forward] if is_untracked else op
        elif end.attribute and is_whole and site.measurement.trace.ranks > 1:
            text += " Look for a reduction that is switched off, or else for a detach()."
            return Explanation("reduction", text, culprit=op, mistake=("lost",))
        elif end.attribute and site.other and not is_whole:
            text += " Look for weights that the model ties, and the other side does not."
        return Explanation("gradient", text, culprit=op, mistake=("lost",))
    text = f"{site.actor} makes {subject} {factor:.4g} times as large."
    is_more, is_less = _is_count(factor, site), _is_count(1 / factor, site)
    if is_more:
        text += " It is summed over the ranks once too often, or summed where a mean is due."
    elif is_less:
        text += " It is divided by the number of ranks once too often, or is a mean for a sum."
    cause: Cause = "reduction" if is_more or is_less else "gradient"
    return Explanation(cause, text, culprit=op, mistake=("scaled", f"{factor:.2g}"))


def _narrower(site: FaultSimulator) -> Explanation | None:
    """Explains a backward operator that runs in half precision, unlike eager mode's."""
    measurement, subgraph = site.measurement, site.subgraph
    if site.other or measurement.format_of(subgraph.ops):
        return None
    error = rms(difference(site.expected, site.seen))
    for dtype in LOW_PRECISION[::-1]:
        guess = with_rounded_steps(measurement, subgraph, site.call, dtype)
        is_alike = error < 3 * rms(difference(site.expected, guess))
        if rms(difference(guess, site.seen)) < error / 3 or (
            is_alike and fits(site.seen, dtype).all()
        ):
            op = next(filter(traits.is_product, site.computing), None)
            text = (
                f"{site.actor} runs this backward in {format_name(dtype)}, and eager mode in "
                "float32. Under autocast, torch.compile traces the whole backward pass with "
                "autocast on. Set torch._functorch.config.backward_pass_autocast to 'off'."
            )
            return Explanation("conversion", text, culprit=op, mistake=("narrower",))
    return None


def _elsewhere(site: FaultSimulator) -> Explanation:
    """The forward passes agree here, so one side has a rule of its own for the gradient."""
    graph, end = site.measurement.graph, site.subgraph.end

    def readers(op: Op) -> list[Op]:
        has_gradient = op.name != end.forward and op.name in with_gradient
        return [] if has_gradient else [u for u in graph.users[op.name] if not u.is_backward]

    observed = (graph.ops[name] for name in site.measurement.observed)
    with_gradient = {op.forward for op in observed if op.is_backward}
    later = reachable([graph.ops[end.forward]], readers) if end.forward in graph.ops else ()
    # Autograd also detaches what it saves, but only the backward pass reads that.
    if stop := next((op for op in later if op.stops_gradient and readers(op)), None):
        text = "The model stops the gradient here, and the other side lets it pass."
        return Explanation("gradient", text, culprit=stop, mistake=("passes",))
    if not site.expected.any():
        text = f"The other side has a gradient {_of(site)}, and the model has none."
        return Explanation("gradient", text)
    if not all_finite(site.seen) or not all_finite(site.expected):
        side = "model's" if all_finite(site.seen) else "other side's"
        return Explanation("nonfinite", f"The {side} gradient {_of(site)} is not finite.")
    text = f"The other side has another gradient {_of(site)}: {_distance(site)}."
    rules = site.measurement.trace.counterparts.get(end.name, Counterpart(())).steps[:-1]
    if any(step.stops_gradient for step in rules):
        text += " It detaches a tensor there, or computes without gradients."
    elif rules:
        text += " It has a custom backward there."
    return Explanation("gradient", text, culprit=_most_alike(site))


def _most_alike(site: FaultSimulator) -> Op | None:
    """Of the terms of a summed gradient, returns the one that the error resembles most."""
    error = difference(site.expected, site.seen)
    sums = [op for op in site.computing if traits.short_name(op) == "add"]
    terms = [op for op in site.computing if any(op.name in each.inputs for each in sums)]

    def likeness(op: Op) -> float:
        value = site.values[op.name]
        return abs(measure([(value, error)]).cosine) if value.shape == error.shape else 0.0

    best = max(terms, key=likeness, default=None)
    others = [op for op in site.computing if op.is_backward and op not in sums]
    return best if best and likeness(best) > 0.2 else next(reversed(others), None)


def _of(site: FaultSimulator) -> str:
    end = site.subgraph.end
    return f"for {end.attribute}" if end.attribute else "for this operator's input"
