"""A program as its file has it: kernels and XNNPACK nodes, and the tensors between them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from numgap.formats.executorch.xnnpack_blob import XnnConstant
from numgap.targets.executorch.probing.instrument import Probe

PORTABLE, XNNPACK = "ExecuTorch", "XNNPACK"
COMPUTED = object()
"""An argument that is known only while the program runs."""

RESHAPES = {
    *("alias_copy", "clone", "_clone_dim_order", "copy", "copy_", "et_view", "expand_copy"),
    *("squeeze_copy", "unsqueeze_copy", "view_copy", "Copy", "StaticReshape"),
}
_MOVES = {*RESHAPES, "permute_copy", "_to_copy", "_to_dim_order_copy", "Convert", "StaticTranspose"}


@dataclass(eq=False)
class PteSlot:
    """One tensor."""

    dtype: str
    shape: tuple[int, ...]
    """Upper bounds where shapes are dynamic."""
    step: PteStep | None = None
    users: list[PteStep] = field(default_factory=list)
    probe: Probe | None = None
    qparams: tuple[float, int] | None = None
    """The scale and zero point of a statically quantized tensor, as codes or as floats again."""
    range_dims: int | None = None
    content: Any = None
    """For a stored tensor, the place of its bytes, or XNNPACK's `XnnConstant`."""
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
    def top(self) -> PteSlot:
        """The tensor that it is a reshaped, reordered or rounded copy of, or itself."""
        slot = self
        while slot.step and slot.step.only_moves and slot.step.inputs:
            slot = slot.step.inputs[0]
        return slot

    def below(self, passes: Callable[[PteStep], bool] = lambda step: True) -> Iterator[PteSlot]:
        """All that is computed from it, nearest first."""
        seen, pending = set(), deque([self])
        while pending:
            for step in pending.popleft().users:
                if step not in seen and passes(step):
                    seen.add(step)
                    pending += step.outputs
                    yield from step.outputs


@dataclass(eq=False)
class PteStep:
    runtime: str
    """`PORTABLE`, `XNNPACK`, or the name of a closed delegate."""
    name: str
    instruction: int
    inputs: list[PteSlot]
    arguments: Any = ()
    """A kernel's in order, and an XNNPACK node's by name."""
    bounds: tuple[float, float] | None = None
    is_inserted: bool = False
    """The back end added it."""
    outputs: list[PteSlot] = field(default_factory=list)

    @property
    def is_closed(self) -> bool:
        return self.runtime not in (PORTABLE, XNNPACK)

    @property
    def only_moves(self) -> bool:
        return self.name in _MOVES or self.name.startswith(("quantize_", "dequantize_"))

    @property
    def label(self) -> str:
        return f"{self.runtime} {self.name}"


@dataclass(eq=False)
class PteBuffer:
    """Memory that a call reads before it writes it."""

    read: PteSlot
    written: PteSlot
    """The same probe as `read`, after the last instruction."""


@dataclass
class PteListing:
    slots: list[PteSlot] = field(default_factory=list)
    """In execution order."""
    inputs: list[PteSlot | None] = field(default_factory=list)
    outputs: list[PteSlot | None] = field(default_factory=list)
    buffers: list[PteBuffer] = field(default_factory=list)

    @property
    def has_closed_steps(self) -> bool:
        return any(slot.step and slot.step.is_closed for slot in self.slots)

    @property
    def keys(self) -> set[str]:
        """Of the named data that its stored tensors are in."""
        places = [slot.content for slot in self.slots]
        places += [p for c in places if isinstance(c, XnnConstant) for p in (c.elements, c.scales)]
        return {place for place in places if isinstance(place, str)}
