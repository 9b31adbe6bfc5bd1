"""Predicts the error of other plans from one explained run, and picks the moves that pay best."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from numgap.repair.search.edges import Edge
from numgap.repair.search.moves import Move, Moves, Plan, with_moves
from numgap.repair.search.simulation import Outcome

# Below this sum of shares, part of the error takes a way that has no gradient.
_EXPLAINED = 0.5
_NEGLIGIBLE = 1e-9
# Outputs are correlated: about this many count as one independent value.
_CORRELATED = 4
# A round ends where moves pay this many times less than its earlier ones did.
_WEAKER = 4


class Forecast:
    """Errors are fractions of the squared output error that `plan` has."""

    def __init__(
        self, moves: Moves, plan: Plan, outcome: Outcome, earlier: Forecast | None = None
    ) -> None:
        self._moves, self.plan = moves, plan
        self._snr_db: float = outcome.snr_db
        now = {edge: moves.roundings(edge, plan) for edge in moves.edges}
        sensitivity = {
            edge: sum(outcome.sensitivity[edge, key] for key in keys) for edge, keys in now.items()
        }
        noise = {edge: sum(outcome.noise[edge, key] for key in keys) for edge, keys in now.items()}
        whole = sum(sensitivity.values()) or 1
        explained = 1.0 if sum(outcome.shares.values()) > _EXPLAINED else 0.0
        unseen = (
            sum(noise[edge] for edge in now if not sensitivity[edge]) or sum(noise.values()) or 1
        )
        self._errors: dict[tuple[Edge, str], float] = {}
        for edge in moves.edges:
            scale = 1 / whole
            if sensitivity[edge]:
                # Among few outputs, errors add up and cancel by chance, and a share says little.
                evidence = sensitivity[edge] / whole * outcome.outputs / _CORRELATED
                trust = evidence / (evidence + 1)
                scale += trust * (max(outcome.shares[edge], 0) / sensitivity[edge] - scale)
            for key in moves.possible_roundings(edge):
                blind = outcome.noise[edge, key] / unseen * (1 - explained)
                self._errors[edge, key] = explained * scale * outcome.sensitivity[edge, key] + blind
        total = self._sum(moves.edges, plan) or 1
        self._errors = {place: error / total for place, error in self._errors.items()}
        # A rounding that is gone has no share now, but it had one while it was there.
        self._shown: set[tuple[Edge, str]] = {
            (edge, key) for edge, keys in now.items() for key in keys
        }
        if earlier is not None and math.isfinite(gained := self._snr_db - earlier._snr_db):
            for place in earlier._shown - self._shown:
                self._errors[place] = earlier._errors[place] * 10 ** (gained / 10)
            self._shown |= earlier._shown

    def error(self, plan: Plan, edges: Iterable[Edge] | None = None) -> float:
        return self._sum(self._moves.edges if edges is None else edges, plan)

    def choose(self, bundles: Collection[Sequence[Move]], allowed: float) -> Plan:
        """Add moves until the error is down to `allowed`, or near that and the rest pay little."""
        plan, error, spent = self.plan, 1.0, 0.0
        while error > allowed:
            # More than what is needed is worth nothing, so the last step is the cheapest enough.
            offers = [(self.worth(plan, bundle, error - allowed), bundle) for bundle in bundles]
            bundles = [bundle for worth, bundle in offers if worth > 0 or len(bundle) > 1]
            worth, best = max(offers, key=lambda offer: offer[0], default=(0, ()))
            gain = self.gain(plan, best)
            is_weak = gain * spent * _WEAKER < (1 - error) * self._cost(plan, best)
            if worth <= 0 or (is_weak and error < allowed ** (2 / 3)):
                break
            error, spent = error - gain, spent + self._cost(plan, best)
            plan = with_moves(plan, best)
        return plan

    def gain(self, plan: Plan, bundle: Sequence[Move]) -> float:
        edges = dict.fromkeys(e for move in bundle for e in self._moves.touching[move.slot])
        return self._sum(edges, plan) - self._sum(edges, with_moves(plan, bundle))

    def worth(self, plan: Plan, bundle: Sequence[Move], needed: float = 1.0) -> float:
        """The gain for each unit of cost."""
        if (gain := self.gain(plan, bundle)) <= _NEGLIGIBLE:
            return 0.0
        if not self._moves.has_room(with_moves(plan, bundle)):
            return 0.0
        return min(gain, needed) / self._cost(plan, bundle)

    def _cost(self, plan: Plan, bundle: Sequence[Move]) -> float:
        replaced = [plan[move.slot] for move in bundle if move.slot in plan]
        return max(self._moves.cost(bundle) - self._moves.cost(replaced), 1)

    def _sum(self, edges: Iterable[Edge], plan: Plan) -> float:
        keys = ((edge, key) for edge in edges for key in self._moves.roundings(edge, plan))
        return sum(self._errors[place] for place in keys)
