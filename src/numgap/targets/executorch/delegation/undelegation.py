"""Keeps the nodes that a recipe marks `undelegate` out of every delegate.

No partitioner has an option for single nodes, so this patches the classes that they are built on.
It uses some of ExecuTorch's private names.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from executorch.exir.backend.canonical_partitioners.config_partitioner import (
    ConfigerationBasedPartitioner,
)
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.program import _program
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import chain, create_op_support

from numgap.errors import TargetError
from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.recipe_marks import actions_of, address_of

_WITH_NEIGHBOUR = "numgap_undelegated_with_neighbour"


@contextlib.contextmanager
def marked_nodes_undelegated() -> Iterator[None]:
    with contextlib.suppress(ImportError):
        # Registers the out variants of the quantized operators around a node that is left out.
        importlib.import_module("executorch.kernels.quantized")
    with _unsupported(), _unmatched(), _decomposed(), _checked():
        yield


def is_kept_out(node: Node) -> bool:
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return is_kept_out(node.args[0])
    is_marked = "undelegate" in actions_of(node) or _WITH_NEIGHBOUR in (
        node.meta.get("custom") or {}
    )
    # A Q/DQ node may inherit a mark, and the delegated operator on its other side needs it.
    return is_marked and node.op == "call_function" and not _is_qdq(node)


def _is_qdq(node: Node) -> bool:
    return op_name(node).startswith(("quantized_decomposed.", "torchao."))


def _marked_in(module: GraphModule) -> list[Node]:
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return [node for graph in graphs for node in graph.nodes if is_kept_out(node)]


def _unsupported() -> contextlib.AbstractContextManager[Any]:
    """Steer the partitioners that ask about each node."""
    initialize = CapabilityBasedPartitioner.__init__
    unmarked = create_op_support(lambda _, node: not is_kept_out(node))

    def with_marks(partitioner: Any, *args: Any, **kwargs: Any) -> None:
        initialize(partitioner, *args, **kwargs)
        partitioner.operator_support = chain(unmarked, partitioner.operator_support)

    return patch.object(CapabilityBasedPartitioner, "__init__", with_marks)


class _GuardedConfig:
    """One of a partitioner's configs, each of which matches an operator with its neighbours."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def check_constraints(self, node: Node, program: Any) -> bool:
        if is_kept_out(node):
            return False
        if not any(map(is_kept_out, (*node.all_input_nodes, *node.users))):
            return self._config.check_constraints(node, program)
        # XNNPACK has a batch norm only as a part of the layer before it.
        if "batch_norm" in op_name(node) and is_kept_out(node.all_input_nodes[0]):
            return False
        # Merely asking tags the Q/DQ nodes around a node as folded into it.
        untagged = {other: dict(other.meta) for other in node.graph.nodes if _is_qdq(other)}
        is_valid = self._config.check_constraints(node, program)
        group = self._config.get_partition(node, program) if is_valid else []
        marked = [member for member in group if is_kept_out(member)]
        # A float layer can do without the activation after it. An integer one rounds only there.
        is_float = not any(map(_is_qdq, group))
        if not marked or (is_float and all(member in node.users for member in marked)):
            return is_valid
        for other, meta in untagged.items():
            other.meta = meta
        # Else its parts would be delegated one by one, once it is decomposed.
        node.meta["custom"] = (node.meta.get("custom") or {}) | {_WITH_NEIGHBOUR: True}
        return False

    def get_partition(self, node: Node, program: Any) -> list[Node]:
        group = self._config.get_partition(node, program)
        return [member for member in group if not is_kept_out(member)]


@contextlib.contextmanager
def _unmatched() -> Iterator[None]:
    """Steer the partitioners that match groups of nodes."""

    def guarded(name: str) -> contextlib.AbstractContextManager[Any]:
        method = getattr(ConfigerationBasedPartitioner, name)

        def with_marks(partitioner: Any, program: Any) -> Any:
            twin, configs = copy.copy(partitioner), partitioner.target_partitioner_configs
            twin.target_partitioner_configs = {n: _GuardedConfig(c) for n, c in configs.items()}
            return method(twin, program)

        return patch.object(ConfigerationBasedPartitioner, name, with_marks)

    with guarded("get_matched_nodes_from_configs"), guarded("ops_to_not_decompose"):
        yield


@contextlib.contextmanager
def _decomposed() -> Iterator[None]:
    """Have marked operators decomposed, since a whole one may have no portable kernel."""
    to_edge, asked = _program._gen_edge_manager_for_partitioners, list[Any]()

    def without_marked(ops_to_keep: Any) -> Any:
        def ops_to_not_decompose(program: Any) -> Any:
            kept, is_kept = ops_to_keep(program)
            if is_kept is not None:
                return kept, lambda node: not is_kept_out(node) and is_kept(node)
            # Without a filter, an operator is whole in all places or in none.
            targets = [node.target for node in _marked_in(program.graph_module)]
            marked = {*targets, *(getattr(target, "_op", None) for target in targets)}
            return [op for op in kept if op not in marked], None

        return ops_to_not_decompose

    def with_marks(partitioners: dict[str, list[Any]], *args: Any, **kwargs: Any) -> Any:
        for partitioner in (own for method in partitioners.values() for own in method):
            if not any(partitioner is other for other in asked):
                asked.append(partitioner)
                changed = without_marked(partitioner.ops_to_not_decompose)
                patches.enter_context(patch.object(partitioner, "ops_to_not_decompose", changed))
        return to_edge(partitioners, *args, **kwargs)

    with contextlib.ExitStack() as patches:
        patches.enter_context(
            patch.object(_program, "_gen_edge_manager_for_partitioners", with_marks)
        )
        yield


def _checked() -> contextlib.AbstractContextManager[Any]:
    """Refuse a delegate that still got a marked node, whichever partitioner made it."""
    initialize = LoweredBackendModule.__init__

    def checked(lowered: Any, *args: Any, **kwargs: Any) -> None:
        initialize(lowered, *args, **kwargs)
        for node in _marked_in(lowered.original_module.graph_module):
            if address := address_of(node):
                raise TargetError(
                    f"{lowered.backend_id} was given {address.label} in "
                    f"{address.module or 'the root module'}, which the recipe keeps out of "
                    "delegates. numgap cannot steer that partitioner: leave the operator out with "
                    "the partitioner's own options.",
                    "build",
                )

    return patch.object(LoweredBackendModule, "__init__", checked)
