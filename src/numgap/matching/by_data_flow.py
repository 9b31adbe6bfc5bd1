"""Matches another runtime's tensors to the reference graph's operators, by data flow and by value.

An operator is matched to a tensor that holds its result, and that the other program computes from
the operator's matched inputs. Where a fault leaves no such tensor, one is matched only if a later
operator, run on it, gives a tensor that the program computes from it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numgap.ir.graph import Op, ReferenceGraph, Role, Values, rounded
from numgap.ir.store import keep
from numgap.ir.trace import Kernel
from numgap.ir.traits import is_quantized_weight, short_name
from numgap.matching.buffers import match_buffers
from numgap.matching.distance import Expected, are_real_tensors, has_same_qparams, static_qparams
from numgap.matching.raw_graph import RawGraph, RawNode, RawTensor, nodes_to
from numgap.matching.result import Matching, chain_label
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.numerics.qparams import round_dynamically
from numgap.op_traits import CLAMPS, WEIGHTED

_EXACT, _NEAR, _COARSE, _NEAR_STEPS = 1e-6, 2e-3, 2e-2, 0.25
_MOST_COMPARED, _MOST_SUPPOSED, _MOST_SUSPECTS, _LONGEST_DOUBTED, _LONGEST_FUSION = 64, 6, 6, 32, 5


class Reading(NamedTuple):
    """A slot's tensors in one order of their dimensions, with the probe that gives that order."""

    slot: RawTensor
    probe: Any
    tensors: list[Tensor]


@torch.no_grad()
def match_by_data_flow(
    graph: ReferenceGraph,
    raw_graph: RawGraph,
    samples: Sequence[Sequence[Any]],
    seen: Mapping[RawTensor, list[Tensor]],
) -> Matching[Reading]:
    """`seen` has what each slot's probe gave in each call."""
    walk = _FlowWalk(graph, raw_graph, graph.run(samples, rounded), seen)
    for op in graph.ops.values():
        walk.visit(op)
    return walk.finished()


class _FlowWalk:
    def __init__(
        self,
        graph: ReferenceGraph,
        raw_graph: RawGraph,
        calls: list[Values],
        seen: Mapping[RawTensor, list[Tensor]],
    ) -> None:
        self._graph, self._raw_graph, self._calls, self._seen = graph, raw_graph, calls, seen
        self._matching = Matching[Reading]()
        self._slots: dict[str, RawTensor] = {}
        self._merged: set[str] = set()
        """The matched operators whose site takes in others that compute something."""
        self._taken: set[RawTensor] = set()
        self._order = {slot: index for index, slot in enumerate(raw_graph.slots)}
        self._idle: set[str] = set()
        """The operators whose result repeats an input's elements, or is uninformative."""
        placed = match_buffers(graph, raw_graph.buffers, calls, seen)
        inputs = zip(graph.with_role(Role.INPUT), raw_graph.inputs, strict=True)
        placed |= {op.name: slot for op, slot in inputs if slot}
        self._settled = {
            name: Reading(slot, slot.probe, seen[slot])
            for name, slot in placed.items()
            if slot.probe and slot in seen
        }
        outputs = zip(graph.with_role(Role.OUTPUT)[::-1], raw_graph.outputs[::-1], strict=False)
        self._returned = {op.inputs[0]: slot for op, slot in outputs if slot and op.inputs}

    def visit(self, op: Op) -> None:
        if op.name in self._settled:
            self._accept(op, self._settled[op.name])
            return
        if op.role not in (Role.CALL, Role.QDQ) or is_quantized_weight(op):
            return
        if op.qdq and op.qdq.is_dynamic:
            self._find_range(op)
        results = self._results(op, self._calls)
        # If PyTorch cannot go on from the other program's tensors, its own have to do.
        for values, result in zip(self._calls, results or (), strict=False):
            values[op.name] = keep(result)
        expected = results and self._expected(op, self._calls)
        if not expected or op.name in self._matching.range_dims:
            self._idle.add(op.name)
            if results and op.role is Role.CALL and are_real_tensors(results):
                self._accept_namesake(op, Expected(results))
            return
        unmatched, start = self._subgraph(op)
        if reading := self._match(op, expected, self._downstream(start)):
            if not self._is_fused_on(op, expected, reading):
                self._accept(op, reading)
        elif not self._suppose(op, unmatched):
            self._accept_returned(op, expected)

    def finished(self) -> Matching[Reading]:
        """Describe the kernel behind each matched tensor, and list the nodes that are left."""
        matched = set(self._slots.values())
        known = {slot.original.producer for slot in matched}
        for name, slot in self._slots.items():
            op, nodes = self._graph.ops[name], nodes_to(slot, matched - {slot})[0]
            # The parts of one decomposed operator count as matched with it.
            known.update(() if name in self._merged else nodes)
            if op.role in (Role.CALL, Role.QDQ):
                while short_name(op) == "getitem" or op.role is Role.QDQ:
                    op = self._graph.ops[op.inputs[0]]
                takes_norm = "batch_norm" in short_name(op) and op.inputs[0] not in self._slots
                self._matching.kernels[name] = _kernel(nodes, takes_norm)
        self._matching.unmatched = [
            f"{node.label} in instruction {node.instruction}: not tied to an operator, so it is "
            "checked only as part of a larger site"
            for node in dict.fromkeys(
                slot.producer for slot in self._raw_graph.slots if slot.varies
            )
            if node
            and node not in known
            and not node.only_moves
            and "choose_qparams" not in node.name
        ]
        return self._matching

    def _results(self, op: Op, calls: Sequence[Values]) -> list[Any] | None:
        try:
            return [self._rounded(op, op.apply(values)) for values in calls]
        except (RuntimeError, IndexError, ValueError):
            return None

    def _rounded(self, op: Op, result: Any) -> Any:
        if op.name in self._matching.range_dims and result.numel():
            return round_dynamically(self._matching.range_dims[op.name], result)
        return op.qdq.apply(result) if op.qdq else result

    def _expected(self, op: Op, calls: Sequence[Values]) -> Expected | None:
        """Return None if the result could not tell this operator's tensor from another."""
        results = [values[op.name] for values in calls]
        if not are_real_tensors(results):
            return None
        qparams = static_qparams(op)
        expected = Expected(results, qparams and qparams[0])
        # A Q/DQ pair's qparams tell its tensor from others.
        for name in () if qparams else op.inputs:
            given = [values[name] for values in calls]
            if are_real_tensors(given) and expected.distance(given) == 0:
                return None
        return expected if expected.is_informative else None

    def _subgraph(self, op: Op) -> tuple[list[Op], RawTensor | None]:
        """Return the unmatched operators that lead to it, and the last tensor that they read."""
        unmatched: dict[str, Op] = {}
        pending, sources = [op], []
        while pending:
            current = pending.pop()
            for name in () if current.is_size else current.inputs:
                source = self._graph.ops[name]
                if name in self._slots:
                    sources.append(self._slots[name])
                elif name not in unmatched and source.inputs and not is_quantized_weight(source):
                    unmatched[name] = source
                    pending.append(source)
        start = max(sources, key=lambda s: (s.varies, self._order.get(s, 0)), default=None)
        return sorted(unmatched.values(), key=lambda op: self._graph.position[op.name]), start

    def _downstream(
        self, start: RawTensor | None, most_weighted: float = math.inf
    ) -> Iterator[RawTensor]:
        if start is None or not start.varies:
            return (slot for slot in self._raw_graph.slots if slot.producer and not slot.is_fed)
        passed: dict[RawTensor, int] = {}

        def passes(node: RawNode) -> bool:
            count = max(passed.get(slot, 0) for slot in node.inputs) + node.has_weights
            passed.update(dict.fromkeys(node.outputs, count))
            return count <= most_weighted

        # The program may quantize or reorder one tensor anew for each reader.
        return start.original.below() if most_weighted == math.inf else start.original.below(passes)

    def _readings(
        self, op: Op, expected: Expected, slots: Iterator[RawTensor]
    ) -> Iterator[Reading]:
        qparams = static_qparams(op)
        for slot in slots:
            if slot in self._taken or slot not in self._seen or not (slot.producer and slot.probe):
                continue
            if qparams and slot.qparams:
                is_kind = has_same_qparams(qparams, slot.qparams)
            else:
                is_quantized = slot.qparams is not None or slot.producer.name.startswith(
                    "dequantize_"
                )
                is_kind = slot.producer.is_closed or is_quantized == _is_qdq(op)
            if is_kind and expected.fits(self._seen[slot]):
                yield Reading(slot, slot.probe, self._seen[slot])

    def _match(self, op: Op, expected: Expected, slots: Iterator[RawTensor]) -> Reading | None:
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

    def _tolerance(self, op: Op, reading: Reading) -> float:
        original = reading.slot.original
        if static_qparams(op):
            return _NEAR_STEPS
        if original in self._taken and not _is_qdq(op):
            # A copy of a tensor that is matched already can only be the result of moving it.
            return 0.0
        is_coarse = original.producer and (
            original.producer.is_closed or original.producer.precision
        )
        return _COARSE if is_coarse or reading.tensors[0].dtype in LOW_PRECISION else _NEAR

    def _is_fused_on(self, op: Op, expected: Expected, reading: Reading) -> bool:
        """Tell whether the tensor is rather the result of a later operator that changes little."""
        distance, node = expected.distance(reading.tensors), reading.slot.original.producer
        is_clamped = bool(node and node.bounds)
        if static_qparams(op) or (distance == 0 and not is_clamped):
            return False
        calls = [dict(values) for values in self._calls]
        for _ in range(_LONGEST_FUSION):
            users = [user for user in self._graph.users[op.name] if not user.is_size]
            if len(users) != 1 or short_name(users[0]) in WEIGHTED or users[0].role is Role.OUTPUT:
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
            if is_clamped and short_name(op) in CLAMPS and later <= distance:
                # On these samples nothing is clamped, and on others it may be.
                self._settled[op.name] = reading
                return True
        return False

    def _suppose(self, op: Op, unmatched: list[Op]) -> bool:
        """Look for an earlier operator whose tensor is wrong, and on which this one is right."""
        if len(unmatched) > _LONGEST_DOUBTED:
            return False
        suspects = [o for o in unmatched if o.name not in self._idle or short_name(o) in CLAMPS]
        for suspect in suspects[: -_MOST_SUSPECTS - 1 : -1]:
            before, start = self._subgraph(suspect)
            weighted = sum(
                not o.is_constant and o.name not in self._idle for o in [*before, suspect]
            )
            own = Expected([values[suspect.name] for values in self._calls])
            readings = self._readings(suspect, own, self._downstream(start, weighted))
            free = (r for r in readings if self._may_be_of(suspect, r.slot))
            for supposed in itertools.islice(free, _MOST_SUPPOSED):
                if self._confirm(op, unmatched[unmatched.index(suspect) :], supposed):
                    return True
        return False

    def _may_be_of(self, op: Op, slot: RawTensor) -> bool:
        original = slot.original
        if op.name in self._idle:
            return original not in self._taken and bool(
                original.producer and original.producer.bounds
            )
        # A copy of a tensor that is matched already can only be the result of moving it.
        is_moved = bool(slot.producer and not slot.producer.is_inserted and len(op.inputs) == 1)
        return original not in self._taken or _is_qdq(op) or is_moved

    def _confirm(self, op: Op, chain: list[Op], supposed: Reading) -> bool:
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
        self._accept(chain[0], supposed)
        if not self._is_fused_on(op, expected, found):
            self._accept(op, found)
        return True

    def _accept_returned(self, op: Op, expected: Expected) -> None:
        """Match an output by its position."""
        slot = self._returned.get(op.name)
        if slot is None or slot.original in self._taken or slot not in self._seen:
            return
        if slot.probe and expected.fits(self._seen[slot]):
            self._accept(op, Reading(slot, slot.probe, self._seen[slot]))

    def _accept_namesake(self, op: Op, expected: Expected) -> None:
        """Match an uninformative result to the very next node, if that has the same name."""
        unmatched, start = self._subgraph(op)
        if start is None or any(o.name not in self._idle and not o.is_constant for o in unmatched):
            return
        for moved in (start.original, *start.original.below(lambda node: node.only_moves)):
            for node in moved.users:
                is_clamp = node.name.lower() == "clamp" and short_name(op) in CLAMPS
                if node.only_moves or not (is_clamp or node.name.lower() == short_name(op)):
                    continue
                for reading in self._readings(op, expected, iter(node.outputs)):
                    if expected.distance(reading.tensors) == 0:
                        self._accept(op, reading)
                        return

    def _find_range(self, op: Op) -> None:
        """A runtime may pick a dynamic range for each row, where the graph picks one for all."""
        size = self._calls[0][op.inputs[0]].numel()
        for slot in self._downstream(self._subgraph(op)[1]):
            quantizes = (
                slot.producer and slot.producer.name.startswith("quantize_") and not slot.qparams
            )
            if (quantizes or slot.range_dims is not None) and slot.size >= size:
                if slot.range_dims is not None:
                    self._matching.range_dims[op.name] = slot.range_dims
                return

    def _accept(self, op: Op, reading: Reading) -> None:
        self._slots[op.name] = reading.slot
        self._matching.probes[op.name] = reading
        site = (
            o for o in (*self._subgraph(op)[0], op) if o.role is Role.CALL and not o.is_constant
        )
        if sum(o.name not in self._idle for o in site) > 1:
            self._merged.add(op.name)
        self._taken |= {reading.slot, reading.slot.original}
        _substitute(self._calls, op, reading)


def _is_qdq(op: Op) -> bool:
    return op.role is Role.QDQ or short_name(op).startswith("dequantize_")


def _substitute(calls: Sequence[Values], op: Op, reading: Reading) -> None:
    for values, seen in zip(calls, reading.tensors, strict=True):
        own = values[op.name]
        if seen.numel() == own.numel():
            values[op.name] = keep(torch.empty_like(own).copy_(seen.reshape(own.shape)))


def _turned(reading: Reading) -> Reading | None:
    """Return the same tensors in the other layout that they may have."""
    probe, order = reading.slot.other_layout or (None, ())
    if probe is None or reading.tensors[0].dim() != len(order):
        return None
    return Reading(reading.slot, probe, [tensor.permute(order) for tensor in reading.tensors])


def _kernel(nodes: list[RawNode], takes_norm: bool) -> Kernel:
    if closed := next((node for node in nodes if node.is_closed), None):
        return Kernel(closed.label, opaque=True)
    varying = [node for node in nodes if any(slot.varies for slot in node.outputs)] or nodes
    *earlier, last = working = [node for node in varying if not node.only_moves] or varying[-1:]
    is_fused = not earlier and last.can_fuse and bool(last.bounds or takes_norm)
    precision = next((node.precision for node in nodes if node.precision), None)
    name = f"{last.runtime} {chain_label([node.name for node in working])}"
    return Kernel(name, is_fused, precision=precision)
