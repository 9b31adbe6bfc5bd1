"""The quantized linear layers and convolutions whose weights a recipe can change."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role
from numgap.numerics.layer_weights import WeightFormat
from numgap.op_traits import LAYERS

_MOST_PATCHES = 1024


@dataclass(frozen=True, eq=False)
class WeightedLayer:
    op: Op
    weight_qdq: Op
    weight: Tensor
    format: WeightFormat
    bias: Tensor | None
    groups: int
    source: str
    """The tensor that it reads, before that is rounded."""

    @property
    def dim(self) -> int:
        """Where the channels lie in its input and its result, counted from the end."""
        return 1 - self.weight.dim()

    @property
    def gram_key(self) -> str:
        """Linear layers that read one tensor share the products of their inputs."""
        return self.source if self.dim == -1 else self.op.name

    def by_column(self, channels: Tensor) -> Tensor:
        """Spreads a value for each input channel so that it broadcasts against the weight."""
        by_group = channels.reshape(self.groups, -1, *[1] * (self.weight.dim() - 2))
        rows = len(self.weight) // self.groups if self.groups > 1 else 1
        return by_group.repeat_interleave(rows, 0)

    def by_row(self, channels: Tensor) -> Tensor:
        return channels.reshape(-1, *[1] * (self.weight.dim() - 1))

    def patches(self, given: Tensor) -> Tensor | None:
        """Some of the vectors that a convolution's rows meet, as (groups, vectors, columns)."""
        arguments, spatial = self.op.named_arguments(), self.weight.dim() - 2
        if spatial > 2 or isinstance(arguments.get("padding"), str):
            return None

        def pair(sizes: Any, default: int) -> tuple[int, ...]:
            return (*[default] * (2 - spatial), *(list(sizes or [default]) * spatial)[:spatial])

        defaults = {"dilation": 1, "padding": 0, "stride": 1}
        how = {name: pair(arguments.get(name), default) for name, default in defaults.items()}
        images = given.reshape(-1, given.shape[self.dim], *pair(given.shape[self.dim + 1 :], 1))
        columns = F.unfold(images, pair(self.weight.shape[2:], 1), **how).transpose(0, 1).flatten(1)
        kept = torch.randperm(columns.shape[1])[:_MOST_PATCHES]
        return columns[:, kept].unflatten(0, (self.groups, -1)).mT


def find_layers(graph: ReferenceGraph) -> list[WeightedLayer]:
    """Leaves out layers that share a quantized weight, since each would need its own copy."""
    found = (_layer(graph, op) for op in graph.ops.values() if traits.short_name(op) in LAYERS)
    layers = list(filter(None, found))
    readers = Counter(layer.weight.data_ptr() for layer in layers)
    return [layer for layer in layers if readers[layer.weight.data_ptr()] == 1]


def _layer(graph: ReferenceGraph, op: Op) -> WeightedLayer | None:
    given = op.named_arguments()
    operands = (given.get(name) for name in ("input", "weight", "bias"))
    source, pair, bias = (graph.ops[o.name] if isinstance(o, Ref) else None for o in operands)
    if not (op.address and source and pair and pair.qdq) or op.is_constant:
        return None
    stored = graph.ops[pair.inputs[0]]
    if stored.role is not Role.CONSTANT or (bias and bias.role is not Role.CONSTANT):
        return None
    if len(graph.users[pair.name]) > 1 or pair.qdq.refitted is not None:
        return None
    if (format_ := _format(pair, stored.value)) is None:
        return None
    name = source.inputs[0] if source.qdq else source.name
    return WeightedLayer(
        op, pair, stored.value, format_, getattr(bias, "value", None), given.get("groups", 1), name
    )


def _format(pair: Op, weight: Tensor) -> WeightFormat | None:
    assert pair.qdq is not None
    block, qparams = pair.qdq.block(weight), pair.qdq.qparams(weight)
    is_plain = weight.dtype is torch.float32 and weight.dim() > 1 and bool(weight.isfinite().all())
    if not (block and is_plain and -128 <= qparams.qmin < 0) or qparams.zero_point.any():
        return None
    if block == list(weight.shape) and len(weight) > 1:
        return WeightFormat(qparams.qmin, qparams.qmax, None)
    if block == [1, *weight.shape[1:]] and qparams.levels > 16:
        return WeightFormat(qparams.qmin, qparams.qmax, weight[0].numel())
    # Kernels for weights in groups keep the scales in bfloat16.
    is_grouped = weight.dim() == 2 and block[0] == 1
    return (
        WeightFormat(qparams.qmin, qparams.qmax, block[1], torch.bfloat16) if is_grouped else None
    )
