"""Turns ties into a plan of probes, with the kernel behind each tensor."""

from __future__ import annotations

from collections.abc import Container

from numgap.ir.graph import ReferenceGraph, Role
from numgap.ir.trace import Kernel
from numgap.targets.executorch.prebuilt.by_value import ValueMatches
from numgap.targets.executorch.prebuilt.steps import XNNPACK, PteListing, PteSlot, PteStep
from numgap.targets.executorch.prebuilt.vocabulary import name_of
from numgap.targets.executorch.probing.instrument import ProbePlan


def steps_to(end: PteSlot, known: Container[PteSlot]) -> tuple[list[PteStep], list[PteSlot]]:
    """The steps from known tensors to this one, and the tensors that they start from."""
    steps: dict[PteStep, None] = {}
    sources: dict[PteSlot, None] = {}
    pending = [end]
    while pending:
        slot = pending.pop()
        if slot.step is None or slot in known:
            sources[slot] = None
        elif slot.step not in steps:
            steps[slot.step] = None
            pending += slot.step.inputs
    return list(steps)[::-1], list(sources)


def plan_of(graph: ReferenceGraph, ties: ValueMatches) -> ProbePlan:
    plan, tied = ProbePlan(ties.probes, range_dims=ties.range_dims), set(ties.slots.values())
    for name, slot in ties.slots.items():
        op = graph.ops[name]
        if op.role in (Role.CALL, Role.QDQ):
            steps, sources = steps_to(slot, tied - {slot})
            while name_of(op) == "getitem" or op.role is Role.QDQ:
                op = graph.ops[op.inputs[0]]
            takes_norm = "batch_norm" in name_of(op) and op.inputs[0] not in ties.slots
            # Blockwise weights keep their scales in bfloat16.
            is_coarse = any(source.dtype == "qbint4" for source in sources)
            plan.kernels[name] = _kernel(steps, takes_norm, "bfloat16" if is_coarse else None)
    return plan


def _kernel(steps: list[PteStep], takes_norm: bool, precision: str | None) -> Kernel:
    if closed := next((step for step in steps if step.is_closed), None):
        return Kernel(closed.label, opaque=True)
    varying = [step for step in steps if any(slot.varies for slot in step.outputs)] or steps
    working = [step for step in varying if not step.only_moves] or varying[-1:]
    last = working[-1]
    if len(working) == 1:
        is_fused = last.runtime == XNNPACK and last.name != "Clamp" and (last.bounds or takes_norm)
        return Kernel(last.label, bool(is_fused), precision=precision)
    names = list(dict.fromkeys(step.name for step in working))
    listed = " + ".join(names) if len(names) <= 3 else f"(a chain of {len(working)} kernels)"
    return Kernel(f"{last.runtime} {listed}", precision=precision)


def untied(listing: PteListing, ties: ValueMatches) -> list[str]:
    """The parts of one decomposed operator count as tied with it."""
    tied = set(ties.slots.values())
    known = {slot.top.step for slot in tied}
    for name, slot in ties.slots.items():
        known.update(() if name in ties.merged else steps_to(slot, tied - {slot})[0])
    steps = dict.fromkeys(slot.step for slot in listing.slots if slot.varies)
    return [
        f"{step.label} in instruction {step.instruction}: not tied to an operator, so it is "
        "checked only as part of a larger site"
        for step in steps
        if step and step not in known and not step.only_moves and "choose_qparams" not in step.name
    ]
