"""One comparison on one target, with all that it was made from."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from numgap.pipeline.opening import undisturbed
from numgap.pipeline.options import Options
from numgap.pipeline.recipe_check import following_recipe
from numgap.results.full_disk import noticing_full_disk
from numgap.targets.base import AnyTarget, ModuleTarget, Target

if TYPE_CHECKING:
    from numgap.loading.subject import Subject
    from numgap.pipeline.finished_run import Examined


def examine(
    subject: Subject, target: AnyTarget, options: Options, folder: Path | None = None
) -> Examined:
    """The target must be entered. It builds into the empty `folder`, if one is given."""
    options = following_recipe(subject, target, options)
    if subject.data is not None:
        # Export and the first checks need only one sample.
        subject = dataclasses.replace(subject, samples=[subject.data.loaders[0]()])
    from numgap.numerics.spilling import spilling_beyond

    with undisturbed(subject), spilling_beyond(options.memory), noticing_full_disk():
        if isinstance(target, Target):
            from numgap.pipeline.stages import StagedRun

            return StagedRun(subject, target, options).examine(folder)
        from numgap.pipeline.module_run import examine_module

        assert isinstance(target, ModuleTarget)
        return examine_module(subject, target, options)
