"""Takes a loaded model from its diagnosis to its repair: first the faults, then the precision."""

from __future__ import annotations

import math
from collections.abc import Iterator

from numgap.graph.reference import Role
from numgap.numerics.closeness import MATCH_DB
from numgap.repair.bar import Bar
from numgap.repair.faults import FaultRepair
from numgap.repair.precision import PrecisionRepair
from numgap.repair.search.moves import Objective
from numgap.repair.source_advice import advice_for
from numgap.repair.trials import Trial, Trials, held_out
from numgap.results.recipe import Change
from numgap.results.repair import FORMAT, AppliedChange, Repair, Unresolved

_MOST_PASSES, _TIMINGS = 3, 3


class Fixing:
    def __init__(self, trials: Trials, bar: Bar, objective: Objective) -> None:
        self._trials, self._bar, self._objective = trials, bar, objective
        self._faults = FaultRepair(trials)
        self._evaluations = 0
        first = trials.first
        findings = first.examined.result.findings
        self._only = findings[0] if findings and not (bar.is_set or first.urgent) else None
        """The finding to mend, if nothing else is asked for."""
        self.best = self._search(first)

    def _search(self, trial: Trial) -> Trial:
        trial = self._faults.repair(trial)
        for _ in range(_MOST_PASSES):
            is_wanted = self._only is not None or not trial.meets(self._bar)
            # An error that no rounding causes would be blamed on the roundings.
            if trial.urgent or not is_wanted or not PrecisionRepair.applies_to(trial):
                break
            search, start = PrecisionRepair(self._trials, trial, self._objective), trial
            trial = search.mend(self._only) if self._only else search.reach(self._bar)
            self._evaluations += search.evaluations
            # An operator that is now in float gets another kernel, which may have a fault.
            has_new_faults = bool(trial.urgent)
            trial = self._faults.repair(trial)
            if trial.urgent:
                return start
            has_moved = _numbers(trial) != _numbers(start)
            if self._only or not (has_new_faults or has_moved):
                break
        return trial

    def result(self, files: list[str]) -> Repair:
        first, best, trials = self._trials.first, self.best, self._trials
        before, after = first.examined.result, best.examined.result
        latencies = self._latencies()
        problem = self._problem()
        repair = Repair(
            format=FORMAT,
            model=after.model,
            target=after.target,
            quantize=after.quantize,
            repaired=problem is None,
            summary=problem or self._achievement(),
            simulated=after.simulated,
            before_verdict=before.verdict,
            after_verdict=after.verdict,
            before_snr_db=first.judged.snr_db,
            after_snr_db=best.judged.snr_db,
            before_metric=first.judged.metric,
            after_metric=best.judged.metric,
            before_bytes=first.size,
            after_bytes=best.size,
            before_latency_ms=latencies[0],
            after_latency_ms=latencies[1],
            samples=sum(len(run.samples) for run in best.examined.runs),
            held_out=held_out(best.examined.runs, best.recipe),
            builds=trials.builds,
            evaluations=self._evaluations,
            changes=list(map(self._applied, best.recipe.changes)),
            trade_offs=trials.passed,
            unresolved=list(self._unresolved()),
            files=files,
            notes=[*after.notes, *dict.fromkeys(f"A build failed: {f}" for f in trials.failures)],
            versions=after.versions,
        )
        repair._recipe = best.recipe
        return repair

    def _problem(self) -> str | None:
        best, bar = self.best, self._bar
        if count := len(best.urgent):
            needs = "1 place needs" if count == 1 else f"{count} places need"
            return f"{needs} a change to the source"
        if not best.meets(bar):
            return f"{_named(bar)} is out of reach{self._why_out_of_reach()}"
        if self._only and best is self._trials.first:
            return "no change to the first finding improves the output"
        result = best.examined.result
        is_off = not result.snr_db >= MATCH_DB and not PrecisionRepair.applies_to(best)
        if is_off and not (bar.is_set or result.findings or _rounds(best)):
            return "the output is off, and no site explains it"
        return None

    def _why_out_of_reach(self) -> str:
        if PrecisionRepair.applies_to(self.best) or self.best.recipe.changes:
            return "; this is the best that was found"
        return ": the model is in float32 and has no fault"

    def _achievement(self) -> str:
        first, parts = self._trials.first, []
        if first.urgent:
            is_fault = any(finding.fault for finding in first.urgent)
            parts.append(f"no {'fault' if is_fault else 'overflow'} is left")
        if self._bar.is_set:
            parts.append(f"{_named(self._bar)} is met{' already' * (self.best is first)}")
        if self._only:
            parts.append(f"the first finding, in {self._only.module or 'the root'}, is mended")
        return " and ".join(parts) or "the output matches the float model's"

    def _unresolved(self) -> Iterator[Unresolved]:
        for finding in self.best.urgent:
            tried, advice = (
                self._faults.tried_for(finding, self.best),
                advice_for(finding, self.best),
            )
            yield Unresolved(
                finding.module, finding.lines, finding.cause, finding.explanation, tried, advice
            )

    def _applied(self, change: Change) -> AppliedChange:
        ops = (
            op for run in self._trials.first.examined.runs for op in run.program.graph.ops.values()
        )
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

    def _latencies(self) -> list[float | None]:
        """In turns, so that a busy moment does not fall on one of the two alone."""
        self._trials.announce("Timing")
        pair = self._trials.first, self.best
        times = dict.fromkeys(pair, math.inf)
        for _ in range(_TIMINGS):
            for trial in times:
                times[trial] = min(times[trial], self._trials.latency(trial) or math.inf)
        return [times[trial] * 1000 if times[trial] < math.inf else None for trial in pair]


def _numbers(trial: Trial) -> list[int]:
    """The samples of the way through the code that is worst."""
    return [sample.number for sample in trial.run.samples]


def _rounds(trial: Trial) -> bool:
    return any(site.range for site in trial.examined.result.sites)


def _named(bar: Bar) -> str:
    parts = [] if bar.min_snr is None else [f"{bar.min_snr:g} dB"]
    parts += [] if bar.min_metric is None else [f"a metric of at least {bar.min_metric:g}"]
    parts += [] if bar.max_metric is None else [f"a metric of at most {bar.max_metric:g}"]
    return "the bar of " + " and ".join(parts)
