"""An orthonormal transform of each 16 neighbours in a row, which spreads outliers among them.

It is made of additions, since a matrix product would depend on autocast, TF32 and the device.
Columns past the last whole 16 stay as they are.
"""

from __future__ import annotations

import torch
from torch import Tensor

_POINTS = 16
# Drawn once, a bit for each point, since both operands of a GEMM need the same signs.
_NEGATED = 0b1001_1100_0101_0110


def rotated(matrix: Tensor) -> Tensor:
    groups = _groups(matrix)
    return _joined(_butterflies(groups * _weights(matrix.device)), matrix)


def rotated_back(matrix: Tensor) -> Tensor:
    quarters = _groups(matrix) * _POINTS**-0.5
    return _joined(_butterflies(quarters).mul_(_weights(matrix.device).sign()), matrix)


def _weights(device: torch.device) -> Tensor:
    is_negated = (_NEGATED >> torch.arange(_POINTS, device=device)) & 1
    return ((1 - 2 * is_negated).float() * _POINTS**-0.5).unsqueeze(1)


def _groups(matrix: Tensor) -> Tensor:
    """Returns the matrix as [group, point, row], so that each addition runs over adjacent
    memory.
    """
    count = matrix.shape[1] // _POINTS
    return matrix.T[: count * _POINTS].contiguous().unflatten(0, (count, _POINTS))


def _butterflies(groups: Tensor) -> Tensor:
    """Overwrites `groups`."""
    source, result = groups, torch.empty_like(groups)
    for distance in (1, 2, 4, 8):
        first, second = source.unflatten(1, (-1, 2, distance)).unbind(2)
        sums, differences = result.unflatten(1, (-1, 2, distance)).unbind(2)
        torch.add(first, second, out=sums)
        torch.sub(first, second, out=differences)
        source, result = result, source
    return source


def _joined(groups: Tensor, matrix: Tensor) -> Tensor:
    columns = groups.flatten(0, 1)
    rest = matrix.T[len(columns) :]
    return (torch.cat([columns, rest]) if len(rest) else columns).T
