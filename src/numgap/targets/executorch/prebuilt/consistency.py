"""Tells a fault from a file that was built from another model.

Both make a site's result differ. It is a fault only if the file's nodes there ask for the model's
operators, with the model's arguments and weights, on the same inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.formats.executorch.pte import PteFile
from numgap.ir.graph import Op, ReferenceGraph, Role, Values
from numgap.matching.raw_graph import RawGraph, RawNode, RawTensor, nodes_to
from numgap.op_traits import WEIGHTED
from numgap.targets.executorch.prebuilt.agreement import (
    agrees,
    bounds_of,
    is_close,
    leaves_no_node,
    without_plumbing,
)
from numgap.targets.executorch.prebuilt.calls import LoweredCall, Operand, Roots, calls_of
from numgap.targets.executorch.prebuilt.stored import is_among, parts_of, stored_in
from numgap.traversal import reachable


class PteSite:
    """`ops` lead from the observed `inputs` and from constants to the last, which looks wrong."""

    def __init__(
        self,
        graph: ReferenceGraph,
        raw_graph: RawGraph,
        data: PteFile,
        matched: Mapping[str, RawTensor],
        ops: Sequence[Op],
        values: Values,
        observed: set[str],
    ) -> None:
        self._graph, self._ops, self._values = graph, ops, values
        self._data, self._matched, self._buffers = data, matched, raw_graph.buffers
        end, outputs = ops[-1], graph.with_role(Role.OUTPUT)
        if end.role is Role.OUTPUT:
            self._end = raw_graph.outputs[outputs.index(end) - len(outputs)]
        else:
            self._end = matched[end.name]
        others = {n: s for n, s in matched.items() if n in observed and n != end.name}
        self._known = set(others.values())
        self._roots: dict[str, Roots] = {}
        for op in ops:
            for name in op.inputs:
                self._roots.setdefault(name, _root(others.get(name)))
            given = () if op.is_size else (self._roots[name] for name in op.inputs)
            self._roots[op.name] = frozenset().union(*given)
        self._roots_of = functools.cache(self._find_roots)

    @torch.no_grad()
    def doubts(self) -> Iterator[str]:
        """Yield what the file has here and the model has not, or the other way round."""
        end = self._ops[-1]
        if self._end is None:
            yield "returns another number"
            return
        if end.role in (Role.INPUT, Role.STATE_READ):
            if self._end.content is not None and not self._holds(self._end, [end.value]):
                yield f"starts the buffer {end.attribute} with other values"
            return
        nodes, sources = nodes_to(self._end, self._known)
        for node in (node for node in nodes if node.is_closed):
            yield f"has a {node.label}, whose weights and operators numgap cannot read"
        self._calls = [
            calls_of(op, self._values, self._roots) for op in self._ops if op.role is Role.CALL
        ]
        self._all = [part for call in self._calls for part in call.walk()]
        layers = [call for call in self._all if call.name in WEIGHTED]
        norms = (call for call in self._calls if "batch_norm" in call.name)
        self._folded = {norm: list(_folded(norm.arguments, layers)) for norm in norms}
        candidates = list(self._constants())
        for slot in (slot for slot in sources if slot.content is not None and not slot.is_kept):
            if not self._holds(slot, candidates):
                yield "holds other weights or constants"
        yield from self._of_operators(without_plumbing(nodes))
        if self._roots_of(self._end) not in (self._roots[end.name], self._roots_too_late()):
            yield "computes it from other tensors"

    def _holds(self, slot: RawTensor, candidates: Sequence[Tensor]) -> bool:
        return all(is_among(stored, candidates) for stored in stored_in(slot, self._data))

    def _find_roots(self, slot: RawTensor) -> Roots:
        if slot in self._known:
            return _root(slot)
        return frozenset().union(
            *map(self._roots_of, slot.producer.inputs if slot.producer else ())
        )

    def _roots_too_late(self) -> Roots | None:
        """ExecuTorch may fill one buffer from another's new content, where the old was meant."""
        end, slots = self._ops[-1], self._matched
        if end.role is not Role.STATE_WRITE:
            return None
        new = {
            buffer.read: self._find_roots(buffer.written.original)
            for buffer in self._buffers
            if buffer.written is not slots[end.name]
        }
        return frozenset().union(*(new.get(root, {root}) for root in self._roots[end.name]))

    def _of_operators(self, nodes: list[RawNode]) -> Iterator[str]:
        found: set[LoweredCall] = set()
        for node in nodes:
            free = (call for call in self._all if found.isdisjoint(call.walk()))
            call = next((call for call in free if agrees(node, call, self._roots_of)), None)
            norm = self._norm_in(node)
            if call is None and not (norm and node.name == "DepthwiseConv2d"):
                yield f"has {node.label}, which the model has not, or not with these arguments"
            is_layer = node.has_weights and norm is None
            if call and is_layer and len(node.inputs) != len(call.operands):
                yield f"has {node.label} with another bias"
            found.update(part for whole in (call, norm) if whole for part in whole.walk())
            if node.bounds and node.name != "Clamp":
                # XNNPACK takes the clamps that follow a node into it, and keeps the last's bounds.
                clamps = [call for call in self._calls if bounds_of(call) and call not in found]
                fits = [is_close(node.bounds, bounds_of(clamp)) for clamp in clamps]
                if True not in fits:
                    yield f"clamps the result of {node.label} to other bounds"
                    return
                found.update(clamps[: fits.index(True) + 1])

        def missing(call: LoweredCall) -> Iterator[LoweredCall]:
            if call not in found and (call.roots or not self._roots[self._ops[-1].name]):
                yield from (each for part in call.parts for each in missing(part))
                yield from [] if call.parts or leaves_no_node(call) else [call]

        for whole in self._calls:
            # Attention's last two permutations cancel, and may lie past its matched tensor.
            spare = "permute" if whole.name == "scaled_dot_product_attention" else None
            yield from (f"lacks the model's {c.name}" for c in missing(whole) if c.name != spare)

    def _norm_in(self, node: RawNode) -> LoweredCall | None:
        """Return the batch norm that was folded into the node's weight."""
        weight = node.inputs[1].original if node.has_weights and node.inputs[1:] else None
        if weight is None or weight.content is None:
            return None
        return next(
            (norm for norm, made in self._folded.items() if self._holds(weight, made)), None
        )

    def _constants(self) -> Iterator[Tensor]:
        """Yield all that lowering could have stored for this site."""
        ops = self._graph.ops
        constants = [name for op in self._ops for name in op.inputs if ops[name].is_constant]
        for op in map(ops.__getitem__, reachable(constants, lambda name: ops[name].inputs)):
            if isinstance(value := self._values[op.name], Tensor):
                yield value
                yield from parts_of(op, self._values[op.inputs[0]]) if op.qdq else ()
        for call in self._all:
            for leaf in pytree.tree_leaves(call.arguments):
                if isinstance(leaf, int | float):
                    yield torch.tensor(leaf, dtype=torch.float64)
                elif isinstance(leaf, Operand) and not leaf.roots:
                    yield leaf.tensor
        for tensors in self._folded.values():
            yield from tensors


def _root(slot: RawTensor | None) -> Roots:
    return frozenset([slot.original] if slot and slot.varies else [])


def _folded(norm: dict[str, Any], layers: list[LoweredCall]) -> Iterator[Tensor]:
    """Yield a batch norm's factor and offset, alone and folded into each layer's weights."""
    given = {name: v.tensor for name, v in norm.items() if isinstance(v, Operand)}
    if "running_var" not in given:
        return
    factor = given.get("weight", 1) * (given["running_var"] + norm["eps"]).rsqrt()
    offset = given.get("bias", 0) - given["running_mean"] * factor
    yield from (factor, offset)
    for tensor in (o.tensor for layer in layers for o in layer.operands if not o.roots):
        for dim in (dim for dim in range(tensor.dim()) if tensor.shape[dim] == len(factor)):
            scaled = (tensor.movedim(dim, -1) * factor).movedim(-1, dim)
            yield scaled + offset if tensor.dim() == 1 else scaled
