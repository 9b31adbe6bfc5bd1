"""Names the values that ONNX Runtime keeps in its blocked channel layout, NCHWc.

It gives these values new names. A node that it makes is named after the value that it first
stood for, and may then take in a sum and an activation; a node that it reuses keeps its name.
"""

from __future__ import annotations

import re
from typing import Any

from numgap.targets.onnx.model_graph import ModelGraph, attribute

DOMAIN = "com.microsoft.nchwc"
_MADE_NAME = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_\d+)?")
_SUM_INPUT = 3


def blocked_values(runtime: ModelGraph, given: ModelGraph) -> dict[str, str | None]:
    """For each blocked result in `runtime`: the value of `given` that it holds, if that is sure."""
    by_name = {node.name: node for node in given.nodes}
    blocked: dict[str, str | None] = {}
    holds_input: set[str] = set()
    # To broadcast, it reshapes the operands to five dimensions and the result back to four.
    reshaped: dict[str, str | None] = {}
    for node in runtime.nodes:
        result, sources = node.output[0], set(node.input)
        kept = by_name[node.name].output[0] if node.name in by_name else None
        if node.domain == DOMAIN:
            if node.op_type == "ReorderInput":
                holds_input.add(result)
            elif node.op_type != "ReorderOutput":
                blocked[result] = _value_of_made(node, given)
        elif sources & reshaped.keys():
            if node.op_type == "Reshape":
                blocked[result] = reshaped[node.input[0]]
            else:
                reshaped[result] = kept
        elif sources & (blocked.keys() | holds_input):
            if node.op_type == "Reshape":
                reshaped[result] = None
            else:
                blocked[result] = kept
    for node in runtime.nodes:
        if node.op_type == "ReorderOutput" and not attribute(node, "channels_last"):
            blocked[node.input[0]] = node.output[0]
    return blocked


def _value_of_made(node: Any, given: ModelGraph) -> str | None:
    match = _MADE_NAME.fullmatch(node.name)
    if match is None:
        return None
    # The source's own name may end in `_mul` or `_bn`.
    candidates = (match[1] + (match[2] or ""), match[1])
    value = next((name for name in candidates if name in given.producers), None)
    if value and len(node.input) > _SUM_INPUT and node.input[_SUM_INPUT]:
        value = _next_value(given, value, ("Add", "Sum"))
    activation = attribute(node, "activation")
    if value and activation and given.producers[value].op_type != activation:
        if activation == "Clip" and given.producers[value].op_type == "Relu":
            return None
        value = _next_value(given, value, (activation,))
    return value


def _next_value(given: ModelGraph, value: str, op_types: tuple[str, ...]) -> str | None:
    readers = [node for node in given.readers[value] if node.op_type != "Shape"]
    return readers[0].output[0] if len(readers) == 1 and readers[0].op_type in op_types else None
