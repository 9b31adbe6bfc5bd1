"""Hypotheses in which an operator is left out, or gets other arguments than the model's."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from numgap.analysis.explain.explanation import Explanation
from numgap.analysis.explain.hypotheses.simulation import (
    CLOSE_FIT,
    REFUSALS,
    FaultSimulator,
    Guess,
    Guesses,
    Replacement,
)
from numgap.ir import traits
from numgap.ir.graph import Op, Ref, Values
from numgap.numerics.float_formats import format_name
from numgap.numerics.metrics import difference, rms

# The recurrent kernels trust their flags to fit their tensors, and else write beyond them.
_FIXED_FLAGS = ("batch_first", "bidirectional", "has_biases", "train", "training")
_MODES = {"approximate": ("none", "tanh"), "rounding_mode": ("floor", "trunc")}
# On fewer elements, some number fits by chance.
_FEWEST_ELEMENTS = 16
_MOST_FITTING_STEPS = 12
_LARGEST_EPSILON = 0.01


def dropped_cast(site: FaultSimulator) -> Guesses:
    graph = site.measurement.graph
    for back in filter(traits.is_cast, site.subgraph.ops):
        if traits.is_cast(cast := graph.ops[back.inputs[0]]):
            dtype, result = site.actual[cast.name].dtype, site.actual[back.name]
            text = (
                f"{site.actor} leaves out the cast to {format_name(dtype)} and back. Eager mode "
                "rounds here, and the target does not."
            )
            unrounded = site.actual[cast.inputs[0]].to(result.dtype)
            guess = site.guess(back, lambda _, unrounded=unrounded: unrounded)  # type: ignore[misc]
            yield Explanation("fusion", text, culprit=cast), guess


def skipped(site: FaultSimulator) -> Guesses:
    for op in site.suspects:
        name = traits.short_name(op)
        returns_many = len(getattr(getattr(op.function, "_schema", None), "returns", "1")) > 1

        def skip(values: Values, op: Op = op, many: bool = returns_many) -> Any:
            return [values[op.inputs[0]]] if many else values[op.inputs[0]]

        if site.is_fused:
            text = f"{site.actor} fuses several operators and loses the {name}."
            yield Explanation("fusion", text, culprit=op), site.guess(op, skip)
        else:
            text = f"{site.actor} gives what leaving out the {name} gives."
            yield Explanation("kernel", text, culprit=op), site.guess(op, skip)


def ignored(site: FaultSimulator) -> Guesses:
    for op in site.suspects:
        given = op.named_arguments()
        defaults = {n: value for n, value in _defaults(op).items() if given.get(n, value) != value}
        for size in range(1, min(len(defaults), 3) + 1):
            for chosen in itertools.combinations(defaults, size):
                listed = " and ".join(_argument(name, given[name]) for name in chosen)
                text = f"{site.actor} ignores {traits.short_name(op)}'s {listed}."
                reset = with_arguments(op, {name: defaults[name] for name in chosen})
                yield Explanation("kernel", text, culprit=op), site.guess(op, reset.apply)


def other_choices(site: FaultSimulator) -> Guesses:
    """Tries other axes, modes and flags."""
    for op in site.suspects:
        for name, own in (_defaults(op) | op.named_arguments()).items():
            for value in _choices(name, own, site.actual[op.inputs[0]]):
                yield _replaced(site, op, name, own, repr(value)), _given(site, op, {name: value})


def shifted_padding(site: FaultSimulator) -> Guesses:
    for op in site.suspects:
        padding = op.named_arguments().get("padding")
        if "conv" not in traits.short_name(op) or not isinstance(padding, list | tuple):
            continue
        for shifts in filter(any, itertools.product((0, 1, -1), repeat=len(padding))):
            sides = [(size + by, size - by) for size, by in zip(padding, shifts, strict=True)]
            listed = " and ".join(map(str, sides))
            text = (
                f"{site.actor} pads {traits.short_name(op)}'s input by {listed} before and "
                f"after, where the model has padding={list(padding)}."
            )
            padded = functools.partial(_padded, op, sides)
            yield site.blaming(op, text), Replacement(site, op, padded)


def other_numbers(site: FaultSimulator) -> Guesses:
    """Fits another bound, slope, epsilon or factor, with as few digits as will do."""
    if site.seen.numel() < _FEWEST_ELEMENTS or not site.seen.is_floating_point():
        return
    for op in site.suspects:
        for name, own, as_argument in _numbers(site, op):

            def guess(value: float, op: Op = op, name: str = name, cast: Any = as_argument) -> Any:
                return _given(site, op, {name: cast(value)})

            if (number := fitted(site, guess, own)) is not None:
                was = own if f"{own:.6g}" == f"{number:.6g}" else float(f"{own:.6g}")
                explanation = _replaced(site, op, name, was, repr(number))
                yield dataclasses.replace(explanation, number=number), guess(number)


def fitted(
    site: FaultSimulator, guess: Callable[[float], Guess], own: float, usual: Sequence[float] = ()
) -> float | None:
    """Returns the number, with as few digits as will do, for which the guess is the target's.

    The search starts from the model's `own` number, or from one of the `usual` that is nearer.
    """
    start = min([own, *usual], key=lambda value: site.miss(guess(value))) if usual else own
    best = _fit(start, lambda value: difference(site.seen, guess(value)()))
    best = min(filter(None, (start, best)), key=lambda v: site.miss(guess(v))) if usual else best
    if best is None or not site.reproduces(guess(best)):
        return None
    allowed = min(max(1.2 * site.miss(guess(best)), CLOSE_FIT), 1)
    shortened = (float(f"{best:.{digits}g}") for digits in range(1, 10))
    fitting = (v for v in shortened if site.miss(guess(v)) <= allowed and site.reproduces(guess(v)))
    return next(fitting, best)


def _defaults(op: Op) -> dict[str, Any]:
    return {p.name: p.default_value for p in op.parameters if p.has_default_value()}


def with_arguments(op: Op, changes: dict[str, Any]) -> Op:
    return dataclasses.replace(op, args=(), kwargs=op.named_arguments() | changes)


def _given(site: FaultSimulator, op: Op, changes: dict[str, Any]) -> Guess:
    return Replacement(site, op, with_arguments(op, changes).apply)


def _argument(name: str, value: Any) -> str:
    return f"{name}={value!r}" if isinstance(value, int | float | str) else name


def _replaced(site: FaultSimulator, op: Op, name: str, own: Any, value: str) -> Explanation:
    text = (
        f"{site.actor} gives what {traits.short_name(op)} gives with {name}={value}, "
        f"where the model has {own!r}."
    )
    if site.other and name == "other" and isinstance(own, float):
        verb = {"add": "adds", "sub": "subtracts", "mul": "multiplies by", "div": "divides by"}
        text = f"{site.actor} {verb.get(traits.short_name(op), 'takes')} {value}, not {own!r}."
        if traits.short_name(op) == "add" and 0 < own < _LARGEST_EPSILON:
            text = f"{site.actor}'s epsilon is {value}, not {own!r}."
    return site.blaming(op, text)


def _choices(name: str, own: Any, operand: Any) -> list[Any]:
    if isinstance(own, bool):
        return [] if name in _FIXED_FLAGS else [not own]
    if name == "dim" and isinstance(own, int) and isinstance(operand, Tensor):
        return [dim for dim in range(operand.dim()) if dim != own % operand.dim()]
    return [mode for mode in _MODES.get(name, ()) if mode != own]


def _padded(op: Op, sides: list[tuple[int, int]], values: Values) -> Any:
    padded = pad(values[op.inputs[0]], [side for pair in reversed(sides) for side in pair])
    bare = with_arguments(op, {"padding": [0] * len(sides)})
    return bare.apply(values | {op.inputs[0]: padded})


def _numbers(site: FaultSimulator, op: Op) -> Iterator[tuple[str, float, Callable[[float], Any]]]:
    """A quantizer turns the numbers of the source into constant tensors."""
    for name, own in (_defaults(op) | op.named_arguments()).items():
        if isinstance(own, float) and math.isfinite(own) and not name.endswith("dropout_p"):
            yield name, own, float
        elif isinstance(own, Ref) and site.measurement.graph.ops[own.name].is_constant:
            tensor = site.actual[own.name]
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.dim():
                yield name, tensor.item(), tensor.new_tensor


def _fit(start: float, miss_at: Callable[[float], Tensor]) -> float | None:
    """Runs the secant method from the two best values so far."""
    try:
        tried = [(value, miss_at(value)) for value in (start, start + max(abs(start) / 8, 1e-3))]
        first = rms(tried[0][1])
        for step in range(_MOST_FITTING_STEPS):
            (near, near_miss), (far, far_miss) = tried[:2]
            slope = far_miss - near_miss
            value = near - (far - near) * ((near_miss * slope).sum() / slope.square().sum()).item()
            if not math.isfinite(value) or value in (near, far):
                break
            tried = sorted([*tried[:2], (value, miss_at(value))], key=lambda pair: rms(pair[1]))
            if step == 1 and not rms(tried[0][1]) < 0.9 * first:
                return None
    except REFUSALS:
        return None
    return tried[0][0]
