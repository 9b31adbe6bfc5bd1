"""Compares a model on a target that runs the module itself. The reference is its eager run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools

import torch
from torch import Tensor

from numgap.analysis.export_stage import ExportFault, agree
from numgap.errors import InputError, summarize
from numgap.graph.eager import plain_attention, run_eager, uncompiled
from numgap.graph.export import copy_model, place_of
from numgap.graph.fast_path import attention_layers
from numgap.graph.mixed_precision import mixture_of, widened
from numgap.graph.program import Reference
from numgap.graph.reference import Role, traced_outputs
from numgap.graph.routes import Route, find_routes, leave_parameters
from numgap.graph.taping import flat_inputs, taped_calls
from numgap.loading.data.fitting import padding_of
from numgap.loading.subject import Subject
from numgap.numerics.closeness import comparable, output_snr
from numgap.numerics.float_formats import NARROW
from numgap.numerics.levels import MATCH_DB
from numgap.pipeline.compile_branches import as_if_compiling, compile_branch_fault
from numgap.pipeline.data_run import DataRun
from numgap.pipeline.export_causes import fast_path_fault
from numgap.pipeline.export_check import Sample
from numgap.pipeline.finished_run import Examined, FinishedRun
from numgap.pipeline.options import Options
from numgap.pipeline.own_assessment import assess_with_own
from numgap.pipeline.own_samples import OwnSamples
from numgap.pipeline.scoring import probed_calls
from numgap.pipeline.versions import versions_with
from numgap.results.inputs import Inputs
from numgap.results.trace import Kernel
from numgap.targets.base import ModuleJob, ModuleTarget


def examine_module(subject: Subject, target: ModuleTarget, options: Options) -> Examined:
    jobs: list[ModuleJob] = []

    def observe(inputs: list[Inputs], is_final: bool) -> list[FinishedRun]:
        told = options if is_final else dataclasses.replace(options, announce=lambda step: None)
        job, runs = _finished(dataclasses.replace(subject, samples=inputs), target, told)
        jobs[:] = [job]
        return runs

    if subject.data is not None:
        return Examined(*DataRun(subject, options, observe, target).compare(), jobs[0])
    given, own = subject.samples or [subject.example], OwnSamples()
    if options.adds_samples and isinstance(model := subject.model, torch.nn.Module):
        # Another mask is often another way through the code, which Inductor would compile anew.
        with uncompiled():
            own.add_values(given, functools.partial(run_eager, model), varies_masks=False)
    runs = observe([*given, *own.inputs], True)
    options.announce("Analysing")
    return Examined(*assess_with_own(runs, options, len(given), own), jobs[0])


def _finished(
    subject: Subject, target: ModuleTarget, options: Options
) -> tuple[ModuleJob, list[FinishedRun]]:
    notes: list[str] = []
    if subject.quantizer is not None and options.quantize is None:
        notes.append(f"The model's quantizer was not used: {target.name} runs the module itself.")
    job, departure = _job(subject, target, options, notes)
    options.announce(f"Running on {target.name}")
    traces, runs = target.run(job), []
    for route, trace in zip(job.routes, traces, strict=True):
        samples = [
            Sample(number, job.samples[number], flat, [], call.outputs)
            for number, flat, call in zip(route.numbers, route.inputs, route.calls, strict=True)
        ]
        for sample in samples:
            sample.mask = padding_of(job.model, sample.inputs)
        # A later route starts from state that holds the errors of the calls before it.
        for op in route.graph.with_role(Role.STATE_READ) if route.numbers[0] else ():
            kernel = trace.kernels.get(op.name, Kernel(target.name))
            trace.kernels[op.name] = dataclasses.replace(kernel, is_trusted=True)
        run = FinishedRun(
            subject=subject,
            target=target.name,
            scheme=None,
            check=None,
            program=Reference(route.graph),
            samples=samples,
            trace=trace,
            cached=False,
            notes=[*notes, *trace.notes],
            versions=versions_with(*target.packages),
            nesting=route.calls[0].nesting,
        )
        runs.append(run)
    if departure or attention_layers(job.model):
        return job, _with_real_outputs(runs, job, target, departure)
    return job, runs


def _with_real_outputs(
    runs: list[FinishedRun], job: ModuleJob, target: ModuleTarget, fault: ExportFault | None
) -> list[FinishedRun]:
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
    subject: Subject, target: ModuleTarget, options: Options, notes: list[str]
) -> tuple[ModuleJob, ExportFault | None]:
    """The fault is set if the routes follow a path that only the compiled model takes."""
    if not isinstance(subject.model, torch.nn.Module):
        raise InputError(
            f"The target {target.name} runs the module itself, and an exported program holds only "
            "its graph. Give the module, or a model file whose build() returns it."
        )
    # What torch.compile returns wraps the module.
    model = getattr(subject.model, "_orig_mod", subject.model)
    compiled = None if model is subject.model else subject.model
    samples = subject.samples or [subject.example]
    leaves = [leaf for sample in samples for leaf in flat_inputs(sample)]
    tensors = [*model.parameters(), *(leaf for leaf in leaves if isinstance(leaf, Tensor))]
    settings = options.settings
    if device := next((t.device for t in tensors if t.device.type != "cpu"), None):
        settings = dataclasses.replace(settings, device=settings.device or str(device))
        model = copy_model(model, share_parameters=False).cpu()
        samples = [sample.map(Tensor.cpu) for sample in samples]
    mixture = None
    if target.narrows and any(tensor.dtype in NARROW for tensor in tensors):
        notes.append("The model was in a narrow format already, so the reference is its float().")
        mixture = mixture_of(model, samples)
        if mixture and (kept := [n for n, _ in model.named_parameters() if n in mixture.wide]):
            notes.append(f"The model keeps {len(kept)} weights in float32, such as {kept[0]}.")
        model = widened(model)
        samples = [s.map(lambda t: t.float() if t.dtype in NARROW else t) for s in samples]
    options.announce("Running in eager mode")
    recipe = options.recipe
    fault = compile_branch_fault(model, samples) if target.compiles else None
    with as_if_compiling() if fault else contextlib.nullcontext():
        routes = _routes(model, samples, addresses=recipe is not None)
    changes = recipe.changes if recipe else ()
    return ModuleJob(model, samples, routes, settings, changes, mixture, compiled), fault


def _routes(model: torch.nn.Module, samples: list[Inputs], *, addresses: bool) -> list[Route]:
    """Every figure rests on the taped operators giving what the model gives without a tape."""
    try:
        routes, replayed = _taped_and_replayed(model, samples, addresses)
    except Exception:
        # This blames the model if it is at fault, and loads what cannot load under a tape.
        run_eager(model, samples)
        try:
            routes, replayed = _taped_and_replayed(model, samples, addresses)
        except Exception as error:
            raise _cannot_follow(f"fail{place_of(error)} with {summarize(error)}") from error
    if not any(output.numel() for outputs in replayed.values() for output in outputs):
        raise InputError(
            "The model returns no numbers to compare. Make forward() return tensors with elements."
        )
    with uncompiled(), plain_attention():
        eager = run_eager(model, samples, share_parameters=leave_parameters(model, routes))
    if not all(agree(eager[number], outputs) for number, outputs in replayed.items()):
        raise _cannot_follow("give another result")
    return routes


@torch.no_grad()
def _taped_and_replayed(
    model: torch.nn.Module, samples: list[Inputs], addresses: bool
) -> tuple[list[Route], dict[int, list[Tensor]]]:
    private = copy_model(model, share_parameters=False)
    routes = find_routes(
        list(taped_calls(private, samples, keeps_results=False, addresses=addresses))
    )
    return routes, {
        number: route.graph.outputs(values)
        for route in routes
        for number, values in zip(route.numbers, route.graph.run(route.inputs), strict=True)
    }


def _cannot_follow(problem: str) -> InputError:
    return InputError(
        f"numgap cannot follow this model: run one by one, its operators {problem}.\n"
        "Look for code that needs gradients, draws random numbers of its own, or writes to a "
        "tensor through numpy() or a pointer."
    )
