"""Hooks on autograd's own nodes. Unlike an inserted node, they cannot change a gradient's bits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

AutogradNode = Any
GradientEdge = tuple[AutogradNode, int]
"""The node that receives a tensor's gradient, and at which input."""

MOVERS = frozenset(
    f"{name}Backward0"
    for name in (
        *("Alias", "Clone", "Embedding", "NllLoss", "Permute", "ReshapeAlias", "Select", "Slice"),
        *("Split", "SplitWithSizes", "Squeeze", "T", "Transpose", "Unbind", "UnsafeView"),
        *("Unsqueeze", "View"),
    )
)
"""The nodes that have one input, and only move its gradient's elements about."""


class Crossing(NamedTuple):
    """One term of a gradient, where it leaves a stretch of the graph."""

    node: AutogradNode
    result: int
    edge: GradientEdge


class GradientSource(NamedTuple):
    """A tensor whose gradient from one stretch of the graph is wanted."""

    shape: torch.Size
    edges: list[GradientEdge | Tensor]
    receive: Callable[[Tensor], object]

    def is_at(self, edge: GradientEdge) -> bool:
        return any(
            leaf_of(edge[0]) is end if isinstance(end, Tensor) else edge == end
            for end in self.edges
        )


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def is_in_backward() -> bool:
    """Returns whether a backward pass runs.

    A forward pass in it is activation checkpointing's second.
    """
    return torch._C._current_graph_task_id() != -1


def crossings(
    roots: Iterable[AutogradNode], is_inside: Callable[[int], bool]
) -> Iterator[Crossing]:
    """Follows the nodes whose numbers are inside, from the roots to each edge that leads out."""
    waiting = [node for node in set(roots) if node is not None and is_inside(node._sequence_nr())]
    visited = set(waiting)
    while waiting:
        node = waiting.pop()
        for result, edge in enumerate(node.next_functions):
            source = edge[0]
            if source is None or source in visited:
                continue
            if is_inside(source._sequence_nr()) and leaf_of(source) is None:
                visited.add(source)
                waiting.append(source)
            else:
                yield Crossing(node, result, edge)


def edges_of(tensor: Tensor) -> list[GradientEdge | Tensor]:
    """Returns where its gradient goes. A leaf stands for itself."""
    if not tensor.requires_grad:
        return []
    forms = [tensor] if (base := _whole_base(tensor)) is None else [tensor, base]
    return [form if form.grad_fn is None else (form.grad_fn, form.output_nr) for form in forms]


def leaf_of(node: AutogradNode) -> Tensor | None:
    """Looks through the cast of a float32 leaf, which autocast keeps for all calls that use it."""
    if type(node).__name__ != "ToCopyBackward0":
        return getattr(node, "variable", None)
    leaf = getattr(node.next_functions[0][0], "variable", None)
    return leaf if leaf is not None and leaf.dtype == torch.float32 else None


def on_gradient(tensor: Tensor, first_node: int, receive: Callable[[Tensor], object]) -> None:
    """Hands `receive` the whole gradient of a tensor that was computed since `first_node`."""
    base = _whole_base(tensor)
    # Changing a view in place takes its own node out of the graph, but not that of its base.
    if base is None or base.grad_fn is None or base.grad_fn._sequence_nr() < first_node:
        base = tensor
    if base.grad_fn is None:
        return
    index, shape = base.output_nr, tensor.shape

    def hook(gradients: Sequence[Tensor | None]) -> None:
        if (gradient := gradients[index]) is not None:
            receive(gradient if base_is_self else gradient.reshape(shape))

    base_is_self = base is tensor
    base.grad_fn.register_prehook(hook)


def on_term(crossing: Crossing, receive: Callable[[Tensor], object]) -> None:
    result = crossing.result

    def hook(gradients: Sequence[Tensor | None], _: object) -> None:
        if (gradient := gradients[result]) is not None:
            receive(gradient)

    crossing.node.register_hook(hook)


def on_sum(
    terms: Sequence[Crossing], shape: torch.Size, receive: Callable[[Tensor], object]
) -> None:
    total = _Sum(len(terms), shape, receive)
    for term in terms:
        on_term(term, total.add)


def on_sources(sources: Sequence[GradientSource], outputs: Sequence[Tensor], nodes: range) -> None:
    """Hands each source the part of its gradient that comes from the outputs, through `nodes`."""
    roots = [tensor.grad_fn for tensor in outputs]
    terms = list(crossings(roots, lambda number: number in nodes)) if sources else []
    for source in sources:
        if own := [term for term in terms if source.is_at(term.edge)]:
            on_sum(own, source.shape, source.receive)
            continue
        for tensor in outputs:
            if tensor.grad_fn and source.is_at((tensor.grad_fn, tensor.output_nr)):
                on_gradient(tensor, nodes.start, source.receive)


class _Sum:
    def __init__(self, count: int, shape: torch.Size, receive: Callable[[Tensor], object]) -> None:
        self._count, self._shape, self._receive = count, shape, receive
        self._total: Tensor | None = None
        self._arrived = 0

    def add(self, term: Tensor) -> None:
        term = term.detach() if term.requires_grad else term
        term = term if term.shape == self._shape else term.reshape(self._shape)
        self._total = term if self._total is None else self._total + term
        self._arrived += 1
        if self._arrived == self._count:
            self._flush()
        elif self._arrived == 1:
            # A term of an output that the loss does not use never comes.
            torch.autograd.Variable._execution_engine.queue_callback(self._flush)

    def _flush(self) -> None:
        total, self._total, self._arrived = self._total, None, 0
        if total is not None:
            self._receive(total)


def _whole_base(tensor: Tensor) -> Tensor | None:
    """Returns the tensor of which this one is only a reshaped view."""
    base = tensor._base
    is_whole = base is not None and base.numel() == tensor.numel() and base.dtype == tensor.dtype
    return (
        base
        if base is not None and is_whole and base.is_contiguous() and tensor.is_contiguous()
        else None
    )
