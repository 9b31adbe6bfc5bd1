"""Lists the nodes of a `.pte` file, as far as it holds them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from numgap.formats.executorch.pte_instructions import (
    JUMP,
    MOVE,
    PteInstruction,
    PteTensor,
    read_instructions,
)
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, XnnpackBlob
from numgap.formats.files import reading
from numgap.results.delegation import DelegationNode, Lowered, Partition, Refusal, is_bookkeeping
from numgap.results.source.inherited_places import is_quantizer_op
from numgap.results.source.provenance import SourceLine
from numgap.results.source.stack_frames import is_users_file
from numgap.targets.executorch.delegation.leftovers import without_partitioner

KIND = "a .pte program"


def list_pte_nodes(file_name: str, data: bytes, *, for_xnnpack: bool) -> Lowered:
    with reading(file_name, KIND, data[:64]):
        instructions = read_instructions(data)
    lowered = Lowered(has_jumps=any(item.name == JUMP for item in instructions))
    backends = {item.name for item in instructions if item.is_delegate}
    explain = _Explainer(for_xnnpack or XNNPACK_BACKEND in backends, bool(backends))
    writers: dict[Hashable, str] = {}
    for item in instructions:
        known = (writers.get((item.method, tensor.place)) for tensor in item.inputs)
        inputs = list(dict.fromkeys(name for name in known if name))
        op = item.name.replace("::", ".").replace("executorch_prim.et_view", "aten.view_copy")
        if item.is_delegate:
            name = f"partition {len(lowered.partitions)}"
            if item.blob is not None:
                lowered.nodes += _inner_nodes(item, item.blob, len(lowered.partitions))
            is_open = item.blob is not None
            lowered.partitions.append(
                Partition(item.name, item.method, item.number, is_open, 0, inputs)
            )
        elif is_bookkeeping(op) or item.name in (JUMP, MOVE):
            name = next(iter(inputs), "")
        else:
            name = f"{op.rpartition('.')[2]}_{item.number}"
            node = DelegationNode(name, op, False, inputs, _describe(item.outputs), item.method)
            node.lines = [SourceLine(*f) for f in item.frames if is_users_file(f[0])][-1:]
            node.instruction = item.number
            node.cause, node.reason = explain(op, item)
            lowered.nodes.append(node)
        writers |= {(item.method, tensor.place): name for tensor in item.outputs}
    lowered.notes.append(
        "A .pte file holds no modules, and lines only if it was emitted with stack traces. Its "
        "delegates' nodes are the back end's own, and views are no nodes, so counts differ from "
        "the model's."
    )
    if closed := sorted({p.backend for p in lowered.partitions if not p.is_open}):
        lowered.notes.append(f"numgap cannot open {' and '.join(closed)}, so coverage is unknown.")
    return lowered


def _inner_nodes(call: PteInstruction, blob: XnnpackBlob, partition: int) -> list[DelegationNode]:
    names = {node.output: f"{node.kind}_{call.number}_{i}" for i, node in enumerate(blob.nodes)}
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


def _describe(tensors: list[PteTensor]) -> str:
    return ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)


class _Explainer:
    def __init__(self, asks_xnnpack: bool, has_delegates: bool) -> None:
        self._asks_xnnpack, self._has_delegates = asks_xnnpack, has_delegates
        self._configs: Any = None

    def __call__(self, op: str, item: PteInstruction) -> tuple[Refusal, str]:
        if not self._asks_xnnpack:
            return without_partitioner(self._has_delegates)
        from numgap.targets.executorch.delegation import refusals

        if op == "aten.copy_":
            return refusals.WRITE_BACK
        self._configs = self._configs or refusals.configs_of(refusals.default_partitioner())
        if is_quantizer_op(op):
            return "neighbour", f"XNNPACK did not take the operator that this {op} belongs to."
        if not any(key.partition(".")[0] == op.rpartition(".")[2] for key in self._configs):
            return "operator", f"XNNPACK has no support for {op}."
        dtypes = dict.fromkeys(tensor.dtype for tensor in (*item.inputs, *item.outputs))
        if others := [dtype for dtype in dtypes if dtype not in ("float32", "float16")]:
            return "dtype", f"XNNPACK does not take {op} in {' and '.join(others)}."
        return "unknown", f"XNNPACK supports {op}, and the file does not tell why not this one."
