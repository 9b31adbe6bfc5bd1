"""Knows the module and the line that made each autograd node of a step, by the node's number."""

from __future__ import annotations

import threading
from typing import NamedTuple

from numgap.results.source.provenance import SourceLine
from numgap.training.layers import Layer

# Without steps, as in a long paused block, nothing else would empty the table.
_MOST_LINES = 200_000


class NodeSpan(NamedTuple):
    """The nodes that one call of a module made."""

    numbers: range
    layer: Layer
    site: SourceLine | None = None
    """The line that called it."""
    is_closed: bool = False
    """A block whose children are not scanned in this step."""


class ThreadPlaces:
    """Each thread numbers its own nodes."""

    def __init__(self) -> None:
        self.spans: list[NodeSpan] = []
        """In the order in which the calls ended, so a child comes before its parent."""
        self.lines: dict[int, tuple[str, int]] = {}

    def owner(self, number: int) -> NodeSpan | None:
        return next((span for span in self.spans if number in span.numbers), None)

    def line(self, number: int) -> SourceLine | None:
        return SourceLine(*self.lines[number]) if number in self.lines else None

    def has_children(self, parent: NodeSpan) -> bool:
        earlier = self.spans[: self.spans.index(parent)]
        return any(span.numbers[0] in parent.numbers for span in earlier)


class NodePlaces:
    def __init__(self) -> None:
        self._threads: dict[int, ThreadPlaces] = {}

    def here(self) -> ThreadPlaces:
        thread = threading.get_ident()
        return self._threads.get(thread) or self._threads.setdefault(thread, ThreadPlaces())

    def note_line(self, number: int, file: str, line: int) -> None:
        lines = self.here().lines
        if len(lines) > _MOST_LINES:
            lines.clear()
        lines[number] = file, line

    def note_call(self, span: NodeSpan) -> None:
        if span.numbers:
            self.here().spans.append(span)

    def reset(self) -> None:
        """Begins a step. A backward pass keeps the places that it began with."""
        self._threads = {}
