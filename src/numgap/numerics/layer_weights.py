"""The weight of a linear layer or a convolution: scaled by channel, and rounded by least error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The usual hundredth of the mean fits the calibration's own topics too closely.
_OWN_DAMPING, _COMMON_DAMPING = 0.3, 0.01
_COLUMNS_AT_ONCE, _VALUES_AT_ONCE = 64, 2**16
_NARROW_TRIALS, _MOST_NARROW_LEVELS = (1.1, 1.0, 0.94, 0.88, 0.8, 0.72), 32
_WIDE_TRIALS = (1.0, 0.97, 0.9)


@dataclass(frozen=True)
class WeightFormat:
    """Integers with a zero point of 0."""

    qmin: int
    qmax: int
    block: int | None
    """How many values of a row share a scale. None if the whole weight does."""
    scale_dtype: torch.dtype = torch.float32

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()

    def bytes_of(self, weight: Tensor) -> int:
        scales = weight.numel() // (self.block or weight.numel())
        return weight.numel() * self.bits // 8 + scales * self.scale_dtype.itemsize

    def blocks(self, weight: Tensor) -> Tensor:
        """A view with the shape (rows, blocks in a row, values in a block)."""
        rows = 1 if self.block is None else len(weight)
        return weight.reshape(rows, -1, self.block or weight.numel())

    def widest_scales(self, weight: Tensor) -> Tensor:
        """The scales that cut no value off."""
        blocks = self.blocks(weight)
        return torch.maximum(blocks.amax(-1) / self.qmax, blocks.amin(-1) / self.qmin)


class RoundedWeight(NamedTuple):
    scales: Tensor
    """With the shape (rows, blocks in a row)."""
    integers: Tensor
    """With the weight's shape."""

    def dequantized(self) -> Tensor:
        blocks = self.integers.reshape(*self.scales.shape, -1)
        return (blocks * self.scales[..., None]).view(self.integers.shape)


def migrated(weight: Tensor, inputs: Tensor | None, outputs: Tensor | None) -> Tensor:
    """The weight of the same layer, for input and output channels that are divided by these."""
    if inputs is not None:
        by_group = inputs.reshape(-1, 1, weight.shape[1], *[1] * (weight.dim() - 2))
        weight = (weight.unflatten(0, (len(by_group), -1)) * by_group).flatten(0, 1)
    return weight if outputs is None else weight / outputs.reshape(-1, *[1] * (weight.dim() - 1))


def least_error_scales(
    weight: Tensor, format_: WeightFormat, importance: Tensor, smallest: Tensor
) -> Tensor:
    """Returns the scales with the least squared error, where each value counts by `importance`.

    `importance` broadcasts against the weight. No scale is below its row's in `smallest`.
    """
    blocks = format_.blocks(weight)
    counts = format_.blocks(importance.expand(weight.shape))
    is_narrow = format_.qmax - format_.qmin < _MOST_NARROW_LEVELS
    trials = _NARROW_TRIALS if is_narrow else _WIDE_TRIALS
    floor = (smallest.amax() if format_.block is None else smallest).reshape(-1, 1)
    widest = torch.maximum(format_.widest_scales(weight), floor)
    # A few rows at a time stay in the processor's cache.
    rows = max(_VALUES_AT_ONCE // blocks[0].numel(), 1)
    parts = zip(blocks.split(rows), counts.split(rows), widest.split(rows), strict=True)
    scales = torch.cat([_best_scales(*part, format_, trials) for part in parts])
    return torch.maximum(scales, floor).to(format_.scale_dtype).float()


def _best_scales(
    blocks: Tensor, counts: Tensor, widest: Tensor, format_: WeightFormat, trials: tuple[float, ...]
) -> Tensor:
    """Each trial gives integers, and those give their own best scale."""
    weighted, best, most = blocks * counts, widest, torch.zeros(widest.shape, dtype=torch.float64)
    for trial in trials:
        integers = (
            (blocks / (widest * trial)[..., None]).round_().clamp_(format_.qmin, format_.qmax)
        )
        along = (weighted * integers).sum(-1).double()
        length = integers.square_().mul_(counts).sum(-1).double()
        explained = (along.square() / length).nan_to_num_(0, 0, 0)
        best = (along / length).float().where(explained > most, best)
        most = torch.maximum(most, explained)
    return best


def round_to_nearest(weight: Tensor, scales: Tensor, format_: WeightFormat) -> RoundedWeight:
    integers = (format_.blocks(weight) / scales[..., None]).round_()
    integers = integers.clamp_(format_.qmin, format_.qmax).to(torch.int8)
    return RoundedWeight(scales, integers.view(weight.shape))


def round_with_feedback(
    weight: Tensor, scales: Tensor, format_: WeightFormat, gram: Tensor
) -> tuple[RoundedWeight, Tensor]:
    """GPTQ: rounds one column at a time, and lets the later ones make up for its error.

    `gram` holds the mean products of the layer's inputs, with the shape (groups of the layer,
    columns, columns). Also returns the squared error that is left in each row's result.
    """
    groups, columns = gram.shape[:2]
    diagonal = gram.diagonal(dim1=1, dim2=2)
    typical = torch.maximum(diagonal.median(), diagonal.mean() * 1e-3).clamp(min=1e-30)
    order = diagonal.sum(0).argsort(descending=True, stable=True)
    damped = gram + torch.diag_embed(_OWN_DAMPING * diagonal + _COMMON_DAMPING * typical)
    feedback = _feedback(damped[:, order][:, :, order])

    def by_column(tensor: Tensor) -> Tensor:
        return tensor.reshape(groups, -1, columns).transpose(1, 2)[:, order].contiguous()

    steps = by_column(scales[..., None].expand(format_.blocks(weight).shape))
    left, lost = by_column(weight), torch.zeros(groups, len(weight) // groups)
    for start in range(0, columns, _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, columns)
        errors = torch.empty_like(left[:, start:end])
        for at in range(start, end):
            value, step = left[:, at : at + 1], steps[:, at : at + 1]
            value.baddbmm_(feedback[:, None, start:at, at], errors[:, : at - start], alpha=-1)
            integers = (value / step).round_().clamp_(format_.qmin, format_.qmax)
            error = errors[:, at - start : at - start + 1]
            torch.addcmul(value, integers, step, value=-1, out=error)
            error /= feedback[:, at : at + 1, at : at + 1]
            value.copy_(integers)
        left[:, end:].baddbmm_(feedback[:, start:end, end:].mT, errors, alpha=-1)
        lost += errors.square_().sum(1)
    integers = left.to(torch.int8)[:, order.argsort()].transpose(1, 2)
    return RoundedWeight(scales, integers.reshape(weight.shape).contiguous()), lost.flatten()


def _feedback(damped: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse. With a unit diagonal, float32 is exact enough."""
    sizes = damped.diagonal(dim1=1, dim2=2).sqrt()
    unit = damped / sizes[:, None] / sizes[:, :, None]
    upper = torch.linalg.cholesky(unit.flip(1, 2)).flip(1, 2)
    identity = torch.eye(upper.shape[-1]).expand_as(upper)
    return torch.linalg.solve_triangular(upper, identity, upper=True) / sizes[:, None]
