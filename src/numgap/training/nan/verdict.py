"""Decides from step to step whether the damage is a new failure, or a loss scaler at work."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from numgap.results.training.rows import FirstNan
from numgap.training.nan.history import History
from numgap.training.nan.suspicion import Phase, Suspicion

_MOST_OVERFLOWS_BELOW_ONE = 8
# By then a scaler that halves has come down from 2^16 to far below 1.
_MOST_OVERFLOWS = 30
_UNKNOWN_SCALE = -1.0
_APPLIED = "The update was not skipped, and has spoilt the weights."


class NanJudge:
    def __init__(self, scaler: Any, history: History) -> None:
        """`scaler` is one, or whether there is one, or None to take those that are seen in use."""
        self._scaler, self._history = scaler, history
        self.seen_scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._streak: list[Suspicion] = []
        self._failure: FirstNan | None = None
        """What the steps have been failing of, up to the last."""
        self._is_fatal = False
        self.overflow_steps: list[int] = []

    @property
    def is_wary(self) -> bool:
        """Whether the last step lost its gradients."""
        return bool(self._streak)

    @property
    def is_fatal(self) -> bool:
        """Whether the weights are spoilt, so that every step fails."""
        return self._is_fatal

    @property
    def has_own_scaler(self) -> bool:
        return bool(self._scaler) and not hasattr(self._scaler, "get_scale")

    def loss_scale(self) -> float | None:
        scalers = self.seen_scalers if self._scaler is None else [self._scaler]
        if self.has_own_scaler or self._scaler is False:
            return _UNKNOWN_SCALE if self._scaler else None
        return max((scaler.get_scale() for scaler in scalers if scaler.is_enabled()), default=None)

    def conclude(self, suspicions: Sequence[Suspicion]) -> FirstNan | None:
        """Returns a report if the run has failed anew.

        It takes all ranks' suspicions, so that all agree.
        """
        if not suspicions:
            self._streak, self._failure, self._is_fatal = [], None, False
            return None
        first = min(suspicions, key=lambda s: (s.phase, s.position, s.report.origin != "weight"))
        first = dataclasses.replace(first, report=self._history.with_logged(first.report))
        spoils_weights = any(suspicion.spoils_weights for suspicion in suspicions)
        if self._is_fatal or (self._failure and _place(self._failure) == _place(first.report)):
            self._is_fatal |= spoils_weights
            return None
        report = self._failure = self._failure_in(first, spoils_weights)
        self._is_fatal = spoils_weights or first.phase is Phase.UPDATE
        self._streak = self._streak if report is None else []
        return report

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

    def _failure_in(self, first: Suspicion, spoils_weights: bool) -> FirstNan | None:
        report = first.report
        if report.origin == "weight" and self._streak:
            return _noted(self._streak[-1].report, _APPLIED)
        if spoils_weights and report.origin not in ("weight", "optimizer"):
            return _noted(report, _APPLIED)
        may_scale = first.loss_scale is not None or (first.is_half and self._scaler is None)
        if not (first.may_be_overflow and may_scale):
            return report
        self._streak.append(first)
        self.overflow_steps.append(report.step)
        if first.loss_scale is None or first.loss_scale == _UNKNOWN_SCALE:
            is_hopeless = len(self._streak) >= _MOST_OVERFLOWS
        else:
            is_hopeless = first.loss_scale < 1 and len(self._streak) >= _MOST_OVERFLOWS_BELOW_ONE
        if not (is_hopeless or first.is_singular):
            return None
        # It began with the first of the last steps that failed in this place.
        reports = (suspicion.report for suspicion in reversed(self._streak))
        alike = list(itertools.takewhile(lambda each: _place(each) == _place(report), reports))
        del self.overflow_steps[-len(alike) :]
        return _noted(alike[-1], "The gradients are lost at any size, so no loss scale helps.")


def _place(report: FirstNan) -> tuple[object, ...]:
    return report.layer, report.direction, report.origin, report.source


def _noted(report: FirstNan, text: str) -> FirstNan:
    return dataclasses.replace(report, explanation=f"{report.explanation} {text}")
