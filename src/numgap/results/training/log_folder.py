"""The files of a training log, and the writer that appends to them.

Rows are only ever appended. The manifest says at which byte each start of the run began, which
lets a reader drop the steps that a resumed run went over again.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import json
import math
import os
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import TypeVar

from numgap.errors import InputError
from numgap.results import strict_json
from numgap.results.training.rows import FirstNan, Row
from numgap.storage.atomic_file import write_whole
from numgap.storage.full_disk import is_full

FORMAT = 1
STATS, MANIFEST, REPORTS = "stats.jsonl", "watch.json", "first_nan.json"

_LOCK = "watch.lock"
_LINE_START = b'{"step": '
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_EDGE_BYTES = 1 << 20
_ELSEWHERE = "Name another log folder."


@dataclass
class Start:
    step: int
    offset: int
    """The size of the statistics file before this start's rows."""
    simulated: list[str]
    versions: dict[str, str]


@dataclass
class LogManifest:
    kind: str = "numgap training log"
    format: int = FORMAT
    next_step: int | None = None
    """None unless the last start was closed."""
    starts: list[Start] = field(default_factory=list)


@dataclass
class StoredReport:
    superseded: bool
    """Whether the run was since resumed from this step or an earlier one."""
    report: FirstNan


@dataclass
class Reports:
    kind: str = "numgap first-NaN reports"
    format: int = FORMAT
    reports: list[StoredReport] = field(default_factory=list)


LogDocument = TypeVar("LogDocument", LogManifest, Reports)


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


class LogWriter:
    """Holds one reduction group's files from its creation until `close`."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self._folder, self._rank = folder.expanduser().absolute(), rank
        self._stats, self._manifest_path, self._reports_path = (
            file_of(self._folder, name, rank) for name in (STATS, MANIFEST, REPORTS)
        )
        self._file: FileIO | None = None
        with self._writing():
            # First to refuse a stranger's folder untouched, then to see it at rest.
            self._survey()
            self._folder.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                self._take_lock(stack)
                self._manifest, self.next_step = self._survey()
                self._lock = stack.pop_all()

    def begin(self, step: int, simulated: list[str], versions: dict[str, str]) -> None:
        """Start the run at `step`. What the log holds from that step on is superseded."""
        with self._writing():
            if self._file is None:
                self._file = self._stats.open("ab", buffering=0)
                self._mend_last_line(self._file)
            size = self._file.seek(0, os.SEEK_END)
            self._supersede_reports(step)
        for start in self._manifest.starts:
            start.offset = min(start.offset, size)
        self._manifest.starts.append(Start(step, size, list(simulated), dict(versions)))
        self._manifest.next_step = None
        self._store(self._manifest_path, self._manifest)

    def write(self, rows: Sequence[Row]) -> None:
        """Appends the rows.

        Once this returns, the rows outlive the process. If it fails, none of them stays.
        """
        if self._file is None:
            raise RuntimeError("Rows are written between begin() and close().")
        pending = memoryview("".join(map(_line, rows)).encode())
        with self._writing():
            size = self._file.seek(0, os.SEEK_END)
            try:
                while pending:
                    pending = pending[self._file.write(pending) :]
            except BaseException:
                with contextlib.suppress(OSError):
                    self._file.truncate(size)
                raise

    def write_first_nan(self, report: FirstNan) -> None:
        stored = read_document(self._reports_path, Reports)
        stored.reports.append(StoredReport(False, report))
        self._store(self._reports_path, stored)

    def close(self, next_step: int) -> None:
        file, self._file = self._file, None
        with self._writing(), self._lock:
            if file is not None:
                file.close()
                self._manifest.next_step = self.next_step = next_step
                self._store(self._manifest_path, self._manifest)

    def _take_lock(self, stack: contextlib.ExitStack) -> None:
        """The lock lasts until the stack is closed or the process ends. No forked child has it."""
        from filelock import FileLock, Timeout

        path = file_of(self._folder, _LOCK, self._rank)
        key = os.getpid(), path.resolve()
        if _writers.setdefault(key, self) is not self:
            raise InputError(
                f"A watcher in this process still writes to {path.parent}. Close it, or name "
                "another log folder."
            )
        stack.callback(_writers.pop, key, None)
        # Any other error is that of a file system without locks.
        with contextlib.suppress(OSError):
            try:
                lock = FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
                stack.enter_context(lock)
            except Timeout:
                raise InputError(
                    f"Another process is writing its log to {path.parent}. Wait for it to end, or "
                    "name another log folder."
                ) from None

    def _survey(self) -> tuple[LogManifest, int]:
        manifest = read_document(self._manifest_path, LogManifest)
        read_document(self._reports_path, Reports)
        if not self._stats.exists():
            return LogManifest(), 0
        last, size = _last_row(self._stats)
        if manifest.next_step is not None:
            return manifest, manifest.next_step
        start = manifest.starts[-1] if manifest.starts else Start(0, 0, [], {})
        if last is None or size == start.offset:
            return manifest, start.step
        return manifest, max(start.step, last.step + 1)

    def _mend_last_line(self, file: FileIO) -> None:
        _, size = _last_row(self._stats)
        file.truncate(size)
        with self._stats.open("rb") as reader:
            reader.seek(max(size - 1, 0))
            if reader.read(1) not in (b"", b"\n"):
                file.write(b"\n")

    def _supersede_reports(self, step: int) -> None:
        # Rank 0 also answers for groups that an earlier start had and this one lacks.
        for rank, path in files_by_rank(self._folder, REPORTS).items():
            if self._rank in (0, rank):
                stored = read_document(path, Reports)
                stale = [e for e in stored.reports if e.report.step >= step and not e.superseded]
                for entry in stale:
                    entry.superseded = True
                if stale:
                    self._store(path, stored)

    def _store(self, path: Path, document: LogManifest | Reports) -> None:
        with self._writing():
            try:
                write_whole(path, document.kind.encode(), [strict_json.dumps(document).encode()])
            except InputError as error:
                # Its advice is for a file that the user named.
                raise error.__cause__ or error from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = (
                "Free some space, or name another log folder." if is_full(error) else _ELSEWHERE
            )
            raise InputError(
                f"Cannot write the log in {self._folder}: {error.strerror}. {advice}"
            ) from error


def _line(row: Row) -> str:
    value = float(row.value)
    number = repr(value) if math.isfinite(value) else f'"{json.dumps(value)}"'
    rank = "" if row.rank is None else f', "rank": {row.rank:d}'
    names = _names(row.layer, row.tensor, row.stat)
    return f'{{"step": {row.step:d}, {names}, "value": {number}{rank}}}\n'


@functools.lru_cache(maxsize=1 << 17)
def _names(layer: str, tensor: str, stat: str) -> str:
    return json.dumps({"layer": layer, "tensor": tensor, "stat": stat})[1:-1]


def _last_row(path: Path) -> tuple[Row | None, int]:
    """Returns the last row, and the file's size less any torn line.

    Only the two ends are read, and they must be rows.
    """
    with path.open("rb") as file:
        first = file.readline(_EDGE_BYTES).removeprefix(codecs.BOM_UTF8)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _EDGE_BYTES, 0))
        lines = file.read().removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
    if lines and is_torn(lines[-1]):
        size -= len(lines.pop())
    last = next((line for line in reversed(lines) if line.strip()), None)
    if last is None and size < _EDGE_BYTES:
        return None, size
    if parse_row(first) is None:
        raise InputError(f"{path} exists and numgap did not write it. {_ELSEWHERE}")
    if (row := parse_row(last or b"")) is None:
        raise InputError(f"The last line of {path} is damaged. Delete it, or name another folder.")
    return row, size


# These also guard a file system without locks against a second watcher in this process.
_writers: weakref.WeakValueDictionary[tuple[int, Path], LogWriter] = weakref.WeakValueDictionary()
