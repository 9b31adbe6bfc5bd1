"""How far one tensor is from another.

Elements that are the same on both sides, infinities and NaN included, have no error. Any other
non-finite element makes the figures NaN or infinite: nothing is replaced by zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ErrorMetrics:
    snr_db: float
    max_abs: float
    mse: float
    l1: float
    """The sum of absolute differences."""
    cosine: float
    max_ulp: float
    """The largest error in units of the last place of the reference element."""
    reference_nonfinite: int
    target_nonfinite: int
    custom: float | None = None
    """The user's comparator, averaged over the calls."""


def same_elements(reference: Tensor, target: Tensor) -> Tensor:
    return (reference == target) | (reference.isnan() & target.isnan())


def identical(reference: Tensor, target: Tensor) -> bool:
    if reference.shape != target.shape or reference.dtype != target.dtype:
        return False
    return reference.equal(target) or bool(same_elements(reference, target).all())


def all_finite(tensor: Tensor) -> bool:
    # A sum is much cheaper than a mask, and is finite for nearly every finite tensor.
    if not tensor.is_floating_point() or math.isfinite(tensor.sum().item()):
        return True
    return bool(tensor.isfinite().all())


def difference(reference: Tensor, target: Tensor) -> Tensor:
    """`target - reference` in float64, and zero wherever the two are the same."""
    if reference.shape != target.shape:
        raise ValueError(f"shapes differ: {tuple(reference.shape)} and {tuple(target.shape)}")
    delta = target.double() - reference.double()
    return delta if all_finite(delta) else delta.masked_fill(same_elements(reference, target), 0)


def energy(tensor: Tensor) -> float:
    """The sum of squares."""
    flat = tensor.double().reshape(-1)
    return flat.dot(flat).item()


def rms(tensor: Tensor) -> float:
    return math.sqrt(energy(tensor) / max(tensor.numel(), 1))


def decibels(signal_energy: float, error_energy: float) -> float:
    if error_energy == 0:
        return math.inf
    ratio = signal_energy / error_energy
    return -math.inf if ratio == 0 else 10 * math.log10(ratio)


def measure(pairs: Iterable[tuple[Tensor, Tensor]], custom: float | None = None) -> ErrorMetrics:
    """The error over (reference, target) pairs, as if all were joined into one pair.

    Shapes never broadcast: a pair whose shapes differ makes the figures NaN.
    """
    count = reference_nonfinite = target_nonfinite = 0
    signal = error = overlap = l1 = max_abs = max_ulp = 0.0
    for reference, target in pairs:
        count += reference.numel()
        reference_nonfinite += _count_nonfinite(reference)
        target_nonfinite += _count_nonfinite(target)
        if reference.shape != target.shape:
            error = l1 = max_abs = max_ulp = math.nan
            continue
        if reference.numel() == 0:
            continue
        finite = reference if all_finite(reference) else reference.nan_to_num(0, 0, 0)
        values = finite.double().reshape(-1)
        delta = difference(reference, target).reshape(-1)
        signal += energy(values)
        error += energy(delta)
        overlap += values.dot(delta).item()
        delta.abs_()
        l1 += delta.sum().item()
        max_abs = _larger(max_abs, delta.max().item())
        max_ulp = _larger(max_ulp, delta.div_(_spacing(finite).reshape(-1)).max().item())
    return ErrorMetrics(
        snr_db=decibels(signal, error),
        max_abs=max_abs,
        mse=error / max(count, 1),
        l1=l1,
        cosine=_cosine(signal, error, overlap),
        max_ulp=max_ulp,
        reference_nonfinite=reference_nonfinite,
        target_nonfinite=target_nonfinite,
        custom=custom,
    )


def _count_nonfinite(tensor: Tensor) -> int:
    return 0 if all_finite(tensor) else int((~tensor.isfinite()).sum())


def _spacing(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.new_ones(tensor.shape).double()
    magnitude = tensor.abs()
    above = magnitude.nextafter(magnitude.new_tensor(math.inf)) - magnitude
    if all_finite(above):
        return above
    below = magnitude - magnitude.nextafter(magnitude.new_tensor(0))
    return above.where(above.isfinite(), below)


def _larger(a: float, b: float) -> float:
    return math.nan if math.isnan(a) or math.isnan(b) else max(a, b)


def _cosine(signal: float, error: float, overlap: float) -> float:
    if error == 0:
        return 1.0
    target_energy = signal + 2 * overlap + error
    if not (signal > 0 and 0 < target_energy < math.inf):
        return math.nan
    return max(-1.0, min(1.0, (signal + overlap) / math.sqrt(signal) / math.sqrt(target_energy)))
