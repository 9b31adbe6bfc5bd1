"""Compares a model on a target that runs the module itself. The reference is its eager run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools

import torch
from torch import Tensor

from numgap.analysis.detect.export_faults import ExportFault, agree
from numgap.errors import InputError, summarize
from numgap.frontend.eager.control_flow import ControlFlowPath, find_flows, leave_parameters
from numgap.frontend.eager.fast_path import attention_layers
from numgap.frontend.eager.mixed_precision import mixture_of, widened
from numgap.frontend.eager.runner import plain_attention, run_eager, uncompiled
from numgap.frontend.eager.traced_calls import flat_inputs, traced_calls
from numgap.frontend.export.exporter import copy_model, place_of
from numgap.ir.graph import Role, traced_outputs
from numgap.ir.inputs import Inputs
from numgap.ir.trace import Kernel
from numgap.loading.data.fitting import padding_of
from numgap.loading.model_spec import ModelSpec
from numgap.numerics.closeness import comparable, output_snr
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.numerics.levels import MATCH_DB
from numgap.passes.program import Reference
from numgap.pipeline.assess.generated_samples import assess_with_generated
from numgap.pipeline.assess.scoring import probed_calls
from numgap.pipeline.capture import AnalysedRun, Capture
from numgap.pipeline.data.run import DataRun
from numgap.pipeline.export.causes import fast_path_fault
from numgap.pipeline.export.check import Sample
from numgap.pipeline.export.compile_branches import as_if_compiling, compile_branch_fault
from numgap.pipeline.options import Options
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.pipeline.versions import versions_with
from numgap.targets.base import ModuleJob, ModuleTarget


def examine_module(spec: ModelSpec, target: ModuleTarget, options: Options) -> AnalysedRun:
    jobs: list[ModuleJob] = []

    def observe(inputs: list[Inputs], is_final: bool) -> list[Capture]:
        told = options if is_final else dataclasses.replace(options, announce=lambda step: None)
        job, runs = _finished(dataclasses.replace(spec, samples=inputs), target, told)
        jobs[:] = [job]
        return runs

    if spec.data is not None:
        return AnalysedRun(*DataRun(spec, options, observe, target).compare(), jobs[0])
    given, own = spec.samples or [spec.example], GeneratedSamples()
    if options.adds_samples and isinstance(model := spec.model, torch.nn.Module):
        # Another mask is often another way through the code, which Inductor would compile anew.
        with uncompiled():
            own.add_values(given, functools.partial(run_eager, model), varies_masks=False)
    runs = observe([*given, *own.inputs], True)
    options.announce("Analysing")
    return AnalysedRun(*assess_with_generated(runs, options, len(given), own), jobs[0])


def _finished(
    spec: ModelSpec, target: ModuleTarget, options: Options
) -> tuple[ModuleJob, list[Capture]]:
    notes: list[str] = []
    if spec.quantizer is not None and options.quantize is None:
        notes.append(f"The model's quantizer was not used: {target.name} runs the module itself.")
    job, departure = _job(spec, target, options, notes)
    options.announce(f"Running on {target.name}")
    traces, runs = target.run(job), []
    for flow, trace in zip(job.flows, traces, strict=True):
        samples = [
            Sample(number, job.samples[number], flat, [], call.outputs)
            for number, flat, call in zip(flow.numbers, flow.inputs, flow.calls, strict=True)
        ]
        for sample in samples:
            sample.mask = padding_of(job.model, sample.inputs)
        # A later route starts from state that holds the errors of the calls before it.
        for op in flow.graph.with_role(Role.STATE_READ) if flow.numbers[0] else ():
            kernel = trace.kernels.get(op.name, Kernel(target.name))
            trace.kernels[op.name] = dataclasses.replace(kernel, is_trusted=True)
        run = Capture(
            spec=spec,
            target=target.name,
            scheme=None,
            check=None,
            program=Reference(flow.graph),
            samples=samples,
            trace=trace,
            cached=False,
            notes=[*notes, *trace.notes],
            versions=versions_with(*target.packages),
            nesting=flow.calls[0].nesting,
        )
        runs.append(run)
    if departure or attention_layers(job.model):
        return job, _with_real_outputs(runs, job, target, departure)
    return job, runs


def _with_real_outputs(
    runs: list[Capture], job: ModuleJob, target: ModuleTarget, fault: ExportFault | None
) -> list[Capture]:
    """For a tape that took another path than eager mode, such as not the attention fast path."""
    path = "along the compiled path" if fault else "without the attention layers' fast path"
    with uncompiled():
        eager, graph = run_eager(job.model, job.samples), runs[0].program.graph
        fault = fault or fast_path_fault(job.model, job.samples, graph, target.name)
    shipped = target.outputs(job)
    for run in runs:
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
    return [dataclasses.replace(run, departure=fault) for run in runs]


def _job(
    spec: ModelSpec, target: ModuleTarget, options: Options, notes: list[str]
) -> tuple[ModuleJob, ExportFault | None]:
    """The fault is set if the routes follow a path that only the compiled model takes."""
    if not isinstance(spec.model, torch.nn.Module):
        raise InputError(
            f"The target {target.name} runs the module itself, and an exported program holds only "
            "its graph. Give the module, or a model file whose build() returns it."
        )
    # What torch.compile returns wraps the module.
    model = getattr(spec.model, "_orig_mod", spec.model)
    compiled = None if model is spec.model else spec.model
    samples = spec.samples or [spec.example]
    leaves = [leaf for sample in samples for leaf in flat_inputs(sample)]
    tensors = [*model.parameters(), *(leaf for leaf in leaves if isinstance(leaf, Tensor))]
    settings = options.settings
    if device := next((t.device for t in tensors if t.device.type != "cpu"), None):
        settings = dataclasses.replace(settings, device=settings.device or str(device))
        model = copy_model(model, share_parameters=False).cpu()
        samples = [sample.map(Tensor.cpu) for sample in samples]
    mixture = None
    if target.lowers_precision and any(tensor.dtype in LOW_PRECISION for tensor in tensors):
        notes.append("The model was in a narrow format already, so the reference is its float().")
        mixture = mixture_of(model, samples)
        if mixture and (kept := [n for n, _ in model.named_parameters() if n in mixture.wide]):
            notes.append(f"The model keeps {len(kept)} weights in float32, such as {kept[0]}.")
        model = widened(model)
        samples = [s.map(lambda t: t.float() if t.dtype in LOW_PRECISION else t) for s in samples]
    options.announce("Running in eager mode")
    recipe = options.recipe
    fault = compile_branch_fault(model, samples) if target.compiles else None
    with as_if_compiling() if fault else contextlib.nullcontext():
        flows = _flows(model, samples, addresses=recipe is not None)
    changes = recipe.changes if recipe else ()
    return ModuleJob(model, samples, flows, settings, changes, mixture, compiled), fault


def _flows(
    model: torch.nn.Module, samples: list[Inputs], *, addresses: bool
) -> list[ControlFlowPath]:
    """Every figure rests on the taped operators giving what the model gives without a tape."""
    try:
        flows, replayed = _traced_and_replayed(model, samples, addresses)
    except Exception:
        # This blames the model if it is at fault, and loads what cannot load under a tape.
        run_eager(model, samples)
        try:
            flows, replayed = _traced_and_replayed(model, samples, addresses)
        except Exception as error:
            raise _cannot_follow(f"fail{place_of(error)} with {summarize(error)}") from error
    if not any(output.numel() for outputs in replayed.values() for output in outputs):
        raise InputError(
            "The model returns no numbers to compare. Make forward() return tensors with elements."
        )
    with uncompiled(), plain_attention():
        eager = run_eager(model, samples, share_parameters=leave_parameters(model, flows))
    if not all(agree(eager[number], outputs) for number, outputs in replayed.items()):
        raise _cannot_follow("give another result")
    return flows


@torch.no_grad()
def _traced_and_replayed(
    model: torch.nn.Module, samples: list[Inputs], addresses: bool
) -> tuple[list[ControlFlowPath], dict[int, list[Tensor]]]:
    private = copy_model(model, share_parameters=False)
    flows = find_flows(
        list(traced_calls(private, samples, keeps_results=False, addresses=addresses))
    )
    return flows, {
        number: flow.graph.outputs(values)
        for flow in flows
        for number, values in zip(flow.numbers, flow.graph.run(flow.inputs), strict=True)
    }


def _cannot_follow(problem: str) -> InputError:
    return InputError(
        f"numgap cannot follow this model: run one by one, its operators {problem}.\n"
        "Look for code that needs gradients, draws random numbers of its own, or writes to a "
        "tensor through numpy() or a pointer."
    )
