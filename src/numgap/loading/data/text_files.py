"""Reads texts from lines, CSV and JSON Lines, however they were saved."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from numgap.errors import InputError, summarize
from numgap.loading.data.records import Arrays, Raw, Record
from numgap.loading.data.spool import Spool
from numgap.results.limits import TEXTS, read_within

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson")
_TEXT_NAMES = ("text", "sentence", "prompt", "review", "question", "content", "input")
_SEPARATORS, _MOST_TITLE_ROWS = ",;\t|", 10
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_texts(path: Path, name: str, column: str | None, spool: Spool) -> list[Record]:
    text, suffix = _decoded(path), path.suffix.lower()
    wanted = (column,) if column else _TEXT_NAMES
    if suffix in (".csv", ".tsv"):
        # A long document would pass the usual limit for a cell, which holds for the whole process.
        usual = csv.field_size_limit(len(text) + 1)
        try:
            found: Iterable[tuple[int, Any]] = list(_cells(path, text, wanted))
        finally:
            csv.field_size_limit(usual)
    else:
        found = ((n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip())
    if suffix in (".jsonl", ".ndjson"):
        entries = (_entry(f"{name}:{n}", line, wanted, spool) for n, line in found)
        return [entry for entry in entries if isinstance(entry, Arrays) or entry.content]
    return [Raw(f"{name}:{n}", content.strip()) for n, content in found if content.strip()]


def _decoded(path: Path) -> str:
    """With every line ending in a line feed."""
    content = read_within(path, TEXTS)
    encoding = next(
        (name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8-sig"
    )
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not text, or is UTF-16 without a mark. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")


def _cells(path: Path, text: str, wanted: Sequence[str]) -> Iterator[tuple[int, str]]:
    # The separator is the one that parts the header into most cells.
    headers = [(found, s) for s in _SEPARATORS if (found := _header(path, text, s, wanted))]
    if not headers:
        first = next((line for line in text.split("\n") if line.strip()), "")
        raise InputError(
            f"{path} has no column named {' or '.join(wanted)}: it begins with {first[:80]!r}. "
            "Name the column of texts with --column, or give the file a header."
        )
    (start, names, place), separator = max(headers, key=lambda header: len(header[0][1]))
    for line, row in _rows(path, text, separator):
        if line <= start or row == names:
            continue
        if any(cell.strip() for cell in row[len(names) :]):
            raise InputError(
                f"Line {line} of {path} has {len(row)} cells, and its header {len(names)}. "
                f"Put quotes around each text that holds {separator!r}."
            )
        yield from ((line, cell) for cell in row[place : place + 1])


def _header(
    path: Path, text: str, separator: str, wanted: Sequence[str]
) -> tuple[int, list[str], int] | None:
    """Its line, its cells, and the place of the texts."""
    rows = _rows(path, text, separator, strict=False)
    widest_title = 0
    for _, (line, row) in zip(range(_MOST_TITLE_ROWS), rows, strict=False):
        filled = sum(bool(cell.strip()) for cell in row)
        # Below another row of its width, a cell such as "question" is a label.
        if (place := _place_of(wanted, row)) is not None and widest_title < max(filled, 2):
            return line, row, place
        widest_title = max(widest_title, filled)
    return None


def _rows(
    path: Path, text: str, separator: str, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line that it starts on."""
    # Files with tabs are mostly written without quoting, and their texts may begin with a quote.
    is_quoted = separator != "\t" or _parses(text, separator)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"Line {line} of {path} is not CSV ({error}). Check its quotes."
            ) from error


def _parses(text: str, separator: str) -> bool:
    try:
        return all(True for _ in csv.reader(io.StringIO(text), delimiter=separator, strict=True))
    except csv.Error:
        return False


def _place_of(wanted: Sequence[str], names: Sequence[str]) -> int | None:
    folded = [name.strip().casefold() for name in names]
    return next(
        (folded.index(w) for w in (w.strip().casefold() for w in wanted) if w in folded), None
    )


def _entry(name: str, line: str, wanted: Sequence[str], spool: Spool) -> Record:
    """A text, an object with a text, or an object of arrays such as `input_ids`."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not JSON ({summarize(error)}). Write one whole value on each line."
        ) from error
    fields = entry if isinstance(entry, dict) else {wanted[0]: entry}
    place = _place_of(wanted, list(fields))
    if place is not None and isinstance(text := list(fields.values())[place], str):
        return Raw(name, text.strip())
    arrays = {key: _numbers(value) for key, value in fields.items() if isinstance(value, list)}
    if any(array is not None for array in arrays.values()):
        return Arrays(name, spool.keep(name, arrays))
    raise InputError(
        f"{name} has no text under {' or '.join(wanted)}; its keys are {', '.join(fields)}. "
        "Name the key of the texts with --column."
    )


def _numbers(values: list[Any]) -> torch.Tensor | None:
    try:
        exact = torch.tensor(values)
    except (TypeError, ValueError, RuntimeError):
        return None
    return torch.tensor(values, dtype=torch.float64) if exact.is_floating_point() else exact
