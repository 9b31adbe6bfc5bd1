"""Works out which graph node each value inside an XNNPACK delegate is the result of.

An XNNPACK node carries the debug handle of the first operator fused into it, while its output is
the result of the last. The analysis checks these readings and discards any that do not hold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from numgap.formats.executorch.xnnpack_blob import (
    MOVE_NODES,
    NO_HANDLE,
    XnnNode,
    XnnpackBlob,
    XnnValue,
    operators_for,
)
from numgap.op_traits import BATCH_NORMS, CLAMPS
from numgap.targets.executorch.probing.dataflow import Flow

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_ALWAYS_NHWC = ("Conv", "DepthwiseConv", "Pooling", "Resize")
_FUSED = CLAMPS | BATCH_NORMS
_PASSED_ON = {"getitem", "clone", "_clone_dim_order", "_to_dim_order_copy"}
# Nodes that the back end's passes make anew have no handle.
_REWRITTEN = ("FullyConnected", "StaticResizeBilinear2D", "ScaledDotProductAttention")


@dataclass(frozen=True)
class XnnReading:
    flow: Flow
    value: XnnValue
    node: XnnNode
    fused: bool
    channels_last: bool


def read_values(blob: XnnpackBlob, flows: Sequence[Flow], call: Node) -> Iterator[XnnReading]:
    """`flows` are the nodes of the delegate that `call` calls."""
    groups: dict[int, list[Flow]] = defaultdict(list)
    for flow in flows:
        groups[_handle(flow)].append(flow)
    nodes = _nodes_by_handle(blob, groups)
    given = [getattr(argument, "meta", {}).get("val") for argument in call.args[1:]]
    turned = {index for index, value in enumerate(given) if _has_channels_last(value)}
    channels_last = channels_last_values(blob, turned)
    for handle, own_nodes in nodes.items():
        members = groups.get(handle, [])
        ends = [flow for flow in members if any(user not in members for user in flow.users)]
        if len(ends) == 1:
            kept = [n for n in own_nodes if n.kind not in MOVE_NODES or ends[0].only_moves]
            own_nodes = kept[-1:]
        if len(ends) != len(own_nodes):
            continue
        for first, node in zip(ends, own_nodes, strict=True):
            value = blob.values[node.output]
            flow, fused = _last_absorbed(first, value, nodes)
            is_nhwc = _is_nhwc(value, flow, node.output in channels_last)
            yield XnnReading(flow, value, node, fused, is_nhwc)


def _handle(flow: Flow) -> int:
    return flow.node.meta.get("debug_handle") or NO_HANDLE


def _nodes_by_handle(blob: XnnpackBlob, groups: dict[int, list[Flow]]) -> dict[int, list[XnnNode]]:
    nodes: dict[int, list[XnnNode]] = defaultdict(list)
    for node in blob.nodes:
        nodes[node.debug_handle].append(node)
    orphans = nodes.pop(NO_HANDLE, [])
    for kind in _REWRITTEN:
        candidates = [node for node in orphans if node.kind == kind]
        handles = [
            handle
            for handle, members in groups.items()
            if any(flow.op in operators_for(kind) for flow in members)
            and not any(node.kind == kind for node in nodes.get(handle, ()))
        ]
        if len(candidates) == len(handles):
            for handle, node in zip(handles, candidates, strict=True):
                nodes[handle] = sorted([*nodes[handle], node], key=blob.nodes.index)
    _adopt_norms(blob, groups, nodes, orphans)
    return dict(nodes)


def _adopt_norms(
    blob: XnnpackBlob,
    groups: dict[int, list[Flow]],
    nodes: dict[int, list[XnnNode]],
    orphans: list[XnnNode],
) -> None:
    """A batch norm that is not fused becomes a convolution that reads its input's node."""
    producers = {node.output: node for node in blob.nodes}
    for orphan in orphans:
        source = producers.get(orphan.inputs[0]) if "Conv2d" in orphan.kind else None
        while source is not None and source.kind in MOVE_NODES and source in orphans:
            source = producers.get(source.inputs[0])
        pending = [f for handle, own in nodes.items() if source in own for f in groups[handle]]
        while pending:
            flow = pending.pop()
            for user in flow.users:
                if _handle(user) in nodes or user.call is not flow.call:
                    continue
                if user.op in BATCH_NORMS:
                    nodes[_handle(user)], pending = [orphan], []
                    break
                pending += [user] if user.op in _FUSED | _PASSED_ON else []


def _last_absorbed(
    flow: Flow, value: XnnValue, nodes: dict[int, list[XnnNode]]
) -> tuple[Flow, bool]:
    """Follow the operators that left no node of their own."""
    fused = False
    while flow.op != "quantize_per_tensor" and len({user.origin for user in flow.users}) == 1:
        user = flow.users[0]
        is_implied = user.op == "quantize_per_tensor" and value.scale is not None
        if user.call is not flow.call or _handle(user) in nodes:
            break
        if not is_implied and user.op not in _FUSED | _PASSED_ON:
            break
        flow, fused = user, fused or user.op in _FUSED
    return flow, fused


def channels_last_values(blob: XnnpackBlob, arguments: set[int]) -> set[int]:
    """`arguments` are the positions of the call's channels-last inputs."""
    found = {v.id for v in blob.values.values() if v.is_input and v.external_id in arguments}
    for node in blob.nodes:
        if node.debug_handle == NO_HANDLE and node.permutation in (_TO_NHWC, _TO_NCHW):
            is_nhwc = node.permutation == _TO_NHWC
        elif node.kind != "Convert" and any(part in node.kind for part in _ALWAYS_NHWC):
            is_nhwc = True
        else:
            is_nhwc = node.kind != "StaticReshape" and not found.isdisjoint(node.inputs)
        if is_nhwc and len(blob.values[node.output].dims) == 4:
            found.add(node.output)
    return found


def _has_channels_last(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.dim() != 4:
        return False
    strides = [getattr(getattr(stride, "node", None), "hint", stride) for stride in value.stride()]
    return strides[1] == 1 and strides[3] != 1


def _is_nhwc(value: XnnValue, flow: Flow, by_structure: bool) -> bool:
    """Tell the layout from the sizes where they differ, and else from the graph's structure."""
    shape = getattr(flow.node.meta.get("val"), "shape", ())
    if len(shape) != 4 or len(value.dims) != 4:
        return by_structure

    def fits(order: Sequence[int]) -> bool:
        pairs = zip(value.dims, (shape[dim] for dim in order), strict=True)
        return all(not isinstance(size, int) or size == bound for bound, size in pairs)

    return by_structure if fits(_TO_NHWC) == fits(range(4)) else fits(_TO_NHWC)
