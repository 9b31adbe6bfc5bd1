"""Sites and findings for faults that arise before the target: in export or in the quantizer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numgap.analysis.diagnosis import Diagnosis, diagnose
from numgap.analysis.output_error import OutputError
from numgap.analysis.site_records import Comparator, measure_with
from numgap.graph.program import Reference
from numgap.graph.reference import Role
from numgap.pipeline.export_check import ExportCheck, Sample
from numgap.results.comparison import Finding, Site, SiteTensors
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
        lines = list(fault.lines)
        site = Site(
            name=name,
            kind="export",
            stage="exported",
            module=fault.module,
            ops=[],
            lines=lines,
            operators=[],
            kernel=None,
            local=metrics,
            accumulated=metrics,
            noise_floor=0.0,
            fault=True,
            share=share,
        )
        diagnosis.sites.append(site)
        diagnosis.findings.append(
            Finding(
                site=name,
                module=fault.module,
                lines=lines,
                ops=[],
                stage="exported",
                cause=fault.cause,
                fault=True,
                share=share,
                explanation=fault.explanation,
                evidence={"first_sample": hit[0].number},
                verified=is_cured,
            )
        )
        for index, sample in enumerate(samples):
            eager, exported = sample.reference[0], (sample.exported or [])[0]
            diagnosis.tensors[name, index] = SiteTensors(eager, eager, exported)
    return diagnosis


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
