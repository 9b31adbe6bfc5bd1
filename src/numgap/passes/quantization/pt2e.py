"""Runs PT2E quantization so that the float weights stay in the graph."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule

from numgap.errors import InputError, require, summarize
from numgap.frontend.export.graph_builder import attribute
from numgap.frontend.export.node_provenance import describe, op_name
from numgap.ir.inputs import Inputs
from numgap.numerics.metrics import identical
from numgap.passes.quantization.int4_weights import fold_grouped_weights
from numgap.results.source.provenance import Operator


def quantize(
    module: GraphModule, quantizer: Any, samples: Iterable[Inputs], state: Iterable[str]
) -> tuple[GraphModule, dict[str, Operator]]:
    """The quantized module, and the batch norms that were folded away, by the node before each.

    `state` names the buffers that a call changes; calibration leaves them as they were.
    """
    require("torchao", extra="executorch", purpose="Quantization")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    if not hasattr(quantizer, "annotate"):
        raise InputError(
            f"The quantizer is of type {type(quantizer).__name__}. "
            "Give a PT2E quantizer, such as XNNPACKQuantizer().set_global(config)."
        )
    initial = {path: attribute(module, path) for path in state}
    # The module shares its weights with the model, and a quantizer may rescale them in place.
    shared = _tensors(module)
    _reset(module, shared)
    norms = [
        (node.args[0].name, describe(node))
        for node in module.graph.nodes
        if "batch_norm" in op_name(node)
    ]
    try:
        prepared = prepare_pt2e(module, quantizer)
        kept = {node.name for node in prepared.graph.nodes}
        with torch.no_grad():
            for sample in samples:
                args, kwargs = sample.copy()
                prepared(*args, **kwargs)
        _reset(prepared, initial)
        converted = convert_pt2e(prepared, fold_quantize=False)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Quantization failed with {summarize(error.__cause__ or error)}\n"
            "Narrow the quantizer to the layers that it supports, or compare in float."
        ) from error
    # Copies that came through unchanged are given up again, to save their memory.
    for path, tensor in _tensors(converted).items():
        if path in shared and path not in initial and identical(shared[path], tensor):
            tensor.data = shared[path].data
    return converted, {feeder: norm for feeder, norm in norms if norm.name not in kept}


def without_idle_patterns(quantizer: Any, module: GraphModule) -> Any:
    """XNNPACK's quantizer takes seconds to trace its batch norm patterns, needed or not."""
    is_stock = type(quantizer).__name__ == "XNNPACKQuantizer"
    patterns = getattr(quantizer, "SUPPORTED_PATTERNS", None)
    if not (is_stock and patterns) or any("batch_norm" in op_name(n) for n in module.graph.nodes):
        return quantizer
    lighter = copy.copy(quantizer)
    lighter.SUPPORTED_PATTERNS = [pattern for pattern in patterns if "_bn" not in pattern.name]
    return lighter


def fold_weights(module: GraphModule) -> None:
    """The step of `convert_pt2e` that `quantize` leaves out: store the weights as integers."""
    from torchao.quantization.pt2e.constant_fold import constant_fold
    from torchao.quantization.pt2e.quantize_pt2e import _quant_node_constraint

    fold_grouped_weights(module)
    constant_fold(module, _quant_node_constraint)


def _tensors(module: GraphModule) -> dict[str, torch.Tensor]:
    paths = (node.target for node in module.graph.find_nodes(op="get_attr"))
    values = {path: attribute(module, path) for path in paths}
    return {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}


def _reset(module: GraphModule, initial: dict[str, torch.Tensor]) -> None:
    for path, tensor in initial.items():
        owner, _, name = path.rpartition(".")
        fresh = tensor.detach().clone()
        if isinstance(tensor, torch.nn.Parameter):
            fresh = torch.nn.Parameter(fresh, tensor.requires_grad)
        setattr(module.get_submodule(owner), name, fresh)
