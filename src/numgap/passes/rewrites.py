"""Applies those changes of a recipe that write an operator in another way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from numgap.frontend.export.exporter import export_again, unlift
from numgap.frontend.export.inplace_ops import writes
from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.recipe_marks import actions_of, mark
from numgap.ir.functional_ops import written_by
from numgap.ir.inputs import Inputs
from numgap.passes.base import Contract, Pass
from numgap.passes.decompositions import decomposed
from numgap.passes.migration import ScaleMigration
from numgap.results.recipe import REWRITING, Recipe, misfit

aten = torch.ops.aten


def with_recipe(
    exported: ExportedProgram, recipe: Recipe, example: Inputs, dynamic_shapes: Any
) -> ExportedProgram:
    """Returns the float program, marked and rewritten.

    It marks `exported` too, so give it a copy.
    """
    mark(exported.graph_module, recipe.changes)
    passes: list[Pass[GraphModule]] = []
    passes += [ScaleMigration(recipe.changes)] if recipe.with_action(["migrate_scales"]) else []
    passes += [Rewrites()] if recipe.with_action(REWRITING) else []
    if not passes:
        return exported
    module = unlift(exported)
    nodes = [node for part in _graph_modules(module) for node in part.graph.nodes]
    # A call must leave no state behind, and a Q/DQ pair would magnify harmless differences.
    is_plain = not any(writes(node) or "quantize_" in op_name(node) for node in nodes)
    for each in passes:
        module = each(module, check_on=[example] if is_plain else [])
    return export_again(module, exported, example, dynamic_shapes)


class Rewrites(Pass[GraphModule]):
    """Rewrites each operator that is marked with one of the `REWRITING` actions."""

    contract = Contract.EXACT

    def apply(self, module: GraphModule) -> GraphModule:
        for part in _graph_modules(module):
            for node in list(part.graph.nodes):
                if actions := set(actions_of(node)).intersection(REWRITING):
                    _rewrite(node, actions)
            part.recompile()
        return module


def _graph_modules(module: GraphModule) -> list[GraphModule]:
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def _rewrite(node: Node, actions: set[str]) -> None:
    """Applies the actions to one node.

    The nodes that are put in call Python functions, which the next export traces through.
    """
    function: Any = node.target

    def through(step: Callable[[Tensor], Tensor], source: Node) -> Node:
        inserted = node.graph.call_function(step, (source,))
        inserted.meta = dict(node.meta)
        return inserted

    def prepared(source: Node) -> Node:
        value = source.meta.get("val")
        if not isinstance(value, Tensor):
            return source
        is_written = any(value is tensor for tensor in written)
        is_weight = source.op == "get_attr" and not _is_state(source)
        if "make_contiguous" in actions and not is_written:
            source = through(_contiguous, source)
        if "break_fusion" in actions and value.dtype.is_signed and not is_weight:
            if not is_written:
                return through(_barrier, source)
            if function is not aten.copy_.default:
                return through(_barrier_in_place, source)
        return source

    written = written_by(function, *map_arg((node.args, node.kwargs), lambda n: n.meta.get("val")))
    with node.graph.inserting_before(node):
        node.args, node.kwargs = map_arg((node.args, node.kwargs), prepared)
    if "decompose" in actions:
        node.target = _decomposing(function)


def _is_state(attribute: Node) -> bool:
    return any(
        user.args[:1] == (attribute,) and op_name(user) == "aten.copy_" for user in attribute.users
    )


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def _barrier(tensor: Tensor) -> Tensor:
    """Returns the same values. Unlike a clone or a product with 1, no optimizer here removes it."""
    return tensor.neg().neg()


def _barrier_in_place(tensor: Tensor) -> Tensor:
    return tensor.neg_().neg_()


def _decomposing(function: Any) -> Callable[..., Any]:
    def written_out(*args: Any, **kwargs: Any) -> Any:
        if (result := decomposed(function, *args, **kwargs)) is NotImplemented:
            raise misfit(f"numgap knows no other way to write {function}")
        return result

    return written_out
