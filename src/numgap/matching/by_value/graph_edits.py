"""Changes to a reference graph that leave the float model as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from numgap.frontend.export.graph_builder import live_ops
from numgap.ir import traits
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role
from numgap.ir.qdq import QDQ


@dataclass
class NewQDQ:
    """A Q/DQ pair on an operator's result, for some of its readers."""

    name: str
    source: Op
    qdq: QDQ
    readers: set[str] = field(default_factory=set)


def with_qdqs(graph: ReferenceGraph, added: Iterable[NewQDQ]) -> ReferenceGraph:
    after: dict[str, list[Op]] = defaultdict(list)
    renamed: dict[str, dict[str, str]] = defaultdict(dict)
    for new in added:
        source = new.source
        written = replace(source.operator, name=new.name, op="qdq")
        op = Op(new.name, Role.QDQ, written, args=(Ref(source.name),), inputs=(source.name,))
        op.qdq, op.is_constant = new.qdq, source.is_constant
        after[source.name].append(op)
        for reader in new.readers:
            renamed[reader][source.name] = new.name
    if not after:
        return graph
    ops = (each for op in graph.ops.values() for each in (op, *after.get(op.name, ())))
    return ReferenceGraph([op.reading(renamed.get(op.name, {})) for op in ops], {})


def with_biases_apart(graph: ReferenceGraph) -> ReferenceGraph:
    """Splits each linear layer in two, for a runtime that rounds before it adds the bias."""
    return _with_operands_apart(
        graph, lambda op: traits.short_name(op) == "linear", {"bias": "add"}
    )


def with_gains_apart(graph: ReferenceGraph) -> ReferenceGraph:
    """Splits off a layer norm's gain and bias, for a converter that moves them into a layer."""

    def may_fold(op: Op) -> bool:
        readers = set(map(traits.short_name, graph.users[op.name]))
        if traits.short_name(op) != "layer_norm" or readers != {"linear"}:
            return False
        # A gain of 1 and a bias of 0 leave the norm's own result to be seen.
        given = op.named_arguments()
        pairs = ((given.get("weight"), 1), (given.get("bias"), 0))
        held = ((graph.ops[x.name], none) for x, none in pairs if isinstance(x, Ref))
        return any(x.role is not Role.CONSTANT or (x.value != none).any() for x, none in held)

    return _with_operands_apart(graph, may_fold, {"weight": "mul", "bias": "add"})


def _with_operands_apart(
    graph: ReferenceGraph, is_split: Callable[[Op], bool], operators: Mapping[str, str]
) -> ReferenceGraph:
    """`operators` has the one that then applies each optional argument, in their order."""
    ops: list[Op] = []
    renamed: dict[str, str] = {}
    for op in graph.ops.values():
        op = op.reading(renamed)
        given = op.named_arguments() if is_split(op) else {}
        apart = {key: given[key] for key in operators if isinstance(given.get(key), Ref)}
        if not apart:
            ops.append(op)
            continue
        rest = given | dict.fromkeys(apart)
        names = tuple(dict.fromkeys(x.name for x in rest.values() if isinstance(x, Ref)))
        args, kwargs = (*rest.values(),)[: len(op.args)], {key: rest[key] for key in op.kwargs}
        ops.append(replace(op, args=args, kwargs=kwargs, inputs=names))
        for key, operand in apart.items():
            renamed[op.name] = name = f"{op.name}+{key}"
            step = replace(op, name=name, args=(Ref(ops[-1].name), operand), kwargs={})
            step.function = getattr(torch.ops.aten, operators[key]).Tensor
            step.inputs = ops[-1].name, operand.name
            step.operator = replace(op.operator, name=name, op=f"aten.{operators[key]}")
            ops.append(step)
    return ReferenceGraph(ops, {})


def with_outputs(graph: ReferenceGraph, outputs: Sequence[Op]) -> ReferenceGraph:
    """Gives the graph these outputs, and drops what only the others needed."""
    inner = [op for op in graph.ops.values() if op.role is not Role.OUTPUT]
    ops = {op.name: op for op in (*inner, *outputs)}
    return ReferenceGraph(list(live_ops(ops, with_python_reads=True).values()), {})
