"""The stages of a comparison with a second implementation, whose tensors are matched by value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torch.utils import _pytree as pytree

from numgap.analysis.coverage import coverage_of, nodes_to_exclude
from numgap.ir.graph import Role
from numgap.ir.inputs import Inputs
from numgap.ir.trace import LineFault
from numgap.loading.data.fitting import padding_of
from numgap.matching.by_value.matcher import ReferenceCall, match_by_value
from numgap.numerics.levels import FLOAT32_DB
from numgap.passes.program import Reference
from numgap.pipeline.cache.builder import Builder
from numgap.pipeline.capture import Capture
from numgap.pipeline.eager_run import EagerRun
from numgap.pipeline.export.check import Sample
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.results.comparison import Comparison
from numgap.targets.base import TracedModel
from numgap.targets.open import OpenTarget
from numgap.targets.probe_check import check_probes


class AgainstRun(EagerRun):
    _target: OpenTarget

    @contextlib.contextmanager
    def started(self, folder: Path) -> Iterator[None]:
        with super().started(folder):
            self._options.announce(f"Loading {self._label}")
            nothing = TracedModel(self._spec.model, [], [])  # type: ignore[arg-type]
            self._target.build(self._job(nothing, Builder(None, [])))
            yield

    def generated_samples(self) -> GeneratedSamples:
        if self._target.runs_any_sample:
            return super().generated_samples()
        generated = GeneratedSamples()
        generated.require_varied(self.given)
        return generated

    def capture(self, inputs: list[Inputs], is_final: bool) -> list[Capture]:
        notes: list[str] = []
        announce = self._options.announce if is_final else lambda step: None
        announce("Running in eager mode")
        self._trace(inputs, notes)
        announce(f"Running {self._label}")
        traced, raws, captures = self.job.traced, list(self._target.observe(inputs)), []
        announce("Matching the tensors")
        for flow in traced.flows:
            masks = [padding_of(traced.model, traced.samples[n]) for n in flow.numbers]
            outputs = [call.outputs for call in flow.calls]
            calls = list(map(ReferenceCall, flow.inputs, outputs, masks))
            matched = match_by_value(flow.graph, calls, [raws[n] for n in flow.numbers])
            trace, references = matched.trace, matched.references
            plain = [call.outputs for call in trace.calls]
            for call in trace.calls:
                call.outputs, call.probed_outputs = call.probed_outputs or call.outputs, None
            check_probes(trace, plain, FLOAT32_DB)
            if departure := raws[0].departure:
                maker = matched.graph.with_role(Role.OUTPUT)[0].operator
                trace.hidden_fault = LineFault.at(maker, "fusion", departure)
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
        result.against = self._label
        result.matched = coverage_of(capture.program.graph, result.sites, capture.trace)
        if self._target.excludes_nodes:
            result.nodes_to_exclude = nodes_to_exclude(result)

    @property
    def _label(self) -> str:
        return self._target.label or type(self._target).__name__
