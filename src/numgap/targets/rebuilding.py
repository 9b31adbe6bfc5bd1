"""Observes a closed back end by building again with more outputs.

An extra output can break a fusion and take a fault away with it. So a probed build counts only if
it behaves as the plain one does, and the probes that prevent that are found by bisection.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from numgap.errors import TargetError
from numgap.ir.graph import Op, ReferenceGraph, Role, traced_outputs
from numgap.ir.trace import Trace
from numgap.numerics.closeness import output_snr, worst_band_db
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.numerics.levels import FLOAT32_DB, MATCH_DB
from numgap.passes.extra_outputs import with_outputs
from numgap.targets.base import Job
from numgap.targets.probe_check import check_probes, harmless_probes, same_outputs
from numgap.traversal import reachable

_MOST_BUILDS = 24
_NEGLIGIBLE_DB, _ALIKE_DB = 30.0, 4.0
# A sensitive model can magnify float32 rounding to this.
_SENSITIVE_DB = 60.0

_BuildOutputs = list[list[Tensor]]


def observe_with_outputs(
    job: Job,
    samples: Sequence[Sequence[Any]],
    plain: Trace,
    names: Sequence[str],
    build: Callable[[ExportedProgram, Path], None],
    run: Callable[[Path, int], Trace],
) -> Trace:
    """Observe a target that builds from the exported program. `run` gets the output count."""
    graph, count = job.program.graph, job.program.graph.output_count

    def run_probed(chosen: list[str]) -> Trace:
        def fill(folder: Path) -> None:
            build(with_outputs(job.program.export(), graph, chosen), folder)

        with job.variant(repr(chosen), fill) as folder:
            trace = run(folder, count + len(chosen))
        name_extra_outputs(trace, chosen)
        trace.kernels = plain.kernels | trace.kernels
        return trace

    with torch.no_grad():
        reference = graph.outputs_for(samples)
    return observe_by_rebuilding(graph, reference, plain, names, run_probed)


def name_extra_outputs(trace: Trace, names: Sequence[str]) -> None:
    """Moves the last outputs of a build that was made to return these tensors."""
    for call in trace.calls:
        count = len(call.outputs) - len(names)
        call.tensors |= dict(zip(names, call.outputs[count:], strict=True))
        del call.outputs[count:]


def agreeing_with_plain(
    graph: ReferenceGraph, samples: Sequence[Sequence[Any]], plain: Trace, probed: Trace
) -> Trace | None:
    """Returns both runs' tensors, if a second build that shows them behaves as the plain one."""
    with torch.no_grad():
        reference = graph.outputs_for(samples)
    for call, own in zip(probed.calls, plain.calls, strict=True):
        call.tensors = own.tensors | call.tensors
    probed.kernels, probed.notes = plain.kernels | probed.kernels, [*plain.notes, *probed.notes]
    return _checked(graph, reference, plain, probed, is_coarse=False)


def name_rounded_results(graph: ReferenceGraph, trace: Trace) -> None:
    """Gives a tensor that a closed back end has rounded already to the Q/DQ pair that rounds it.

    Such a back end may fold the pair into the operator before it, and then has only the integers.
    """
    for name in list(trace.calls[0].tensors) if trace.calls else ():
        kernel = trace.kernels.get(name)
        is_computed = graph.ops[name].role is Role.CALL and not graph.ops[name].is_constant
        if not (is_computed and kernel and kernel.opaque):
            continue
        tensors = [call.tensors[name] for call in trace.calls]
        pairs = (op for op in graph.users[name] if op.qdq and not op.qdq.is_dynamic)
        if pair := next((op for op in pairs if all(_is_rounded(op, x) for x in tensors)), None):
            for call in trace.calls:
                call.tensors.setdefault(pair.name, call.tensors.pop(name))
            trace.kernels.setdefault(pair.name, kernel)


def _is_rounded(pair: Op, tensor: Tensor) -> bool:
    rounded = pair.apply({pair.inputs[0]: tensor}) if tensor.dtype is torch.float32 else None
    return rounded is not None and torch.allclose(rounded, tensor, rtol=1e-6, atol=0)


def observe_by_rebuilding(
    graph: ReferenceGraph,
    reference: _BuildOutputs,
    plain: Trace,
    names: Sequence[str],
    run_probed: Callable[[list[str]], Trace],
    *,
    is_coarse: bool = False,
) -> Trace:
    """`run_probed` builds with outputs for some of `names`, which are in execution order.

    With `is_coarse`, the model is known to round inside, whatever formats its outputs have.
    """
    failures: list[TargetError] = []

    def attempt(chosen: list[str]) -> Trace | None:
        try:
            probed = run_probed(chosen)
        except TargetError as error:
            failures.append(error)
            return None
        return _checked(graph, reference, plain, probed, is_coarse)

    def kind_of(name: str) -> object:
        operator = graph.ops[name].operator
        readers = sorted(user.operator.op for user in graph.users[name])
        return (operator.op, operator.source, *readers) if operator.source else name

    if not names:
        return plain
    if trace := attempt(list(names)):
        return trace
    kept, trace = harmless_probes(names, attempt, _MOST_BUILDS, kind_of)
    trace = trace or plain
    hidden = [name for name in names if name not in kept]
    listed = ", ".join(hidden[:4]) + ", ..." * (len(hidden) > 4)
    effect = "fails" if failures else "changes the outputs"
    trace.notes.append(f"Exposing {listed} {effect}, so the sites there span several operators.")
    if not failures:
        _mark_fusions(graph, trace, hidden)
    return trace


def _checked(
    graph: ReferenceGraph, reference: _BuildOutputs, plain: Trace, probed: Trace, is_coarse: bool
) -> Trace | None:
    """Return the probed run's tensors with the plain run's outputs, if the builds agree."""
    state = [op.name for op in graph.with_role(Role.STATE_WRITE)]
    ships, seen = traced_outputs(plain), traced_outputs(probed)
    for name in state:
        pairs = zip(plain.calls, probed.calls, strict=True)
        held = [(a.tensors.get(name), b.tensors.get(name)) for a, b in pairs]
        both = [(a, b) for a, b in held if a is not None and b is not None]
        if not worst_band_db(both) >= _state_bar(both):
            return None
    if same_outputs(ships, seen):
        return probed
    loss, probed_loss = output_snr(reference, ships), output_snr(reference, seen)
    is_alike = abs(loss - probed_loss) <= _ALIKE_DB
    is_coarse = is_coarse or _rounds_coarsely(graph, seen)
    tolerance = MATCH_DB if is_alike else FLOAT32_DB
    tolerance = min(tolerance, max(loss, 0) + _NEGLIGIBLE_DB) if is_coarse else tolerance
    check_probes(probed, [call.outputs for call in plain.calls], tolerance)
    if probed.probe_snr_db >= tolerance:
        return probed
    probed.notes.append(
        f"The probed build rounds differently, and is {probed_loss:.1f} dB from the float "
        "model. The sites and shares are that build's."
    )
    # Rounding at other places gives another error of the same size, whichever probes are kept.
    return probed if is_alike and (is_coarse or loss >= _SENSITIVE_DB) else None


def _state_bar(pairs: list[tuple[Tensor, Tensor]]) -> float:
    is_low_precision = any(a.dtype in LOW_PRECISION for a, _ in pairs)
    return _NEGLIGIBLE_DB if is_low_precision else MATCH_DB


def _rounds_coarsely(graph: ReferenceGraph, outputs: _BuildOutputs) -> bool:
    floats = [tensor for tensor in itertools.chain(*outputs) if tensor.is_floating_point()]
    are_low_precision = any(
        all(_nearly_fits(tensor, dtype) for tensor in floats) for dtype in LOW_PRECISION
    )
    return bool(graph.with_role(Role.QDQ)) or (bool(floats) and are_low_precision)


def _nearly_fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """A back end's own cast back to float32 may be off in the last bit."""
    return torch.allclose(tensor.to(dtype).to(tensor.dtype), tensor, 2**-22, 0, equal_nan=True)


def _mark_fusions(graph: ReferenceGraph, trace: Trace, hidden: Sequence[str]) -> None:
    """A tensor that cannot be exposed without effect lies inside a fusion."""
    ends = {*trace.calls[0].tensors, *(op.name for op in graph.with_role(Role.OUTPUT))}
    readers = [user for name in hidden for user in graph.users[name]]
    for op in reachable(readers, lambda op: () if op.name in ends else graph.users[op.name]):
        if op.name in ends and op.name in trace.kernels:
            trace.kernels[op.name] = dataclasses.replace(trace.kernels[op.name], fused=True)
