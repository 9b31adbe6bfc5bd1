"""Turns what the terminal would print into data for the page, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from numgap.render.text import file_name, place, short_place
from numgap.results.report.graph_summary import SourceFile
from numgap.results.source.provenance import SourceLine

PageBlock = dict[str, Any]
_TONES = {"red": "bad", "yellow": "warn", "green": "good", "bold": "strong", "dim": "dim"}
_LONGEST_LINE = 1000


class Lines:
    """Numbers the source lines that a page names, and holds their files."""

    def __init__(self, lines: Iterable[SourceLine]) -> None:
        self._numbers = {line: number for number, line in enumerate(dict.fromkeys(lines))}
        self._named: dict[str, int | None] = {}
        for line, number in self._numbers.items():
            for name in {f"{line.file}:{line.line}", place(line), short_place(line)}:
                # Two files of one name leave it in doubt.
                self._named[name] = None if name in self._named else number

    def __getitem__(self, line: SourceLine) -> int:
        return self._numbers[line]

    def named(self, text: str) -> int | None:
        """Returns the line that a screen means by this text."""
        return self._named.get(text)

    def data(
        self, sources: Mapping[str, SourceFile], shortened: Callable[[str], str]
    ) -> dict[str, Any]:
        files = dict.fromkeys(line.file for line in self._numbers)
        indices = {file: index for index, file in enumerate(files)}
        return {
            "lines": [[indices[line.file], line.line] for line in self._numbers],
            "files": [_file(shortened(file), sources.get(file)) for file in files],
        }


def _file(path: str, source: SourceFile | None) -> dict[str, Any]:
    text = source and [line and line[:_LONGEST_LINE] for line in source.lines]
    may_differ = source is not None and source.may_differ
    return {"path": path, "name": file_name(path), "text": text, "mayDiffer": may_differ}


def blocks_of(screen: object, lines: Lines) -> list[PageBlock]:
    return list(_blocks(screen, lines))


def spans_of(text: object, lines: Lines) -> list[Any]:
    """Returns the text's parts.

    Each is a string, or its text, its tones and the line that it links to.
    """
    if not isinstance(text, Text):
        return [str(text)]
    parts = text.divide(sorted({at for span in text.spans for at in span[:2]} - {0, len(text)}))
    spans: list[Any] = []
    for part in parts:
        tones = _tones(part.style, *(span.style for span in part.spans))
        line = lines.named(part.plain)
        spans.append(part.plain if line is None and not tones else [part.plain, tones, line])
    return spans


def _blocks(part: object, lines: Lines) -> Iterator[PageBlock]:
    if isinstance(part, Group | list):
        for each in part.renderables if isinstance(part, Group) else part:
            yield from _blocks(each, lines)
    elif isinstance(part, Padding):
        yield from _blocks(part.renderable, lines)
    elif isinstance(part, Table):
        yield from [_table(part, lines)] if part.rows else []
    else:
        rows = part.split() if isinstance(part, Text) else [part]
        yield from ({"kind": "text", "spans": spans_of(row, lines)} for row in rows if str(row))


def _table(table: Table, lines: Lines) -> PageBlock:
    cells = zip(*(column.cells for column in table.columns), strict=True)
    rows = [
        {"tones": _tones(row.style), "cells": [spans_of(cell, lines) for cell in own]}
        for row, own in zip(table.rows, cells, strict=True)
        if any(map(str, own))
    ]
    columns = [{"title": str(c.header), "isNumber": c.justify == "right"} for c in table.columns]
    return {"kind": "table" if table.show_header else "facts", "columns": columns, "rows": rows}


def _tones(*styles: object) -> str:
    words = " ".join(str(style or "") for style in styles).replace("not dim", "").split()
    return " ".join(dict.fromkeys(_TONES[word] for word in words if word in _TONES))
