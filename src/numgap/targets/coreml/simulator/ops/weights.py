"""Constants, their compressed forms, and quantization."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from numgap.formats.coreml.mil import unpack_bits
from numgap.targets.coreml.simulator.ops.elementwise import per_channel


def quantize(
    input: Tensor, scale: Tensor, output_dtype: str, zero_point: Tensor | None = None, axis: int = 0
) -> Tensor:
    codes = (input / per_channel(scale, input, axis)).round()
    codes = codes if zero_point is None else codes + per_channel(zero_point, input, axis)
    limits = torch.iinfo(getattr(torch, output_dtype))
    return codes.clamp(limits.min, limits.max)


def dequantize(
    input: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = 0
) -> Tensor:
    steps = input if zero_point is None else input - per_channel(zero_point, input, axis)
    return steps * per_channel(scale, input, axis)


def constexpr_cast(source_val: Tensor) -> Tensor:
    return source_val


def constexpr_affine_dequantize(
    quantized_data: Tensor, zero_point: Tensor, scale: Tensor, axis: int
) -> Tensor:
    return dequantize(quantized_data, scale, zero_point, axis)


def constexpr_blockwise_shift_scale(
    data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> Tensor:
    steps = data if offset is None else data - _per_block(offset, data)
    return steps * _per_block(scale, data)


def constexpr_lut_to_dense(
    indices: Tensor, lut: Tensor, shape: list[int] | None = None, vector_axis: int = 0
) -> Tensor:
    """Before iOS 18 there is one table, and the indices are packed into bytes."""
    if shape is not None:
        return lut[_unpacked(indices, (len(lut) - 1).bit_length(), shape)]
    tables = torch.arange(math.prod(lut.shape[:-2])).reshape(lut.shape[:-2])
    vectors = lut.reshape(-1, *lut.shape[-2:])[_per_block(tables, indices), indices]
    axis = vector_axis % indices.dim()
    return vectors.movedim(-1, axis + 1).flatten(axis, axis + 1)


def constexpr_sparse_to_dense(
    nonzero_data: Tensor, mask: Tensor, shape: list[int] | None = None
) -> Tensor:
    is_set = (mask if shape is None else _unpacked(mask, 1, shape)).bool()
    return nonzero_data.new_zeros(is_set.shape).masked_scatter(is_set, nonzero_data)


def constexpr_sparse_blockwise_shift_scale(
    data_mask: Tensor, nonzero_data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> list[Tensor]:
    codes = constexpr_sparse_to_dense(nonzero_data, data_mask)
    return [data_mask, constexpr_blockwise_shift_scale(codes, scale, offset)[data_mask.bool()]]


def constexpr_lut_to_sparse(
    indices_mask: Tensor, indices_nonzero_data: Tensor, lut: Tensor, vector_axis: int = 0
) -> list[Tensor]:
    indices = constexpr_sparse_to_dense(indices_nonzero_data, indices_mask)
    mask = indices_mask.repeat_interleave(lut.shape[-1], vector_axis)
    return [mask, constexpr_lut_to_dense(indices, lut, None, vector_axis)[mask.bool()]]


def _per_block(values: Tensor, data: Tensor) -> Tensor:
    """Repeat one value for each block of `data` until it broadcasts."""
    for dim, count in enumerate(values.shape):
        if 1 < count < data.shape[dim]:
            values = values.repeat_interleave(data.shape[dim] // count, dim)
    return values


def _unpacked(packed: Tensor, bits: int, shape: list[int]) -> Tensor:
    fields = unpack_bits(packed.to(torch.uint8).numpy(), bits, math.prod(shape))
    return torch.from_numpy(fields).long().reshape(shape)
