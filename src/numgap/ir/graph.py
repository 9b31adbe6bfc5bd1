"""The reference graph: a model as a list of pure operators that can be run one at a time."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from numgap.ir.qdq import QDQ
from numgap.ir.store import active_store, keep, leave_in_place
from numgap.ir.trace import Trace
from numgap.results.recipe import Address
from numgap.results.source.provenance import Operator

Values = dict[str, Any]
"""Each operator's result in one call, by name."""

# `numpy()` and `tolist()` show as the last.
_PYTHON_READS = {
    f"aten.{name}"
    for name in ("_local_scalar_dense", "allclose", "equal", "is_nonzero", "item", "resolve_neg")
}


class Role(enum.Enum):
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    STATE_READ = enum.auto()
    CALL = enum.auto()
    QDQ = enum.auto()
    STATE_WRITE = enum.auto()
    OUTPUT = enum.auto()


@dataclass(frozen=True)
class Ref:
    """An argument that is another operator's result."""

    name: str


@dataclass(eq=False)
class Op:
    name: str
    role: Role
    operator: Operator
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    is_constant: bool = False
    """The result depends on neither inputs nor state."""
    value: Any = None
    """A constant, a buffer's first content, or an input's position."""
    attribute: str = ""
    """The path of the weight or buffer in the model."""
    qdq: QDQ | None = None
    address: Address | None = None
    """How a recipe names it. Set only in a run that has a recipe."""
    is_backward: bool = False
    """It belongs to the backward pass. An output is then the gradient of `attribute`."""
    forward: str = ""
    """In the backward pass: the operator whose gradient it computes, or holds."""
    is_drawn: bool = False
    """A constant of seeded random numbers, which every run gets."""
    stops_gradient: bool = False
    """It detaches a tensor, or runs without gradients."""

    @property
    def is_weight_qdq(self) -> bool:
        return self.role is Role.QDQ and self.is_constant

    @property
    def is_size(self) -> bool:
        """It reads a tensor's shape and none of its elements."""
        return self.operator.op == "aten.sym_size"

    @property
    def reaches_python(self) -> bool:
        """Through it a tensor's values reach Python, where the graph cannot follow them."""
        return self.operator.op in _PYTHON_READS

    @property
    def parameters(self) -> list[Any]:
        return getattr(getattr(self.function, "_schema", None), "arguments", [])

    def arguments(self, values: Mapping[str, Any]) -> tuple[Any, Any]:
        def resolve(argument: Any) -> Any:
            return values[argument.name] if isinstance(argument, Ref) else argument

        return map_aggregate(self.args, resolve), map_aggregate(dict(self.kwargs), resolve)

    def named_arguments(self) -> dict[str, Any]:
        """The arguments that were given, by the names in the operator's schema."""
        names = (parameter.name for parameter in self.parameters)
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)

    def reading(self, renamed: Mapping[str, str]) -> Op:
        """Returns the operator with other results in place of these inputs."""
        if not any(name in renamed for name in self.inputs):
            return self

        def refer(argument: Any) -> Any:
            is_renamed = isinstance(argument, Ref) and argument.name in renamed
            return Ref(renamed[argument.name]) if is_renamed else argument

        args, kwargs = map_aggregate((self.args, dict(self.kwargs)), refer)
        inputs = tuple(dict.fromkeys(renamed.get(name, name) for name in self.inputs))
        return replace(self, args=args, kwargs=kwargs, inputs=inputs)

    def apply(self, values: Mapping[str, Any]) -> Any:
        """Returns the result in the float model, where a Q/DQ pair passes its input on."""
        args, kwargs = self.arguments(values)
        return args[0] if self.function is None else self.function(*args, **kwargs)


class OriginResult(NamedTuple):
    """A tensor that leaves the nodes of one origin."""

    name: str
    consumers: frozenset[str]
    """The origins that read it."""


Compute = Callable[[Op, Values], Any]
"""Computes an operator's result from the values so far."""

Adjust = Callable[[int, Op, Any, Values], Any]
"""Takes the call's number, an operator, its result and the live values. Returns a new result."""


def evaluate_ops(
    ops: Sequence[Op], values: Values, compute: Compute, kept: Container[str]
) -> Values:
    """The one evaluator. It adds the results of `ops`, in order, to the `values` they start from.

    Each value is freed after its last reader among them, unless its name is in `kept`.
    """
    last_readers = {name: op for op in ops for name in (op.name, *op.inputs)}
    for op in ops:
        values[op.name] = compute(op, values)
        for name in (op.name, *op.inputs):
            if last_readers[name] is op and name not in kept:
                values.pop(name, None)
    return values


class ReferenceGraph:
    def __init__(self, ops: Sequence[Op], results: Mapping[str, list[OriginResult]]) -> None:
        self.ops = {op.name: op for op in ops}
        self.position = {op.name: index for index, op in enumerate(ops)}
        self.results = results
        self.input_writers: dict[int, Operator] = {}
        """For each input whose new value the caller gets only in place: what last writes to it."""
        self.dequantized: dict[str, torch.Tensor] = {}
        """The results of the weights' Q/DQ pairs so far, which are the same in every run."""
        self.users: dict[str, list[Op]] = {op.name: [] for op in ops}
        for op in ops:
            for name in op.inputs:
                self.users[name].append(op)

    def with_role(self, role: Role) -> list[Op]:
        return [op for op in self.ops.values() if op.role is role]

    @property
    def output_count(self) -> int:
        return len(self.with_role(Role.OUTPUT))

    @property
    def gradients(self) -> list[Op]:
        """The outputs that are gradients. They come after the model's own."""
        return [op for op in self.with_role(Role.OUTPUT) if op.is_backward]

    def output_name(self, index: int) -> str:
        op = self.with_role(Role.OUTPUT)[index]
        return f"the gradient of {op.attribute}" if op.is_backward else f"output {index}"

    def outputs(self, values: Values) -> list[Any]:
        return [values[op.name] for op in self.with_role(Role.OUTPUT)]

    def run(
        self,
        samples: Sequence[Sequence[Any]],
        adjust: Adjust | None = None,
        *,
        only: Collection[str] | None = None,
    ) -> list[Values]:
        """Run flattened samples in order, carrying state from each call to the next.

        Returns the results that `only` names, or else all. They are kept in the tensor store.
        """
        wanted = self.ops.keys() if only is None else set(only)
        state = {op.attribute: op.value for op in self.with_role(Role.STATE_READ)}
        writes = self.with_role(Role.STATE_WRITE)
        weights: Values = {}
        store = active_store()

        def compute(op: Op, values: Values, index: int) -> Any:
            if op.name in weights:
                return weights[op.name]
            if op.role is Role.INPUT:
                result = samples[index][op.value]
            elif op.role is Role.CONSTANT:
                result = op.value
            elif op.role is Role.STATE_READ:
                result = state[op.attribute]
            else:
                result = op.apply(values)
            result = result if adjust is None else adjust(index, op, result, values)
            store.note_made(result)
            if op.is_weight_qdq and index + 1 < len(samples):
                weights[op.name] = result = keep(result)
            return keep(result) if op.name in wanted else result

        leave_in_place(itertools.chain(*samples, (op.value for op in self.ops.values())))
        calls, kept = [], {*wanted, *(op.name for op in writes)}
        for index in range(len(samples)):
            values = evaluate_ops(self._schedule, {}, partial(compute, index=index), kept)
            state |= {op.attribute: values[op.name] for op in writes}
            calls.append({name: values[name] for name in wanted})
        return calls

    def outputs_for(
        self, samples: Sequence[Sequence[Any]], adjust: Adjust | None = None
    ) -> list[list[Any]]:
        """Each call's outputs. No other value outlives its last reader."""
        names = [op.name for op in self.with_role(Role.OUTPUT)]
        return list(map(self.outputs, self.run(samples, adjust, only=names)))

    @cached_property
    def _schedule(self) -> list[Op]:
        """The operators in order, but each constant just before its first reader.

        Export lists the weights first, where all their dequantized forms would be alive at once.
        """
        order: dict[Op, None] = {}
        for op in (op for op in self.ops.values() if not (op.is_constant and self.users[op.name])):
            needed = [op]
            for reader in needed:
                sources = map(self.ops.__getitem__, reader.inputs)
                needed += [s for s in sources if s not in order and s not in needed]
            order |= dict.fromkeys(sorted(needed, key=lambda each: self.position[each.name]))
        return list(order)


def as_output(value: Any) -> torch.Tensor:
    """Turns an output into a tensor. None and text become empty ones."""
    if isinstance(value, torch.Tensor):
        return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    return torch.tensor(value if isinstance(value, int | float) else [])


def traced_outputs(trace: Trace) -> list[list[torch.Tensor]]:
    return [[as_output(value) for value in call.outputs] for call in trace.calls]


def rounded(index: int, op: Op, result: Any, values: Values) -> Any:
    """The adjustment that simulates the quantized model."""
    return result if op.qdq is None else op.qdq.apply(result)
