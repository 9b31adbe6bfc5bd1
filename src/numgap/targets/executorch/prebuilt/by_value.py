"""Ties a file's tensors to the reference graph's operators, by data flow and by value.

An operator is tied to a tensor that the file computes from its tied inputs and that holds its
result. Where a fault leaves no such tensor, one is tied only if a later operator, run on it, gives
a tensor that the file computes from it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numgap.ir.graph import Op, ReferenceGraph, Role, Values, rounded
from numgap.ir.store import keep
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.numerics.qparams import QParams
from numgap.targets.executorch.prebuilt.buffers import tie_buffers
from numgap.targets.executorch.prebuilt.distance import Expected, are_real_tensors
from numgap.targets.executorch.prebuilt.steps import PteListing, PteSlot, PteStep
from numgap.targets.executorch.prebuilt.vocabulary import (
    CLAMPS,
    WEIGHTED,
    has_same_qparams,
    name_of,
    static_qparams,
)
from numgap.targets.executorch.probing.instrument import Probe

_EXACT, _NEAR, _COARSE, _NEAR_STEPS = 1e-6, 2e-3, 2e-2, 0.25
_MOST_COMPARED, _MOST_SUPPOSED, _MOST_SUSPECTS, _LONGEST_DOUBTED, _LONGEST_FUSION = 64, 6, 6, 32, 5


@dataclass
class ValueMatches:
    """By the names of the reference graph's operators."""

    slots: dict[str, PteSlot] = field(default_factory=dict)
    probes: dict[str, Probe] = field(default_factory=dict)
    range_dims: dict[str, int] = field(default_factory=dict)
    merged: set[str] = field(default_factory=set)
    """Tied operators whose site takes in others that compute something."""


class _Permuted(NamedTuple):
    """A slot's tensors in one order of their dimensions."""

    slot: PteSlot
    probe: Probe
    tensors: list[Tensor]


@torch.no_grad()
def tie(
    graph: ReferenceGraph,
    listing: PteListing,
    samples: Sequence[Sequence[Any]],
    seen: Mapping[PteSlot, list[Tensor]],
) -> ValueMatches:
    """`seen` has what each slot's probe gave in each call."""
    walk = _Walk(graph, listing, graph.run(samples, rounded), seen)
    for op in graph.ops.values():
        walk.visit(op)
    return walk.ties


class _Walk:
    def __init__(
        self,
        graph: ReferenceGraph,
        listing: PteListing,
        calls: list[Values],
        seen: Mapping[PteSlot, list[Tensor]],
    ) -> None:
        self._graph, self._listing, self._calls, self._seen = graph, listing, calls, seen
        self.ties = ValueMatches()
        self._taken: set[PteSlot] = set()
        self._order = {slot: index for index, slot in enumerate(listing.slots)}
        self._idle: set[str] = set()
        """Operators whose result has the same elements as an input, or tells nothing."""
        placed = tie_buffers(graph, listing.buffers, calls, seen)
        inputs = zip(graph.with_role(Role.INPUT), listing.inputs, strict=True)
        placed |= {op.name: slot for op, slot in inputs if slot}
        self._settled = {
            name: _Permuted(slot, slot.probe, seen[slot])
            for name, slot in placed.items()
            if slot.probe and slot in seen
        }
        outputs = zip(graph.with_role(Role.OUTPUT)[::-1], listing.outputs[::-1], strict=False)
        self._returned = {op.inputs[0]: slot for op, slot in outputs if slot and op.inputs}

    def visit(self, op: Op) -> None:
        if op.name in self._settled:
            self._tie(op, self._settled[op.name])
            return
        if op.role not in (Role.CALL, Role.QDQ) or self._is_weight(op):
            return
        if op.qdq and op.qdq.is_dynamic:
            self._find_range(op)
        results = self._results(op, self._calls)
        # If PyTorch cannot go on from the file's tensors, its own have to do.
        for values, result in zip(self._calls, results or (), strict=False):
            values[op.name] = keep(result)
        expected = results and self._expected(op, self._calls)
        if not expected or op.name in self.ties.range_dims:
            self._idle.add(op.name)
            if results and op.role is Role.CALL and are_real_tensors(results):
                self._tie_namesake(op, Expected(results))
            return
        untied, start = self._span(op)
        if reading := self._match(op, expected, self._downstream(start)):
            if not self._is_fused_on(op, expected, reading):
                self._tie(op, reading)
        elif not self._suppose(op, untied):
            self._tie_returned(op, expected)

    def _is_weight(self, op: Op) -> bool:
        return op.is_constant and (op.role is Role.QDQ or "quantize" in op.operator.op)

    def _results(self, op: Op, calls: Sequence[Values]) -> list[Any] | None:
        try:
            return [self._rounded(op, op.apply(values)) for values in calls]
        except (RuntimeError, IndexError, ValueError):
            return None

    def _rounded(self, op: Op, result: Any) -> Any:
        if op.name in self.ties.range_dims and result.numel():
            qparams = QParams.from_min_max(result, self.ties.range_dims[op.name], -128, 127)
            return qparams.dequantize(qparams.quantize(result))
        return op.qdq.apply(result) if op.qdq else result

    def _expected(self, op: Op, calls: Sequence[Values]) -> Expected | None:
        """None if the result could not tell this operator's tensor from another."""
        results = [values[op.name] for values in calls]
        if not are_real_tensors(results):
            return None
        qparams = static_qparams(op)
        expected = Expected(results, qparams and qparams[0])
        # A rounding's grid tells its tensor from others.
        for name in () if qparams else op.inputs:
            given = [values[name] for values in calls]
            if are_real_tensors(given) and expected.distance(given) == 0:
                return None
        return expected if expected.is_telling else None

    def _span(self, op: Op) -> tuple[list[Op], PteSlot | None]:
        """The untied operators that lead to it, in order, and the last tensor that they read."""
        untied: dict[str, Op] = {}
        pending, sources = [op], []
        while pending:
            current = pending.pop()
            for name in () if current.is_size else current.inputs:
                source = self._graph.ops[name]
                if name in self.ties.slots:
                    sources.append(self.ties.slots[name])
                elif name not in untied and source.inputs and not self._is_weight(source):
                    untied[name] = source
                    pending.append(source)
        start = max(sources, key=lambda s: (s.varies, self._order.get(s, 0)), default=None)
        return sorted(untied.values(), key=lambda op: self._graph.position[op.name]), start

    def _downstream(
        self, start: PteSlot | None, most_weighted: float = math.inf
    ) -> Iterator[PteSlot]:
        if start is None or not start.varies:
            return (slot for slot in self._listing.slots if slot.step and not slot.is_fed)
        passed: dict[PteSlot, int] = {}

        def passes(step: PteStep) -> bool:
            count = max(passed.get(slot, 0) for slot in step.inputs) + (step.name in WEIGHTED)
            passed.update(dict.fromkeys(step.outputs, count))
            return count <= most_weighted

        # The file may round or reorder one tensor anew for each reader.
        return start.top.below() if most_weighted == math.inf else start.top.below(passes)

    def _readings(
        self, op: Op, expected: Expected, slots: Iterator[PteSlot]
    ) -> Iterator[_Permuted]:
        qparams = static_qparams(op)
        for slot in slots:
            if slot in self._taken or slot not in self._seen or not (slot.step and slot.probe):
                continue
            if qparams and slot.qparams:
                is_kind = has_same_qparams(qparams, slot.qparams)
            else:
                is_rounded = slot.qparams is not None or slot.step.name.startswith("dequantize_")
                is_kind = slot.step.is_closed or is_rounded == _rounds(op)
            if is_kind and expected.fits(self._seen[slot]):
                yield _Permuted(slot, slot.probe, self._seen[slot])

    def _match(self, op: Op, expected: Expected, slots: Iterator[PteSlot]) -> _Permuted | None:
        best, least = None, math.inf
        for reading in itertools.islice(self._readings(op, expected, slots), _MOST_COMPARED):
            distance = expected.distance(reading.tensors)
            tolerance = self._tolerance(op, reading)
            if distance > tolerance and (turned := _turned(reading)):
                reading, distance = turned, expected.distance(turned.tensors)
            if distance <= tolerance and distance < least:
                best, least = reading, distance
            if least <= _EXACT:
                break
        return best

    def _tolerance(self, op: Op, reading: _Permuted) -> float:
        top = reading.slot.top
        if static_qparams(op):
            return _NEAR_STEPS
        if top in self._taken and not _rounds(op):
            # A copy of a tensor that is tied already can only be the result of moving it.
            return 0.0
        is_coarse = top.step and (
            top.step.is_closed or any(slot.dtype == "qbint4" for slot in top.step.inputs)
        )
        return _COARSE if is_coarse or reading.tensors[0].dtype in LOW_PRECISION else _NEAR

    def _is_fused_on(self, op: Op, expected: Expected, reading: _Permuted) -> bool:
        """The tensor is rather the result of a later operator that changes little."""
        distance, step = expected.distance(reading.tensors), reading.slot.top.step
        is_clamped = bool(step and step.bounds)
        if static_qparams(op) or (distance == 0 and not is_clamped):
            return False
        calls = [dict(values) for values in self._calls]
        for _ in range(_LONGEST_FUSION):
            users = [user for user in self._graph.users[op.name] if not user.is_size]
            if len(users) != 1 or name_of(users[0]) in WEIGHTED or users[0].role is Role.OUTPUT:
                return False
            before, op = op, users[0]
            others = (self._graph.ops[name] for name in op.inputs if name != before.name)
            results = all(other.is_constant for other in others) and self._results(op, calls)
            if not results:
                return False
            for values, result in zip(calls, results, strict=True):
                values[op.name] = result
            later = Expected(results).distance(reading.tensors) if are_real_tensors(results) else 1
            if later < distance / 2:
                return True
            if is_clamped and name_of(op) in CLAMPS and later <= distance:
                # On these samples nothing is clamped, and on others it may be.
                self._settled[op.name] = reading
                return True
        return False

    def _suppose(self, op: Op, untied: list[Op]) -> bool:
        """Look for an earlier operator whose tensor is wrong, and on which this one is right."""
        if len(untied) > _LONGEST_DOUBTED:
            return False
        suspects = [o for o in untied if o.name not in self._idle or name_of(o) in CLAMPS]
        for suspect in suspects[: -_MOST_SUSPECTS - 1 : -1]:
            before, start = self._span(suspect)
            weighted = sum(
                not o.is_constant and o.name not in self._idle for o in [*before, suspect]
            )
            own = Expected([values[suspect.name] for values in self._calls])
            readings = self._readings(suspect, own, self._downstream(start, weighted))
            free = (r for r in readings if self._may_be_of(suspect, r.slot))
            for supposed in itertools.islice(free, _MOST_SUPPOSED):
                if self._confirm(op, untied[untied.index(suspect) :], supposed):
                    return True
        return False

    def _may_be_of(self, op: Op, slot: PteSlot) -> bool:
        top = slot.top
        if op.name in self._idle:
            return top not in self._taken and bool(top.step and top.step.bounds)
        # A copy of a tensor that is tied already can only be the result of moving it.
        is_moved = bool(slot.step and not slot.step.is_inserted and len(op.inputs) == 1)
        return top not in self._taken or _rounds(op) or is_moved

    def _confirm(self, op: Op, chain: list[Op], supposed: _Permuted) -> bool:
        calls = [dict(values) for values in self._calls]
        _substitute(calls, chain[0], supposed)
        for later in (*chain[1:], op):
            if later.is_constant and not chain[0].is_constant:
                continue
            if (results := self._results(later, calls)) is None:
                return False
            for values, result in zip(calls, results, strict=True):
                values[later.name] = keep(result)
        expected = self._expected(op, calls)
        found = expected and self._match(op, expected, supposed.slot.below())
        if not (expected and found):
            return False
        # The supposition must be what makes it fit, and the operator must have done something.
        distance = expected.distance(found.tensors)
        if not static_qparams(op) and expected.distance(supposed.tensors) <= 10 * distance:
            return False
        self._calls = calls
        self._tie(chain[0], supposed)
        if not self._is_fused_on(op, expected, found):
            self._tie(op, found)
        return True

    def _tie_returned(self, op: Op, expected: Expected) -> None:
        """An output is known by its position."""
        slot = self._returned.get(op.name)
        if slot is None or slot.top in self._taken or slot not in self._seen:
            return
        if slot.probe and expected.fits(self._seen[slot]):
            self._tie(op, _Permuted(slot, slot.probe, self._seen[slot]))

    def _tie_namesake(self, op: Op, expected: Expected) -> None:
        """A result that tells nothing is tied to the very next step, if that has its name."""
        untied, start = self._span(op)
        if start is None or any(o.name not in self._idle and not o.is_constant for o in untied):
            return
        for moved in (start.top, *start.top.below(lambda step: step.only_moves)):
            for step in moved.users:
                is_clamp = step.name == "Clamp" and name_of(op) in CLAMPS
                if step.only_moves or not (is_clamp or step.name.lower() == name_of(op)):
                    continue
                for reading in self._readings(op, expected, iter(step.outputs)):
                    if expected.distance(reading.tensors) == 0:
                        self._tie(op, reading)
                        return

    def _find_range(self, op: Op) -> None:
        """XNNPACK picks a dynamic range for each row, where the graph may pick one for all."""
        size = self._calls[0][op.inputs[0]].numel()
        for slot in self._downstream(self._span(op)[1]):
            is_rounding = slot.step and slot.step.name.startswith("quantize_") and not slot.qparams
            if (is_rounding or slot.range_dims is not None) and slot.size >= size:
                if slot.range_dims is not None:
                    self.ties.range_dims[op.name] = slot.range_dims
                return

    def _tie(self, op: Op, reading: _Permuted) -> None:
        self.ties.slots[op.name], self.ties.probes[op.name] = reading.slot, reading.probe
        site = (o for o in (*self._span(op)[0], op) if o.role is Role.CALL and not o.is_constant)
        if sum(o.name not in self._idle for o in site) > 1:
            self.ties.merged.add(op.name)
        self._taken |= {reading.slot, reading.slot.top}
        _substitute(self._calls, op, reading)


def _rounds(op: Op) -> bool:
    return op.role is Role.QDQ or name_of(op).startswith("dequantize_")


def _substitute(calls: Sequence[Values], op: Op, reading: _Permuted) -> None:
    for values, seen in zip(calls, reading.tensors, strict=True):
        own = values[op.name]
        if seen.numel() == own.numel():
            values[op.name] = keep(torch.empty_like(own).copy_(seen.reshape(own.shape)))


def _turned(reading: _Permuted) -> _Permuted | None:
    """The other layout that a value inside XNNPACK may have."""
    probe = reading.probe
    if not probe.is_inner or reading.tensors[0].dim() != 4:
        return None
    order = (0, 2, 3, 1) if probe.channels_last else (0, 3, 1, 2)
    turned = dataclasses.replace(probe, channels_last=not probe.channels_last)
    return _Permuted(reading.slot, turned, [tensor.permute(order) for tensor in reading.tensors])
