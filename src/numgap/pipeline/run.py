"""One comparison on one target, with all that it was made from."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from numgap.pipeline.options import Options
from numgap.pipeline.recipe_check import following_recipe
from numgap.storage.full_disk import noticing_full_disk
from numgap.targets.base import AnyTarget, ModuleTarget, Target

if TYPE_CHECKING:
    from numgap.loading.model_spec import ModelSpec
    from numgap.pipeline.capture import AnalysedRun


def examine(
    spec: ModelSpec, target: AnyTarget, options: Options, folder: Path | None = None
) -> AnalysedRun:
    """The target must be entered. It builds into the empty `folder`, if one is given."""
    options = following_recipe(spec, target, options)
    if spec.data is not None:
        # Export and the first checks need only one sample.
        spec = dataclasses.replace(spec, samples=[spec.data.loaders[0]()])
    from numgap.ir.store import DEFAULT_BYTES, TensorStore

    store = TensorStore(options.memory * 2**20 if options.memory else DEFAULT_BYTES)
    with spec.undisturbed(), store.active(), noticing_full_disk():
        if isinstance(target, Target):
            from numgap.pipeline.exported_run import StagedRun

            return StagedRun(spec, target, options).examine(folder)
        from numgap.pipeline.eager_run import examine_module

        assert isinstance(target, ModuleTarget)
        return examine_module(spec, target, options)
