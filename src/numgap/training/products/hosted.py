"""Taps the products that a module runs on its own weights, such as experts' and a router's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from numgap.training.inspection import inspect
from numgap.training.plan import LayerPlan
from numgap.training.products import engine_layers
from numgap.training.products.forms import MatrixProduct, product_in
from numgap.training.products.interception import Forward, simulate, warn_of_own_backward
from numgap.training.products.simulator import Simulator, linear
from numgap.training.taps import autograd_graph as graph
from numgap.training.taps.values import floats_in

_Experts = dict[int | None, Simulator]
"""The layers of one parameter, by their places in it."""


class _Weight(NamedTuple):
    """A tensor that was made from a parameter, such as its cast or one expert's matrix."""

    tensor: Tensor
    parameter: Tensor
    layers: _Experts
    expert: int | None = None


class HostedForward(Forward):
    def __init__(self, host: torch.nn.Module, plans: Sequence[LayerPlan]) -> None:
        super().__init__(host)
        self._plans, self._simulators = plans, [Simulator(plan) for plan in plans]
        # Dynamo can trace the search for one weight, but not that among several.
        is_single = plans[0].layer.host is None and plans[0].is_simulated
        self._traced = self._simulators[0] if is_single else None
        self._twin = engine_layers.twin_of(host)
        for plan in plans:
            plan.is_seen_inside = self._twin is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self._traced is None:
                return self.original(*args, **kwargs)
            return simulate(self._traced, self.original, args, kwargs)
        is_due = not self._plans[0].run.is_paused and any(plan.due for plan in self._plans)
        if not is_due and not any(plan.is_simulated for plan in self._plans):
            return self.original(*args, **kwargs)
        start = graph.next_node_number()
        with _Products(self._simulators, may_simulate=True) as mode:
            output = self.original(*args, **kwargs)
        if is_due and self._twin and not mode.has_observed:
            self._plans[0].run.shielded(self._run_twin)(self._twin, args, kwargs, output, start)
        return output

    def _run_twin(
        self, twin: Callable[..., Any], args: Any, kwargs: Any, output: Any, start: int
    ) -> None:
        """The layer's kernels show nothing, so its products are computed once more beside it."""
        real = floats_in(output)[0]
        # Activation checkpointing must not count the twin's saved tensors as the layer's.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with unhooked, _Products(self._simulators, may_simulate=False):
            result, leaves = twin(*args, **kwargs)
        if result.requires_grad and real.grad_fn is not None:
            backward = functools.partial(torch.autograd.grad, result, leaves, retain_graph=True)
            graph.on_gradient(real, start, lambda gradient: backward(gradient.to(result.dtype)))


class _Products(TorchFunctionMode):
    def __init__(self, simulators: Sequence[Simulator], *, may_simulate: bool) -> None:
        super().__init__()
        self._may_simulate, self._has_gradients = may_simulate, torch.is_grad_enabled()
        self.has_observed = False
        self._weights: dict[int, _Weight] = {}
        for simulator in simulators:
            layer = simulator.plan.layer
            if (weight := layer.weight()) is not None:
                known = self._weights.setdefault(id(weight), _Weight(weight, weight, {}))
                known.layers[layer.expert] = simulator

    def __torch_function__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        product = product_in(func, args, kwargs, lambda tensor: id(tensor) in self._weights)
        if product is not None and (parts := self._parts(product)):
            return self._run(product, parts, lambda: func(*args, **kwargs))
        result = func(*args, **kwargs)
        if args and (source := self._weights.get(id(args[0]))):
            for tensor in floats_in(result, 1):
                self._follow(source, tensor)
        return result

    def _follow(self, source: _Weight, tensor: Tensor) -> None:
        if tensor.dim() < 2 or id(tensor) in self._weights:
            return
        whole, parent = source.parameter, source.tensor
        is_view = tensor._base is not None and tensor._base is _base_of(parent)
        is_one_matrix = None in source.layers or source.expert is not None
        if tensor.numel() == parent.numel() or (is_view and is_one_matrix):
            self._weights[id(tensor)] = source._replace(tensor=tensor)
        elif is_view and tensor.numel() * len(whole) <= whole.numel() and len(parent) == len(whole):
            expert = (tensor.storage_offset() - parent.storage_offset()) // parent.stride(0)
            self._weights[id(tensor)] = source._replace(tensor=tensor, expert=int(expert))

    def _parts(self, product: MatrixProduct) -> list[tuple[Simulator, int | None, slice]]:
        """Returns the layers of the product that this watcher has, with their places in it."""
        known = self._weights[id(product.weight)]
        if product.weight.dim() == 2:
            own = known.layers.get(known.expert)
            return [(own, None, slice(None))] if own else []
        if None in known.layers or len(product.weight) != len(known.parameter):
            return []
        parts = product.parts().items()
        return [
            (known.layers[expert], expert, rows) for expert, rows in parts if expert in known.layers
        ]

    def _run(
        self,
        product: MatrixProduct,
        parts: list[tuple[Simulator, int | None, slice]],
        original: Callable[[], Tensor],
    ) -> Tensor:
        start = graph.next_node_number()
        needed = {e: s for s, e, _ in parts if self._may_simulate and s.is_needed()}
        y = _simulated(product, needed) if needed else original()
        # Inside an autograd.Function there are no nodes to hook.
        if self._has_gradients and not torch.is_grad_enabled():
            for simulator in needed.values():
                warn_of_own_backward(simulator.plan)
            if parts[0][0].plan.layer.host is None or parts[0][0].plan.is_seen_inside:
                return y
        self.has_observed = True
        due = [(simulator.plan, *place) for simulator, *place in parts]
        _observe(product, due, y, range(start, graph.next_node_number()))
        return y


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _simulated(product: MatrixProduct, simulators: dict[int | None, Simulator]) -> Tensor:
    # Selecting each expert by itself would make a whole gradient for each.
    weights = product.weight.unbind() if product.weight.dim() == 3 else product.weight
    results = []
    for expert, rows in product.parts().items():
        x = product.of_data(product.x, product.x_axes, expert, rows)
        operands = x, product.of_weight(weights, expert), product.bias
        simulator = simulators.get(expert)
        results.append(simulator.run(linear, *operands) if simulator else F.linear(*operands))
    return product.assembled(results)


def _observe(product: MatrixProduct, parts: Sequence[Any], y: Tensor, nodes: range) -> None:
    def show(role: str, tensor: Tensor) -> None:
        for plan, expert, rows in (part for part in parts if role in part[0].due):
            whole = tensor.detach()
            if role in ("weight", "wgrad"):
                inspect(plan, role, product.of_weight(whole, expert))
            else:
                axes = product.x_axes if role in ("activation", "dgrad") else product.y_axes
                inspect(plan, role, product.of_data(whole, axes, expert, rows))

    roles = {role for plan, *_ in parts for role in plan.due}
    for plan, *_ in parts:
        plan.is_seen_inside = True
    if not graph.is_in_backward():
        for role, tensor in (("activation", product.x), ("weight", product.weight), ("output", y)):
            show(role, tensor)
    sources = [
        graph.GradientSource(
            tensor.shape, graph.edges_of(tensor)[:count], functools.partial(show, role)
        )
        for role, tensor, count in (("dgrad", product.x, 2), ("wgrad", product.weight, 1))
        if role in roles
    ]
    # The hooks must not keep the operands alive.
    product = product.without_operands()
    if "gradient" in roles:
        graph.on_gradient(y, nodes.start, functools.partial(show, "gradient"))
    graph.on_sources(sources, [y], nodes)
