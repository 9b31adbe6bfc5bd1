"""Lowers a program for the HTP, and notes how the back end names and stores each tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import constants, utils
from torch.export import ExportedProgram
from torch.fx import Node

NodeKey = tuple[Any, str]


@dataclass(frozen=True)
class HtpTensor:
    name: str
    axis_order: tuple[int, ...]
    """The order in which it stores the graph's dimensions. Empty for their own."""
    scale: float | None
    zero_point: int


def lower_for_htp(exported: ExportedProgram, *, is_float: bool, dumps: bool = False) -> Any:
    options = utils.generate_htp_compiler_spec(use_fp16=is_float)
    spec = utils.generate_qnn_executorch_compiler_spec(
        QcomChipset.SM8650, options, dump_intermediate_outputs=dumps
    )
    return utils.to_edge_transform_and_lower_to_qnn(exported, None, spec)


def key_of(node: Node) -> NodeKey:
    """Partitions reuse the names of nodes, but not their debug handles."""
    return node.meta.get("debug_handle"), node.name


@contextlib.contextmanager
def tensors_noted() -> Iterator[dict[NodeKey, HtpTensor]]:
    """The back end picks layouts on a copy of each partition, which it does not keep."""
    noted, build = dict[NodeKey, HtpTensor](), QnnBackend._build_op_wrappers

    def noting(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        wrappers = build(program, *args, **kwargs)
        for node in program.graph.nodes:
            if tensor := _tensor_of(node):
                noted[key_of(node)] = tensor
        return wrappers

    with patch.object(QnnBackend, "_build_op_wrappers", staticmethod(noting)):
        yield noted


def _tensor_of(node: Node) -> HtpTensor | None:
    maker: Any
    maker, index = node.args[:2] if "getitem" in node.name and len(node.args) == 2 else (node, 0)
    names = getattr(maker, "meta", {}).get(constants.QCOM_TENSOR_NAME, {})
    if node.op != "call_function" or index not in names or "val" not in node.meta:
        return None
    rounding = node.meta.get(constants.QCOM_QUANT_ATTRS) or {}
    scale, point = rounding.get(constants.QCOM_SCALE), rounding.get(constants.QCOM_ZERO_POINT, 0)
    # A tensor that is rounded per channel is a weight.
    if rounding and not isinstance(scale, float):
        return None
    order = node.meta.get(constants.QCOM_AXIS_ORDER) or maker.meta.get(constants.QCOM_AXIS_ORDER)
    return HtpTensor(names[index], tuple(order or ()), scale, int(point))
