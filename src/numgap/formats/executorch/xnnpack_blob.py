"""The XNNPACK delegate's blob: a header, an `XNNGraph` FlatBuffer and constant data."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numgap.formats.executorch.schemas import xnnpack_schema
from numgap.formats.flatbuffers import flatbuffer
from numgap.formats.flatbuffers.flatbuffer import Table, Variant
from numgap.formats.flatbuffers.schema import FormatError

XNNPACK_BACKEND = "XnnpackBackend"

# Padding, magic, header length, the graph's offset and size, the constants' offset and size.
_HEADER = struct.Struct("<4x4sHIIIQ")
_HEADER_MAGIC = b"XH00"
_EXTERNAL_INPUT, _EXTERNAL_OUTPUT = 1, 2
_NO_VALUE = 2**32 - 1
NO_HANDLE = 65535

RESHAPE_NODES = {"Copy", "StaticReshape"}
MOVE_NODES = {*RESHAPE_NODES, "Convert", "StaticTranspose"}
"""The kinds of node that change only a tensor's shape, layout or number format."""
_OPERATORS = {
    "Add": "add",
    "ApproxGelu": "gelu",
    "AvgPooling2d": "avg_pool2d",
    "BatchMatrixMultiply": "bmm mm",
    "Ceiling": "ceil",
    "Conv2d": "convolution",
    "ConvTranspose2d": "convolution",
    "DepthwiseConv2d": "convolution",
    "FullyConnected": "linear addmm mm",
    "GlobalAvgPooling2d": "mean",
    "LeakyReLU": "leaky_relu",
    "MaxPooling2d": "max_pool2d",
    "Multiply": "mul",
    "Negate": "neg",
    "ReciprocalSquareRoot": "rsqrt",
    "ScaledDotProductAttention": "scaled_dot_product_attention",
    "Softmax": "_softmax",
    "Square": "pow",
    "SquareRoot": "sqrt",
    "StaticConstantPad": "constant_pad_nd",
    "StaticResizeBilinear2D": "upsample_bilinear2d",
    "StaticSlice": "slice",
    "Subtract": "sub",
    **{f"Concatenate{count}": "cat" for count in range(2, 6)},
}
_BLOCKWISE = {"qbint4", "dequantize_affine", "dequantize_per_channel_group"}


def operators_for(kind: str) -> list[str]:
    """Return the base names of the PyTorch operators that a kind of node is lowered from."""
    return _OPERATORS.get(kind, kind.lower()).split()


def scale_precision(names: Iterable[str]) -> str | None:
    """Return a kernel's low precision, from its inputs' data types or its operators' names.

    XNNPACK keeps the scales of blockwise weights in bfloat16.
    """
    return None if _BLOCKWISE.isdisjoint(names) else "bfloat16"


@dataclass(frozen=True)
class XnnValue:
    id: int
    datatype: str
    """The schema's name without its prefix: `fp32`, `qint8`, `qdint8` and so on."""
    dims: tuple[int, ...]
    """Upper bounds where shapes are dynamic."""
    is_constant: bool
    external_id: int | None
    """Position among the delegate call's arguments."""
    is_input: bool
    scale: float | None = None
    zero_point: int = 0
    range_dims: int | None = None
    """For a dynamically quantized value, how many trailing dimensions share one range."""


@dataclass(frozen=True)
class XnnNode:
    kind: str
    """The schema's name without its prefix: `Conv2d`, `FullyConnected` and so on."""
    debug_handle: int
    inputs: tuple[int, ...]
    output: int
    permutation: tuple[int, ...]
    arguments: dict[str, Any] = field(compare=False)
    """Its other fields, by the schema's names."""
    bounds: tuple[float, float] | None = None
    """What it clamps its result to."""


@dataclass(frozen=True)
class XnnConstant:
    """A stored tensor, whose data lies in the blob or under a key of the program's named data."""

    elements: memoryview | str
    scales: memoryview | str | list[float]
    """For each channel or for the whole tensor. Empty if there are none, or one for each group."""
    channel_dim: int
    group_scales: memoryview | str | None = None
    """In bfloat16, for each of a row's `groups`."""
    groups: int = 1


class XnnpackBlob:
    def __init__(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        if len(view) < _HEADER.size or view[4:8] != _HEADER_MAGIC:
            raise FormatError("the delegate's data does not start with an XNNPACK header")
        _, _, graph_at, graph_size, constants_at, constants_size = _HEADER.unpack_from(view)
        self._graph = flatbuffer.read(xnnpack_schema(), view[graph_at : graph_at + graph_size])
        self._constants = view[constants_at : constants_at + constants_size]
        self.external_count: int = self._graph["num_externs"]
        variants = (entry["xvalue_union"] for entry in self._graph["xvalues"])
        self._variants = {_tensor_of(variant)["id_out"]: variant for variant in variants}
        self.values = {id: _read_value(variant) for id, variant in self._variants.items()}
        self.nodes = [_read_node(entry) for entry in self._graph["xnodes"]]

    def constant(self, value_id: int) -> XnnConstant:
        variant, places = self._variants[value_id], self._graph["constant_data"]

        def data(index: int) -> memoryview | str:
            place = places[index]
            return place["named_key"] or self._constants[place["offset"] :][: place["size"]]

        elements = data(_tensor_of(variant)["constant_buffer_idx"])
        if given := _qparams(variant, "PerChannelQuant"):
            scales = given["scale"] or data(given["scale_buffer_idx"])
            return XnnConstant(elements, scales, given["channel_dim"])
        if given := _qparams(variant, "PerChannelGroupQuant"):
            groups = self.values[value_id].dims[-1] // given["group_size"]
            return XnnConstant(elements, [], 0, data(given["scale_buffer_idx"]), groups)
        scale = self.values[value_id].scale
        return XnnConstant(elements, [] if scale is None else [scale], 0)

    def with_outputs(self, value_ids: Sequence[int]) -> bytes:
        """Return the same blob, with these inner values as further outputs in this order."""
        external_ids = {v: self.external_count + i for i, v in enumerate(value_ids)}
        entries = self._graph["xvalues"]
        for index, entry in enumerate(entries):
            variant = entry["xvalue_union"]
            tensor = _tensor_of(variant)
            if tensor["id_out"] not in external_ids:
                continue
            exposed = tensor.edit(
                flags=tensor["flags"] | _EXTERNAL_OUTPUT,
                external_id=external_ids[tensor["id_out"]],
            )
            if tensor is not variant.table:
                exposed = variant.table.edit(tensor_value=exposed)
            entries[index] = entry.edit(xvalue_union=Variant(variant.kind, exposed))
        graph = self._graph.edit(
            xvalues=entries,
            num_externs=self.external_count + len(value_ids),
            output_ids=[*self._graph["output_ids"], *value_ids],
        )
        data = flatbuffer.write(xnnpack_schema(), graph)
        graph_at = flatbuffer.ALIGNMENT
        header = _HEADER.pack(
            _HEADER_MAGIC,
            _HEADER.size,
            graph_at,
            len(data),
            graph_at + len(data),
            len(self._constants),
        )
        return b"".join([header.ljust(graph_at, b"\0"), data, self._constants])


def _tensor_of(variant: Variant) -> Table:
    return variant.table if variant.kind == "XNNTensorValue" else variant.table["tensor_value"]


def _qparams(variant: Variant, kind: str) -> Any:
    """Return a value's quantization parameters if they are of this kind, and else None."""
    given = None if variant.kind == "XNNTensorValue" else variant.table["quant_params"]
    return given.table if given and given.kind == kind else None


def _read_value(variant: Variant) -> XnnValue:
    tensor = _tensor_of(variant)
    static, dynamic = _qparams(variant, "PerTensorQuant"), _qparams(variant, "PerTokenDynamicQuant")
    is_external = tensor["flags"] & (_EXTERNAL_INPUT | _EXTERNAL_OUTPUT)
    return XnnValue(
        id=tensor["id_out"],
        datatype=tensor.enum_name("datatype").removeprefix("xnn_datatype_"),
        dims=tuple(tensor["dims"]),
        is_constant=tensor["constant_buffer_idx"] != 0,
        external_id=tensor["external_id"] if is_external else None,
        is_input=bool(tensor["flags"] & _EXTERNAL_INPUT),
        scale=static and static["scale"],
        zero_point=static["zero_point"] if static else 0,
        range_dims=dynamic and dynamic["num_nonbatch_dims"],
    )


def _read_node(entry: Table) -> XnnNode:
    kind, node = entry["xnode_union"]
    id_fields = [name for name in node.fields if name.endswith("_id")]
    inputs = [node[name] for name in id_fields if not name.startswith("output")]
    if kind.startswith("XNNConcatenate"):
        inputs = inputs[: int(kind[-1])]
    bounds = entry["output_min_max"]
    return XnnNode(
        kind=kind.removeprefix("XNN"),
        debug_handle=entry["debug_handle"],
        inputs=tuple(value for value in inputs if value != _NO_VALUE),
        output=next(node[name] for name in id_fields if name.startswith("output")),
        permutation=tuple(node["perm"]) if "perm" in node.fields else (),
        arguments={name: node[name] for name in node.fields if name not in id_fields},
        bounds=bounds and (bounds["output_min"], bounds["output_max"]),
    )
