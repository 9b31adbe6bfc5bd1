"""Says where each of the reference graph's tensors can be read. A build stores this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from numgap.matching.result import Matching


@dataclass(frozen=True)
class MilProbe:
    """A variable of a delegate, a result of an instruction, or a buffer before each call."""

    kind: Literal["variable", "result", "buffer"]
    owner: int
    """The index of the delegate, of the instruction, or of the value that holds the buffer."""
    variable: str = ""
    position: int = 0
    """Its position among the instruction's results."""


MilProbePlan = Matching[MilProbe]


@dataclass
class Plans:
    shipped: MilProbePlan
    converted: MilProbePlan | None = None
    """The plan for the converter's float32 copies, if every partition in float16 has one."""
    quantizes_unseen: bool = False
    notes: tuple[str, ...] = ()
