"""Runs a program here before it goes to a device, to learn its harmless probes and its shapes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from numgap.errors import TargetError
from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.trace import Call, Trace
from numgap.targets.base import Job, Target
from numgap.targets.executorch.device.selection import limited
from numgap.targets.executorch.probing.instrument import ProbePlan
from numgap.targets.executorch.target import PROGRAM, PortableTarget
from numgap.targets.plan_file import load_plan, store_plan
from numgap.targets.rebuilding import agreeing_with_plain, name_extra_outputs

_BORDERS = "Of a closed delegate, only the inputs and results were probed."


class ProbeTrial(NamedTuple):
    program: Path
    """The one to add the probes to."""
    plan: ProbePlan
    exposed: list[str]
    """What that program returns after the model's outputs."""
    trace: Trace
    notes: list[str]


def trial_run(
    target: Target, job: Job, samples: Sequence[Sequence[Any]], chosen: Sequence[Op] | None
) -> ProbeTrial:
    """`chosen` are the operators to probe, if not all."""
    assert isinstance(target, PortableTarget)
    graph = job.program.graph
    if target.is_prebuilt:
        # Its probes are known only once it has run.
        target.run(job, samples)
    plan = load_plan(job.folder, ProbePlan)
    plan = plan if chosen is None else limited(plan, graph, chosen)
    plain = _tried(target, job, samples, job.folder, plan, [])
    if not plan.closed:
        return plain
    # Only a second build can show what is inside a closed delegate.
    (folder := job.folder / "exposing").mkdir(exist_ok=True)
    with contextlib.suppress(TargetError):
        target.build_exposing(job, plan.closed, folder)
        own = load_plan(folder, ProbePlan)
        probes = {name: probe for name, probe in own.probes.items() if name in plan.probes}
        own = dataclasses.replace(plan, probes=probes, kernels=plan.kernels | own.kernels)
        second = _tried(target, job, samples, folder, own, plan.closed)
        shares_weights = not any(folder.glob("*.ptd"))
        if shares_weights and agreeing_with_plain(graph, samples, plain.trace, second.trace):
            return second
    plain.plan.notes.append(_BORDERS)
    return plain


def _tried(
    target: PortableTarget,
    job: Job,
    samples: Sequence[Sequence[Any]],
    folder: Path,
    plan: ProbePlan,
    exposed: list[str],
) -> ProbeTrial:
    graph, notes = job.program.graph, []
    store_plan(folder, plan := dataclasses.replace(plan, closed=[]))
    try:
        trace = target.observe(job, samples, folder, graph.output_count + len(exposed))
        name_extra_outputs(trace, exposed)
    except TargetError as error:
        # The device may have a back end or kernels that this machine lacks.
        if error.stage != "load":
            raise
        notes.append(f"The program does not load here, so the probes are untried. {error}")
        trace = _simulated(graph, [*plan.probes, *exposed], samples)
    probes = {name: p for name, p in plan.probes.items() if name in trace.calls[0].tensors}
    plan = dataclasses.replace(plan, probes=probes, unmatched=[])
    return ProbeTrial(folder / PROGRAM, plan, exposed, trace, notes)


@torch.no_grad()
def _simulated(graph: ReferenceGraph, names: list[str], samples: Sequence[Sequence[Any]]) -> Trace:
    """Run the reference in place of the program. Only the shapes are used."""
    outputs = [op.name for op in graph.with_role(Role.OUTPUT)]
    calls = graph.run(samples, only=[*outputs, *names])
    return Trace([Call(graph.outputs(values), values) for values in calls])
