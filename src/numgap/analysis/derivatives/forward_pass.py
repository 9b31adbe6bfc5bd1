"""A Function's forward as a plain function of its tensors: from its trace, or by running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numgap.frontend.backward.draws import Draws, SharedDraws
from numgap.frontend.backward.functions import CustomCall
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role, Values, evaluate_ops

Forward = Callable[[Tensor], list[Tensor]]
"""Takes one argument's value, and returns the outputs that get a gradient."""


@dataclass(frozen=True, eq=False)
class TracedForward:
    ops: tuple[Op, ...]
    inputs: tuple[str, ...]
    """All that it reads from outside."""
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, graph: ReferenceGraph, call: CustomCall, outputs: Sequence[str]) -> TracedForward:
        own = (graph.ops[name] for name in call.forward if name in graph.ops)
        ops = tuple(op for op in own if op.role is Role.CALL)
        given = (ref.name for ref in call.arguments if isinstance(ref, Ref))
        read = dict.fromkeys([*given, *outputs, *(name for op in ops for name in op.inputs)])
        made = {op.name for op in ops}
        return cls(ops, tuple(name for name in read if name not in made), tuple(outputs))

    def __call__(self, values: Mapping[str, Any]) -> list[Tensor]:
        given: Values = {name: values[name] for name in self.inputs}
        results = evaluate_ops(self.ops, given, Op.apply, self.outputs)
        return [results[name] for name in self.outputs]

    def derivative(
        self, values: Mapping[str, Any], name: str, incoming: Sequence[Tensor]
    ) -> Tensor:
        """Returns autograd's gradient of one input. It can be differentiated again."""
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad():
            own = values[name]
            own = own.view_as(own) if own.requires_grad else own.detach().requires_grad_()
            pairs = zip(self({**values, name: own}), incoming, strict=True)
            used = [(y, gradient.to(y.dtype)) for y, gradient in pairs if y.requires_grad]
            if not used:
                return torch.zeros_like(own)
            outputs, gradients = zip(*used, strict=True)
            return torch.autograd.grad(
                outputs, own, gradients, create_graph=is_nested, materialize_grads=True
            )[0]


def is_traceable(graph: ReferenceGraph, call: CustomCall, values: Values) -> bool:
    """Whether the forward's trace shows all that its outputs depend on."""
    for op in (graph.ops[name] for name in call.forward if name in graph.ops):
        value = values.get(op.name)
        is_float = isinstance(value, float) or (
            isinstance(value, Tensor) and value.is_floating_point()
        )
        is_from_outside = op.role is not Role.CALL and not (op.attribute or op.is_drawn)
        if is_foreign(op) or (is_float and (is_from_outside or op.reaches_python)):
            return False
    return True


def is_foreign(op: Op) -> bool:
    """Whether it is an operator from outside torch, whose own derivative is no evidence."""
    schema = getattr(op.function, "_schema", None)
    return schema is not None and not schema.name.startswith("aten::")


def real_forward(
    call: CustomCall,
    values: Mapping[str, Any],
    dtypes: Mapping[str, torch.dtype] | None,
    name: str,
    kept: Sequence[int],
) -> Forward:
    """Runs the Function itself, in `dtypes` or else in float64. `kept` picks its outputs."""

    def forward(value: Tensor) -> list[Tensor]:
        def argument(each: Any) -> Any:
            if not isinstance(each, Ref):
                return each
            own = value if each.name == name else values[each.name]
            return own.to(dtypes[each.name] if dtypes else own.dtype, copy=True)

        with torch.no_grad(), torch.random.fork_rng(devices=[]), SharedDraws(Draws()):
            torch.set_rng_state(call.random_state)
            result = call.kind.apply(*map(argument, call.arguments))
        outputs = result if isinstance(result, tuple) else (result,)
        return [outputs[index].double() for index in kept]

    return forward
