"""Checks a file's inputs, outputs and quantization against the model's, before it runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.pte_method import PteMethod
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.matching.distance import has_same_qparams, static_qparams
from numgap.matching.raw_graph import RawGraph, RawTensor
from numgap.passes.program import Program
from numgap.targets.executorch.prebuilt.stored import parts_of, stored_in

_SAME_QUANTIZER = (
    "Give the quantizer and the calibration samples that it was built with, or the quantized "
    "model as a .pt2 file."
)
_SAME_MODEL = "Give the model and the example inputs that it was built from."


def objections(program: Program, raw_graph: RawGraph, method: PteMethod) -> Iterator[str]:
    """Yield a text for each difference, which also says what to do."""
    yield from (f"{text}. {_SAME_MODEL}" for text in _of_signature(program, raw_graph, method))
    if not raw_graph.has_closed_nodes and any(map(_is_quantized, raw_graph.slots)):
        yield from _of_quantized_weights(program.graph, raw_graph, method.pte)
    yield from (f"{text}. {_SAME_QUANTIZER}" for text in _of_qdq_pairs(program.graph, raw_graph))


def where(op: Op) -> str:
    module, source = op.operator.module, op.operator.source
    line = source and f"{source.file}:{source.line}"
    return f"{module} ({line})" if module and line else module or line or op.name


def _of_signature(program: Program, raw_graph: RawGraph, method: PteMethod) -> Iterator[str]:
    examples = [node.meta.get("val") for node in program.module.graph.find_nodes(op="placeholder")]
    yield from input_objections(examples, raw_graph, method)
    if len(raw_graph.outputs) < program.graph.output_count:
        yield f"it has {len(raw_graph.outputs)} outputs, and the model {program.graph.output_count}"


def input_objections(examples: list[Any], raw_graph: RawGraph, method: PteMethod) -> Iterator[str]:
    if len(examples) != len(raw_graph.inputs):
        yield f"it takes {len(raw_graph.inputs)} inputs, and the model {len(examples)}"
    for number, (example, slot) in enumerate(zip(examples, raw_graph.inputs, strict=False)):
        if isinstance(example, Tensor) != (slot is not None):
            yield f"input {number} is a tensor for only one of the two"
        elif slot and isinstance(example, Tensor):
            dtype = str(example.dtype).removeprefix("torch.")
            is_dynamic = method.tensors(method.inputs[number])[0].is_dynamic
            if dtype != slot.dtype or not _fits(example.shape, slot.shape, is_dynamic):
                yield (
                    f"its input {number} is {slot.dtype}{list(slot.shape)}, and the model's "
                    f"{dtype}{list(example.shape)}"
                )


def _fits(shape: Any, bounds: tuple[int, ...], is_dynamic: bool) -> bool:
    return len(shape) == len(bounds) and all(
        not isinstance(size, int) or size == bound or (is_dynamic and size < bound)
        for size, bound in zip(shape, bounds, strict=True)
    )


def _of_qdq_pairs(graph: ReferenceGraph, raw_graph: RawGraph) -> Iterator[str]:
    pairs = graph.with_role(Role.QDQ)
    others = [op for op in graph.ops.values() if "quantize" in op.operator.op]
    if not pairs and not others:
        if any(map(_is_quantized, raw_graph.slots)):
            yield "it is quantized, and the model is not"
        return
    all_qparams = {op: qparams for op in pairs if (qparams := static_qparams(op))}
    known = [*all_qparams.values()]
    known += [op.args[1:3] for op in others if op.args[1:] and isinstance(op.args[1], float)]
    in_file = {slot.qparams for slot in raw_graph.slots if slot.qparams and slot.varies}
    if not raw_graph.has_closed_nodes:
        if not any(map(_is_quantized, raw_graph.slots)) and pairs:
            yield "the model is quantized, and it is not"
        for op, qparams in all_qparams.items():
            # Quantization stores a quantized buffer as a constant, which the analysis will find.
            is_fed = not op.is_constant and graph.ops[op.inputs[0]].role is not Role.STATE_READ
            if is_fed and not any(
                has_same_qparams(qparams, slot.qparams) for slot in raw_graph.slots
            ):
                yield f"it has no tensor with the scale {qparams[0]:.6g} of {where(op)}"
        dynamic = next((op for op in pairs if op.qdq and op.qdq.is_dynamic), None)
        if dynamic and not any(map(_is_dynamic, raw_graph.slots)):
            yield f"it does not quantize dynamically, as the model does in {where(dynamic)}"
    for qparams in in_file:
        if not any(has_same_qparams(qparams, other) for other in known):
            yield f"it has a tensor with the scale {qparams[0]:.6g}, which the model has not"


def _is_quantized(slot: RawTensor) -> bool:
    name = slot.producer.name if slot.producer else ""
    return slot.dtype.startswith("q") or "quantize" in name or name.startswith("embedding_")


def _is_dynamic(slot: RawTensor) -> bool:
    return slot.range_dims is not None or bool(
        slot.producer and "choose_qparams" in slot.producer.name
    )


def _of_quantized_weights(
    graph: ReferenceGraph, raw_graph: RawGraph, data: PteFile
) -> Iterator[str]:
    """Rounding's own noise could hide weights that differ a little, so all are looked for."""
    weights = [
        (op, weight.value)
        for op in graph.with_role(Role.QDQ)
        if (weight := graph.ops[op.inputs[0]]).role is Role.CONSTANT and weight.value.numel() > 1
    ]
    sizes = {weight.numel() for _, weight in weights}
    integers, floats = set(), set()
    for slot in (s for s in raw_graph.slots if s.content is not None and s.size in sizes):
        tensor = stored_in(slot, data)[0].tensor
        if not tensor.is_floating_point():
            integers.add(_summary(tensor))
        elif any(node.name.startswith("quantize_") for node in slot.users):
            floats.add(slot.size)
    is_packed = any(
        slot.producer and slot.producer.name.endswith("bit") for slot in raw_graph.slots
    )
    for op, weight in weights:
        if weight.numel() in floats or _summary(parts_of(op, weight)[0]) in integers:
            continue
        if not (is_packed and "embedding" in graph.users[op.name][0].operator.op):
            yield (
                f"it does not hold the quantized weights of {where(op)}. Give the checkpoint and "
                "the quantizer that it was built with."
            )


def _summary(integers: Tensor) -> tuple[int, ...]:
    """Count how often each integer occurs, which no order of dimensions changes."""
    flat = integers.reshape(-1).to(torch.int16).to(torch.uint8)
    return tuple(torch.bincount(flat, minlength=256).tolist())
