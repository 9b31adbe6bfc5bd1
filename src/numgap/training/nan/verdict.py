"""Decides from step to step whether the damage is a failure, or a loss scaler at work."""

from __future__ import annotations

import dataclasses
import gc
import json
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from numgap.numerics.statistics.passes import finish, start_extremes
from numgap.numerics.statistics.summary import Summary
from numgap.results import strict_json
from numgap.results.training.rows import FirstNan, Row
from numgap.training import shards
from numgap.training.nan.culprit import find_culprit
from numgap.training.nan.guard import Guard
from numgap.training.nan.records import Damage, GuardEvent
from numgap.training.nan.report import report_on

_MOST_OVERFLOWS_BELOW_ONE = 8
# By then a scaler that halves has come down from 2^16 to far below 1.
_MOST_OVERFLOWS = 30
_UNKNOWN_SCALE = -1.0
_APPLIED = "The update was not skipped, and has spoilt the weights."
_STEPS = 8


@dataclass
class Suspicion:
    """One rank's view of a damaged step."""

    report: FirstNan
    position: int
    """How many scans of the step came before it."""
    spoils_output: bool
    spoils_weights: bool
    is_half: bool
    loss_scale: float | None
    """The scale of a scaler that is known to be in use."""

    def to_data(self) -> Any:
        return json.loads(strict_json.dumps(self))


class History:
    """Keeps the last steps' figures, of which a report shows those of its layer."""

    def __init__(self) -> None:
        self._scans: deque[tuple[int, Sequence[GuardEvent], Sequence[Summary]]] = deque(
            maxlen=_STEPS
        )
        self._logged: deque[Sequence[Row]] = deque(maxlen=_STEPS)

    def add_scans(
        self, step: int, events: Sequence[GuardEvent], summaries: Sequence[Summary]
    ) -> None:
        self._scans.append((step, events, summaries))

    def add_logged(self, rows: Sequence[Row]) -> None:
        if rows:
            self._logged.append(rows)

    def scanned(self, layer: str, culprit: GuardEvent) -> list[Row]:
        """Returns this rank's largest magnitudes, in the layer's main tensors and in the
        culprit's.
        """
        bounds: dict[tuple[int, str, str], list[float]] = defaultdict(list)
        for step, events, summaries in self._scans:
            for event, summary in zip(events, summaries, strict=True):
                if summary.count and event.key in ((layer, event.role), culprit.key):
                    bounds[step, *event.key] += [-summary.min, summary.max]
        return [Row(*key, "cur_amax", float(np.max(values))) for key, values in bounds.items()]

    def with_logged(self, report: FirstNan) -> FirstNan:
        logged = [row for rows in self._logged for row in rows if row.layer == report.layer]
        rows = {(r.step, r.layer, r.tensor, r.stat): r for r in [*report.history, *logged]}
        return dataclasses.replace(report, history=sorted(rows.values(), key=lambda row: row.step))


class NanJudge:
    def __init__(self, models: Sequence[nn.Module], guard: Guard, scaler: Any) -> None:
        """`scaler` is one, or whether there is one, or None to look for it."""
        self._models, self._scaler = models, scaler
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()
        self._routine = guard.routine
        self._history = History()
        self._streak: list[Suspicion] = []
        self.overflow_steps: list[int] = []

    @property
    def is_wary(self) -> bool:
        """Whether the last step lost its gradients."""
        return bool(self._streak)

    def examine(self, step: int, events: list[GuardEvent], rank: int | None) -> Suspicion | None:
        if not events:
            return None
        summaries = finish([event.pending for event in events])
        self._history.add_scans(step, events, summaries)
        damage = [Damage.of(summary) for summary in summaries]
        if not any(damage):
            return None
        culprit = find_culprit(events, damage, self._routine)
        if culprit is None:
            for event, level in zip(events, damage, strict=True):
                self._routine[event.key] = max(level, self._routine.get(event.key, level))
            return None
        event = events[culprit.index]
        report = report_on(step, events, culprit, damage[culprit.index])
        report.rank, report.history = rank, self._history.scanned(report.layer, event)
        only_gradients = not culprit.spoils_output
        return Suspicion(
            report,
            sum(not e.tensor.startswith("weight") for e in events[: culprit.index]),
            culprit.spoils_output,
            only_gradients and self._has_damaged_weights(),
            any(e.is_backward and e.dtype == torch.float16 for e in events),
            self._loss_scale() if only_gradients else None,
        )

    def conclude(self, suspicions: Sequence[Suspicion], rows: list[Row]) -> FirstNan | None:
        """Returns a report if the run has failed.

        It takes all ranks' suspicions, so that all agree.
        """
        self._history.add_logged(rows)
        if not suspicions:
            self._streak.clear()
            return None
        first = min(
            suspicions,
            key=lambda s: (not s.spoils_output, s.position, s.report.origin != "weight"),
        )
        report = self._history.with_logged(first.report)
        if first.spoils_output:
            was_applied = report.origin == "weight" and self._streak
            return _noted(self._streak[-1].report, _APPLIED) if was_applied else report
        if any(suspicion.spoils_weights for suspicion in suspicions):
            return _noted(report, _APPLIED)
        may_scale = first.loss_scale is not None or (first.is_half and self._scaler is None)
        if not may_scale:
            return report
        self._streak.append(dataclasses.replace(first, report=report))
        self.overflow_steps.append(report.step)
        if first.loss_scale is None or first.loss_scale == _UNKNOWN_SCALE:
            is_hopeless = len(self._streak) >= _MOST_OVERFLOWS
        else:
            is_hopeless = first.loss_scale < 1 and len(self._streak) >= _MOST_OVERFLOWS_BELOW_ONE
        text = f"Gradients were lost in {len(self._streak)} steps in a row; no loss scale helps."
        return _noted(report, text) if is_hopeless else None

    def last_word(self) -> FirstNan | None:
        """Returns a report for a run that ends without getting past an overflow, and showed no
        scaler.
        """
        if not self._streak or len(self._streak) < len(self.overflow_steps):
            return None
        if self._streak[0].loss_scale is not None:
            return None
        text = "No step after it ended well. If a loss scaler skipped them, pass `scaler=True`."
        return _noted(self._streak[0].report, text)

    def _loss_scale(self) -> float | None:
        if self._scaler is None and not self._found:
            # One that is disabled, or has not been used, has no scale.
            scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
            self._found.update(
                scaler for scaler in scalers if getattr(scaler, "_scale", None) is not None
            )
        if self._scaler is None:
            return max((scaler.get_scale() for scaler in self._found), default=None)
        if hasattr(self._scaler, "get_scale"):
            return self._scaler.get_scale() if self._scaler.is_enabled() else None
        return _UNKNOWN_SCALE if self._scaler else None

    def _has_damaged_weights(self) -> bool:
        weights = (p for model in self._models for p in model.parameters() if p.requires_grad)
        parts = (shards.readable(shards.local_part(weight)[0]) for weight in weights)
        summaries = finish([start_extremes(part) for part in parts if part is not None])
        return any(Damage.of(summary) for summary in summaries)


def _noted(report: FirstNan, text: str) -> FirstNan:
    return dataclasses.replace(report, explanation=f"{report.explanation} {text}")
