"""Estimates how much the format of a compressed weight can have changed it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from numgap.formats.coreml.mil import Literal, Operation
from numgap.numerics.metrics import rms
from numgap.targets.coreml.simulator.interpreter import tensor_of

# Not every scheme prunes the smallest weights alone, so the smallest that was kept is no bound.
_PRUNED_QUANTILE = 0.25


class Compression(NamedTuple):
    format: str
    error: float
    """The RMS error, as a fraction of the weight's RMS."""


def is_compressed(name: str, producers: Mapping[str, Operation]) -> bool:
    return any(_decompressing(name, producers))


def compression_of(
    name: str, producers: Mapping[str, Operation], constants: Mapping[str, Tensor]
) -> Compression | None:
    """`name` is a constant, and `constants` has the values of them all."""
    weight = constants[name]
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or not weight.any():
        return None
    steps = [_step(op, weight.float(), constants) for op in _decompressing(name, producers)]
    if not (found := [step for step in steps if step]):
        return None
    error = math.hypot(*(size for _, size in found)) / rms(weight)
    return Compression(" and ".join(dict.fromkeys(format for format, _ in found)), error)


def _decompressing(name: str, producers: Mapping[str, Operation]) -> Iterator[Operation]:
    op = producers[name]
    if op.kind.startswith("constexpr_"):
        yield op
    for source in {producers[source]: source for source in op.sources}.values():
        yield from _decompressing(source, producers)


def _step(
    op: Operation, weight: Tensor, constants: Mapping[str, Tensor]
) -> tuple[str, float] | None:
    """Return the format of one step of the compression, and its absolute RMS error."""

    def given(parameter: str) -> Tensor:
        [item] = op.inputs[parameter]
        return (constants[item] if isinstance(item, str) else tensor_of(item)).float()

    if "scale" in op.inputs:
        codes = next(op.inputs[p][0] for p in op.inputs if p.endswith("data"))
        dtype = codes.dtype if isinstance(codes, Literal) else "integers"
        return dtype, rms(given("scale")) / math.sqrt(12)
    if "lut" in op.inputs:
        table = given("lut")
        entries, width = table.shape[-2:] if table.dim() > 1 else (len(table), 1)
        # A table that fits a bell curve loses about this much; an even one, what its gaps allow.
        fitted = 1.65 * rms(weight) / entries ** (1 / width)
        span = (table.max() - table.min()).item() / entries ** (1 / width)
        return f"a palette of {entries}", min(max(fitted, span / math.sqrt(12)), rms(weight))
    if "mask" in op.inputs:
        kept = weight[weight != 0].abs()
        size = torch.kthvalue(kept, max(int(_PRUNED_QUANTILE * len(kept)), 1)).values.item()
        return "a pruned form", size * math.sqrt(1 - len(kept) / weight.numel())
    return None
