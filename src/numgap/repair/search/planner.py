"""Adds the moves that pay best until the simulation meets a bar, then drops the needless ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from numgap.numerics.closeness import comparable
from numgap.repair.bar import Bar
from numgap.repair.search.edges import Edge
from numgap.repair.search.forecast import Forecast
from numgap.repair.search.moves import Move, Plan, with_moves
from numgap.repair.search.simulation import Outcome, Simulation

# The shares are taken anew after this much of a gain, and a metric is approached in such steps.
_STRIDE_DB, _METRIC_STRIDE_DB = 6.0, 3.0
# The runtime's roundings fall differently, so moves are added and dropped with this to spare.
_BEYOND_DB = 0.3
_MOST_ROUNDS, _MOST_PRUNINGS = 30, 3
_NO_LOSS_DB = 0.01
_MOST_OF_IT = 2 / 3


class Station(NamedTuple):
    plan: Plan
    outcome: Outcome


class Planner:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._moves = simulation, simulation.moves
        self._bundles = self._moves.bundles()
        self._banned: set[Move] = set()
        self._first_valid = 0
        self.is_exhausted = False
        """Whether `reach` last ended because no move was left that helps."""
        self.stations = [self._explained({})]
        """Each plan that was simulated and kept. The last is the present one."""
        self._forecast = Forecast(self._moves, *self.stations[0])

    def reach(self, bar: Bar) -> Station:
        """Go on from the present plan. If the bar is out of reach, the best one is returned."""
        for _ in range(_MOST_ROUNDS):
            if _meets(self.stations[-1], bar):
                self._prune(bar)
                return self.stations[-1]
            self.is_exhausted = not self._advance(bar)
            if self.is_exhausted:
                break
        valid = self.stations[self._first_valid :]
        return max(valid, key=lambda station: comparable(station.outcome.snr_db))

    def mend(self, edges: Collection[Edge]) -> Iterator[Plan]:
        """Plans that remove most of the error on these edges, the one that pays best first."""
        forecast, plan = self._forecast, self._forecast.plan
        before = forecast.error(plan, edges)
        owners = {owner for edge in edges for step in edge.steps for owner in step.owners}
        everything = [self._moves.at[owner][-1] for owner in owners if owner in self._moves.at]
        enough = [
            bundle
            for bundle in (*self._bundles, tuple(sorted(everything, key=lambda m: m.address)))
            if forecast.error(with_moves(plan, bundle), edges) < before * (1 - _MOST_OF_IT)
        ]
        for bundle in sorted(enough, key=lambda bundle: -forecast.worth(plan, bundle, before)):
            yield with_moves(plan, bundle)

    def ban_boldest(self, plan: Plan) -> bool:
        """Start over without the kind of move in `plan` that a target is likeliest to refuse."""
        kinds = {(move.action, move.address.op) for move in plan.values()}
        bold = [kind for kind in kinds if kind[0] not in ("keep_float", "keep_fp32")]
        if not bold:
            return False
        banned = min(bold, key=lambda kind: (kind[1] == "linear", kind))
        self._moves.ban(*banned)
        self._bundles = [b for b in self._moves.bundles() if self._banned.isdisjoint(b)]
        self._first_valid = len(self.stations)
        self.stations.append(self.stations[0])
        self._forecast = Forecast(self._moves, *self.stations[0])
        return True

    def _advance(self, bar: Bar) -> bool:
        plan, before = self.stations[-1]
        if not math.isfinite(before.snr_db):
            return False
        if self._forecast.plan is not plan:
            self._forecast = Forecast(self._moves, *self._explained(plan), self._forecast)
        short = -math.inf if bar.min_snr is None else bar.min_snr - before.snr_db
        wanted = min(short + _BEYOND_DB, _STRIDE_DB) if short > 0 else _METRIC_STRIDE_DB
        further = self._forecast.choose(self._bundles, _fraction(wanted))
        if further is plan:
            return False
        station = self._explained(further)
        promised = -10 * math.log10(max(self._forecast.error(further), 1e-12))
        ranges = {m for m in further.values() if m.action == "set_range"} - set(plan.values())
        # What a range cuts off can matter far more than its gradient says.
        if ranges and not station.outcome.snr_db - before.snr_db > min(promised, wanted) / 3:
            self._banned |= ranges
            self._bundles = [bundle for bundle in self._bundles if ranges.isdisjoint(bundle)]
        else:
            self.stations.append(station)
            self._forecast = Forecast(self._moves, *station, self._forecast)
        return True

    def _prune(self, bar: Bar) -> None:
        """Undo as many moves as the forecast allows. If that is too many, undo half of them."""
        if bar.min_snr is not None:
            now = self.stations[-1].outcome.snr_db - _NO_LOSS_DB
            spare = max(min(bar.min_snr + _BEYOND_DB, now), bar.min_snr)
            bar = dataclasses.replace(bar, min_snr=spare)
        needed: list[Plan] = []
        chain = self._cheaper(bar, needed)
        for _ in range(_MOST_PRUNINGS):
            if not chain:
                return
            station = Station(chain[-1], self._simulation.evaluate(chain[-1]))
            if _meets(station, bar):
                self.stations.append(station)
            else:
                needed.append(station.plan)
            chain = chain[: len(chain) // 2] if needed[-1:] == chain[-1:] else []
            chain = chain or self._cheaper(bar, needed)

    def _cheaper(self, bar: Bar, failed: Collection[Plan]) -> list[Plan]:
        """Plans that may still meet the bar, each with one more move undone."""
        plan, outcome = self.stations[-1]
        slack = _METRIC_STRIDE_DB if bar.min_snr is None else outcome.snr_db - bar.min_snr
        # A move that does nothing can go even where there is nothing to spare.
        allowed = self._forecast.error(plan) / _fraction(max(slack, 0) + _NO_LOSS_DB)
        chain: list[Plan] = []
        while lesser := [p for p in self._lessened(plan, allowed) if p not in failed]:
            chain.append(plan := lesser[0])
        return chain

    def _lessened(self, plan: Plan, allowed: float) -> list[Plan]:
        """The plans with one move dropped or made cheaper, by what they save for their error."""
        cost, now = self._moves.cost, self._forecast.error(plan)
        offers = []
        for slot, move in plan.items():
            rest = {other: kept for other, kept in plan.items() if other != slot}
            lighter = [(m,) for m in self._moves.at[slot] if cost([m]) < cost([move])]
            for instead in [(), *lighter]:
                loss = self._forecast.gain(lesser := with_moves(rest, instead), [move])
                if now + loss <= allowed:
                    offers.append((max(loss, 0) / (cost([move]) - cost(instead)), lesser))
        return [lesser for _, lesser in sorted(offers, key=lambda offer: offer[0])]

    def _explained(self, plan: Plan) -> Station:
        return Station(plan, self._simulation.evaluate(plan, explains=True))


def _meets(station: Station, bar: Bar) -> bool:
    return bar.is_met(station.outcome.quality)


def _fraction(gain_db: float) -> float:
    return 10 ** (-min(gain_db, 200) / 10)
