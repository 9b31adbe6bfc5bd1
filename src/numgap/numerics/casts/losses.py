"""What a cast lost, by Transformer Engine's names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from numgap.numerics.casts.hadamard import rotated
from numgap.numerics.casts.scaled import Quantized


def cast_statistic(name: str, matrix: Tensor, quantized: Quantized) -> Tensor:
    """Returns a 0-d float64 tensor on the matrix's device, which is NaN for an empty matrix."""
    if not matrix.numel():
        return _wide(quantized.codes.new_full((), torch.nan))
    return _STATISTICS[name](matrix.detach(), quantized)


def _underflows(matrix: Tensor, quantized: Quantized) -> Tensor:
    lost = _as_cast(matrix, quantized).count_nonzero() - quantized.codes.count_nonzero()
    return _wide(lost) * 100 / matrix.numel()


def _overflows(matrix: Tensor, quantized: Quantized) -> Tensor:
    largest = quantized.codes.new_full((), quantized.element.largest).expand(matrix.shape)
    limits = dataclasses.replace(quantized, codes=largest, is_rotated=False).dequantized()
    beyond = _as_cast(matrix, quantized).abs() > limits
    return _wide(beyond.count_nonzero()) * 100 / matrix.numel()


def _smallest_scale(matrix: Tensor, quantized: Quantized) -> Tensor:
    """Returns zero only if every scale is."""
    scales = quantized.scale_inv
    return _wide(torch.where(scales == 0, scales.amax(), scales).amin())


def _largest_scale(matrix: Tensor, quantized: Quantized) -> Tensor:
    return _wide(quantized.scale_inv.amax())


def _mean_squared_error(matrix: Tensor, quantized: Quantized) -> Tensor:
    errors = _wide(_at_least_float32(matrix) - quantized.dequantized())
    return errors.square_().mean()


def _as_cast(matrix: Tensor, quantized: Quantized) -> Tensor:
    """Returns the values that the codes stand for, one for one."""
    return rotated(matrix.float()) if quantized.is_rotated else _at_least_float32(matrix)


def _at_least_float32(matrix: Tensor) -> Tensor:
    return matrix if matrix.dtype == torch.float64 else matrix.float()


def _wide(values: Tensor) -> Tensor:
    # Apple's GPUs have no float64.
    return values.float() if values.is_mps else values.double()


_STATISTICS: dict[str, Callable[[Tensor, Quantized], Tensor]] = {
    "underflows%": _underflows,
    "overflows%": _overflows,
    "scale_inv_min": _smallest_scale,
    "scale_inv_max": _largest_scale,
    "mse": _mean_squared_error,
}
CAST_STATISTICS = tuple(_STATISTICS)
