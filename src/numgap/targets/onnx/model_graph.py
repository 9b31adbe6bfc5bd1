"""An ONNX file's main graph, read with `onnx_ir`. Its weights stay in their file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx_ir

WIDENED = "InsertedPrecisionFreeCast_"
"""Where ONNX Runtime has no float16 kernel, it puts this before a name and uses float32."""
MOVES = {"ReorderInput", "ReorderOutput", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
"""The operators that change only a tensor's shape or layout."""


class ModelGraph:
    """Finds values by name, since only names survive ONNX Runtime's optimizer."""

    def __init__(self, path: Path) -> None:
        self.path, self.graph = path, onnx_ir.load(path).graph
        self.computed: dict[str, Any] = {v.name: v for n in self.graph for v in n.outputs if v.name}
        self.nodes: dict[str, Any] = {node.name: node for node in self.graph}
        self.inputs, self.outputs = names(self.graph.inputs), names(self.graph.outputs)
        self.fed = [name for name in self.inputs if name not in self.graph.initializers]
        """The inputs that a call must give. Old exporters list the weights as inputs too."""

    def shape(self, name: str) -> list[int | str]:
        """Return a computed value's sizes, with symbols for dynamic ones, or [] if unknown."""
        shape = self.computed[name].shape if name in self.computed else None
        return [dim if isinstance(dim, int) else str(dim) for dim in shape or ()]


def names(values: Any) -> list[str]:
    """An optional input that is left out has the empty name."""
    return ["" if value is None else value.name for value in values]


def attribute(node: Any, name: str) -> Any:
    return node.attributes[name].value if name in node.attributes else None
