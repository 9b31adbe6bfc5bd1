"""Leaves out the positions that only fill a batch. No one reads the model's outputs there."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

Masks = Sequence[Tensor | None]
"""For each call, its `attention_mask` as booleans, if it has padding."""


def is_padded(output: Tensor, mask: Tensor | None) -> bool:
    """An output of two dimensions never counts, since its second may be classes."""
    return mask is not None and output.dim() > 2 and output.shape[:2] == mask.shape


def unpadded(calls: Sequence[Sequence[Tensor]], masks: Masks) -> list[list[Tensor]]:
    """Returns the outputs with zeros at the padded positions."""

    def cleared(output: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None or not is_padded(output, mask):
            return output
        return output.masked_fill(~mask.reshape(*mask.shape, *[1] * (output.dim() - 2)), 0)

    paired = zip(calls, masks or [None] * len(calls), strict=True)
    return [[cleared(output, mask) for output in outputs] for outputs, mask in paired]
