"""Which nodes of a lowered program a delegate took, and why it left the others."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, field
from typing import Literal

from numgap.errors import InputError
from numgap.results.base import Displayed, Document
from numgap.results.source.provenance import SourceLine

FORMAT = 1

Refusal = Literal[
    "operator", "dtype", "constraint", "neighbour", "branch", "configuration", "runtime", "unknown"
]

_BOOKKEEPING = re.compile(
    r"(aten|executorch_prim)\.(sym_|_assert|_local_scalar_dense|_functional_assert).*"
    r"|executorch_prim\.(?!et_view).*|getitem|alloc|free"
)


def is_bookkeeping(op: str, *, returns_tensor: bool = True) -> bool:
    """Returns whether the operator picks from a tuple, reserves memory, or computes or checks a
    size.
    """
    return not returns_tensor or bool(_BOOKKEEPING.fullmatch(op))


@dataclass
class DelegationNode:
    name: str
    op: str
    delegated: bool | None
    """None where the file does not tell."""
    inputs: list[str]
    result: str
    """Its type and shape."""
    method: str = "forward"
    module: str = ""
    lowered_from: list[str] = field(default_factory=list)
    """Other operators that it was, or was a part of, at earlier stages."""
    lines: list[SourceLine] = field(default_factory=list)
    reason: str | None = None
    cause: Refusal | None = None
    partition: int | None = None
    inside: str | None = None
    """The name of the `cond` or `map` that holds it."""
    instruction: int | None = None
    time_ms: float | None = None


@dataclass
class Partition:
    backend: str
    method: str = "forward"
    instruction: int | None = None
    is_open: bool = True
    """Its nodes are known."""
    nodes: int = 0
    inputs: list[str] = field(default_factory=list)
    """The nodes outside it that it reads. A closed partition is read as `partition N`."""
    time_ms: float | None = None


@dataclass
class Lowered:
    """What a program holds, before anything is counted. Nodes are in execution order."""

    nodes: list[DelegationNode] = field(default_factory=list)
    partitions: list[Partition] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_jumps: bool = False
    """It has branches whose nodes are not marked."""
    quantized: list[int] = field(default_factory=list)
    """The partitions of a `.pte` that hold quantized tensors, whose nodes do not show that."""
    origins: list[str | None] = field(default_factory=list)
    """For each node, the operator of the exported graph that it is a part of, if that is known."""


@dataclass
class OperatorCount:
    op: str
    delegated: int
    left_out: int
    time_ms: float | None
    """The time of the nodes that are left out."""


@dataclass
class Reason:
    op: str
    reason: str
    nodes: int


@dataclass
class LeftOutLine:
    source: SourceLine | None
    modules: list[str]
    nodes: int
    time_ms: float | None
    splits: int
    """At how many places its nodes stand between two partitions."""
    reasons: list[Reason]


@dataclass
class Delegation(Document, Displayed):
    format: int
    model: str
    target: str | None
    coverage: float | None
    """The part of the nodes that is delegated. None if some are not known."""
    delegated: int
    left_out: int
    time_ms: float | None
    left_out_ms: float | None
    lines: list[LeftOutLine]
    operators: list[OperatorCount]
    partitions: list[Partition]
    nodes: list[DelegationNode]
    notes: list[str]

    def __repr__(self) -> str:
        return (
            f"<Delegation: {self.delegated} nodes in {len(self.partitions)} partitions, "
            f"{self.left_out} left out>"
        )

    def unmet(self, *require: str | float) -> list[str]:
        """Returns why each requirement fails.

        One is a coverage such as `"90%"`, or an operator's name.
        """
        return [text for item in require if (text := self._unmet(read_requirement(item)))]

    def passes(self, *require: str | float) -> bool:
        return not self.unmet(*require)

    def _unmet(self, requirement: str | float) -> str | None:
        if self.coverage is None:
            raise InputError(
                f"{self.model} does not tell where all of its nodes run, so no requirement can be "
                "checked. Give the model, or the lowered program in Python."
            )
        if not isinstance(requirement, str):
            is_met = self.coverage >= requirement - 1e-12
            short = f"{self.delegated} of {len(self.nodes)} nodes are delegated"
            return None if is_met else f"{short}, and {100 * requirement:g}% are required."
        # An operator that is refused may be decomposed, and then no node has its name.
        named = [
            node
            for node in self.nodes
            if any(
                requirement in (op, op.rpartition(".")[2]) for op in (node.op, *node.lowered_from)
            )
        ]
        if not named:
            ops = [count.op for count in self.operators]
            close = difflib.get_close_matches(requirement, ops, 1, 0.7)
            advice = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(ops))}."
            raise InputError(f"The lowered program has no operator {requirement!r}. {advice}")
        left = sum(not node.delegated for node in named)
        return f"{requirement} is required, and {left} of its nodes are left out." if left else None


def methods_of(nodes: list[DelegationNode], partitions: list[Partition]) -> list[str]:
    return list(dict.fromkeys([*(n.method for n in nodes), *(p.method for p in partitions)]))


def read_requirement(item: str | float) -> str | float:
    """Returns an operator's name, or a coverage from 0 to 1. A number above 1 is a percentage."""
    text = str(item).strip()
    if re.fullmatch(r"[A-Za-z_][\w.]*", text) and text.lower() not in ("nan", "inf"):
        return text
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = -1
    if not 0 <= number <= 100:
        raise InputError(
            f"Cannot require {text!r}. Give a coverage such as 90%, or an operator such as "
            "aten.linear."
        )
    return number / 100 if text.endswith("%") or number > 1 else number
