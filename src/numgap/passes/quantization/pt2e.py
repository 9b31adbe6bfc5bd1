"""Runs PT2E quantization so that the float weights stay in the graph."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from numgap.errors import InputError, require, summarize
from numgap.frontend.export.graph_builder import attribute
from numgap.frontend.export.node_provenance import describe, op_name
from numgap.ir.inputs import Inputs
from numgap.ir.store import keep
from numgap.numerics.metrics import identical
from numgap.passes.quantization.int4_weights import fold_affine_weights
from numgap.passes.quantization.scheme import Quantization
from numgap.results.recipe import Change


class Pt2eQuantization(Quantization):
    """Calibrates and converts with a PT2E quantizer, after a recipe's `QUANTIZING` changes."""

    def __init__(
        self,
        quantizer: Any,
        samples: Iterable[Inputs],
        state: Iterable[str],
        changes: Sequence[Change] | None,
    ) -> None:
        """`state` names the buffers that a call changes. Calibration leaves them as they were."""
        super().__init__()
        self._quantizer, self._samples = quantizer, samples
        self._state, self._changes = state, changes

    def requires(self, module: GraphModule) -> None:
        require("torchao", extra="executorch", purpose="Quantization")
        if not hasattr(self._quantizer, "annotate"):
            raise InputError(
                f"The quantizer is of type {type(self._quantizer).__name__}. "
                "Give a PT2E quantizer, such as XNNPACKQuantizer().set_global(config)."
            )

    def apply(self, module: GraphModule) -> GraphModule:
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        from numgap.passes.quantization.recipe_quantizer import ChangedQuantizer

        quantizer = self._quantizer
        initial = {path: attribute(module, path) for path in self._state}
        # Other quantizers than XNNPACK's may rescale the model's own weights in place.
        shared = initial if _is_xnnpacks(quantizer) else _tensors(module)
        _replace_by_copies(module, shared)
        if self._changes is not None:
            quantizer = ChangedQuantizer(quantizer, self._changes, self.layers)
        norms = [(n.args[0].name, describe(n)) for n in module.graph.nodes if _is_batch_norm(n)]
        try:
            prepared = prepare_pt2e(module, quantizer)
            kept = {node.name for node in prepared.graph.nodes}
            with torch.no_grad():
                for sample in self._samples:
                    args, kwargs = sample.copy()
                    prepared(*args, **kwargs)
            _replace_by_copies(prepared, initial)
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
        self.folded = {feeder: norm for feeder, norm in norms if norm.name not in kept}
        return converted

    def fold_weights(self, module: GraphModule) -> None:
        """This is the step of `convert_pt2e` that `apply` leaves out."""
        from torchao.quantization.pt2e.constant_fold import constant_fold
        from torchao.quantization.pt2e.quantize_pt2e import _quant_node_constraint

        fold_affine_weights(module)
        constant_fold(module, _quant_node_constraint)


def without_idle_patterns(quantizer: Any, module: GraphModule) -> Any:
    """XNNPACK's quantizer takes seconds to trace its batch norm patterns, needed or not."""
    patterns = getattr(quantizer, "SUPPORTED_PATTERNS", None)
    if not (_is_xnnpacks(quantizer) and patterns) or any(map(_is_batch_norm, module.graph.nodes)):
        return quantizer
    lighter = copy.copy(quantizer)
    lighter.SUPPORTED_PATTERNS = [pattern for pattern in patterns if "_bn" not in pattern.name]
    return lighter


def _is_xnnpacks(quantizer: Any) -> bool:
    return type(quantizer).__name__ == "XNNPACKQuantizer"


def _is_batch_norm(node: Node) -> bool:
    return "batch_norm" in op_name(node)


def _tensors(module: GraphModule) -> dict[str, torch.Tensor]:
    paths = (node.target for node in module.graph.find_nodes(op="get_attr"))
    values = {path: attribute(module, path) for path in paths}
    return {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}


def _replace_by_copies(module: GraphModule, initial: dict[str, torch.Tensor]) -> None:
    for path, tensor in initial.items():
        owner, _, name = path.rpartition(".")
        fresh = keep(tensor.detach(), copy=True)
        if isinstance(tensor, torch.nn.Parameter):
            fresh = torch.nn.Parameter(fresh, tensor.requires_grad)
        setattr(module.get_submodule(owner), name, fresh)
