"""Tries remedies on the real target until no fault or overflow is left. None can be simulated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from numgap.numerics.closeness import comparable
from numgap.numerics.levels import MATCH_DB
from numgap.repair.remedies import Remedy, remedies_for
from numgap.repair.siblings import sibling_changes
from numgap.repair.trials import Trial, Trials
from numgap.results.comparison import Finding
from numgap.results.recipe import Action, Change

_MOST_BUILDS, _MOST_PRUNINGS = 16, 4
# Smaller shares are lost in the changes of other errors.
_NOTICEABLE_SHARE = 0.3
# Two equally good builds round differently, which moves the SNR of few samples this far.
_CHANCE_DB = 6.0


@dataclass(eq=False)
class _Problem:
    finding: Finding
    places: frozenset[object]
    untried: list[Remedy]
    tried: list[Action] = field(default_factory=list)
    needs_own_build: bool = False


class FaultRepair:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._problems: list[_Problem] = []
        self._cures: list[Remedy] = []
        self._overflow_cures: list[Remedy] = []
        self._doubtful: list[Remedy] = []
        """The remedies after which something new went wrong. They may only have moved the fault."""

    def repair(self, trial: Trial) -> Trial:
        """Each build tries the next remedy of every problem."""
        self._cures, self._doubtful = [trial.recipe.changes], []
        last_build = self._trials.builds + _MOST_BUILDS
        while self._trials.builds < last_build:
            waiting = [problem for problem in self._open(trial) if problem.untried]
            if not waiting:
                break
            alone = [problem for problem in waiting if problem.needs_own_build]
            trial = self._try(alone[:1] or waiting, trial)
        return self._generalized(self._pruned(trial))

    def tried_for(self, finding: Finding, trial: Trial) -> list[Action]:
        problem = self._known(_places(finding, trial))
        return list(dict.fromkeys(problem.tried)) if problem else []

    def has_untried(self, finding: Finding, trial: Trial) -> bool:
        """Whether the builds ran out before its remedies did."""
        problem = self._known(_places(finding, trial))
        return problem is None or bool(problem.untried)

    def _open(self, trial: Trial) -> list[_Problem]:
        calls, found = None, []
        for finding in trial.urgent:
            places = _places(finding, trial)
            if (problem := self._known(places)) is None:
                with torch.no_grad():
                    calls = calls or trial.run.program.graph.run(
                        [s.flat for s in trial.run.samples]
                    )
                remedies = remedies_for(finding, trial, self._trials.remedies, calls)
                self._problems.append(problem := _Problem(finding, places, remedies))
            problem.finding = finding
            found.append(problem)
        return list(dict.fromkeys(found))

    def _known(self, places: frozenset[object]) -> _Problem | None:
        return next((problem for problem in self._problems if problem.places & places), None)

    def _try(self, problems: Sequence[_Problem], before: Trial) -> Trial:
        remedies = {problem: problem.untried[0] for problem in problems}
        after = self._trials.attempt(merged([*self._cures, *remedies.values()]))
        if after is None and len(problems) > 1:
            for problem in problems:
                problem.needs_own_build = True
            return before
        for problem in problems:
            problem.tried.append(problem.untried.pop(0)[0].action)
        if after is None:
            return before
        cured = [problem for problem in problems if _is_cured(problem, before, after)]
        if not cured:
            self._trials.discard(after)
            return before
        self._cures += [remedies[problem] for problem in cured]
        self._overflow_cures += [remedies[p] for p in cured if p.finding.cause == "overflow"]
        has_news = any(self._known(_places(finding, after)) is None for finding in after.urgent)
        self._doubtful += [remedies[problem] for problem in cured] if has_news else []
        self._trials.discard(before)
        return after

    def _pruned(self, trial: Trial) -> Trial:
        """Drops the remedies that failed beside others that worked, or that were not needed."""
        for doubtful in [None, *self._doubtful[:_MOST_PRUNINGS]]:
            cures = [cure for cure in self._cures if cure is not doubtful]
            if merged(cures) == trial.recipe.changes:
                continue
            lesser = self._trials.attempt(merged(cures)) if any(cures) else self._trials.first
            if lesser is not None and _is_no_worse(lesser, trial):
                self._trials.discard(trial)
                trial, self._cures = lesser, cures
            elif lesser is not None:
                self._trials.discard(lesser)
        return trial

    def _generalized(self, trial: Trial) -> Trial:
        cures = [cure for cure in self._overflow_cures if cure in self._cures]
        self._overflow_cures = []
        if trial.urgent or not (more := sibling_changes(trial.run, merged(cures))):
            return trial
        wider = self._trials.attempt(merged([trial.recipe.changes, more]))
        if wider is None:
            return trial
        is_better = _is_no_worse(wider, trial, _CHANCE_DB) and not wider.is_too_large
        self._trials.discard(trial if is_better else wider)
        return wider if is_better else trial


def merged(remedies: Iterable[Remedy]) -> tuple[Change, ...]:
    """Joins remedies into one change for each module and action."""
    changes: dict[object, Change] = {}
    for change in (change for remedy in remedies for change in remedy):
        own = change.ops if change.tensors else None
        key = (change.module, change.action, change.tensor, change.percentile, own)
        first = changes.get(key, change)
        changes[key] = replace(first, ops=tuple(dict.fromkeys([*first.ops, *change.ops])))
    return tuple(changes.values())


def _places(finding: Finding, trial: Trial) -> frozenset[object]:
    """Returns what identifies a site from one build to the next."""
    blamed = finding.lines[:1]
    ops = [op for op in trial.ops_of(finding) if op.address]
    own = [op for op in ops if op.operator.source in blamed] or ops
    return frozenset(op.address for op in own) or frozenset([(finding.module, *blamed)])


def _is_cured(problem: _Problem, before: Trial, after: Trial) -> bool:
    for finding in after.examined.result.findings:
        # In float32, no rounding explains why the same place still owns the output's error.
        is_left = finding.is_urgent or (not after.rounds and finding.share >= _NOTICEABLE_SHARE)
        places = {*_places(finding, after), *(op.address for op in after.ops_of(finding))}
        if is_left and problem.places & places:
            return False
    return bool(after.urgent) or has_gained(before, after, problem.finding.share)


def has_gained(before: Trial, after: Trial, share: float) -> bool:
    """Whether the output has lost this share of its error, as it must if the cause is gone."""
    was, now = comparable(before.overall.snr_db), comparable(after.overall.snr_db)
    if not (was < MATCH_DB and math.isfinite(was) and share >= _NOTICEABLE_SHARE):
        return now >= min(was, MATCH_DB) - 3
    return now >= was - 10 * math.log10(1 - min(share, 1) / 2)


def _is_no_worse(trial: Trial, other: Trial, slack_db: float = 1.0) -> bool:
    ceiling = min(comparable(other.overall.snr_db), 100)
    return (
        len(trial.urgent) <= len(other.urgent)
        and comparable(trial.overall.snr_db) >= ceiling - slack_db
    )
