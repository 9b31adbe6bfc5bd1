"""Changes to a reference graph that leave the float model as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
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
    ops: list[Op] = []
    renamed: dict[str, str] = {}
    for op in graph.ops.values():
        op = op.reading(renamed)
        given = op.named_arguments()
        if traits.short_name(op) != "linear" or not isinstance(bias := given.get("bias"), Ref):
            ops.append(op)
            continue
        operands = given["input"], given["weight"]
        names = tuple(dict.fromkeys(each.name for each in operands))
        ops.append(replace(op, args=operands, kwargs={}, inputs=names))
        renamed[op.name] = name = f"{op.name}+bias"
        added = replace(op, name=name, args=(Ref(op.name), bias), kwargs={})
        added.function, added.inputs = torch.ops.aten.add.Tensor, (op.name, bias.name)
        added.operator = replace(op.operator, name=name, op="aten.add")
        ops.append(added)
    return ReferenceGraph(ops, {})


def with_outputs(graph: ReferenceGraph, outputs: Sequence[Op]) -> ReferenceGraph:
    """Gives the graph these outputs, and drops what only the others needed."""
    inner = [op for op in graph.ops.values() if op.role is not Role.OUTPUT]
    ops = {op.name: op for op in (*inner, *outputs)}
    return ReferenceGraph(list(live_ops(ops, with_python_reads=True).values()), {})
