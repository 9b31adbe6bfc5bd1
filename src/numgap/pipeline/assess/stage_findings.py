"""Sites and findings for faults that lie in no operator of the graph, such as those of export."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numgap.analysis.attribute.output_error import OutputError
from numgap.analysis.diagnosis import Diagnosis
from numgap.analysis.site_records import Comparator, measure_with
from numgap.ir.trace import LineFault
from numgap.numerics.metrics import ErrorMetrics
from numgap.pipeline.export.check import ExportCheck, Sample
from numgap.results.comparison import Finding, Site, SiteTensors, StageName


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
    fault: LineFault,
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
