"""Runs a site's counterpart without its roundings, which would hide a mistake among them."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from numgap.ir.graph import Op
from numgap.ir.raw_trace import Counterpart, RawValue
from numgap.matching.by_value.walk import Walk
from numgap.numerics.metrics import rms

# Coarse rounding lets an operator be matched a step or two before its own tensor.
_SURE, _MOST_LATER_STEPS = 0.05, 2


def unrounded_error(walk: Walk, site: Iterable[Op], part: Counterpart) -> float:
    """Returns how far that run is from the site's result, as a part of it. NaN if it is unknown."""
    ops = sorted(site, key=lambda op: walk.graph.position[op.name])
    match = walk.matches.get(ops[-1].name)
    if match is None or not _start_alike(walk, ops, part):
        return math.nan
    values = ChainMap({}, walk.values)
    for op in (op for op in ops if op.name not in walk.fixed):
        values[op.name] = walk.compute(op, values)
    if not isinstance(own := values[ops[-1].name], Tensor) or not own.is_floating_point():
        return math.nan
    theirs = (replace(match, value=replace(match.value, tensor=x)) for x in _ends(walk, part))
    errors = (rms(own - each.read(own)) / (rms(own) or math.nan) for each in theirs)
    return min(errors, default=math.nan)


def _start_alike(walk: Walk, ops: list[Op], part: Counterpart) -> bool:
    """Returns whether both sides begin from the same tensors, and those are surely matched."""
    starts = [walk.matches[name] for op in ops for name in op.inputs if name in walk.matches]
    is_same = {match.value.original for match in starts} == {x.original for x in part.starts}
    return is_same and all(match.distance <= _SURE for match in starts)


def _ends(walk: Walk, part: Counterpart) -> Iterator[Tensor]:
    """Yields the counterpart's result, and those of the next steps that keep its shape."""
    results: dict[RawValue, Tensor] = {}
    if not all(_run(step, results) for step in part.steps if not step.is_constant):
        return
    step = part.steps[-1]
    yield (result := results[step])
    for _ in range(_MOST_LATER_STEPS):
        readers = walk.candidates.readers[step.original]
        fitting = (x for x in readers if x.tensor is not None and x.tensor.shape == result.shape)
        if (later := next((x for x in fitting if _run(x, results)), None)) is None:
            return
        yield results[step := later]


def _run(step: RawValue, results: dict[RawValue, Tensor]) -> bool:
    function: Callable[..., Tensor] | None = Tensor.clone if step.only_rounds else step.in_float
    if function is None:
        return False
    try:
        results[step] = function(*(results.get(x, x.tensor) for x in step.inputs))
    except (AttributeError, TypeError, RuntimeError):
        # Such as an integer operand, whose values were not kept.
        return False
    return True
