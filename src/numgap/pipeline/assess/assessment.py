"""Checks each stage of a capture against the one before, and writes up the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from numgap.analysis.aggregate.accumulator import Accumulator
from numgap.analysis.aggregate.decode_steps import steps_of
from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.detect.export_faults import agree
from numgap.analysis.diagnosis import Diagnosis, diagnose
from numgap.analysis.graph_summary import nodes_of
from numgap.analysis.padding import is_padded, unpadded
from numgap.analysis.site_records import by_urgency, compared
from numgap.frontend.export.prequantized import is_prequantized
from numgap.ir.graph import Role, rounded, traced_outputs
from numgap.ir.trace import Trace
from numgap.numerics.closeness import output_snr, worst_outputs
from numgap.numerics.levels import MATCH_DB
from numgap.pipeline.assess.gradient_figures import diagnose_nonfinite, gradients_of, notes_on
from numgap.pipeline.assess.input_writes import diagnose_input_writes
from numgap.pipeline.assess.output_kinds import rescale_vanishing
from numgap.pipeline.assess.quantizer_stage import diagnose_quantizer
from numgap.pipeline.assess.scoring import checked, output_error, output_totals, places_of
from numgap.pipeline.assess.shipped_outputs import diagnose_shipped
from numgap.pipeline.assess.stage_findings import diagnose_export
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import CallOutputs, outputs_of
from numgap.pipeline.options import Options
from numgap.results.comparison import FORMAT, Comparison, Finding, Stage, StageName
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.verdict import add_unchecked, severity, verdict_of

_VANISHING = (
    "Output {} is zero but for float32 rounding, so its SNR is against the values that cancel."
)


def assess_worst(
    runs: list[Capture], options: Options, whole_data: Accumulator | None = None
) -> tuple[Comparison, list[Capture]]:
    """Assesses the worst control-flow path. Its capture comes first among those returned."""
    if len(runs) == 1:
        return assess(runs[0], options, whole_data), runs

    def numbers(run: Capture) -> list[int]:
        return [sample.number for sample in run.samples]

    assessed = ((assess(run, options), run) for run in runs)
    (result, first), *others = sorted(assessed, key=lambda pair: severity(pair[0]))
    rest = (f"{numbers(run)}: {own.verdict}, {own.snr_db:.1f} dB" for own, run in others[:5])
    if whole_data is not None:
        result = assess(first, options, whole_data)
    steps = [*result.steps, *(step for own, _ in others for step in own.steps)]
    result.steps = sorted(steps, key=lambda step: step.step)
    add_unchecked(result, [sentence for own, _ in others for sentence in own.unchecked])
    covered = "The findings" if whole_data else "The figures and the numbering of tensors"
    result.notes.append(
        f"The samples take {len(runs)} ways through the code. {covered} cover the worst, that of "
        f"the samples {numbers(first)}. Then come {'; '.join(rest)}."
    )
    return result, [first, *(run for run in runs if run is not first)]


@torch.no_grad()
def assess(run: Capture, options: Options, whole_data: Accumulator | None = None) -> Comparison:
    """If the capture has a few samples of many, `whole_data` has the totals of them all."""
    comparator = options.comparator and checked(options.comparator, "comparator")
    samples, graph = run.samples, run.program.graph
    flat = [sample.flat for sample in samples]
    reference = [sample.reference for sample in samples]
    results = traced_outputs(run.trace)
    totals = whole_data or output_totals(run, places_of(run))
    vanishing = rescale_vanishing(totals, graph, flat, run.own_outputs)
    snr_db = totals.snr_db
    error = output_error(run, options.shares, totals.outputs if whole_data or vanishing else ())
    error.snr_db = snr_db if vanishing else error.snr_db

    outputs: dict[StageName, list[CallOutputs]] = {}
    parts = []
    if run.check is not None:
        outputs["exported"] = [sample.exported or [] for sample in samples]
        parts.append(diagnose_export(run.check, samples, error, comparator))
    if graph.with_role(Role.QDQ):
        outputs["quantized"] = outputs_of(graph, samples, rounded)
    if run.check and run.scheme:
        floating = run.check.programs.float_program
        if not all(map(agree, outputs["exported"], outputs_of(graph, samples))):
            parts.append(diagnose_quantizer(floating, run.program, flat, error))
    notes = [*run.spec.notes, *run.notes, *map(_VANISHING.format, vanishing)]

    def earlier() -> Iterator[tuple[StageName, Trace]]:
        for stage, trace in run.earlier:
            notes.extend(note for note in trace.notes if note not in notes)
            if trace.calls:
                outputs[stage] = traced_outputs(trace)
            yield stage, trace

    how = (comparator, earlier(), options.urgent_only, whole_data, run.spec.task)
    parts += [diagnose_shipped(run, comparator), diagnose_input_writes(run, comparator)]
    parts.append(diagnose_nonfinite(run))
    parts.append(diagnose(run.program, flat, run.trace, error, "target", *how))
    outputs["target"] = results
    whole = _merged(parts)
    unchecked = [
        *run.unchecked,
        *run.trace.unchecked,
        *whole.unchecked,
        *_hidden_by_nan(run, totals),
    ]
    if verdict_of(whole.findings, snr_db) != "match":
        whole.attribution.unexplained = 1 - sum(site.share for site in whole.sites)
    if (of_metric := options.shares == "metric") and whole.attribution.method != "alone":
        whole.attribution.of = "metric"

    per_output = zip(zip(*reference, strict=True), zip(*results, strict=True), strict=True)
    own_outputs = itertools.islice(per_output, run.own_outputs)
    customs = [compared(list(zip(a, b, strict=True)), comparator) for a, b in own_outputs]
    stages = {name: unpadded(own, run.masks) for name, own in outputs.items()}
    task = run.spec.task
    gradients = gradients_of(graph, totals.outputs[run.own_outputs :])
    result = Comparison(
        format=FORMAT,
        model=run.spec.name,
        target=run.target,
        quantize=run.scheme,
        verdict=verdict_of(whole.findings, snr_db, unchecked),
        snr_db=snr_db,
        faithful=run.trace.faithful and totals.is_faithful,
        simulated=run.trace.simulated,
        samples=len(samples),
        metric=totals.metric / totals.calls if run.spec.metric else None,
        findings=whole.findings,
        stages=list(_stages(error.reference_calls, stages, whole.findings)),
        attribution=whole.attribution,
        outputs=[own.metrics(x) for own, x in zip(totals.outputs, customs, strict=False)],
        sites=whole.sites,
        unmatched=whole.unmatched,
        notes=[
            *notes,
            *whole.notes,
            *_remarks(run, error, totals, of_metric),
            *notes_on(gradients),
        ],
        cached=run.cached,
        versions=run.versions,
        probe_snr_db=run.trace.probe_snr_db,
        task=task and totals.task.damage(task),
        unchecked=unchecked,
        prequantized=run.scheme is None and is_prequantized(run.spec.model, graph),
        gradients=gradients,
    )
    result._tensors, result._scored_calls = whole.tensors, totals.task.calls
    result._outline = GraphSummary(nodes_of(graph, whole.placements), whole.placements)
    if task == "generate":
        result.steps = steps_of(result, reference, results, run.masks, [s.number for s in samples])
    return result


def _remarks(
    run: Capture, error: OutputError, totals: Accumulator, of_metric: bool
) -> Iterator[str]:
    if not error.is_comparable:
        yield "An output has another shape than the float model's, so it has no SNR or shares."
    for index in (i for i in worst_outputs(totals.outputs) if totals.outputs[i].is_drowned):
        name = run.program.graph.output_name(index)
        yield (
            f"{name[0].upper()}{name[1:]} has huge values, such as a mask's, which were measured "
            "apart. Over all its values the "
            f"SNR is {totals.outputs[index].whole.snr_db:.1f} dB."
        )
    if any(is_padded(output, s.mask) for s in run.samples for output in s.reference):
        yield "The outputs' figures leave out the positions that attention_mask marks as padding."
    if of_metric and not error.total and totals.snr_db < MATCH_DB:
        yield "The metric has not moved, so there are no shares of it."


def _hidden_by_nan(run: Capture, totals: Accumulator) -> Iterator[str]:
    for index, output in enumerate(totals.outputs[: run.own_outputs]):
        if output.nans > output.whole.count / 2:
            yield (
                f"The float model gives NaN in {output.nans:,} of the {output.whole.count:,} "
                f"values of output {index}, so little was compared. Check its inputs and weights."
            )


def _merged(parts: list[Diagnosis]) -> Diagnosis:
    whole = Diagnosis(attribution=parts[-1].attribution)
    for part in parts:
        whole.sites += part.sites
        whole.findings += part.findings
        whole.tensors |= part.tensors
        whole.placements |= part.placements
        whole.unmatched += part.unmatched
        whole.notes += part.notes
        whole.unchecked += part.unchecked
    if any(part.findings for part in parts[:-1]):
        whole.findings = by_urgency(whole.findings)
    return whole


def _stages(
    before: list[CallOutputs], outputs: dict[StageName, list[CallOutputs]], findings: list[Finding]
) -> Iterator[Stage]:
    for name, after in outputs.items():
        snr_db = output_snr(before, after)
        yield Stage(name, snr_db, verdict_of([f for f in findings if f.stage == name], snr_db))
        before = after
