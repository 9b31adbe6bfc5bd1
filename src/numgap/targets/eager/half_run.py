"""Runs the model in a format narrower than the reference's, plainly and traced, and matches
the traced tensors.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from numgap.frontend.eager.control_flow import ControlFlowPath
from numgap.frontend.eager.mixed_precision import cast_down
from numgap.frontend.eager.runner import plain_attention, uncompiled
from numgap.frontend.eager.traced_calls import TracedCall, traced_calls
from numgap.frontend.eager.tracer import EagerTracer
from numgap.ir import traits
from numgap.ir.graph import Op, Role
from numgap.ir.inputs import Inputs
from numgap.ir.trace import Call, Kernel, LineFault, Trace
from numgap.matching.by_sequence import TracedOp, match_by_sequence, steps_of
from numgap.numerics.float_formats import LOW_PRECISION, format_name
from numgap.numerics.levels import FLOAT32_DB, MATCH_DB
from numgap.numerics.metrics import identical
from numgap.results.source.provenance import Operator
from numgap.targets.base import Job
from numgap.targets.eager.costs import held_bytes, seconds_a_call
from numgap.targets.eager.placing import (
    chosen_device,
    device_notes,
    failures_placed,
    operands_on,
    placed_copy,
    plain_calls,
    with_changes,
)
from numgap.targets.eager.same_calls import same_calls
from numgap.targets.probe_check import check_probes

_MOST_REPEATS = 6
# In float32, torch's kernels also round what is no operand, such as a resize's coordinates.
_FLOAT32_LEEWAY = 0.01
_UNREPEATABLE = "{} in {} gives other results from run to run, on the same inputs."


class HalfRun:
    def __init__(self, job: Job, format: str) -> None:
        self._given, self._format, self._dtype = with_changes(job), format, getattr(torch, format)
        self._device, self._autocast = chosen_device(job.settings.device), job.settings.autocast
        self._is_as_given = self._dtype is torch.float32
        self._autocast &= not self._is_as_given

    def traces(self) -> list[Trace]:
        given = self._given
        samples = self._samples()
        with self._running(), plain_attention():
            plain = list(plain_calls(self._model(), samples, given))
            traced = self._traced_calls()
        traces = [
            self._trace(flow, [(plain[number], traced[number]) for number in flow.numbers])
            for flow in given.flows
        ]
        for flow, trace in zip(given.flows, traces, strict=True):
            if not trace.probe_snr_db >= MATCH_DB:
                trace.hidden_fault = self._first_unrepeatable(flow, traced)
        return traces

    def _traced_calls(self) -> list[TracedCall]:
        backward = self._given.backward
        return list(
            traced_calls(self._model(), self._samples(), keeps_results=True, backward=backward)
        )

    def _first_unrepeatable(
        self, flow: ControlFlowPath, traced: list[TracedCall]
    ) -> LineFault | None:
        """A kernel that reads stray memory may be wrong in the plain run alone."""
        for _ in range(_MOST_REPEATS):
            with self._running(), plain_attention():
                again = self._traced_calls()
            for number, reference in zip(flow.numbers, flow.calls, strict=True):
                first, second = traced[number].tracer, again[number].tracer
                for op, twin in match_by_sequence(
                    steps_of(reference.tracer), steps_of(first)
                ).probes.values():
                    pair = [t.results[op.name] for t in (first, second) if op.name in t.results]
                    if twin.name in flow.graph.ops and len(pair) == 2 and not identical(*pair):
                        text = _UNREPEATABLE.format(op.operator.op, self._format)
                        return LineFault.at(twin.operator, "kernel", text)
        return None

    def outputs(self) -> list[list[Any]]:
        with self._running():
            calls = plain_calls(self._model(), self._samples(), self._given)
            return [call.outputs for call in calls]

    def size(self) -> int:
        # Under autocast a kept weight is the weight itself, which only a copy holds twice.
        is_as_given = self._autocast and self._given.mixture is None
        return held_bytes(self._given.model if is_as_given else self._model())

    def latency(self) -> float | None:
        with self._running():
            return seconds_a_call(self._model(), self._samples()[0], self._device)

    def _model(self) -> torch.nn.Module:
        model, mixture = placed_copy(self._given, self._device), self._given.mixture
        if (self._autocast and mixture is None) or self._is_as_given:
            return model
        return cast_down(model, self._dtype, mixture.wide if mixture else frozenset())

    def _samples(self) -> list[Inputs]:
        mixture = self._given.mixture

        def placed(tensor: Tensor) -> Tensor:
            keeps_wide = self._autocast or mixture is not None
            is_cast = tensor.dtype in LOW_PRECISION or (
                tensor.is_floating_point() and not keeps_wide
            )
            is_cast &= not self._is_as_given
            return tensor.to(self._device, self._dtype if is_cast else tensor.dtype)

        return [sample.map(placed) for sample in (mixture or self._given).samples]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        activity = f"under {self._format} autocast" if self._autocast else f"in {self._format}"
        advice = "Mend the model, or try --autocast, which casts each operator's inputs."
        advice = "Check that it runs under torch.autocast." if self._autocast else advice
        dtype = None if self._is_as_given else self._dtype
        with (
            failures_placed(activity, "Mend the model." if self._is_as_given else advice),
            uncompiled(),
            torch.autocast(self._device.type, dtype, self._autocast, cache_enabled=False),
        ):
            yield

    def _trace(self, flow: ControlFlowPath, runs: list[tuple[Call, TracedCall]]) -> Trace:
        notes = ["The model ran under autocast."] * self._autocast + device_notes(self._device)
        trace = Trace([], notes=notes)
        for reference, (plain, traced) in zip(flow.calls, runs, strict=True):
            steps, own = steps_of(reference.tracer), steps_of(traced.tracer)
            twins = dict(match_by_sequence(steps, own).probes.values())
            same = same_calls(reference.tracer, traced.tracer, twins)
            for op, twin in twins.items():
                result = traced.tracer.results.get(op.name)
                # Few operators take float8, so such a tensor stays inside the next site.
                is_float8 = (
                    result is not None and result.is_floating_point() and result.itemsize == 1
                )
                if twin.name in flow.graph.ops and result is not None and not is_float8:
                    plain.tensors[twin.name] = result
                    known = trace.kernels.get(twin.name)
                    is_same = (op in same or self._is_as_given) and not (known and known.is_trusted)
                    kernel = self._kernel(traced.tracer, op, is_same)
                    extra = None if is_same else _extra_before(traced.tracer, op, twins)
                    trace.kernels[twin.name] = dataclasses.replace(kernel, extra=extra)
            extras = [
                _extra_before(traced.tracer, op, twins)
                for op in traced.tracer.ops.values()
                if op.role is Role.OUTPUT
            ]
            for name, tensor in plain.tensors.items():
                trace.kernels.setdefault(name, self._storage(tensor.dtype))
            if (note := self._parting(steps, own, twins)) and note not in notes:
                notes.append(note)
            trace.calls.append(Call(_like(reference.outputs, traced.outputs), plain.tensors))
        # What was not observed, such as a weight that is returned, is in the same format.
        for index, op in enumerate(flow.graph.with_role(Role.OUTPUT)):
            kernel = self._storage(runs[0][0].outputs[index].dtype)
            trace.kernels[op.name] = dataclasses.replace(kernel, extra=extras[index])
        pairs = zip(flow.calls, runs, strict=True)
        # While traced, some operators in a float32 region sum in another order.
        check_probes(
            trace, [_like(own.outputs, plain.outputs) for own, (plain, _) in pairs], FLOAT32_DB
        )
        return trace

    def _kernel(self, tracer: EagerTracer, op: Op, is_same_call: bool) -> Kernel:
        """A float32 result is still rounded if it comes from a tensor that was cast."""
        made = tracer.ops[op.inputs[0]] if op.operator.op == "getitem" else op
        result = tracer.dtypes[op.name]
        rounded = [name for name in made.inputs if _is_cast(tracer, name)]
        sources = rounded if result.is_floating_point else made.inputs
        dtypes = [result, *(tracer.dtypes.get(name) for name in sources)]
        precision = next((format_name(dtype) for dtype in dtypes if dtype in LOW_PRECISION), None)
        precision = precision or self._own_precision(result)
        name = f"{made.operator.function} in {precision or format_name(result)}"
        # In float32, one of PyTorch's own kernels is the reference itself.
        is_reference = precision is None and made.operator.op.startswith("aten.")
        kernel = Kernel(name, precision=precision, is_trusted=is_reference or not is_same_call)
        if result is torch.float32 and traits.is_product(made):
            kernel = dataclasses.replace(kernel, operands=operands_on(self._device, made))
        is_own = precision == "float32" and made.operator.op.startswith("aten.")
        return dataclasses.replace(kernel, leeway=_FLOAT32_LEEWAY) if is_own else kernel

    def _storage(self, dtype: torch.dtype) -> Kernel:
        precision = format_name(dtype) if dtype in LOW_PRECISION else self._own_precision(dtype)
        return Kernel(f"{format_name(dtype)} tensor", precision=precision, is_trusted=True)

    def _own_precision(self, dtype: torch.dtype) -> str | None:
        """Against a reference in float64, float32 is a narrow format too."""
        return "float32" if self._is_as_given and dtype is not torch.float64 else None

    def _parting(
        self, steps: list[TracedOp], own: list[TracedOp], twins: dict[Op, Op]
    ) -> str | None:
        tied = {*twins, *twins.values()}
        alone = [
            op.operator
            for tracer, op in (*steps, *own)
            if op not in tied and op.name in tracer.fresh and not traits.is_cast(op)
            # Around a cast, gradients are summed in another order.
            if not op.is_backward
        ]
        line = next((operator.source for operator in alone if operator.source), None)
        place = f", first at {line.file}:{line.line}" if line else ""
        return f"In {self._format} the model runs other operators{place}." if alone else None


def _extra_before(tracer: EagerTracer, op: Op, twins: dict[Op, Op]) -> Operator | None:
    """Finds the nearest operator that feeds this one and matches none of the float32 run."""
    pending = [tracer.ops[name] for name in op.inputs]
    for source in pending:
        if source.role is Role.CALL and source not in twins and source.name not in tracer.asides:
            if source.name in tracer.fresh and not traits.is_cast(source):
                return source.operator
            pending += [tracer.ops[name] for name in source.inputs[:1]]
    return None


def _is_cast(tracer: EagerTracer, name: str) -> bool:
    """Whether the tensor was rounded by no operator of its own, as a weight is."""
    op = tracer.ops[name]
    while op.name not in tracer.asides and op.name not in tracer.fresh and op.inputs:
        op = tracer.ops[op.inputs[0]]
    return tracer.ops[name].role is Role.CONSTANT or op.name in tracer.asides


def _like(reference: list[Tensor], outputs: list[Any]) -> list[Tensor]:
    pairs = zip(reference, outputs, strict=True)
    return [b.to(a.dtype) if a.is_floating_point() else b for a, b in pairs]
