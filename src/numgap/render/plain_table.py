"""Any rows as a table that fits the terminal."""

from __future__ import annotations

from typing import IO, Any

from rich.console import Console

from numgap.render.text import as_text, columns, plain


def print_rows(rows: list[dict[str, Any]], file: IO[str]) -> None:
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
