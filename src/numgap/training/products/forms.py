"""Reads a call that multiplies by a weight as one or several linear layers, Y = X Wᵀ + b."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_MATMULS = ("matmul", "__matmul__", "mm", "bmm")
_GROUPED = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")
_NOTHING = torch.empty(0, device="cpu")
_EQUATION = re.compile(r"([a-zA-Z.]+),([a-zA-Z.]+)->([a-zA-Z.]+)")


@dataclass(frozen=True)
class DataAxes:
    """Where an input or a result has its features, and its experts if it has such an axis."""

    features: int = -1
    experts: int | None = None


@dataclass(frozen=True, eq=False)
class MatrixProduct:
    x: Tensor
    weight: Tensor
    """One matrix, or one for each expert along its first axis."""
    is_transposed: bool
    """Whether a matrix is [inputs, outputs]."""
    bias: Tensor | None = None
    x_axes: DataAxes = DataAxes()
    y_axes: DataAxes = DataAxes()
    ends: Tensor | None = None
    """In a grouped product, the row after each expert's last."""

    def parts(self) -> dict[int | None, slice]:
        """Returns each expert's rows. Reading those of a grouped product waits for the device."""
        if self.ends is None:
            experts = [None] if self.weight.dim() == 2 else range(len(self.weight))
            return dict.fromkeys(experts, slice(None))
        bounds = enumerate(itertools.pairwise([0, *self.ends.tolist()]))
        return {expert: slice(*rows) for expert, rows in bounds if rows[0] < rows[1]}

    def of_weight(self, weight: Tensor | Sequence[Tensor], expert: int | None) -> Tensor:
        matrix: Any = weight if expert is None else weight[expert]
        return matrix.T if self.is_transposed else matrix

    def of_data(self, data: Tensor, axes: DataAxes, expert: int | None, rows: slice) -> Tensor:
        if axes.experts is None or expert is None:
            moved = data if axes.features == -1 else data.movedim(axes.features, -1)
            return moved if self.ends is None else moved[rows]
        return data.movedim((axes.experts, axes.features), (0, -1))[expert]

    def without_operands(self) -> MatrixProduct:
        """Returns a copy that can only take tensors apart."""
        return dataclasses.replace(self, x=_NOTHING, weight=_NOTHING, bias=None)

    def assembled(self, results: Sequence[Tensor]) -> Tensor:
        """Returns the whole result, from those of the parts."""
        axes = self.y_axes
        if self.ends is not None:
            whole = torch.cat(list(results))
            return F.pad(whole, (0, 0, 0, len(self.x) - len(whole)))
        if axes.experts is None:
            return results[0] if axes.features == -1 else results[0].movedim(-1, axes.features)
        return torch.stack(list(results)).movedim((0, -1), (axes.experts, axes.features))


def product_in(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_weight: Callable[[Any], bool]
) -> MatrixProduct | None:
    """Returns None unless the call multiplies data by such a weight, in a form that is known."""
    name = getattr(func, "__name__", "").removesuffix(".default")
    if func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | dict(kwargs)
        x, weight = given["input"], given["weight"]
        found = MatrixProduct(x, weight, False, given.get("bias")) if weight.dim() == 2 else None
    elif name in _MATMULS and len(args) == 2 and not kwargs:
        found = _from_left(*args) if is_weight(args[0]) else _matmul(*args)
    elif name == "addmm" and len(args) == 3 and not kwargs and args[0].dim() == 1:
        found = MatrixProduct(args[1], args[2], True, args[0])
    elif name in _GROUPED and len(args) >= 2:
        found = _grouped(args, kwargs)
    elif name == "einsum" and isinstance(args[0], str):
        found = _einsum(args[0], args[1] if len(args) == 2 else args[1:], is_weight)
    else:
        return None
    return found if found and is_weight(found.weight) and not is_weight(found.x) else None


def _matmul(x: Tensor, weight: Any) -> MatrixProduct | None:
    if not isinstance(weight, Tensor) or weight.dim() not in (2, 3):
        return None
    if weight.dim() == 2:
        return MatrixProduct(x, weight, True)
    if x.dim() < 2 or (x.dim() > 2 and x.shape[-3] != len(weight)):
        return None
    x_axes = DataAxes(-1, -3 if x.dim() > 2 else None)
    return MatrixProduct(x, weight, True, None, x_axes, DataAxes(-1, -3))


def _from_left(weight: Tensor, x: Any) -> MatrixProduct | None:
    if weight.dim() != 2 or not isinstance(x, Tensor):
        return None
    axes = DataAxes(-2 if x.dim() > 1 else -1)
    return MatrixProduct(x, weight, False, None, axes, axes)


def _grouped(args: Sequence[Any], kwargs: Mapping[str, Any]) -> MatrixProduct | None:
    x, weight, *rest = args
    settings = dict(zip(("offs", "bias", "out_dtype"), rest, strict=False)) | dict(kwargs)
    ends = settings.pop("offs", None)
    if any(value is not None for value in settings.values()) or weight.dim() != 3:
        return None
    if ends is None:
        return _matmul(x, weight)
    return MatrixProduct(x, weight, True, ends=ends) if x.dim() == 2 else None


def _einsum(
    equation: str, operands: Sequence[Any], is_weight: Callable[[Any], bool]
) -> MatrixProduct | None:
    match = _EQUATION.fullmatch(equation.replace(" ", "").replace("...", "."))
    if match is None or len(operands) != 2:
        return None
    place = int(is_weight(operands[1]))
    of_weight, of_x, of_y = match[1 + place], match[2 - place], match[3]
    *experts, first, second = list(of_weight if len(of_weight) in (2, 3) else "..")
    summed, made = (first, second) if first in of_x and first not in of_y else (second, first)
    x_rest, y_rest = ([c for c in text if c not in of_weight] for text in (of_x, of_y))
    is_linear = summed in of_x and summed not in of_y and made in of_y and made not in of_x
    has_repeats = any(len(set(text)) < len(text) for text in (of_weight, of_x))
    if "." in of_weight or has_repeats or not is_linear or x_rest != y_rest or {*experts} - {*of_y}:
        return None
    x_axes = DataAxes(_axis(of_x, summed) or 0, _axis(of_x, "".join(experts)))
    y_axes = DataAxes(_axis(of_y, made) or 0, _axis(of_y, "".join(experts)))
    return MatrixProduct(
        operands[1 - place], operands[place], summed == first, None, x_axes, y_axes
    )


def _axis(letters: str, letter: str) -> int | None:
    """Counts from the end, unless the letter stands before an ellipsis."""
    if not letter or letter not in letters:
        return None
    index = letters.index(letter)
    return index if "." in letters[index:] else index - len(letters)
