"""An ONNX file's main graph, read without its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

WIDENED = "InsertedPrecisionFreeCast_"
"""Where ONNX Runtime has no float16 kernel, it puts this before a name and uses float32."""


class ModelGraph:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.proto = onnx.load(path, load_external_data=False)
        graph = self.proto.graph
        self.nodes: list[Any] = list(graph.node)
        self.inputs: list[str] = [value.name for value in graph.input]
        self.outputs: list[str] = [value.name for value in graph.output]
        self.initializers: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        self.producers = {value: node for node in self.nodes for value in node.output if value}
        self.readers: dict[str, list[Any]] = defaultdict(list)
        for node in self.nodes:
            for value in node.input:
                self.readers[value].append(node)
        described = (*graph.input, *graph.value_info, *graph.output)
        self._shapes = {value.name: value.type.tensor_type.shape for value in described}

    def shape(self, value: str) -> list[int | str]:
        """Return the sizes, with symbols for dynamic ones. It is empty if the file does not say."""
        dims = self._shapes[value].dim if value in self._shapes else ()
        return [dim.dim_value or dim.dim_param for dim in dims]

    def constant(self, value: str) -> Any:
        return onnx.numpy_helper.to_array(self.initializers[value], str(self.path.parent))

    def downstream(self, node: Any) -> Iterator[str]:
        """The node's results and all that follow from them, nearest first."""
        values = [value for value in node.output if value]
        seen = set(values)
        for value in values:
            yield value
            later = [v for reader in self.readers[value] for v in reader.output if v not in seen]
            seen.update(later)
            values += filter(None, later)


def attribute(node: Any, name: str) -> Any:
    found = next(
        (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), None
    )
    return found.decode() if isinstance(found, bytes) else found
