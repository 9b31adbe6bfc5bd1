"""Appends to a training log."""

from __future__ import annotations

import codecs
import contextlib
import functools
import itertools
import json
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import Any

from numgap.errors import InputError
from numgap.results import strict_json
from numgap.results.training.log_folder import (
    EARLIER_RUNS,
    EVENTS,
    KEPT_STEPS,
    MANIFEST,
    REPORTS,
    STATS,
    Events,
    LogManifest,
    Reports,
    Start,
    StoredEvent,
    StoredReport,
    WeightSketch,
    file_of,
    files_by_rank,
    is_torn,
    parse_row,
    read_document,
)
from numgap.results.training.rows import FirstNan, Row, TrainingEvent
from numgap.storage.atomic_file import write_whole
from numgap.storage.full_disk import is_full

_LOCK = "watch.lock"
_EDGE_BYTES = 1 << 20
_ELSEWHERE = "Name another log folder."


class LogWriter:
    """Holds one reduction group's files from its creation until `close`."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self._folder, self._rank = folder.expanduser().absolute(), rank
        self._paths = [file_of(self._folder, n, rank) for n in (STATS, MANIFEST, REPORTS, EVENTS)]
        self._stats, self._manifest_path, self._reports_path, self._events_path = self._paths
        self._file: FileIO | None = None
        with self._writing():
            # First to refuse a stranger's folder untouched, then to see it at rest.
            self._survey()
            self._folder.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                self._take_lock(stack)
                self._manifest, self.next_step = self._survey()
                self._lock = stack.pop_all()

    @property
    def has_run(self) -> bool:
        """Whether the log holds anything."""
        return self.next_step > 0 or self._reports_path.exists()

    @property
    def weights(self) -> tuple[dict[str, WeightSketch], dict[str, WeightSketch]]:
        """Those that the logged run began with, and its latest."""
        return self._manifest.first_weights, self._manifest.last_weights

    def set_aside(self) -> Path:
        """Moves the logged run to a folder of its own, and returns that. Call it before `begin`."""
        places = (self._folder / EARLIER_RUNS / str(number) for number in itertools.count(1))
        place = next(p for p in places if not any((p / f.name).exists() for f in self._paths))
        shared = [self._folder / name for name in ("tensorboard", KEPT_STEPS) if not self._rank]
        with self._writing():
            place.mkdir(parents=True, exist_ok=True)
            for path in filter(Path.exists, [*self._paths, *shared]):
                path.rename(place / path.name)
        self._manifest, self.next_step = LogManifest(), 0
        return place

    def begin(
        self, step: int, simulated: list[str], versions: dict[str, str], finds_events: bool = False
    ) -> None:
        """Start the run at `step`. What the log holds from that step on is superseded."""
        with self._writing():
            if self._file is None:
                self._file = self._stats.open("ab", buffering=0)
                self._mend_last_line(self._file)
            size = self._file.seek(0, os.SEEK_END)
            self._supersede(step)
        for start in self._manifest.starts:
            start.offset = min(start.offset, size)
        start = Start(step, size, list(simulated), dict(versions), finds_events)
        self._manifest.starts.append(start)
        self._manifest.next_step = None
        self._store(self._manifest_path, self._manifest)

    def describe(self, dtype: str | None, coverage: str | None) -> None:
        """Records what shows only once the model has run."""
        start = self._manifest.starts[-1]
        if (start.dtype, start.coverage) != (dtype, coverage):
            start.dtype, start.coverage = dtype, coverage
            self._store(self._manifest_path, self._manifest)

    def note_weights(self, weights: dict[str, WeightSketch]) -> None:
        manifest = self._manifest
        if weights and weights != manifest.last_weights:
            # A log that began without them has no first weights to be known by.
            if not manifest.last_weights and len(manifest.starts) == 1:
                manifest.first_weights = weights
            manifest.last_weights = weights
            self._store(self._manifest_path, manifest)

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

    def write_event(self, event: TrainingEvent) -> None:
        stored = read_document(self._events_path, Events)
        stored.entries.append(StoredEvent(False, event))
        self._store(self._events_path, stored)

    def close(self, next_step: int) -> None:
        file, self._file = self._file, None
        with self._writing(), self._lock:
            if file is not None:
                file.close()
                self._manifest.next_step = self.next_step = next_step
                self._store(self._manifest_path, self._manifest)

    def abandon(self) -> None:
        """Lets go of the files, and leaves the log as a killed run would."""
        file, self._file = self._file, None
        with contextlib.suppress(OSError), self._lock:
            if file is not None:
                file.close()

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
        read_document(self._events_path, Events)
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

    def _supersede(self, step: int) -> None:
        kinds: dict[str, Any] = {REPORTS: Reports, EVENTS: Events}
        for name, kind in kinds.items():
            for rank, path in files_by_rank(self._folder, name).items():
                # Rank 0 also answers for groups that an earlier start had and this one lacks.
                stored = read_document(path, kind) if self._rank in (0, rank) else kind()
                stale = [e for e in stored.entries if e.step >= step and not e.superseded]
                for entry in stale:
                    entry.superseded = True
                if stale:
                    self._store(path, stored)

    def _store(self, path: Path, document: LogManifest | Reports | Events) -> None:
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
