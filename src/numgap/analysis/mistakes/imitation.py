"""Runs a faulty span with one mistake put in, and says whether that gives the target's tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from numgap.analysis import op_kinds
from numgap.analysis.checks import Check
from numgap.analysis.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.noise import Allowance
from numgap.analysis.spans import evaluate, plain_step
from numgap.graph.reference import Op, Values

Guess = Callable[[], Tensor]
Guesses = Iterator[tuple[Explanation, Guess]]

REFUSALS = (RuntimeError, IndexError, TypeError, ValueError)
"""What PyTorch raises when a mistake makes no sense for these tensors."""
CLOSE_FIT = 0.1
"""A `miss` that rounding alone explains."""
_MOST_OPERATORS_TRIED, _MOST_OTHER_SAMPLES = 12, 3


@dataclass(frozen=True)
class Replacement:
    """A guess that was chosen to fit one sample, and so has to hold for others too."""

    site: Imitation
    op: Op
    instead: Callable[[Values], Any]

    def __call__(self) -> Tensor:
        return self.site.guess(self.op, self.instead)()


class Imitation:
    def __init__(self, measurement: Measurement, check: Check, call: int | None = None) -> None:
        self.measurement, self.span, self._check = measurement, check.span, check
        self.call = check.faulty_calls[0] if call is None else call
        self.allowance = Allowance(measurement, self.span, self.call)
        self.actual = measurement.actual[self.call]
        self.expected, self.seen = self.allowance.expected, self.actual[self.span.end.name]
        self.kernel = measurement.kernel(self.span.end.name)
        self.subject = self.kernel.name if self.kernel else "The target"
        self.computing = [op for op in self.span.ops if op_kinds.computes(op)]
        self.suspects = self.computing[-_MOST_OPERATORS_TRIED:]

    @property
    def is_fused(self) -> bool:
        return bool(self.kernel and self.kernel.fused)

    def blaming(self, op: Op, text: str) -> Explanation:
        """A mistake in an operator that was fused into another's kernel is the fusion's."""
        is_absorbed = self.is_fused and op is not self.computing[0]
        return Explanation("fusion" if is_absorbed else "kernel", text, culprit=op)

    def miss(self, guess: Guess) -> float:
        """As a multiple of what a correct kernel may lose."""
        try:
            return self.allowance.excess(guess(), self.seen)
        except REFUSALS:
            return math.inf

    def reproduces(self, guess: Guess) -> bool:
        if not self.miss(guess) <= 1:
            return False
        return not isinstance(guess, Replacement) or all(
            other.reproduces(other.guess(guess.op, guess.instead)) for other in self._others
        )

    @functools.cached_property
    def _others(self) -> list[Imitation]:
        calls = [call for call in range(len(self._check.judgements)) if call != self.call]
        return [Imitation(self.measurement, self._check, c) for c in calls[:_MOST_OTHER_SAMPLES]]

    def guess(
        self,
        changed: Op | None = None,
        instead: Callable[[Values], Any] | None = None,
        inputs: Values | None = None,
    ) -> Guess:
        def step(op: Op, values: Values) -> Any:
            if op is changed and instead is not None:
                return instead(values)
            return plain_step(self.measurement, op, values)

        name = self.span.end.name
        return lambda: evaluate(self.measurement, self.span, self.call, step, inputs)[name]
