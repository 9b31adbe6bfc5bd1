"""Writes up each gradient, and finds where one becomes NaN in the reference too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from numgap.analysis.diagnosis import Diagnosis
from numgap.frontend.backward.step import is_vanishing
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Values, traced_outputs
from numgap.ir.trace import LineFault
from numgap.numerics.closeness import BandSums
from numgap.numerics.metrics import all_finite, measure
from numgap.pipeline.assess.stage_findings import add_fault
from numgap.pipeline.capture import Capture
from numgap.results.comparison import Gradient, SiteTensors
from numgap.traversal import reachable

_MOST_NAMED = 3


def gradients_of(graph: ReferenceGraph, sums: Sequence[BandSums]) -> list[Gradient]:
    def figures(op: Op, own: BandSums) -> Gradient:
        whole, vanishes = own.whole, is_vanishing(op)
        squares = (whole.signal, max(whole.signal + 2 * whole.overlap + whole.error, 0.0))
        norm, target_norm = map(math.sqrt, (0.0, whole.error) if vanishes else squares)
        counts = (whole.reference_nonfinite, whole.target_nonfinite)
        cosine = whole.metrics().cosine
        return Gradient(
            op.attribute, own.snr_db, cosine, norm, target_norm, whole.max_abs, *counts, vanishes
        )

    return [figures(*pair) for pair in zip(graph.gradients, sums, strict=True)]


def notes_on(gradients: Sequence[Gradient]) -> Iterator[str]:
    if names := [each.name for each in gradients if each.vanishes]:
        yield (
            f"The gradient of {_listed(names)} is zero but for rounding, so its figures are "
            "against the values that cancel."
        )
    zeros = (each for each in gradients if each.norm == each.target_norm == 0)
    if names := [each.name for each in zeros if not (each.vanishes or each.reference_nonfinite)]:
        yield f"The gradient of {_listed(names)} is zero or missing on both sides."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more


def diagnose_nonfinite(run: Capture) -> Diagnosis:
    """Blames the operator that makes a gradient NaN or infinite on both sides."""
    diagnosis, graph, count = Diagnosis(), run.program.graph, run.own_outputs
    for call, sample in enumerate(run.samples if graph.gradients else ()):
        seen = traced_outputs(run.trace)[call]
        triples = zip(graph.gradients, sample.reference[count:], seen[count:], strict=True)
        ends = [op for op, right, own in triples if not (all_finite(right) or all_finite(own))]
        if not ends:
            continue
        op, tensor = _origin(run, call, ends[0])
        made, kind = int((~tensor.isfinite()).sum()), "NaN" if tensor.isnan().any() else "infinite"
        forward = graph.ops.get(op.forward)
        actor = (
            f"The backward of the {traits.short_name(forward)}"
            if forward
            else f"The {traits.short_name(op)}"
        )
        text = (
            f"{actor} makes {made:,} of its values {kind}, in the reference too. "
            f"They reach {len(ends)} of the {len(graph.gradients)} gradients."
        )
        if op.is_backward:
            text += (
                " Look for a point without a derivative, such as the root of 0, also in a branch "
                "that where() or a mask drops."
            )
        evidence = {"nonfinite": float(made), "first_sample": sample.number}
        fault = LineFault.at(op.operator, "nonfinite", text)
        tensors = [SiteTensors(tensor, tensor, tensor)] * len(run.samples)
        name, metrics = f"{op.name}:nonfinite", measure([(tensor, tensor)])
        add_fault(diagnosis, name, "target", fault, metrics, 1.0, evidence, tensors)
        for record in (diagnosis.sites[0], diagnosis.findings[0]):
            record.ops = [op.operator.op]
            record.direction = "backward" if op.is_backward else "forward"
            # A model that gives NaN computes what it says. Its derivative is then no number.
            record.fault = op.is_backward
        break
    return diagnosis


def _origin(run: Capture, call: int, end: Op) -> tuple[Op, Tensor]:
    """Follows values that are not finite back from a gradient, through its own pass first.

    A forward result may hold them harmlessly, as a mask does, unless an output has NaN too.
    """
    graph, spoiled = run.program.graph, dict[Op, Any]()

    def note(index: int, op: Op, value: Any, values: Values) -> Any:
        parts = value if isinstance(value, tuple | list) else [value]
        if index == call and any(isinstance(t, Tensor) and not all_finite(t) for t in parts):
            spoiled[op] = None
        return value

    flat = [sample.flat for sample in run.samples[: call + 1]]
    outputs = graph.outputs_for(flat, note)[call][: run.own_outputs]
    is_forward = any(output.isnan().any() for output in outputs)

    def sources(op: Op) -> list[Op]:
        own = (graph.ops[name] for name in op.inputs)
        return [each for each in own if each in spoiled and (is_forward or each.is_backward)]

    # The backward pass reads what was saved through aliases, which make nothing.
    op = min(
        reachable([end], sources),
        key=lambda op: (op.is_backward and traits.is_exact(op), graph.position[op.name]),
    )
    value = graph.run(flat, only=[op.name])[call][op.name]
    parts = value if isinstance(value, tuple | list) else [value]
    return op, next((t for t in parts if isinstance(t, Tensor) and not all_finite(t)), parts[0])
