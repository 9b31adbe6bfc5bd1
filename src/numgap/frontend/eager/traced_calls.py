"""Runs a module on its samples in eager mode, and traces each call."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from numgap.frontend.backward.step import GradientPass
from numgap.frontend.backward.tracer import JointTracer
from numgap.frontend.eager.module_calls import CallCounter, FunctionCall, followed, wrap_forward
from numgap.frontend.eager.module_tensors import slots_of
from numgap.frontend.eager.runner import plain_attention, uncompiled
from numgap.frontend.eager.subclass_calls import SubclassCalls
from numgap.frontend.eager.tracer import CallPlace, EagerTracer
from numgap.frontend.export.graph_builder import input_slot
from numgap.ir.containers import opened
from numgap.ir.functional_ops import read_view
from numgap.ir.graph import Op, Ref, Role, as_output
from numgap.ir.inputs import Inputs, flat_inputs
from numgap.ir.store import keep
from numgap.results.source.provenance import SourceLine
from numgap.results.source.stack_frames import is_users_file

_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


@dataclass
class TracedCall:
    tracer: EagerTracer
    inputs: list[Any]
    """The flattened inputs as they were before the call."""
    outputs: list[Tensor]
    """The model's, and then any gradients."""
    nesting: pytree.TreeSpec
    entries: list[int]
    """For each operator, a number for the call of a module that ran it."""

    @property
    def output_names(self) -> list[str]:
        """The key or field that holds each output, or an empty text."""
        try:
            nested = pytree.tree_unflatten(self.outputs[: self.nesting.num_leaves], self.nesting)
            keys = (path[-1:] for path, _ in pytree.tree_flatten_with_path(nested)[0])
            return [
                "".join(str(getattr(k, "key", getattr(k, "name", ""))) for k in key) for key in keys
            ]
        except (TypeError, ValueError):
            # A class of the user's need not name its parts.
            return [""] * self.nesting.num_leaves


def traced_calls(
    model: torch.nn.Module,
    samples: Sequence[Inputs],
    *,
    keeps_results: bool,
    addresses: bool = False,
    joins_subclasses: bool = False,
    backward: GradientPass | None = None,
) -> Iterator[TracedCall]:
    """It runs the model itself, so give it a copy.

    With `addresses`, each operator gets that of the torch function that ran it. With
    `joins_subclasses`, a call on a tensor subclass is one operator. With `backward`, the trace
    goes on through that pass.
    """
    running, numbers = [("", 0)], itertools.count(1)

    def enter(path: str, *_: object) -> None:
        running.append((path, next(numbers)))

    def leave(*_: object) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path)))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
                if addresses:
                    wrap_forward(module, followed, path)
                if backward and isinstance(module, torch.nn.RNNBase):
                    hooks.enter_context(_unfused(module))
                if backward and isinstance(module, _EMBEDDINGS) and module.sparse:
                    # The gradient is the same, in a form that all operators take.
                    hooks.callback(setattr, module, "sparse", True)
                    module.sparse = False
        how = (keeps_results, addresses, joins_subclasses, backward)
        for number, sample in enumerate(samples):
            yield _trace_call(model, sample, number, lambda: running[-1], *how)


@contextlib.contextmanager
def _unfused(layer: torch.nn.Module) -> Iterator[None]:
    """oneDNN's recurrent kernel hands its backward pass a block of bytes, which no replay can."""
    was_enabled = torch._C._get_mkldnn_enabled()

    def switch(is_enabled: bool, *_: object) -> None:
        torch._C._set_mkldnn_enabled(is_enabled)

    with (
        layer.register_forward_pre_hook(partial(switch, False)),
        layer.register_forward_hook(partial(switch, was_enabled), always_call=True),
    ):
        yield


class _Addressing(CallCounter):
    def __init__(self, tracer: EagerTracer) -> None:
        super().__init__()
        self._ops = tracer.ops
        self._calls: dict[Op, FunctionCall] = {}

    def call(self, call: FunctionCall, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = len(self._ops)
        result = function(*args, **kwargs)
        added = itertools.islice(reversed(self._ops.values()), len(self._ops) - before)
        self._calls |= {op: call for op in added if op.role is Role.CALL}
        return result

    def assign(self) -> None:
        for op in self._ops.values():
            if op in self._calls:
                op.address = self._calls[op].address
            elif op.function is read_view:
                op.address = self._ops[op.inputs[0]].address


def _trace_call(
    model: torch.nn.Module,
    sample: Inputs,
    number: int,
    module: Callable[[], tuple[str, int]],
    keeps_results: bool,
    addresses: bool,
    joins_subclasses: bool,
    backward: GradientPass | None,
) -> TracedCall:
    entries: list[int] = []

    def place() -> CallPlace:
        path, entry = module()
        entries.append(entry)
        return path, tuple(_users_lines(sys._getframe()))

    before, given = slots_of(model), sample.copy()
    joint = backward and JointTracer(place, before, backward, keeps_results=keeps_results)
    tracer = joint or EagerTracer(place, before, keeps_results=keeps_results)
    inputs = flat_inputs(given)
    for position, value in enumerate(inputs):
        tracer.add_input(value, position)
    addressing = _Addressing(tracer)
    counting = addressing.opened() if addresses else contextlib.nullcontext()
    whole = SubclassCalls(tracer) if joins_subclasses else contextlib.nullcontext()
    step: Any = backward.opened(model, given) if backward else contextlib.nullcontext()
    with plain_attention(), uncompiled(), step as trained, tracer.running(), counting, whole:
        result = model(*given.args, **given.kwargs)
        gradients = joint.run_backward(result, number, trained) if joint else []
    leaves, nesting = pytree.tree_flatten(opened(result))
    for position, value in enumerate(inputs):
        if isinstance(value, Tensor) and tracer.ops[tracer.name_of(value)].role is Role.CALL:
            _add_write(tracer, input_slot(position), value)
    _add_state(tracer, before, slots_of(model))
    for leaf in leaves:
        is_number = isinstance(leaf, Tensor | int | float)
        tracer.add("output", Role.OUTPUT, (leaf if is_number else None,), function=as_output)
    outputs = [as_output(leaf).detach().to("cpu", copy=True) for leaf in leaves]
    if joint and backward:
        joint.add_gradients(trained, gradients)
        outputs += [keep(each.detach().cpu()) for each in backward.shifted(gradients)]
    addressing.assign()
    return TracedCall(tracer, flat_inputs(sample), outputs, nesting, entries)


def _add_state(
    tracer: EagerTracer, before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> None:
    reads = {op.attribute: op for op in tracer.ops.values() if op.role is Role.CONSTANT}
    for path, tensor in after.items():
        if not tracer.knows(tensor):
            continue
        last = tracer.ops[tracer.name_of(tensor)]
        if last.role is Role.CONSTANT and before.get(path) is tensor:
            continue
        if path in reads:
            reads[path].role = Role.STATE_READ
        _add_write(tracer, path, tensor)


def _add_write(tracer: EagerTracer, path: str, tensor: Tensor) -> None:
    writer = tracer.ops[tracer.name_of(tensor)]
    op = tracer.add("write", Role.STATE_WRITE, (Ref(writer.name),), attribute=path)
    op.operator = dataclasses.replace(writer.operator, name=op.name, op="state_write")


def _users_lines(frame: FrameType | None) -> Iterator[SourceLine]:
    while frame is not None and frame.f_code is not _trace_call.__code__:
        if is_users_file(frame.f_code.co_filename):
            yield SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
