"""Finds the sets of quantized tensors that can be divided by one scale for each channel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, Ref, Role, Values
from numgap.ir.store import is_dense
from numgap.passes.program import Reference
from numgap.repair.fitting.layers import WeightedLayer
from numgap.traversal import reachable

_OPERATOR_BYTES = 400


class ScalePath(NamedTuple):
    """How scales pass through an operator. Dimensions are counted from the end."""

    operands: Mapping[str, int]
    dim: int


@dataclass(eq=False)
class ChannelGroup:
    count: int
    dims: dict[str, int] = field(default_factory=dict)
    """The scaled tensors, each with the dimension of its channels."""
    writers: list[WeightedLayer] = field(default_factory=list)
    readers: list[WeightedLayer] = field(default_factory=list)
    passing: dict[Op, ScalePath] = field(default_factory=dict)
    freed: set[str] = field(default_factory=set)
    """The Q/DQ pairs after views that lead to float operators. Scales take them away."""
    borders: set[str] = field(default_factory=set)
    """The tensors at which a float multiplication must divide by the scales, or undo that."""

    @property
    def added_bytes(self) -> int:
        return len(self.borders) * (4 * self.count + _OPERATOR_BYTES)


class _Pinned(Exception):
    """A quantized operator needs the tensor as it is."""


def find_groups(
    program: Reference, layers: Sequence[WeightedLayer], values: Values
) -> list[ChannelGroup]:
    """`values` are those of one call. A group reaches from layers or float operators to others."""
    finder, groups, taken = _GroupFinder(program, layers, values), [], set[str]()
    inputs = [(layer.op.inputs[0], layer.dim) for layer in layers]
    for name, dim in [*inputs, *((layer.op.name, layer.dim) for layer in layers)]:
        if name in taken:
            continue
        try:
            group = finder.group_around(name, dim)
        except _Pinned:
            continue
        is_rounded = any(program.graph.ops[each].qdq for each in group.dims)
        if is_rounded and group.count > 1 and taken.isdisjoint(group.dims):
            groups.append(group)
            taken |= group.dims.keys()
    return groups


class _GroupFinder:
    def __init__(self, program: Reference, layers: Sequence[WeightedLayer], values: Values) -> None:
        self._graph, self._annotated, self._values = program.graph, program.layers, values
        self._layers = {layer.op: layer for layer in layers}
        self._paths = functools.cache(self._find_paths)

    def group_around(self, name: str, dim: int) -> ChannelGroup:
        group, pending = ChannelGroup(self._values[name].shape[dim]), [(name, dim)]
        for name, dim in pending:
            if group.dims.get(name, dim) != dim:
                raise _Pinned
            if name not in group.dims:
                group.dims[name] = dim
                op = self._graph.ops[name]
                pending += self._before(group, op, dim)
                for reader in self._graph.users[name]:
                    pending += self._after(group, op, reader, dim)
        return group

    def _before(self, group: ChannelGroup, op: Op, dim: int) -> Iterator[tuple[str, int]]:
        """Yields the tensors from which the operator's scaled result comes."""
        if op.is_constant or op.role is Role.STATE_READ:
            raise _Pinned
        if op.qdq:
            yield op.inputs[0], dim
        elif op in self._layers and self._layers[op].dim == dim:
            group.writers.append(self._layers[op])
        elif self._is_quantized(op) or self._comes_from_layer(op, group.count, dim):
            path = next((path for path in self._paths(op, group.count) if path.dim == dim), None)
            if path is None or group.passing.setdefault(op, path) != path:
                raise _Pinned
            yield from path.operands.items()
        elif not self._has_gain(op, dim):
            group.borders.add(op.name)

    def _after(
        self, group: ChannelGroup, op: Op, reader: Op, dim: int
    ) -> Iterator[tuple[str, int]]:
        """Yields the reader's result, if that is scaled too."""
        if reader.qdq:
            yield reader.name, dim
        elif reader in self._layers and self._layers[reader].dim == dim:
            group.readers.append(self._layers[reader])
        elif self._is_quantized(reader):
            paths = (
                path
                for path in self._paths(reader, group.count)
                if path.operands.get(op.name) == dim
            )
            if (path := next(paths, None)) is None:
                group.freed.update(self._views_to_float(reader))
                group.borders.add(op.name)
            elif group.passing.setdefault(reader, path) == path:
                yield reader.name, path.dim
            else:
                raise _Pinned
        elif not (reader.is_size or reader in group.passing):
            group.borders.add(op.name)

    def _has_gain(self, op: Op, dim: int) -> bool:
        """Whether it is a norm's last step, whose weight can take scales in."""
        has_weight = any(self._graph.ops[name].role is Role.CONSTANT for name in op.inputs)
        return (
            has_weight and dim == -1 and traits.short_name(op) in ("layer_norm", "mul", "rms_norm")
        )

    def _is_quantized(self, op: Op) -> bool:
        has_integer_weight = any(self._graph.ops[name].is_weight_qdq for name in op.inputs)
        return op.role is Role.CALL and (has_integer_weight or op.address in self._annotated)

    def _views_to_float(self, view: Op) -> Iterator[str]:
        def later(op: Op) -> Iterator[Op]:
            return (u for u in self._graph.users[op.name] if u.qdq or self._is_quantized(u))

        for op in reachable([view], later):
            if not traits.is_exact(op) or len(self._floats(op)) > 1:
                raise _Pinned
            yield from [op.name] * bool(op.qdq)

    def _comes_from_layer(self, op: Op, count: int, dim: int) -> bool:
        """Whether float operators with one reader each lead back to a layer, as a gate's do."""
        if op.role is not Role.CALL or sum(not u.is_size for u in self._graph.users[op.name]) > 1:
            return False
        if op in self._layers:
            return self._layers[op].dim == dim
        path = next((path for path in self._paths(op, count) if path.dim == dim), None)
        return path is not None and all(
            self._comes_from_layer(self._graph.ops[name], count, own)
            for name, own in path.operands.items()
        )

    def _floats(self, op: Op) -> list[str]:
        """The first two operands, as far as they are float tensors."""
        names = (each.name for each in op.args[:2] if isinstance(each, Ref))
        return [n for n in names if is_dense(t := self._values[n]) and t.is_floating_point()]

    def _find_paths(self, op: Op, count: int) -> list[ScalePath]:
        """Tries the operator on random values, which needs no table of operators."""
        result, names = self._values[op.name], self._floats(op)
        if not (op.address and names and is_dense(result)) or traits.has_weights(op):
            return []
        given = dict(self._values)
        for name in names:
            shape = self._values[name].shape
            given[name] = torch.randn(shape) * 10 ** (4 * torch.rand(shape) - 2)
        try:
            plain = op.apply(given)
        except (RuntimeError, IndexError):
            return []  # It has a domain, as a Cholesky factorization has.
        scales = 2.0 ** torch.randint(-4, 5, (count,))
        scales[:2] = torch.tensor([0.5, 4.0])[:count]

        def dims(tensor: Tensor) -> list[int]:
            return [dim for dim in range(-tensor.dim(), 0) if tensor.shape[dim] == count]

        # A product takes its scales from the larger operand, or else from a layer's.
        first = max(names, key=lambda n: (self._values[n].numel(), self._is_layers_result(n)))
        paths = []
        for scaled in dict.fromkeys([tuple(names), (first,)]):
            for dim in (d for d in dims(given[first]) if all(d in dims(given[n]) for n in scaled)):
                seen = op.apply(given | {n: given[n] * along(scales, dim) for n in scaled})
                # Powers of two leave every rounding as it was.
                kept = (own for own in dims(result) if seen.equal(plain * along(scales, own)))
                paths += [ScalePath(dict.fromkeys(scaled, dim), own) for own in kept]
        return paths

    def _is_layers_result(self, name: str) -> bool:
        op = self._graph.ops[name]
        return self._is_layers_result(op.inputs[0]) if op.qdq else op in self._layers


def along(channels: Tensor, dim: int) -> Tensor:
    """Shapes a value for each channel to broadcast along a dimension, counted from the end."""
    return channels.reshape(-1, *[1] * (-1 - dim))
