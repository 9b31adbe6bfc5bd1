"""Writes up a finished search, with the figures of its first build and its best."""

from __future__ import annotations

import math
from collections.abc import Iterator

from numgap.errors import TargetError
from numgap.ir.graph import Role
from numgap.repair.fixing import Fixing
from numgap.repair.source_advice import advice_for
from numgap.repair.summary import achievement_of, limit_of, problem_of, remarks_on
from numgap.repair.trials import Trial, Trials, held_out
from numgap.results.recipe import FITTING, Change
from numgap.results.repair import FORMAT, AppliedChange, Repair, Unresolved

_TIMINGS = 3
_UNTRIED = "Not every remedy was tried. Run numgap fix on this part of the model alone."


def report(fixing: Fixing, files: list[str]) -> Repair:
    first, best, trials = fixing.trials.first, fixing.best, fixing.trials
    before, after = first.examined.result, best.examined.result
    notes = [*after.notes, *remarks_on(fixing)]
    notes += dict.fromkeys(f"A build failed: {failure}" for failure in trials.failures)
    try:
        latencies = _latencies(trials, (first, best))
    except TargetError as error:
        latencies = [None, None]
        notes.append(f"Nothing was timed. {str(error).splitlines()[0]}")
    problem, runs = problem_of(fixing), best.examined.runs
    was, now, unseen = first.judged, best.judged, held_out(runs, best.recipe)
    if not fixing.saw_samples and best.recipe.with_action(FITTING):
        was, now = first.overall, best.overall
        unseen = sorted(sample.number for run in runs for sample in run.samples)
    repair = Repair(
        format=FORMAT,
        model=after.model,
        target=after.target,
        quantize=after.quantize,
        repaired=problem is None,
        summary=problem or achievement_of(fixing),
        simulated=after.simulated,
        before_verdict=before.verdict,
        after_verdict=after.verdict,
        before_snr_db=was.snr_db,
        after_snr_db=now.snr_db,
        before_metric=was.metric,
        after_metric=now.metric,
        before_bytes=first.size,
        after_bytes=best.size,
        before_latency_ms=latencies[0],
        after_latency_ms=latencies[1],
        samples=sum(len(run.samples) for run in best.examined.runs),
        held_out=unseen,
        builds=trials.builds,
        evaluations=fixing.evaluations,
        changes=[_applied(change, first) for change in best.recipe.changes],
        trade_offs=trials.passed,
        unresolved=list(_unresolved(fixing)),
        files=files,
        notes=notes,
        versions=after.versions,
        before_task=fixing.scores[0],
        after_task=fixing.scores[1],
        limit=limit_of(fixing),
    )
    repair._recipe = best.recipe
    return repair


def _unresolved(fixing: Fixing) -> Iterator[Unresolved]:
    best, faults = fixing.best, fixing.faults
    for finding in best.urgent:
        tried = faults.tried_for(finding, best)
        advice = _UNTRIED if faults.has_untried(finding, best) else advice_for(finding, best)
        yield Unresolved(
            finding.module, finding.lines, finding.cause, finding.explanation, tried, advice
        )


def _applied(change: Change, first: Trial) -> AppliedChange:
    ops = (op for run in first.examined.runs for op in run.program.graph.ops.values())
    own = (
        op.operator.source
        for op in ops
        if op.address in change.ops
        or (not change.ops and op.role is Role.CALL and op.operator.module == change.module)
    )
    labels, lines = [address.label for address in change.ops], dict.fromkeys(filter(None, own))
    return AppliedChange(
        change.module,
        change.action,
        labels,
        list(lines),
        change.reason,
        change.tensor,
        change.percentile,
    )


def _latencies(trials: Trials, pair: tuple[Trial, Trial]) -> list[float | None]:
    """Times the two builds in turns, so that a busy moment does not fall on one alone."""
    trials.announce("Timing")
    times = dict.fromkeys(pair, math.inf)
    for _ in range(_TIMINGS):
        for trial in times:
            times[trial] = min(times[trial], trials.latency(trial) or math.inf)
    return [times[trial] * 1000 if times[trial] < math.inf else None for trial in pair]
