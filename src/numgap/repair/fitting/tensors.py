"""The activations that a model rounds, and the sets of them that share one fixed range."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numgap.analysis.sources import qdq_sources
from numgap.ir import traits
from numgap.ir.graph import Op, Ref, ReferenceGraph, Role
from numgap.numerics.qparams import QParams
from numgap.op_traits import SATURATION
from numgap.pipeline.capture import Capture
from numgap.repair.fitting.channels import ChannelGroup
from numgap.repair.search.edges import rounder_of
from numgap.results.recipe import Address, Side

_ACTIVATION_LEVELS = 256


@dataclass(frozen=True, eq=False)
class RoundedActivation:
    name: str
    round: Callable[[Tensor], Tensor]
    is_static: bool
    levels: int
    group: ChannelGroup | None
    limits: tuple[float | None, float | None]
    """Its readers make no difference between the values beyond these."""

    @property
    def dim(self) -> int | None:
        return self.group.dims[self.name] if self.group else None

    def kept(self, values: Tensor) -> Tensor:
        finite = values if self.limits == (None, None) else values.clamp(*self.limits)
        return finite.nan_to_num(0, 0, 0)


@dataclass(frozen=True, eq=False)
class SharedRange:
    pairs: tuple[Op, ...]
    tensors: tuple[RoundedActivation, ...]
    ports: tuple[tuple[Address, Side], ...]
    """The names that a recipe has for it."""
    present: QParams

    def qparams(self, low: float, high: float) -> QParams:
        ends = torch.tensor([low, high])
        return QParams.from_min_max(ends, 1, self.present.qmin, self.present.qmax)


def find_rounded(run: Capture, groups: Sequence[ChannelGroup]) -> dict[str, RoundedActivation]:
    graph = run.program.graph
    group_of = {name: group for group in groups for name in group.dims}
    found = {}
    for op in (op for op in graph.with_role(Role.QDQ) if not op.is_constant):
        assert op.qdq is not None
        name, is_static = op.inputs[0], op.qdq.kind == "per_tensor" and not op.qdq.is_dynamic
        levels = op.qdq.qparams(torch.zeros(1)).levels if is_static else _ACTIVATION_LEVELS
        limits = _limits(graph, name) if is_static else (None, None)
        rounder = rounder_of(op, run.trace)
        found[name] = RoundedActivation(
            name, rounder, is_static, levels, group_of.get(name), limits
        )
    return found


def find_ranges(run: Capture, tensors: dict[str, RoundedActivation]) -> list[SharedRange]:
    ranges = []
    for source in (s for s in qdq_sources(run.program.graph) if s.kind == "activation"):
        own = tuple(dict.fromkeys(tensors[op.inputs[0]] for op in source.qdqs))
        ports = tuple(dict.fromkeys(port for op in source.qdqs for port in _ports(run, op)))
        if ports and (qdq := source.qdqs[0].qdq) and all(each.is_static for each in own):
            ranges.append(SharedRange(tuple(source.qdqs), own, ports, qdq.qparams(torch.zeros(1))))
    return ranges


def _ports(run: Capture, pair: Op) -> Iterator[tuple[Address, Side]]:
    graph = run.program.graph
    sides: list[tuple[Op, Side]] = [(graph.ops[pair.inputs[0]], "output")]
    for reader in graph.users[pair.name]:
        sides += [(reader, "input")] if reader.args[:1] == (Ref(pair.name),) else []
        sides += [(reader, "other")] if reader.args[1:2] == (Ref(pair.name),) else []
    for op, side in sides:
        layer = op.address and run.program.layers.get(op.address)
        if layer and op.address and side in layer.observers and not traits.only_rearranges(op):
            yield op.address, side


def _limits(graph: ReferenceGraph, name: str) -> tuple[float | None, float | None]:
    readers = [u for pair in graph.users[name] if pair.qdq for u in graph.users[pair.name]]
    limits = {_saturation(reader) for reader in readers if not reader.is_size}
    return limits.pop() if len(limits) == 1 else (None, None)


def _saturation(op: Op) -> tuple[float | None, float | None]:
    if traits.short_name(op) == "hardtanh":
        given = op.named_arguments()
        return given.get("min_val", -1.0), given.get("max_val", 1.0)
    return SATURATION.get(traits.short_name(op), (None, None))
