"""A model at one stage: its reference graph, and the means to hand it to a target."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from numgap.errors import InputError
from numgap.frontend.export.exporter import export_again, input_values, unlift
from numgap.frontend.export.grad_mode_blocks import inline_wrappers, is_wrapper
from numgap.frontend.export.graph_builder import attribute, build_graph
from numgap.frontend.export.origins import mark_origins
from numgap.ir.graph import ReferenceGraph, Role
from numgap.ir.inputs import Inputs
from numgap.ir.store import keep
from numgap.passes.quantization.annotations import QuantizedLayer
from numgap.passes.quantization.fitted_layers import FittedLayers
from numgap.passes.quantization.pt2e import Pt2eQuantization, without_idle_patterns
from numgap.passes.quantization.scheme import Quantization, restore_original_weights
from numgap.results.recipe import Address, Change
from numgap.results.source.provenance import Operator

_STOCK = ("aten", "higher_order", "prims", "quantized_decomposed", "torchao")


@dataclass
class Reference:
    graph: ReferenceGraph
    _: KW_ONLY
    folded: dict[str, Operator] = field(default_factory=dict)
    """The batch norms that quantization folded away, by the operator that took them in."""
    frozen: set[str] = field(default_factory=set)
    """The Q/DQ pairs of a mutable buffer that quantization has replaced by a constant."""
    layers: dict[Address, QuantizedLayer] = field(default_factory=dict)
    """What the quantizer asked for, before a recipe changed it. Empty without a recipe."""


@dataclass
class Program(Reference):
    module: GraphModule
    export: Callable[[], ExportedProgram]
    """Returns what a target lowers. Call it after `fingerprint`; a cached build never needs it."""
    notes: list[str] = field(default_factory=list)

    @property
    def has_custom_operators(self) -> bool:
        """Whether it calls a custom operator.

        Lowering may take in its code, which the fingerprint cannot see.
        """
        graphs = [m.graph for m in self.module.modules() if isinstance(m, GraphModule)]
        targets = (node.target for graph in graphs for node in graph.nodes)
        return any(getattr(target, "namespace", "aten") not in _STOCK for target in targets)

    @property
    def is_calibrated(self) -> bool:
        pairs = (op.qdq for op in self.graph.ops.values() if not op.is_constant)
        return any(pair and not pair.is_dynamic for pair in pairs)

    def fingerprint(self) -> str:
        """Returns a hash of the operators, their arguments, the weights and the inputs' shapes."""
        digest = hashlib.sha256()
        _hash_module(self.module, digest)
        return digest.hexdigest()


class Exported:
    """Makes the programs of one export. It marks the nodes of `exported`, so give it a copy."""

    def __init__(self, exported: ExportedProgram, example: Inputs, dynamic_shapes: Any) -> None:
        self.exported = exported
        self._example = example
        self._dynamic_shapes = dynamic_shapes
        operators = mark_origins(exported.graph_module)
        module = unlift(exported)
        if inline_wrappers(module):
            graph = build_graph(module, mark_origins(module), self._export_again)
            self.float_program = Program(
                graph, module, functools.cache(lambda: self._export_again(module))
            )
        else:
            graph = build_graph(module, operators, self._export_again)
            self.float_program = Program(graph, module, lambda: exported)

    def quantized(
        self,
        quantizer: Any,
        samples: Iterable[Inputs],
        *,
        folds: bool = True,
        changes: Sequence[Change] | None = None,
    ) -> Program:
        """Applies a scheme or a PT2E quantizer. With `folds`, a target gets integer weights."""
        state = [op.attribute for op in self.float_program.graph.with_role(Role.STATE_WRITE)]
        scheme = quantizer
        if not isinstance(scheme, Quantization):
            quantizer = without_idle_patterns(quantizer, self.float_program.module)
            scheme = Pt2eQuantization(quantizer, samples, state, changes)
        module = self._apply(scheme)
        # Only now: the user's quantizer does not see inside wrappers either.
        inline_wrappers(module)
        fitted = FittedLayers(changes or ())
        module = fitted(module)
        graph = build_graph(module, mark_origins(module), self._export_again)

        # Folding is slow and can wait for a build, unless there is state that it may freeze.
        frozen: set[str] = set()
        if state and folds:
            _fold(scheme, module)
            frozen = _frozen_pairs(module, graph)

        @functools.cache
        def export() -> ExportedProgram:
            if folds and not state:
                _fold(scheme, module)
            return self._export_again(module)

        norms = {
            result.name: norm
            for origin, norm in scheme.folded.items()
            for result in graph.results.get(origin, ())
        }
        restore_original_weights(graph, self.float_program.graph, norms, fitted.originals)
        return Program(
            graph, module, export, scheme.notes, folded=norms, frozen=frozen, layers=scheme.layers
        )

    def _apply(self, scheme: Quantization) -> GraphModule:
        try:
            return scheme(unlift(self.exported))
        except InputError:
            if not any(map(is_wrapper, self.exported.graph.nodes)):
                raise
        scheme.notes.append(
            "PT2E cannot quantize the model's no_grad or autocast blocks as exported, so they "
            "were opened first."
        )
        return scheme(unlift(self._export_again(self.float_program.module)))

    def shapes(self) -> str:
        """Returns the bounds that a build may depend on."""
        sizes = [getattr(value, "shape", value) for value in input_values(self.exported)]
        hints = [
            [getattr(getattr(n, "node", None), "hint", n) for n in size]
            for size in sizes
            if isinstance(size, torch.Size)
        ]
        return repr((sizes, hints, sorted(map(str, self.exported.range_constraints.items()))))

    def _export_again(self, module: GraphModule) -> ExportedProgram:
        return export_again(module, self.exported, self._example, self._dynamic_shapes)


def _fold(scheme: Quantization, module: GraphModule) -> None:
    """The integer weights outlive the build, so they go through the store."""
    earlier = {name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)}
    scheme.fold_weights(module)
    for name, buffer in list(module.named_buffers(recurse=False)):
        if name not in earlier:
            setattr(module, name, keep(buffer))


def _frozen_pairs(module: GraphModule, graph: ReferenceGraph) -> set[str]:
    constants = module.graph.find_nodes(op="get_attr")
    ops = (graph.ops[r.name] for node in constants for r in graph.results.get(node.name, ()))
    return {op.name for op in ops if op.qdq and not op.is_constant}


def _hash_module(module: GraphModule, digest: Any) -> None:
    for node in module.graph.nodes:
        digest.update(node.format_node(include_tensor_metadata=False).encode())
        value = node.meta.get("val") if node.op == "placeholder" else None
        if node.op == "get_attr":
            value = attribute(module, node.target)
        if isinstance(value, GraphModule):
            _hash_module(value, digest)
        elif isinstance(value, torch.Tensor):
            digest.update(repr((value.dtype, value.shape, value.stride())).encode())
            if node.op == "get_attr":
                _hash_tensor(value, digest)
        else:
            digest.update(repr(value).encode())


def _hash_tensor(tensor: torch.Tensor, digest: Any) -> None:
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        digest.update(repr(context).encode())
        for name in names:
            _hash_tensor(getattr(tensor, name), digest)
    elif tensor.numel():
        flat = tensor.detach().reshape(-1).clone() if tensor.numel() == 1 else tensor.detach()
        digest.update(flat.contiguous().view(-1).view(torch.uint8).numpy())
