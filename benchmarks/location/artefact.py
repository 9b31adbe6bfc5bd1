"""A built `.pte` whose bytes can be changed, found by the module that they came from.

Owners come from ExecuTorch's own handles and module stacks, not from numgap's reading of a build.
"""

import io
import struct
from collections import Counter

import numpy
from executorch.exir.lowered_backend_module import get_lowered_submodules

from numgap.formats.executorch.pte import PteFile
from numgap.formats.executorch.schemas import xnnpack_schema
from numgap.formats.flatbuffers import flatbuffer
from numgap.formats.flatbuffers.flatbuffer import Variant, new

_BLOB_HEADER = struct.Struct("<10xII")
_NUMBERS = {"fp32": numpy.float32, "qcint8": numpy.int8}


class Unplantable(Exception):
    """This build has no place for the fault."""


def module_of(node):
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return stack[-1][0] if stack else None


def poke(table, name, value, index=None):
    """Overwrites a scalar, or an element of a vector. A field at its default is not stored."""
    field = table.fields[name]
    if (at := table.locate(field.slot)) is None:
        raise Unplantable
    code = "<" + table.schema.scalars[field.type]
    if index is not None:
        at = table.follow(at) + 4 + index * struct.calcsize(code)
    struct.pack_into(code, table.buffer, at, value)


class Node:
    """One of an XNNPACK delegate."""

    def __init__(self, artefact, graph, entry, owners):
        self.artefact, self.graph, self.entry, self.owners = artefact, graph, entry, owners
        self.kind, self.fields = entry["xnode_union"]

    def become(self, kind):
        kinds = [name for name, _ in xnnpack_schema().unions["XNodeUnion"]]
        at = self.entry.locate(self.entry.fields["xnode_union"].slot - 1)
        self.entry.buffer[at] = kinds.index(kind) + 1

    def value(self, field):
        """The tensor, and its quantization if it has one."""
        for kind, table in (entry["xvalue_union"] for entry in self.graph["xvalues"]):
            is_plain = kind == "XNNTensorValue"
            tensor = table if is_plain else table["tensor_value"]
            if tensor["id_out"] == self.fields[field]:
                return tensor, None if is_plain else table["quant_params"].table
        raise Unplantable

    def constant(self, index, dtype):
        key = self.graph["constant_data"][index]["named_key"]
        return numpy.frombuffer(self.artefact.named(key), dtype)

    def rows(self):
        """The weights, with a row for each output channel."""
        tensor, _ = self.value("filter_id")
        dtype = _NUMBERS[tensor.enum_name("datatype").removeprefix("xnn_datatype_")]
        weights, dims = self.constant(tensor["constant_buffer_idx"], dtype), tensor["dims"]
        weights = weights[: numpy.prod(dims)]
        is_depthwise = self.kind == "XNNDepthwiseConv2d"
        return weights.reshape(-1, dims[-1]).T if is_depthwise else weights.reshape(dims[0], -1)

    def readers(self):
        inputs = (
            (node, [node.fields[name] for name in node.fields.fields if name.startswith("input")])
            for node in self.artefact.nodes
            if node.graph is self.graph
        )
        return [node for node, ids in inputs if self.fields["output_id"] in ids]


class Artefact:
    def __init__(self, program):
        self._data = bytearray(program.buffer)
        self._pte = PteFile(self._data)
        self._method = self._pte.method("forward")
        self._emitted = program.exported_program()
        self._calls = [entry["instr_args"] for entry in self._method["chains"][0]["instructions"]]
        self._replaced = {}
        self.nodes = []
        graph = self._emitted.graph_module
        for _, lowered, call in get_lowered_submodules(graph):
            self._open(lowered, self._calls[call.meta["debug_handle"]].table["delegate_index"])

    def _open(self, lowered, index):
        blob = self._pte.delegate_blob(self._method["delegates"][index])
        start, size = _BLOB_HEADER.unpack_from(blob)
        graph = flatbuffer.read(xnnpack_schema(), blob[start : start + size])
        handles = {entry["debug_handle"] for entry in graph["xnodes"]}
        owners, carrier = {}, {}
        for node in lowered.original_module.graph.nodes:
            if node.op != "call_function":
                continue
            # An operator without a node of its own was fused into the one that feeds it.
            handle = node.meta.get("debug_handle")
            fed = carrier.get(node.all_input_nodes[0]) if node.all_input_nodes else None
            carrier[node] = handle if handle in handles else fed
            if "quantize" not in str(node.target):
                owners.setdefault(carrier[node], []).append(module_of(node))
        for entry in graph["xnodes"]:
            self.nodes.append(Node(self, graph, entry, owners.get(entry["debug_handle"], [])))

    def nodes_of(self, module, *kinds):
        """Those of the module's that have one of these words in their kind."""
        own = (node for node in self.nodes if module in node.owners)
        return [node for node in own if any(kind in node.kind for kind in kinds)]

    def calls_of(self, module, operator):
        """The numbers of the module's instructions that call a portable kernel."""
        own = (node for node in self._emitted.graph.nodes if module_of(node) == module)
        # Only a node that became an instruction has that instruction's number as its handle.
        handles = {node.meta["debug_handle"] for node in own if f"{operator}." in str(node.target)}
        return [i for i in range(len(self._calls)) if i in handles and self._is(i, operator)]

    def argument(self, call, position):
        """A scalar or a list that no other instruction reads."""
        index = self._calls[call].table["args"][position]
        kernels = (table for kind, table in self._calls if kind == "KernelCall")
        if Counter(value for table in kernels for value in table["args"])[index] > 1:
            raise Unplantable
        return self.value(index)

    def value(self, index):
        return self._method["values"][index]["val"].table

    def named(self, key):
        [entry] = (entry for entry in self._pte.program["named_data"] if entry["key"] == key)
        return self._pte.segment(entry["segment_index"])

    def stored(self, tensor):
        """Each place that holds these very numbers."""
        wanted, found = tensor.detach().contiguous().numpy(), []
        at = self._data.find(wanted.tobytes())
        while at >= 0:
            found.append(numpy.frombuffer(self._data, wanted.dtype, wanted.size, at))
            at = self._data.find(wanted.tobytes(), at + 1)
        return [place.reshape(wanted.shape) for place in found]

    def skip_writes(self, module):
        """Each of the module's buffers is copied onto itself."""
        buffers = self._emitted.graph_signature.inputs_to_buffers
        writes = [node for node in self._emitted.graph.nodes if "aten.copy_" in str(node.target)]
        calls = [i for i in range(len(self._calls)) if self._is(i, "copy_")]
        for node, call in zip(writes, calls, strict=True):
            if buffers[node.args[0].name].rpartition(".")[0] == module:
                poke(self._calls[call].table, "args", self._calls[call].table["args"][0], 1)

    def pass_on(self, call):
        """The instruction copies its first argument to its result."""
        arguments = self._calls[call].table["args"]
        count = len(self._method["operators"])
        copy = new(op_index=count, args=[arguments[0], arguments[-1], arguments[-1]])
        self._replaced[call] = new(instr_args=Variant("KernelCall", copy))

    def finish(self):
        if not self._replaced:
            return bytes(self._data)
        [chain] = self._method["chains"]
        steps = [self._replaced.get(i, step) for i, step in enumerate(chain["instructions"])]
        operators = [*self._method["operators"], new(name="aten::alias_copy", overload="out")]
        method = self._method.edit(chains=[chain.edit(instructions=steps)], operators=operators)
        file = io.BytesIO()
        self._pte.write(self._pte.program.edit(execution_plan=[method]), file)
        return file.getvalue()

    def _is(self, call, operator):
        kind, table = self._calls[call]
        names = self._method["operators"]
        return kind == "KernelCall" and names[table["op_index"]]["name"] == f"aten::{operator}"
