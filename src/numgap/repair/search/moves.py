"""The changes of precision that a model allows, what they cost, and how they round each edge."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, Role, Values
from numgap.ir.trace import Trace
from numgap.numerics.qparams import QParams, percentile_range, round_dynamically
from numgap.repair.bar import Objective
from numgap.repair.search.edges import Edge, EdgeRounding
from numgap.results.recipe import REQUANTIZING, Action, Address, Side

CastMode = Literal["converted", "cast", "autocast"]
"""How a model comes to be in a low-precision float format."""

_PERCENTILES = (100.0, 99.99, 99.9)
# A cast module holds a kept weight in both formats, and autocast holds only float32 ones anyway.
_FP32_BYTES = {"converted": 2, "cast": 4, "autocast": 0}
_DYNAMIC, _WIDENED = "dynamic", "widened"
# In multiply-adds: quantizing one element at run time, and float's surcharge on one of int8.
_QUANTIZING_WORK, _FLOAT_WORK = 16, 2


@dataclass(frozen=True)
class Move:
    action: Action
    address: Address
    slot: Address | str
    """The layer or range that it changes. A plan has at most one move for each."""
    added_bytes: int = field(default=0, compare=False)
    added_work: int = field(default=0, compare=False)
    tensors: tuple[tuple[Address, Side], ...] = field(default=(), compare=False)
    percentile: float | None = None


Plan = Mapping[Address | str, Move]
Rounder = Callable[[Tensor], Tensor]


def with_moves(plan: Plan, moves: Iterable[Move]) -> Plan:
    return {**plan, **{move.slot: move for move in moves}}


class Moves:
    def __init__(
        self,
        edges: Sequence[Edge],
        calls: Iterable[Values],
        trace: Trace,
        remedies: Collection[Action],
        objective: Objective,
        cast_mode: CastMode,
    ) -> None:
        """`calls` are the float model's values, for each sample that calibrates."""
        self.edges = [edge for edge in edges if edge.steps]
        self._trace, self._objective, self._cast_mode = trace, objective, cast_mode
        self.room = math.inf
        """The bytes that a plan may add."""
        self._ranges: dict[tuple[str, float], tuple[float, float]] = {}
        self._rounders: dict[tuple[Edge, str], Rounder] = {}
        self._into: dict[Address | None, list[Edge]] = defaultdict(list)
        for edge in self.edges:
            self._into[edge.reader.address].append(edge)
        for number, values in enumerate(calls):
            if number == 0:
                found = [*self._layer_moves(values), *self._range_moves()]
                self.all = [move for move in found if move.action in remedies]
            self._calibrate(values)
        self.at: dict[Address | str, list[Move]] = defaultdict(list)
        for move in self.all:
            self.at[move.slot].append(move)
        self.touching: dict[Address | str, list[Edge]] = defaultdict(list)
        for edge in self.edges:
            for slot in self._slots(edge) & self.at.keys():
                self.touching[slot].append(edge)
        # Each change is one more thing to review, and one more border between two formats.
        prices = [price for move in self.all if (price := self._price(move))]
        self._overhead = statistics.median(prices) / 4 if prices else 1

    def cost(self, moves: Iterable[Move]) -> float:
        return sum(self._price(move) + self._overhead for move in moves)

    def has_room(self, plan: Plan) -> bool:
        return math.isinf(self.room) or sum(m.added_bytes for m in plan.values()) <= self.room

    def ban(self, action: Action, op: str) -> None:
        self.all = [move for move in self.all if (move.action, move.address.op) != (action, op)]
        for moves in self.at.values():
            moves[:] = [move for move in moves if (move.action, move.address.op) != (action, op)]

    def bundles(self) -> list[tuple[Move, ...]]:
        """Each move, and the sets of them that together make an edge exact."""
        bundles: dict[tuple[Move, ...], None] = {(move,): None for move in self.all}
        for step in (step for edge in self.edges for step in edge.steps):
            owners = sorted(owner for owner in step.owners if owner in self.at and owner)
            if len(owners) == len(step.owners) > 1:
                options = [[m for m in self.at[owner] if _frees(m)] for owner in owners]
                if all(options):
                    bundles[tuple(moves[0] for moves in options)] = None
                    bundles[tuple(moves[-1] for moves in options)] = None
        return list(bundles)

    def roundings(self, edge: Edge, plan: Plan) -> tuple[str, ...]:
        """Returns the keys of the roundings that the plan leaves on this edge, in order."""
        move = plan.get(edge.reader.address or "")
        if move and self._is_operand(edge, 1) and move.action in REQUANTIZING:
            return (_WIDENED,)
        keys = []
        for step in edge.steps:
            moves = (plan.get(owner or "") for owner in step.owners)
            if not all(each and _frees(each, is_weight=edge.is_weight) for each in moves):
                ranged = plan.get(step.name)
                keys.append(f"{step.name}@{ranged.percentile}" if ranged else step.name)
        is_dynamic = move and move.action == "quantize_dynamically" and self._is_operand(edge, 0)
        return (*keys, _DYNAMIC) if is_dynamic else tuple(keys)

    def possible_roundings(self, edge: Edge) -> set[str]:
        plans = ({move.slot: move} for slot in self._slots(edge) for move in self.at.get(slot, ()))
        return {key for plan in ({}, *plans) for key in self.roundings(edge, plan)}

    def rounder(self, edge: Edge, key: str) -> Rounder:
        if (edge, key) not in self._rounders:
            self._rounders[edge, key] = self._rounder(edge, key)
        return self._rounders[edge, key]

    def _rounder(self, edge: Edge, key: str) -> Rounder:
        if key == _WIDENED:
            return _round_by_channel
        if key == _DYNAMIC:
            return functools.partial(round_dynamically, self._range_dims(edge.reader))
        for step in edge.steps:
            if key == step.name:
                return step.round
        name, _, percentile = key.rpartition("@")
        step = next(step for step in edge.steps if step.name == name)
        qparams = _requantized(step, *self._ranges[name, float(percentile)])
        return lambda tensor: qparams.dequantize(qparams.quantize(tensor))

    def _range_dims(self, op: Op) -> int:
        """XNNPACK picks a range for each row or image, and the portable kernels one in all."""
        kernel = self._trace.kernels.get(op.name)
        if kernel and kernel.is_portable:
            return 64
        return 1 if traits.short_name(op) == "linear" else 3

    def _price(self, move: Move) -> int:
        return move.added_bytes if self._objective == "size" else move.added_work

    def _slots(self, edge: Edge) -> set[Address | str]:
        owners = (owner for step in edge.steps for owner in step.owners)
        return {*filter(None, [*owners, edge.reader.address]), *(s.name for s in edge.steps)}

    def _is_operand(self, edge: Edge, position: int) -> bool:
        return edge.reader.inputs[position : position + 1] == (edge.operand,)

    def _layer_moves(self, values: Values) -> Iterator[Move]:
        owners = {o: step for edge in self.edges for step in edge.steps for o in step.owners if o}
        for owner, step in sorted(owners.items(), key=lambda item: item[0]):
            into = self._into[owner]
            weights = [edge for edge in into if edge.is_weight]
            sizes = [(values[e.source.name].numel(), _bits(e, values)) for e in weights]
            work = _work(into, values)
            main = next((edge for edge in weights if self._is_operand(edge, 1)), None)
            if step.op and main and _can_requantize(main, values):
                wider = sizes[weights.index(main)]
                wider_bytes = wider[0] * max(8 - wider[1], 0) // 8
                data = next((edge for edge in into if self._is_operand(edge, 0)), None)
                if wider_bytes or main.steps[0].is_fixed_range:
                    yield Move("widen_weights", owner, owner, wider_bytes, work // 8)
                if data and data.steps[-1].is_fixed_range:
                    extra = _QUANTIZING_WORK * values[data.source.name].numel()
                    yield Move("quantize_dynamically", owner, owner, wider_bytes, extra)
            if any(not edge.is_weight and _has_8_bits(edge) for edge in into):
                yield Move("widen_activations", owner, owner, 0, work)
            added = sum(count * (32 - bits) // 8 for count, bits in sizes)
            if not step.op:
                added = sum(count for count, _ in sizes) * _FP32_BYTES[self._cast_mode]
            action: Action = "keep_float" if step.op else "keep_fp32"
            yield Move(action, owner, owner, added, _FLOAT_WORK * work)

    def _range_moves(self) -> Iterator[Move]:
        # Several observers can come to the same range, which then has to change in all of them.
        sites: dict[str, dict[int, tuple[Address, Side]]] = defaultdict(dict)
        for edge in (edge for edge in self.edges if not edge.is_weight):
            for step in (step for step in edge.steps if step.is_fixed_range):
                for observer, address, side in step.observers:
                    sites[step.name].setdefault(observer, (address, side))
        for name, observers in sites.items():
            tensors = tuple(observers.values())
            for percentile in _PERCENTILES:
                yield Move("set_range", tensors[0][0], name, 0, 0, tensors, percentile)

    def _calibrate(self, values: Values) -> None:
        wanted = {move.slot for move in self.all if move.action == "set_range"}
        steps = (step for edge in self.edges for step in edge.steps if step.name in wanted)
        for name, tensor in {(step.name, step.op.name) for step in steps if step.op}:
            for percentile in _PERCENTILES:
                low, high = percentile_range(values[tensor], percentile)
                before = self._ranges.get((name, percentile), (0.0, 0.0))
                self._ranges[name, percentile] = min(low, before[0]), max(high, before[1])


def _frees(move: Move, *, is_weight: bool = False) -> bool:
    # Beside 8 bits, 16 are as good as exact.
    if move.action == "widen_activations":
        return not is_weight
    return move.action in ("quantize_dynamically", "keep_float", "keep_fp32")


def _can_requantize(weight: Edge, values: Values) -> bool:
    kind, given = traits.short_name(weight.reader), weight.reader.named_arguments()
    is_dense = kind == "linear" or (kind == "conv2d" and given.get("groups", 1) == 1)
    return is_dense and weight.source.role is Role.CONSTANT and values[weight.operand].dim() > 1


def _bits(edge: Edge, values: Values) -> int:
    op = edge.steps[0].op
    if op is None or op.qdq is None:
        return 16
    return (op.qdq.qparams(values[edge.source.name]).levels - 1).bit_length()


def _has_8_bits(edge: Edge) -> bool:
    step = edge.steps[-1]
    rounding = step.op.qdq if step.op and step.is_fixed_range else None
    return rounding is not None and rounding.qparams(torch.zeros(1)).levels <= 256


def _work(into: Sequence[Edge], values: Values) -> int:
    """Estimates the multiply-adds in a call."""
    work = 0
    for reader in {edge.reader for edge in into}:
        result, depth = values[reader.name], 1
        kind = traits.short_name(reader)
        if kind.startswith("conv"):
            depth = values[reader.inputs[1]][0].numel()
        elif kind in ("linear", "matmul", "mm", "bmm", "addmm"):
            first = values[reader.inputs[kind == "addmm"]]
            depth = first.shape[-1] if first.dim() else 1
        work += depth * (result.numel() if isinstance(result, Tensor) else 1)
    return work


def _round_by_channel(weight: Tensor) -> Tensor:
    largest = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True)
    qparams = QParams((largest / 127).clamp(min=1e-30), torch.zeros(()), -127, 127)
    return qparams.dequantize(qparams.quantize(weight))


def _requantized(step: EdgeRounding, low: float, high: float) -> QParams:
    assert step.op is not None and step.op.qdq is not None
    old = step.op.qdq.qparams(torch.zeros(1))
    return QParams.from_min_max(torch.tensor([low, high]), 1, old.qmin, old.qmax)
