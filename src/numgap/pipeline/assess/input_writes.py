"""Reports a write to the caller's input that the target does not make."""

from __future__ import annotations

from numgap.analysis.diagnosis import Diagnosis
from numgap.analysis.site_records import Comparator, measure_with
from numgap.frontend.export.exporter import buffers_restored, flatten, input_names
from numgap.ir.trace import LineFault
from numgap.numerics.metrics import identical
from numgap.pipeline.assess.stage_findings import add_fault
from numgap.pipeline.capture import Capture
from numgap.results.comparison import SiteTensors


def diagnose_input_writes(run: Capture, comparator: Comparator | None) -> Diagnosis:
    diagnosis = Diagnosis()
    if run.check is None or not run.trace.unwritten_inputs:
        return diagnosis
    exported, module = run.check.programs.exported, run.check.programs.float_program.module
    written = [sample.inputs.untied() for sample in run.samples]
    with buffers_restored(module):
        for inputs in written:
            module(*inputs.args, **inputs.kwargs)
    for position in sorted(run.trace.unwritten_inputs):
        pairs = [
            (flatten(exported, inputs)[position], sample.flat[position])
            for inputs, sample in zip(written, run.samples, strict=True)
        ]
        changed = [call for call, pair in enumerate(pairs) if not identical(*pair)]
        if not changed:
            continue
        writer, name = run.program.graph.input_writers[position], input_names(exported)[position]
        text = (
            f"The model writes to its input {name}, and on {run.target} the caller's tensor stays "
            "as it was. Return the new value, or write to a clone if the caller does not need it."
        )
        fault = LineFault.at(writer, "state", text)
        tensors = [SiteTensors(right, right, left) for right, left in pairs]
        metrics, evidence = measure_with(pairs, comparator), {"first_sample": float(changed[0])}
        add_fault(diagnosis, f"{name}[write]", "converted", fault, metrics, 0.0, evidence, tensors)
    return diagnosis
