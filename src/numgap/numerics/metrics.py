"""How far one tensor is from another.

Elements that are the same on both sides, infinities and NaN included, have no error. Any other
non-finite element makes the figures NaN or infinite: nothing is replaced by zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_CHUNK = 2**17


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


@dataclass(frozen=True)
class OutputMetrics(ErrorMetrics):
    count: int = 0
    """The number of values, over all calls."""
    wrong: int | None = None
    """For indices and booleans: how many differ. `snr_db` is then that of `count` over this."""


def chunks(tensor: Tensor) -> Sequence[Tensor]:
    """The elements in flat parts, whose float64 temporaries stay in the processor's cache."""
    flat = tensor.reshape(-1)
    return flat.split(_CHUNK) if len(flat) > _CHUNK else [flat]


def same_elements(reference: Tensor, target: Tensor) -> Tensor:
    return (reference == target) | (reference.isnan() & target.isnan())


def identical(reference: Tensor, target: Tensor) -> bool:
    if reference.shape != target.shape or reference.dtype != target.dtype:
        return False
    if reference.equal(target):
        return True
    # Only NaN differs from itself.
    return not all_finite(reference) and bool(same_elements(reference, target).all())


def all_finite(tensor: Tensor) -> bool:
    # Few operators take float8.
    tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    # A sum is much cheaper than a mask, and is finite for nearly every finite tensor.
    if not tensor.is_floating_point() or math.isfinite(tensor.sum().item()):
        return True
    return bool(tensor.isfinite().all())


def difference(reference: Tensor, target: Tensor) -> Tensor:
    """`target - reference` in float64, and zero wherever the two are the same."""
    if reference.shape != target.shape:
        raise ValueError(f"shapes differ: {tuple(reference.shape)} and {tuple(target.shape)}")
    delta = target.double()
    delta = (delta.clone() if delta is target else delta).sub_(reference.double())
    return delta if all_finite(delta) else delta.masked_fill_(same_elements(reference, target), 0)


def energy(tensor: Tensor) -> float:
    """The sum of squares."""
    parts = (part.double() for part in chunks(tensor))
    return sum(part.dot(part).item() for part in parts)


def rms(tensor: Tensor) -> float:
    return math.sqrt(energy(tensor) / max(tensor.numel(), 1))


def decibels(signal_energy: float, error_energy: float) -> float:
    if error_energy == 0:
        return math.inf
    ratio = signal_energy / error_energy
    return -math.inf if ratio == 0 else 10 * math.log10(ratio)


@dataclass
class ErrorSums:
    """All that `ErrorMetrics` is made of. The sums of two sets of tensors merge."""

    count: int = 0
    signal: float = 0.0
    error: float = 0.0
    overlap: float = 0.0
    l1: float = 0.0
    max_abs: float = 0.0
    max_ulp: float = 0.0
    reference_nonfinite: int = 0
    target_nonfinite: int = 0

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.error)

    def __add__(self, other: ErrorSums) -> ErrorSums:
        return ErrorSums(
            self.count + other.count,
            self.signal + other.signal,
            self.error + other.error,
            self.overlap + other.overlap,
            self.l1 + other.l1,
            _larger(self.max_abs, other.max_abs),
            _larger(self.max_ulp, other.max_ulp),
            self.reference_nonfinite + other.reference_nonfinite,
            self.target_nonfinite + other.target_nonfinite,
        )

    def metrics(self, custom: float | None = None) -> ErrorMetrics:
        return ErrorMetrics(
            snr_db=self.snr_db,
            max_abs=self.max_abs,
            mse=self.error / max(self.count, 1),
            l1=self.l1,
            cosine=_cosine(self.signal, self.error, self.overlap),
            max_ulp=self.max_ulp,
            reference_nonfinite=self.reference_nonfinite,
            target_nonfinite=self.target_nonfinite,
            custom=custom,
        )


def sums_of(reference: Tensor, target: Tensor) -> ErrorSums:
    """Shapes never broadcast: if they differ, the figures are NaN."""
    if reference.shape == target.shape and reference.numel() > _CHUNK:
        return sum(map(sums_of, chunks(reference), chunks(target)), ErrorSums())
    sums = ErrorSums(reference.numel())
    sums.reference_nonfinite, sums.target_nonfinite = map(_count_nonfinite, (reference, target))
    if reference.shape != target.shape:
        sums.error = sums.l1 = sums.max_abs = sums.max_ulp = math.nan
    elif reference.numel():
        finite = reference.nan_to_num(0, 0, 0) if sums.reference_nonfinite else reference
        values = finite.double().reshape(-1)
        delta = difference(reference, target).reshape(-1)
        sums.signal, sums.error = energy(values), energy(delta)
        sums.overlap = values.dot(delta).item()
        delta.abs_()
        sums.l1, sums.max_abs = delta.sum().item(), delta.max().item()
        sums.max_ulp = delta.div_(_spacing(finite).reshape(-1)).max().item()
    return sums


def measure(pairs: Iterable[tuple[Tensor, Tensor]], custom: float | None = None) -> ErrorMetrics:
    """The error over (reference, target) pairs, as if all were joined into one pair."""
    return sum(itertools.starmap(sums_of, pairs), ErrorSums()).metrics(custom)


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
