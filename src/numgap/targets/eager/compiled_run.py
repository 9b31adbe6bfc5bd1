"""Runs the model under `torch.compile`, plainly and with probes. Uses torch's private names."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch._inductor import config as inductor_config

from numgap.frontend.backward.tracer import JointTracer
from numgap.frontend.eager.control_flow import ControlFlowPath, plain_arguments
from numgap.frontend.eager.mixed_precision import autocast_call
from numgap.frontend.eager.module_tensors import slots_of
from numgap.frontend.eager.runner import plain_attention
from numgap.frontend.eager.tracer import EagerTracer
from numgap.ir.graph import Op, Ref
from numgap.ir.trace import Call, Kernel, LineFault, Trace
from numgap.matching.by_sequence import match_by_sequence, steps_of
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.targets.base import Job
from numgap.targets.eager.costs import seconds_a_call
from numgap.targets.eager.dynamo_graphs import GRADIENT, GraphCall, Probing
from numgap.targets.eager.placing import (
    chosen_device,
    device_notes,
    failures_placed,
    operands_on,
    placed_copy,
    plain_calls,
    with_changes,
)
from numgap.targets.probe_check import check_probes, same_outputs
from numgap.targets.rebuilding import observe_by_rebuilding

_KERNEL = Kernel("Inductor", opaque=True)
_TRUSTED = dataclasses.replace(_KERNEL, is_trusted=True)
_ALIASED = (
    "In eager mode this gives a new tensor. Inductor returns one that shares its memory with "
    "another, so a later write changes both. Clone it just before that write."
)


class CompiledRun:
    def __init__(self, job: Job) -> None:
        self._given, self._device = with_changes(job), chosen_device(job.settings.device)
        self._has_eager_modules = bool(job.changes)
        self._samples = [s.map(lambda tensor: tensor.to(self._device)) for s in job.traced.samples]
        context: Any = getattr(job.traced.compiled_as, "dynamo_ctx", None)
        self._config: dict[str, Any] = getattr(context, "compiler_config", None) or {}
        self._dynamic, self._is_autocast = context and context._dynamic, job.settings.autocast
        if (backward := self._given.backward) and backward.draws.shapes:
            # Inductor's own generator cannot give eager mode's numbers.
            self._config = self._config | {"fallback_random": True}
        self._copied: set[tuple[int, int]] = set()

    def traces(self) -> list[Trace]:
        """The plain run also shows which graphs each sample goes through."""
        plain, self._graph_calls = self._run(Probing({}, is_traced=True))
        aliased = {(c.graph, i) for calls in self._graph_calls for c in calls for i in c.aliased}
        separate = self._run(Probing({}, aliased))[0] if aliased else plain
        # Shared memory does harm only if something then writes to it.
        outputs = ([call.outputs for call in run] for run in (plain, separate))
        if separate is plain or same_outputs(*outputs):
            return [self._trace(flow, plain) for flow in self._given.flows]
        self._copied = aliased
        traces = [self._trace(flow, separate) for flow in self._given.flows]
        for flow, trace in zip(self._given.flows, traces, strict=True):
            check_probes(trace, [plain[number].outputs for number in flow.numbers])
        return traces

    def outputs(self) -> list[list[Any]]:
        model = placed_copy(self._given, self._device)
        with _compiling(self._config):
            calls = plain_calls(model, self._samples, self._given, self._compile(model))
            return [call.outputs for call in calls]

    def latency(self) -> float | None:
        with _compiling(self._config):
            compiled = self._compile(placed_copy(self._given, self._device))
            return seconds_a_call(compiled, self._samples[0], self._device)

    def _compile(self, model: torch.nn.Module, **options: Any) -> Callable[..., Any]:
        compiled, device = torch.compile(model, dynamic=self._dynamic, **options), self._device.type
        if not self._is_autocast:
            return compiled
        return functools.partial(autocast_call, device, torch.get_autocast_dtype(device), compiled)

    def _run(self, probing: Probing) -> tuple[list[Call], list[list[GraphCall]]]:
        model = placed_copy(self._given, self._device)
        probing.slots, probing.backward = lambda: slots_of(model), self._given.backward
        calls, graph_calls = [], []
        with _compiling(self._config), plain_attention():
            compiled = self._compile(model, backend=probing.compile)
            for call in plain_calls(model, self._samples, self._given, compiled):
                calls.append(call)
                graph_calls.append(probing.take_calls())
        return calls, graph_calls

    def _trace(self, flow: ControlFlowPath, plain: list[Call]) -> Trace:
        graph = flow.graph
        kernels = {
            name: dataclasses.replace(_KERNEL, operands=operands_on(self._device, op))
            for name, op in graph.ops.items()
        }
        # For each sample and each call of a graph in it: the nodes' names in the reference.
        names = [
            self._names(flow, call.tracer, self._graph_calls[number], kernels)
            for number, call in zip(flow.numbers, flow.calls, strict=True)
        ]
        for name in flow.borrowed:
            kernels |= dict.fromkeys(_first_readers(flow, name, names[0]), _TRUSTED)

        def trace_of(calls: list[Call]) -> Trace:
            own = [calls[number] for number in flow.numbers]
            return Trace(own, kernels=dict(kernels), notes=self._notes(flow))

        def run_probed(chosen: list[str]) -> Trace:
            wanted: dict[int, set[str]] = {}
            for number, named in zip(flow.numbers, names, strict=True):
                for call, nodes in zip(self._graph_calls[number], named, strict=True):
                    exposed = {node for node, name in nodes.items() if name in chosen}
                    wanted.setdefault(call.graph, set()).update(exposed)
            calls, graph_calls = self._run(Probing(wanted, self._copied))
            for number, named in zip(flow.numbers, names, strict=True):
                order = [call.graph for call in self._graph_calls[number]]
                if [call.graph for call in graph_calls[number]] == order:
                    for call, nodes in zip(graph_calls[number], named, strict=True):
                        seen = {nodes[n]: t for n, t in call.tensors.items() if n in nodes}
                        calls[number].tensors = seen | calls[number].tensors
            return trace_of(calls)

        found = {name for named in names for nodes in named for name in nodes.values()}
        outside = plain[flow.numbers[0]].tensors
        probes = [name for name in graph.ops if name in found and name not in outside]
        reference = [call.outputs for call in flow.calls]
        is_narrow = not set(LOW_PRECISION).isdisjoint(flow.calls[0].tracer.dtypes.values())
        is_coarse = is_narrow and (self._is_autocast or self._given.backward is not None)
        trace = observe_by_rebuilding(
            graph, reference, trace_of(plain), probes, run_probed, is_coarse=is_coarse
        )
        aliased = (
            nodes[node]
            for number, named in zip(flow.numbers, names, strict=True)
            for call, nodes in zip(self._graph_calls[number], named, strict=True)
            for node in call.aliased.values()
            if self._copied and node in nodes
        )
        trace.hidden_fault = next(
            (LineFault.at(graph.ops[name].operator, "conversion", _ALIASED) for name in aliased),
            None,
        )
        return trace

    def _names(
        self,
        flow: ControlFlowPath,
        tracer: EagerTracer,
        calls: list[GraphCall],
        kernels: dict[str, Kernel],
    ) -> list[dict[str, str]]:
        steps = [step for step in steps_of(tracer) if not step.op.is_backward]
        own = [step for call in calls if call.tracer for step in steps_of(call.tracer)]
        twins = dict(match_by_sequence(steps, own, by_module=False).probes.values())
        names = []
        for call in calls:
            tied = {node: twins[op] for node, op in call.results.items() if op in twins}
            found = {node: op.name for node, op in tied.items()}
            if isinstance(tracer, JointTracer):
                ends = {n: tracer.gradient_ops.get(name, "") for n, name in found.items()}
                found |= {GRADIENT + n: name for n, name in ends.items() if n in call.tappable}
            names.append({node: name for node, name in found.items() if name in flow.graph.ops})
        for op, twin in twins.items():
            # A number that Python took out of a tensor has the error of all that came before.
            if _numbers(op) != _numbers(twin) and twin.name in flow.graph.ops:
                kernels |= dict.fromkeys(_first_readers(flow, twin.name, names), _TRUSTED)
        return names

    def _notes(self, flow: ControlFlowPath) -> list[str]:
        count = max(len(self._graph_calls[number]) for number in flow.numbers)
        notes = device_notes(self._device)
        notes += ["The model ran under autocast, and so did the reference."] * self._is_autocast
        if (backward := self._given.backward) and backward.draws.shapes:
            notes.append("Inductor drew eager mode's random numbers, and not its own.")
        if count == 0:
            notes.append("torch.compile compiled nothing, so the model ran in eager mode.")
        elif count > 1:
            cause = "The recipe and any graph breaks" if self._has_eager_modules else "Graph breaks"
            notes.append(f"{cause} split a call into {count} compiled parts.")
        return notes


def _numbers(op: Op) -> list[Any]:
    return [isinstance(a, Ref) or a for a in plain_arguments(op) if isinstance(a, Ref | float)]


def _first_readers(flow: ControlFlowPath, name: str, names: list[dict[str, str]]) -> set[str]:
    """The operator itself and those after it, up to the first that can be observed."""
    observed = {name for nodes in names for name in nodes.values()}
    found, pending = {name}, [name]
    while pending:
        if (current := pending.pop()) not in observed:
            readers = {user.name for user in flow.graph.users[current]} - found
            found |= readers
            pending += readers
    return found


@contextlib.contextmanager
def _compiling(config: dict[str, Any]) -> Iterator[None]:
    """Dynamo remembers each function's compilations, and stops compiling after a few."""
    advice = "Check that torch.compile(model) works, which on a CPU needs a C++ compiler."
    torch.compiler.reset()
    current = inductor_config.get_config_copy() if config else {}
    changed = {name: value for name, value in config.items() if value != current.get(name)}
    try:
        with failures_placed("under torch.compile", advice), inductor_config.patch(changed):
            yield
    finally:
        torch.compiler.reset()
