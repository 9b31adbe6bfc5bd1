"""Records the operators that eager code runs, in functional form. Uses torch's private names.

In inference mode torch hands over operators such as `linear` whole, as export does.
"""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from numgap.frontend.export.graph_builder import STAND_INS
from numgap.ir.functional_ops import (
    ALLOCATING,
    Geometry,
    OnCopies,
    Zeroed,
    read_view,
    write_view,
    writes_undeclared,
    written_by,
)
from numgap.ir.graph import Op, Ref, Role
from numgap.ir.store import keep
from numgap.results.source.provenance import Operator, SourceLine

CallPlace = tuple[str, tuple[SourceLine, ...]]
"""A module's path, and the user's frames from the inside out."""


@dataclass
class _Storage:
    """What a tensor and its views share."""

    content: str
    """The operator whose result it holds now."""
    geometry: Geometry | None


@dataclass
class _Known:
    name: str
    memory: _Storage
    content: str
    """What the memory held when `name` was right."""


class EagerTracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, place: Callable[[], CallPlace], slots: Mapping[str, Tensor], *, keeps_results: bool
    ) -> None:
        super().__init__()
        self.ops: dict[str, Op] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self.fresh: set[str] = set()
        """The operators whose result is a tensor with new content, and no view."""
        self.results: dict[str, Tensor] = {}
        """Copies of those tensors, on the CPU."""
        self.device = torch.device("cpu")
        """The accelerator that those results were computed on, if any."""
        self.asides: set[str] = set()
        """The operators that numgap added to the model's, which match nothing in another run."""
        self._is_aside = False
        self._place, self._keeps_results = place, keeps_results
        self._paths = {id(tensor): path for path, tensor in reversed(list(slots.items()))}
        self._known = WeakIdKeyDictionary()
        """Each live tensor's `_Known`. Holding the tensors would keep the whole run in memory."""
        self._counts: Counter[str] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing compiles while traced, and the guard against that takes seconds to import.
        return False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with torch.inference_mode(), self:
            yield

    def add_input(self, value: Any, position: int) -> None:
        op = self.add("input", Role.INPUT, value=position)
        if isinstance(value, Tensor) and value not in self._known:
            self._own(value, op.name)

    def name_of(self, tensor: Tensor) -> str:
        """The operator whose result the tensor holds now."""
        known = self._known.get(tensor) or self._add_constant(tensor)
        memory = known.memory
        if known.content != memory.content:
            known.name = known.content = memory.content
            if (part := _geometry(tensor)) != memory.geometry:
                args = (Ref(memory.content), memory.geometry, part)
                known.name = self.add("aten.view", Role.CALL, args, function=read_view).name
                self._describe(known.name, tensor)
        return known.name

    def knows(self, tensor: Tensor) -> bool:
        return tensor in self._known

    def add(self, label: str, role: Role, args: Any = (), kwargs: Any = None, **rest: Any) -> Op:
        inputs: dict[str, None] = {}

        def refer(argument: Any) -> Any:
            argument = Ref(self.name_of(argument)) if isinstance(argument, Tensor) else argument
            if isinstance(argument, Ref):
                inputs[argument.name] = None
            return argument

        args, kwargs = map_aggregate((args, dict(kwargs or {})), refer)
        short = label.rpartition(".")[2]
        stem = f"{short}({rest['attribute']})" if rest.get("attribute") else short
        stem = rest.pop("stem", stem)
        name = f"{stem}_{self._counts[stem]}" if self._counts[stem] else stem
        self._counts[stem] += 1
        module, lines = self._place()
        described = Operator(name, label, module, short, lines[0] if lines else None, lines[1:])
        op = Op(name, role, described, args=args, kwargs=kwargs, inputs=tuple(inputs), **rest)
        self.ops[name] = op
        if self._is_aside:
            self.asides.add(name)
        return op

    def add_call(self, label: str, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a pure function as one operator. Call it while this mode is off."""
        op = self.add(label, Role.CALL, args, kwargs, function=function)
        return self._bind(function(*args, **kwargs), op.name, args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.higher_order.cond:
            with self:
                return STAND_INS[func](*args)
        written = written_by(func, args, kwargs)
        is_plain = len(written) == 1 and len(func._schema.returns) == 1
        function = STAND_INS.get(func, func)
        if written or writes_undeclared(func):
            function = OnCopies(func, returns_copies=bool(written) and not is_plain)
        name = func._schema.name if hasattr(func, "_schema") else func.name()
        function = Zeroed(func) if name in ALLOCATING else function
        label = name.replace("::", ".").strip("_") if written else name.replace("::", ".")
        op = self.add(label, Role.CALL, args, kwargs, function=function)
        for tensor in written:
            self._keep_first_content(tensor)
        result = func(*args, **kwargs)
        if is_plain and torch.Tag.inplace_view in func.tags:
            self._known[written[0]].name = op.name
            self._describe(op.name, written[0])
        elif is_plain:
            self._write(written[0], op.name)
        elif written:
            result = self._bind(result, self._item(op.name, 0), args)
            for index, tensor in enumerate(written, start=1):
                self._write(tensor, self._item(op.name, index))
        else:
            result = self._bind(result, op.name, args)
        return result

    def _bind(self, result: Any, name: str, args: Any) -> Any:
        if isinstance(result, tuple | list):
            items = [self._bind(item, self._item(name, i), args) for i, item in enumerate(result)]
            return type(result)(items)
        if not isinstance(result, Tensor):
            return result
        if self.knows(result):
            # `x.float()` may be `x` itself here and a new tensor in another format.
            result = result.detach()
        sources = (a for a in args if isinstance(a, Tensor) and _share_storage(a, result))
        if (source := next(sources, None)) is None:
            self._own(result, name)
            self._keep(name, result)
        else:
            memory = self._known[source].memory
            self._known[result] = _Known(name, memory, memory.content)
            self._describe(name, result)
        return result

    def _write(self, tensor: Tensor, name: str) -> None:
        known = self._known[tensor]
        memory, content = known.memory, name
        self._describe(name, tensor)
        self._keep(name, tensor)
        if (part := _geometry(tensor)) != memory.geometry:
            assert memory.geometry is not None
            args = (Ref(memory.content), Ref(name), memory.geometry, part)
            content = self.add("aten.copy", Role.CALL, args, function=write_view).name
            self.shapes[content], self.dtypes[content] = memory.geometry.size, tensor.dtype
        known.name = name
        known.content = memory.content = content

    def _add_constant(self, tensor: Tensor) -> _Known:
        path = self._paths.get(id(tensor), "")
        op = self.add("held", Role.CONSTANT, value=tensor.detach(), attribute=path)
        return self._own(tensor, op.name)

    def _keep_first_content(self, tensor: Tensor) -> None:
        first = self.ops[self._known[tensor].memory.content]
        if first.role is Role.CONSTANT:
            first.value = first.value.clone()

    def _own(self, tensor: Tensor, name: str) -> _Known:
        self._known[tensor] = _Known(name, _Storage(name, _geometry(tensor)), name)
        self._describe(name, tensor)
        return self._known[tensor]

    def _item(self, name: str, index: int) -> str:
        return self.add("getitem", Role.CALL, (Ref(name), index), function=operator.getitem).name

    def _describe(self, name: str, tensor: Tensor) -> None:
        self.shapes[name] = () if tensor.is_nested else tuple(tensor.shape)
        self.dtypes[name] = tensor.dtype

    def _keep(self, name: str, tensor: Tensor) -> None:
        is_defined = not isinstance(self.ops[name].function, Zeroed)
        if is_defined and _geometry(tensor) is not None and not tensor.is_complex():
            self.fresh.add(name)
            if self._keeps_results and not self._is_aside:
                self.device = self.device if tensor.is_cpu else tensor.device
                self.results[name] = keep(tensor.detach().cpu(), copy=tensor.is_cpu)


def running_tracer() -> EagerTracer | None:
    return next((m for m in _get_current_dispatch_mode_stack() if isinstance(m, EagerTracer)), None)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Marks the operators that run meanwhile as numgap's, and not the model's."""
    if (tracer := running_tracer()) is None:
        yield
        return
    was_aside, tracer._is_aside = tracer._is_aside, True
    try:
        yield
    finally:
        tracer._is_aside = was_aside


def _geometry(tensor: Tensor) -> Geometry | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_quantized
    is_strided = is_plain and tensor.layout is torch.strided and not tensor.is_nested
    return Geometry.of(tensor) if is_strided else None


def _share_storage(first: Tensor, second: Tensor) -> bool:
    both = _geometry(first) is not None and _geometry(second) is not None
    return both and first.untyped_storage()._cdata == second.untyped_storage()._cdata
