"""Lists the nodes of a `.pte` file, as far as it holds them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from numgap.formats.executorch.pte_method import (
    DELEGATE,
    JUMP,
    PteCall,
    read_instructions,
)
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, XnnpackBlob
from numgap.formats.files import PTE, reading
from numgap.results.delegation import DelegationNode, Lowered, Partition, Refusal, is_bookkeeping
from numgap.results.source.inherited_places import is_quantizer_op
from numgap.results.source.provenance import SourceLine
from numgap.results.source.stack_frames import is_users_file
from numgap.targets.executorch.delegation.leftovers import without_partitioner


def list_pte_nodes(file_name: str, data: Any, *, for_xnnpack: bool) -> Lowered:
    with reading(file_name, PTE, data[:64]):
        calls = read_instructions(data)
    lowered = Lowered(has_jumps=any(call.instruction.kind == JUMP for call in calls))
    backends = {call.instruction.name for call in calls if call.instruction.kind == DELEGATE}
    writers: dict[Hashable, str] = {}
    for call in calls:
        item, known = call.instruction, (writers.get((call.method, t.place)) for t in call.inputs)
        inputs = list(dict.fromkeys(name for name in known if name))
        op = item.name.replace("::", ".").replace("executorch_prim.et_view", "aten.view_copy")
        if item.kind == DELEGATE:
            name = f"partition {len(lowered.partitions)}"
            if call.blob is not None:
                lowered.nodes += _inner_nodes(call, call.blob, len(lowered.partitions))
                made = (v for v in call.blob.values.values() if not (v.is_constant or v.is_input))
                if any(value.datatype.startswith("q") for value in made):
                    lowered.quantized.append(len(lowered.partitions))
            partition = Partition(item.name, call.method, item.number, bool(call.blob), 0, inputs)
            lowered.partitions.append(partition)
        elif not op or is_bookkeeping(op):
            name = next(iter(inputs), "")
        else:
            name = f"{op.rpartition('.')[2]}_{item.number}"
            result = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in call.outputs)
            node = DelegationNode(name, op, False, inputs, result, call.method)
            node.lines = [SourceLine(*f) for f in call.frames if is_users_file(f[0])][-1:]
            node.instruction = item.number
            can_ask = for_xnnpack or XNNPACK_BACKEND in backends
            why = _why_not(op, call) if can_ask else without_partitioner(bool(backends))
            node.cause, node.reason = why
            lowered.nodes.append(node)
        writers |= {(call.method, tensor.place): name for tensor in call.outputs}
    lowered.notes.append(
        "A .pte file holds no modules, and lines only if it was emitted with stack traces. Its "
        "delegates' nodes are the back end's own, and views are no nodes, so counts differ from "
        "the model's."
    )
    if closed := sorted({p.backend for p in lowered.partitions if not p.is_open}):
        lowered.notes.append(f"numgap cannot open {' and '.join(closed)}, so coverage is unknown.")
    return lowered


def _inner_nodes(call: PteCall, blob: XnnpackBlob, partition: int) -> list[DelegationNode]:
    number = call.instruction.number
    names = {node.output: f"{node.kind}_{number}_{i}" for i, node in enumerate(blob.nodes)}
    return [
        DelegationNode(
            name=names[node.output],
            op=f"xnnpack.{node.kind}",
            delegated=True,
            inputs=[names[value] for value in node.inputs if value in names],
            result=f"{made.datatype}{list(made.dims)}"
            if (made := blob.values.get(node.output))
            else "",
            method=call.method,
            partition=partition,
        )
        for node in blob.nodes
    ]


def _why_not(op: str, call: PteCall) -> tuple[Refusal, str]:
    """Say what XNNPACK has against a kernel, as far as its name and its types tell."""
    from numgap.targets.executorch.delegation import refusals

    if op == "aten.copy_":
        return refusals.WRITE_BACK
    if is_quantizer_op(op):
        return "neighbour", f"XNNPACK did not take the operator that this {op} belongs to."
    if not any(
        key.partition(".")[0] == op.rpartition(".")[2] for key in refusals.default_targets()
    ):
        return "operator", f"XNNPACK has no support for {op}."
    dtypes = dict.fromkeys(tensor.dtype for tensor in (*call.inputs, *call.outputs))
    if others := [dtype for dtype in dtypes if dtype not in ("float32", "float16")]:
        return "dtype", f"XNNPACK does not take {op} in {' and '.join(others)}."
    return "unknown", f"XNNPACK supports {op}, and the file does not tell why not this one."
