"""A profile as CSV, and as a trace in the JSON format that Perfetto opens."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numgap.storage.atomic_file import write_whole

CSV_MARK = b"method,by,name,instruction,backend,ops,module,lines,calls,share,unit,"
TRACE_MARK = b'{"otherData": {"writer": "numgap"'
_STATISTICS = ("p10", "p50", "p90", "p99", "mean", "min", "max")
_ESTIMATES = ("estimated", "compute_unit")


class TimeSpan(NamedTuple):
    name: str
    category: str
    track: int
    start: float
    duration: float
    """In the profile's unit."""
    details: dict[str, Any]


def save_csv(rows: Iterable[dict[str, Any]], path: str | os.PathLike[str]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(
        text, [*CSV_MARK.decode().split(",")[:-1], *_STATISTICS, "baseline_p50", *_ESTIMATES]
    )
    writer.writeheader()
    writer.writerows({key: as_cell(value) for key, value in row.items()} for row in rows)
    write_whole(path, CSV_MARK, [text.getvalue().encode(errors="backslashreplace")])


def save_trace(spans: Iterable[TimeSpan], unit: str, path: str | os.PathLike[str]) -> None:
    # The format counts microseconds, so a cycle is drawn as a nanosecond.
    scale = 1e3 if unit == "ms" else 1e-3

    def parts() -> Iterator[bytes]:
        clock = "time" if unit == "ms" else "one cycle is drawn as one nanosecond"
        yield TRACE_MARK + f', "clock": "{clock}"}}, "traceEvents": [\n'.encode()
        names = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
            for track, name in enumerate(("runtime", "inside delegates"), start=1)
        ]
        yield ",\n".join(map(json.dumps, names)).encode()
        for span in spans:
            event = {"ph": "X", "name": span.name, "cat": span.category, "pid": 1}
            times = {"ts": round(span.start * scale, 3), "dur": round(span.duration * scale, 3)}
            yield (
                b",\n"
                + json.dumps(event | times | {"tid": span.track, "args": span.details}).encode()
            )
        yield b"\n]}\n"

    write_whole(path, TRACE_MARK, parts())


def as_cell(value: Any) -> Any:
    """Returns the value as a safe cell.

    A spreadsheet would run a name that starts like a formula.
    """
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
