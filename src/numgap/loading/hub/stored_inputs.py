"""Makes a model's example of tensors that the user has preprocessed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.loading.data.records import Arrays, StoredArray
from numgap.loading.hub.preprocessing import parameters_of


def stored_example(model: Any, made: dict[str, Tensor], stored: Arrays) -> dict[str, Tensor]:
    """The first stored sample. It sets the sizes, and which inputs there are.

    `made` is what the model's processors make of a built-in sample.
    """
    parameters = [name for name in parameters_of(model) if "label" not in name]
    # The order of `forward` holds for arrays without names, and a tokenizer's is another.
    usual = sorted(made, key=lambda key: (parameters + list(made)).index(key))
    arrays = {key.strip().casefold(): array for key, array in stored.arrays.items()}
    named = {key: arrays[key] for key in dict.fromkeys(usual + parameters) if key in arrays}
    arrays = named or dict(zip(usual, arrays.values(), strict=False))
    known = next((key for key in arrays if key in made), None)
    # Dimensions that count samples, or -1 if the batch's is left out.
    outer = len(arrays[known].shape) - made[known].dim() if known else 0
    example = {
        key: _first(stored.name, array, outer, made.get(key)) for key, array in arrays.items()
    }
    if "attention_mask" in example and not example["attention_mask"].any():
        raise InputError(
            f"In {stored.name}, the array that is taken for attention_mask has only zeros. Store "
            f"each input under its name: {', '.join(usual)}."
        )
    return example


def _first(name: str, array: StoredArray, outer: int, made: Tensor | None) -> Tensor:
    if made is not None:
        outer = len(array.shape) - made.dim()
    if outer not in (-1, 0, 1) or 0 in array.shape:
        raise InputError(
            f"{name} has an array of the shape {list(array.shape)}, which fits no input of the "
            "model. Store each input under its name, with a row for each sample."
        )
    first = array.read(...)[None] if outer < 0 or not array.shape else array.read(slice(0, 1))
    first = first[0] if outer > 0 else first
    if made is not None:
        return first.to(made.dtype)
    if first.is_floating_point():
        return first.float()
    return first if first.dtype == torch.bool else first.long()
