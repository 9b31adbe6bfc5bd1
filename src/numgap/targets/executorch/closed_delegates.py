"""Completes a trace with what is known of the closed delegates that made it."""

from __future__ import annotations

from numgap.ir.graph import ReferenceGraph
from numgap.ir.trace import Trace
from numgap.targets.rebuilding import name_rounded_results
from numgap.targets.registry import delegate_targets


def describe_delegates(graph: ReferenceGraph, trace: Trace, *, ran_here: bool) -> None:
    """It goes by the delegates, so it serves a user's own lowering and a device's run alike."""
    if not any(kernel.opaque for kernel in trace.kernels.values()):
        return
    name_rounded_results(graph, trace)
    for delegate, kind in delegate_targets().items():
        own = f"{delegate} delegate"
        if names := [name for name, kernel in trace.kernels.items() if kernel.name == own]:
            kind.describe_kernels(graph, trace, names)
            if ran_here and kind.emulation:
                trace.simulated = True
                trace.notes.append(kind.emulation)
