"""Checks one result of a custom Function's backward, in float64.

Both the backward's own operators and the forward's derivative run in float64 on the same values,
so what parts them is the formula. What the backward loses to rounding is judged at its sites.
"""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.analysis.derivatives.differences import Slopes, measure_slopes
from numgap.analysis.derivatives.forward_pass import (
    Forward,
    TracedForward,
    is_foreign,
    is_traceable,
    real_forward,
)
from numgap.analysis.derivatives.surrogates import has_jumps, passes_on
from numgap.frontend.backward.functions import CustomCall
from numgap.ir.graph import ReferenceGraph, Role, Values
from numgap.numerics.metrics import all_finite, rms

_SAME = 3e-5
"""Constants of five digits, and guards such as `+ 1e-8`, leave a formula this close."""
# A backward from outside PyTorch ran in its own format, whose rounding cannot be taken out.
_SAME_IN_FLOAT32 = 3e-4
_NUDGE, _NUDGES = 1e-6, 4
_MOST_NOISES, _TOO_NOISY = 5, 0.02


class CheckOutcome(enum.Enum):
    RIGHT = enum.auto()
    WRONG = enum.auto()
    IDLE = enum.auto()
    """No gradient arrived."""
    UNMEASURABLE = enum.auto()
    PASSES_ON = enum.auto()
    JUMPS = enum.auto()


@dataclass(frozen=True)
class Checked:
    outcome: CheckOutcome
    derivative: Tensor | None = None
    """What the backward should have returned."""
    free: Tensor | None = None
    """If the derivative is autograd's: the elements at a kink, where any slope is right."""
    is_partial: bool = False
    """The derivative was measured in a few directions only."""


class BackwardCheck:
    def __init__(
        self,
        graph: ReferenceGraph,
        call: CustomCall,
        position: int,
        values: Values,
        dtypes: dict[str, torch.dtype],
    ) -> None:
        """`graph` and `values` are in float64, and `dtypes` are the formats that were traced."""
        self._graph, self._call, self._values, self._dtypes = graph, call, values, dtypes
        self.name = call.arguments[position].name
        self.given: Tensor = values[call.results[position]]
        pairs = enumerate(zip(call.outputs, call.incoming, strict=False))
        used = [(at, y, g) for at, (y, g) in pairs if y and g and dtypes[y].is_floating_point]
        self._kept, self.incoming_names = [at for at, *_ in used], [g for *_, g in used]
        self._incoming = [values[name] for name in self.incoming_names]
        self.traced = TracedForward.of(graph, call, [y for _, y, _ in used])

    def run(self) -> Checked:
        if any(self._dtypes[name].is_complex for name in (self.name, *self.traced.outputs) if name):
            return Checked(CheckOutcome.UNMEASURABLE)
        if not all(map(all_finite, self._incoming)):
            return Checked(CheckOutcome.UNMEASURABLE)
        if not any(gradient.any() for gradient in self._incoming) and not self.given.any():
            return Checked(CheckOutcome.IDLE)
        is_traced = is_traceable(self._graph, self._call, self._values)
        checked = (is_traced and self._by_autograd()) or self._by_differences()
        if checked.outcome in (CheckOutcome.WRONG, CheckOutcome.UNMEASURABLE):
            # In the trace, a sample no longer depends on the distribution that it came from.
            draws = any(self._graph.ops[name].is_drawn for name in self.traced.inputs)
            is_traced = checked.free is not None and not draws
            outcome = self._purpose(is_traced=is_traced) or checked.outcome
            return Checked(outcome, checked.derivative, checked.free, checked.is_partial)
        return checked

    def _by_autograd(self) -> Checked | None:
        """Returns None where autograd's derivative is not to be trusted."""
        try:
            right = self.traced.derivative(self._values, self.name, self._incoming)
            # A Function may exist because autograd gives NaN there.
            free = ~right.isfinite()
            if self._agrees(right, free) and not free.all():
                return self._by_rest(free)
            free |= self._kinks(right)
        except RuntimeError:
            return None
        if self._agrees(right, free):
            return self._by_rest(free)
        right = self.given.where(free, right)
        return None if self._is_refuted(right) else Checked(CheckOutcome.WRONG, right, free)

    def _by_rest(self, free: Tensor) -> Checked | None:
        """The elements that autograd could judge are right. They must be enough."""
        is_enough = free.double().mean() <= 0.75 and all_finite(self.given)
        return Checked(CheckOutcome.RIGHT) if is_enough and not self._is_doubted() else None

    def _is_doubted(self) -> bool:
        """A forward may take numbers out of PyTorch unseen, and its backward forget them too."""
        value = self._values[self.name]
        slopes = measure_slopes(
            self._forwards[:1], value, self._incoming, self.given, is_quick=True
        )
        if slopes is None or not slopes.slopes.any():
            return False
        size = slopes.size(self.given)
        limit = _MOST_NOISES * slopes.noise + self._bar * size
        return slopes.noise < _SAME_IN_FLOAT32 * size and slopes.miss(self.given) > limit

    def _agrees(self, right: Tensor, free: Tensor) -> bool:
        given, right = (each.masked_fill(free, 0) for each in (self.given, right))
        # A derivative that cancels to nothing is held to the size of the incoming gradient.
        size = max(rms(right), _NUDGE * max(map(rms, self._incoming)))
        return rms(given - right) <= self._bar * size

    @functools.cached_property
    def _bar(self) -> float:
        ops = [self._graph.ops.get(name) for name in self._call.backward]
        if all(op.role is Role.CALL and not is_foreign(op) for op in ops if op):
            return _SAME
        return max(_SAME_IN_FLOAT32, 4 * torch.finfo(self._dtypes[self.name]).eps)

    def _kinks(self, right: Tensor) -> Tensor:
        """Finds the elements whose derivative jumps when the inputs move by a few roundings."""
        random = torch.Generator().manual_seed(0)
        free, size = torch.zeros_like(right, dtype=torch.bool), rms(right.nan_to_num(0, 0, 0))
        floats = {
            name: value
            for name in self.traced.inputs
            if isinstance(value := self._values[name], Tensor) and value.is_floating_point()
            if value.dtype is torch.float64 and not self._graph.ops[name].is_drawn
        }
        for _ in range(_NUDGES):
            noise = {n: torch.randn(t.shape, generator=random) for n, t in floats.items()}
            for sign in (_NUDGE, -_NUDGE):
                moved = {n: t + (t.abs() + 1e-30) * sign * noise[n] for n, t in floats.items()}
                moved = {n: t.where(floats[n].isfinite(), floats[n]) for n, t in moved.items()}
                other = self.traced.derivative(self._values | moved, self.name, self._incoming)
                free |= (other - right).abs() > 0.01 * (right.abs() + size / 10)
        return free

    def _is_refuted(self, right: Tensor) -> bool:
        """Whether the Function itself sides with its backward, so that the trace misses a path."""
        if not all_finite(self.given) or (slopes := self._slopes) is None:
            return False
        return slopes.miss(self.given) + _MOST_NOISES * slopes.noise < slopes.miss(right) / 2

    def _by_differences(self) -> Checked:
        if (slopes := self._slopes) is None:
            return Checked(CheckOutcome.UNMEASURABLE)
        size = slopes.size(self.given)
        limit = _MOST_NOISES * slopes.noise + self._bar * size
        if slopes.miss(self.given) <= limit:
            is_sure = slopes.noise <= _TOO_NOISY * size
            return Checked(CheckOutcome.RIGHT if is_sure else CheckOutcome.UNMEASURABLE)
        if slopes.noise > _TOO_NOISY * 5 * size:
            return Checked(CheckOutcome.UNMEASURABLE)
        for whole in slopes.differences.whole():
            if slopes.miss(whole) <= min(2 * limit, slopes.miss(self.given.nan_to_num()) / 2):
                return Checked(CheckOutcome.WRONG, whole)
        return Checked(CheckOutcome.WRONG, slopes.nearest(self.given), is_partial=True)

    @functools.cached_property
    def _slopes(self) -> Slopes | None:
        return measure_slopes(self._forwards, self._values[self.name], self._incoming, self.given)

    @functools.cached_property
    def _forwards(self) -> list[Forward]:
        formats = (None, self._dtypes)
        return [real_forward(self._call, self._values, f, self.name, self._kept) for f in formats]

    def _purpose(self, *, is_traced: bool) -> CheckOutcome | None:
        value = self._values[self.name]

        def traced(own: Tensor) -> list[Tensor]:
            return self.traced(self._values | {self.name: own})

        forward, step = (traced, 1e-9) if is_traced else (self._forwards[-1], 1e-3)
        value = value if is_traced else value.to(self._dtypes[self.name]).double()
        try:
            if passes_on(forward, value):
                return CheckOutcome.PASSES_ON
            return CheckOutcome.JUMPS if has_jumps(forward, value, step) else None
        except Exception:
            return None  # The user's code refuses other values, which no estimator would.
