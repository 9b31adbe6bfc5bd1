"""The first stage: export the model, and check the graph against the eager model."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from numgap.analysis.export_stage import ExportFault, agree, explain_export
from numgap.errors import InputError, summarize
from numgap.graph.eager import run_eager
from numgap.graph.export import copy_program, export_model, flatten
from numgap.graph.guards import Violation, violations
from numgap.graph.program import Exported
from numgap.graph.reference import Adjust, ReferenceGraph, Role, rounded
from numgap.loading.data.fitting import padding_of
from numgap.loading.subject import Subject
from numgap.results.inputs import Inputs
from numgap.results.recipe import Recipe

Outputs = list[Tensor]
_UNEXPLAINED = ExportFault("unknown", "", (), "")


@dataclass
class Sample:
    number: int
    inputs: Inputs
    flat: list[Any]
    broken: list[Violation]
    reference: Outputs = field(default_factory=list)
    """The float model's outputs."""
    exported: Outputs | None = None
    """None if the graph cannot run on it."""
    fault: ExportFault | None = None
    mask: Tensor | None = None
    """False at the positions that are padding."""
    probed_reference: Outputs | None = None
    """The float model's outputs in the run that numgap looked into, if they are other ones."""


class ExportCheck:
    def __init__(
        self, subject: Subject, strict: bool, recipe: Recipe | None, *, runs_eager: bool = True
    ) -> None:
        """Without `runs_eager` it only exports, and finds the samples that the graph can run."""
        self._subject, self._strict = subject, strict
        model, inputs = subject.model, subject.samples or [subject.example]
        _require_cpu(model, [subject.example, *inputs])
        self._model = None if isinstance(model, ExportedProgram) else model
        if self._model is None and subject.dynamic_shapes is not None:
            raise InputError(
                "The program is already exported, so dynamic_shapes cannot apply. "
                "Pass them to torch.export.export, or give the module."
            )
        if self._model is None:
            assert isinstance(model, ExportedProgram)
            eager, exported = None, copy_program(model)
        else:
            eager = run_eager(self._model, inputs) if runs_eager else None
            exported = export_model(
                self._model, subject.example, subject.dynamic_shapes, strict=strict
            )
        self._exported = exported
        self.example = self.sample(0, subject.example)
        self.samples = list(itertools.starmap(self.sample, enumerate(inputs)))
        if recipe is not None:
            from numgap.graph.rewrites import with_recipe

            exported = with_recipe(exported, recipe, subject.example, subject.dynamic_shapes)
        self.programs = Exported(exported, subject.example, subject.dynamic_shapes)
        self.graph = self.programs.float_program.graph
        self.is_quantized = bool(self.graph.with_role(Role.ROUND))
        self._judge(eager)

    def take(self, inputs: list[Inputs], *, explains: bool = True) -> None:
        """Check other samples in place of the first ones.

        Unless it `explains`, the caller is to compare the graph with the samples' `reference`.
        """
        self.samples = list(itertools.starmap(self.sample, enumerate(inputs)))
        shares = not explains and not self.graph.with_role(Role.STATE_WRITE)
        model = self._model
        eager = None if model is None else run_eager(model, inputs, share_parameters=shares)
        if explains or not eager or self.is_quantized or any(s.broken for s in self.samples):
            self._judge(eager, explains=explains)
            return
        for sample, outputs in zip(self.samples, eager, strict=True):
            sample.reference, sample.exported = outputs, []

    def _judge(self, eager: list[Outputs] | None, *, explains: bool = True) -> None:
        self.notes: list[str] = []
        if self.is_quantized:
            self.notes.append(
                "The model is already quantized, so the reference is its graph without rounding. "
                "Give the float model and a quantizer to see what its weights lost."
            )
        self.faults: dict[ExportFault, bool] = {}
        """Each fault, and whether exporting with its sample removes it."""
        random_state = torch.get_rng_state()
        self._run_graph(self.samples, eager)
        self._is_random = not random_state.equal(torch.get_rng_state())
        if eager is not None:
            self._find_faults(eager, explains)
        for sample in self.samples:
            if sample.broken and sample.fault is None:
                self.notes.append(
                    f"Export assumed {sample.broken[0].condition}, and sample {sample.number} has "
                    f"{sample.broken[0].sizes}."
                    + (" The exported graph is still right on it." if eager else "")
                )

    def require_repeatable(self) -> None:
        if self._is_random:
            raise InputError(
                "The program draws random numbers, so no two runs can be compared. Export it in "
                "eval mode, and pass any noise as an input."
            )

    def restrict(self, samples: list[Sample]) -> list[Sample]:
        """Outputs for a run without some samples, since each call may depend on those before."""
        samples = [copy.copy(sample) for sample in samples or [self.example]]
        inputs = [sample.inputs for sample in samples]
        self._run_graph(samples, self._model and run_eager(self._model, inputs))
        return samples

    def sample(self, number: int, inputs: Inputs) -> Sample:
        try:
            flat = flatten(self._exported, inputs)
            mask = padding_of(self._subject.model, inputs)
            return Sample(number, inputs, flat, violations(self._exported, flat), mask=mask)
        except ValueError as error:
            raise InputError(
                f"Sample {number} does not fit the exported model: {error}. "
                "Make it like the example inputs."
            ) from error

    def _run_graph(self, samples: list[Sample], eager: Any) -> None:
        runnable = [
            s for s in samples if not (self._model is not None and s.broken and self._fails_on(s))
        ]
        try:
            results = outputs_of(self.graph, runnable)
        except Exception as error:
            raise InputError(
                f"The exported graph fails on the samples with {summarize(error)}\n"
                "Check that they fit the model."
            ) from error
        for index, sample in enumerate(samples if eager else ()):
            sample.reference = eager[index]
        for sample, outputs in zip(runnable, results, strict=True):
            sample.exported = outputs
            if not eager or self.is_quantized:
                sample.reference = outputs

    def _fails_on(self, sample: Sample) -> bool:
        try:
            outputs_of(self.graph, [sample])
        except (RuntimeError, IndexError):
            return True
        return False

    def _find_faults(self, eager: list[Outputs], explains: bool) -> None:
        assert self._model is not None
        runnable = [sample for sample in self.samples if sample.exported is not None]
        as_written = [sample.exported for sample in runnable]
        if self.is_quantized:
            as_written = [*outputs_of(self.graph, runnable, rounded)]
        outputs = {s.number: result for s, result in zip(runnable, as_written, strict=True)}
        # Samples that break the same assumptions, or none, share one explanation.
        known: dict[tuple[str, ...], ExportFault] = {}
        for sample in self.samples:
            if agree(eager[sample.number], outputs.get(sample.number) or []):
                continue
            key = tuple(violation.condition for violation in sample.broken)
            if not explains:
                known[key] = _UNEXPLAINED
            elif key not in known:
                known[key] = fault = self._explain(sample, runnable)
                self.faults[fault] = fault.cause == "frozen_branch" and self._is_cured(sample)
            sample.fault = known[key]

    def _explain(self, sample: Sample, runnable: list[Sample]) -> ExportFault:
        assert self._model is not None
        history = [s.inputs for s in self.samples[: sample.number + 1]]
        values = None
        if sample.exported is not None:
            values = self.graph.run([s.flat for s in runnable if s.number <= sample.number])[-1]
        example = self._subject.example
        return explain_export(self._model, example, history, sample.broken, self.graph, values)

    def _is_cured(self, sample: Sample) -> bool:
        assert self._model is not None
        try:
            exported = export_model(self._model, sample.inputs, strict=self._strict)
            graph = Exported(exported, sample.inputs, None).float_program.graph
        except InputError:
            return False
        return agree(sample.reference, outputs_of(graph, [sample])[0])


@torch.no_grad()
def outputs_of(
    graph: ReferenceGraph, samples: Sequence[Sample], adjust: Adjust | None = None
) -> list[Outputs]:
    return [graph.outputs(values) for values in graph.run([s.flat for s in samples], adjust)]


def _require_cpu(model: Any, samples: Sequence[Inputs]) -> None:
    inputs = pytree.tree_leaves([tuple(sample) for sample in samples])
    for tensor in itertools.chain(model.parameters(), model.buffers(), inputs):
        if isinstance(tensor, Tensor) and tensor.device.type != "cpu":
            raise InputError(
                f"The model or an input is on the device {tensor.device}, and this target runs "
                "on the CPU. Move them with .cpu()."
            )
