"""Casts a matrix to low-precision elements and scales, as Transformer Engine's recipes do.

Blocks run along the last dimension, and the last one may be short. Scale arithmetic is float32,
and its order decides the bits. Nothing here waits for the device.

A NaN always comes back as NaN, and under MXFP8 and NVFP4 so does the rest of its block. An infinity
makes its scale 1 and saturates, so it comes back *finite*, as on the hardware. The exception is
MXFP8, where it takes the largest scale and comes back infinite.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from numgap.numerics.casts.elements import (
    E2M1,
    E4M3,
    FLOAT32_BIAS,
    FLOAT32_EXPONENT_MASK,
    FLOAT32_MANTISSA_BITS,
    ElementFormat,
    rounded,
)
from numgap.numerics.casts.hadamard import rotated, rotated_back

BlockShape = tuple[int, int]

_FLOAT32_MAX = torch.finfo(torch.float32).max
_MX_BLOCK = (1, 32)
_MX_LARGEST_BYTE, _MX_NAN_BYTE = 254, 255
# 2^-127, the smallest MXFP8 scale, is subnormal in float32.
_MX_SMALLEST_SCALE_BITS = 1 << (FLOAT32_MANTISSA_BITS - 1)


@dataclass(frozen=True, eq=False)
class Quantized:
    codes: Tensor
    """The elements' values as float32, in the matrix's shape."""
    scale_inv: Tensor
    """One for each block, or 0-d. MXFP8 has its exponent bytes here, and NVFP4 its E4M3 scales."""
    element: ElementFormat
    factors: Tensor = field(repr=False)
    """What each block's codes are multiplied by."""
    block: BlockShape | None = None
    tensor_scale: Tensor | None = field(default=None, repr=False)
    """NVFP4's second level, which the products are divided by."""
    is_rotated: bool = False
    """Whether the codes are those of the matrix's Hadamard transform."""

    def dequantized(self) -> Tensor:
        if self.block is None:
            return self.codes * self.factors
        products = _tiles(self.codes, self.block) * _spread(self.factors)
        if self.tensor_scale is not None:
            products.div_(self.tensor_scale)
        values = _untiled(products, self.codes.shape)
        return rotated_back(values) if self.is_rotated else values


def per_tensor(
    matrix: Tensor, element: ElementFormat, amax: Tensor | None = None, margin: int = 0
) -> Quantized:
    """Casts with current scaling, or with delayed scaling if `amax` is given from earlier steps."""
    values = matrix.detach().float()
    amax = _largest(values.abs()) if amax is None else amax.detach().to(values).reshape(())
    scale = _scale(element.largest, amax * 2.0**margin)
    scale_inv = scale.reciprocal()
    return Quantized(rounded(values * scale, element), scale_inv, element, scale_inv)


def power_of_two_blocks(matrix: Tensor, element: ElementFormat, block: BlockShape) -> Quantized:
    """Casts with FP8 block scaling."""
    tiles = _tiles(matrix, block)
    scales = _scale(element.largest, _block_amax(tiles))
    scales = (scales.view(torch.int32) & FLOAT32_EXPONENT_MASK).view(torch.float32)
    scale_inv = scales.reciprocal()
    codes = _codes(tiles, scales, element, matrix.shape)
    return Quantized(codes, scale_inv, element, scale_inv, block)


def mxfp8(matrix: Tensor, element: ElementFormat) -> Quantized:
    """Casts to MXFP8.

    The exponent is rounded up, so nothing saturates; the OCP standard rounds it down.
    """
    tiles = _tiles(matrix, _MX_BLOCK)
    needed = _block_amax(tiles) * (1 / element.largest)
    is_nan = needed.isnan()
    # A logarithm would be inexact next to a power of two.
    bits = needed.masked_fill(is_nan, 0).view(torch.int32)
    exponents = (bits + ((1 << FLOAT32_MANTISSA_BITS) - 1)) >> FLOAT32_MANTISSA_BITS
    exponents.masked_fill_(bits <= _MX_SMALLEST_SCALE_BITS, 0).clamp_(max=_MX_LARGEST_BYTE)
    scales = _power_of_two(2 * FLOAT32_BIAS - exponents).masked_fill_(is_nan, torch.nan)
    factors = _power_of_two(exponents)
    stored = exponents.masked_fill(is_nan, _MX_NAN_BYTE).float()
    codes = _codes(tiles, scales, element, matrix.shape)
    return Quantized(codes, stored, element, factors, _MX_BLOCK)


def nvfp4(
    matrix: Tensor,
    block: BlockShape = (1, 16),
    generator: torch.Generator | None = None,
    hadamard: bool = False,
) -> Quantized:
    """Casts to NVFP4.

    A generator makes the elements' rounding stochastic. `dequantized` undoes `hadamard`.
    """
    values = matrix.detach().float()
    tiles = _tiles(rotated(values) if hadamard else values, block)
    amax = _block_amax(tiles)
    tensor_scale = _scale(E4M3.largest * E2M1.largest, _largest(amax))
    factors = rounded(amax * (tensor_scale * (1 / E2M1.largest)), E4M3)
    scales = (factors * tensor_scale.reciprocal()).reciprocal().clamp_(max=_FLOAT32_MAX)
    codes = _codes(tiles, scales, E2M1, matrix.shape, generator)
    return Quantized(codes, factors, E2M1, factors, block, tensor_scale, hadamard)


def integer(matrix: Tensor, element: ElementFormat, block: BlockShape | None) -> Quantized:
    """Casts with a symmetric scale from each block's largest magnitude, or else from each row's."""
    block = block or (1, max(matrix.shape[1], 1))
    tiles = _tiles(matrix, block)
    scales = _scale(element.largest, _block_amax(tiles))
    scale_inv = scales.reciprocal()
    codes = _codes(tiles, scales, element, matrix.shape)
    return Quantized(codes, scale_inv, element, scale_inv, block)


def _scale(largest: float, amax: Tensor) -> Tensor:
    # `largest / amax` would multiply by a reciprocal, and so round twice.
    quotient = torch.full_like(amax, largest).div_(amax).clamp_(max=_FLOAT32_MAX)
    return quotient.masked_fill_((amax == 0) | ~amax.isfinite(), 1)


def _power_of_two(biased_exponents: Tensor) -> Tensor:
    bits = (biased_exponents << FLOAT32_MANTISSA_BITS).clamp_(min=_MX_SMALLEST_SCALE_BITS)
    return bits.view(torch.float32)


def _largest(magnitudes: Tensor) -> Tensor:
    return magnitudes.amax() if magnitudes.numel() else magnitudes.new_zeros(())


def _block_amax(tiles: Tensor) -> Tensor:
    if tiles.stride(3) == 1:
        return tiles.abs().amax(dim=(1, 3))
    # A transpose is reduced several times faster in the order of its memory.
    return tiles.permute(2, 3, 0, 1).abs().amax(dim=(1, 3)).T


def _codes(
    tiles: Tensor,
    scales: Tensor,
    element: ElementFormat,
    shape: torch.Size,
    generator: torch.Generator | None = None,
) -> Tensor:
    return rounded(_untiled(tiles * _spread(scales), shape), element, generator)


def _tiles(matrix: Tensor, block: BlockShape) -> Tensor:
    """Returns float32 [block row, row, block column, column], as a view unless it needs padding."""
    values = matrix.detach().float()
    (rows, columns), (height, width) = values.shape, block
    if rows % height or columns % width:
        values = torch.nn.functional.pad(values, (0, -columns % width, 0, -rows % height))
    down, across = values.shape[0] // height, values.shape[1] // width
    return values.unflatten(1, (across, width)).unflatten(0, (down, height))


def _untiled(tiles: Tensor, shape: torch.Size) -> Tensor:
    return tiles.flatten(2, 3).flatten(0, 1)[: shape[0], : shape[1]]


def _spread(per_block: Tensor) -> Tensor:
    return per_block[:, None, :, None]
