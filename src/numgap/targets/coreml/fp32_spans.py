"""Exempts the nodes that a recipe marks `keep_fp32` from the converter's cast to float16.

A compile spec can only name one precision for a whole program, so this patches the converter.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest.mock import patch

import coremltools
from coremltools.converters.mil.mil import types
from coremltools.converters.mil.mil.passes.defs.preprocess import update_output_dtypes
from coremltools.converters.mil.mil.passes.defs.quantization import FP16ComputePrecision
from coremltools.converters.mil.mil.scope import ScopeSource
from torch.export import ExportedProgram
from torch.fx import Node

from numgap.errors import TargetError
from numgap.formats.coreml.symbols import MIL_MOVES
from numgap.frontend.export.node_provenance import op_name
from numgap.frontend.export.recipe_marks import actions_of, address_of
from numgap.op_traits import RESHAPES, base_name
from numgap.results.delegation import is_bookkeeping
from numgap.traversal import reachable

_MOVING_OPERATIONS = MIL_MOVES | {
    "concat",
    "slice_by_index",
    "slice_by_size",
    "split",
    "stack",
    "tile",
}


@contextlib.contextmanager
def marked_nodes_in_float32() -> Iterator[None]:
    convert = coremltools.convert

    def convert_with_marks(model: Any, *args: Any, **kwargs: Any) -> Any:
        nodes = model.graph.nodes if isinstance(model, ExportedProgram) else ()
        marked = [node for node in nodes if "keep_fp32" in actions_of(node)]
        if not marked:
            return convert(model, *args, **kwargs)
        if unnamed := [node for node in marked if _handle(node) is None]:
            raise _cast_anyway(unnamed[0], "it has no debug handle to be found by")
        cast, type_outputs = FP16ComputePrecision.apply, update_output_dtypes.apply

        def cast_the_rest(step: Any, program: Any) -> Any:
            kept, is_valid = _kept(list(_operations(program)), marked), step.is_valid_op
            with patch.object(step, "is_valid_op", lambda op: op not in kept and is_valid(op)):
                return cast(step, program)

        def type_other_outputs(step: Any, program: Any) -> Any:
            _keep_outputs(program, marked)
            return type_outputs(step, program)

        with (
            patch.object(FP16ComputePrecision, "apply", cast_the_rest),
            patch.object(update_output_dtypes, "apply", type_other_outputs),
        ):
            converted = convert(model, *args, **kwargs)
        _require_float32(converted._mil_program, marked)
        return converted

    with patch.object(coremltools, "convert", convert_with_marks):
        yield


def _kept(operations: list[Any], marked: list[Node]) -> set[Any]:
    computing = [op for op in operations if op.op_type != "const"]
    handles = _surviving(marked, {handle for op in computing for handle in _handles(op)})
    kept = {op for op in computing if handles.intersection(_handles(op))}
    # Moving a tensor from a kept operation to the next, or to an output, must not round it.
    moves = _moves_from(kept, _readers)
    kept |= {op for op in moves if any(v in op.enclosing_block.outputs for v in op.outputs)}
    kept |= moves & _moves_from(kept, _sources)
    for op in list(kept):
        kept |= {s for s in _sources(op) if s.op_type.startswith(("dequantize", "constexpr_"))}
        kept |= {reader for reader in _readers(op) if reader.op_type == "quantize"}
    return kept


def _keep_outputs(program: Any, marked: list[Node]) -> None:
    """From iOS 16 on, the converter would round each of the program's outputs to float16."""
    kept, function = _kept(list(_operations(program)), marked), program.functions["main"]
    for declared, variable in zip(function.output_types or (), function.outputs, strict=False):
        if variable.op in kept and variable.dtype == types.fp32 and declared.dtype == types.fp16:
            declared.dtype = types.fp32


def _surviving(marked: list[Node], present: set[int]) -> set[int | None]:
    """Fused operations carry the handle of the last, so a node that is gone is in its readers."""
    computing = (node for node in marked if not _may_be_dropped(op_name(node)))
    later = reachable(computing, lambda node: () if _handle(node) in present else node.users)
    return {*map(_handle, marked), *present.intersection(map(_handle, later))} - {None}


def _may_be_dropped(op: str) -> bool:
    """The converter drops these Edge operators where they change nothing."""
    return op.endswith("_copy") or base_name(op) in RESHAPES or is_bookkeeping(op)


def _moves_from(start: set[Any], neighbours: Callable[[Any], Iterable[Any]]) -> set[Any]:
    def moves(op: Any) -> list[Any]:
        return [other for other in neighbours(op) if other.op_type in _MOVING_OPERATIONS]

    return set(reachable((other for op in start for other in moves(op)), moves))


def _require_float32(program: Any, marked: list[Node]) -> None:
    nodes = {_handle(node): node for node in marked}
    for op in _operations(program):
        computes = op.op_type not in _MOVING_OPERATIONS and not op.op_type.startswith("const")
        # Core ML holds all state in float16.
        is_half = "state" not in op.op_type and any(v.dtype == types.fp16 for v in op.outputs)
        for handle in _handles(op) if computes and is_half else ():
            if handle in nodes:
                raise _cast_anyway(nodes[handle], f"its {op.op_type} gives float16")


def _cast_anyway(node: Node, problem: str) -> TargetError:
    address = address_of(node)
    assert address is not None
    return TargetError(
        f"Core ML's converter does not keep {address.label} in "
        f"{address.module or 'the root module'} in float32: {problem}. Export the float32 model, "
        "or change the recipe's keep_fp32 to undelegate.",
        "build",
    )


def _operations(program: Any) -> Iterator[Any]:
    blocks = list(program.functions.values())
    while blocks:
        for op in blocks.pop().operations:
            blocks += op.blocks
            yield op


def _sources(op: Any) -> list[Any]:
    return [variable.op for variable in op.get_flattened_inputs() if variable.op is not None]


def _readers(op: Any) -> list[Any]:
    return [reader for variable in op.outputs for reader in variable.child_ops]


def _handle(node: Node) -> int | None:
    return node.meta.get("debug_handle")


def _handles(op: Any) -> list[int]:
    return [h for h in op.scopes.get(ScopeSource.EXIR_DEBUG_HANDLE, ()) if h is not None]
