"""Repairs on a part of a data set, and checks the repair on all of it."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path

from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.data.selection import compare_all, held, with_wrong_samples
from numgap.pipeline.options import Options
from numgap.repair.bar import Bar
from numgap.repair.fixing import Fixing
from numgap.repair.search.moves import Objective
from numgap.repair.summary import problem_in, problem_of
from numgap.repair.trials import Trials
from numgap.targets.base import Target

_MOST_ROUNDS = 3


def fix_on_all_data(
    spec: ModelSpec,
    target: Target,
    options: Options,
    folder: Path,
    bar: Bar,
    objective: Objective,
) -> Fixing:
    """Searches again with the samples on which the repair fails, until it fails on none."""
    whole = unchanged = compare_all(spec, target, options)
    # The worst of many samples would weigh too much among a few, and ask for needless changes.
    numbers = with_wrong_samples(spec, whole, only_if_urgent=True)
    for _ in range(_MOST_ROUNDS):
        builds = Path(tempfile.mkdtemp(dir=folder))
        fixing = Fixing(Trials(held(spec, numbers), target, options, builds), bar, objective)
        if whole is None or problem_of(fixing):
            break
        repaired = dataclasses.replace(options, recipe=fixing.best.recipe)
        whole = compare_all(spec, target, repaired) if fixing.best.recipe.changes else unchanged
        assert whole is not None
        fixing.on_all_data = whole
        more = with_wrong_samples(spec, whole, numbers)
        if not problem_in(whole, bar) or not set(more) > set(numbers):
            break
        numbers = more
    return fixing
