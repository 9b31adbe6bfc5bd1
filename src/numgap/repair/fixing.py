"""Takes a loaded model to its repair: faults first, then the scheme's own means, then precision."""

from __future__ import annotations

from numgap.passes.program import Program
from numgap.repair.bar import Bar
from numgap.repair.faults import FaultRepair, has_gained
from numgap.repair.in_scheme import SchemeRepair
from numgap.repair.precision import PrecisionRepair, Stop
from numgap.repair.trials import Trial, Trials
from numgap.results.comparison import Comparison
from numgap.results.repair import TaskScore

_MOST_PASSES = 3
_SMALLEST_GAIN_DB = 0.1


class Fixing:
    """A finished search."""

    def __init__(self, trials: Trials, bar: Bar) -> None:
        self.trials, self.bar = trials, bar
        self.faults = FaultRepair(trials)
        self.evaluations = 0
        self.stop: Stop = "exhausted"
        """Why the search for precision ended, in case it fell short."""
        self.limit: str | None = None
        """Where the loss lies that the search could not remove."""
        self.notes: list[str] = []
        self.on_all_data: Comparison | None = None
        """The best recipe's result on the data set, if the search saw only a part of it."""
        self.scores: tuple[TaskScore | None, TaskScore | None] = None, None
        """The task before and after, on the samples that the search did not see."""
        first = trials.first
        run, findings = first.run, first.examined.result.findings
        self.saw_samples = not run.scheme or (
            run.spec.calibration is None and _is_calibrated(first)
        )
        """The quantizer or the search learnt from the samples that are not held out."""
        is_asked = bar.is_set or trials.budget.is_set or first.urgent
        self.only = findings[0] if findings and not is_asked else None
        """The finding to mend, if nothing else is asked for."""
        self.best = self._search(first)

    def meets(self, trial: Trial) -> bool:
        if not self.saw_samples:
            return self.bar.is_met(trial.overall) and not trial.is_too_large
        return trial.meets(self.bar)

    def _search(self, trial: Trial) -> Trial:
        trial = best = self.faults.repair(trial)
        is_open = self.trials.budget.is_set and not self.bar.is_set
        if not trial.urgent and (self.only or is_open or not self.meets(trial)):
            fitted = self._fitted(trial)
            if self.only is None:
                trial = best = fitted
            elif fitted is not trial and has_gained(trial, fitted, self.only.share):
                return fitted
        for _ in range(_MOST_PASSES):
            is_wanted = self.only is not None or (self.bar.is_set and not self.meets(trial))
            # An error that no rounding causes would be blamed on the roundings.
            if trial.urgent or not is_wanted:
                return trial
            # Moves act on a quantizer's annotated layers, or on low-precision floats.
            has_moves = trial.run.program.layers or "keep_fp32" in self.trials.remedies
            if not trial.rounds or (trial.run.scheme and not has_moves):
                self.stop = "exhausted"
                return best
            search, start = PrecisionRepair(self.trials, trial), trial
            trial = search.mend(self.only) if self.only else search.reach(self.bar)
            self.evaluations += search.evaluations
            self.saw_samples |= trial is not start
            self.limit = search.limit if trial is not start else self.limit or search.limit
            self.stop, best = search.stop, max(best, search.best, key=Trial.rank)
            # An operator that is now in float gets another kernel, which may have a fault.
            has_new_faults = bool(trial.urgent)
            trial = self.faults.repair(trial)
            if trial.urgent:
                self.stop = "fault"
                return best
            if self.only or self.meets(trial):
                return trial
            best = max(best, trial, key=Trial.rank)
            if not has_new_faults and _numbers(trial) == _numbers(start):
                return best
        self.stop = "limit"
        return best

    def _fitted(self, start: Trial) -> Trial:
        if not (start.run.scheme and start.rounds and "fit_weights" in self.trials.remedies):
            return start
        search = SchemeRepair(self.trials, start)
        trial = search.reach(self.bar)
        self.evaluations += search.evaluations
        self.notes, self.limit = search.notes, search.limit
        if trial.urgent:
            trial = self.faults.repair(trial)
        if trial.urgent:
            self.notes = ["The changes that keep the scheme bring out a fault, and were left out."]
        if not trial.rank() > start.rank(_SMALLEST_GAIN_DB):
            return start
        self.saw_samples |= search.sees_samples
        return trial


def _is_calibrated(trial: Trial) -> bool:
    return isinstance(program := trial.run.program, Program) and program.is_calibrated


def _numbers(trial: Trial) -> list[int]:
    """Returns the samples of the worst control-flow path."""
    return [sample.number for sample in trial.run.samples]
