"""Builds the changes that keep the scheme, and widens as many layers as the bar needs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch

from numgap.repair.bar import Bar, Quality
from numgap.repair.fitting.calibration import Calibration, calibration_for
from numgap.repair.fitting.fit import Fit
from numgap.repair.fitting.search import FitSearch
from numgap.repair.fitting.weights import added_bytes, worth_widening
from numgap.repair.quality import closeness, trade_off
from numgap.repair.trials import Trial, Trials

_MOST_BUILDS, _MOST_SIMULATIONS = 3, 5
_ENOUGH_CALLS, _WORTH_TENSORS_DB = 6, 3.0
_FEW = "The fitted tensors come from too few samples to suit others. Give more with --calibration."
_SKIPPED = "Changes that keep the scheme were not tried. They need 8 samples, or --calibration."


class SchemeRepair:
    def __init__(self, trials: Trials, start: Trial) -> None:
        """`start` has no fault or overflow, and is quantized by numgap."""
        self._trials, self._start = trials, start
        self._may_leave = bool(start.run.program.layers) and not trials.budget.stay_quantized
        self.evaluations, self.sees_samples = 0, False
        self.notes: list[str] = []
        self.limit: str | None = None
        """What keeps the best build from being better."""

    @torch.no_grad()
    def reach(self, bar: Bar) -> Trial:
        """Returns the best build, which is the start if no change helps. It may show a fault."""
        trials, start = self._trials, self._start
        trials.announce("Calibrating")
        with _seeded():
            calibration = calibration_for(start.run, start.recipe)
        if sum(map(len, calibration.learning)) < _ENOUGH_CALLS:
            # So few samples would be fitted exactly, and other actions are safer.
            if self._may_leave:
                self.notes.append(_SKIPPED)
                return start
            self.notes.append(_FEW)
        self.sees_samples = calibration.sees_samples
        best = self._fitted(calibration, bar, with_scales=True)
        # Scales rewrite the graph, which a target may refuse or get wrong.
        if (best is start or best.urgent) and self._search.fit.scales:
            plainer = self._fitted(calibration, bar, with_scales=False)
            best = max(best, plainer, key=Trial.rank)
        self.notes += [calibration.note] * (best is not start)
        return best

    def _fitted(self, calibration: Calibration, bar: Bar, *, with_scales: bool) -> Trial:
        self._trials.announce("Fitting scales, ranges and weights")
        room = self._trials.most_bytes - (self._start.size or 0)
        with _seeded():
            self._search = search = FitSearch(
                self._start.run,
                calibration,
                by_kl=self._trials.by_kl,
                announce=self._trials.announce,
            )
            search.run(room if with_scales else -1)
        self.evaluations += search.evaluations
        (_, before), (_, after), by_kl = search.steps[0], search.steps[-1], self._trials.by_kl
        is_small = closeness(after, by_kl) < closeness(before, by_kl) + _WORTH_TENSORS_DB
        # Other changes are needed anyway, and a recipe without tensors is easier to keep.
        if self._may_leave and is_small and not bar.is_met(after):
            search.steps[1:] = []
            return self._start
        for step in search.steps[1:]:
            self._passed(*step)
        return self._build(bar, room - search.fit.added_bytes)

    def _build(self, bar: Bar, room: float) -> Trial:
        trials, best, aim, tried = self._trials, self._start, bar, list[object]()
        for _ in range(_MOST_BUILDS):
            fit, expected = self._widened_for(aim, room)
            changes = self._search.changes(fit)
            if fit.widened in tried or not changes:
                break
            tried.append(fit.widened)
            if (trial := trials.attempt([*self._start.recipe.changes, *changes])) is None:
                break
            if trial.urgent:
                return trial
            room -= max((trial.size or 0) - trials.most_bytes, 0) * 2
            worse, best = sorted([best, trial], key=Trial.rank)
            if worse is not self._start:
                trials.discard(worse)
            if not trial.is_too_large:
                if bar.is_met(trial.overall):
                    break
                aim = bar.tightened(expected, trial.overall)
        return best

    def _widened_for(self, aim: Bar, room: float) -> tuple[Fit, Quality]:
        """Without a bar, it spends all of the room that it was given."""
        search = self._search
        fit, quality = search.steps[-1]
        order = list(worth_widening(search.losses, room))
        if not aim.is_set and math.isinf(room):
            order = []
        count, left = 0, 1.0
        for _ in range(_MOST_SIMULATIONS):
            if count == len(order) or (aim.is_set and aim.is_met(quality)):
                break
            allowed = left * aim.allowed_part(quality) if aim.is_set else -1.0
            while count < len(order) and left > allowed:
                left, count = left - search.losses[order[count]], count + 1
            fit = search.widened(order[:count])
            self._passed(fit, quality := search.simulate(fit))
            self.evaluations += 1
        narrow = [e for e in search.losses if e.format.bits < 8 and e not in fit.widened]
        self.limit = search.largest_loss(fit)
        if narrow and count == len(order) and not math.isinf(room):
            nearest = min(map(added_bytes, narrow))
            self.limit = (
                f"--max-growth leaves no room for another layer in int8, which takes {nearest:,} "
                f"bytes or more. {self.limit or ''}"
            ).strip()
        return fit, quality

    def _passed(self, fit: Fit, quality: Quality) -> None:
        count = len(self._start.recipe.changes) + len(self._search.changes(fit))
        added = fit.added_bytes + sum(map(added_bytes, fit.widened))
        self._trials.passed.append(trade_off(count, quality, added, built=False))


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """The same model and samples give the same recipe."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
