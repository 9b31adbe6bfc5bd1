"""Makes the profile of a recording."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numgap.devtools.etdump.blocks import RUN
from numgap.devtools.etdump.clock import Clock
from numgap.devtools.etdump.coreml_events import ESTIMATES
from numgap.devtools.etdump.link import Link
from numgap.devtools.etdump.recording import Recording
from numgap.devtools.profile.parts import Part, Parts
from numgap.devtools.profile.summary import MetadataParser, summarize_loading, summarize_method
from numgap.results.profile import FORMAT, Profile
from numgap.results.stored.profile_files import TimeSpan


def profile_of(
    recording: Recording, clock: Clock, depth: int | None, parser: MetadataParser | None
) -> Profile:
    notes = list(recording.notes)
    named: list[tuple[str | None, Parts]] = []
    methods: dict[str | int, list[Parts]] = defaultdict(list)
    kinds: dict[object, int] = {}
    for number, block in enumerate(recording.blocks):
        name, link = _choose(recording.links.get(block, []), notes)
        parts = Parts(block, link, clock)
        named.append((name, parts))
        # Core ML's events come in another order each run, and only if their time is not zero.
        if any(part.estimate for part in parts.items):
            notes.append(ESTIMATES)
            outer = tuple(key for key in block.keys if key.identifier is None)
            number = kinds.setdefault((block.name, block.bundled_input, outer), number)
        if block.is_run and (block.whole or any(part.counts for part in parts.items)):
            methods[name or number].append(parts)
    for backend in sorted({backend for _, parts in named for backend in parts.overrun}):
        notes.append(
            f"The events inside {backend} add up to more than its calls, so the tables count the "
            "calls. The events overlap, or need --delegate-time-scale."
        )
    if not methods:
        notes.append("The dump holds no timed run.")
    elif recording.dump.buffer_size:
        notes.append("Tensors were logged, and the times include copying them.")
    profile = Profile(
        format=FORMAT,
        etdump=recording.name,
        baseline=None,
        unit=clock.unit,
        loading=summarize_loading([parts for _, parts in named if not parts.block.is_run]),
        methods=[
            summarize_method(key if isinstance(key, str) else None, blocks, depth, parser)
            for key, blocks in methods.items()
        ],
        comparison=None,
        notes=list(dict.fromkeys(notes)),
    )
    profile._spans = lambda: spans(named, clock)
    return profile


def sole_link(links: list[Link]) -> Link | None:
    """Return the link, or any of several that give every instruction the same places."""

    def places(link: Link) -> object:
        steps = link.block.instructions.values()
        operators = ([link.operators[node] for node in link.nodes(step)] for step in steps)
        return [[(o.op, o.module, o.source) for o in own] for own in operators]

    is_settled = links and all(places(link) == places(links[0]) for link in links[1:])
    return links[0] if is_settled else None


def _choose(links: list[Link], notes: list[str]) -> tuple[str | None, Link | None]:
    name, link = " or ".join(link.method.name for link in links), sole_link(links)
    if len(links) > 1:
        notes.append(
            f"A dump does not name its method, and these runs fit {name}; they may be a mix. "
            "If you know which ran, name it with --method."
        )
    return name or None, link


def spans(blocks: Sequence[tuple[str | None, Parts]], clock: Clock) -> Iterator[TimeSpan]:
    """Lay every event on one clock, for a trace viewer. Blocks come with their method's name."""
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
