"""Finds the cause of a fault in a second implementation."""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses import arguments, channels, layout
from numgap.analysis.explain.hypotheses.simulation import (
    CLOSE_FIT,
    ChangedSite,
    FaultSimulator,
    Guesses,
)
from numgap.analysis.explain.ports import attention, formulas, weights
from numgap.analysis.measurement import Measurement
from numgap.ir import traits
from numgap.ir.raw_trace import Counterpart

_Hypothesis = Callable[[FaultSimulator], Guesses]
# The more a hypothesis can be fitted, the later it comes.
_HYPOTHESES: tuple[_Hypothesis, ...] = (
    attention.other_mask,
    formulas.other_activation,
    formulas.swapped_inputs,
    formulas.dropped_addend,
    arguments.skipped,
    arguments.other_choices,
    channels.saturated_products,
    attention.other_heads,
    attention.other_pairs,
    formulas.other_positions,
    formulas.other_norm,
    formulas.other_padding,
    arguments.shifted_padding,
    formulas.other_gates,
    weights.rearranged,
    weights.exchanged,
    arguments.other_numbers,
    attention.other_base,
    attention.other_scale,
    formulas.other_gain,
    formulas.whole_activation,
    formulas.added_activation,
    weights.replaced,
    weights.permuted_rows,
    layout.misplaced,
    weights.other_channels,
)
# Two of these may lie in one site, as they do in fused attention.
_COMBINED = (
    attention.other_mask,
    attention.other_heads,
    attention.other_pairs,
    formulas.swapped_inputs,
    formulas.other_activation,
    weights.rearranged,
)
_MOST_PAIRS, _MOST_FAILURES, _LONG = 200, 3, 12
# In a low-precision format the tolerance is wide, and several hypotheses are within it.
_FITTING = 0.5

_Line = tuple[object, ...]
_known = weakref.WeakKeyDictionary[Measurement, dict[_Line, _Hypothesis]]()
"""What explained the same operators in an earlier layer."""
_failures = weakref.WeakKeyDictionary[Measurement, Counter[_Line]]()


def explain_difference(site: FaultSimulator) -> Explanation:
    if len(site.computing) > _LONG and (unloaded := weights.unrelated(site)):
        return unloaded
    known = known_mistake(site) or _closest_pair(site) or weights.missing(site)
    return known or weights.unrelated(site) or _unplaced(site)


def known_mistake(site: FaultSimulator) -> Explanation | None:
    line = tuple((op.operator.op, op.operator.source) for op in site.computing)
    known = _known.setdefault(site.measurement, {})
    if (failures := _failures.setdefault(site.measurement, Counter()))[line] >= _MOST_FAILURES:
        return None
    best, least, own = None, math.inf, site.miss(lambda: site.expected)
    fitting, close = min(_FITTING, own / 3), min(CLOSE_FIT, own / 8)
    for hypothesis in dict.fromkeys([known.get(line, _HYPOTHESES[0]), *_HYPOTHESES]):
        for explanation, guess in hypothesis(site):
            if (miss := site.miss(guess)) < min(least / 1.5, fitting) and site.reproduces(guess):
                mistake = (hypothesis.__name__, *(explanation.mistake or ()))
                best = dataclasses.replace(explanation, mistake=mistake)
                least, known[line] = miss, hypothesis
            if least <= close:
                assert best is not None
                return best
    # Every hypothesis runs the whole site, which is costly for a long one in every layer.
    failures[line] += best is None and len(site.computing) > _LONG
    return best


def _closest_pair(site: FaultSimulator) -> Explanation | None:
    misses = ((site.miss(guess), explanation) for explanation, guess in _two(site))
    miss, explanation = min(misses, key=lambda pair: pair[0], default=(math.inf, None))
    return explanation if miss < _FITTING else None


def _two(site: FaultSimulator) -> Guesses:
    kinds = [
        [(why, g) for why, g in kind(site) if isinstance(g, ChangedSite)] for kind in _COMBINED
    ]
    pairs = (pair for a, b in itertools.combinations(kinds, 2) for pair in itertools.product(a, b))
    for (first, one), (second, other) in itertools.islice(pairs, _MOST_PAIRS):
        if both := one.joined(other):
            yield dataclasses.replace(first, text=f"{first.text} {second.text}"), both


def _unplaced(site: FaultSimulator) -> Explanation:
    assert site.other is not None
    names = list(dict.fromkeys(map(traits.short_name, site.computing)))
    end, graph = site.other.steps[-1], site.measurement.graph
    is_layer = any(map(traits.is_product, site.computing))
    theirs = list(dict.fromkeys(s.op for s in site.other.computing if not traits.selects(s.op)))
    if (
        len(site.computing) == len(theirs) == 1
        and theirs != names
        and end.source
        and end.op
        and not is_layer
    ):
        return Explanation("kernel", f"The other side has {theirs[0]} in place of {names[0]}.")
    if len(site.computing) <= 1:
        text = f"The other side does not compute the {''.join(names) or 'result'} of its inputs"
        return Explanation("unknown", f"{text}, and no known mistake gives its tensor.")
    observed = [name for name in site.subgraph.inputs if name in site.measurement.observed]
    last = max(observed, key=graph.position.__getitem__, default=None)
    start = "the inputs"
    if last is not None and graph.ops[last].inputs:
        start = formulas.called(graph, graph.ops[last]) + _there(
            site.measurement.trace.counterparts.get(last)
        )
    stop = site.computing[-1]
    text = (
        f"The two sides part between {start} and "
        f"{formulas.called(graph, stop)}{_there(site.other)}. "
        f"None of the {len(site.computing)} operators there could be matched."
    )
    layers = list(filter(traits.has_weights, site.computing))
    return Explanation("unknown", text, culprit=layers[0] if len(layers) == 1 else stop)


def _there(part: Counterpart | None) -> str:
    """The other side's own name for a tensor. The names in a trace of its code say nothing."""
    end = part.steps[-1] if part else None
    is_traced = end is not None and (end.source or end.is_joined)
    return f" ({end.name} there)" if end and not is_traced else ""
