"""Pieces of every screen. Everything from the model goes in as `Text`, never as markup."""

from __future__ import annotations

import io
import math
import os
import re
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import IO, Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from numgap.results.source.provenance import SourceLine

_LOG_WIDTH = 160


def plain(text: str, style: str = "") -> Text:
    """Returns text in which control characters cannot steer the terminal."""
    shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return Text("".join(shown), style)


def columns(*headers: str) -> Table:
    """Returns an empty table. A header that starts with `>` is that of a number."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        is_number = header.startswith(">")
        table.add_column(
            header.lstrip(">"),
            justify="right" if is_number else "left",
            overflow="fold",
            no_wrap=is_number,
        )
    return table


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(label, "dim"), plain(text))
    return table


def place(line: SourceLine) -> str:
    path = Path(line.file)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}:{line.line}"


def short_place(line: SourceLine) -> str:
    return f"{file_name(line.file)}:{line.line}"


def file_name(path: str) -> str:
    """Returns the last part of a path, which may be of another operating system."""
    return re.split(r"[/\\]", path)[-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_decibels(snr_db: float | None) -> str:
    if snr_db is None or snr_db == math.inf:
        return "-" if snr_db is None else "exact"
    return f"{snr_db:.1f} dB" if math.isfinite(snr_db) else "not finite"


def as_text(console: Console, *parts: RenderableType, has_paths: bool = False) -> str:
    if not console.is_terminal and (has_paths or "COLUMNS" not in os.environ):
        # Logs have no width, and a path broken across lines cannot be searched for.
        console.width = max(console.width, _LOG_WIDTH)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def offscreen(*parts: RenderableType, width: int | None = None) -> str:
    """Returns a screen as plain text, for a message, a log or a page."""
    console = Console(
        file=io.StringIO(),
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        highlight=False,
        width=width,
    )
    return as_text(console, *parts, has_paths=True)


def more_rows(rows: Sized, top: int | None) -> list[Text]:
    hidden = len(rows) - (top or len(rows))
    return [Text(f"and {hidden:,} more; --top 0 shows all", "dim")] if hidden > 0 else []


def print_rows(rows: list[dict[str, Any]], file: IO[str]) -> None:
    """Prints any rows as a table that fits the terminal."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = columns(*[""] * len(names))
    for column, name in zip(table.columns, names, strict=True):
        column.header = plain(str(name))
        if any(isinstance(row.get(name), float) for row in rows):
            column.justify = "right"
    for row in rows:
        table.add_row(*(plain(_cell(row.get(name))) for name in names))
    console = Console(file=file, highlight=False, force_jupyter=False)
    print(as_text(console, table), file=file)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return "" if value is None else text if len(text) <= 200 else f"{text[:200]} ..."
