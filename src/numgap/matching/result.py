"""Defines what every way of matching returns, and the one way to make a trace of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from numgap.ir.trace import Call, Kernel, Trace

if TYPE_CHECKING:
    from torch import Tensor

P = TypeVar("P")
"""How the other side names one of its tensors: a graph node, a value's name, a probe."""


class RawCall(NamedTuple, Generic[P]):
    """One call's outputs, and its inner tensors as the other side names and stores them."""

    outputs: list[Any]
    tensors: Mapping[P, Tensor]

    @staticmethod
    def split(values: list[Any], probes: Sequence[P]) -> RawCall[P]:
        """Separate a probed program's results, which end with the probes' tensors."""
        count = len(values) - len(probes)
        return RawCall(values[:count], dict(zip(probes, values[count:], strict=True)))


@dataclass
class Matching(Generic[P]):
    """Says where another run shows the reference operators' results. Keys are operator names.

    The fields other than `probes` mean what they do in a `Trace`.
    """

    probes: dict[str, P] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    range_dims: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)

    def trace(
        self, calls: Iterable[RawCall[P]], decode: Callable[[P, Tensor], Tensor] | None = None
    ) -> Trace:
        """Rename each call's tensors, and put them in the tensor store.

        `decode` converts a raw tensor to the reference's layout. A probe that a call lacks is
        left out.
        """
        from numgap.ir.store import keep

        trace = Trace([], kernels=dict(self.kernels), range_dims=self.range_dims)
        trace.notes, trace.unmatched = list(self.notes), list(self.unmatched)
        for outputs, raw in calls:
            tensors = {
                name: keep(decode(probe, raw[probe]) if decode else raw[probe])
                for name, probe in self.probes.items()
                if probe in raw
            }
            trace.calls.append(Call(keep(outputs), tensors))
        return trace


def chain_label(names: Sequence[str], noun: str = "kernels") -> str:
    """Name a kernel that consists of these steps."""
    distinct = list(dict.fromkeys(names))
    return " + ".join(distinct) if len(distinct) <= 3 else f"(a chain of {len(names)} {noun})"
