"""Sites and findings for faults that arise before the target: in export or in the quantizer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numgap.analysis.diagnosis import Diagnosis, diagnose
from numgap.analysis.export_stage import ExportFault
from numgap.analysis.output_error import OutputError
from numgap.analysis.site_records import Comparator, measure_with
from numgap.graph.program import Reference
from numgap.graph.reference import Role
from numgap.numerics.metrics import ErrorMetrics
from numgap.pipeline.export_check import ExportCheck, Sample
from numgap.results.comparison import Finding, Site, SiteTensors, StageName
from numgap.results.trace import Call, Trace


def diagnose_export(
    check: ExportCheck, samples: Sequence[Sample], error: OutputError, comparator: Comparator | None
) -> Diagnosis:
    diagnosis = Diagnosis()
    for number, (fault, is_cured) in enumerate(check.faults.items(), start=1):
        name = "export" if number == 1 else f"export#{number}"
        own = [s.exported or [] if s.fault == fault else s.reference for s in samples]
        share = error.fraction([output for outputs in own for output in outputs])
        share = 0.0 if math.isnan(share) else share
        hit = [sample for sample in check.samples if sample.fault == fault]
        pairs = [pair for s in hit for pair in zip(s.reference, s.exported or [], strict=False)]
        # With no output to compare, the figures are NaN, as for any shapes that differ.
        first = hit[0].reference[0]
        metrics = measure_with(pairs or [(first, first.new_zeros(*first.shape, 0))], comparator)
        firsts = [(sample.reference[0], (sample.exported or [])[0]) for sample in samples]
        tensors = [SiteTensors(eager, eager, exported) for eager, exported in firsts]
        evidence: dict[str, float] = {"first_sample": hit[0].number}
        add_fault(diagnosis, name, "exported", fault, metrics, share, evidence, tensors)
        diagnosis.findings[-1].verified = is_cured
    return diagnosis


def add_fault(
    diagnosis: Diagnosis,
    name: str,
    stage: StageName,
    fault: ExportFault,
    metrics: ErrorMetrics,
    share: float,
    evidence: dict[str, float],
    tensors: Sequence[SiteTensors],
) -> None:
    """Add the site and the finding of a fault that lies in no operator of the graph."""
    shared: dict[str, Any] = {"module": fault.module, "stage": stage, "share": share}
    diagnosis.sites.append(
        Site(
            name=name,
            kind="export" if stage == "exported" else "output",
            ops=[],
            lines=list(fault.lines),
            operators=[],
            kernel=None,
            local=metrics,
            accumulated=metrics,
            noise_floor=0.0,
            fault=True,
            **shared,
        )
    )
    diagnosis.findings.append(
        Finding(
            site=name,
            lines=list(fault.lines),
            ops=[],
            cause=fault.cause,
            fault=True,
            explanation=fault.explanation,
            evidence=evidence,
            **shared,
        )
    )
    diagnosis.tensors |= {(name, call): own for call, own in enumerate(tensors)}


def diagnose_quantizer(
    floating: Reference, quantized: Reference, samples: Sequence[Sequence[Any]], error: OutputError
) -> Diagnosis:
    """Without its roundings, the quantized graph should compute what the float one does."""
    names: dict[str, str] = {}
    for origin, results in quantized.graph.results.items():
        norm = quantized.folded.get(results[0].name)
        twins = floating.graph.results.get(norm.name if norm else origin, [])
        if len(twins) == len(results) and quantized.graph.ops[results[0].name].role is Role.CALL:
            names |= {twin.name: result.name for twin, result in zip(twins, results, strict=True)}
    calls = [
        Call(quantized.graph.outputs(values), {twin: values[name] for twin, name in names.items()})
        for values in quantized.graph.run(samples)
    ]
    found = diagnose(floating, samples, Trace(calls), error, "quantized")
    faults = Diagnosis()
    for site in found.sites:
        if site.fault:
            name = f"{site.name}:quantizer"
            faults.tensors |= {(name, c): found.tensors[site.name, c] for c in range(len(samples))}
            finding = next(finding for finding in found.findings if finding.site == site.name)
            site.name = finding.site = name
            faults.sites.append(site)
            faults.findings.append(finding)
    return faults
