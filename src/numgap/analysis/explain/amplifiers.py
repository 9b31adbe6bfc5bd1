"""Finds the later step that makes a small rounding error matter: a cancellation or a choice."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from torch import Tensor

from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.attribute.replay import Replay
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.numerics.closeness import is_discrete
from numgap.numerics.metrics import identical, rms

_CANCELS_FROM, _MOST_TRIED = 16, 3
_ELEMENTS_SEEN = 1021


class Amplifiers:
    def __init__(self, measurement: Measurement, replay: Replay, error: OutputError) -> None:
        self._measurement, self._replay, self._error = measurement, replay, error

    def explain(self, index: int, source: Source) -> str | None:
        """Returns a sentence if most of the source's effect passes through such a step."""
        tried = list(itertools.islice(self._after(source), _MOST_TRIED))
        try:
            whole = self._error.fraction(self._replay.alone(index)) if tried else 0.0
            for op in tried if whole else ():
                if abs(self._error.fraction(self._replay.alone(index, op))) < abs(whole) / 2:
                    return self._suspects[op]
        except (RuntimeError, IndexError):
            pass  # Other choices may give tensors of sizes that the replay cannot take.
        return None

    def _after(self, source: Source) -> Iterator[Op]:
        reached = {op.name for op in (*source.qdqs, *(c.subgraph.end for c in source.checks))}
        own = set(reached)
        for op in self._measurement.graph.ops.values() if self._suspects else ():
            if not op.is_size and not reached.isdisjoint(op.inputs):
                reached.add(op.name)
                if op in self._suspects and op.name not in own:
                    yield op

    @functools.cached_property
    def _suspects(self) -> dict[Op, str]:
        calls = (op for op in self._measurement.graph.with_role(Role.CALL) if not op.is_constant)
        described = {op: self._cancellation(op) or self._changed_choice(op) for op in calls}
        return {op: text for op, text in described.items() if text}

    def _cancellation(self, op: Op) -> str | None:
        values = self._measurement.reference[0]
        result = values[op.name]
        if not (traits.can_cancel(op) and result.is_floating_point() and result.any()):
            return None
        operands = (values[name] for name in op.inputs if isinstance(values[name], Tensor))
        ratio = max((_size_ratio(operand, result) for operand in operands), default=0.0)
        if not ratio >= _CANCELS_FROM:
            return None
        return (
            f"The {_named(op)} then cancels: its result is {ratio:,.0f} times smaller than its "
            "operands, so their error weighs that much more."
        )

    def _changed_choice(self, op: Op) -> str | None:
        measurement = self._measurement
        maker = measurement.graph.ops[op.inputs[0]] if op.operator.op == "getitem" else op
        if not traits.chooses(maker):
            return None
        pairs = [
            (a[op.name], b[op.name])
            for a, b in zip(measurement.reference, measurement.actual, strict=True)
        ]
        if not all(
            isinstance(a, Tensor) and is_discrete(a) and a.shape == b.shape for a, b in pairs
        ):
            return None
        if all(identical(a, b) for a, b in pairs):
            return None
        changed, count = (
            sum(int((a != b).sum()) for a, b in pairs),
            sum(a.numel() for a, _ in pairs),
        )
        kind = "top-k choices" if traits.short_name(maker) == "topk" else "choices"
        return f"The {_named(maker)} then changes {changed:,} of its {count:,} {kind}."


def _size_ratio(operand: Tensor, result: Tensor) -> float:
    """Takes the whole tensor or a typical element, since a few large results can hide the rest."""
    ratio = rms(operand) / rms(result)
    if operand.shape != result.shape or not operand.is_floating_point():
        return ratio
    step = max(result.numel() // _ELEMENTS_SEEN, 1)
    each = (operand.flatten()[::step] / result.flatten()[::step]).abs().nan_to_num(0, 0)
    return max(ratio, each.median().item())


def _named(op: Op) -> str:
    line = op.operator.source
    return traits.short_name(op) + (f" at {line.file}:{line.line}" if line else "")
