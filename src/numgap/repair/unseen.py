"""Scores a task on the samples that the search did not see, with 95% intervals."""

from __future__ import annotations

from collections.abc import Callable

from numgap.numerics.intervals import mean_interval, proportion_interval
from numgap.results.comparison import Comparison
from numgap.results.repair import TaskScore


def task_score(result: Comparison, is_unseen: Callable[[int, int], bool]) -> TaskScore | None:
    """`is_unseen` takes a call's sample and step. The predictions of one call go together."""
    calls = [call for call in result._scored_calls if is_unseen(call.sample, call.step)]
    counts = [call.predictions for call in calls]
    if result.task is None or result.task.kind == "embed" or not sum(counts):
        return None
    agreeing, losses = [call.agreeing for call in calls], [call.loss for call in calls]
    return TaskScore(
        predictions=sum(counts),
        top1_agreement=sum(agreeing) / sum(counts),
        top1_interval=proportion_interval(agreeing, counts),
        kl_divergence=sum(losses) / sum(counts),
        kl_interval=mean_interval(losses, counts),
    )
