"""Tells whether a node of a file asks for the same as a call of the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from numgap.formats.executorch.schemas import xnnpack_schema
from numgap.formats.executorch.xnnpack_blob import operators_for
from numgap.matching.raw_graph import RawNode, RawTensor
from numgap.op_traits import CASTS, CLAMPS, RESHAPES
from numgap.targets.executorch.prebuilt.calls import LoweredCall, Operand, Roots
from numgap.targets.executorch.prebuilt.listing import COMPUTED, XNNPACK, is_reshape

# A window's argument, the node's fields for it, and the value that does nothing.
_WINDOWS = (
    ("stride", ("subsampling_height", "subsampling_width"), 1),
    ("stride", ("stride_height", "stride_width"), 1),
    ("kernel_size", ("pooling_height", "pooling_width"), 1),
    ("padding", ("padding_top", "padding_left"), 0),
    ("dilation", ("dilation_height", "dilation_width"), 1),
)
# Arguments that are compared, or that the shapes settle.
_SETTLED = {"stride", "padding", "dilation", "dim", "keepdim", "start", "end", "dtype", "value"}
_OF_RESULT = ("dtype", "layout", "memory_format")
_ALIGN_CORNERS = 8


def agrees(node: RawNode, call: LoweredCall, roots_of: Callable[[RawTensor], Roots]) -> bool:
    if (order := order_of(node)) is not None:
        return (
            call.name == "permute"
            and roots_of(node.inputs[0]) == call.roots
            and reordering(node.outputs[0].shape, order)
            == reordering(call.result.shape, call.arguments["dims"])
        )
    if node.runtime != XNNPACK:
        name = node.name.replace("_to_dim_order", "_to").removesuffix("_")
        if call.name not in (name, name.removesuffix("_copy")):
            return False
        # The form of an operator that writes to a given tensor has none of these.
        wanted = itertools.takewhile(lambda item: item[0] not in _OF_RESULT, call.arguments.items())
        pairs = zip(node.arguments, wanted, strict=False)
        return all(_is_same(given, value, roots_of) for given, (_, value) in pairs)
    varying = [roots for roots in map(roots_of, node.inputs) if roots]
    if varying != [operand.roots for operand in call.operands if operand.roots]:
        return False
    if node.name == "Clamp":
        return is_close(node.bounds, bounds_of(call))
    if call.name not in operators_for(node.name):
        return False
    return _has_same_window(node.arguments, call.arguments) and _has_same_options(node, call)


def bounds_of(call: LoweredCall) -> tuple[float, float] | None:
    if call.name not in CLAMPS or len(call.operands) > 1:
        return None
    given = {"relu": {"min": 0}, "relu6": {"min": 0, "max": 6}}.get(call.name, call.arguments)
    low, high = (given.get(end, given.get(f"{end}_val")) for end in ("min", "max"))
    return -math.inf if low is None else low, math.inf if high is None else high


def is_close(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_close, one, other))
    if isinstance(one, float | int) and isinstance(other, float | int):
        return (
            one == other
            or math.isclose(one, other, rel_tol=1e-6)
            or (one != one and other != other)
        )
    return bool(one == other)


def _is_same(given: Any, wanted: Any, roots_of: Callable[[RawTensor], Roots]) -> bool:
    if isinstance(given, RawTensor):
        # A number becomes a stored tensor, which is compared with the weights.
        return (
            roots_of(given) == wanted.roots if isinstance(wanted, Operand) else wanted is not None
        )
    if isinstance(given, list) and isinstance(wanted, list | tuple):
        pairs = zip(given, wanted, strict=False)
        return len(given) == len(wanted) and all(_is_same(a, b, roots_of) for a, b in pairs)
    is_comparable = wanted is None or isinstance(wanted, Operand | int | float | str)
    return given is COMPUTED or not is_comparable or is_close(given, wanted)


def _has_same_window(fields: dict[str, Any], given: dict[str, Any]) -> bool:
    for name, names, neutral in _WINDOWS:
        if names[0] in fields and name in given:
            wanted = given[name] or given["kernel_size"]
            wanted = [wanted] if isinstance(wanted, int) else list(wanted)
            sizes = [fields[field] for field in names]
            if sizes not in (wanted, wanted * 2, [*wanted, neutral], [neutral, *wanted]):
                return False
    return True


def _has_same_options(node: RawNode, call: LoweredCall) -> bool:
    fields, given, settled = node.arguments, call.arguments, set(_SETTLED)
    shape = call.operands[0].tensor.shape
    match call.name:
        case "slice":
            start = slice(given["start"], None).indices(shape[given["dim"]])[0]
            wanted = [start if dim == given["dim"] % len(shape) else 0 for dim in range(len(shape))]
            return fields["offsets"] == wanted and given["step"] == 1
        case "constant_pad_nd":
            wanted = [*[0] * len(shape), *given["pad"][-2::-2]][-len(shape) :]
            return is_close(
                [fields["pre_paddings"], fields["padding_value"]], [wanted, given["value"]]
            )
        case "_softmax":
            return bool(given["dim"] % len(shape) == len(shape) - 1)
        case "leaky_relu" | "elu":
            name = "alpha" if call.name == "elu" else "negative_slope"
            if not is_close(fields[name], given[name]):
                return False
            settled.add(name)
        case "pow":
            return is_close(given["exponent"], 2)
        case "upsample_bilinear2d":
            return bool(fields["flags"] & _ALIGN_CORNERS) == given["align_corners"]
        case "gelu":
            # A release without the second node lowers both forms to the first.
            has_both = any(
                kind == "XNNApproxGelu" for kind, _ in xnnpack_schema().unions["XNodeUnion"]
            )
            return not has_both or (node.name == "ApproxGelu") == (given["approximate"] == "tanh")
        case "addmm":
            # The back end takes it whatever its factors are, and has no place for them.
            return True
    return all(
        name in settled or isinstance(given[name], Operand) or is_close(given[name], default)
        for name, default in call.defaults.items()
    )


_LEAVE_NO_NODE = (
    RESHAPES | CASTS | {"", "copy", "lift_fresh", "sym_size", "_assert_tensor_metadata"}
)


def without_plumbing(nodes: Sequence[RawNode]) -> list[RawNode]:
    kept = [node for node in nodes if not _is_plumbing(node)]
    # Attention is lowered with two permutations at its end, of which one undoes the other.
    for node in [node for node in kept if order_of(node)]:
        earlier = node.inputs[0].producer
        while earlier and is_reshape(earlier.name) and earlier.inputs:
            earlier = earlier.inputs[0].producer
        if earlier and earlier in kept and node in kept and _undoes(node, earlier):
            kept = [other for other in kept if other not in (node, earlier)]
    return kept


def leaves_no_node(call: LoweredCall) -> bool:
    if call.name == "permute":
        return not reordering(call.result.shape, call.arguments["dims"])
    if call.name == "slice":
        return bool(call.result.shape == call.operands[0].tensor.shape)
    is_cast = call.name == "_to_copy" and call.result.dtype != call.operands[0].tensor.dtype
    return call.name in _LEAVE_NO_NODE and not is_cast


def order_of(node: RawNode) -> list[int] | None:
    if node.name not in ("permute_copy", "StaticTranspose"):
        return None
    order = node.arguments["perm"] if node.runtime == XNNPACK else node.arguments[1]
    return [dim % len(order) for dim in order]


def reordering(result_shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Return the permutation of the dimensions longer than 1, or [] if they stay in order."""
    long = [dim % len(order) for dim, size in zip(order, result_shape, strict=True) if size != 1]
    return [] if long == sorted(long) else [sorted(long).index(dim) for dim in long]


def _is_plumbing(node: RawNode) -> bool:
    if not node.only_moves or not node.inputs or not node.outputs:
        return is_reshape(node.name) or node.name.startswith("choose_qparams")
    source, result = node.inputs[0], node.outputs[0]
    if is_reshape(node.name) or node.is_inserted or not source.varies:
        return True
    if (order := order_of(node)) is not None:
        return not reordering(result.shape, order)
    return not node.name.startswith("_to_") or source.dtype == result.dtype


def _undoes(node: RawNode, earlier: RawNode) -> bool:
    size = node.outputs[0].size
    if order_of(earlier) is None or earlier.outputs[0].size != size:
        return False
    return _permuted(_permuted(torch.arange(size), earlier), node).equal(torch.arange(size))


def _permuted(flat: Tensor, node: RawNode) -> Tensor:
    order, shape = order_of(node) or [], node.outputs[0].shape
    return (
        flat.view([shape[order.index(dim)] for dim in range(len(order))]).permute(order).flatten()
    )
