"""Says which ONNX nodes computed each observed tensor."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from numgap.ir.graph import Op, ReferenceGraph, Role
from numgap.ir.trace import Kernel
from numgap.targets.onnx import blocked_layout
from numgap.targets.onnx.model_graph import MOVES, ModelGraph
from numgap.targets.onnx.probes import OnnxProbe
from numgap.traversal import reachable

_SIZES = ("Shape", "Size")
_PLUMBING = MOVES | {"Cast", "CastLike", "Constant", "Expand", "Flatten", "Identity"}
_PLUMBING |= {"DequantizeLinear", "QuantizeLinear"}
# Standard operators that optimizers merge others into. Beside the rest, one has only gone missing.
_ABSORBING = (
    *("AveragePool", "Clip", "Conv", "ConvTranspose", "Gelu", "Gemm", "LayerNormalization"),
    *("MaxPool", "QLinearConv", "RMSNormalization", "SimplifiedLayerNormalization"),
)
_MOST_NAMED = 4


def describe_kernels(
    model: ModelGraph, probes: Mapping[str, OnnxProbe], graph: ReferenceGraph, owner: str
) -> dict[str, Kernel]:
    hidden = _computed_from_inputs(model) - {model.computed[p.value] for p in probes.values()}
    order = {node: index for index, node in enumerate(model.graph)}

    def sources(node: Any) -> list[Any]:
        return [value.producer() for value in node.inputs if value in hidden and value.producer()]

    kernels = {}
    for name, probe in probes.items():
        last = model.computed[probe.value].producer()
        nodes = sorted(reachable([last], sources), key=order.__getitem__)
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


def _computed_from_inputs(model: ModelGraph) -> set[Any]:
    """Return the values that depend on the inputs' elements, and not only on their sizes."""
    values = set(model.graph.inputs)
    for node in model.graph:
        has_body = any(a.type.name == "GRAPH" for a in node.attributes.values())
        if has_body or (node.op_type not in _SIZES and values.intersection(node.inputs)):
            values.update(node.outputs)
    return values


def _follows_hidden_call(graph: ReferenceGraph, name: str, observed: Container[str]) -> bool:
    """Tell whether the tensor is the first that is observed after more than one operator."""

    def hidden_sources(op: Op) -> list[Op]:
        sources = (graph.ops[source] for source in op.inputs if source not in observed)
        return [source for source in sources if not (source.is_constant or source.is_size)]

    ops = reachable([graph.ops[name]], hidden_sources)
    return sum(op.role is Role.CALL and op.operator.op.startswith("aten.") for op in ops) > 1
