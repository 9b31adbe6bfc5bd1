"""Shows the tensors of each eager call to the features, and to the NaN guard."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.training.inspection import inspect
from numgap.training.nan.guard import Guard
from numgap.training.nan.records import ModuleCall
from numgap.training.plan import LayerPlan
from numgap.training.taps import autograd_graph as graph
from numgap.training.taps.autograd_graph import Crossing, GradientEdge
from numgap.training.taps.values import floats_in, floats_in_objects, version_of
from numgap.training.vocabulary import numbered, role_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_LARGE_PARAMETER = 1 << 16


@dataclass(eq=False)
class _GradientSource:
    """A tensor whose gradient from this call is wanted."""

    name: str
    shape: torch.Size
    edges: list[GradientEdge | Tensor]


@dataclass(eq=False)
class _OpenCall:
    plan: LayerPlan
    call: ModuleCall
    is_repeat: bool
    first_node: int
    sources: list[_GradientSource] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)
    """The nodes of its inputs."""
    child_entries: list[Any] = field(default_factory=list)
    child_nodes: set[int] = field(default_factory=set)

    def owns(self, number: int, nodes: range) -> bool:
        return number in nodes and number not in self.child_nodes


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_OpenCall] = []


class EagerTaps:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._stack = _Stack()
        self.compiled_weights: set[LayerPlan] = set()
        """The layers whose last call was a compiled one."""

    @property
    def current_call(self) -> ModuleCall | None:
        return self._stack.frames[-1].call if self._stack.frames else None

    def reset(self) -> None:
        """Forgets the open calls, since an interrupt skips the hooks that would have ended them."""
        self._stack.frames.clear()

    def _is_wanted(self, plan: LayerPlan) -> bool:
        return plan.is_tapped and not plan.run.is_paused and not torch._C._is_tracing()

    @torch.compiler.disable
    def begin(self, plan: LayerPlan, arguments: Arguments) -> None:
        """Runs before the module's other hooks, so that a gradient is seen after they reduce it."""
        if not self._is_wanted(plan):
            return
        frame, inputs = self._new_frame(plan), floats_in(arguments)
        self._stack.frames.append(frame)
        self.compiled_weights.discard(plan)
        frame.entries = [tensor.grad_fn for tensor in inputs]
        if "dgrad" in plan.due:
            for index, tensor in enumerate(inputs):
                name = numbered("dgrad", index)
                frame.sources.append(_GradientSource(name, tensor.shape, graph.edges_of(tensor)))

    @torch.compiler.disable
    def ready(self, plan: LayerPlan, arguments: Arguments, weight: Tensor | None = None) -> None:
        """Runs after them, when the weights are whole. `weight` is the part that this call uses."""
        if not self._is_wanted(plan) or (frame := self._frame_of(plan)) is None:
            return
        weights: Mapping[str, Tensor] = plan.layer.weights() if plan.due else {}
        if "wgrad" in plan.due:
            for name, tensor in (weights if weight is None else {"weight": weight}).items():
                gradient = name.replace("weight", "wgrad", 1)
                frame.sources.append(
                    _GradientSource(gradient, tensor.shape, graph.edges_of(tensor)[:1])
                )
        if frame.is_repeat:
            return
        inputs = floats_in(arguments)
        frame.call.versions = list(map(version_of, inputs))
        for index, tensor in enumerate(inputs):
            self._see(plan, frame.call, numbered("activation", index), tensor)
        if frame.call.parent is None:
            held = floats_in_objects([*arguments[0], *arguments[1].values()])
            for index, tensor in enumerate(held, len(inputs)):
                self.guard.note(frame.call, numbered("activation", index), tensor)
        for name, tensor in weights.items():
            inspect(plan, name, tensor)
        self.guard.note_parameters(frame.call)

    @torch.compiler.disable
    def computed_weight(self, plan: LayerPlan, weight: Tensor) -> None:
        """Takes a parametrization's result."""
        if not graph.is_in_backward():
            inspect(plan, "weight", weight)
        if "wgrad" in plan.due:
            receive = functools.partial(inspect, plan, "wgrad")
            graph.on_gradient(weight, graph.next_node_number(), receive)

    @torch.compiler.disable
    def end(self, plan: LayerPlan, arguments: Arguments, output: Any) -> None:
        frames, outputs = self._stack.frames, floats_in(output)
        if frame := self._frame_of(plan):
            del frames[frames.index(frame) :]
        elif self._is_wanted(plan):
            # The call began in compiled code, and left it at a graph break.
            frame = self._new_frame(plan)
            frame.call.is_compiled = True
        else:
            return
        nodes = range(frame.first_node, graph.next_node_number())
        if frames:
            frames[-1].child_entries += frame.entries
            frames[-1].child_nodes.update(nodes)
        for index, tensor in enumerate(outputs):
            if not frame.is_repeat:
                self._see(plan, frame.call, numbered("output", index), tensor)
            self._tap_gradient(frame, numbered("gradient", index), tensor, nodes)
        if frame.sources:
            self._tap_sources(frame, outputs, nodes)
        if nodes and self.guard.is_on:
            self._guard_own_code(frame, outputs, nodes)
        self.guard.close_call(frame.call, *arguments)

    def _new_frame(self, plan: LayerPlan) -> _OpenCall:
        call = self.guard.open_call(plan.layer, self.current_call)
        return _OpenCall(plan, call, graph.is_in_backward(), graph.next_node_number())

    def _frame_of(self, plan: LayerPlan) -> _OpenCall | None:
        return next((frame for frame in reversed(self._stack.frames) if frame.plan is plan), None)

    def _see(self, plan: LayerPlan, call: ModuleCall, name: str, tensor: Tensor) -> None:
        pending = inspect(plan, name, tensor) if role_of(name) in plan.due else None
        if not plan.run.is_paused:
            self.guard.note(call, name, tensor, pending)

    def _tap_gradient(self, frame: _OpenCall, name: str, tensor: Tensor, nodes: range) -> None:
        if tensor.grad_fn is None:
            return
        # What a child returned has its hook already.
        is_own = frame.owns(tensor.grad_fn._sequence_nr(), nodes)
        if "gradient" in frame.plan.due or (self.guard.is_on and is_own):
            receive = functools.partial(self._see, frame.plan, frame.call, name)
            graph.on_gradient(tensor, frame.first_node, receive)

    def _tap_sources(self, frame: _OpenCall, outputs: Sequence[Tensor], nodes: range) -> None:
        roots = [tensor.grad_fn for tensor in outputs]
        terms = list(graph.crossings(roots, lambda number: number in nodes))
        for source in frame.sources:
            receive = functools.partial(inspect, frame.plan, source.name)
            if own := [term for term in terms if _leads_to(term.edge, source)]:
                graph.on_sum(own, source.shape, receive)
                continue
            for tensor in outputs:
                if tensor.grad_fn and _leads_to((tensor.grad_fn, tensor.output_nr), source):
                    graph.on_gradient(tensor, frame.first_node, receive)

    def _guard_own_code(self, frame: _OpenCall, outputs: Sequence[Tensor], nodes: range) -> None:
        """Scans each gradient that the module's own code, and not a child's, hands on."""
        roots = [*(tensor.grad_fn for tensor in outputs), *frame.child_entries]
        is_half = any(tensor.dtype == torch.float16 for tensor in outputs)
        for term in graph.crossings(roots, lambda number: frame.owns(number, nodes)):
            name = _guarded_name(term, is_half)
            if name == "dgrad" or (name and not frame.call.is_closed):
                graph.on_term(term, functools.partial(self.guard.note, frame.call, name))


def _leads_to(edge: GradientEdge, source: _GradientSource) -> bool:
    return any(
        graph.leaf_of(edge[0]) is end if isinstance(end, Tensor) else edge == end
        for end in source.edges
    )


def _guarded_name(term: Crossing, is_half: bool) -> str | None:
    leaf = graph.leaf_of(term.edge[0])
    if not isinstance(leaf, torch.nn.Parameter):
        return "dgrad"
    # A matrix's gradient is a sum of products of scanned values. Only float16 is likely to
    # overflow there, and scanning it would double the cost.
    return "wgrad" if is_half or leaf.numel() < _LARGE_PARAMETER else None
