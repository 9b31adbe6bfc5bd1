"""Turns what the terminal would print into data for the page, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from numgap.render.page.lines import Lines

PageBlock = dict[str, Any]
_TONES = {"red": "bad", "yellow": "warn", "green": "good", "bold": "strong", "dim": "dim"}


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
