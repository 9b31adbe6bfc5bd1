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
from numgap.analysis.padding import unpadded
from numgap.errors import InputError
from numgap.frontend.eager.subclass_calls import subclass_weights
from numgap.ir.graph import Role
from numgap.ir.inputs import Inputs
from numgap.ir.trace import LineFault
from numgap.loading.data.fitting import padding_of
from numgap.matching.by_value.matcher import ReferenceCall, match_by_value
from numgap.matching.by_value.projection import SharedProjection
from numgap.numerics.levels import FLOAT32_DB, MATCH_DB
from numgap.passes.program import Reference
from numgap.pipeline.cache.builder import Builder
from numgap.pipeline.capture import Capture
from numgap.pipeline.coarse_reference import CoarseReference
from numgap.pipeline.eager_run import EagerRun
from numgap.pipeline.export.check import Sample
from numgap.pipeline.gradients import reference_gradients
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
            samples = [self._spec.example, *(self._calibration() if target.is_built_here else ())]
            if isinstance(target, PyTorchSide) and self._spec.data is None:
                target.group = self._options.group
            source = TracedModel(given, samples, [], dynamic_shapes=self._spec.dynamic_shapes)
            job = self._job(source, Builder(None, []))
            self._scheme = self._options.quantize if target.is_built_here else None
            target.build(job)
            self._ranks = target.ranks if isinstance(target, PyTorchSide) else None
            if self._ranks and self._spec.data is not None:
                raise InputError(
                    "A parallel model takes each batch on all its ranks. Give the batches in "
                    "samples(), and leave out --data."
                )
            reference: torch.nn.Module = given
            self._is_swapped = False
            if (
                subclass_weights(given)
                and not (self._options.backward or self._ranks)
                and isinstance(target, PyTorchSide)
                and target.float_model is not None
            ):
                self._is_swapped = True
                self._notes.append(f"The model is quantized, so {self._label} is the reference.")
                self._for_reference = functools.partial(target.inputs_for, notes=self._notes)
                reference, self._target = target.float_model, PyTorchSide(given)
                self._target.build(job)
            if self._options.backward:
                self._backward_pass()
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
        masks = [padding_of(self._model, sample) for sample in inputs]
        projection = SharedProjection(lambda at, own: unpadded([own], [masks[at]])[0])
        if self._backward is not None:
            self._backward.cotangents = projection.for_model
        with self._ranks.together() if self._ranks else contextlib.nullcontext():
            self._trace(list(map(self._for_reference, inputs)), notes)
        notes += dict.fromkeys(self._notes)
        announce(f"Running {self._label}")
        if isinstance(self._target, PyTorchSide):
            self._target.follow(self.job.traced, projection.for_other)
        raws, captures = list(self._target.observe(inputs)), []
        if self._backward and self._backward.loss is None and projection.is_partial:
            self._backward.offsets = None
            self._trace(inputs, [])
        traced = self.job.traced
        for raw in raws:
            self._coarse.allow_for(raw)
        announce("Matching the tensors")
        for flow in traced.flows:
            outputs = [call.outputs[: call.nesting.num_leaves] for call in flow.calls]
            names = [flow.calls[0].output_names] * len(outputs)
            own_masks = [masks[number] for number in flow.numbers]
            calls = list(map(ReferenceCall, flow.inputs, outputs, names, own_masks))
            matched = match_by_value(
                flow.graph,
                calls,
                [raws[n] for n in flow.numbers],
                refuses_strangers=self._target.is_file,
                gradients=reference_gradients(traced, flow),
            )
            trace, references = matched.trace, matched.references
            if self._ranks:
                # Each way of joining the ranks' parts was offered, and only one can be right.
                trace.ranks, trace.unmatched = self._ranks.count, []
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
            if (count := len(references[0]) - len(matched.graph.gradients)) != nesting.num_leaves:
                nesting = pytree.tree_structure(0 if count == 1 else (0,) * count)
            rest = {"check": None, "nesting": nesting, "unchecked": self._unchecked}
            captures.append(self._captured(Reference(matched.graph), samples, trace, notes, **rest))
        return captures

    def complete(self, result: Comparison, capture: Capture) -> None:
        result.against = None if self._target.is_built_here else self._label
        for finding in () if result.against else result.findings:
            finding.other = None
        result.matched = coverage_of(capture.program.graph, result.sites, capture.trace)
        result._is_follower = bool(self._ranks and self._ranks.rank)
        if self._target.excludes_nodes:
            result.nodes_to_exclude = nodes_to_exclude(result)
