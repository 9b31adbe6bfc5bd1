"""An ETRecord's graph as plain data, with its delegates and branches opened. Needs no torch."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# The numbers that torch.export gives element types.
_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128"
_DTYPES = dict(enumerate([*_DTYPE_NAMES.split(), "bool", "bfloat16"], start=1))
_PREFIX = re.compile(
    r"executorch\.exir\.dialects\.\w+\.ops\.|torch\.ops\.(higher_order\.)?|_operator\."
)
_SYMBOLS = ("as_sym_int", "as_sym_bool", "as_sym_float")

ValueKind = Literal["input", "constant", "state", "result"]


@dataclass(eq=False)
class Value:
    name: str
    kind: ValueKind
    dtype: str | None = None
    """None where it is not known."""
    shape: tuple[int | None, ...] | None = None
    """None for a value that is no tensor, and in place of a dynamic size."""
    producer: RecordNode | None = field(default=None, repr=False)
    users: list[RecordNode] = field(default_factory=list, repr=False)
    is_output: bool = False

    @property
    def is_used(self) -> bool:
        return self.is_output or bool(self.users)

    def has_shape(self, shape: Sequence[int | None]) -> bool:
        """A dynamic size fits any other. Delegates give a scalar one dimension."""
        if not self.shape:
            return self.shape is not None and set(shape) <= {1}
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(None in p or p[0] == p[1] for p in pairs)


@dataclass(eq=False)
class RecordNode:
    name: str
    target: str
    """For example `aten.add.Tensor`."""
    is_edge: bool
    ancestors: list[str]
    """The targets of the nodes that it was made from."""
    handle: int | None
    stack_trace: str | None
    module_stack: dict[str, tuple[str, str]]
    """The path and class of each module that was being called, outermost first."""
    inputs: list[Value]
    parent: RecordNode | None
    """The `cond` or `map` that it is inside of."""
    call: int | None
    """The number of the delegate call that it is inside of, if the graph was lowered."""
    outputs: list[Value] = field(default_factory=list)
    returns_list: bool = False

    @property
    def op(self) -> str:
        """For example `aten.add`."""
        return ".".join(self.target.split(".")[:2])

    @property
    def short_name(self) -> str:
        return self.op.rpartition(".")[2]


@dataclass
class RecordGraph:
    nodes: list[RecordNode]
    """In order, without `getitem` and delegate calls."""
    inputs: list[Value | None]
    outputs: list[Value | None]
    """The user's own; None stands for a Python constant."""


def read_graph(document: Any) -> RecordGraph:
    reader = _GraphReader()
    inputs, outputs = reader.program(document, None, None, None)
    return RecordGraph(reader.nodes, inputs, outputs)


def lowered_module(node: Any) -> Any:
    """Return the document inside a delegate call, or None for any other node."""
    if not node["target"].endswith("executorch_call_delegate"):
        return None
    return json.loads(node["inputs"][0]["arg"]["as_string"])


class _GraphReader:
    def __init__(self) -> None:
        self.nodes: list[RecordNode] = []
        self._calls = 0

    def program(
        self,
        document: Any,
        given: list[Value | None] | None,
        parent: RecordNode | None,
        call: int | None,
    ) -> tuple[list[Value | None], list[Value | None]]:
        """`given` are a delegate's arguments. Returns the user's inputs and outputs."""
        graph, signature = (document["graph_module"][key] for key in ("graph", "signature"))
        mutations = (spec.get("buffer_mutation") for spec in signature["output_specs"])
        changed = {mutation["buffer_name"] for mutation in mutations if mutation}
        scope: dict[str, Value | None] = {}
        inputs: list[Value | None] = []
        for argument, spec in zip(graph["inputs"], signature["input_specs"], strict=True):
            name = next(_names(argument), None)
            if "user_input" in spec or "constant_input" in spec:
                is_own = given is None and name is not None
                value = _value(graph, str(name), "input") if is_own else None
                inputs.append(value if given is None else given[len(inputs)])
                scope[str(name)] = inputs[-1]
            else:
                is_state = spec.get("buffer", {}).get("buffer_name") in changed
                scope[str(name)] = _value(graph, str(name), "state" if is_state else "constant")
        self._read_nodes(graph, scope, parent, call)
        outputs = []
        for argument, spec in zip(graph["outputs"], signature["output_specs"], strict=True):
            value = next((scope[name] for name in _names(argument)), None)
            outputs += [value] if "user_output" in spec else []
            if value is not None and given is None:
                value.is_output = True
        return inputs, outputs

    def _read_nodes(
        self,
        graph: Any,
        scope: dict[str, Value | None],
        parent: RecordNode | None,
        call: int | None,
    ) -> None:
        for entry in graph["nodes"]:
            arguments = [item["arg"] for item in entry["inputs"]]
            names = [name for output in entry["outputs"] for name in _names(output)]
            if (lowered := lowered_module(entry)) is not None:
                given = [next((scope[n] for n in _names(a)), None) for a in arguments[1:]]
                self._calls += 1
                _, results = self.program(
                    lowered["original_module"], given, parent, self._calls - 1
                )
                scope |= dict(zip(names, results, strict=False))
                continue
            inputs = [value for a in arguments for name in _names(a) if (value := scope[name])]
            node = _node(entry, names, list(dict.fromkeys(inputs)), parent, call)
            node.outputs = [_value(graph, name, "result", node) for name in names]
            scope |= dict(zip(names, node.outputs, strict=True))
            for value in node.inputs:
                value.users.append(node)
            self.nodes.append(node)
            for body in (a["as_graph"]["graph"] for a in arguments if "as_graph" in a):
                own = (name for argument in body["inputs"] for name in _names(argument))
                self._read_nodes(body, {n: _value(body, n, "result") for n in own}, node, call)


def _node(
    entry: Any, names: list[str], inputs: list[Value], parent: RecordNode | None, call: int | None
) -> RecordNode:
    metadata = entry["metadata"]
    # Each item is "key,path,class". The key repeats the path, with any commas that it has.
    items = filter(None, metadata.get("nn_module_stack", "").split(";"))
    fields = [item.split(",") for item in items]
    target = _PREFIX.sub("", entry["target"], count=1)
    handle, stack_trace = metadata.get("debug_handle"), metadata.get("stack_trace")
    return RecordNode(
        name=str(entry.get("name") or next(iter(names), target)),
        target=target,
        is_edge=entry["target"].startswith("executorch."),
        ancestors=re.findall(r'"target": "([^"]*)"', metadata.get("from_node", "")),
        handle=None if handle in (None, "None") else int(handle),
        stack_trace=None if stack_trace is None else str(stack_trace),
        module_stack={_key(parts): (_path(parts), parts[-1]) for parts in fields},
        inputs=inputs,
        parent=parent,
        call=call,
        returns_list=len(names) > 1 or any("as_tensors" in output for output in entry["outputs"]),
    )


def _key(parts: list[str]) -> str:
    return ",".join(parts[: max(len(parts) // 2, 1)])


def _path(parts: list[str]) -> str:
    return ",".join(parts[max(len(parts) // 2, 1) : -1])


def _value(graph: Any, name: str, kind: ValueKind, producer: RecordNode | None = None) -> Value:
    tensor = graph["tensor_values"].get(name)
    if tensor is None:
        return Value(name, kind, producer=producer)
    shape = tuple(int(size["as_int"]) if "as_int" in size else None for size in tensor["sizes"])
    return Value(name, kind, _DTYPES.get(tensor["dtype"]), shape, producer)


def _names(argument: Any) -> Iterator[str]:
    """Yield the values that an argument refers to."""
    for form, content in argument.items():
        if form in ("as_tensor", "as_custom_obj"):
            yield str(content["name"])
        elif form == "as_tensors":
            yield from (str(item["name"]) for item in content)
        elif form == "as_name":
            yield str(content)
        elif form in (*_SYMBOLS, "as_optional_tensor"):
            yield from _names(content)
        elif form.removesuffix("s") in (*_SYMBOLS, "as_optional_tensor"):
            yield from (name for item in content for name in _names(item))
