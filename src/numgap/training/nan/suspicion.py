"""Weighs what one rank saw in a step, and names the damage that came first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from numgap.numerics.statistics.passes import finish
from numgap.results.training.rows import FirstNan
from numgap.training.loop.losses import StepLosses
from numgap.training.loop.parameters import ModelParameters, extremes_of, finished
from numgap.training.loop.updates import Update
from numgap.training.nan.backward import COMPILED, BackwardCulprit, BackwardPass
from numgap.training.nan.culprit import Culprit, find_culprit
from numgap.training.nan.guard import Guard
from numgap.training.nan.history import History
from numgap.training.nan.records import Damage, GuardEvent, Measure
from numgap.training.nan.report import backward_report, loss_report, report_on
from numgap.training.nan.updates import gradient_report, update_report

# No operator in float32 or bfloat16 overflows from a gradient below this unless it has a pole.
_MODEST_GRADIENT = 1e20


class Phase(IntEnum):
    """Where in a step the damage arose."""

    FORWARD = 0
    LOSS = 1
    BACKWARD = 2
    GRADIENTS = 3
    UPDATE = 4


@dataclass
class Suspicion:
    """One rank's view of a damaged step."""

    report: FirstNan
    phase: Phase
    position: int = 0
    """Orders the suspicions of one phase."""
    spoils_weights: bool = False
    is_half: bool = False
    loss_scale: float | None = None
    """The scale of a scaler that is known to be in use."""
    is_singular: bool = False
    """No smaller loss scale would have helped."""

    @property
    def may_be_overflow(self) -> bool:
        return self.phase in (Phase.BACKWARD, Phase.GRADIENTS)


@dataclass
class StepRecords:
    events: list[GuardEvent]
    measures: list[Measure]
    passes: list[BackwardPass]
    losses: StepLosses
    updates: list[Update]


class StepExaminer:
    def __init__(self, guard: Guard, parameters: ModelParameters, history: History) -> None:
        self._routine, self._parameters, self._history = guard.routine, parameters, history

    def examine(self, step: int, seen: StepRecords, has_own_scaler: bool) -> Suspicion | None:
        events = seen.events
        summaries = finish([event.pending for event in events])
        self._history.add_scans(step, events, summaries)
        damage = [Damage.of(summary) for summary in summaries]
        found, blamed = self._first_damage(step, seen, damage, has_own_scaler)
        if found is None:
            for event, level in zip(events, damage, strict=True):
                if level:
                    self._routine[event.key] = max(level, self._routine.get(event.key, level))
            return None
        spoils_weights = self._has_damaged_weights()
        if spoils_weights and blamed and found.report.origin != "weight":
            found, blamed = self._past_skipped_batch(step, seen, damage, blamed) or (found, blamed)
        assert found is not None
        found.report.history = self._history.scanned(found.report.layer, blamed)
        found.spoils_weights = spoils_weights
        found.is_half = any(each.is_half for each in seen.passes) or any(
            event.is_backward and event.dtype is torch.float16 for event in events
        )
        return found

    def _first_damage(
        self, step: int, seen: StepRecords, damage: Sequence[Damage], has_own_scaler: bool
    ) -> tuple[Suspicion | None, GuardEvent | None]:
        """Also returns the scan that it blames, if any."""
        events = seen.events
        culprit = find_culprit(events, damage, self._routine) if any(damage) else None
        scanned = self._of_scans(step, seen, damage, culprit) if culprit else None
        found = scanned if scanned and scanned.phase is Phase.FORWARD else None
        if found is None or found.report.origin == "weight":
            # With two updates in a step, the first one can have spoilt the weight.
            before = culprit.index if found and culprit else len(events)
            passes = [each for each in seen.passes if each.position <= before]
            found = (
                (None if found else _of_losses(step, seen.losses, has_own_scaler))
                or self._of_passes(step, passes, events, damage, None if found else scanned)
                or scanned
                or _of_updates(step, seen.updates)
            )
        return found, events[culprit.index] if culprit and found is scanned else None

    def _past_skipped_batch(
        self, step: int, seen: StepRecords, damage: Sequence[Damage], blamed: GuardEvent
    ) -> tuple[Suspicion, GuardEvent | None] | None:
        """Returns what spoilt the weights, if no backward pass went through the blamed batch."""
        events, start = seen.events, seen.events.index(blamed)
        later = [each.first_node for each in seen.passes if each.position > start]
        ends = [i for i, e in enumerate(events) if e.is_final and not e.call.is_compiled]
        end = max((i for i in ends if events[i].call.end_node <= min(later, default=0)), default=-1)
        if end < start:
            return None
        rest = [Damage.NONE] * (end + 1) + [*damage[end + 1 :]]
        found, other = self._first_damage(step, seen, rest, False)
        # A result without gradients, such as a teacher's, can still be a target or an input.
        if found is None or found.phase is Phase.LOSS or found.report.origin == "input":
            return None
        text = "An earlier batch of this step was not finite either, but had no backward pass."
        found.report.explanation += f" {text}"
        return found, other

    def _of_scans(
        self, step: int, seen: StepRecords, damage: Sequence[Damage], culprit: Culprit
    ) -> Suspicion:
        summaries = finish([measure.pending for measure in seen.measures])
        inner = [
            m.layer.name for m, s in zip(seen.measures, summaries, strict=True) if Damage.of(s)
        ]
        report = report_on(step, seen.events, culprit, damage[culprit.index], inner)
        position = sum(event.role != "weight" for event in seen.events[: culprit.index])
        return Suspicion(
            report, Phase.FORWARD if culprit.spoils_output else Phase.BACKWARD, position
        )

    def _of_passes(
        self,
        step: int,
        passes: Sequence[BackwardPass],
        events: Sequence[GuardEvent],
        damage: Sequence[Damage],
        compiled: Suspicion | None,
    ) -> Suspicion | None:
        """`compiled` is what the taps inside compiled code have seen, which is one node here."""
        culprit = next(filter(None, (each.culprit() for each in passes)), None)
        if culprit is None or (compiled and culprit.scan.name == COMPILED):
            return None
        pairs = zip(events, damage, strict=True)
        poisoned = [e for e, level in pairs if level > Damage.MINUS_INF and not e.is_backward]
        report = backward_report(step, culprit, poisoned, self._parameters.layer_of)
        # Ranks number their nodes alike only from the same start.
        start = max((span.numbers.stop for span in culprit.places.spans), default=0)
        found = Suspicion(report, Phase.BACKWARD, start - culprit.scan.number)
        found.is_singular = _is_singular(culprit)
        return found

    def _has_damaged_weights(self) -> bool:
        weights = {p: p.tensor for p in self._parameters.current() if p.tensor.requires_grad}
        return any(map(Damage.of, finished(extremes_of(weights)).values()))


def _of_losses(step: int, losses: StepLosses, has_own_scaler: bool) -> Suspicion | None:
    for loss in losses.losses:
        is_scaled = (has_own_scaler or losses.scale) and loss.is_product and math.isinf(loss.value)
        if not math.isfinite(loss.value) and not is_scaled:
            return Suspicion(loss_report(step, loss), Phase.LOSS)
    return None


def _of_updates(step: int, updates: Sequence[Update]) -> Suspicion | None:
    if report := gradient_report(step, updates):
        return Suspicion(report, Phase.GRADIENTS)
    report = update_report(step, updates)
    return Suspicion(report, Phase.UPDATE) if report else None


def _is_singular(culprit: BackwardCulprit) -> bool:
    incoming, is_wide = culprit.incoming, culprit.scan.dtype is not torch.float16
    is_modest = incoming is not None and incoming.statistic("cur_amax") < _MODEST_GRADIENT
    return culprit.scan.fails_on_zeros or (is_wide and is_modest)
