"""The stages of a comparison with a second implementation, whose tensors are matched by value."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from numgap.analysis.coverage import coverage_of, nodes_to_exclude
from numgap.errors import InputError
from numgap.frontend.eager.subclass_calls import subclass_weights
from numgap.ir.graph import Role
from numgap.ir.inputs import Inputs
from numgap.ir.trace import LineFault
from numgap.loading.data.fitting import padding_of
from numgap.matching.by_value.matcher import ReferenceCall, match_by_value
from numgap.numerics.levels import FLOAT32_DB, MATCH_DB
from numgap.passes.program import Reference
from numgap.pipeline.cache.builder import Builder
from numgap.pipeline.capture import Capture
from numgap.pipeline.coarse_reference import CoarseReference
from numgap.pipeline.eager_run import EagerRun
from numgap.pipeline.export.check import Sample
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.results.comparison import Comparison
from numgap.targets.against.pytorch import PyTorchSide
from numgap.targets.base import TracedModel
from numgap.targets.open import OpenTarget
from numgap.targets.probe_check import check_probes


class AgainstRun(EagerRun):
    _target: OpenTarget

    @contextlib.contextmanager
    def started(self, folder: Path) -> Iterator[None]:
        given, target = self._spec.model, self._target
        if not isinstance(given, torch.nn.Module):
            raise InputError(
                "--against needs the model as a module, and not as an exported program."
            )
        self._model, self._label = given, target.label or type(target).__name__
        self._notes: list[str] = []
        self._for_reference: Callable[[Inputs], Inputs] = lambda sample: sample
        with super().started(folder):
            self._options.announce(f"Loading {self._label}")
            samples = [self._spec.example, *self._calibration()] if target.is_built_here else []
            source = TracedModel(given, samples, [], dynamic_shapes=self._spec.dynamic_shapes)
            job = self._job(source, Builder(None, []))
            self._scheme = self._options.quantize if target.is_built_here else None
            target.build(job)
            reference: torch.nn.Module = given
            self._is_swapped = False
            if (
                subclass_weights(given)
                and isinstance(target, PyTorchSide)
                and target.float_model is not None
            ):
                self._is_swapped = True
                self._notes.append(f"The model is quantized, so {self._label} is the reference.")
                self._for_reference = functools.partial(target.inputs_for, notes=self._notes)
                reference, self._target = target.float_model, PyTorchSide(given)
                self._target.build(job)
            self._coarse = CoarseReference(reference)
            self._spec = dataclasses.replace(self._spec, model=self._coarse.model)
            yield

    def _calibration(self) -> Iterable[Inputs]:
        data = self._spec.data or self._spec.drawn_from
        return self._spec.calibration or (data.part(data.spread()) if data else self.given)

    def generated_samples(self) -> GeneratedSamples:
        if self._target.runs_any_sample and not self._is_swapped:
            return super().generated_samples()
        generated = GeneratedSamples()
        generated.require_varied(self.given)
        return generated

    def capture(self, inputs: list[Inputs], is_final: bool) -> list[Capture]:
        notes = self._coarse.notes
        announce = self._options.announce if is_final else lambda step: None
        announce("Running in eager mode")
        self._trace(list(map(self._for_reference, inputs)), notes)
        notes += dict.fromkeys(self._notes)
        announce(f"Running {self._label}")
        traced, raws, captures = self.job.traced, list(self._target.observe(inputs)), []
        for raw in raws:
            self._coarse.allow_for(raw)
        announce("Matching the tensors")
        for flow in traced.flows:
            masks = [padding_of(self._model, inputs[number]) for number in flow.numbers]
            outputs = [call.outputs for call in flow.calls]
            names = [flow.calls[0].output_names] * len(masks)
            calls = list(map(ReferenceCall, flow.inputs, outputs, names, masks))
            matched = match_by_value(
                flow.graph,
                calls,
                [raws[n] for n in flow.numbers],
                refuses_strangers=self._target.is_file,
            )
            trace, references = matched.trace, matched.references
            plain = [call.outputs for call in trace.calls]
            for call in trace.calls:
                call.outputs, call.probed_outputs = call.probed_outputs or call.outputs, None
            check_probes(trace, plain, FLOAT32_DB)
            if departure := raws[0].departure:
                maker = matched.graph.with_role(Role.OUTPUT)[0].operator
                trace.hidden_fault = LineFault.at(maker, "fusion", departure)
                trace.notes += [] if trace.probe_snr_db >= MATCH_DB else [departure]
            samples = [
                Sample(number, traced.samples[number], call.inputs, [], own, mask=call.mask)
                for number, call, own in zip(flow.numbers, calls, references, strict=True)
            ]
            nesting = flow.calls[0].nesting
            if (count := len(references[0])) != nesting.num_leaves:
                nesting = pytree.tree_structure(0 if count == 1 else (0,) * count)
            rest = {"check": None, "nesting": nesting}
            captures.append(self._captured(Reference(matched.graph), samples, trace, notes, **rest))
        return captures

    def complete(self, result: Comparison, capture: Capture) -> None:
        result.against = None if self._target.is_built_here else self._label
        for finding in () if result.against else result.findings:
            finding.other = None
        result.matched = coverage_of(capture.program.graph, result.sites, capture.trace)
        if self._target.excludes_nodes:
            result.nodes_to_exclude = nodes_to_exclude(result)
