"""Runs `torch.onnx.export`, and keeps the model from before and after its optimizer."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from numgap.errors import TargetError, summarize
from numgap.frontend.export.node_provenance import describe
from numgap.ir.graph import ReferenceGraph
from numgap.matching.by_origin import name_nodes
from numgap.passes.program import Program
from numgap.results.source.stack_frames import innermost_line
from numgap.targets.failing_node import causes, node_at_work
from numgap.targets.onnx.plan import CONVERTED, OPTIMIZED, OnnxProbePlan

_COLOURS = re.compile(r"\x1b\[\d+m")
# Other floats have no NumPy type to come back in, and complex ones have another shape in ONNX.
_READABLE = (torch.float16, torch.float32, torch.float64)


def export_for_onnx(
    model: torch.nn.Module, args: Any, kwargs: Any, *, dynamic_shapes: Any, strict: bool
) -> ExportedProgram:
    """Run the first step of `torch.onnx.export`, in which `is_in_onnx_export()` is true."""
    from torch.onnx._internal.exporter import _capture_strategies as strategies
    from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

    kind = (
        strategies.TorchExportStrictStrategy if strict else strategies.TorchExportNonStrictStrategy
    )
    result = set_onnx_exporting_flag(kind())(model, args, kwargs, dynamic_shapes)
    if result.exported_program is None:
        assert result.exception is not None
        raise result.exception
    return result.exported_program


def convert(program: Program, folder: Path) -> OnnxProbePlan:
    exported = program.export()
    try:
        converted = torch.onnx.export(exported, optimize=False, verbose=False)
    except Exception as error:
        raise refusal(error) from error
    assert converted is not None and converted.exported_program is not None
    plan = _plan(converted.exported_program, program.graph, converted.model.graph)
    # The model ships, and these quote the user's source and name its folders.
    for node in converted.model.graph.all_nodes():
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    _save(converted, folder / CONVERTED)
    try:
        # The last step of a default export.
        converted.optimize()
    except Exception as error:
        raise TargetError(
            f"The optimizer of torch.onnx.export failed with {_root_cause(error)}\n"
            "Try another release of onnxscript, or ship the model with optimize=False.",
            "build",
        ) from error
    _save(converted, folder / OPTIMIZED)
    return plan


def _save(converted: Any, path: Path) -> None:
    try:
        # With the weights beside it, a model may exceed 2 GB, and its graph is quick to read.
        converted.save(path, external_data=True)
    except Exception as error:
        raise TargetError(
            f"The ONNX model could not be written: {_root_cause(error)}\n"
            "It needs room for three copies of the weights. TMPDIR says where they go.",
            "build",
        ) from error


def _plan(decomposed: ExportedProgram, graph: ReferenceGraph, onnx_graph: Any) -> OnnxProbePlan:
    signature = decomposed.graph_signature
    inputs = [s.arg for s in signature.input_specs if s.kind is InputKind.USER_INPUT]
    outputs = [s.arg for s in signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
    plan = OnnxProbePlan(
        names=_names(decomposed, graph),
        inputs=[i for i, arg in enumerate(inputs) if not isinstance(arg, ConstantArgument)],
        outputs=[],
    )
    for arg in outputs:
        is_number = not isinstance(arg, TensorArgument)
        is_none = isinstance(arg, ConstantArgument)
        plan.outputs.append("none" if is_none else "number" if is_number else "tensor")
    wanted = len(plan.inputs), sum(kind != "none" for kind in plan.outputs)
    found = len(onnx_graph.inputs), len(onnx_graph.outputs)
    if found != wanted:
        raise TargetError(
            f"The ONNX model has {found[0]} inputs and {found[1]} outputs, where the model has "
            f"{wanted[0]} and {wanted[1]}. Make forward() take and return only tensors.",
            "build",
        )
    return plan


def _names(decomposed: ExportedProgram, graph: ReferenceGraph) -> dict[str, str]:
    """The exporter names each value after the node that it translates."""
    names = {}
    for node, name in name_nodes(decomposed.graph.nodes, graph).items():
        dtype = node.meta["val"].dtype
        if dtype in _READABLE or not (dtype.is_floating_point or dtype.is_complex):
            names[node.name] = name
    return names


def refusal(error: Exception) -> TargetError:
    node = node_at_work(error, "torch.onnx")
    what, advice = "the model", "Change the model until torch.onnx.export(model, inputs) works."
    if node is not None and node.op == "output":
        what, advice = "the model's outputs", "Make forward() return only tensors."
    elif node is not None and node.op == "call_function":
        operator = describe(node)
        place = f" at {operator.source.file}:{operator.source.line}" if operator.source else ""
        what, advice = operator.op + place, "Write that step with other operators."
    elif source := innermost_line(str(_root(error)).partition("Original traceback:")[2]):
        # While decomposing, torch quotes the stack that it recorded for the node.
        what += f" at {source.file}:{source.line}"
    message = f"torch.onnx.export cannot convert {what}: {_root_cause(error)}\n{advice}"
    return TargetError(message, "build")


def _root(error: BaseException) -> BaseException:
    return causes(error)[-1]


def _root_cause(error: BaseException) -> str:
    text = _COLOURS.sub("", summarize(_root(error), max_length=300))
    return text.partition(" While executing %")[0]
