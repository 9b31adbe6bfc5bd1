"""Runs a faulty subgraph under one hypothesis, and says whether that gives the target's tensor."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from numgap.analysis.detect.checks import Check
from numgap.analysis.detect.tolerance import Tolerance
from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import counterpart_of, evaluate, plain_step
from numgap.ir import traits
from numgap.ir.graph import Op, Values
from numgap.numerics.closeness import MASK

Guess = Callable[[], Tensor]
Guesses = Iterator[tuple[Explanation, Guess]]

REFUSALS = (RuntimeError, IndexError, TypeError, ValueError)
"""What PyTorch raises when a hypothesis makes no sense for these tensors."""
CLOSE_FIT = 0.1
"""A `miss` that rounding alone explains."""
_MOST_OPERATORS_TRIED, _MOST_OTHER_SAMPLES = 12, 3
_LEFT_BY_ANOTHER_FORMULA, _MOST_LEEWAY = 1e-4, 100


@dataclass(frozen=True)
class Replacement:
    """A guess that was chosen to fit one sample, and so has to hold for others too."""

    site: FaultSimulator
    op: Op
    instead: Callable[[Values], Any]

    def __call__(self) -> Tensor:
        return self.site.guess(self.op, self.instead)()


class FaultSimulator:
    def __init__(self, measurement: Measurement, check: Check, call: int | None = None) -> None:
        self.measurement, self.subgraph, self._check = measurement, check.subgraph, check
        self.call = check.faulty_calls[0] if call is None else call
        self.tolerance = Tolerance(measurement, self.subgraph, self.call)
        self.actual = measurement.actual[self.call]
        self.expected, self.seen = self.tolerance.expected, self.actual[self.subgraph.end.name]
        self.values = ChainMap({self.subgraph.end.name: self.expected}, self.actual)
        """What PyTorch makes of the target's inputs at each of the site's operators."""
        self.kernel = measurement.kernel(self.subgraph.end.name)
        self.other = counterpart_of(measurement, self.subgraph)
        """Where a second implementation computes this."""
        self.actor = self.kernel.name if self.kernel else "The target"
        self.actor = "The other side" if self.other else self.actor
        self.computing = [op for op in self.subgraph.ops if traits.computes(op)]
        self.suspects = self.computing[-_MOST_OPERATORS_TRIED:]

    @property
    def is_fused(self) -> bool:
        return bool(self.kernel and self.kernel.fused)

    def blaming(self, op: Op, text: str) -> Explanation:
        """A fault in an operator that was fused into another's kernel is the fusion's."""
        is_absorbed = self.is_fused and op is not self.computing[0]
        return Explanation("fusion" if is_absorbed else "kernel", text, culprit=op)

    def miss(self, guess: Guess) -> float:
        """Returns the distance from the target's tensor, in multiples of the tolerance."""
        try:
            result = guess()
            # The noise of a mask's huge values would let anything pass in their place.
            if self.other and self._has_mask and not (result <= MASK).equal(self.seen <= MASK):
                return math.inf
            return self.tolerance.excess(result, self.seen) / self._leeway
        except REFUSALS:
            return math.inf

    def reproduces(self, guess: Guess) -> bool:
        if not self.miss(guess) <= 1:
            return False
        return not isinstance(guess, Replacement) or all(
            other.reproduces(other.guess(guess.op, guess.instead)) for other in self._others
        )

    @functools.cached_property
    def _has_mask(self) -> bool:
        return self.expected.is_floating_point() and bool((self.expected <= MASK).any())

    @functools.cached_property
    def _leeway(self) -> float:
        """Another formula has another noise, which may be far above the model's."""
        excess = self._check.judgements[self.call].excess
        return min(max(excess * _LEFT_BY_ANOTHER_FORMULA, 1), _MOST_LEEWAY) if self.other else 1

    @functools.cached_property
    def _others(self) -> list[FaultSimulator]:
        calls = [call for call in range(len(self._check.judgements)) if call != self.call]
        return [
            FaultSimulator(self.measurement, self._check, c) for c in calls[:_MOST_OTHER_SAMPLES]
        ]

    def guess(
        self,
        changed: Op | None = None,
        instead: Callable[[Values], Any] | None = None,
        inputs: Values | None = None,
    ) -> Guess:
        return self.guess_with({changed: instead} if changed and instead else {}, inputs)

    def guess_value(self, op: Op, value: Tensor) -> Guess:
        """With this result for one of the site's operators, or for one that it reads."""
        if op in self.subgraph.ops:
            return self.guess(op, lambda _: value)
        return self.guess(inputs={op.name: value})

    def guess_with(
        self, changes: Mapping[Op, Callable[[Values], Any]], inputs: Values | None = None
    ) -> Guess:
        return ChangedSite(self, dict(changes), inputs or {})


@dataclass(frozen=True)
class ChangedSite:
    """The site with some operators or inputs replaced."""

    site: FaultSimulator
    changes: dict[Op, Callable[[Values], Any]]
    inputs: Values

    def __call__(self) -> Tensor:
        site = self.site

        def step(op: Op, values: Values) -> Any:
            if op in self.changes:
                return self.changes[op](values)
            return plain_step(site.measurement, op, values)

        values = evaluate(site.measurement, site.subgraph, site.call, step, self.inputs)
        return values[site.subgraph.end.name]

    def joined(self, other: ChangedSite) -> ChangedSite | None:
        """Returns None if both replace the same thing."""
        if self.changes.keys() & other.changes.keys() or self.inputs.keys() & other.inputs.keys():
            return None
        return ChangedSite(self.site, self.changes | other.changes, self.inputs | other.inputs)
