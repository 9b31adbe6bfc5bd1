"""Finds the nodes and calls that compute nothing, which one side may have without the other."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from numgap.matching.raw_graph import RawNode
from numgap.op_traits import CASTS, RESHAPES
from numgap.targets.executorch.prebuilt.calls import LoweredCall
from numgap.targets.executorch.prebuilt.listing import XNNPACK, is_reshape

_LEAVE_NO_NODE = (
    RESHAPES | CASTS | {"", "copy", "lift_fresh", "sym_size", "_assert_tensor_metadata"}
)


def without_plumbing(nodes: Sequence[RawNode]) -> list[RawNode]:
    kept = [node for node in nodes if not _is_plumbing(node)]
    # Attention is lowered with two permutations at its end, of which one undoes the other.
    for node in [node for node in kept if order_of(node)]:
        earlier = node.inputs[0].producer
        while earlier and is_reshape(earlier.name) and earlier.inputs:
            earlier = earlier.inputs[0].producer
        if earlier and earlier in kept and node in kept and _undoes(node, earlier):
            kept = [other for other in kept if other not in (node, earlier)]
    return kept


def leaves_no_node(call: LoweredCall) -> bool:
    if call.name == "permute":
        return not reordering(call.result.shape, call.arguments["dims"])
    if call.name == "slice":
        return bool(call.result.shape == call.operands[0].tensor.shape)
    is_cast = call.name == "_to_copy" and call.result.dtype != call.operands[0].tensor.dtype
    return call.name in _LEAVE_NO_NODE and not is_cast


def order_of(node: RawNode) -> list[int] | None:
    if node.name not in ("permute_copy", "StaticTranspose"):
        return None
    order = node.arguments["perm"] if node.runtime == XNNPACK else node.arguments[1]
    return [dim % len(order) for dim in order]


def reordering(result_shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Return the permutation of the dimensions longer than 1, or [] if they stay in order."""
    long = [dim % len(order) for dim, size in zip(order, result_shape, strict=True) if size != 1]
    return [] if long == sorted(long) else [sorted(long).index(dim) for dim in long]


def _is_plumbing(node: RawNode) -> bool:
    if not node.only_moves or not node.inputs or not node.outputs:
        return is_reshape(node.name) or node.name.startswith("choose_qparams")
    source, result = node.inputs[0], node.outputs[0]
    if is_reshape(node.name) or node.is_inserted or not source.varies:
        return True
    if (order := order_of(node)) is not None:
        return not reordering(result.shape, order)
    return not node.name.startswith("_to_") or source.dtype == result.dtype


def _undoes(node: RawNode, earlier: RawNode) -> bool:
    size = node.outputs[0].size
    if order_of(earlier) is None or earlier.outputs[0].size != size:
        return False
    return _permuted(_permuted(torch.arange(size), earlier), node).equal(torch.arange(size))


def _permuted(flat: Tensor, node: RawNode) -> Tensor:
    order, shape = order_of(node) or [], node.outputs[0].shape
    return (
        flat.view([shape[order.index(dim)] for dim in range(len(order))]).permute(order).flatten()
    )
