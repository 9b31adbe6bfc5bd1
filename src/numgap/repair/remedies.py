"""Lists the remedies for a fault or an overflow by its cause, the least invasive first."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from numgap.ir import traits
from numgap.ir.graph import Op, Role, Values
from numgap.passes.decompositions import can_decompose
from numgap.repair.fp32_regions import regions_around
from numgap.repair.trials import Trial
from numgap.results.comparison import Cause, Finding
from numgap.results.recipe import Action, Address, Change

Remedy = tuple[Change, ...]

_ORDER: dict[Cause, tuple[Action, ...]] = {
    "fusion": ("break_fusion", "decompose", "undelegate", "keep_float"),
    "layout": ("make_contiguous", "decompose", "break_fusion", "undelegate", "keep_float"),
    "state": ("break_fusion", "undelegate", "keep_float"),
    "overflow": ("keep_fp32", "keep_float", "decompose", "undelegate"),
    "underflow": ("keep_fp32", "keep_float", "decompose", "undelegate"),
}
_OTHERWISE: tuple[Action, ...] = (
    "decompose",
    "make_contiguous",
    "break_fusion",
    "keep_float",
    "undelegate",
    "keep_fp32",
)


def remedies_for(
    finding: Finding, trial: Trial, actions: Collection[Action], calls: list[Values]
) -> list[Remedy]:
    """`calls` are the float model's values for the trial's samples."""
    if finding.stage == "exported":
        return []
    if "run_eagerly" in actions:
        return [(Change(m, "run_eagerly", reason=finding.explanation),) for m in _outward(finding)]
    site = _FaultySite(finding, trial, calls)
    # The quantizer's own mistake is made before any kernel is chosen.
    order = (
        ("keep_float",) if finding.stage == "quantized" else _ORDER.get(finding.cause, _OTHERWISE)
    )
    found = (
        as_changes(action, addresses, finding.explanation)
        for action in order
        if action in actions
        for addresses in site.places_for(action)
    )
    return list(filter(None, dict.fromkeys(found)))


def as_changes(action: Action, addresses: Iterable[Address | None], reason: str) -> Remedy:
    """One change for each module."""
    modules: dict[str, dict[Address, None]] = {}
    for address in filter(None, addresses):
        modules.setdefault(address.module, {})[address] = None
    return tuple(Change(m, action, tuple(ops), reason=reason) for m, ops in modules.items())


def _outward(finding: Finding) -> list[str]:
    """Returns the module and its parent. Leaving the whole model out would repair nothing."""
    parent = finding.module.rpartition(".")[0]
    return [finding.module, parent] if parent else [finding.module]


class _FaultySite:
    def __init__(self, finding: Finding, trial: Trial, calls: list[Values]) -> None:
        self._finding, self._run, self._calls = finding, trial.run, calls
        self._graph, self._values = trial.run.program.graph, calls[0]
        ops = trial.ops_of(finding)
        ops += [write for op in ops for write in self._writes_of(op) if write not in ops]
        self._ops = [op for op in ops if op.address]
        self._computing = [op for op in self._ops if traits.computes(op)] or self._ops
        at_line = [op for op in self._ops if op.operator.source in finding.lines[:1]]
        self._blamed = [op for op in at_line if op in self._computing] or at_line or self._computing
        kernels = (trial.run.trace.kernels.get(op.name) for op in ops)
        self._kernels = [kernel for kernel in kernels if kernel]

    def places_for(self, action: Action) -> Iterator[list[Address | None]]:
        if action == "keep_float":
            yield self._layers()
            return
        for ops in self._ops_for(action):
            yield [op.address for op in ops]

    def _ops_for(self, action: Action) -> Iterable[list[Op]]:
        if action == "keep_fp32":
            return regions_around(self._ops, self._finding, self._graph, self._calls)
        if action == "decompose":
            groups = (self._blamed, self._computing)
            return [list(filter(self._can_decompose, ops)) for ops in groups]
        if action == "make_contiguous":
            return [list(filter(self._reads_strided, self._ops))]
        if action == "undelegate":
            is_portable = all(kernel.is_portable for kernel in self._kernels)
            return [] if self._kernels and is_portable else [self._blamed[-1:], self._computing]
        if self._finding.cause == "state":
            writes = [op for op in self._ops if op.role is Role.STATE_WRITE]
            return [[op for op in writes if op in self._blamed], writes, self._ops]
        may_be_fused = len(self._ops) > 1 or any(k.opaque or k.fused for k in self._kernels)
        return [self._computing[-1:], self._ops] if may_be_fused else []

    def _writes_of(self, op: Op) -> list[Op]:
        """A wrong state shows where it is read, or in the value that is written."""
        if self._finding.cause != "state":
            return []
        read = {self._graph.ops[name].attribute for name in (op.name, *op.inputs)}
        writes = self._graph.with_role(Role.STATE_WRITE)
        return [write for write in writes if write.attribute in read or op.name in write.inputs]

    def _layers(self) -> list[Address | None]:
        layers = self._run.program.layers
        ops = self._ops
        if self._finding.stage == "quantized":
            # A rounding stays while any operator that reads it is quantized.
            roundings = [u for op in ops for u in self._graph.users[op.name] if u.qdq]
            ops = [*ops, *itertools.chain(*(self._graph.users[op.name] for op in roundings))]
        return [layers[op.address].layer for op in ops if op.address in layers]

    @torch.no_grad()
    def _can_decompose(self, op: Op) -> bool:
        function = getattr(op.function, "function", op.function)
        args, kwargs = op.arguments(self._values)
        return op.role is Role.CALL and can_decompose(function, args, kwargs)

    def _reads_strided(self, op: Op) -> bool:
        inputs = (self._values[name] for name in op.inputs)
        return any(isinstance(value, Tensor) and not value.is_contiguous() for value in inputs)
