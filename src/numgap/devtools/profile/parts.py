"""Divides a block's runs into parts that add up to the whole, each with its place in the model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from numgap.devtools.etdump.blocks import Block, Columns, Instruction
from numgap.devtools.etdump.clock import Clock
from numgap.devtools.etdump.coreml_events import Estimate, estimate_in
from numgap.devtools.etdump.link import Link
from numgap.devtools.etdump.placement import is_fused
from numgap.devtools.etdump.xnnpack_kernels import kernel_kind
from numgap.formats.coreml.symbols import operator_of
from numgap.formats.executorch.etrecord_graph import RecordNode
from numgap.formats.flatbuffers.table_columns import Column
from numgap.results.profile import EventKind
from numgap.results.source.provenance import Operator, SourceLine

BETWEEN, OVERHEAD = "(between instructions)", "(delegate overhead)"
# XNNPACK rounds each kernel's time, and a delegate's clock may drift.
_MOST_EXCESS = 1.05


@dataclass
class Part:
    name: str
    kind: EventKind
    times: Column
    """For each run."""
    label: str
    """What it counts as in the table by operator."""
    columns: Columns = field(default_factory=list)
    """Empty for time that is left between events."""
    instruction: int | None = None
    identifier: int | str | None = None
    backend: str | None = None
    operators: list[Operator] = field(default_factory=list)
    """Those that it runs or, if it is not matched, may run."""
    is_matched: bool = True
    counts: bool = True
    """False if other parts hold its time."""
    estimate: Estimate | None = None
    """Set if the delegate worked its time out, and did not measure it."""

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(o.op for o in self.operators)) if self.is_matched else []

    @property
    def module(self) -> str | None:
        paths = [operator.module.split(".") for operator in self.operators]
        return ".".join(os.path.commonprefix(paths)) if paths else None  # noqa: RUF071

    @property
    def lines(self) -> list[SourceLine]:
        lines = list(dict.fromkeys(o.source for o in self.operators if o.source))
        return lines if self.is_matched or len(lines) == 1 else []


class Parts:
    def __init__(self, block: Block, link: Link | None, clock: Clock) -> None:
        self.block, self._link, self._clock = block, link, clock
        self.overrun: set[str] = set()
        """Delegates whose own events add up to more than their calls."""
        self.items = [p for step in block.instructions.values() for p in self._divide(step)]
        spent = sum((p.times for p in self.items if p.counts), np.zeros(len(block.runs)))
        self.total = self._time(block.whole) if block.whole else spent
        if block.whole:
            self.items.append(Part(BETWEEN, "other", np.maximum(self.total - spent, 0), BETWEEN))
        for key, columns in block.others.items():
            name = str(key.name if key.identifier is None else key.identifier)
            times = self._time(columns, key.identifier)
            part = Part(name, "other", times, name, columns, identifier=key.identifier)
            part.counts = False
            self.items.append(part)

    def _time(self, columns: Columns, identifier: int | str | None = None) -> Column:
        ticks = self.block.dump.elapsed(self.block.events(columns)).astype(np.float64)
        return self._clock.time(ticks, identifier).sum(axis=1)

    def _first_event(self, columns: Columns) -> int:
        return int(self.block.dump.bounds[self.block.runs[0]]) + columns[0]

    def _operators(self, nodes: list[RecordNode]) -> list[Operator]:
        return [self._link.operators[node] for node in nodes] if self._link else []

    def _divide(self, step: Instruction) -> Iterator[Part]:
        link = self._link
        operators = self._operators(link.nodes(step) if link else [])
        backend = link.backend(step) if link else None
        name = step.kernel_name or step.call_name
        whole = Part(name, "operator", self._time(step.timed), name, step.timed, step.number)
        whole.operators, whole.backend = operators, backend
        if step.is_delegate:
            whole.kind, whole.label = "delegate", f"{backend or 'delegate'} call"
            inner = [self._inner(step, identifier, whole) for identifier in step.inner]
            if any(part.estimate for part in inner):
                inner.sort(key=lambda part: self.block.dump.start[self._first_event(part.columns)])
            inside = sum((part.times for part in inner), np.zeros(len(whole.times)))
            is_overrun = bool(step.timed) and inside.sum() > _MOST_EXCESS * whole.times.sum()
            self.overrun |= {backend or "a delegate"} if is_overrun else set()
            whole.counts = is_overrun or not inner
            for part in inner:
                part.counts = not is_overrun
            yield from [whole] if step.timed else []
            yield from inner
            if step.timed and not whole.counts:
                rest = np.maximum(whole.times - inside, 0)
                yield Part(OVERHEAD, "delegate", rest, OVERHEAD, [], step.number, None, backend)
        elif step.timed:
            kernel = step.kernel_name.partition(".")[0]
            is_named = len(whole.ops) == 1 and not is_fused(kernel)
            whole.label = whole.ops[0] if is_named else kernel or f"({_UNNAMED.get(name, 'jumps')})"
            yield whole

    def _inner(self, step: Instruction, identifier: int | str, whole: Part) -> Part:
        columns, name = step.inner[identifier], str(identifier)
        times = self._time(columns, identifier)
        part = Part(name, "inner", times, "", columns, step.number, identifier, whole.backend)
        matched = self._operators(self._link.inner_nodes(step, identifier) if self._link else [])
        part.operators, part.is_matched = matched or whole.operators, bool(matched)
        kind = kernel_kind(name) if isinstance(identifier, str) else f"event {name}"
        if ":" in name:
            metadata = self.block.dump.metadata(np.array([self._first_event(columns)]))
            part.estimate = estimate_in(b"".join(metadata))
            kind = operator_of(name) if part.estimate else kind
        part.label = (
            " + ".join(part.ops) if matched else f"{kind} (in {whole.backend or 'a delegate'})"
        )
        return part


_UNNAMED = {"OPERATOR_CALL": "unnamed kernels"}
