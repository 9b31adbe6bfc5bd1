"""Shows the tensors of each eager call to the features, and to the NaN guard."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numgap.results.training.rows import role_of
from numgap.training.inspection import inspect
from numgap.training.nan.guard import Guard
from numgap.training.nan.node_places import NodeSpan
from numgap.training.nan.records import ModuleCall
from numgap.training.plan import LayerPlan
from numgap.training.taps import autograd_graph as graph
from numgap.training.taps.autograd_graph import GradientSource
from numgap.training.taps.values import floats_in, floats_in_objects, has_dummy_gradient, version_of
from numgap.training.vocabulary import numbered

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class _OpenCall:
    plan: LayerPlan
    call: ModuleCall
    is_repeat: bool
    first_node: int
    sources: list[GradientSource] = field(default_factory=list)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_OpenCall] = []
        self.inner_starts: dict[LayerPlan, int] = {}


class EagerTaps:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self._stack = _Stack()
        self.compiled_weights: set[LayerPlan] = set()
        """The layers whose last call was a compiled one."""
        self.before_next_pass: Callable[[], None] | None = None
        """Called when the next forward pass of training reaches a hook."""
        self.on_outermost_call: Callable[[LayerPlan, Arguments], None] = lambda *_: None
        self.on_outermost_result: Callable[[Any], None] = lambda _: None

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
        if not self._stack.frames and not graph.is_in_backward():
            self.on_outermost_call(plan, arguments)
        frame = self._new_frame(plan)
        self._stack.frames.append(frame)
        self.compiled_weights.discard(plan)
        if "dgrad" in plan.due:
            for index, tensor in enumerate(floats_in(arguments)):
                receive = functools.partial(inspect, plan, numbered("dgrad", index))
                frame.sources.append(GradientSource(tensor.shape, graph.edges_of(tensor), receive))

    @torch.compiler.disable
    def ready(self, plan: LayerPlan, arguments: Arguments, weight: Tensor | None = None) -> None:
        """Runs after them, when the weights are whole. `weight` is the part that this call uses."""
        if not self._is_wanted(plan) or (frame := self._frame_of(plan)) is None:
            return
        weights: Mapping[str, Tensor] = plan.layer.weights() if plan.due else {}
        if "wgrad" in plan.due:
            for name, tensor in (weights if weight is None else {"weight": weight}).items():
                receive = functools.partial(inspect, plan, name.replace("weight", "wgrad", 1))
                edges = [] if has_dummy_gradient(tensor) else graph.edges_of(tensor)[:1]
                frame.sources.append(GradientSource(tensor.shape, edges, receive))
        if frame.is_repeat:
            return
        inputs = floats_in(arguments)
        frame.call.versions = list(map(version_of, inputs))
        for index, tensor in enumerate(inputs):
            self._see(plan, frame.call, numbered("activation", index), tensor, not _may_wrap(plan))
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
        is_shown = bool(plan.due) and not plan.is_seen_inside
        if is_shown and _may_wrap(plan) and not frame.is_repeat:
            for index, tensor in enumerate(floats_in(arguments)):
                inspect(plan, numbered("activation", index), tensor)
        for index, tensor in enumerate(outputs):
            if not frame.is_repeat:
                self._see(plan, frame.call, numbered("output", index), tensor, is_shown)
            if is_shown and "gradient" in plan.due:
                receive = functools.partial(inspect, plan, numbered("gradient", index))
                graph.on_gradient(tensor, frame.first_node, receive)
        if is_shown:
            graph.on_sources(frame.sources, outputs, nodes)
            if "wgrad" in plan.due and has_dummy_gradient(plan.layer.weight()):
                _compute_wgrad(plan, floats_in(arguments), outputs, frame.first_node)
        if self.guard.is_on:
            call = frame.call
            call.end_node = nodes.stop
            self.guard.places.note_call(NodeSpan(nodes, plan.layer, call.site, call.is_closed))
        self.guard.close_call(frame.call, *arguments)
        if not frames and not frame.is_repeat:
            self.on_outermost_result(output)

    @torch.compiler.disable
    def begin_inner(self, plan: LayerPlan) -> None:
        self._stack.inner_starts[plan] = graph.next_node_number()

    @torch.compiler.disable
    def end_inner(self, plan: LayerPlan, output: Any) -> None:
        """Of a module in a closed block, it only notes the nodes, and a linear layer's result."""
        start = self._stack.inner_starts.pop(plan, None)
        if start is None or plan.run.is_paused or torch._C._is_tracing():
            return
        self.guard.places.note_call(NodeSpan(range(start, graph.next_node_number()), plan.layer))
        if plan.layer.has_gemms and not graph.is_in_backward():
            self.guard.note_inner(plan.layer, output)

    def _new_frame(self, plan: LayerPlan) -> _OpenCall:
        call = self.guard.open_call(plan.layer, self.current_call)
        return _OpenCall(plan, call, graph.is_in_backward(), graph.next_node_number())

    def _frame_of(self, plan: LayerPlan) -> _OpenCall | None:
        return next((frame for frame in reversed(self._stack.frames) if frame.plan is plan), None)

    def _see(
        self, plan: LayerPlan, call: ModuleCall, name: str, tensor: Tensor, is_shown: bool
    ) -> None:
        pending = inspect(plan, name, tensor) if is_shown and role_of(name) in plan.due else None
        if not plan.run.is_paused:
            self.guard.note(call, name, tensor, pending)


def _may_wrap(plan: LayerPlan) -> bool:
    """Returns whether the layer may do more than its product. Only the call's end tells."""
    return bool(plan.due) and plan.may_wrap_product


def _compute_wgrad(
    plan: LayerPlan, inputs: Sequence[Tensor], outputs: Sequence[Tensor], first_node: int
) -> None:
    """For a layer that adds its `wgrad` to a buffer, and hands autograd a dummy."""
    x = inputs[0].detach() if inputs and outputs else None
    if x is None or x.shape[:-1] != outputs[0].shape[:-1]:
        plan.run.warn(f"The wgrad of {plan.layer.name!r} is fused into main_grad, and is not seen.")
        return

    def receive(gradient: Tensor) -> None:
        dy, rows = (t.detach().reshape(-1, t.shape[-1]).float() for t in (gradient, x))
        with torch.autocast(x.device.type, enabled=False):
            inspect(plan, "wgrad", dy.T @ rows)

    graph.on_gradient(outputs[0], first_node, receive)
