"""Runs a site's counterpart without its roundings, which would hide a mistake among them."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import Tensor

from numgap.ir.graph import Op
from numgap.ir.raw_trace import Counterpart, RawValue
from numgap.matching.by_value.walk import Walk
from numgap.numerics.metrics import rms


def unrounded_error(walk: Walk, site: Iterable[Op], part: Counterpart) -> float:
    """Returns how far that run is from the site's result, as a part of it. NaN if it is unknown."""
    ops = sorted(site, key=lambda op: walk.graph.position[op.name])
    match, theirs = walk.matches.get(ops[-1].name), _in_float(part)
    if match is None or theirs is None:
        return math.nan
    values = ChainMap({}, walk.values)
    for op in (op for op in ops if op.name not in walk.fixed):
        values[op.name] = walk.compute(op, values)
    if not isinstance(own := values[ops[-1].name], Tensor) or not own.is_floating_point():
        return math.nan
    seen = replace(match, value=replace(match.value, tensor=theirs)).read(own)
    return rms(own - seen) / (rms(own) or math.nan)


def _in_float(part: Counterpart) -> Tensor | None:
    results: dict[RawValue, Tensor] = {}
    for step in (step for step in part.steps if not step.is_constant):
        function: Callable[..., Tensor] | None = Tensor.clone if step.only_rounds else step.in_float
        if function is None:
            return None
        try:
            results[step] = function(*(results.get(x, x.tensor) for x in step.inputs))
        except (AttributeError, TypeError, RuntimeError):
            # Such as an integer operand, whose values were not kept.
            return None
    return results.get(part.steps[-1])
