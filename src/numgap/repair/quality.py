"""The figures by which a build or a simulation is held to a bar."""

from __future__ import annotations

from collections.abc import Sequence

from numgap.analysis.aggregate.tasks import TaskSums
from numgap.numerics.closeness import comparable
from numgap.numerics.metrics import decibels
from numgap.pipeline.assess.scoring import OutputsByCall, metric_of, unpadded_snr
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import Sample
from numgap.repair.bar import Quality
from numgap.results.comparison import Comparison
from numgap.results.repair import TaskScore, TradeOff


def quality_of(
    run: Capture,
    samples: Sequence[Sample],
    results: OutputsByCall,
    *,
    at_every_position: bool = False,
) -> Quality:
    """With `at_every_position`, a language model is scored on all its tokens, not on the last."""
    reference, task = [sample.reference for sample in samples], run.spec.task
    quality = Quality(unpadded_snr(samples, results), metric_of(run, reference, results))
    if task is None or task == "embed":
        return quality
    task = "classify" if at_every_position else task
    sums = TaskSums()
    for sample, outputs in zip(samples, results, strict=True):
        sums += TaskSums.of(task, sample.reference[0], outputs[0], sample.mask, (sample.number, 0))
    damage = sums.damage(task)
    return quality._replace(top1=damage.top1_agreement, kl_divergence=damage.kl_divergence)


def quality_in(result: Comparison, score: TaskScore | None = None) -> Quality:
    """The task's figures are those of `score`, if there is one."""
    task = score or result.task
    figures = (task.top1_agreement, task.kl_divergence) if task else ()
    return Quality(result.snr_db, result.metric, *figures)


def closeness(quality: Quality, by_kl: bool) -> float:
    """One figure in dB, by which a higher one is better."""
    if not by_kl or quality.kl_divergence is None:
        return comparable(quality.snr_db)
    return comparable(decibels(1.0, quality.kl_divergence))


def trade_off(changes: int, quality: Quality, added_bytes: int | None, *, built: bool) -> TradeOff:
    return TradeOff(changes, *quality[:2], added_bytes, built, *quality[2:])
