"""Finds the cause of a fault by trying mistakes that runtimes make until one gives its tensor."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from numgap.analysis import op_kinds
from numgap.analysis.checks import Check
from numgap.analysis.explanation import Explanation
from numgap.analysis.measurement import Measurement
from numgap.analysis.noise import Allowance
from numgap.analysis.saturation import can_saturate, saturated
from numgap.analysis.spans import evaluate, plain_step
from numgap.graph.reference import Op, Role, Values
from numgap.numerics.metrics import difference, rms

_Guess = Callable[[], Tensor]
_MOST_OPERATORS_TRIED = 12


def explain_fault(measurement: Measurement, check: Check) -> Explanation:
    return _Inquiry(measurement, check).explain()


class _Inquiry:
    def __init__(self, measurement: Measurement, check: Check) -> None:
        self.measurement, self.span = measurement, check.span
        self.call = check.faulty_calls[0]
        self.allowance = Allowance(measurement, self.span, self.call)
        self.seen = measurement.actual[self.call][self.span.end.name]
        self.kernel = measurement.kernel(self.span.end.name)
        self.subject = self.kernel.name if self.kernel else "The target"
        self.computing = [op for op in self.span.ops if op_kinds.computes(op)]

    def explain(self) -> Explanation:
        expected = self.measurement.expected[self.call][self.span.end.name]
        evidence: dict[str, float] = {"first_sample": self.call}
        if expected.shape != self.seen.shape:
            text = f"The result has the shape {list(self.seen.shape)}, not {list(expected.shape)}."
            return Explanation("unknown", text, evidence)
        evidence["rms_error"] = rms(difference(expected, self.seen))
        evidence["noise_floor"] = self.allowance.floor
        guesses = (self._stale_state(), self._skipped(), self._ignored(), self._misplaced())
        for explanation, guess in itertools.chain(*guesses, self._saturated()):
            if self._reproduces(guess):
                return dataclasses.replace(explanation, evidence=evidence, reproduced=True)
        fallback = self._unreproduced()
        return Explanation(fallback.cause, fallback.text, evidence, fallback.culprit)

    def _reproduces(self, guess: _Guess) -> bool:
        try:
            return self.allowance.excess(guess(), self.seen) <= 1
        except (RuntimeError, IndexError, TypeError, ValueError):
            return False

    def _unreproduced(self) -> Explanation:
        end = self.span.end
        if end.role is Role.STATE_READ and self.call == 0:
            text = f"The buffer {end.attribute} does not start with the model's values."
            return Explanation("state", text)
        if end.role is Role.STATE_READ:
            return Explanation("state", f"The buffer {end.attribute} changes between two calls.")
        writes = [
            op
            for op in (end, *self.measurement.graph.users[end.name])
            if op.role is Role.STATE_WRITE
        ]
        if writes and all(map(op_kinds.is_exact, self.span.ops)):
            return Explanation("state", f"{_stored(writes[0])} does not get what is written.")
        if write := self._unseen_write():
            text = (
                f"The result is right at first and wrong on sample {self.call}, so the buffer "
                f"{write.attribute}, which was not observed, may not hold what is written here."
            )
            return Explanation("state", text, culprit=write)
        if (self.allowance.expected.isnan() & ~self.seen.isnan()).any():
            return Explanation("kernel", f"{self.subject} gives numbers where PyTorch gives NaN.")
        names = " + ".join(op_kinds.short_name(op) for op in self.computing)
        if self.kernel is not None:
            if self.kernel.fused and len(self.computing) > 1:
                text = f"{self.subject} fuses {names}, and its result is not theirs."
                return Explanation("fusion", text)
            is_alone = len(self.computing) == 1 and not (
                self.kernel.opaque and any(map(op_kinds.reorders, self.span.calls))
            )
            if is_alone or len(self.span.calls) == 1:
                name = names or op_kinds.short_name(self.span.calls[0])
                text = f"{self.subject} does not compute the {name} of the inputs that it got."
                if any(_is_weight(self.measurement, name) for name in self.span.inputs):
                    text += " Its weights were not observed, so lowering may have changed them."
                return Explanation("kernel", text)
        return Explanation("unknown", "The result is wrong, and no known mistake reproduces it.")

    def _unseen_write(self) -> Op | None:
        graph, observed = self.measurement.graph, self.measurement.observed
        unseen = (graph.ops[name] for name in self.span.inputs if name not in observed)
        read = {op.attribute for op in unseen if op.role is Role.STATE_READ and self.call}
        return next((op for op in graph.with_role(Role.STATE_WRITE) if op.attribute in read), None)

    def _stale_state(self) -> Iterator[tuple[Explanation, _Guess]]:
        graph, actual = self.measurement.graph, self.measurement.actual[self.call]
        written = {op.attribute: actual[op.name] for op in graph.with_role(Role.STATE_WRITE)}
        for op in graph.with_role(Role.STATE_READ):
            if op.name in self.span.inputs and op.name not in self.measurement.observed:
                text = f"The buffer {op.attribute} starts each call with its first content again."
                yield Explanation("state", text), self._with(inputs={op.name: op.value})
            readers = {op.name} | {
                user.name for user in graph.users[op.name] if op_kinds.only_rearranges(user)
            }
            inputs = {
                name: written[op.attribute].reshape(actual[name].shape)
                for name in readers.intersection(self.span.inputs)
                if actual[name].numel() == written[op.attribute].numel()
            }
            if inputs and op.attribute != self.span.end.attribute:
                text = f"The buffer {op.attribute} is read after this call has overwritten it."
                yield Explanation("state", text), self._with(inputs=inputs)

    def _skipped(self) -> Iterator[tuple[Explanation, _Guess]]:
        for op in self.computing[-_MOST_OPERATORS_TRIED:]:
            name = op_kinds.short_name(op)
            returns_many = len(getattr(getattr(op.function, "_schema", None), "returns", "1")) > 1

            def skip(values: Values, op: Op = op, many: bool = returns_many) -> Any:
                return [values[op.inputs[0]]] if many else values[op.inputs[0]]

            if self.kernel and self.kernel.fused:
                text = f"{self.subject} fuses several operators and loses the {name}."
                yield Explanation("fusion", text, culprit=op), self._with(op, skip)
            else:
                text = f"{self.subject} gives what leaving out the {name} gives."
                yield Explanation("kernel", text, culprit=op), self._with(op, skip)

    def _ignored(self) -> Iterator[tuple[Explanation, _Guess]]:
        for op in self.computing[-_MOST_OPERATORS_TRIED:]:
            given = op.named_arguments()
            defaults = {
                p.name: p.default_value
                for p in op.parameters
                if p.has_default_value() and given.get(p.name, p.default_value) != p.default_value
            }
            for size in range(1, min(len(defaults), 3) + 1):
                for chosen in itertools.combinations(defaults, size):
                    reset = given | {name: defaults[name] for name in chosen}
                    changed = dataclasses.replace(op, args=(), kwargs=reset)
                    listed = " and ".join(_argument(name, given[name]) for name in chosen)
                    text = f"{self.subject} ignores {op_kinds.short_name(op)}'s {listed}."
                    yield Explanation("kernel", text, culprit=op), self._with(op, changed.apply)

    def _misplaced(self) -> Iterator[tuple[Explanation, _Guess]]:
        actual, expected = self.measurement.actual[self.call], self.allowance.expected
        for op in filter(op_kinds.reorders, self.span.calls):
            text = f"{self.subject} only reshapes where the model has a {op_kinds.short_name(op)}."

            def reshape(values: Values, op: Op = op) -> Tensor:
                return values[op.inputs[0]].reshape(actual[op.name].shape)

            yield Explanation("layout", text, culprit=op), self._with(op, reshape)
        strided = {n: _as_stored(actual[n]) for n in self.span.inputs if _is_permuted(actual[n])}
        text = f"{self.subject} takes a tensor in another memory order as if it were contiguous."
        in_order = Explanation("layout", text)
        if strided:
            yield in_order, self._with(inputs=strided)
            yield in_order, lambda: _stored_like(self._with(inputs=strided)(), expected)
        if _is_permuted(expected):
            yield in_order, lambda: _as_stored(expected)
            yield in_order, lambda: _stored_like(expected, expected)
        elif expected.dim() == 4:
            other = expected.contiguous(memory_format=torch.channels_last)
            text = f"{self.subject} mixes up the channels-last and the contiguous memory order."
            yield Explanation("layout", text), lambda: _as_stored(other)
            yield Explanation("layout", text), lambda: _stored_like(expected, other)
        # With few distinct values, as after rounding, two tensors sort alike by chance.
        if expected.is_floating_point() and self.span.end.rounding is None and expected.numel() > 3:
            text = f"{self.subject} gives the right values in the wrong places."
            ranks = self.seen.flatten().argsort().argsort()
            yield (
                Explanation("layout", text),
                lambda: expected.flatten().sort()[0][ranks].view(expected.shape),
            )

    def _saturated(self) -> Iterator[tuple[Explanation, _Guess]]:
        for op in self.computing[-_MOST_OPERATORS_TRIED:]:
            if can_saturate(self.measurement, op):
                text = (
                    f"{self.subject} adds int8 products in pairs in 16 bits, which saturate, as on "
                    "x86 CPUs without VNNI. Give the weights 7 bits."
                )
                imitated = functools.partial(saturated, self.measurement, op, self.call)
                yield Explanation("kernel", text, culprit=op), self._with(op, imitated)

    def _with(
        self,
        changed: Op | None = None,
        instead: Callable[[Values], Any] | None = None,
        inputs: Values | None = None,
    ) -> _Guess:
        def step(op: Op, values: Values) -> Any:
            if op is changed and instead is not None:
                return instead(values)
            return plain_step(self.measurement, op, values)

        name = self.span.end.name
        return lambda: evaluate(self.measurement, self.span, self.call, step, inputs)[name]


def _is_weight(measurement: Measurement, name: str) -> bool:
    value = measurement.actual[0][name]
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.dim() > 1 and measurement.graph.ops[name].is_constant


def _stored(write: Op) -> str:
    is_input = write.attribute.startswith("input ")
    return f"The {write.attribute}" if is_input else f"The buffer {write.attribute}"


def _argument(name: str, value: Any) -> str:
    return f"{name}={value!r}" if isinstance(value, int | float | str) else name


def _is_permuted(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_contiguous()


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def _as_stored(tensor: Tensor) -> Tensor:
    """The tensor's memory, read as if it were contiguous."""
    return tensor.permute(_memory_order(tensor)).reshape(tensor.shape)


def _stored_like(tensor: Tensor, model: Tensor) -> Tensor:
    """The tensor, written contiguously into memory that is then read with `model`'s strides."""
    order = _memory_order(model)
    stored = tensor.reshape([model.shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])
