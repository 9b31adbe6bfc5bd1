"""Takes a loaded model from its diagnosis to its repair: first the faults, then the precision."""

from __future__ import annotations

from numgap.repair.bar import Bar
from numgap.repair.faults import FaultRepair
from numgap.repair.precision import PrecisionRepair, Stop
from numgap.repair.search.moves import Objective
from numgap.repair.trials import Trial, Trials
from numgap.results.comparison import Comparison

_MOST_PASSES = 3


class Fixing:
    """A finished search."""

    def __init__(self, trials: Trials, bar: Bar, objective: Objective) -> None:
        self.trials, self.bar, self._objective = trials, bar, objective
        self.faults = FaultRepair(trials)
        self.evaluations = 0
        self.stop: Stop = "exhausted"
        """Why the search for precision ended, in case it fell short."""
        self.on_all_data: Comparison | None = None
        """The best recipe's result on the data set, if the search saw only a part of it."""
        first = trials.first
        findings = first.examined.result.findings
        self.only = findings[0] if findings and not (bar.is_set or first.urgent) else None
        """The finding to mend, if nothing else is asked for."""
        self.best = self._search(first)

    def _search(self, trial: Trial) -> Trial:
        trial = best = self.faults.repair(trial)
        for _ in range(_MOST_PASSES):
            is_wanted = self.only is not None or not trial.meets(self.bar)
            # An error that no rounding causes would be blamed on the roundings.
            if trial.urgent or not is_wanted:
                return trial
            if not trial.rounds:
                self.stop = "exhausted"
                return best
            search, start = PrecisionRepair(self.trials, trial, self._objective), trial
            trial = search.mend(self.only) if self.only else search.reach(self.bar)
            self.evaluations += search.evaluations
            self.stop, best = search.stop, max(best, search.best, key=Trial.rank)
            # An operator that is now in float gets another kernel, which may have a fault.
            has_new_faults = bool(trial.urgent)
            trial = self.faults.repair(trial)
            if trial.urgent:
                self.stop = "fault"
                return best
            if self.only or trial.meets(self.bar):
                return trial
            best = max(best, trial, key=Trial.rank)
            if not has_new_faults and _numbers(trial) == _numbers(start):
                return best
        self.stop = "limit"
        return best


def _numbers(trial: Trial) -> list[int]:
    """Returns the samples of the worst control-flow path."""
    return [sample.number for sample in trial.run.samples]
