"""Repairs on a part of a data set, and checks the repair on all of it."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

from numgap.loading.model_spec import ModelSpec
from numgap.pipeline.data.selection import compare_all, held, with_wrong_samples
from numgap.pipeline.options import Options
from numgap.repair.bar import Bar, Budget
from numgap.repair.fixing import Fixing
from numgap.repair.quality import quality_in
from numgap.repair.summary import problem_of
from numgap.repair.trials import Trials
from numgap.repair.unseen import task_score
from numgap.results.comparison import Comparison
from numgap.results.repair import TaskScore
from numgap.targets.base import Target

_MOST_ROUNDS = 3


def fix_on_all_data(
    spec: ModelSpec, target: Target, options: Options, folder: Path, bar: Bar, budget: Budget
) -> Fixing:
    """Searches again with the samples on which the repair fails, until it fails on none."""
    whole = unchanged = compare_all(spec, target, options)
    # The worst of many samples would weigh too much among a few, and ask for needless changes.
    numbers, aim = with_wrong_samples(spec, whole, only_if_urgent=True), bar
    for _ in range(_MOST_ROUNDS):
        builds = Path(tempfile.mkdtemp(dir=folder))
        fixing = Fixing(Trials(held(spec, numbers), target, options, builds, aim, budget), aim)
        best, is_met = fixing.best, fixing.meets(fixing.best)
        fixing.bar = bar
        if unchanged is None or best.urgent:
            fixing.scores = _scores(
                fixing, [t.examined.result for t in (fixing.trials.first, best)]
            )
            break
        repaired = dataclasses.replace(options, recipe=best.recipe)
        whole = compare_all(spec, target, repaired) if best.recipe.changes else unchanged
        assert whole is not None
        fixing.on_all_data = whole
        fixing.scores = _scores(fixing, [unchanged, whole], numbers)
        if not is_met or not problem_of(fixing):
            break
        is_urgent = any(finding.is_urgent for finding in whole.findings)
        if bar.needs_task and not is_urgent:
            # The samples stay unseen, and the search aims higher.
            seen = quality_in(whole, fixing.scores[1])
            if (aim := bar.tightened(best.overall, seen)) == bar:
                break
        elif set(more := with_wrong_samples(spec, whole, numbers)) > set(numbers):
            numbers = more
        else:
            break
    return fixing


def _scores(
    fixing: Fixing, results: Sequence[Comparison], numbers: Sequence[int] = ()
) -> tuple[TaskScore | None, TaskScore | None]:
    """`numbers` are the search's samples, if the results are those of the whole data set."""
    recipe, spec = fixing.best.recipe, fixing.best.run.spec
    seen = set[int]()
    if numbers and (data := spec.drawn_from):
        spread = [] if spec.calibration else data.spread()
        seen = {*numbers, *spread} if data.unroll else {*recipe.seen(numbers), *recipe.seen(spread)}

    def is_unseen(sample: int, step: int) -> bool:
        if not fixing.saw_samples:
            return True
        # Among the search's samples, the steps of a language model are numbered as samples.
        return sample not in seen if numbers else recipe.is_held_out(sample + step)

    before, after = (task_score(result, is_unseen) for result in results)
    return before, after
