"""The files of a training log.

Rows are only ever appended. The manifest says at which byte each start of the run began, which
lets a reader drop the steps that a resumed run went over again.
"""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from numgap.results import strict_json
from numgap.results.training.rows import FirstNan, Row, TrainingEvent

FORMAT = 1
STATS, MANIFEST, REPORTS, EVENTS = "stats.jsonl", "watch.json", "first_nan.json", "events.json"
EARLIER_RUNS, KEPT_STEPS = "earlier_runs", "kept_steps"

_LINE_START = b'{"step": '
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


@dataclass
class Start:
    step: int
    offset: int
    """The size of the statistics file before this start's rows."""
    simulated: list[str]
    versions: dict[str, str]
    finds_events: bool = False
    """If not, a reader looks for spikes in the rows."""
    dtype: str | None = None
    """The least precise format that the model computed in."""
    coverage: str | None = None
    """Which of the model's products were simulated."""


@dataclass
class WeightSketch:
    """Enough of one parameter to know it again, and too little to rebuild it."""

    checksum: int
    """Of a sample of its elements."""
    order: str
    """A 1 for each of those above their median, and a 0 for the others."""
    rms: float


@dataclass
class LogManifest:
    kind: str = "numgap training log"
    format: int = FORMAT
    next_step: int | None = None
    """None unless the last start was closed."""
    starts: list[Start] = field(default_factory=list)
    first_weights: dict[str, WeightSketch] = field(default_factory=dict)
    last_weights: dict[str, WeightSketch] = field(default_factory=dict)
    """These two tell a resumed run from one that starts again."""


@dataclass
class StoredReport:
    superseded: bool
    """Whether the run was since resumed from this step or an earlier one."""
    report: FirstNan

    @property
    def step(self) -> int:
        return self.report.step


@dataclass
class Reports:
    kind: str = "numgap first-NaN reports"
    format: int = FORMAT
    reports: list[StoredReport] = field(default_factory=list)

    @property
    def entries(self) -> list[StoredReport]:
        return self.reports


@dataclass
class StoredEvent:
    superseded: bool
    event: TrainingEvent

    @property
    def step(self) -> int:
        return self.event.step


@dataclass
class Events:
    """The events other than NaN, which have their reports."""

    kind: str = "numgap training events"
    format: int = FORMAT
    entries: list[StoredEvent] = field(default_factory=list)


LogDocument = TypeVar("LogDocument", LogManifest, Reports, Events)


def file_of(folder: Path, name: str, rank: int) -> Path:
    """Returns the path of the file for the group that `rank` leads."""
    return folder / (name.replace(".", f".rank{rank}.") if rank else name)


def files_by_rank(folder: Path, name: str) -> dict[int, Path]:
    pattern = re.compile(name.replace(".", r"(?:\.rank([1-9][0-9]*))?\."))
    matches = ((pattern.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1] or 0), path) for match, path in matches if match))


def read_document(path: Path, kind: type[LogDocument]) -> LogDocument:
    """Returns the stored document, or an empty one if there is no file."""
    empty = kind()
    if not path.exists():
        return empty
    advice = "Move it away, or name another log folder."
    foreign = f"was not written by numgap. {advice}"
    document = strict_json.read(path, {empty.kind: FORMAT}, foreign, advice)
    return strict_json.structure_stored(document, kind, path, advice)


def parse_row(line: bytes) -> Row | None:
    """Returns None if the line is not a row."""
    try:
        fields = json.loads(line.decode())
        step, value, rank = fields["step"], fields["value"], fields.get("rank")
        # A long log repeats a few names millions of times.
        layer, tensor = sys.intern(fields["layer"]), sys.intern(fields["tensor"])
        stat = sys.intern(fields["stat"])
        is_number = type(value) in (float, int) or value in _NON_FINITE
        if is_number and type(step) is int and (rank is None or type(rank) is int):
            return Row(step, layer, tensor, stat, float(value), rank)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    return None


def is_torn(line: bytes) -> bool:
    """Returns whether a file's last line is what a kill, or a power cut with its zeros, leaves of a
    row.
    """
    text = line.rstrip(b"\0")
    if line.endswith(b"\n") or not _LINE_START.startswith(text[: len(_LINE_START)]):
        return False
    try:
        json.loads(line.decode())
    except (ValueError, RecursionError):
        return True
    return False
