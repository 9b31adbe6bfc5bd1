"""The first stage: export the model, and check the graph against the eager model."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from numgap.analysis.detect.export_faults import agree
from numgap.errors import InputError, summarize
from numgap.frontend.eager.python_state import changed_attributes
from numgap.frontend.eager.runner import run_eager
from numgap.frontend.export.exporter import Export, copy_program, export_model, flatten, input_names
from numgap.frontend.export.guards import Violation, violations
from numgap.ir import traits
from numgap.ir.graph import Adjust, ReferenceGraph, Role, rounded
from numgap.ir.inputs import Inputs
from numgap.ir.trace import LineFault
from numgap.loading.data.fitting import padding_of
from numgap.loading.model_spec import ModelSpec
from numgap.numerics.metrics import identical
from numgap.passes.program import Exported
from numgap.pipeline.export.causes import ExportMismatch
from numgap.results.recipe import Recipe

CallOutputs = list[Tensor]
_UNEXPLAINED = LineFault("unknown", "", (), "")


@dataclass
class Sample:
    number: int
    inputs: Inputs
    flat: list[Any]
    broken: list[Violation]
    reference: CallOutputs = field(default_factory=list)
    """The float model's outputs."""
    exported: CallOutputs | None = None
    """None if the graph cannot run on it."""
    fault: LineFault | None = None
    mask: Tensor | None = None
    """False at the positions that are padding."""
    probed_reference: CallOutputs | None = None
    """The float model's outputs in the run that numgap looked into, if they are other ones."""


class ExportCheck:
    def __init__(
        self,
        spec: ModelSpec,
        strict: bool,
        recipe: Recipe | None,
        *,
        runs_eager: bool = True,
        export: Export | None = None,
    ) -> None:
        """Without `runs_eager` it only exports, and finds the samples that the graph can run."""
        self._export = functools.partial(export_model, strict=strict, export=export)
        self._spec = spec
        model, inputs = spec.model, spec.samples or [spec.example]
        _require_cpu(model, [spec.example, *inputs])
        self._model = None if isinstance(model, ExportedProgram) else model
        if self._model is None and spec.dynamic_shapes is not None:
            raise InputError(
                "The program is already exported, so dynamic_shapes cannot apply. "
                "Pass them to torch.export.export, or give the module."
            )
        if self._model is None:
            assert isinstance(model, ExportedProgram)
            eager, exported = None, copy_program(model)
        else:
            eager = run_eager(self._model, inputs) if runs_eager else None
            exported = self._export(self._model, spec.example, spec.dynamic_shapes)
        self._exported = exported
        self.example = self.sample(0, spec.example)
        self.samples = list(itertools.starmap(self.sample, enumerate(inputs)))
        if recipe is not None:
            from numgap.passes.rewrites import with_recipe

            exported = with_recipe(exported, recipe, spec.example, spec.dynamic_shapes)
        self.programs = Exported(exported, spec.example, spec.dynamic_shapes)
        self.graph = self.programs.float_program.graph
        self.is_quantized = bool(self.graph.with_role(Role.QDQ))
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

    def _judge(self, eager: list[CallOutputs] | None, *, explains: bool = True) -> None:
        self.notes: list[str] = []
        self.unchecked: list[str] = []
        if self.is_quantized:
            self.notes.append(
                "The model is already quantized, so the reference is its graph without rounding. "
                "Give the float model and a quantizer to see what its weights lost."
            )
        self.faults: dict[LineFault, bool] = {}
        """Each fault, and whether exporting with its sample removes it."""
        random_state = torch.get_rng_state()
        self._run_graph(self.samples, eager)
        self._is_random = not random_state.equal(torch.get_rng_state())
        if eager is not None:
            self._find_faults(eager, explains)
        for sample in self.samples:
            if sample.broken and sample.fault is None:
                text = (
                    f"Export assumed {sample.broken[0].condition}, and sample {sample.number} has "
                    f"{sample.broken[0].sizes}."
                )
                if eager:
                    self.notes.append(f"{text} The exported graph is still right on it.")
                else:
                    self.unchecked.append(f"{text} Give the module, which may go another way.")

    def run_float(self, inputs: list[Inputs]) -> list[CallOutputs]:
        """The float model's outputs. Raises InputError if it does not take the inputs."""
        samples = list(itertools.starmap(self.sample, enumerate(inputs)))
        if self._model is not None:
            return run_eager(self._model, inputs)
        self._run_graph(samples, None)
        return [sample.reference for sample in samples]

    def has_state(self) -> bool:
        """Whether a call changes a buffer or an attribute."""
        if self.graph.with_role(Role.STATE_WRITE):
            return True
        inputs = [self.samples[0].inputs]
        return self._model is not None and bool(changed_attributes(self._model, inputs))

    def model_takes(self, inputs: Inputs) -> bool:
        try:
            self.run_float([inputs])
        except InputError:
            return False
        return True

    def is_wrong_on(self, inputs: Inputs) -> bool:
        """Whether the eager model takes these inputs, and the graph does not give its outputs."""
        if self._model is None:
            return False
        try:
            [eager], sample = self.run_float([inputs]), self.sample(0, inputs)
        except InputError:
            return False
        return self._fails_on(sample) or not agree(
            eager, outputs_of(self.graph, [sample], rounded)[0]
        )

    def require_repeatable(self) -> None:
        if self._is_random:
            ops = (op for op in self.graph.ops.values() if traits.draws_random_numbers(op))
            line = next(filter(None, (op.operator.source for op in ops)), None)
            place = f" at {line.file}:{line.line}" if line else ""
            raise InputError(
                f"The program draws random numbers{place}, so no two runs can be compared. Export "
                "it in eval mode, and pass any noise as an input."
            )

    def restrict(self, samples: list[Sample]) -> list[Sample]:
        """Computes the outputs for a run of these samples alone, since calls may share state."""
        samples = [copy.copy(sample) for sample in samples or [self.example]]
        inputs = [sample.inputs for sample in samples]
        self._run_graph(samples, self._model and run_eager(self._model, inputs))
        return samples

    def sample(self, number: int, inputs: Inputs) -> Sample:
        try:
            flat = flatten(self._exported, inputs)
            mask = padding_of(self._spec.model, inputs)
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

    def _find_faults(self, eager: list[CallOutputs], explains: bool) -> None:
        assert self._model is not None
        runnable = [sample for sample in self.samples if sample.exported is not None]
        as_written = [sample.exported for sample in runnable]
        if self.is_quantized:
            as_written = [*outputs_of(self.graph, runnable, rounded)]
        outputs = {s.number: result for s, result in zip(runnable, as_written, strict=True)}
        # Samples that break the same assumptions, or none, share one explanation.
        known: dict[tuple[str, ...], LineFault] = {}
        for sample in self.samples:
            if agree(eager[sample.number], outputs.get(sample.number) or []):
                continue
            key = tuple(violation.condition for violation in sample.broken)
            if not explains:
                known[key] = _UNEXPLAINED
            elif key not in known:
                is_cured = functools.cache(functools.partial(self._is_cured, sample))
                known[key] = fault = self._explain(sample, eager[sample.number], runnable, is_cured)
                self.faults[fault] = fault.cause != "state" and is_cured()
            sample.fault = known[key]

    def _explain(
        self,
        sample: Sample,
        eager: CallOutputs,
        runnable: list[Sample],
        is_cured: Callable[[], bool],
    ) -> LineFault:
        assert self._model is not None
        history = [s.inputs for s in self.samples[: sample.number + 1]]
        values = None
        if sample.exported is not None:
            values = self.graph.run([s.flat for s in runnable if s.number <= sample.number])[-1]
        example, shapes = self._spec.example, self._spec.dynamic_shapes
        return ExportMismatch(
            model=self._model,
            example=example,
            history=history,
            eager=eager,
            broken=sample.broken,
            tied=self._tied_in(sample),
            graph=self.graph,
            values=values,
            export=lambda model: self._export(model, example, shapes),
            is_cured=is_cured,
        ).explain()

    def _tied_in(self, sample: Sample) -> tuple[str, str] | None:
        names = input_names(self._exported)
        for first, second in ties(self.example.flat):
            if not identical(sample.flat[first], sample.flat[second]):
                return names[first], names[second]
        return None

    def _is_cured(self, sample: Sample) -> bool:
        assert self._model is not None
        try:
            exported = self._export(self._model, sample.inputs.untied())
            graph = Exported(exported, sample.inputs, None).float_program.graph
        except InputError:
            return False
        return agree(sample.reference, outputs_of(graph, [sample])[0])


@torch.no_grad()
def outputs_of(
    graph: ReferenceGraph, samples: Sequence[Sample], adjust: Adjust | None = None
) -> list[CallOutputs]:
    return graph.outputs_for([sample.flat for sample in samples], adjust)


def ties(flat: Sequence[Any]) -> list[tuple[int, int]]:
    """The positions of inputs that are one tensor: the first one, and each later one."""
    firsts: dict[int, int] = {}
    tensors = ((index, value) for index, value in enumerate(flat) if isinstance(value, Tensor))
    pairs = [(firsts.setdefault(id(tensor), index), index) for index, tensor in tensors]
    return [(first, later) for first, later in pairs if first != later]


def _require_cpu(model: Any, samples: Sequence[Inputs]) -> None:
    inputs = pytree.tree_leaves([tuple(sample) for sample in samples])
    for tensor in itertools.chain(model.parameters(), model.buffers(), inputs):
        if isinstance(tensor, Tensor) and tensor.device.type != "cpu":
            raise InputError(
                f"The model or an input is on the device {tensor.device}, and this target runs "
                "on the CPU. Move them with .cpu()."
            )
