"""Gives an ONNX file the model's inputs, whatever it calls them."""

from __future__ import annotations

from typing import Any

import numpy
import torch
from torch import Tensor

from numgap.errors import InputError
from numgap.ir.inputs import Inputs
from numgap.loading.data.fitting import slots_of
from numgap.targets.onnx.model_graph import ModelGraph

_IMPLIED = ("attention_mask", "token_type_ids", "position_ids")


def feeds_for(file: ModelGraph, model: Any, sample: Inputs, notes: list[str]) -> dict[str, Any]:
    """Inputs go by name, and else in order. Those that transformers would make up are made up."""
    free = {slot.name: slot.example.detach().cpu() for slot in slots_of(model, sample)}
    declared = [value for value in file.graph.inputs if value.name in file.fed]
    first = next(iter(free.values()), None)
    given = {value.name: free.pop(value.name) for value in declared if value.name in free}
    lacking = [value for value in declared if value.name not in given]
    for value in lacking:
        is_implied = value.name in _IMPLIED or value.name.startswith("past_key_values")
        if is_implied and first is not None and len(free) < len(lacking):
            given[value.name] = _implied(value, first)
    for value in (value for value in lacking if value.name not in given):
        if not free:
            raise InputError(
                f"{file.path} takes {', '.join(file.fed)}, and the model's inputs have nothing for "
                f"{value.name}. Give the model the same inputs, if need be in a wrapper."
            )
        given[value.name] = free.pop(next(iter(free)))
    if free:
        notes.append(f"The file has no input for the model's {', '.join(free)}.")
    return {value.name: _as_declared(file, value, given[value.name]) for value in declared}


def _implied(value: Any, tokens: Tensor) -> Tensor:
    if value.name == "position_ids":
        return torch.arange(tokens.shape[-1]).expand(tokens.shape)
    if value.name in _IMPLIED:
        return torch.full(tokens.shape, value.name == "attention_mask")
    # An empty cache.
    _, *others = (size if isinstance(size, int) else 0 for size in value.shape)
    return torch.zeros(len(tokens), *others)


def _as_declared(file: ModelGraph, value: Any, tensor: Tensor) -> Any:
    dtype = value.dtype.numpy()
    if dtype.type.__module__ != "numpy":
        raise InputError(
            f"{file.path} takes {value.name} as {dtype.name}, which numgap cannot hand to ONNX "
            "Runtime. Export it with float32 or float16 inputs."
        )
    sizes = tensor.shape if value.shape is None else list(value.shape)
    pairs = zip(sizes, tensor.shape, strict=False)
    if len(sizes) != tensor.dim() or any(isinstance(a, int) and 0 <= a != b for a, b in pairs):
        raise InputError(
            f"{file.path} takes {value.name} in the shape [{', '.join(map(str, sizes))}], and the "
            f"model's input has {list(tensor.shape)}. Give inputs of the file's shape."
        )
    tensor = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    return numpy.array(tensor.numpy(), dtype, order="C")
