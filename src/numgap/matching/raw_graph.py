"""Another runtime's program as a graph of its own nodes and tensors, for matching by value."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class RawTensor:
    """One tensor of the program. Variables call it a slot, to tell it from its values."""

    dtype: str
    shape: tuple[int, ...]
    """Upper bounds where shapes are dynamic."""
    producer: RawNode | None = None
    users: list[RawNode] = field(default_factory=list)
    probe: Any = None
    """What the runtime needs to show it, or None if it cannot."""
    other_layout: tuple[Any, tuple[int, ...]] | None = None
    """If its layout is in doubt: the other probe, and the permutation that leads to its result."""
    qparams: tuple[float, int] | None = None
    """The scale and zero point of a statically quantized tensor, as integers or as floats again."""
    range_dims: int | None = None
    content: Any = None
    """For a stored tensor, the runtime's own reference to its bytes."""
    dim_order: tuple[int, ...] = ()
    is_fed: bool = False
    """It depends on an input."""
    is_kept: bool = False
    """It depends on what an earlier call left."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def varies(self) -> bool:
        return self.is_fed or self.is_kept

    @property
    def original(self) -> RawTensor:
        """The tensor that it is a reshaped, reordered or quantized copy of, or itself."""
        slot = self
        while slot.producer and slot.producer.only_moves and slot.producer.inputs:
            slot = slot.producer.inputs[0]
        return slot

    def below(self, passes: Callable[[RawNode], bool] = lambda node: True) -> Iterator[RawTensor]:
        """Yield all that is computed from it, nearest first."""
        seen, pending = set(), deque([self])
        while pending:
            for node in pending.popleft().users:
                if node not in seen and passes(node):
                    seen.add(node)
                    pending += node.outputs
                    yield from node.outputs


@dataclass(eq=False)
class RawNode:
    runtime: str
    name: str
    instruction: int
    inputs: list[RawTensor]
    arguments: Any = ()
    """Its arguments, in the runtime's own form."""
    bounds: tuple[float, float] | None = None
    """The range to which it clamps its result."""
    is_inserted: bool = False
    """The back end added it."""
    is_closed: bool = False
    """It stands for a delegate whose inside is unknown."""
    only_moves: bool = False
    """It changes only a tensor's shape, layout or number format."""
    has_weights: bool = False
    can_fuse: bool = False
    """It may take in a batch norm or a clamp."""
    precision: str | None = None
    outputs: list[RawTensor] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.runtime} {self.name}"


@dataclass(eq=False)
class RawBuffer:
    """Memory that a call reads before it writes it."""

    read: RawTensor
    written: RawTensor
    """The same memory, after the last instruction."""


@dataclass
class RawGraph:
    slots: list[RawTensor] = field(default_factory=list)
    """In execution order."""
    inputs: list[RawTensor | None] = field(default_factory=list)
    outputs: list[RawTensor | None] = field(default_factory=list)
    buffers: list[RawBuffer] = field(default_factory=list)

    @property
    def has_closed_nodes(self) -> bool:
        return any(slot.producer and slot.producer.is_closed for slot in self.slots)


def nodes_to(end: RawTensor, known: Container[RawTensor]) -> tuple[list[RawNode], list[RawTensor]]:
    """Return the nodes from known tensors to this one, and the tensors that they start from."""
    nodes: dict[RawNode, None] = {}
    sources: dict[RawTensor, None] = {}
    pending = [end]
    while pending:
        slot = pending.pop()
        if slot.producer is None or slot in known:
            sources[slot] = None
        elif slot.producer not in nodes:
            nodes[slot.producer] = None
            pending += slot.producer.inputs
    return list(nodes)[::-1], list(sources)
