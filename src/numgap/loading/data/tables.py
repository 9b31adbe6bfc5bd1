"""Reads the rows of a CSV or TSV file, whatever its separator, title rows and quoting."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from numgap.errors import InputError

_SEPARATORS, _MOST_TITLE_ROWS = ",;\t|", 10
_BARE_QUOTE = re.compile(r'(^|\t) *[^" \t\n][^"\t\n]*"', re.MULTILINE)
_NUMBER = re.compile(r"\s*[-+]?[0-9]+([.,][0-9]+)?\s*")


class TableRow(NamedTuple):
    line: int
    """The line that it starts on."""
    cells: list[str]


def read_table(path: Path, text: str, wanted: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Returns each row's line and its cells by column.

    The header is the row with a `wanted` name.
    """
    # A long document would pass the usual limit for a cell, which holds for the whole process.
    usual = csv.field_size_limit(len(text) + 1)
    try:
        header, separator = _header(path, text, wanted)
        rows = _body(path, text, header, separator)
    finally:
        csv.field_size_limit(usual)
    width = len(header.cells)
    for line, cells in rows:
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"Line {line} of {path} has {len(cells)} cells, and its header {width}. "
                f"Put quotes around each text that holds {separator!r}."
            )
    # Of two columns with one name, the first counts.
    places = {name: header.cells.index(name) for name in header.cells}
    return [
        (line, {name: cells[at] if at < len(cells) else "" for name, at in places.items()})
        for line, cells in rows
        if cells != header.cells
    ]


def _header(path: Path, text: str, wanted: Sequence[str]) -> tuple[TableRow, str]:
    headers = [(row, s) for s in _SEPARATORS if (row := _header_with(text, s, wanted))]
    if not headers:
        first = next((line for line in text.split("\n") if line.strip()), "")
        raise InputError(
            f"{path} has no column named {' or '.join(wanted)}: it begins with {first[:80]!r}. "
            "Name the column of texts with --column, or give the file a header."
        )
    # The separator is the one that parts the header into most cells, or else the ending's own.
    own = "\t" if path.suffix.lower() == ".tsv" else ","
    return max(headers, key=lambda header: (len(header[0].cells), header[1] == own))


def _header_with(text: str, separator: str, wanted: Sequence[str]) -> TableRow | None:
    names, widest_title = {name.strip().casefold() for name in wanted}, 0
    rows = _rows(text, separator, strict=False)
    for _, row in zip(range(_MOST_TITLE_ROWS), rows, strict=False):
        filled = [cell.strip().casefold() for cell in row.cells if cell.strip()]
        # Below another row of its width, a cell such as "question" is a label.
        if names & set(filled) and widest_title < max(len(filled), 2):
            return row
        widest_title = max(widest_title, len(filled))
    return None


def _rows(text: str, separator: str, *, strict: bool) -> Iterator[TableRow]:
    """Yields the rows that are not blank.

    A `csv.Error` gets the row's line as its second argument.
    """
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield TableRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(str(error), line) from error


def _body(path: Path, text: str, header: TableRow, separator: str) -> list[TableRow]:
    try:
        rows = [row for row in _rows(text, separator, strict=True) if row.line > header.line]
    except csv.Error as error:
        if separator != "\t":
            cause, line = error.args
            raise InputError(
                f"Line {line} of {path} is not CSV ({cause}). Check its quotes."
            ) from error
        return _unquoted(path, text.split("\n"), header)
    # Files with tabs are mostly written without quoting, and their texts may begin with a quote.
    if separator == "\t" and '"' in text and _quotes_are_text(path, text, header, rows):
        return _unquoted(path, text.split("\n"), header)
    return rows


def _quotes_are_text(path: Path, text: str, header: TableRow, quoted: list[TableRow]) -> bool:
    """Returns whether a file with tabs was written without quoting, though it parses with it."""
    lines, width = text.split("\n"), len(header.cells)
    if lines[header.line - 1].startswith('"'):
        return False
    joined = [row for row in quoted if any("\n" in cell or "\t" in cell for cell in row.cells)]
    if not joined:
        # A writer that quotes leaves no quote in an unquoted cell.
        return '""' not in text and _BARE_QUOTE.search(text) is not None
    if width == 1:
        if not any('"' in row.cells[0] or "\t" in row.cells[0] for row in quoted):
            raise _open_quote(path, joined[0].line)
        return not any(line.startswith('"') and '""' in line for line in lines)
    return any(_hides_rows(row, lines, width) for row in joined)


def _hides_rows(row: TableRow, lines: list[str], width: int) -> bool:
    """Returns whether the lines of a quoted row are better rows by themselves."""
    first, count = row.line - 1, 1 + sum(cell.count("\n") for cell in row.cells)
    plain = [line.split("\t") for line in lines[first : first + count] if line.strip()]
    if 2 * sum(len(cells) == width for cells in plain) <= len(plain):
        return False
    # True rows have their own numbers, such as an index or a label.
    outside, overall = (
        sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        for cells in (row.cells, [cell for cells in plain for cell in cells])
    )
    if len(row.cells) != width or overall > outside:
        return True
    # A doubled quote is the work of a writer that quotes.
    is_escaped = any('""' in cell for cells in plain for cell in cells)
    return not outside and not is_escaped and all(len(cells) == width for cells in plain)


def _unquoted(path: Path, lines: list[str], header: TableRow) -> list[TableRow]:
    numbered = enumerate(lines[header.line :], start=header.line + 1)
    rows = [TableRow(number, line.split("\t")) for number, line in numbered if line.strip()]
    for line, cells in rows:
        # It is a piece of a quoted text, so the file mixes both ways.
        if len(cells) < len(header.cells) and any(cell.count('"') % 2 for cell in cells):
            raise _open_quote(path, line)
    return rows


def _open_quote(path: Path, line: int) -> InputError:
    return InputError(
        f"Line {line} of {path} has a quote that may be part of its text, or may join several "
        "lines into one text. Save the texts as .csv or .jsonl, or one a line as .txt."
    )
