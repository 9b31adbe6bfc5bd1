"""What to change in the model's source, where no recipe helps."""

from __future__ import annotations

from numgap.ir.graph import Role
from numgap.repair.trials import Trial
from numgap.results.comparison import Finding


def advice_for(finding: Finding, trial: Trial) -> str:
    if finding.cause == "frozen_branch":
        return (
            "Export keeps only one side of this Python branch. Compute both sides and choose with "
            "torch.where on a tensor condition, or export one program for each side and give "
            "each only its own inputs."
        )
    if finding.cause == "state" and finding.stage == "exported":
        return "Keep the state in a registered buffer, and update that in place."
    if finding.stage == "exported":
        return "Rewrite this module until torch.export gives what eager mode gives."
    if finding.cause == "state":
        return "Pass the state in as an input, and return its new value."
    if finding.cause == "overflow" and _returns_too_much(trial):
        return "The model's own output is too large for the format. Scale it down, or use bfloat16."
    if finding.cause == "underflow":
        return "Use an epsilon that the format can hold, such as 1e-4, or compute this in float32."
    if finding.cause == "overflow":
        return "Scale the values down before this line, or use a format with a wider range."
    return "Write this step with other operators. numgap repro makes a bug report of the fault."


def _returns_too_much(trial: Trial) -> bool:
    import torch

    graph, kernels = trial.run.program.graph, trial.run.trace.kernels
    for index, op in enumerate(graph.with_role(Role.OUTPUT)):
        if (kernel := kernels.get(op.name)) and kernel.precision:
            largest = torch.finfo(getattr(torch, kernel.precision)).max
            outputs = (sample.reference[index] for sample in trial.run.samples)
            if any(
                (output.double().nan_to_num(0, 0, 0).abs() > largest).any() for output in outputs
            ):
                return True
    return False
