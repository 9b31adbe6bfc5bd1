"""What can be checked of a file before it runs: its inputs, its outputs and its quantization."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from numgap.formats.executorch.pte_data import PteData
from numgap.formats.flatbuffers.flatbuffer import Table
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.passes.program import Program
from numgap.targets.executorch.prebuilt.steps import PteListing, PteSlot
from numgap.targets.executorch.prebuilt.stored import parts_of, stored_in
from numgap.targets.executorch.prebuilt.vocabulary import has_same_qparams, static_qparams

_SAME_QUANTIZER = (
    "Give the quantizer and the calibration samples that it was built with, or the quantized "
    "model as a .pt2 file."
)
_SAME_MODEL = "Give the model and the example inputs that it was built from."


def objections(
    program: Program, listing: PteListing, method: Table, data: PteData
) -> Iterator[str]:
    """Each says what differs, and what to do."""
    yield from (f"{text}. {_SAME_MODEL}" for text in _of_signature(program, listing, method))
    if not listing.has_closed_steps and any(map(_is_quantized, listing.slots)):
        yield from _of_rounded_weights(program.graph, listing, data)
    yield from (f"{text}. {_SAME_QUANTIZER}" for text in _of_roundings(program.graph, listing))


def where(op: Op) -> str:
    module, source = op.operator.module, op.operator.source
    line = source and f"{source.file}:{source.line}"
    return f"{module} ({line})" if module and line else module or line or op.name


def _of_signature(program: Program, listing: PteListing, method: Table) -> Iterator[str]:
    examples = [node.meta.get("val") for node in program.module.graph.find_nodes(op="placeholder")]
    if len(examples) != len(listing.inputs):
        yield f"it takes {len(listing.inputs)} inputs, and the model {len(examples)}"
    if len(listing.outputs) < program.graph.output_count:
        yield f"it has {len(listing.outputs)} outputs, and the model {program.graph.output_count}"
    values = method["values"]
    for number, (example, slot) in enumerate(zip(examples, listing.inputs, strict=False)):
        if isinstance(example, Tensor) != (slot is not None):
            yield f"input {number} is a tensor for only one of the two"
        elif slot and isinstance(example, Tensor):
            dtype = str(example.dtype).removeprefix("torch.")
            is_dynamic = values[method["inputs"][number]]["val"].table["shape_dynamism"]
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


def _of_roundings(graph: ReferenceGraph, listing: PteListing) -> Iterator[str]:
    roundings = graph.with_role(Role.QDQ)
    others = [op for op in graph.ops.values() if "quantize" in op.operator.op]
    if not roundings and not others:
        if any(map(_is_quantized, listing.slots)):
            yield "it is quantized, and the model is not"
        return
    all_qparams = {op: qparams for op in roundings if (qparams := static_qparams(op))}
    known = [*all_qparams.values()]
    known += [op.args[1:3] for op in others if op.args[1:] and isinstance(op.args[1], float)]
    in_file = {slot.qparams for slot in listing.slots if slot.qparams and slot.varies}
    if not listing.has_closed_steps:
        if not any(map(_is_quantized, listing.slots)) and roundings:
            yield "the model is quantized, and it is not"
        for op, qparams in all_qparams.items():
            # Quantization stores a rounded buffer as a constant, which the analysis will find.
            is_fed = not op.is_constant and graph.ops[op.inputs[0]].role is not Role.STATE_READ
            if is_fed and not any(
                has_same_qparams(qparams, slot.qparams) for slot in listing.slots
            ):
                yield f"it has no tensor with the scale {qparams[0]:.6g} of {where(op)}"
        dynamic = next((op for op in roundings if op.qdq and op.qdq.is_dynamic), None)
        if dynamic and not any(map(_is_dynamic, listing.slots)):
            yield f"it does not quantize dynamically, as the model does in {where(dynamic)}"
    for qparams in in_file:
        if not any(has_same_qparams(qparams, other) for other in known):
            yield f"it has a tensor with the scale {qparams[0]:.6g}, which the model has not"


def _is_quantized(slot: PteSlot) -> bool:
    name = slot.step.name if slot.step else ""
    return slot.dtype.startswith("q") or "quantize" in name or name.startswith("embedding_")


def _is_dynamic(slot: PteSlot) -> bool:
    return slot.range_dims is not None or bool(slot.step and "choose_qparams" in slot.step.name)


def _of_rounded_weights(graph: ReferenceGraph, listing: PteListing, data: PteData) -> Iterator[str]:
    """Rounding's own noise could hide weights that differ a little, so all are looked for."""
    weights = [
        (op, weight.value)
        for op in graph.with_role(Role.QDQ)
        if (weight := graph.ops[op.inputs[0]]).role is Role.CONSTANT and weight.value.numel() > 1
    ]
    sizes = {weight.numel() for _, weight in weights}
    codes, floats = set(), set()
    for slot in (s for s in listing.slots if s.content is not None and s.size in sizes):
        tensor = stored_in(slot, data)[0].tensor
        if not tensor.is_floating_point():
            codes.add(_summary(tensor))
        elif any(step.name.startswith("quantize_") for step in slot.users):
            floats.add(slot.size)
    is_packed = any(slot.step and slot.step.name.endswith("bit") for slot in listing.slots)
    for op, weight in weights:
        if weight.numel() in floats or _summary(parts_of(op, weight)[0]) in codes:
            continue
        if not (is_packed and "embedding" in graph.users[op.name][0].operator.op):
            yield (
                f"it does not hold the quantized weights of {where(op)}. Give the checkpoint and "
                "the quantizer that it was built with."
            )


def _summary(codes: Tensor) -> tuple[int, ...]:
    """How often each code occurs, which no order of dimensions changes."""
    flat = codes.reshape(-1).to(torch.int16).to(torch.uint8)
    return tuple(torch.bincount(flat, minlength=256).tolist())
