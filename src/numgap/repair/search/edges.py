"""A model's roundings, as edges from one operator to the next, with who asks for each.

A tensor is exact on an edge only when every owner of its rounding has been changed. Quantized and
half-precision models differ only in how their edges are found.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.analysis.sources import qdq_sources
from numgap.ir import traits
from numgap.ir.graph import Op, Ref, Role, Values
from numgap.ir.trace import Trace
from numgap.numerics.qparams import round_dynamically
from numgap.passes.quantization.annotations import QuantizedLayer
from numgap.pipeline.capture import Capture
from numgap.results.recipe import Address, Side

# Rounding before them is the same as rounding after them.
_MONOTONE = frozenset(("max_pool2d", "relu", "select", "slice"))
_OPERANDS: tuple[Side, ...] = ("input", "other")


@dataclass(frozen=True)
class EdgeRounding:
    """One rounding on an edge."""

    name: str
    """The name of its site or its format. Roundings of one name round alike."""
    round: Callable[[Tensor], Tensor]
    owners: frozenset[Address | None]
    """The operators that ask for it. None stands for one that no recipe can change."""
    op: Op | None = None
    """The Q/DQ pair, or None for a low-precision float format."""
    observers: tuple[tuple[int, Address, Side], ...] = ()
    """Each observer that sets its range, with a name that a recipe has for it."""

    @property
    def is_fixed_range(self) -> bool:
        rounding = self.op and self.op.qdq
        return bool(rounding and rounding.kind == "per_tensor" and not rounding.is_dynamic)


@dataclass(frozen=True, eq=False)
class Edge:
    source: Op
    """The operator whose result the reader would get without rounding."""
    reader: Op
    operand: str
    """What the reader calls it in the reference graph."""
    steps: tuple[EdgeRounding, ...]
    makers: tuple[str, ...]
    """The operators that the values have come through, from the one that computed them."""

    @property
    def is_weight(self) -> bool:
        return self.source.is_constant


def find_edges(run: Capture, values: Values, *, is_cast: bool) -> list[Edge]:
    """`values` are those of one call of the float model.

    If the model `is_cast`, its outputs are in low precision whatever the operators before them are.
    """
    return list(_Finder(run, values, is_cast).edges())


def rounder_of(op: Op, trace: Trace) -> Callable[[Tensor], Tensor]:
    """How the target rounds at a Q/DQ pair. It may pick a dynamic range for each row."""
    assert op.qdq is not None
    if op.name in trace.range_dims:
        return functools.partial(round_dynamically, trace.range_dims[op.name])
    return op.qdq.apply


class _Finder:
    def __init__(self, run: Capture, values: Values, is_cast: bool) -> None:
        graph, trace = run.program.graph, run.trace
        self._graph, self._trace, self._values, self._is_cast = graph, trace, values, is_cast
        self._layers = run.program.layers
        self._sites = {op: s.name for s in qdq_sources(graph) for op in s.qdqs}
        self._formats: dict[str, torch.dtype | None] = {}
        self._fallback = next(filter(None, (k.precision for k in trace.kernels.values())), None)

    def edges(self) -> Iterator[Edge]:
        # Roundings wait at views, so that an edge ends where the values are used.
        waiting: dict[str, tuple[tuple[EdgeRounding, ...], tuple[str, ...]]] = {}
        for op in self._graph.ops.values():
            self._formats[op.name] = self._format_of(op)
            if op.role is Role.QDQ or op.is_size:
                continue
            for operand in filter(self._is_float, op.inputs):
                source, own = self._roundings(self._graph.ops[operand], op)
                earlier, makers = waiting.get(source.name, ((), (source.name,)))
                steps = _merged([*earlier, *own, *self._casts(source, op, makers)])
                if operand == op.inputs[0] and self._passes_on(op, steps):
                    waiting[op.name] = steps, (*makers, op.name)
                    steps = ()
                yield Edge(source, op, operand, steps, makers)

    def _is_float(self, name: str) -> bool:
        value = self._values[name]
        return isinstance(value, Tensor) and value.is_floating_point()

    def _passes_on(self, op: Op, steps: tuple[EdgeRounding, ...]) -> bool:
        if op.role is not Role.CALL or not self._is_float(op.name):
            return False
        keeps_values = traits.only_rearranges(op) or traits.short_name(op) in _MONOTONE
        return keeps_values and all(step.op is None or step.is_fixed_range for step in steps)

    def _roundings(self, source: Op, reader: Op) -> tuple[Op, list[EdgeRounding]]:
        chain: list[Op] = []
        while source.role is Role.QDQ:
            chain.insert(0, source)
            source = self._graph.ops[source.inputs[0]]
        maker, taker = (op.address and self._layers.get(op.address) for op in (source, reader))
        steps = []
        for op in chain:
            owners: set[Address | None] = set()
            observers = []
            if op is chain[0] and maker and maker.rounds_output:
                owners.add(maker.layer)
                observers += _observers(source, maker, "output")
            if op is chain[-1] and taker and taker.rounds_inputs:
                owners.add(taker.layer)
                for side, operand in zip(_OPERANDS, reader.args, strict=False):
                    observers += _observers(reader, taker, side) if operand == Ref(op.name) else []
            askers = frozenset(owners or [None])
            steps.append(
                EdgeRounding(
                    self._sites[op], rounder_of(op, self._trace), askers, op, tuple(observers)
                )
            )
        return source, steps

    def _format_of(self, op: Op) -> torch.dtype | None:
        """A kernel that was not observed works like those before it."""
        if op.role is Role.OUTPUT and not self._is_cast:
            return None
        if kernel := self._trace.kernels.get(op.name):
            precision = kernel.precision
        elif op.role is Role.CALL and traits.is_exact(op) and op.inputs:
            return self._formats[op.inputs[0]]
        else:
            precision = self._fallback if op.role is Role.CALL else None
        return getattr(torch, precision) if precision else None

    def _casts(self, source: Op, reader: Op, makers: tuple[str, ...]) -> list[EdgeRounding]:
        # A weight is stored as its reader needs it.
        made = None if source.role is Role.CONSTANT else self._formats[source.name]
        dtype = made or self._formats[reader.name]
        if dtype is None:
            return []
        owners = {self._graph.ops[name].address for name in makers[1:]} - {None}
        owners |= {source.address} if made and not traits.is_bookkeeping(source) else set()
        if made and traits.is_bookkeeping(source):
            owners.add(self._graph.ops[source.inputs[0]].address)
        if reader.role is Role.CALL or self._formats[reader.name]:
            owners.add(reader.address)
        return [EdgeRounding(str(dtype), functools.partial(_round_to, dtype), frozenset(owners))]


def _observers(op: Op, layer: QuantizedLayer, side: Side) -> list[tuple[int, Address, Side]]:
    is_known = side in layer.observers
    return [(layer.observers[side], op.address, side)] if is_known and op.address else []


def _merged(steps: list[EdgeRounding]) -> tuple[EdgeRounding, ...]:
    merged: dict[str, EdgeRounding] = {}
    for step in steps:
        first = merged.get(step.name, step)
        owners, observers = first.owners | step.owners, first.observers + step.observers
        merged[step.name] = dataclasses.replace(first, owners=owners, observers=observers)
    return tuple(merged.values())


def _round_to(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype).to(tensor.dtype)
