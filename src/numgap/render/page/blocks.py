"""Turns what the terminal would print into data for the page, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Group
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from numgap.render.page.links import Links, Piece

PageBlock = dict[str, Any]
_TONES = {"red": "bad", "yellow": "warn", "green": "good", "bold": "strong", "dim": "dim"}
_LOW_FIRST = {"SNR", "dB", "cosine", "step", "sample"}


def blocks_of(screen: object, links: Links) -> list[PageBlock]:
    return list(_blocks(screen, links))


def _blocks(part: object, links: Links) -> Iterator[PageBlock]:
    if isinstance(part, Group | list):
        for each in part.renderables if isinstance(part, Group) else part:
            yield from _blocks(each, links)
    elif isinstance(part, Padding):
        yield from _blocks(part.renderable, links)
    elif isinstance(part, Table):
        yield from [_table(part, links)] if part.rows else []
    else:
        rows = part.split() if isinstance(part, Text) else [part]
        yield from ({"kind": "text", "spans": _spans(row, links)} for row in rows if str(row))


def _spans(
    text: object, links: Links, column: int | None = None, row: tuple[str, ...] | None = None
) -> list[Any]:
    """Returns the text's parts. Each is a string, or its text, its tones and where it leads."""
    if not isinstance(text, Text):
        return [str(text)]
    parts = text.divide(sorted({at for span in text.spans for at in span[:2]} - {0, len(text)}))
    spans: list[Any] = []
    for part in parts:
        tones = _tones(part.style, *(span.style for span in part.spans))
        to = links(Piece(part.plain, column, row))
        spans.append(part.plain if to is None and not tones else [part.plain, tones, to])
    return spans


def _table(table: Table, links: Links) -> PageBlock:
    cells = zip(*(column.cells for column in table.columns), strict=True)
    rows = [
        {
            "tones": _tones(row.style),
            "cells": [_spans(cell, links, at, texts) for at, cell in enumerate(own)],
        }
        for row, own in zip(table.rows, cells, strict=True)
        if any(texts := tuple(map(str, own)))
    ]
    columns = [
        {
            "title": str(column.header),
            "to": links(Piece(str(column.header), at)),
            "isNumber": column.justify == "right",
            "isLowFirst": _is_low_first(column),
        }
        for at, column in enumerate(table.columns)
    ]
    return {"kind": "table" if table.show_header else "facts", "columns": columns, "rows": rows}


def _is_low_first(column: Column) -> bool:
    """Returns whether the reader wants the lowest number first: the worst, or the earliest."""
    is_in_decibels = any(str(cell).endswith(" dB") for cell in column.cells)
    return is_in_decibels or not _LOW_FIRST.isdisjoint(str(column.header).split())


def _tones(*styles: object) -> str:
    words = " ".join(str(style or "") for style in styles).replace("not dim", "").split()
    return " ".join(dict.fromkeys(_TONES[word] for word in words if word in _TONES))
