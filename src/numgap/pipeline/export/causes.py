"""Says why the exported graph's outputs are not the eager model's, and on which line."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from numgap.analysis.detect.export_faults import agree, first_difference
from numgap.analysis.site_records import lines_of
from numgap.errors import InputError
from numgap.frontend.eager.fast_path import attention_layers, run_without_fast_path
from numgap.frontend.eager.line_tracing import LinePlace, watching
from numgap.frontend.eager.python_state import changed_attributes, outputs_after_reset, writing_line
from numgap.frontend.eager.runner import call_model, plain_attention, run_eager
from numgap.frontend.eager.traced_calls import traced_calls
from numgap.frontend.export.exporter import copy_model
from numgap.frontend.export.guards import Violation
from numgap.ir.containers import tensors_in
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.ir.inputs import Inputs
from numgap.ir.trace import LineFault
from numgap.results.comparison import Cause
from numgap.results.source.provenance import SourceLine

_MOST_ATTRIBUTES = 8


@dataclass
class ExportMismatch:
    """A call on which an exported graph and the eager model part."""

    model: torch.nn.Module
    example: Inputs
    history: Sequence[Inputs]
    """The calls so far. The last is the one that differs."""
    eager: list[Tensor]
    broken: Sequence[Violation]
    tied: tuple[str, str] | None
    """Two inputs that are one tensor in the example, and differ in this call."""
    graph: ReferenceGraph
    values: Values | None
    """The graph's values in that call, if it could run."""
    export: Callable[[torch.nn.Module], ExportedProgram]
    """Exports a copy of the model as the first was."""
    is_cured: Callable[[], bool]
    """Whether an export with this call's inputs is right."""

    def explain(self) -> LineFault:
        return (
            self._fast_path()
            or self._tied_inputs()
            or self._broken_guard()
            or self._state()
            or self._other_path()
            or self._frozen_value()
            or self._export_only_code()
            or self._at_difference("unknown", f"On {self._sample}, the exported graph parts here.")
        )

    @property
    def _sample(self) -> str:
        return f"sample {len(self.history) - 1}"

    def _fast_path(self) -> LineFault | None:
        if self.values is None or not attention_layers(self.model):
            return None
        with plain_attention():
            plain = run_eager(self.model, self.history)[-1]
        if not agree(plain, self.graph.outputs(self.values)):
            return None
        return fast_path_fault(self.model, self.history, self.graph, "export")

    def _tied_inputs(self) -> LineFault | None:
        if self.tied is None:
            return None
        text = (
            f"The example gives one tensor for both {self.tied[0]} and {self.tied[1]}, so the "
            "program reads only one of them. Export with a separate tensor for each input."
        )
        return self._at_difference("conversion", text)

    def _broken_guard(self) -> LineFault | None:
        if not self.broken:
            return None
        guard = next((each for each in self.broken if each.source), self.broken[0])
        source = guard.source
        places = (
            (line, module)
            for line, module in self._lines
            if line and source and line.line == source.line and line.file.endswith(source.file)
        )
        text = f"Export assumed {guard.condition}, and {self._sample} has {guard.sizes}"
        return self._frozen_branch(text, next(places, None) or self._parting_from_example)

    def _state(self) -> LineFault | None:
        kept = {op.attribute for op in self.graph.with_role(Role.STATE_WRITE)}
        changed = changed_attributes(self.model, self.history[:-1])
        # A flag that only chooses a path is a branch that export froze.
        suspects = [
            attribute
            for attribute, value in changed.items()
            if attribute.path not in kept
            if any(tensors_in(value)) or not self._parting_from_example
        ]
        for attribute in suspects[:_MOST_ATTRIBUTES]:
            with contextlib.suppress(InputError):
                if agree(self.eager, outputs_after_reset(self.model, self.history, attribute)):
                    continue
            is_buffer = attribute.path in dict(self.model.named_buffers())
            text = (
                f"The module assigns a new tensor to its buffer {attribute.name}, and export keeps "
                "only the first. Update the buffer in place, with copy_()."
                if is_buffer
                else f"The module keeps state in the Python attribute {attribute.name}, which "
                "export turns into a constant. Keep it in a registered buffer and update that in "
                "place."
            )
            line = writing_line(self.model, self.history, attribute)
            return LineFault("state", attribute.module, self._with_difference(line), text)
        return None

    def _other_path(self) -> LineFault | None:
        text = f"On {self._sample} the model takes another path here than it did at export"
        place = self._parting_from_example
        return self._frozen_branch(text, place) if place else None

    def _frozen_value(self) -> LineFault | None:
        if not self.is_cured():
            return None
        text = (
            f"An argument here was worked out in Python from the example, and {self._sample} "
            "needs another. The program holds only the example's."
        )
        return self._at_difference("frozen_branch", text)

    def _export_only_code(self) -> LineFault | None:
        private = copy_model(self.model, share_parameters=True)
        try:
            with watching(private) as exporting:
                self.export(private)
        except InputError:
            return None
        runs = [exporting.lines, self._lines_of_example]
        if self._difference is not None:
            # Libraries have harmless branches for export, so look only where the values part.
            module = self._difference.operator.module
            runs = [[place for place in run if place[1] == module] for run in runs]
        if not (forks := forks_between(*runs)):
            return None
        source = self._difference and self._difference.operator.source
        stop = next((i for i, place in enumerate(runs[0]) if place[0] == source), len(runs[0]))
        line, module = runs[0][max((fork for fork in forks if fork <= stop), default=forks[0])]
        text = (
            "The model takes another path here while it is exported, and that path computes "
            "something else than eager mode does."
        )
        return LineFault("frozen_branch", module, self._with_difference(line), text)

    def _frozen_branch(self, reason: str, place: LinePlace | None) -> LineFault:
        text = f"{reason}. The program holds only the path that the example took."
        if place is None or place[0] is None:
            return self._at_difference("frozen_branch", text)
        return LineFault("frozen_branch", place[1], (place[0],), text)

    def _at_difference(self, cause: Cause, text: str) -> LineFault:
        module = self._difference.operator.module if self._difference else ""
        return LineFault(cause, module, self._with_difference(None), text)

    def _with_difference(self, line: SourceLine | None) -> tuple[SourceLine, ...]:
        lines = (line, self._difference.operator.source if self._difference else None)
        return tuple(dict.fromkeys(filter(None, lines)))

    @functools.cached_property
    def _difference(self) -> Op | None:
        if self.values is None:
            return None
        private = copy_model(self.model, share_parameters=False)
        try:
            *_, last = traced_calls(private, self.history, keeps_results=True)
        except RuntimeError:
            # Such as a model that needs gradients, which a trace does not allow.
            return None
        return first_difference(self.graph, self.values, last.tracer)

    @functools.cached_property
    def _lines(self) -> list[LinePlace]:
        return lines_of_last(self.model, self.history)

    @functools.cached_property
    def _lines_of_example(self) -> list[LinePlace]:
        return lines_of_last(self.model, [self.example])

    @functools.cached_property
    def _parting_from_example(self) -> LinePlace | None:
        """The last line that both calls ran before they went different ways."""
        shared = None
        for one, other in zip([*self._lines_of_example, None], [*self._lines, None], strict=False):
            if one != other:
                return shared
            shared = one
        return None


def fast_path_fault(
    model: torch.nn.Module, samples: Sequence[Inputs], graph: ReferenceGraph, other: str
) -> LineFault | None:
    """Names the first attention layer whose fast path changes an output. `other` has none."""
    eager = run_eager(model, samples)
    for layer in attention_layers(model):
        if not all(map(agree, eager, run_without_fast_path(model, samples, layer))):
            text = (
                f"In eager mode this layer takes torch's fast path, and under {other} it does not. "
                "The two differ, as at padded positions, which the fast path sets to 0. Mask those "
                "after the layer, or give TransformerEncoder enable_nested_tensor=False."
            )
            lines = lines_of(op.operator for op in _inside(graph, layer))
            return LineFault("conversion", layer, tuple(lines[:1]), text)
    return None


def _inside(graph: ReferenceGraph, module: str) -> Iterable[Op]:
    calls = graph.with_role(Role.CALL)
    return (op for op in calls if not module or f"{op.operator.module}.".startswith(f"{module}."))


def lines_of_last(model: torch.nn.Module, samples: Sequence[Inputs]) -> list[LinePlace]:
    private = copy_model(model, share_parameters=False)
    for index, sample in enumerate(samples[:-1]):
        call_model(private, sample, index)
    with watching(private) as watched:
        call_model(private, samples[-1], len(samples) - 1)
    return watched.lines


def forks_between(first: Sequence[Any], second: Sequence[Any]) -> list[int]:
    """The positions in `first` of each last shared line before the two differ."""
    changes = difflib.SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    return [start - 1 for kind, start, *_ in changes if kind != "equal" and start]
