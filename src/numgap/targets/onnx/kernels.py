"""Says which ONNX nodes computed each observed tensor."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from numgap.ir.graph import ReferenceGraph, Role
from numgap.ir.trace import Kernel
from numgap.targets.onnx import blocked_layout
from numgap.targets.onnx.model_graph import ModelGraph
from numgap.targets.onnx.probes import OnnxProbe

_SIZES = ("Shape", "Size")
_PLUMBING = (
    *("Cast", "CastLike", "Constant", "Expand", "Flatten", "Identity", "ReorderInput"),
    *("ReorderOutput", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
    *("DequantizeLinear", "QuantizeLinear"),
)
# Standard operators that optimizers merge others into. Beside the rest, one has only gone missing.
_ABSORBING = (
    *("AveragePool", "Clip", "Conv", "ConvTranspose", "Gelu", "Gemm", "LayerNormalization"),
    *("MaxPool", "QLinearConv", "RMSNormalization", "SimplifiedLayerNormalization"),
)
_MOST_NAMED = 4


def describe_kernels(
    model: ModelGraph, probes: Mapping[str, OnnxProbe], graph: ReferenceGraph, owner: str
) -> dict[str, Kernel]:
    observed = {probe.value for probe in probes.values()}
    computed = _computed_from_inputs(model)
    order = {id(node): index for index, node in enumerate(model.nodes)}
    kernels = {}
    for name, probe in probes.items():
        nodes = _nodes_behind(model, probe.value, computed, observed)
        nodes.sort(key=lambda node: order[id(node)])
        working = [node for node in nodes if node.op_type not in _PLUMBING] or nodes[-1:]
        labels = list(dict.fromkeys(map(_label, working)))
        label = (
            " + ".join(labels) if len(labels) <= _MOST_NAMED else f"subgraph of {len(nodes)} nodes"
        )
        fused = _can_be_fusion(working) and _follows_hidden_call(graph, name, probes)
        kernels[name] = Kernel(f"{owner} {label}", fused=fused)
    return kernels


def _label(node: Any) -> str:
    return f"NCHWc {node.op_type}" if node.domain == blocked_layout.DOMAIN else node.op_type


def _can_be_fusion(nodes: list[Any]) -> bool:
    is_runtimes_own = any(node.domain.startswith("com.microsoft") for node in nodes)
    return is_runtimes_own or (len(nodes) == 1 and nodes[0].op_type in _ABSORBING)


def _computed_from_inputs(model: ModelGraph) -> set[str]:
    """Leaves out what only works out sizes or constants."""
    values = set(model.inputs)
    for node in model.nodes:
        has_body = any(a.HasField("g") for a in node.attribute)
        if has_body or (node.op_type not in _SIZES and values.intersection(node.input)):
            values.update(filter(None, node.output))
    return values


def _nodes_behind(model: ModelGraph, end: str, computed: set[str], observed: set[str]) -> list[Any]:
    nodes: dict[int, Any] = {}
    pending = [end]
    while pending:
        node = model.producers.get(pending.pop())
        if node is not None and id(node) not in nodes:
            nodes[id(node)] = node
            pending += [v for v in node.input if v in computed and v not in observed]
    return list(nodes.values())


def _follows_hidden_call(graph: ReferenceGraph, name: str, observed: Container[str]) -> bool:
    """The tensor is the first that is seen after more than one operator."""
    calls, seen, pending = 0, {name}, [graph.ops[name]]
    while pending and calls < 2:
        op = pending.pop()
        calls += op.role is Role.CALL and op.operator.op.startswith("aten.")
        for source in map(graph.ops.__getitem__, op.inputs):
            if not (source.name in seen or source.name in observed):
                seen.add(source.name)
                pending += [] if source.is_constant or source.is_size else [source]
    return calls > 1
