"""Reduces the reference graph to the operators that a reader knows, and puts the sites on them."""

from __future__ import annotations

from collections.abc import Mapping

from numgap.analysis.measurement import Measurement
from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.results.report.graph_summary import Limits, Placement, SummaryNode


def placement_of(measurement: Measurement, blamed: Op, end: Op, *, is_kernel: bool) -> Placement:
    """`end` gives the site's tensor."""
    kernel = measurement.kernel(end.name) if is_kernel else None
    limits = _limits(measurement, end) if end.qdq else None
    return Placement(blamed.name, bool(kernel and kernel.fused), limits)


def nodes_of(graph: ReferenceGraph, placements: Mapping[str, Placement]) -> list[SummaryNode]:
    blamed = {placement.node for placement in placements.values()}
    origins = {result.name: origin for origin, own in graph.results.items() for result in own}
    nodes = []
    # For each operator, the nearest nodes that its result comes from.
    makers: dict[str, list[str]] = {}
    for name, op in graph.ops.items():
        given = () if op.is_size else op.inputs
        makers[name] = inputs = list(dict.fromkeys(m for each in given for m in makers[each]))
        is_hidden = op.is_constant or op.role is Role.QDQ
        if name in blamed or not (
            is_hidden or (op.role is Role.CALL and traits.is_bookkeeping(op))
        ):
            written = op.operator
            # An input or output has borrowed its neighbour's module, but is not inside it.
            is_outer = op.role in (Role.INPUT, Role.OUTPUT) and name not in blamed
            stack = [] if is_outer or not written.source else [written.source, *written.callers]
            module = "" if is_outer else written.module
            nodes.append(
                SummaryNode(name, written.op, module, inputs, stack, origins.get(name, name))
            )
            makers[name] = [name]
    return nodes


def _limits(measurement: Measurement, op: Op) -> Limits:
    assert op.qdq is not None
    calls = measurement.actual if op.qdq.is_dynamic else measurement.actual[:1]
    all_qparams = [measurement.qparams(op, values[op.inputs[0]]) for values in calls]
    return Limits(
        format=op.qdq.name_for(all_qparams[0]),
        low=min(qparams.low.min().item() for qparams in all_qparams),
        high=max(qparams.high.max().item() for qparams in all_qparams),
        varies=len(all_qparams) > 1 or all_qparams[0].scale.numel() > 1,
    )
