"""Reads texts from lines, CSV and JSON Lines, however they were saved."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from numgap.errors import InputError, summarize
from numgap.loading.data.records import Arrays, DataRecord, Raw
from numgap.loading.data.spool import Spool
from numgap.loading.data.tables import read_table
from numgap.storage.limits import TEXTS, read_within

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson")
_TEXT_NAMES = (
    *("text", "sentence", "prompt", "review", "question", "content"),
    *("instruction", "input"),
)
_LABEL_NAME = re.compile(r"(^|_)(label|tag|target|answer)s?($|_)", re.IGNORECASE)


def read_texts(path: Path, name: str, column: str | None, spool: Spool) -> list[DataRecord]:
    text, suffix = _decoded(path), path.suffix.lower()
    lines = ((n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip())
    records: list[DataRecord]
    if suffix in (".csv", ".tsv"):
        rows = read_table(path, text, _wanted(column))
        records = [Raw(f"{name}:{n}", _text(f"{name}:{n}", row, column) or "") for n, row in rows]
    elif suffix in (".jsonl", ".ndjson"):
        records = [_entry(f"{name}:{n}", line, column, spool) for n, line in lines]
    else:
        records = [Raw(f"{name}:{n}", line.strip()) for n, line in lines]
    return [record for record in records if isinstance(record, Arrays) or record.content]


def _decoded(path: Path) -> str:
    """Returns the file's text, with every line ending in a line feed."""
    content = read_within(path, TEXTS)
    try:
        # It knows UTF-8, UTF-16 and UTF-32, and is not particular to JSON.
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not text, or is UTF-16 without a mark. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")


def _wanted(column: str | None) -> tuple[str, ...]:
    return (column.strip(),) if column else _TEXT_NAMES


def _text(name: str, row: Mapping[str, Any], column: str | None) -> str | None:
    """Returns the row's first text that is not empty, or None if it has no field for a text."""
    texts = {
        key.strip().casefold(): (value or "").strip()
        for key, value in reversed(list(row.items()))
        if isinstance(value, str | None)
    }
    keys = [key for key in map(str.casefold, _wanted(column)) if key in texts]
    key = next((key for key in keys if texts[key]), None)
    if column is None and key == "instruction":
        # The model reads both, and most instructions need no input.
        return "\n\n".join(filter(None, (texts[key], texts.get("input") or texts.get("context"))))
    if key is not None:
        return texts[key]
    if column is None and keys == ["input"]:
        prose = [other for other, text in texts.items() if len(text.split()) > 1]
        if prose:
            raise InputError(
                f"In {name}, input is empty and {prose[-1]} has a text. Name the field of the "
                "texts with --column."
            )
    return "" if keys else None


def _entry(name: str, line: str, column: str | None, spool: Spool) -> DataRecord:
    """Reads a line of JSON: a text, an object with a text, or one of arrays such as `input_ids`."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not JSON ({summarize(error)}). Write one whole value on each line."
        ) from error
    wanted = _wanted(column)
    fields = entry if isinstance(entry, dict) else {wanted[0]: entry}
    text = _text(name, fields, column)
    if text or (text is not None and "input_ids" not in fields):
        return Raw(name, text)
    arrays = {key: _numbers(value) for key, value in fields.items() if isinstance(value, list)}
    # Labels alone, beside a text under an unknown key, are no input.
    if any(array is not None and not _LABEL_NAME.search(key) for key, array in arrays.items()):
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
