"""Names the values that ONNX Runtime keeps in its blocked channel layout, NCHWc.

It gives these values new names. A node that it makes is named after the value that it first
stood for, and may then take in a sum and an activation; a node that it reuses keeps its name.
"""

from __future__ import annotations

import re
from typing import Any

from numgap.targets.onnx.model_graph import WIDENED, ModelGraph, attribute, names

DOMAIN = "com.microsoft.nchwc"
_MADE_NAME = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_\d+)?")
# A fused SiLU is named after its product.
_SWISH = re.compile(r"/QuickGeluFusion/.*")
_SUM_INPUT = 3


def blocked_values(runtime: ModelGraph, given: ModelGraph) -> dict[str, str | None]:
    """Map each blocked result in `runtime` to the value of `given` that it holds, if known."""
    holds: dict[str, str | None] = {}
    results = []
    # To broadcast, it reshapes the operands to five dimensions and the result back to four.
    reshaped: set[str] = set()
    for node in runtime.graph:
        result, inputs = node.outputs[0].name, names(node.inputs)
        sources = [holds[value] for value in inputs if value in holds]
        if node.op_type == "ReorderInput":
            holds[result] = _unblocked_name(node, inputs[0])
        elif node.op_type == "ReorderOutput":
            holds[inputs[0]] = _unblocked_name(node, result) or sources[0]
        elif node.domain == DOMAIN:
            holds[result] = _value_of_made(node, given)
            results.append(result)
        elif sources and node.op_type == "Reshape":
            holds[result] = sources[0]
            if inputs[0] in reshaped:
                results.append(result)
            else:
                reshaped.add(result)
        elif sources:
            holds[result] = _value_of_reused(given.nodes.get(_SWISH.sub("", node.name)), sources)
            if reshaped.intersection(inputs):
                reshaped.add(result)
            else:
                results.append(result)
    return {result: holds[result] for result in results}


def _unblocked_name(reorder: Any, value: str) -> str | None:
    return None if attribute(reorder, "channels_last") else value.removeprefix(WIDENED)


def _value_of_reused(original: Any, sources: list[str | None]) -> str | None:
    # A node that was moved across a transpose reads other values, and gives another one too.
    is_unmoved = original is not None and set(sources) <= set(names(original.inputs))
    return original.outputs[0].name if is_unmoved else None


def _value_of_made(node: Any, given: ModelGraph) -> str | None:
    match = _MADE_NAME.fullmatch(node.name.removeprefix(WIDENED))
    if match is None:
        return None
    # The source's own name may end in `_mul` or `_bn`.
    candidates = (match[1] + (match[2] or ""), match[1])
    value = next((given.computed[name] for name in candidates if name in given.computed), None)
    if value and any(names(node.inputs)[_SUM_INPUT:]):
        value = _next_value(value, ("Add", "Sum"))
    activation = attribute(node, "activation")
    if value and activation and value.producer().op_type != activation:
        value = _next_value(value, (activation,))
    return value and value.name


def _next_value(value: Any, op_types: tuple[str, ...]) -> Any:
    readers = [node for node, _ in value.uses() if node.op_type != "Shape"]
    return readers[0].outputs[0] if len(readers) == 1 and readers[0].op_type in op_types else None
