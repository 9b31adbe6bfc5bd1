"""Lays every event of every run on one clock, for a trace viewer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numgap.devtools.etdump.blocks import RUN
from numgap.devtools.etdump.clock import Clock
from numgap.devtools.profile.parts import Part, Parts
from numgap.results.stored.profile_files import TimeSpan


def spans(blocks: Sequence[tuple[str | None, Parts]], clock: Clock) -> Iterator[TimeSpan]:
    """`blocks` come with their method's name."""
    dump = blocks[0][1].block.dump
    is_own = np.array([key.type == "timed" and key.identifier is None for key in dump.keys])
    starts = dump.start[is_own[dump.key]]
    origin = float(starts.min()) if starts.size else 0.0
    for method, parts in blocks:
        block = parts.block
        whole = Part(method or RUN, "other", parts.total, RUN, block.whole)
        events = [(part, _details(part)) for part in (whole, *parts.items) if part.columns]
        for first in dump.bounds[block.runs].tolist():
            own = np.arange(first, first + len(block.keys))
            begun = clock.time(dump.start[own].astype(np.float64) - origin).tolist()
            ticks = dump.elapsed(own).astype(np.float64)
            lasted = clock.time(ticks).tolist()
            calls: dict[int | None, list[int]] = {}
            ends: dict[int, float] = {}
            for part, details in events:
                for column in part.columns:
                    start, duration = begun[column], lasted[column]
                    if part.identifier is None:
                        calls[part.instruction] = part.columns
                        yield TimeSpan(part.name, part.kind, 1, start, duration, details)
                        continue
                    duration = float(clock.time(ticks[column : column + 1], part.identifier)[0])
                    # A delegate may have a clock of its own, so its events are laid end to end.
                    call = next((c for c in calls.get(part.instruction, ()) if c > column), None)
                    if call is not None and not 0 <= start - begun[call] <= lasted[call]:
                        start = ends.get(call, begun[call])
                        ends[call] = start + duration
                    yield TimeSpan(part.name, part.kind, 2, start, duration, details)


def _details(part: Part) -> dict[str, Any]:
    lines = [f"{line.file}:{line.line}" for line in part.lines]
    details = {"instruction": part.instruction, "backend": part.backend, "module": part.module}
    details |= {"ops": ", ".join(part.ops[:8]), "lines": ", ".join(lines[:8])}
    if part.estimate:
        details |= {"time": "estimated", "compute unit": part.estimate.compute_unit}
    return {key: value for key, value in details.items() if value not in (None, "")}
