"""Says how much of the model was matched to a second implementation, and what to unquantize."""

from __future__ import annotations

from collections.abc import Sequence

from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.trace import Trace
from numgap.results.comparison import Comparison, Coverage, Site

_MOST_EXCLUDED, _ENOUGH_SHARE = 10, 0.5


def coverage_of(graph: ReferenceGraph, sites: Sequence[Site], trace: Trace) -> Coverage:
    """A layer counts as matched if some site has no other layer, so that it can be blamed alone."""

    def is_layer(op: Op) -> bool:
        has_weight = any(graph.ops[name].is_constant for name in op.inputs)
        return not op.is_constant and (
            traits.is_recurrent(op) or (traits.has_weights(op) and has_weight)
        )

    layers = {op.name for op in graph.with_role(Role.CALL) if is_layer(op)}
    kernels = (site for site in sites if site.kind == "kernel")
    in_sites = ([each.name for each in site.operators if each.name in layers] for site in kernels)
    alone = {names[0] for names in in_sites if len(names) == 1}
    return Coverage(len(alone), len(layers), len(trace.calls[0].tensors))


def nodes_to_exclude(result: Comparison) -> list[str]:
    """The fewest quantized nodes whose rounding makes half of the error."""
    shares: dict[str, float] = {}
    for site in (site for site in result.sites if site.quantized_nodes):
        for name in site.quantized_nodes:
            shares[name] = shares.get(name, 0.0) + site.share / len(site.quantized_nodes)
    chosen, gained = [], 0.0
    for name in sorted(shares, key=lambda name: -shares[name])[:_MOST_EXCLUDED]:
        if gained < _ENOUGH_SHARE and shares[name] > 0:
            chosen.append(name)
            gained += shares[name]
    return chosen
