"""Matches the values of a record's lowered graph to the reference graph, by origin."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from numgap.formats.coreml.blob import COREML_BACKEND
from numgap.formats.coreml.symbols import operator_of
from numgap.formats.executorch.etrecord_graph import RecordNode, Value
from numgap.formats.executorch.xnnpack_blob import XNNPACK_BACKEND, scale_precision
from numgap.ir.graph import ReferenceGraph
from numgap.ir.trace import Kernel
from numgap.targets.executorch.etrecord.programs import RebuiltGraph
from numgap.targets.executorch.probing.dataflow import Dataflow


class RecordedNames:
    def __init__(
        self, lowered: RebuiltGraph, origins: Mapping[Node, str], graph: ReferenceGraph
    ) -> None:
        def origin(node: Any) -> str | None:
            return origins.get(node.args[0] if node.target is operator.getitem else node)

        self._dataflow = Dataflow(lowered.program, graph, origin)
        flows = (
            flow for flow in self._dataflow.flows if flow.name and flow.node in lowered.value_of
        )
        self._flows = {lowered.value_of[flow.node]: flow for flow in flows}
        self.of: dict[Value, str] = {value: str(flow.name) for value, flow in self._flows.items()}
        """The names in execution order, so that a Q/DQ pair's floats come after its integers."""

    def kernel(
        self,
        value: Value,
        name: str,
        backend: str | None,
        nodes: Sequence[RecordNode],
        identifier: int | str | None,
    ) -> Kernel:
        """`identifier` is set for a tensor that a delegate logged itself."""
        if backend is None:
            kernel = Kernel(f"ExecuTorch {name}", is_portable=True)
            return self._dataflow.kernel_of(self._flows[value], kernel)
        precision: str | None = "float16"
        if backend == COREML_BACKEND and identifier is not None:
            return Kernel(f"Core ML {operator_of(str(identifier))}", precision=precision)
        if backend == XNNPACK_BACKEND:
            precision = scale_precision(node.short_name for node in nodes)
        return Kernel(f"{backend} delegate", opaque=True, precision=precision)
