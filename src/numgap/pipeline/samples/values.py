"""Makes tensors that a model is likely to take in place of given ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.ir.inputs import Inputs
from numgap.numerics.metrics import identical

_HIGHEST_INDICES = (100, 10, 2)
ATTEMPTS = len(_HIGHEST_INDICES)


def constant_inputs(given: list[Inputs]) -> tuple[list[int], bool]:
    """Returns the positions of constant inputs, and whether too little else varies."""
    columns = zip(*(pytree.tree_leaves(tuple(sample)) for sample in given), strict=False)
    constant, fixed, varying = [], 0, []
    for index, column in enumerate(columns):
        if not all(map(_is_dense, column)) or not column[0].numel():
            continue
        first = column[0].flatten()[:1]
        # A lone value hides errors only if it adds nothing or multiplies by nothing.
        may_hide = column[0].numel() > 1 or (first.is_floating_point() and first.item() in (0, 1))
        if may_hide and all((t == first).all() for t in column):
            constant.append(index)
            fixed += column[0].numel()
        else:
            varying.append(column[0])
    varies_enough = any(t.is_floating_point() and t.numel() > 1 for t in varying) or any(
        t.numel() * len(constant) >= fixed for t in varying
    )
    return constant, bool(constant) and not varies_enough


def random_like(tensor: Tensor, attempt: int, is_tokens: bool, random: torch.Generator) -> Tensor:
    """Replaces a constant tensor. Each attempt keeps to a smaller range of values."""
    shape = tensor.shape
    if tensor.is_floating_point() or tensor.is_complex():
        # A lone value is more likely a time or a scale, which cannot be negative.
        draw = torch.rand if attempt or tensor.numel() == 1 else torch.randn
        values = draw(shape, generator=random)
        values = tensor.cpu() * (1 + values / 10) if attempt > 1 else values
    elif (value := int(tensor.flatten()[0])) > 1:
        # Such as lengths, for which the given one is likely the largest.
        values = torch.randint(value // 2, value + 1, shape, generator=random)
    elif is_tokens:
        highest = 2 if tensor.dtype is torch.bool else _HIGHEST_INDICES[attempt]
        values = torch.randint(highest, shape, generator=random)
    else:
        # As a mask or a segment id has it: the end of each row takes the other value.
        is_end = torch.arange(shape[-1]) >= shape[-1] - shape[-1] // 3
        values = torch.where(is_end, int(not value), value).expand(shape)
    return torch.empty_like(tensor).copy_(values)


def different_from(tensor: Tensor) -> Tensor:
    """Returns the tensor's values in other places, or else other values near them."""
    if not identical(moved := tensor.flatten().roll(1).reshape(tensor.shape), tensor):
        return moved
    values = tensor.flatten().clone()
    end = values[-max(len(values) // 3, 1) :]
    if tensor.is_floating_point() or tensor.is_complex():
        end.copy_(end / 2 + (end == 0))
    else:
        end.copy_(end.long() // 2 + (end == 0))
    return values.reshape(tensor.shape)


def shuffled(inputs: Inputs) -> Inputs:
    """Shuffles the values of the sample's float tensors, or else of its first tensor."""
    leaves, nesting = pytree.tree_flatten(tuple(inputs.untied()))
    tensors = [leaf for leaf in leaves if _is_dense(leaf)]
    random = torch.Generator().manual_seed(0)
    for tensor in [t for t in tensors if t.is_floating_point()] or tensors[:1]:
        order = torch.randperm(tensor.numel(), generator=random)
        moved = tensor.flatten()[order].reshape(tensor.shape)
        leaves = [torch.empty_like(tensor).copy_(moved) if v is tensor else v for v in leaves]
    return Inputs(*pytree.tree_unflatten(leaves, nesting))


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided
