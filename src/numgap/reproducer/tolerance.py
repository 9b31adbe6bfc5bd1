"""Finds a tolerance that a correct runtime meets and the faulty one misses, each with room."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.analysis.detect.tolerance import FAULT_FACTOR
from numgap.ir.graph import Role, as_output, rounded
from numgap.numerics.closeness import bands
from numgap.numerics.float_formats import LOW_PRECISION, fits
from numgap.numerics.metrics import difference, rms
from numgap.pipeline.capture import Capture
from numgap.pipeline.export.check import outputs_of
from numgap.results.reproducer import ScriptTolerance

ScriptOutputs = Sequence[Sequence[Tensor]]
"""The outputs of each call."""

_USUAL = 1e-4
"""Allowed wherever the fault is larger: fast kernels lose more than PyTorch's own."""
_FAULT_MARGIN = 2
_LOW_PRECISION_MARGIN, _QUANTIZED_MARGIN = 4, 3
_FEWEST_TELLING = 4


def first_wrong_call(
    expected: ScriptOutputs, actual: ScriptOutputs, tolerance: ScriptTolerance
) -> int | None:
    """Returns the first call that misses the tolerance by a clear margin."""
    for call, pair in enumerate(zip(expected, actual, strict=True)):
        if _excess([pair[0]], [pair[1]], tolerance.rtol, tolerance.atol) >= _FAULT_MARGIN:
            return call
    return None


def formats_shown(expected: ScriptOutputs, actual: ScriptOutputs) -> Iterator[torch.dtype]:
    """Yields the low precisions that hold every float32 result of the target, but not of
    PyTorch.
    """
    right, seen = (
        torch.cat(
            [torch.zeros(0), *(t.flatten() for c in s for t in c if t.dtype is torch.float32)]
        )
        for s in (expected, actual)
    )
    # Zeros and whole numbers, which many faults give, fit any format.
    if seen[seen.isfinite() & (seen != seen.round())].unique().numel() >= _FEWEST_TELLING:
        yield from (d for d in LOW_PRECISION if fits(seen, d).all() and not fits(right, d).all())


def float_tolerances(
    build: Callable[[], Any], expected: ScriptOutputs, low: torch.dtype | None
) -> Iterator[ScriptTolerance]:
    """Yields tolerances, the widest first.

    `low` is the target's format, if that is a coarser one.
    """
    floats = [t for outputs in expected for t in outputs if t.is_floating_point()]
    if not floats:
        yield ScriptTolerance(0.0, 0.0, 0.0, "the results are integers")
        return
    ordinary = torch.cat([t.double()[bands(t)[0] & t.isfinite()] for t in floats])
    size = (rms(ordinary) if ordinary.numel() else 0.0) or 1.0
    formats = [t.dtype for t in floats] + ([low] if low else [])
    unit = max(torch.finfo(dtype).eps for dtype in formats) / 2
    other = low or torch.float64
    witness = _run_in(build, other)
    name = str(other).removeprefix("torch.")
    basis = f"measured against a run in {name}"
    noise = math.inf if witness is None else _excess(expected, witness, 1.0, size)
    # A low precision may overflow where the target does not.
    if witness is None or (low and math.isinf(noise)):
        noise, basis = (
            _LOW_PRECISION_MARGIN * unit,
            f"estimated as {_LOW_PRECISION_MARGIN} roundings",
        )
    if math.isinf(noise):
        return
    is_low_precision = unit > torch.finfo(torch.float32).eps
    floor = max(noise, unit) * (_LOW_PRECISION_MARGIN if is_low_precision else FAULT_FACTOR)
    for level in dict.fromkeys([max(floor, _USUAL), max(floor, _USUAL / 10), floor]):
        rtol = _rounded_up(level)
        yield ScriptTolerance(rtol, _rounded_up(level * size), noise / rtol, basis)


@torch.no_grad()
def quantized_tolerance(run: Capture) -> ScriptTolerance:
    """Returns the tolerance for a quantized run.

    A correct integer kernel may round any tensor the other way.
    """
    graph = run.program.graph
    plain, coarse = outputs_of(graph, run.samples), outputs_of(graph, run.samples, rounded)
    noise = max(
        (difference(a, b).abs().nan_to_num(0, 0, 0).max().item() if a.numel() else 0.0)
        for pair in zip(plain, coarse, strict=True)
        for a, b in zip(*pair, strict=True)
    )
    last = [graph.ops[name] for op in graph.with_role(Role.OUTPUT) for name in op.inputs]
    [values] = graph.run([run.samples[0].flat], only=[op.name for op in last])
    steps = [op.qdq.qparams(values[op.name]).scale.max().item() for op in last if op.qdq]
    atol = _rounded_up(_QUANTIZED_MARGIN * max([noise, *steps, 1e-6]))
    return ScriptTolerance(
        _USUAL, atol, noise / atol, "measured against a run without quantization"
    )


def _excess(expected: ScriptOutputs, actual: ScriptOutputs, rtol: float, atol: float) -> float:
    """Returns the largest error, as a multiple of what `torch.isclose` allows."""
    worst = 0.0
    for pair in zip(expected, actual, strict=True):
        for right, seen in zip(*pair, strict=True):
            if right.shape != seen.shape:
                return math.inf
            error = difference(right, seen).abs()
            ratio = (error / (atol + rtol * right.double().abs()))[error != 0]
            largest = ratio.max().item() if ratio.numel() else 0.0
            worst = max(worst, math.inf if math.isnan(largest) else largest)
    return worst


@torch.no_grad()
def _run_in(build: Callable[[], Any], dtype: torch.dtype) -> ScriptOutputs | None:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    model, calls = build()
    usual = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype)
        model.to(dtype)
        results = (model(*pytree.tree_map_only(Tensor, cast, call)) for call in calls)
        return [[as_output(t).clone() for t in pytree.tree_leaves(each)] for each in results]
    except (RuntimeError, TypeError, AssertionError):
        # Some operators have no kernel for it, or name their own format.
        return None
    finally:
        torch.set_default_dtype(usual)


def _rounded_up(value: float) -> float:
    """Rounds up to one digit."""
    power = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / power - 1e-9) * power:.1g}")
