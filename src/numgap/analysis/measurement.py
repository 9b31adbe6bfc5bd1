"""Runs the reference graph on the target's own tensors, wherever the target showed them."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, ReferenceGraph, Role, Values, as_output
from numgap.ir.store import keep
from numgap.ir.trace import Kernel, Trace
from numgap.numerics.float_formats import LOW_PRECISION
from numgap.numerics.metrics import identical
from numgap.numerics.qparams import QParams


class _Unusable(Exception):
    def __init__(self, names: Sequence[str], reason: str) -> None:
        self.names, self.reason = names, reason


class Measurement:
    """Three values for each call and operator.

    `reference` is the float model's. `actual` is the target's where it was observed, and is
    computed from the actual inputs elsewhere. `expected`, for observed operators, is what PyTorch
    makes of the actual inputs.
    """

    def __init__(
        self,
        graph: ReferenceGraph,
        samples: Sequence[Sequence[Any]],
        trace: Trace,
        reference: list[Values] | None = None,
        trusted: Collection[str] | None = None,
    ) -> None:
        """If `trusted` is given, the target's other tensors are not used."""
        self.graph, self.samples, self.trace = graph, samples, trace
        self.reference = reference or graph.run(samples)
        self.unmatched: list[str] = []
        self.notes: list[str] = []
        self.dropped: set[Op] = set()
        """The Q/DQ pairs that the target does not apply."""
        self._kernels, self._has_gradients = dict(trace.kernels), bool(graph.gradients)
        self._is_quick = trusted is not None
        self._ranges: dict[tuple[int, int], tuple[weakref.ref[Tensor], QParams]] = {}
        outputs = [op.name for op in graph.with_role(Role.OUTPUT)]
        self._seen = [
            call.tensors
            | dict(zip(outputs, map(as_output, call.probed_outputs or call.outputs), strict=True))
            for call in trace.calls
        ]
        # A range that the target picks for each consumer is better derived than read.
        self.observed = set(graph.ops).intersection(*self._seen) - trace.range_dims.keys()
        self.observed &= self.observed if trusted is None else set(trusted)
        self._run()

    def discard(self, names: Sequence[str], reason: str) -> None:
        self._forget(names, reason)
        self._run()

    def drop(self, pairs: Iterable[Op]) -> None:
        self.dropped.update(pairs)
        count = len(self.dropped)
        self.notes.append(f"The target leaves out {count} of the quantized model's Q/DQ pairs.")
        self._run()

    def has_other_size(self, call: int, op: Op, result: Any) -> bool:
        """A traced backward pass has the float model's sizes, and can follow no others."""
        if not (self._has_gradients and isinstance(result, Tensor)) or op.role is not Role.CALL:
            return False
        return result.shape != self.reference[call][op.name].shape

    def kernel(self, name: str) -> Kernel | None:
        return self._kernels.get(name)

    def format_of(self, ops: Sequence[Op]) -> torch.dtype | None:
        """Returns these operators' coarsest low-precision format, in the target or the model."""
        kernels = filter(None, (self.kernel(op.name) for op in ops))
        dtypes = {getattr(torch, kernel.precision) for kernel in kernels if kernel.precision}
        names = (name for op in ops for name in (op.name, *op.inputs))
        values = (self.reference[0][name] for name in names if name not in self.round_trips)
        dtypes |= {value.dtype for value in values if isinstance(value, Tensor)} & set(
            LOW_PRECISION
        )
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    @functools.cached_property
    def round_trips(self) -> set[str]:
        """The casts to low precision that are only cast back, whose rounding the model asks for.

        A model that works in that format has such pairs by accident, and they do not count.
        """
        graph, values = self.graph, self.reference[0]

        def is_low_precision(name: str) -> bool:
            return isinstance(values[name], Tensor) and values[name].dtype in LOW_PRECISION

        given = (op.name for op in graph.ops.values() if op.role in (Role.INPUT, Role.CONSTANT))
        own_formats = {values[name].dtype for name in filter(is_low_precision, given)}
        return {
            op.name
            for op in filter(traits.is_cast, graph.ops.values())
            if is_low_precision(op.name) and values[op.name].dtype not in own_formats
            if all(traits.is_cast(u) and not is_low_precision(u.name) for u in graph.users[op.name])
        }

    def operands_of(self, ops: Sequence[Op]) -> str | None:
        """The format to which the target rounds the operands of these operators' products."""
        kernels = filter(None, (self.kernel(op.name) for op in ops))
        return next(filter(None, (kernel.operands for kernel in kernels)), None)

    def assume_format(
        self,
        names: Iterable[str],
        back_end: str,
        *,
        precision: str | None = None,
        operands: str | None = None,
    ) -> None:
        for name in names:
            kernel = self._kernels[name]
            self._kernels[name] = dataclasses.replace(
                kernel, precision=precision, operands=operands
            )
        note = (
            f"The tensors of {back_end} show that it works in {precision or operands}, so it is "
            "allowed that format's rounding."
        )
        self.notes += [note] if note not in self.notes else []

    def qparams(self, op: Op, tensor: Tensor) -> QParams:
        assert op.qdq is not None
        # A dynamic range cannot be taken from an empty tensor.
        tensor = tensor if tensor.numel() or not op.qdq.is_dynamic else tensor.new_ones(1)
        if op.name in self.trace.range_dims:
            # The layers that read one tensor have a pair each, and all get the same ranges.
            key = self.trace.range_dims[op.name], id(tensor)
            if key not in self._ranges or self._ranges[key][0]() is not tensor:
                self._ranges[key] = weakref.ref(tensor), QParams.dynamic(tensor, key[0])
            return self._ranges[key][1]
        return op.qdq.qparams(tensor)

    def round(self, op: Op, tensor: Tensor) -> Tensor:
        """Applies a Q/DQ pair as the graph has it, or with the ranges that the target reports."""
        assert op.qdq is not None
        if op in self.dropped:
            return tensor
        if op.name in self.trace.range_dims:
            qparams = self.qparams(op, tensor)
            return qparams.dequantize(qparams.quantize(tensor))
        if op.is_constant and tensor is self.graph.ops[op.inputs[0]].value:
            if op.name not in self.graph.dequantized:
                self.graph.dequantized[op.name] = keep(op.qdq.apply(tensor))
            return self.graph.dequantized[op.name]
        return op.qdq.apply(tensor)

    def before_and_after(self, op: Op, call: int) -> tuple[Tensor, Tensor]:
        """Returns a Q/DQ pair's input, and what a correct kernel makes of it."""
        after = self.expected if op.name in self.observed else self.actual
        return self.actual[call][op.inputs[0]], after[call][op.name]

    def _forget(self, names: Sequence[str], reason: str) -> None:
        self.observed -= set(names)
        self.unmatched += [f"{name}: {reason}" for name in names]

    def _run(self) -> None:
        while True:
            self.expected: list[Values] = [{} for _ in self.samples]
            self._suspects: list[str] = []
            self.turn: Op | None = None
            """The first operator whose size the target's values change, as a router's can."""
            try:
                self.actual = self.graph.run(self.samples, self._substitute)
                return
            except _Unusable as unusable:
                self._forget(unusable.names, unusable.reason)
            except (RuntimeError, IndexError):
                if not self._suspects:
                    raise
                self._forget(self._suspects[-1:], "PyTorch cannot go on from the target's indices")

    def _misses_sign_of_zero(self, op: Op, result: Tensor, seen: Tensor) -> bool:
        is_read = any(map(traits.reads_sign_of_zero, self.graph.users[op.name]))
        return is_read and not result.signbit().equal(seen.signbit())

    def _substitute(self, call: int, op: Op, result: Any, values: Values) -> Any:
        if self.has_other_size(call, op, result):
            self.turn = self.turn or op
            result = self.reference[call][op.name]
        unrounded = result
        if op.qdq is not None:
            result = self.round(op, unrounded)
        if op.name not in self.observed:
            return result
        seen = self._seen[call][op.name]
        if not isinstance(result, Tensor) or result.is_complex():
            raise _Unusable([op.name], "the reference has no real-valued tensor here")
        self.expected[call][op.name] = result = keep(result)
        if op.role is Role.OUTPUT:
            return seen
        if seen.numel() != result.numel():
            shapes = f"{list(seen.shape)} in the target and {list(result.shape)} in the reference"
            raise _Unusable([op.name], f"its shape is {shapes}")
        seen = seen.reshape(result.shape)
        if op.qdq is not None and not seen.is_floating_point():
            seen = self.qparams(op, unrounded).dequantize(seen.float())
        if seen.is_floating_point() != result.is_floating_point():
            raise _Unusable([op.name], f"it is {seen.dtype} in the target and not {result.dtype}")
        is_alike = seen.dtype == result.dtype and seen.stride() == result.stride()
        # Only a full analysis gains from knowing that the two are the same.
        if is_alike and self._is_quick and result.is_floating_point():
            return seen
        if identical(result, seen) and not self._misses_sign_of_zero(op, result, seen):
            return result
        if not result.is_floating_point():
            self._suspects.append(op.name)
        return seen if is_alike else torch.empty_like(result).copy_(seen)
