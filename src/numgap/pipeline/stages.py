"""What every way from a model to a capture has in common."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numgap.ir.inputs import Inputs
from numgap.ir.trace import Trace
from numgap.loading.model_spec import ModelSpec
from numgap.passes.program import Program, Reference
from numgap.pipeline.cache.builder import Builder
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import Sample
from numgap.pipeline.memory import MemoryPlan
from numgap.pipeline.options import Options
from numgap.pipeline.samples.generated import GeneratedSamples
from numgap.pipeline.versions import versions_with
from numgap.results.comparison import Comparison
from numgap.targets.base import Job, Target, TracedModel


class Stages(abc.ABC):
    """Takes a model through a front end to a target, and captures its runs there."""

    job: Job
    """What the target was last given."""

    def __init__(self, spec: ModelSpec, target: Target, options: Options) -> None:
        self._spec, self._target, self._options = spec, target, options
        self.given = spec.samples or [spec.example]
        weights = sum(p.numel() * p.element_size() for p in spec.model.parameters())
        self.memory = MemoryPlan(options.memory, weights)
        self._changes = options.recipe.changes if options.recipe else ()
        self._versions = versions_with(*target.packages)
        self._scheme: str | None = None
        self._cached = False

    @contextlib.contextmanager
    def started(self, folder: Path) -> Iterator[None]:
        """Does the work that serves all samples, such as a build into the empty `folder`."""
        self._folder = folder
        yield

    @abc.abstractmethod
    def generated_samples(self) -> GeneratedSamples: ...

    @abc.abstractmethod
    def capture(self, inputs: list[Inputs], is_final: bool) -> list[Capture]:
        """Feeds calls to the model from its first state, and returns a capture for each graph.

        Unless it `is_final`, more calls follow, and these need not suit a full analysis.
        """

    def capture_given(self, generated: GeneratedSamples) -> list[Capture]:
        return self.capture([*self.given, *generated.inputs], True)

    def complete(self, result: Comparison, capture: Capture) -> None:  # noqa: B027
        """Adds what only this kind of run knows, such as where each node ran."""

    def _job(self, source: Program | TracedModel, builder: Builder) -> Job:
        options = self._options
        lower = self._spec.lower if "lower" in self._target.takes else None
        how = (options.timeout, options.settings, builder.variant, self._changes)
        scheme = None if options.quantize == "none" else options.quantize
        return Job(source, self._folder, lower, *how, self.memory.probe_megabytes, scheme=scheme)

    def _captured(
        self,
        program: Reference,
        samples: list[Sample],
        trace: Trace,
        notes: Sequence[str],
        **rest: Any,
    ) -> Capture:
        return Capture(
            spec=self._spec,
            target=self._target.name,
            scheme=self._scheme,
            program=program,
            samples=samples,
            trace=trace,
            cached=self._cached,
            notes=[*notes, *trace.notes],
            versions=self._versions,
            **rest,
        )
