"""Replays the float graph with the sources' errors put back, in full, in part or not at all."""

from __future__ import annotations

import copy
import functools
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.analysis.attention_masks import holds_mask
from numgap.analysis.attribute.kinks import switched_inputs, switching_ops
from numgap.analysis.measurement import Measurement
from numgap.analysis.sources import Source
from numgap.ir.graph import Adjust, Op, Ref, Role, Values
from numgap.ir.store import active_store, keep
from numgap.ir.traits import short_name
from numgap.numerics.closeness import MASK
from numgap.numerics.metrics import all_finite, energy, identical, same_elements
from numgap.op_traits import WEIGHTED

ElementMask = Callable[[Tensor, Tensor], Tensor]
"""Takes the correct tensor and the target's, and returns a mask of elements."""

_HUGE, _NEAR_LOWEST = 2.0**16, -65000.0


class _Error:
    """A site's local error. Integers, infinities and NaN cannot be scaled, so they jump."""

    def __init__(self, source: int, before: Tensor, after: Tensor, is_rounding: bool) -> None:
        self.source, self.is_rounding = source, is_rounding
        self.before, self.after = before, after
        is_float = after.is_floating_point()
        delta = after - before if is_float else None
        self._jumps = keep(before != after if delta is None else _jumps(before, after, delta))
        self._is_plain = delta is not None and self._jumps is None and all_finite(delta)
        self._delta: Tensor | None = None
        if delta is not None and active_store().has_room(delta.nbytes):
            self._delta = keep(self._cleaned(delta))
        self.leaves_range = is_float and self._jumps is not None
        self.makes_nonfinite = self.leaves_range and bool(before[self._jumps].isfinite().any())
        self.is_mask = self.leaves_range and bool((before[self._jumps] <= MASK).all())

    @property
    def is_on_disk(self) -> bool:
        return self._is_plain and self._delta is None

    @property
    def delta(self) -> Tensor:
        """Beyond the store's budget, a subtraction costs less than a third tensor on disk."""
        return self._cleaned(self.after - self.before) if self._delta is None else self._delta

    def _cleaned(self, delta: Tensor) -> Tensor:
        if self._jumps is not None:
            delta.masked_fill_(self._jumps, 0)
        return delta if self._is_plain else delta.nan_to_num_(0, 0, 0)

    def add_to(self, value: Tensor, weight: Any, jumping: Container[int] | None = None) -> Tensor:
        if value.shape != self.after.shape:
            return value
        if isinstance(weight, Tensor) and self.after.is_floating_point():
            value = _AddError.apply(value, weight, self)
        elif weight and self.after.is_floating_point():
            value = value.add(self.delta, alpha=weight)
        is_chosen = jumping is not None and self.leaves_range
        if self._jumps is not None and (
            self.source in (jumping or ()) if is_chosen else weight > 0.5
        ):
            # A clamp that brings an infinity back has nothing to do once that is gone.
            applies = self.before.isfinite() | ~value.isfinite()
            value = torch.where(self._jumps & applies, self.after, value)
        return value


class _AddError(torch.autograd.Function):
    """`value + weight * error.delta`, without saving the delta for the backward pass."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor, error: _Error) -> Tensor:
        ctx.error = error
        return value.add(error.delta, alpha=weight.item())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        along = gradient.float().reshape(-1).dot(ctx.error.delta.float().reshape(-1))
        return gradient, along, None


def _jumps(before: Tensor, after: Tensor, delta: Tensor) -> Tensor | None:
    """Returns a mask of the floats that adding `delta` would not reach, or None for none."""
    if after.min() > MASK and all(abs(end) <= _HUGE for end in delta.aminmax()):
        return None
    # The step from a mask's -3e38 to -65504 gives 0, and there float32 is too coarse for the rest.
    is_swamped = delta.abs() > _HUGE * after.abs().clamp(min=1)
    is_lowest = (after <= _NEAR_LOWEST) & (after >= torch.finfo(torch.float16).min)
    jumps = (~delta.isfinite() | is_swamped | is_lowest) & ~same_elements(before, after)
    return jumps if jumps.any() else None


class Replay:
    def __init__(self, measurement: Measurement, sources: Sequence[Source]) -> None:
        self._measurement, self._sources = measurement, sources
        self._errors: dict[tuple[int, str], list[_Error]] = defaultdict(list)
        self._ends = [op.name for op in measurement.graph.with_role(Role.OUTPUT)]
        self.has_gradients = bool(measurement.graph.gradients)
        self.followers: dict[Source, list[Source]] = defaultdict(list)
        """For a source, the sites that only bring its error back from Python."""
        calls = range(len(measurement.samples))
        self.switching = switching_ops(measurement, sources)
        """The backward operators that keep the float model's decisions, each with its source."""
        self._decisions: dict[tuple[int, str], Values] = {}
        for (op, index), call in itertools.product(self.switching.items(), calls):
            actual = measurement.actual[call]
            self._decisions[call, op.name] = decisions = switched_inputs(measurement, op, call)
            after: Any = measurement.expected[call].get(op.name, actual[op.name])
            self._record(index, call, op, keep(op.apply(actual | decisions)), after, False)
        for index, source in enumerate(sources):
            for op in source.qdqs:
                for call in calls[:1] if op.is_constant else calls:
                    self._record(index, call, op, *measurement.before_and_after(op, call), True)
            for op in (check.subgraph.end for check in source.checks):
                for call in calls:
                    before, after = measurement.expected[call], measurement.actual[call]
                    self._record(index, call, op, before[op.name], after[op.name], False)
        self.active = {error.source for errors in self._errors.values() for error in errors}
        """The sources that add any error."""
        far = [error for errors in self._errors.values() for error in errors if error.leaves_range]
        self.abrupt = {error.source for error in far if not error.is_mask}
        """The sources that take floats to infinity, or bring them back from there."""
        self.clamping = self.abrupt - {e.source for e in far if e.makes_nonfinite}
        """The abrupt sources that make no infinity or NaN of their own."""
        self.masks = {error.source for error in far} - self.abrupt
        """The sources whose only jumps are in an attention mask's values."""

    def ending_at(self, name: str) -> Replay:
        """The same replay, whose only output is this operator's result."""
        other = copy.copy(self)
        other._ends = [name]
        return other

    def switched(self, source: int) -> tuple[Op, float] | None:
        """Returns the operator at a kink that makes most of a source's error, if one does, and the
        fraction of its values that go another way.
        """
        if source not in self.switching.values():
            return None
        errors = ((name, e) for (_, name), own in self._errors.items() for e in own)
        own = [(n, e) for n, e in errors if e.source == source and e.after.is_floating_point()]
        name, error = max(own, key=lambda pair: energy(pair[1].delta), default=("", None))
        op = self._measurement.graph.ops.get(name)
        if op is None or error is None or op not in self.switching:
            return None
        is_far = ~torch.isclose(error.before, error.after, rtol=0.1, atol=0)
        return (op, is_far.double().mean().item()) if is_far.any() else None

    def batches(self) -> Iterator[range]:
        """Yields groups of calls that do not depend on each other."""
        count = len(self._measurement.samples)
        size = count if self._measurement.graph.with_role(Role.STATE_WRITE) else 1
        return (range(start, start + size) for start in range(0, count, size))

    def scaled(
        self,
        weights: Sequence[Any],
        calls: range | None = None,
        jumping: Container[int] | None = None,
    ) -> list[Tensor]:
        """The outputs with each source's error times its weight. All ones give the target's.

        If `jumping` is given, only those sources' floats leave their range, whatever the weights.
        """
        return self._outputs(self._adding_errors(weights, jumping), calls)

    def alone(self, source: int, pinned: Op | None = None) -> list[Tensor]:
        """The outputs with one source's error. The operator `pinned` keeps its float result."""

        def adjust(call: int, op: Op, value: Any, _: Values) -> Any:
            if op is pinned:
                return self._measurement.reference[call][op.name]
            for error in self._errors_at(call, op):
                value = error.add_to(value, 1) if error.source == source else value
            return value

        return self._outputs(adjust, None)

    def afresh(self, weights: Sequence[Any], calls: range | None = None) -> list[Tensor]:
        """As `scaled`, but a Q/DQ pair rounds the tensor that it gets here, not the target's."""
        rounding = {op: index for index, own in enumerate(self._sources) for op in own.qdqs}
        add_errors = self._adding_errors(weights)

        def adjust(call: int, op: Op, value: Any, values: Values) -> Any:
            if op in rounding and not op.is_constant:
                weight = weights[rounding[op]]
                if isinstance(weight, Tensor) or weight:
                    exact = value.detach()
                    delta = (self._measurement.round(op, exact) - exact).nan_to_num_(0, 0, 0)
                    return value + weight * delta
                return value
            return add_errors(call, op, value, values)

        return self._outputs(adjust, calls)

    def mending(self, source: int, where: ElementMask) -> list[Tensor]:
        """The target's outputs, without one source's error in some elements."""

        def adjust(call: int, op: Op, value: Any, _: Values) -> Any:
            for error in self._errors_at(call, op):
                wrong = error.add_to(value, 1)
                is_mended = error.source == source and value.shape == error.before.shape
                value = value.where(where(error.before, error.after), wrong) if is_mended else wrong
            return value

        return self._outputs(adjust, None)

    def without(self, undone: Collection[Source]) -> list[Tensor]:
        """Returns the outputs with some sources undone, and each later tensor rounded afresh."""
        measurement = self._measurement
        undone = {*undone, *(later for own in undone for later in self.followers.get(own, ()))}
        exact = {op for source in undone for op in source.qdqs}

        def adjust(call: int, op: Op, value: Any, _: Values) -> Any:
            if op.is_weight_qdq and op not in exact:
                return measurement.actual[0][op.name]
            if op.qdq is not None and op not in exact:
                value = measurement.round(op, value)
            for error in self._errors_at(call, op):
                source = self._sources[error.source]
                # A tie that fell the other way means nothing once the tensor is rounded afresh.
                is_stale = error.is_rounding or (op.qdq is not None and not source.is_fault)
                if not is_stale and source not in undone:
                    value = error.add_to(value, 1)
            return value

        return self._outputs(adjust, None)

    def _adding_errors(
        self, weights: Sequence[Any], jumping: Container[int] | None = None
    ) -> Adjust:
        blended = self._blended if any(isinstance(w, Tensor) for w in weights) else {}

        def adjust(call: int, op: Op, value: Any, values: Values) -> Any:
            for name in blended.keys() & op.inputs:
                rounded = op.apply(ChainMap({name: blended[name].after}, values))
                value = value.lerp(rounded, weights[blended[name].source])
            for error in () if op.name in blended else self._errors_at(call, op):
                value = error.add_to(value, weights[error.source], jumping)
            return value

        return adjust

    @functools.cached_property
    def _blended(self) -> dict[str, _Error]:
        """The quantized weights whose error a gradient pass adds to their layers' results instead.

        A layer is linear in its weight, so its results for the two ends can be blended. That takes
        one more product, but no blended weight and no gradient of its size.
        """
        graph = self._measurement.graph
        matrices = {
            op.name: errors[0]
            for op in graph.with_role(Role.QDQ)
            if op.is_constant and len(errors := self._errors_at(0, op)) == 1
            if errors[0].is_on_disk and errors[0].after.dim() > 1
            if errors[0].after.dtype is torch.float32
            if errors[0].before is graph.ops[op.inputs[0]].value
        }

        def is_linear(layer: Op) -> bool:
            read = [arg for arg in layer.args if isinstance(arg, Ref) and arg.name in matrices]
            return short_name(layer) in WEIGHTED and len(read) == 1 and not layer.is_constant

        return {n: error for n, error in matrices.items() if all(map(is_linear, graph.users[n]))}

    def _record(
        self, source: int, call: int, op: Op, before: Tensor, after: Tensor, is_rounding: bool
    ) -> None:
        if before.shape == after.shape and not identical(before, after):
            error = _Error(source, before, after.to(before.dtype), is_rounding)
            error.is_mask = error.is_mask and holds_mask(self._measurement, op)
            self._errors[call, op.name].append(error)

    def _errors_at(self, call: int, op: Op) -> list[_Error]:
        return self._errors.get((0 if op.is_weight_qdq else call, op.name), [])

    def _outputs(self, adjust: Adjust, calls: range | None) -> list[Tensor]:
        graph, samples = self._measurement.graph, self._measurement.samples
        outputs = []
        for batch in self.batches() if calls is None else [calls]:

            def shifted(call: int, op: Op, value: Any, live: Values, batch: range = batch) -> Any:
                if decisions := self._decisions.get((batch[call], op.name)):
                    value = op.apply(ChainMap(decisions, live))
                if self._measurement.has_other_size(batch[call], op, value):
                    value = self._measurement.reference[batch[call]][op.name]
                return adjust(batch[call], op, value, live)

            for values in graph.run([samples[call] for call in batch], shifted, only=self._ends):
                outputs += [values[name] for name in self._ends]
        return outputs
