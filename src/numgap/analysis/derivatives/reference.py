"""Puts the true derivative into the reference graph wherever a custom backward is wrong.

The backward then is an ordinary site: its tensor is not what the reference makes of its inputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numgap.analysis.derivatives.check import BackwardCheck, Checked, CheckOutcome
from numgap.analysis.derivatives.forward_pass import TracedForward
from numgap.analysis.derivatives.fresh_weights import wrong_with_other_weights
from numgap.frontend.backward.functions import CustomCall
from numgap.frontend.backward.tracer import JointTracer
from numgap.frontend.eager.control_flow import ControlFlowPath
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role
from numgap.ir.store import keep
from numgap.numerics.metrics import measure
from numgap.results.source.provenance import Operator

_AGAINST = "To check it, compare --against a model that spells out the gradient that is meant."


@dataclass(frozen=True, eq=False)
class Derivative:
    """What a Function's backward should return for one argument."""

    call: CustomCall
    position: int
    forward: TracedForward | None
    """None if the derivative was measured, as a correction to what the backward returns."""
    is_partial: bool

    def __call__(self, returned: Tensor, extra: Tensor, *given: Any) -> Tensor:
        """`extra` is that correction, or else marks the elements at a kink."""
        if self.forward is None:
            return returned.nan_to_num(0, 0, 0) + extra
        values = dict(zip(self.forward.inputs, given, strict=False))
        name, incoming = self.call.arguments[self.position].name, given[len(values) :]
        return returned.where(extra, self.forward.derivative(values, name, incoming))


@dataclass
class FunctionChecks:
    flow: ControlFlowPath
    notes: list[str]
    unchecked: list[str]


@torch.no_grad()
def with_true_derivatives(flow: ControlFlowPath) -> FunctionChecks:
    """`flow` is in float64."""
    tracers = [call.tracer for call in flow.calls if isinstance(call.tracer, JointTracer)]
    graph, first = flow.graph, tracers[0]
    places = [
        (number, position)
        for number, call in enumerate(first.custom_calls)
        for position, name in call.results.items()
        if name in graph.ops
    ]
    unchecked = [
        f"{op.operator.op}{_at(op.operator)} has its derivative in C++, which was not checked."
        for op in first.foreign
    ]
    if not places:
        return FunctionChecks(flow, [], unchecked)
    needed = set(_needed(graph, first.custom_calls))
    calls = graph.run(flow.inputs, only=needed)
    ops, inputs = dict(graph.ops), [list(own) for own in flow.inputs]
    extras: dict[str, Op] = {}
    is_right, skipped = dict[str, bool](), dict[object, str]()
    for number, position in places:
        call = first.custom_calls[number]
        checks = [
            BackwardCheck(graph, tracer.custom_calls[number], position, values, tracer.dtypes)
            for tracer, values in zip(tracers, calls, strict=True)
        ]
        found = [check.run() for check in checks]
        outcomes, op = {each.outcome for each in found}, ops[call.results[position]]
        holds = outcomes - {CheckOutcome.IDLE} == {CheckOutcome.RIGHT}
        is_right[call.name] = is_right.get(call.name, True) and holds
        if CheckOutcome.WRONG in outcomes and outcomes.isdisjoint(
            (CheckOutcome.JUMPS, CheckOutcome.PASSES_ON)
        ):
            extra = extras[op.name] = _extra_input(op, len(inputs[0]))
            ops[op.name], tensors = _corrected(op, extra, call, position, checks, found)
            for own, tensor in zip(inputs, tensors, strict=True):
                own.append(keep(tensor))
        elif not holds:
            at = max(range(len(found)), key=lambda at: found[at].outcome.value)
            key = call.name, found[at].outcome
            skipped.setdefault(key, _why(call, position, op.operator, checks[at].given, found[at]))
    for call, position, weights, given, wrong in wrong_with_other_weights(
        graph, first, flow.inputs[0], needed
    ):
        if is_right[call.name]:
            is_right[call.name] = False
            skipped[call.name] = (
                f"The backward of {call.name}{_at(graph.ops[call.results[position]].operator)} is "
                f"right only while {', '.join(weights)} holds one value throughout. With other "
                f"values it returns, for {call.argument_name(position)}, "
                f"{_measured(wrong.derivative, given)}. Give the model trained or random weights."
            )
    ordered = [each for op in ops.values() for each in (extras.get(op.name), op) if each]
    named = [name for name in is_right if is_right[name]]
    notes = [f"The backward of {', '.join(named)} gives the derivative of its forward."]
    flow = dataclasses.replace(flow, graph=ReferenceGraph(ordered, {}), inputs=inputs)
    return FunctionChecks(flow, notes if named else [], [*skipped.values(), *unchecked])


def _needed(graph: ReferenceGraph, calls: list[CustomCall]) -> Iterator[str]:
    for call in calls:
        own = [graph.ops[name] for name in call.forward if name in graph.ops]
        names = [
            *(ref.name for ref in call.arguments if isinstance(ref, Ref)),
            *call.outputs,
            *call.incoming,
            *call.results.values(),
            *(name for op in own for name in op.inputs if name not in call.forward),
            *(op.name for op in own if op.role is not Role.CALL or op.reaches_python),
        ]
        yield from (name for name in names if name in graph.ops)


def _extra_input(op: Op, position: int) -> Op:
    name = f"{op.name}[measured]"
    return Op(name, Role.INPUT, dataclasses.replace(op.operator, name=name), value=position)


def _corrected(
    op: Op,
    extra: Op,
    call: CustomCall,
    position: int,
    checks: list[BackwardCheck],
    found: list[Checked],
) -> tuple[Op, list[Tensor]]:
    """Returns the operator with the true derivative, and each sample's `extra` for it."""
    is_traced = all(each.free is not None for each in found if each.outcome is CheckOutcome.WRONG)
    tensors = []
    for check, each in zip(checks, found, strict=True):
        is_wrong = each.outcome is CheckOutcome.WRONG and each.derivative is not None
        if is_traced:
            everything = torch.ones_like(check.given, dtype=torch.bool)
            tensors.append(each.free if is_wrong and each.free is not None else everything)
        else:
            right = each.derivative if is_wrong and each.derivative is not None else check.given
            tensors.append(right - check.given.nan_to_num(0, 0, 0))
    forward = checks[0].traced if is_traced else None
    read = [*forward.inputs, *checks[0].incoming_names] if forward else []
    args = (op.args[0], Ref(extra.name), *map(Ref, read))
    function = Derivative(call, position, forward, any(each.is_partial for each in found))
    inputs = tuple(dict.fromkeys(ref.name for ref in args))
    return dataclasses.replace(op, function=function, args=args, inputs=inputs), tensors


def _why(call: CustomCall, position: int, place: Operator, given: Tensor, found: Checked) -> str:
    subject, name = f"The backward of {call.name}{_at(place)}", call.argument_name(position)
    if found.outcome is CheckOutcome.IDLE:
        return (
            f"{subject} got a gradient of zeros, so it was not checked. Give the layers after it "
            "weights that are not zero, or another loss."
        )
    if found.outcome is CheckOutcome.UNMEASURABLE:
        return (
            f"{subject} could not be checked for {name}: its forward has no derivative here that "
            f"autograd or finite differences can measure. {_AGAINST}"
        )
    measured = _measured(found.derivative, given)
    if found.outcome is CheckOutcome.PASSES_ON:
        return (
            f"{subject} returns {measured}. Its forward passes {name} on unchanged, so that is "
            f"taken as meant, as in gradient reversal. {_AGAINST}"
        )
    return (
        f"{subject} returns {measured}. Its forward jumps with {name}, so that is taken as an "
        f"estimator, such as a straight-through one. {_AGAINST}"
    )


def _measured(derivative: Tensor | None, given: Tensor) -> str:
    if derivative is None:
        return "a gradient that cannot be measured"
    if not given.any():
        return "no gradient"
    if not derivative.any():
        return "a gradient where the derivative is zero"
    cosine = measure([(derivative, given)]).cosine
    if abs(cosine) > 1 - 1e-6:
        return f"{(cosine * given.norm() / derivative.norm()).item():.4g} times the derivative"
    return f"a gradient whose cosine with the derivative is {cosine:.3f}"


def _at(operator: Operator) -> str:
    return f" at {operator.source.file}:{operator.source.line}" if operator.source else ""
