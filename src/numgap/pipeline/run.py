"""The one path from a model and a target to a result."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.against_run import AgainstRun
from numgap.pipeline.assess.generated_samples import assess_with_generated
from numgap.pipeline.capture import AnalysedRun
from numgap.pipeline.data.run import DataRun
from numgap.pipeline.eager_run import EagerRun
from numgap.pipeline.exported_run import ExportedRun
from numgap.pipeline.options import Options
from numgap.pipeline.recipe_check import following_recipe
from numgap.results.verdict import add_unchecked
from numgap.storage.full_disk import noticing_full_disk
from numgap.storage.scratch import scratch_folder
from numgap.targets.base import Target
from numgap.targets.open import OpenTarget


def examine(
    spec: ModelSpec, target: Target, options: Options, folder: Path | None = None
) -> AnalysedRun:
    """The target must be entered. It builds into the empty `folder`, if one is given."""
    options = following_recipe(spec, target, options)
    if (data := spec.data) is not None:
        # Export and the first checks need only one sample.
        spec = dataclasses.replace(spec, samples=[data.loaders[0]()])
    eager = AgainstRun if isinstance(target, OpenTarget) else EagerRun
    stages = (ExportedRun if target.exports else eager)(spec, target, options)
    with (
        spec.undisturbed(),
        noticing_full_disk(),
        stages.memory.store.active(),
        scratch_folder() as scratch,
        stages.started(folder or scratch),
    ):
        generated = stages.generated_samples()
        if data is None:
            captures = stages.capture_given(generated)
            options.announce("Analysing")
            given = len(stages.given)
            result, captures = assess_with_generated(captures, options, given, generated)
        else:
            names = [*data.names, *(f"numgap's own, with {d}" for d in generated.descriptions)]
            loaders = [*data.loaders, *(inputs.copy for inputs in generated.inputs)]
            data = dataclasses.replace(data, names=names, loaders=loaders)
            run = DataRun(dataclasses.replace(spec, data=data), options, stages, target)
            result, captures = run.compare()
            add_unchecked(result, generated.unchecked)
        if folder is None:
            stages.complete(result, captures[0])
        return AnalysedRun(result, captures, stages.job)
