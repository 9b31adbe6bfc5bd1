"""Exports the user's model without touching it. Uses some of torch's private names."""

from __future__ import annotations

import contextlib
import copy
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.proxy import TracerBase
from torch.utils import _pytree as pytree

from numgap.errors import InputError, summarize
from numgap.ir.inputs import Inputs
from numgap.ir.store import keep
from numgap.numerics.metrics import identical
from numgap.results.source.stack_frames import is_users_file

Export = Callable[..., ExportedProgram]


def copy_model(model: torch.nn.Module, *, share_parameters: bool) -> torch.nn.Module:
    """Shared parameters have their memory in common, so casting or moving the copy is safe.

    Others are copied into the tensor store, so that a large model's weights are in memory once.
    """
    plain = (p for p in model.parameters() if type(p) is torch.nn.Parameter)
    shared: dict[int, Any] = {id(p): _twin(p, share_parameters) for p in plain}
    # deepcopy refuses tensors with a history, which weight norm and cached activations leave.
    for module in model.modules():
        for value in itertools.chain(vars(module).values(), module.buffers(recurse=False)):
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                shared[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, shared)
    except Exception as error:
        raise InputError(
            f"numgap works on a copy of the model, and copy.deepcopy failed with "
            f"{summarize(error)}\nRemove the attribute that cannot be copied, or export the "
            "model yourself and give the ExportedProgram."
        ) from error


def copy_program(exported: ExportedProgram) -> ExportedProgram:
    """Copies the program with its nodes' names: deepcopy renames a node such as `input`."""
    private = copy.deepcopy(exported)
    for node, original in zip(private.graph.nodes, exported.graph.nodes, strict=True):
        node.name = original.name
    private.graph_module.recompile()
    return private


def _twin(parameter: torch.nn.Parameter, shares: bool) -> torch.nn.Parameter:
    data = parameter.data if shares else keep(parameter.data, copy=True)
    twin = torch.nn.Parameter(data, parameter.requires_grad)
    vars(twin).update(vars(parameter))
    for hook in (parameter._backward_hooks or {}).values() if parameter.requires_grad else ():
        twin.register_hook(hook)
    after: Any = parameter._post_accumulate_grad_hooks or {}
    for hook in after.values() if parameter.requires_grad else ():
        twin.register_post_accumulate_grad_hook(hook)
    return twin


@contextlib.contextmanager
def buffers_restored(model: torch.nn.Module | ExportedProgram) -> Iterator[None]:
    """Restores the buffers afterwards, since a closure in a copied model still reaches them."""
    saved = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, content in saved:
            if not buffer.is_meta and not identical(content, buffer):
                buffer.data.copy_(content)


def export_model(
    model: torch.nn.Module,
    example: Inputs,
    dynamic_shapes: Any = None,
    *,
    strict: bool = False,
    export: Export | None = None,
) -> ExportedProgram:
    """`export` takes the place of `torch.export.export`."""
    private = copy_model(model, share_parameters=True)
    try:
        with _helper_frames_recorded():
            return (export or torch.export.export)(
                private, *example.copy(), dynamic_shapes=dynamic_shapes, strict=strict
            )
    except Exception as error:
        raise InputError(
            f"torch.export cannot export the model{place_of(error)}: {summarize(error)}\n"
            "Change the model until torch.export.export(model, example_inputs) works."
        ) from error


def export_again(
    module: GraphModule, first: ExportedProgram, example: Inputs, dynamic_shapes: Any
) -> ExportedProgram:
    """Export a graph that was made from `first`, with the same dynamic shapes."""
    from torch._dynamo.exc import UserError

    example = example.untied()
    try:
        if dynamic_shapes is not None:
            # The graph has no `*args`, so the user's spelling may not fit it.
            with contextlib.suppress(UserError):
                return torch.export.export(module, *example, dynamic_shapes=dynamic_shapes)
        shapes = dynamic_shapes_of(first, example)
        return torch.export.export(module, *example, dynamic_shapes=shapes)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"torch.export cannot export the model's graph a second time: {summarize(error)}\n"
            "If you quantize, narrow the quantizer or compare in float."
        ) from error


def place_of(error: BaseException) -> str:
    """Returns ` at FILE:LINE` for the innermost frame of the model that raised `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in _from_first_forward(frames) if is_users_file(frame.filename)]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


def unlift(exported: ExportedProgram) -> GraphModule:
    """The program as a module that takes any input: numgap reports violated guards itself."""
    module = exported.module(check_guards=False)
    module.validate_inputs = False  # type: ignore[assignment]
    return module


def input_values(exported: ExportedProgram) -> list[Any]:
    """What export assumed of each flattened input: a fake tensor or a fixed Python value."""
    placeholders = exported.graph.find_nodes(op="placeholder")
    return [
        getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True)
        if spec.kind is torch.export.graph_signature.InputKind.USER_INPUT
    ]


def input_names(exported: ExportedProgram) -> list[str]:
    specs = exported.graph_signature.input_specs
    return [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]


def dynamic_shapes_of(exported: ExportedProgram, example: Inputs) -> Any:
    """Shapes that export `example` again as `exported` was."""
    shapes = torch.export.ShapesCollection()
    for tensor, fake in zip(flatten(exported, example), input_values(exported), strict=True):
        dims: dict[int, Any] = {}
        for dim, size in enumerate(fake.shape if isinstance(fake, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                bounds = exported.range_constraints.get(size.node.expr)
                highest = int(bounds.upper) if bounds and bounds.upper.is_Integer else None
                lowest = int(bounds.lower) if bounds else None
                dims[dim] = torch.export.Dim.AUTO(min=lowest, max=highest)
        if dims:
            shapes[tensor] = dims
    return shapes if len(shapes) else None


def flatten(exported: ExportedProgram, inputs: Inputs) -> list[Any]:
    """The inputs in the program's order. Raises ValueError if they are nested differently."""
    expected = exported.call_spec.in_spec
    order = pytree.tree_unflatten([None] * expected.num_leaves, expected)
    try:
        ordered = _in_order((inputs.args, inputs.kwargs), order)
        leaves, found = pytree.tree_flatten(ordered)
    except (KeyError, TypeError, ValueError):
        found = None
    if found != expected:
        raise ValueError(
            f"the example has {len(order[0])} positional arguments and the keywords "
            f"{list(order[1])}, and each call must be nested in the same way"
        )
    return leaves


def unflatten(exported: ExportedProgram, flat: list[Any]) -> Inputs:
    return Inputs(*pytree.tree_unflatten(flat, exported.call_spec.in_spec))


def _in_order(given: Any, order: Any) -> Any:
    """`given`, with each dictionary's keys in the order that they have in `order`."""
    if type(given) is dict and type(order) is dict and given.keys() == order.keys():
        return {key: _in_order(given[key], value) for key, value in order.items()}
    if type(given) in (tuple, list) and type(order) in (tuple, list):
        return type(order)(_in_order(a, b) for a, b in zip(given, order, strict=True))
    return given


def _from_first_forward(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """The frames of the model's own call, without those that trace an operator."""
    starts = ("forward", "_call_impl", "_engine_run_backward")
    inside = itertools.dropwhile(lambda frame: frame.name not in starts, frames)
    return list(itertools.takewhile(lambda frame: not frame.name.startswith("__torch_"), inside))


@contextlib.contextmanager
def _helper_frames_recorded() -> Iterator[None]:
    """Keeps the lines in helpers, of which non-strict export records none."""
    original = getattr(TracerBase, "_filter_traceback_frames", None)
    if original is None:
        yield
        return

    def keep_helpers(tracer: TracerBase, frames: traceback.StackSummary) -> traceback.StackSummary:
        kept = {id(frame) for frame in original(tracer, frames)}
        kept |= {id(f) for f in _from_first_forward(frames) if is_users_file(f.filename)}
        return traceback.StackSummary.from_list([frame for frame in frames if id(frame) in kept])

    TracerBase._filter_traceback_frames = keep_helpers  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        TracerBase._filter_traceback_frames = original  # type: ignore[method-assign]
