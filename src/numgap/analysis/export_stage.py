"""Explains why the exported graph's outputs are not the eager model's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numgap.analysis import op_kinds
from numgap.analysis.site_records import lines_of
from numgap.graph.eager import Watched, watch_last_call
from numgap.graph.guards import Violation
from numgap.graph.reference import ReferenceGraph, Role, Values
from numgap.numerics.closeness import worst_band_db
from numgap.numerics.levels import MATCH_DB
from numgap.results.comparison import Cause
from numgap.results.inputs import Inputs
from numgap.results.provenance import SourceLine


@dataclass(frozen=True)
class ExportFault:
    cause: Cause
    module: str
    lines: tuple[SourceLine, ...]
    explanation: str


def agree(reference: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether each output is the same but for the rounding of its own format."""

    def needed_db(tensor: Tensor) -> float:
        eps = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        return min(MATCH_DB, -20 * math.log10(eps) - 30) if eps else MATCH_DB

    pairs = zip(reference, outputs, strict=False)
    return len(reference) == len(outputs) and all(
        worst_band_db([pair]) >= needed_db(pair[0]) for pair in pairs
    )


def explain_export(
    model: torch.nn.Module,
    example: Inputs,
    samples: Sequence[Inputs],
    broken: Sequence[Violation],
    graph: ReferenceGraph,
    values: Values | None,
) -> ExportFault:
    """The last of `samples` shows the fault; `values` are the graph's for it, if it ran."""
    number = len(samples) - 1
    watched = watch_last_call(model, samples)
    guard = next((v for v in broken if v.source), broken[0] if broken else None)
    place = _guard_place(guard, watched) or _parting(watch_last_call(model, [example]), watched)
    if guard or place:
        reason = (
            f"Export assumed {guard.condition}, and sample {number} has {guard.sizes}"
            if guard
            else f"On sample {number} the model takes another path here than it did at export"
        )
        text = f"{reason}. The program holds only the path that the example took."
        line, module = place or (None, "")
        return ExportFault("frozen_branch", module, (line,) if line else (), text)
    module = _first_differing_module(watched, graph, values or {})
    ops = [op for op in graph.ops.values() if op_kinds.computes(op)]
    lines = tuple(lines_of(op.operator for op in ops if op.operator.module == module))
    if number and (names := watched.changed.get(module)):
        text = (
            f"The module keeps state in the Python attribute {', '.join(names)}, which export "
            "turns into a constant. Keep it in a registered buffer and update that in place."
        )
        return ExportFault("state", module, lines, text)
    text = (
        f"On sample {number}, this is the first module whose exported graph gives another result."
    )
    return ExportFault("unknown", module, lines, text)


def _guard_place(guard: Violation | None, watched: Watched) -> tuple[SourceLine, str] | None:
    if guard is None or guard.source is None:
        return None
    for line, module in watched.lines:
        if line.line == guard.source.line and line.file.endswith(guard.source.file):
            return line, module
    return None


def _parting(first: Watched, second: Watched) -> tuple[SourceLine, str] | None:
    """The last line that both calls ran before they went different ways."""
    shared = None
    for one, other in zip([*first.lines, None], [*second.lines, None], strict=False):
        if one != other:
            return shared
        shared = one
    return None


def _first_differing_module(watched: Watched, graph: ReferenceGraph, values: Values) -> str:
    def is_inside(path: str, module: str) -> bool:
        return path == module or path.startswith(f"{module}.")

    calls = graph.with_role(Role.CALL)
    for module, result in watched.results:
        own: list[Any] = [
            values.get(op.name) for op in calls if is_inside(op.operator.module, module)
        ]
        tensors = [value for value in own if isinstance(value, Tensor)]
        if tensors and not any(t.shape == result.shape and agree([result], [t]) for t in tensors):
            return module
    return ""
