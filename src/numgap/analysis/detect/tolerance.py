"""Estimates what a correct kernel may lose on a subgraph, and says whether the target lost more.

The subgraph runs in float64, once as it is and once with errors of the size that rounding causes.
The distance between those runs and the plain one is the noise. It grows where the subgraph cancels
or amplifies, as a real kernel's error does.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.analysis.attention_masks import holds_mask
from numgap.analysis.detect.conditioning import approximation_units, cancellation, summed_terms
from numgap.analysis.detect.low_precision import beyond_range, first_excess, own_overflow
from numgap.analysis.detect.weight_noise import compression_error, operand_error, tie_error
from numgap.analysis.measurement import Measurement
from numgap.analysis.subgraphs import Subgraph, evaluate
from numgap.ir import traits
from numgap.ir.graph import Op, Role, Values
from numgap.numerics.closeness import MASK, bands
from numgap.numerics.metrics import all_finite, chunks, difference, identical, rms, same_elements

FAULT_FACTOR = 16
"""An error this many times the noise is a fault."""
# Without low-precision formats and roundings, the noise is better known.
_PLAIN_FAULT_FACTOR = 8
# So it is where only each operator's result is rounded, and the noise has the largest such error.
_STEPWISE_FAULT_FACTOR, _STEPWISE_PEAK_MARGIN = 2, 6
# A bound that is not an estimate, such as half a step, needs a margin of only two.
_KNOWN_BOUND = 2 / FAULT_FACTOR
_CONFIRMING_DRAWS, _CLEARLY_RIGHT = 16, 0.3
_SMALLEST_KEPT = 1e-30
_NEAREST = 1
# An operand that is rounded the other way moves a few results by much more than the rest.
_PEAK_MARGIN, _ROUNDED_PEAK_MARGIN = 3, 16
# What an integer kernel may lose beyond the half step of exact rounding, in steps.
_RMS_STEPS, _PEAK_STEPS = 0.2, 1.0


@dataclass(frozen=True)
class Judgement:
    floor: float
    excess: float
    """The error as a multiple of the most that a correct kernel may lose."""
    is_beyond_range: bool = False
    """Elements that the kernel's format cannot hold had to be left out of `excess`."""
    is_excused: bool = False

    @property
    def is_fault(self) -> bool:
        return self.excess > 1 and not self.is_excused


def judge(measurement: Measurement, subgraph: Subgraph, call: int) -> Judgement:
    seen = measurement.actual[call][subgraph.end.name]
    # Two implementations share most kernels, and the same bits need no estimate of the noise.
    is_plain = seen.dtype is torch.float32 and not measurement.format_of(subgraph.ops)
    if measurement.trace.counterparts and is_plain:
        own = evaluate(measurement, subgraph, call)[subgraph.end.name]
        if identical(own, seen):
            return Judgement(rms(seen.nan_to_num(0, 0, 0)) * torch.finfo(seen.dtype).eps, 0.0)
    # float64 is slow, and is needed only where the answer is close.
    for is_rough in (False,) if subgraph.end.qdq else (True, False):
        tolerance = Tolerance(measurement, subgraph, call, draws=1, is_rough=is_rough)
        excess = tolerance.excess(tolerance.expected, seen)
        if excess <= _CLEARLY_RIGHT:
            break
    # One draw can come out small by chance, where few elements count, and it looks at no ties.
    has_few = seen.numel() < 256 or not (seen.is_floating_point() and seen.all())
    has_integer_weights = any(measurement.graph.ops[name].is_weight_qdq for name in subgraph.inputs)
    has_few |= _has_hidden_kink(subgraph)
    if excess > 1 and (excess < 4 or has_few or has_integer_weights or tolerance.is_peak_only):
        tolerance = Tolerance(measurement, subgraph, call)
        excess = tolerance.excess(tolerance.expected, seen)
    dtype = measurement.format_of(subgraph.ops)
    if excess > 1 and dtype is not None and seen.shape == tolerance.expected.shape:
        # A fused kernel may never store what overflows in the model's own low-precision format.
        if own_overflow(measurement, subgraph, call):
            return Judgement(tolerance.floor, 0.0)
        beyond = beyond_range(measurement, subgraph, call, dtype)
        if measurement.trace.counterparts and _only_masks(measurement, subgraph, call, dtype):
            # A port that lacks the mask must not pass for one in which the mask overflowed.
            beyond &= ~seen.isfinite() | (seen <= MASK)
        if beyond.any():
            rest = tolerance.excess(tolerance.expected, tolerance.expected.where(beyond, seen))
            return Judgement(tolerance.floor, rest, is_beyond_range=True)
    kernel = measurement.kernel(subgraph.end.name)
    if 1 < excess < math.inf and kernel and kernel.leeway:
        expected = tolerance.within_range(tolerance.expected)
        excess = 1.0 if rms(difference(expected, seen)) < kernel.leeway * rms(expected) else excess
    return Judgement(tolerance.floor, excess)


def _only_masks(
    measurement: Measurement, subgraph: Subgraph, call: int, dtype: torch.dtype
) -> bool:
    excess = first_excess(measurement, subgraph, call, dtype)
    return excess is not None and not excess.is_square and holds_mask(measurement, excess.op)


class Tolerance:
    def __init__(
        self,
        measurement: Measurement,
        subgraph: Subgraph,
        call: int,
        draws: int = _CONFIRMING_DRAWS,
        *,
        is_rough: bool = False,
    ) -> None:
        """A rough tolerance skips the float64 runs, and allows up to twice as much."""
        self._is_rough = is_rough
        self._measurement, self._subgraph, self._call = measurement, subgraph, call
        self._native = evaluate(measurement, subgraph, call)
        self._format = measurement.format_of(subgraph.ops)
        # Hardware may flush all that lies below a low-precision format's smallest normal number.
        self._flushed = torch.finfo(self._format).tiny / FAULT_FACTOR if self._format else 0.0
        # Against a low-precision format, float32 serves as well as float64.
        dtypes = {value.dtype for value in self._native.values() if _is_float(value)}
        self._is_wide_enough = self._format is not None and dtypes <= {torch.float32}
        has_roundings = _has_roundings(measurement, subgraph)
        self._peak_margin = _ROUNDED_PEAK_MARGIN if has_roundings else _PEAK_MARGIN
        self._is_plain = self._format is None and not has_roundings
        self._factor = _PLAIN_FAULT_FACTOR if self._is_plain else FAULT_FACTOR
        kernel = measurement.kernel(subgraph.end.name)
        self._steps = kernel.steps if kernel else 1.0
        skipped = subgraph.inputs if kernel and kernel.reads_unrounded else ()
        pairs = (op for op in map(measurement.graph.ops.__getitem__, skipped) if op.qdq)
        self._skipped = {op.name: measurement.qparams(op, self._native[op.name]) for op in pairs}
        """The roundings of its inputs that the kernel may not have had."""
        self._sums_widely = bool(self._format and kernel and kernel.sums_widely)
        # A norm's backward sums the gradients of its weights in their own format.
        self._sums_widely &= not any(
            traits.short_name(op).endswith("_norm_backward") for op in subgraph.ops
        )
        if self._sums_widely and not has_roundings:
            self._factor, self._peak_margin = _STEPWISE_FAULT_FACTOR, _STEPWISE_PEAK_MARGIN
        # Where a step or a rounding can fall the other way, single elements may be far off.
        self._is_smooth = not _has_hidden_kink(subgraph) and not any(
            op.qdq or traits.has_steps(op) or traits.chooses(op) or _samples_nearest(op)
            for op in subgraph.ops
        )
        self.is_peak_only = False
        """The last result that was judged was within tolerance on average."""
        self._random = torch.Generator().manual_seed(0)
        self.expected: Tensor = self._native[subgraph.end.name]
        self._qparams = (
            measurement.qparams(subgraph.end, self.expected) if subgraph.end.qdq else None
        )
        self._noise = self._estimate(draws).nan_to_num_(0, 0, 0)
        self.floor = rms(self._noise) if self._qparams is None else rms(self._qparams.scale)
        # An earlier site is to blame for a NaN that the float model does not have.
        reference = measurement.reference[call]
        self._is_tainted = any(
            _is_tainted(self._native[name], reference[name])
            for name in subgraph.inputs
            if not measurement.graph.ops[name].is_constant
        )

    def within_range(self, expected: Tensor) -> Tensor:
        return expected if self._qparams is None else self._qparams.clip(expected)

    def excess(self, expected: Tensor, seen: Tensor) -> float:
        if expected.shape != seen.shape or seen.shape != self._noise.shape:
            return math.inf
        if seen.numel() == 0 or identical(expected, seen):
            return 0.0
        if self._qparams is not None:
            # Symmetric ranges leave out the lowest integer, which hardware uses all the same.
            seen = self._qparams.clip(seen) if self._qparams.qmin == -127 else seen
            expected = self.within_range(expected)
        error = difference(expected, seen).abs_()
        if not all_finite(error):
            # An integer has no NaN, so any value may stand for one.
            ignored = expected.isnan() if self._qparams is not None else ~error.isfinite()
            if not self._is_tainted and (self._qparams is None or not all_finite(seen)):
                return math.inf
            error = error.masked_fill(ignored, 0).nan_to_num(0, 0, 0)
        if self._qparams is not None:
            if self._skipped:
                error = error.masked_fill(self._unknown_inputs(error), 0)
            step = self._qparams.scale.double()
            steps, noise = (error / step - 0.5).clamp(min=0), self._noise / step
            return max(
                rms(steps) / (self._steps * _RMS_STEPS + FAULT_FACTOR * rms(noise)),
                steps.max().item()
                / (self._steps * _PEAK_STEPS + FAULT_FACTOR * noise.max().item()),
            )
        # The noise of a mask's huge values would hide any fault in the rest.
        parts = bands(expected)
        # So would that of ordinary values hide a lost epsilon, which float32 must keep.
        if expected.is_floating_point() and self._is_plain and not seen.all():
            parts.append((seen == 0) & (expected.abs() > _SMALLEST_KEPT))
        pairs = [(error, self._noise)]
        if len(parts) > 1:
            pairs = [(_selected(error, part), _selected(self._noise, part)) for part in parts]
        ratios = list(itertools.starmap(_ratio, pairs))
        # An average would let a few wrong elements pass among many right ones.
        peaks = [_peak_ratio(*pair) / self._peak_margin for pair in pairs if self._is_smooth]
        self.is_peak_only = max(ratios) <= self._factor
        return max(*ratios, *peaks, 0.0) / self._factor

    def _unknown_inputs(self, like: Tensor) -> Tensor:
        """Marks where a kernel that reads past the clipping may have had any larger input."""
        unknown = torch.zeros_like(like, dtype=torch.bool)
        for name, qparams in self._skipped.items():
            if (given := self._native[name]).shape == like.shape:
                for moved in (given - qparams.scale / 2, given + qparams.scale / 2):
                    unknown |= qparams.clip(moved) != moved
        return unknown

    def _estimate(self, draws: int) -> Tensor:
        expected = self.expected
        noise = torch.zeros(expected.shape, dtype=torch.float64)
        if expected.is_floating_point():
            smallest = torch.finfo(expected.dtype).tiny + self._flushed
            noise.copy_(expected).abs_().mul_(self._unit(expected)).add_(smallest)
        if (weights := self._weight_noise(draws)).any():
            noise.hypot_(weights)
        for qparams in self._skipped.values():
            noise.hypot_(qparams.scale.max().double() * _KNOWN_BOUND / 2)
        ops = self._subgraph.ops
        is_exact = all(traits.is_exact(op) and not self._is_noisy(op) for op in ops)
        if is_exact and not any(op.qdq for op in ops[:-1]):
            return noise
        # Some operators have no float64 kernel.
        for widen in (False,) if self._is_wide_enough or self._is_rough else (True, False):
            try:
                inputs = {
                    name: _widened(self._native[name], widen) for name in self._subgraph.inputs
                }
                exact = self._run(inputs, widen, noisy=False) if widen else expected
                if widen:
                    _add_noise(noise, exact, expected, 1)
                for _ in range(draws):
                    _add_noise(noise, exact, self._run(inputs, widen, noisy=True), draws)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                continue
            break
        return noise

    def _run(self, inputs: Values, widen: bool, *, noisy: bool) -> Tensor:
        def step(op: Op, values: Values) -> Any:
            if op.qdq is not None:
                return self._unobserved_qdq(op, widen, noisy)
            if not noisy or not self._is_noisy(op):
                return _widened(op.apply(values), widen)
            return self._noisy_call(op, values, widen)

        return evaluate(self._measurement, self._subgraph, self._call, step, inputs)[
            self._subgraph.end.name
        ]

    def _is_noisy(self, op: Op) -> bool:
        if op.role is Role.CALL and traits.has_steps(op):
            # A low-precision format moves the steps themselves, by rounding thresholds and inputs.
            return self._format is not None
        return not traits.is_exact(op)

    def _weight_noise(self, draws: int) -> Tensor:
        place = (self._measurement, self._subgraph, self._call)
        compressed = 2 * compression_error(*place, self._signs).hypot(operand_error(*place))
        return _KNOWN_BOUND * (compressed.hypot(tie_error(*place)) if draws > 1 else compressed)

    def _unobserved_qdq(self, op: Op, widen: bool, noisy: bool) -> Tensor:
        """The target may round ties the other way, pick another range or not round at all."""
        rounded = _widened(self._native[op.name], widen)
        if not noisy:
            return rounded
        step = self._measurement.qparams(op, self._native[op.inputs[0]]).scale
        beside = (*op.inputs, *(each.name for each in self._subgraph.calls))
        kernels = map(self._measurement.kernel, beside)
        if any(kernel and (kernel.is_portable or kernel.drops_pairs) for kernel in kernels):
            # A back end may drop the pairs around what it leaves out, and with them the clipping.
            rounded = rounded + (self._native[op.inputs[0]] - rounded) * _KNOWN_BOUND
        return rounded + self._signs(rounded) * step * (self._steps * _KNOWN_BOUND / math.sqrt(12))

    def _noisy_call(self, op: Op, values: Values, widen: bool) -> Any:
        tensors = {n: values[n] for n in op.inputs if _is_float(values[n])}
        if not tensors:
            return _widened(op.apply(values), widen)
        ops = self._measurement.graph.ops
        # In the operands' own format, anything less than two units would be rounded away.
        unit = max(self._unit(self._native[name]) for name in tensors)
        unit *= 1 if widen or self._is_wide_enough else 2
        terms = summed_terms(op, list(tensors.values()), self._native[op.name])
        terms = 1 if self._sums_widely else terms
        shaken = {
            name: self._shake(tensor, unit * _random_walk(terms), self._flushed_from(name))
            for name, tensor in tensors.items()
            if not (ops[name].is_constant and tensor.dim() > 1 and len(tensors) > 1)
        }
        if traits.samples_grid(op) and (qparams := op.inputs[-1]) in shaken:
            # The kernel adds 1 to each coordinate, which rounds a small one by as much as 1.
            shaken[qparams] = self._shake(shaken[qparams], 0.0, unit)
        if (kink := traits.kink_input(op)) in tensors:
            # The target decided by the same tensor, or by one that has the noise already. A zero
            # that a ReLU has made is exact.
            is_zero = (self._native[kink] == 0) & (tensors[kink].abs() < 4 * self._flushed + 1e-30)
            shaken[kink] = tensors[kink].masked_fill(is_zero, 0)
        if traits.reads_sign_of_zero(op):
            shaken = {
                name: t.where(tensors[name] != 0, tensors[name]) for name, t in shaken.items()
            }
        if bias_step := self._bias_step(op):
            for name in (n for n in shaken if ops[n].role is Role.CONSTANT):
                shaken[name] = shaken[name] + self._signs(shaken[name]) * bias_step * _KNOWN_BOUND
        scale = (
            unit * self._sum_units(terms) * (1 if self._sums_widely else cancellation(op, values))
        )
        absolute: Tensor | float = self._flushed
        if traits.is_approximated(op) and not self._sums_widely:
            absolute += unit * approximation_units(op, values, unit, self._sum_units)
        result = _widened(op.apply(values | shaken), widen)
        return pytree.tree_map_only(Tensor, lambda t: self._shake(t, scale, absolute), result)

    def _sum_units(self, terms: float) -> float:
        # Adding many terms of one sign in turn loses in proportion to their number.
        return max(_random_walk(terms), terms / (4 * self._factor))

    def _flushed_from(self, name: str) -> float:
        """An observed input is in the kernel's format already."""
        kernel = self._measurement.kernel(name) if name in self._measurement.observed else None
        return 0.0 if kernel and kernel.precision else self._flushed

    def _bias_step(self, op: Op) -> float:
        """Integer kernels round the bias to the product of the input's and the weight's step."""
        graph, actual = self._measurement.graph, self._measurement.actual[self._call]
        rounded = [graph.ops[name] for name in op.inputs if graph.ops[name].qdq]
        if len(rounded) != 2 or any(r.qdq and r.qdq.is_dynamic for r in rounded):
            return 0.0
        all_qparams = [self._measurement.qparams(r, actual[r.inputs[0]]) for r in rounded]
        return math.prod(qparams.scale.max().item() for qparams in all_qparams) / 2

    def _shake(self, tensor: Tensor, relative: float, absolute: Tensor | float = 0.0) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        # The smallest absolute part breaks ties between zeros.
        size = tensor.abs().nan_to_num_(0, 0, 0).mul_(relative).add_(absolute + 1e-45)
        return size.mul_(self._signs(tensor)).add_(tensor)

    def _signs(self, like: Tensor) -> Tensor:
        bits = torch.randint(2, like.shape, generator=self._random, dtype=torch.int8)
        return bits.mul_(2).sub_(1).to(like.dtype)

    def _unit(self, tensor: Tensor) -> float:
        inner = self._format or tensor.dtype
        # Exporters keep a float64 model's Python numbers in float32.
        return max(torch.finfo(dtype).eps for dtype in (tensor.dtype, inner, torch.float32)) / 2


def _has_hidden_kink(subgraph: Subgraph) -> bool:
    """Whether a gradient's way is decided by a tensor that was computed, and not observed."""
    kinks = filter(None, map(traits.kink_input, subgraph.ops))
    return any(kinks) and any(not (op.is_backward or traits.is_exact(op)) for op in subgraph.ops)


def _samples_nearest(op: Op) -> bool:
    return traits.samples_grid(op) and op.named_arguments()["interpolation_mode"] == _NEAREST


def _random_walk(terms: float) -> float:
    return max(1, 0.3 * math.sqrt(terms))


def _has_roundings(measurement: Measurement, subgraph: Subgraph) -> bool:
    operands = (measurement.graph.ops[name] for name in subgraph.inputs)
    kernels = filter(None, (measurement.kernel(op.name) for op in subgraph.ops))
    return any(op.qdq for op in (*subgraph.ops, *operands)) or any(
        k.weight_error or k.operands for k in kernels
    )


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _widened(value: Any, widen: bool) -> Any:
    if isinstance(value, tuple | list):
        return [_widened(item, widen) for item in value]
    return value.double() if widen and _is_float(value) else value


def _is_tainted(actual: Any, reference: Any) -> bool:
    if not _is_float(actual) or all_finite(actual):
        return False
    if actual.shape != reference.shape:
        return True
    return bool((~actual.isfinite() & ~same_elements(actual, reference)).any())


def _add_noise(noise: Tensor, exact: Tensor, other: Tensor, draws: int) -> None:
    """Adds the difference of two runs in place, as one of `draws` independent errors."""
    if not noise.shape == exact.shape == other.shape:
        raise ValueError("the runs give other shapes")
    for part, first, second in zip(*map(chunks, (noise, exact, other)), strict=True):
        part.hypot_(difference(first, second).div_(math.sqrt(draws)))


def _selected(tensor: Tensor, mask: Tensor) -> Tensor:
    """A mask of many dimensions would make an index for each of them."""
    return torch.cat([part[own] for part, own in zip(chunks(tensor), chunks(mask), strict=True)])


def _ratio(error: Tensor, noise: Tensor) -> float:
    floor = rms(noise)
    return rms(error) / floor if floor else math.inf if error.any() else 0.0


def _peak_ratio(error: Tensor, noise: Tensor) -> float:
    floor = rms(noise)
    parts = zip(chunks(error), chunks(noise), strict=True) if floor else ()
    return max(((own / limit.clamp(min=floor)).max().item() for own, limit in parts), default=0.0)
