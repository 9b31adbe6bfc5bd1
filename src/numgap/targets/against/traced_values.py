"""Makes raw values of an eager trace."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from numgap.frontend.backward.tracer import JointTracer
from numgap.frontend.eager.control_flow import made_outside, plain_arguments
from numgap.frontend.eager.traced_calls import TracedCall
from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.ir.raw_trace import RawValue
from numgap.ir.store import is_dense, keep
from numgap.numerics.float_formats import LOW_PRECISION, format_name
from numgap.targets.against.quantized_weights import describe_integers, quantized_weight
from numgap.targets.against.traced_gradients import add_gradients
from numgap.targets.eager.placing import operands_on


class TracedValues:
    def __init__(self) -> None:
        self._quantized: dict[str, RawValue] = {}
        """The weights that were dequantized for an earlier call."""

    def of(self, call: TracedCall) -> tuple[list[RawValue], list[Tensor], dict[str, RawValue]]:
        """Returns the values that depend on the inputs, the outputs as those hold them, and the
        weights and inputs by their names.
        """
        tracer, outside = call.tracer, made_outside(call.tracer.ops)
        values: dict[str, RawValue] = {}
        tensors: dict[str, Any] = {}
        for op in tracer.ops.values():
            if op.role is Role.CALL:
                values[op.name] = _computed(call, op, values, tensors)
                describe_integers(op, values[op.name], tensors)
            elif op.role is Role.INPUT:
                tensors[op.name] = _on_cpu(call.inputs[op.value])
                values[op.name] = _value(f"input {op.value}", tensors[op.name])
            elif op.role in (Role.CONSTANT, Role.STATE_READ):
                tensors[op.name] = _on_cpu(op.value)
                values[op.name] = self._held(op, tensors[op.name], op.name in outside)
        if isinstance(tracer, JointTracer):
            add_gradients(tracer, values)
        outputs = call.outputs[: call.nesting.num_leaves]
        ends = (op for op in tracer.ops.values() if op.role is Role.OUTPUT and not op.is_backward)
        for index, op in enumerate(ends):
            own = values[op.inputs[0]].tensor if op.inputs else None
            is_same = own is not None and own.shape == outputs[index].shape
            outputs[index] = own if own is not None and is_same else outputs[index]
        joins = dict(_joins(call, values))
        ordered = (each for value in values.values() for each in (value, joins.get(value)))
        leaves = {value.name: value for value in values.values() if not value.op}
        return [value for value in ordered if value and not value.is_constant], outputs, leaves

    def _held(self, op: Op, tensor: Tensor, is_computed: bool) -> RawValue:
        name = op.attribute or (
            "an array from outside PyTorch" if is_computed else "unnamed tensor"
        )
        if op.is_drawn:
            return _value(op.name, tensor, is_constant=True)
        if op.role is Role.STATE_READ:
            return _value(name, None)
        if name not in self._quantized and (weight := quantized_weight(name, tensor)):
            if not op.attribute:
                return weight
            self._quantized[name] = weight
        return self._quantized.get(name) or _value(name, tensor, is_constant=not is_computed)


def _computed(
    call: TracedCall, op: Op, values: dict[str, RawValue], tensors: dict[str, Any]
) -> RawValue:
    tracer = call.tracer
    # One of an operator's several results stands for that operator.
    made = tracer.ops[op.inputs[0]] if traits.short_name(op) == "getitem" else op
    inputs = tuple(values[name] for name in made.inputs)
    is_constant = all(source.is_constant for source in inputs)
    if op.name in tracer.results:
        tensors[op.name] = tracer.results[op.name]
    elif traits.is_exact(op) or op.name in tracer.shapes:
        # The tracer keeps no views.
        try:
            tensors[op.name] = op.apply(tensors) if op.name not in tracer.fresh else None
        except (KeyError, RuntimeError, TypeError):
            tensors[op.name] = None
    tensor, first = tensors.get(op.name), inputs[0].tensor if inputs else None
    only_moves = made is op and (traits.only_rearranges(op) or traits.reorders(op))
    only_moves = only_moves and _have_same_elements(tensor, first)
    numbers = [each for each in plain_arguments(made) if type(each) in (int, float)]
    value = _value(op.name, tensor, is_constant=is_constant, only_moves=only_moves)
    value.op, value.inputs = traits.short_name(made), inputs[:1] if only_moves else inputs
    value.module, value.source = op.operator.module, op.operator.source
    value.numbers = tuple(numbers)
    if traits.is_product(made):
        of_weights = filter(None, (s.original.operands for s in inputs if s.is_constant))
        is_float32 = tracer.dtypes.get(op.name) is torch.float32
        value.operands = next(of_weights, operands_on(tracer.device, made) if is_float32 else None)
    return value


def _value(name: str, tensor: Any, **known: Any) -> RawValue:
    tensor = tensor if is_dense(tensor) and not tensor.is_quantized else None
    is_low = tensor is not None and tensor.dtype in LOW_PRECISION
    return RawValue(name, tensor, precision=format_name(tensor.dtype) if is_low else None, **known)


def _on_cpu(value: Any) -> Any:
    return value.cpu() if is_dense(value) else value


def _have_same_elements(first: Any, second: Any) -> bool:
    if not (is_dense(first) and is_dense(second)) or first.numel() != second.numel():
        return False
    return first.dtype == second.dtype or (first.is_floating_point() and second.is_floating_point())


def _joins(call: TracedCall, values: dict[str, RawValue]) -> Iterator[tuple[RawValue, RawValue]]:
    """Joins what a module's operator gave in each of its calls, as when tokens come one by one."""
    groups: dict[Hashable, list[RawValue]] = defaultdict(list)
    counts: Counter[Hashable] = Counter()
    for name, entry in zip(call.tracer.ops, call.entries, strict=True):
        value = values.get(name)
        if value and value.op and value.tensor is not None and not value.only_moves:
            line = value.module, value.source, value.op
            counts[line, entry] += 1
            groups[line, counts[line, entry]] += [] if value.is_constant else [value]
    for first, *others in (parts for parts in groups.values() if len(parts) > 1):
        tensor = _joined([part.tensor for part in (first, *others)])
        if tensor is not None:
            joined = _value(f"{first.name} in {len(others) + 1} calls", keep(tensor))
            joined.inputs, joined.is_joined = (first, *others), True
            yield first, joined


def _joined(parts: list[Any]) -> Tensor | None:
    if len({(part.dim(), part.dtype) for part in parts}) > 1:
        return None
    varying = [dim for dim in range(parts[0].dim()) if len({p.shape[dim] for p in parts}) > 1]
    if len(varying) > 1:
        return None
    return torch.cat(parts, varying[0]) if varying else torch.stack(parts)
