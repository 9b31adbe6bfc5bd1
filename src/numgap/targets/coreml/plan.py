"""Where each of the reference graph's tensors can be read. A build stores this."""

from __future__ import annotations

from dataclasses import dataclass, field

from numgap.ir.trace import Kernel


@dataclass
class MilProbePlan:
    """Each inner map has the reference graph's names for keys."""

    variables: dict[int, dict[str, str]] = field(default_factory=dict)
    """By delegate: variables of its MIL program."""
    results: dict[int, dict[str, int]] = field(default_factory=dict)
    """By instruction: places among its results."""
    buffers: dict[str, int] = field(default_factory=dict)
    """The method's values that hold state outside the delegates, read before each call."""
    kernels: dict[str, Kernel] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class Plans:
    shipped: MilProbePlan
    converted: MilProbePlan | None = None
    """For the converter's float32 copies, if every partition in float16 has one."""
    quantizes_unseen: bool = False
