"""The stages of a target that runs the module itself. The reference graph is an eager trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools

import torch
from torch import Tensor

from numgap.analysis.derivatives.reference import with_true_derivatives
from numgap.analysis.detect.export_faults import agree
from numgap.errors import InputError, summarize
from numgap.frontend.backward.recomputation import without_recomputation
from numgap.frontend.backward.step import GradientPass
from numgap.frontend.eager.control_flow import ControlFlowPath, find_flows, leave_parameters
from numgap.frontend.eager.fast_path import attention_layers
from numgap.frontend.eager.float64 import widened_path
from numgap.frontend.eager.mixed_precision import mixture_of, under_autocast, widened
from numgap.frontend.eager.runner import plain_attention, run_eager, run_steps, uncompiled
from numgap.frontend.eager.traced_calls import traced_calls
from numgap.frontend.export.exporter import copy_model, place_of
from numgap.ir.graph import Role, traced_outputs
from numgap.ir.inputs import Inputs, flat_inputs
from numgap.ir.trace import Kernel, LineFault
from numgap.loading.data.fitting import padding_of
from numgap.numerics.closeness import comparable, output_snr
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.numerics.levels import MATCH_DB
from numgap.numerics.metrics import identical
from numgap.passes.program import Reference
from numgap.pipeline.assess.scoring import probed_calls
from numgap.pipeline.cache.builder import Builder
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.causes import fast_path_fault
from numgap.pipeline.export.check import Sample
from numgap.pipeline.export.compile_branches import as_if_compiling, compile_branch_fault
from numgap.pipeline.gradients import (
    backward_pass,
    function_notes,
    shift_vanishing,
    unchecked_gradients,
)
from numgap.pipeline.samples.generated import GeneratedSamples, RunFloat
from numgap.pipeline.stages import Stages
from numgap.targets.base import TracedModel

_WAS_HALF = "The model was in a narrow format already, so the reference is its float()."


class EagerRun(Stages):
    _backward: GradientPass | None = None

    def generated_samples(self) -> GeneratedSamples:
        generated, model = GeneratedSamples(), self._spec.model
        is_wanted = self._options.adds_samples and self._spec.data is None
        if is_wanted and isinstance(model, torch.nn.Module):
            # Another mask often takes another path through the code, which Inductor compiles anew.
            with uncompiled():
                run: RunFloat = functools.partial(run_eager, model)
                if self._options.backward:
                    backward = backward_pass(self._spec, checks_functions=False)
                    run = functools.partial(run_steps, model, backward=backward)
                generated.add_values(self.given, run, varies_masks=False)
        return generated

    def capture(self, inputs: list[Inputs], is_final: bool) -> list[Capture]:
        target, notes = self._target, list[str]()
        announce = self._options.announce if is_final else lambda step: None
        if self._spec.quantizer is not None and self._options.quantize is None:
            notes.append(
                f"The model's quantizer was not used: {target.name} runs the module itself."
            )
        announce("Running in eager mode")
        departure = self._trace(inputs, notes)
        traced, captures = self.job.traced, []
        announce(f"Running on {target.name}")
        for flow, trace in zip(traced.flows, target.traces(self.job), strict=True):
            samples = [
                Sample(number, traced.samples[number], flat, [], call.outputs)
                for number, flat, call in zip(flow.numbers, flow.inputs, flow.calls, strict=True)
            ]
            for sample in samples:
                sample.mask = padding_of(traced.model, sample.inputs)
            # A later path starts from state that holds the errors of the calls before it.
            for op in flow.graph.with_role(Role.STATE_READ) if flow.numbers[0] else ():
                kernel = trace.kernels.get(op.name, Kernel(target.name))
                trace.kernels[op.name] = dataclasses.replace(kernel, is_trusted=True)
            rest = {"check": None, "nesting": flow.calls[0].nesting, "unchecked": self._unchecked}
            captures.append(self._captured(Reference(flow.graph), samples, trace, notes, **rest))
        # A layer that needs gradients takes no fast path.
        if departure or (attention_layers(traced.model) and not traced.backward):
            self._add_real_outputs(captures, departure)
        return captures

    def _add_real_outputs(self, captures: list[Capture], fault: LineFault | None) -> None:
        """For a trace that took another path than eager mode, such as no attention fast path."""
        path = "along the compiled path" if fault else "without the attention layers' fast path"
        model, samples = self.job.traced.model, self.job.traced.samples
        with uncompiled():
            eager, graph = run_eager(self._reference(model), samples), captures[0].program.graph
            fault = fault or fast_path_fault(model, samples, graph, self._target.name)
        shipped = self._target.outputs(self.job)
        for run in captures:
            run.trace.hidden_fault = fault or run.trace.hidden_fault
            for sample, call in zip(run.samples, run.trace.calls, strict=True):
                sample.probed_reference, sample.reference = sample.reference, eager[sample.number]
                pairs = zip(shipped[sample.number], call.outputs, strict=True)
                call.probed_outputs = call.probed_outputs or call.outputs
                call.outputs = [own.to(like.dtype) for own, like in pairs]
            apart = output_snr(traced_outputs(run.trace), probed_calls(run)[1])
            run.trace.probe_snr_db = min(run.trace.probe_snr_db, apart, key=comparable)
            if not apart >= MATCH_DB:
                run.trace.faithful = False
                run.notes.append(f"The sites are those of a run {path}.")

    def _trace(self, samples: list[Inputs], notes: list[str]) -> LineFault | None:
        """Sets the job. Returns a fault if the trace takes a path of the compiled model alone."""
        given, target, settings = self._spec.model, self._target, self._options.settings
        if not isinstance(given, torch.nn.Module):
            raise InputError(
                f"The target {target.name} runs the module itself, and an exported program holds "
                "only its graph. Give the module, or a model file whose build() returns it."
            )
        # What torch.compile returns wraps the module.
        model = getattr(given, "_orig_mod", given)
        compiled = None if model is given else given
        leaves = [leaf for sample in samples for leaf in flat_inputs(sample)]
        tensors = [*model.parameters(), *(leaf for leaf in leaves if isinstance(leaf, Tensor))]
        if device := next((t.device for t in tensors if t.device.type != "cpu"), None):
            settings = dataclasses.replace(settings, device=settings.device or str(device))
            model = copy_model(model, share_parameters=True).cpu()
            samples = [sample.map(Tensor.cpu) for sample in samples]
        mixture = None
        if target.lowers_precision and any(tensor.dtype in LOW_PRECISION for tensor in tensors):
            notes.append(_WAS_HALF)
            mixture = mixture_of(model, samples)
            if mixture and (kept := [n for n, _ in model.named_parameters() if n in mixture.wide]):
                notes.append(f"The model keeps {len(kept)} weights in float32, such as {kept[0]}.")
            model = widened(model)
            samples = [
                s.map(lambda t: t.float() if t.dtype in LOW_PRECISION else t) for s in samples
            ]
        self._autocast = None
        if target.compiles and settings.autocast:
            self._autocast = torch.get_autocast_dtype((settings.device or "cpu").partition(":")[0])
        reference, backward = self._reference(model), self._backward_pass()
        is_forked = target.compiles and backward is None
        fault = compile_branch_fault(reference, samples) if is_forked else None
        with as_if_compiling() if fault else contextlib.nullcontext():
            flows = _flows(reference, samples, backward, self._options.recipe is not None)
        self._unchecked = [s for f in flows if backward for s in unchecked_gradients(backward, f)]
        if backward and not target.traces_backward:
            flows = list(map(without_recomputation, flows))
        if target.widens_reference:
            flows = [self._in_float64(flow, notes) for flow in flows]
        else:
            notes += function_notes(flows[0])
        for flow in flows:
            self.memory.fit(flow.graph, flow.inputs)
        traced = TracedModel(model, samples, flows, mixture, compiled, backward=backward)
        self.job = dataclasses.replace(self._job(traced, Builder(None, notes)), settings=settings)
        return fault

    def _reference(self, model: torch.nn.Module) -> torch.nn.Module:
        """A compiled model under autocast is held to the eager one under autocast."""
        return under_autocast(model, self._autocast) if self._autocast else model

    def _backward_pass(self) -> GradientPass | None:
        """All windows of a data set share one, and so shift the same gradients."""
        if self._options.backward and self._backward is None:
            self._backward = backward_pass(
                self._spec, checks_functions=self._target.widens_reference
            )
        return self._backward

    @torch.no_grad()
    def _in_float64(self, flow: ControlFlowPath, notes: list[str]) -> ControlFlowPath:
        flow = widened_path(flow)
        if self._backward is not None:
            checks = with_true_derivatives(flow)
            flow, self._unchecked = checks.flow, [*self._unchecked, *checks.unchecked]
            notes += [note for note in checks.notes if note not in notes]
        for call, outputs in zip(flow.calls, flow.graph.outputs_for(flow.inputs), strict=True):
            call.outputs = outputs
        return flow


def _flows(
    model: torch.nn.Module, samples: list[Inputs], backward: GradientPass | None, addresses: bool
) -> list[ControlFlowPath]:
    """Every figure rests on the traced operators giving what the model gives untraced."""
    try:
        flows, replayed = _traced_and_replayed(model, samples, backward, addresses)
    except Exception:
        # This blames the model if it is at fault, and loads what cannot load while traced.
        _ = run_steps(model, samples, backward) if backward else run_eager(model, samples)
        try:
            flows, replayed = _traced_and_replayed(model, samples, backward, addresses)
        except InputError:
            raise
        except Exception as error:
            raise _cannot_follow(f"fail{place_of(error)} with {summarize(error)}") from error
    if not any(output.numel() for outputs in replayed.values() for output in outputs):
        raise InputError(
            "The model returns no numbers to compare. Make forward() return tensors with elements."
        )
    if backward is not None:
        if backward.offsets is None:
            shift_vanishing(backward, flows, list(replayed.values()))
        # The target's plain run shows whether tracing has changed anything.
        traced = (pair for flow in flows for pair in zip(flow.numbers, flow.calls, strict=True))
        if not all(agree(call.outputs, replayed[number]) for number, call in traced):
            raise _cannot_follow("give other outputs or gradients")
        return flows
    with uncompiled(), plain_attention():
        eager = run_eager(model, samples, share_parameters=leave_parameters(model, flows))
    if not all(agree(eager[number], outputs) for number, outputs in replayed.items()):
        raise _cannot_follow("give another result")
    return flows


@torch.no_grad()
def _traced_and_replayed(
    model: torch.nn.Module, samples: list[Inputs], backward: GradientPass | None, addresses: bool
) -> tuple[list[ControlFlowPath], dict[int, list[Tensor]]]:
    private = copy_model(model, share_parameters=False)
    calls = list(
        traced_calls(private, samples, keeps_results=False, addresses=addresses, backward=backward)
    )
    # The copy's weights are let go wherever the calls have left them as they were.
    own, copies = dict(model.named_parameters()), dict(private.named_parameters())
    same = {n: p.detach() for n, p in own.items() if _is_unchanged(p, copies.get(n))}
    for op in (op for call in calls for op in call.tracer.ops.values()):
        op.value = same.get(op.attribute, op.value) if op.role is Role.CONSTANT else op.value
    flows = find_flows(calls)
    return flows, {
        number: outputs
        for flow in flows
        for number, outputs in zip(flow.numbers, flow.graph.outputs_for(flow.inputs), strict=True)
    }


def _is_unchanged(weight: Tensor, copy: Tensor | None) -> bool:
    is_plain = type(weight) is torch.nn.Parameter and weight.layout is torch.strided
    return is_plain and copy is not None and identical(weight, copy)


def _cannot_follow(problem: str) -> InputError:
    return InputError(
        f"numgap cannot follow this model: run one by one, its operators {problem}.\n"
        "Look for code that needs gradients, draws random numbers of its own, or writes to a "
        "tensor through numpy() or a pointer."
    )
