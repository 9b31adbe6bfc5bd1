"""Says which of a Core ML program's values is which result of the Edge graph it was made from.

A debug symbol is `<first output>:<operator>`, and the converter lists them in program order for
each debug handle. Handles alone do not settle it: the parts of a decomposed operator share one,
a cast has its reader's, and a fusion has that of its last operator. So names count too: the
converter names a node's last operation after the node, and later passes only add to that name.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from numgap.formats.executorch.etrecord_graph import RecordNode, Value
from numgap.op_traits import CASTS, PERMUTES, RESHAPES, base_name
from numgap.traversal import reachable

_ADDED = re.compile(r"(_cast_(fp16|u?int16)|_type_fp32|__pre__output__fp32__cast)+$")
_NO_RESULT = ("const", "read_state", "coreml_update_state")
_SEVERAL_OUTPUTS = {"split", "topk"}
MIL_MOVES = {"cast", "expand_dims", "identity", "reshape", "squeeze", "transpose"}
"""The MIL operators that keep all of a tensor's elements, and compute nothing."""
# The converter cannot move a transpose across these, so their results have the model's layout.
_FIXED_LAYOUT = {
    *("conv", "conv_transpose", "linear", "matmul", "scaled_dot_product_attention", "softmax"),
    *("reshape", "transpose", "expand_dims", "squeeze", "slice_by_index", "gather", "tile"),
    *("layer_norm", "batch_norm", "instance_norm", "max_pool", "avg_pool"),
}


class Output(NamedTuple):
    symbol: str
    number: int = 0
    """Its position among its operation's outputs."""


TypeAndShape = tuple[str, Sequence[int | None] | None]
"""A dtype, and a shape with None for what is dynamic."""


def symbol_of(output: str, operator: str) -> str:
    return f"{output}:{operator}"


def operator_of(symbol: str) -> str:
    return symbol.rpartition(":")[2]


def match_results(
    nodes: Sequence[RecordNode],
    handles: Mapping[str, Sequence[int]],
    layout_of: Callable[[Output], TypeAndShape | None],
) -> dict[Value, Output]:
    """`nodes` are one partition's, in order. `layout_of` gives None for what was not seen."""
    symbols = symbols_by_handle(handles)
    groups: dict[tuple[int | None, bool], list[RecordNode]] = defaultdict(list)
    for node in nodes:
        groups[node.handle, _is_qdq(node)].append(node)
    matched: dict[Value, Output] = {}
    transposed: set[RecordNode | None] = set()
    for node in nodes:
        # A Q/DQ pair may share the handle of the operator before it.
        group = groups[node.handle, _is_qdq(node)]
        listed = symbols.get(node.handle, []) if node.handle is not None else []
        own = [s for s in listed if operator_of(s).endswith("quantize") == _is_qdq(node)]
        if _has_other_layout(node, own, group, transposed):
            transposed.add(node)
            continue
        candidates = _dequantized if _is_qdq(node) else _candidates
        for value in () if _is_rescaled(node) else node.outputs:
            for output in candidates(node, value, own, group):
                layout = layout_of(output)
                if layout is not None and _fits(value, *layout):
                    matched[value] = output
                    break
    return matched


def symbols_by_handle(handles: Mapping[str, Sequence[int]]) -> dict[int, list[str]]:
    """List each handle's operations that compute something, in program order."""
    symbols: dict[int, list[str]] = defaultdict(list)
    for symbol, own in handles.items():
        for handle in () if operator_of(symbol).startswith(_NO_RESULT) else own:
            symbols[handle].append(symbol)
    return dict(symbols)


def carried_over(
    earlier: Mapping[str, Sequence[int]], symbols: Collection[str]
) -> dict[str, list[int]]:
    """Restore the earlier handles of a program that lost them, where it has their operations."""
    return {
        symbol: [handle]
        for handle, own in symbols_by_handle(earlier).items()
        if all(symbol in symbols for symbol in _computing(own))
        for symbol in own
        if symbol in symbols
    }


def absorbed_by(node: RecordNode, symbols: Mapping[int, list[str]]) -> Iterator[RecordNode]:
    """Yield the nodes before this one that the converter left no operation for."""
    pending, seen = [node], {node}
    while pending:
        for source in {value.producer for value in pending.pop().inputs} - seen:
            own = symbols.get(source.handle or -1, ()) if source else ()
            is_gone = all(operator_of(symbol) == "cast" for symbol in own)
            if source and (is_gone or source.handle == node.handle):
                seen.add(source)
                pending.append(source)
                if is_gone and not is_constant(source):
                    yield source


def is_constant(node: RecordNode) -> bool:
    values = reachable(node.inputs, lambda value: value.producer.inputs if value.producer else ())
    return not any(value.kind in ("input", "state") for value in values)


def _stem(symbol: str) -> str:
    return _ADDED.sub("", symbol.rpartition(":")[0])


def _computing(symbols: list[str]) -> list[str]:
    return [symbol for symbol in symbols if operator_of(symbol) != "cast"]


def _candidates(
    node: RecordNode, value: Value, symbols: list[str], group: list[RecordNode]
) -> Iterator[Output]:
    number, computing = node.outputs.index(value), _computing(symbols)
    named = [symbol for symbol in symbols if _stem(symbol) == node.name]
    unnamed = [s for s in computing if not any(_stem(s).startswith(n.name) for n in group)]
    if node.returns_list:
        if sum(other.returns_list for other in group) > 1:
            return
        several = [symbol for symbol in computing if operator_of(symbol) in _SEVERAL_OUTPUTS]
        if len(several) == 1 and several == computing[-1:]:
            yield Output(several[0], number)
        elif named and number == 0:
            yield from map(Output, named)
        elif sum(_kind(other.dtype) == _kind(value.dtype) for other in node.outputs) == 1:
            # A maximum and its index, say, which their types tell apart.
            yield from map(Output, unnamed[:-3:-1])
    elif named:
        yield from map(Output, named)
    elif computing and _is_only_result(node, group):
        last = computing[-1]
        if last in unnamed or _stem(last) in (same.name for same in _same_as(node, group)):
            yield Output(last)


def _is_qdq(node: RecordNode) -> bool:
    return "quantize_" in node.short_name


def _dequantized(
    node: RecordNode, value: Value, symbols: list[str], group: list[RecordNode]
) -> Iterator[Output]:
    """Match only a Q/DQ pair's floats: the converter may shift its integers to another type."""
    readers = (user for other in group for result in other.outputs for user in result.users)
    is_one_pair = len({n.inputs[0] for n in group if n.inputs and "dequantize" in n.op}) == 1
    if "dequantize" in node.op and is_one_pair and not any(map(_is_rescaled, readers)):
        yield from (Output(symbol) for symbol in symbols if operator_of(symbol) == "dequantize")


def _is_rescaled(node: RecordNode) -> bool:
    """The converter divides a quantized sum, its terms and its ReLU by the scale of one term."""
    sources = [value.producer for value in node.inputs]
    if node.short_name == "relu":
        return any(s and s.short_name != "relu" and _is_rescaled(s) for s in sources)
    return node.short_name in ("add", "sub") and all(s and "dequantize" in s.op for s in sources)


def _is_only_result(node: RecordNode, group: list[RecordNode]) -> bool:
    def leaves(other: RecordNode) -> bool:
        tensors = (value for value in other.outputs if value.shape is not None)
        return any(v.is_output or any(user not in group for user in v.users) for v in tensors)

    return [other for other in group if leaves(other)] == [node]


def _same_as(node: RecordNode, group: list[RecordNode]) -> Iterator[RecordNode]:
    """Yield the earlier nodes with the same elements. A reshape may convert to nothing."""
    while base_name(node.op) in RESHAPES | CASTS and node.inputs:
        source = node.inputs[0].producer
        if source is None or source not in group:
            return
        node = source
        yield node


def _has_other_layout(
    node: RecordNode, symbols: list[str], group: list[RecordNode], earlier: set[RecordNode | None]
) -> bool:
    """Between two transposes that the converter has cancelled, tensors have other axes."""
    computing = _computing(symbols)
    follows = any(value.producer in earlier for value in node.inputs)
    if base_name(node.op) in PERMUTES:
        is_kept = any(operator_of(symbol) == "transpose" for symbol in computing)
        is_kept = is_kept and (len(group) == 1 or node.name in map(_stem, computing))
        return not is_kept and not follows and not is_constant(node)
    return follows and _FIXED_LAYOUT.isdisjoint(map(operator_of, computing))


def _fits(value: Value, dtype: str, shape: Sequence[int | None] | None) -> bool:
    return shape is not None and _kind(value.dtype) == _kind(dtype) and value.has_shape(shape)


def _kind(dtype: str | None) -> str | None:
    return next((kind for kind in ("float", "int", "bool") if kind in (dtype or "")), dtype)
