"""From a recording to its profile."""

from __future__ import annotations

from collections import defaultdict

from numgap.devtools.etdump.clock import Clock
from numgap.devtools.etdump.coreml_events import ESTIMATES
from numgap.devtools.etdump.link import Link
from numgap.devtools.etdump.recording import Recording
from numgap.devtools.profile.parts import Parts
from numgap.devtools.profile.summary import MetadataParser, summarize_loading, summarize_method
from numgap.devtools.profile.timeline import spans
from numgap.results.profile import FORMAT, Profile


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
    """The link, or any of several that give every instruction the same places."""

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
