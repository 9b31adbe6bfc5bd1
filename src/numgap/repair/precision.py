"""Raises a model's precision: searches in simulation, and builds only what passes there."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Literal

from numgap.ir import traits
from numgap.numerics.closeness import comparable
from numgap.repair.bar import Bar
from numgap.repair.faults import merged
from numgap.repair.quality import trade_off
from numgap.repair.search.edges import Edge
from numgap.repair.search.moves import CastMode, Move, Plan
from numgap.repair.search.planner import Planner, Station
from numgap.repair.search.simulation import Simulation
from numgap.repair.trials import Trial, Trials
from numgap.results.comparison import Finding
from numgap.results.recipe import Change
from numgap.results.repair import TradeOff

Stop = Literal["exhausted", "limit", "refused", "fault"]
"""No change is left that helps, the search's budget is spent, the target does not build the
changes, or they bring out a fault that stays."""

_MOST_BUILDS, _MOST_MENDINGS = 6, 3
# The simulation's roundings fall differently from the runtime's.
_RETRY_DB, _METRIC_RETRY_DB = 0.3, 2.0
_SMALLEST_GAIN_DB = 0.1


class PrecisionRepair:
    def __init__(self, trials: Trials, start: Trial) -> None:
        """`start` has no fault or overflow."""
        self._trials, self._start = trials, start
        self.best = start
        """The best of the builds that fell short and have no fault."""
        self.stop: Stop = "limit"
        trials.announce("Searching in simulation")
        run = start.run
        seen = [s for s in run.samples if not start.recipe.is_held_out(s.number)] or run.samples
        target = trials.target
        cast_mode: CastMode = "converted"
        if not target.exports:
            cast_mode = "autocast" if start.recipe.autocast else "cast"
        objective = trials.budget.optimize
        self._simulation = Simulation(run, seen, trials.remedies, objective, cast_mode=cast_mode)
        self._simulation.moves.room = trials.most_bytes - (start.size or 0)
        self._planner = Planner(self._simulation)
        self._reported = 1

    @property
    def evaluations(self) -> int:
        return self._simulation.evaluations

    @property
    def limit(self) -> str | None:
        """Names the tensor with the largest share that the last plan leaves."""
        shares = next(
            (s.outcome.shares for s in self._planner.stations[::-1] if s.outcome.shares), {}
        )
        if not shares or not shares[edge := max(shares, key=shares.__getitem__)] > 0:
            return None
        tensor, place = "weight" if edge.is_weight else "input", edge.reader.operator
        return (
            f"The largest loss that is left is in the {tensor} of the "
            f"{traits.short_name(edge.reader)} in {place.module or 'the root'} (simulated)."
        )

    def reach(self, bar: Bar) -> Trial:
        """Returns the first build that meets the bar or shows a fault, or else the best."""
        built, aim = [self._planner.stations[0].plan], bar
        for _ in range(_MOST_BUILDS):
            station = self._planner.reach(aim)
            is_final = not aim.is_met(station.outcome.quality)
            trial = self._start if station.plan in built else self._build(station.plan)
            built.append(station.plan)
            if trial is None:
                # The target may refuse a kind of change, such as a dynamic convolution.
                if not self._planner.ban_boldest(station.plan):
                    self.stop = "refused"
                    break
            elif trial.urgent or trial.meets(bar):
                # A fault's error would pass for a shortfall, which more precision cannot make up.
                return trial
            else:
                self._keep_better(trial)
                if is_final:
                    self.stop = "exhausted" if self._planner.is_exhausted else "limit"
                    break
                aim = _raised(bar, station.outcome.snr_db + _shortfall(trial, bar))
            self._trials.announce("Searching in simulation")
        return self.best

    def mend(self, finding: Finding) -> Trial:
        """Builds the cheapest changes that remove most of a finding's error, if they help."""
        names = {op.name for op in self._start.ops_of(finding)}

        def is_own(edge: Edge) -> bool:
            is_low_precision = any(step.op is None for step in edge.steps)
            is_at_site = edge.makers[0] in names or (edge.is_weight and edge.reader.name in names)
            return any(s.name == finding.site for s in edge.steps) or (
                is_low_precision and is_at_site
            )

        plans = self._planner.mend(list(filter(is_own, self._simulation.moves.edges)))
        for plan in itertools.islice(plans, _MOST_MENDINGS):
            trial = self._build(plan)
            if trial and trial.rank() > self._start.rank(_SMALLEST_GAIN_DB):
                return trial
            if trial:
                self._trials.discard(trial)
        return self._start

    def _keep_better(self, trial: Trial) -> None:
        worse = trial
        if trial.rank() > self.best.rank():
            worse, self.best = self.best, trial
        if worse is not self._start:
            self._trials.discard(worse)

    def _build(self, plan: Plan) -> Trial | None:
        self._trials.passed += map(self._trade_off, self._planner.stations[self._reported :])
        self._reported = len(self._planner.stations)
        return self._trials.attempt(self._changes(plan))

    def _changes(self, plan: Plan) -> tuple[Change, ...]:
        graph = self._start.run.program.graph
        order = {op.address: index for index, op in reversed(list(enumerate(graph.ops.values())))}
        moves = sorted(plan.values(), key=lambda move: order.get(move.address, 0))
        # What was fitted to a layer's old format does not suit its new one.
        requantized = {move.address for move in moves if move.action != "set_range"}
        kept = tuple(
            change
            for change in self._start.recipe.changes
            if change.action not in ("fit_weights", "correct_bias")
            or requantized.isdisjoint(change.ops)
        )
        return merged([kept, *map(self._remedy, moves)])

    def _remedy(self, move: Move) -> tuple[Change, ...]:
        shares = self._planner.stations[0].outcome.shares
        share = sum(shares[edge] for edge in self._simulation.moves.touching[move.slot])
        tensors = "This tensor's" if move.action == "set_range" else "Its"
        reason = f"{tensors} rounding made {share:.0%} of the error (simulated)."
        reason = reason if share >= 0.005 else "Its rounding matters once larger errors are gone."
        return tuple(
            Change(address.module, move.action, (address,), side, move.percentile, reason)
            for address, side in move.tensors or [(move.address, None)]
        )

    def _trade_off(self, station: Station) -> TradeOff:
        plan, outcome = station
        earlier = (self._start.size or 0) - (self._trials.first.size or 0)
        added = earlier + sum(move.added_bytes for move in plan.values())
        return trade_off(len(self._changes(plan)), outcome.quality, added, built=False)


def _raised(bar: Bar, min_snr: float | None) -> Bar:
    return dataclasses.replace(bar, min_snr=min_snr)


def _shortfall(trial: Trial, bar: Bar) -> float:
    worst = min(comparable(trial.overall.snr_db), comparable(trial.judged.snr_db))
    short = 0.0 if bar.min_snr is None else bar.min_snr - worst
    return short + _RETRY_DB if 0 < short < math.inf else _METRIC_RETRY_DB
