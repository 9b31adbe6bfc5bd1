"""Shows the gradients of a Dynamo graph's nodes, from inside its compiled backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from numgap.ir.store import keep

Receiver = Callable[[str, Tensor], None]
"""Takes a node's name and its gradient."""

_receivers: list[Callable[[int, Tensor], None]] = []
"""That of the graph whose backward pass is running."""


@torch.library.custom_op("numgap::shown_copy", mutates_args=())
def _shown_copy(tensor: Tensor, index: int | None) -> Tensor:
    for receive in _receivers:
        if index is not None:
            receive(index, keep(tensor.cpu(), copy=True))
    return tensor.clone()


_shown_copy.register_fake(lambda tensor, index: torch.empty_like(tensor))


def detached_copy(tensor: Tensor) -> Tensor:
    """Inductor would drop a plain clone, and then detach the tensor itself."""
    return _shown_copy(tensor.detach(), None)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, index: int) -> Tensor:
        context.index = index
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _shown_copy(gradient, context.index), None


def _tap(tensor: Tensor, index: int) -> Tensor:
    return _Tap.apply(tensor, index)


class GradientTaps:
    def __init__(self, module: GraphModule, nodes: Sequence[Node]) -> None:
        """Puts a tap between each of the nodes and its readers."""
        self._names = [node.name for node in nodes]
        for index, node in enumerate(nodes):
            with module.graph.inserting_after(node):
                tap = module.graph.call_function(_tap, (node, index))
            node.replace_all_uses_with(tap, functools.partial(_is_other, tap))
        if nodes:
            module.recompile()

    def send_to(self, receive: Receiver, outputs: Sequence[Any]) -> None:
        """One call's gradients go to `receive`. A graph may be called often before they come."""
        nodes = {getattr(output, "grad_fn", None) for output in outputs} if self._names else ()

        def select(_: object) -> None:
            _receivers[:] = [lambda index, gradient: receive(self._names[index], gradient)]

        for node in filter(None, nodes):
            node.register_prehook(select)
            node.register_hook(lambda *_: _receivers.clear())


def _is_other(one: Node, other: Node) -> bool:
    return one is not other
