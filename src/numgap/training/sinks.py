"""The sinks: where a step's rows go besides the log's own file."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from numgap.errors import InputError, require
from numgap.results.training.rows import Row

_NAMES = ("tensorboard", "text")
_HISTOGRAM_BIN = re.compile(r"(.*exponent_histogram)\[(-?[0-9]{1,4})\]")
_GAP = " \t\t\t\t "


class Sink(NamedTuple):
    write: Callable[[Sequence[Row]], object]
    """Takes one step's rows."""
    close: Callable[[], object] = lambda: None


def check_sinks(choices: Sequence[object], folder: Path | None) -> None:
    """Every rank refuses the same choices, and does so before anything is opened."""
    for choice in choices:
        _check(choice, folder)


def open_sinks(
    choices: Sequence[object], folder: Path | None, rank: int, is_leader: bool
) -> list[Sink]:
    check_sinks(choices, folder)
    names = {choice for choice in choices if isinstance(choice, str)}
    sinks = [_of_object(choice, rank) for choice in choices if not isinstance(choice, str)]
    if folder is not None:
        folder = folder.expanduser().absolute()
        if "tensorboard" in names and is_leader:
            # TensorBoard shows each folder as a run, and wants one writer for each.
            events = _EventFiles(folder / "tensorboard" / (f"rank{rank}" if rank else ""))
            sinks.append(Sink(events.write, events.close))
        if "text" in names:
            sinks.append(_statistics_file(folder, rank))
    return sinks


def _check(choice: object, folder: Path | None) -> None:
    if isinstance(choice, str) and choice in _NAMES:
        if folder is None:
            raise InputError(f"The sink {choice!r} writes files. Give it a folder with log_dir=.")
        if choice == "tensorboard":
            require("tensorboard", extra="tensorboard", purpose="The sink 'tensorboard'")
    elif isinstance(choice, type):
        raise InputError(f"The sink {choice.__name__} is a class. Give an instance of it.")
    elif not (callable(choice) or hasattr(choice, "add_scalar") or hasattr(choice, "log_scalar")):
        close = difflib.get_close_matches(str(choice).lower(), _NAMES, n=1)
        raise InputError(
            f"There is no sink {choice!r}. {f'Did you mean {close[0]!r}? ' if close else ''}"
            "A sink is 'tensorboard', 'text', a function of a list of rows, or an object with "
            "add_scalar or log_scalar."
        )


def _of_object(choice: Any, rank: int) -> Sink:
    if hasattr(choice, "add_scalar"):
        return Sink(
            lambda rows: _add_summaries(choice, _own(rows, rank), tags_ranks=False),
            getattr(choice, "flush", lambda: None),
        )

    def log_each(rows: Sequence[Row]) -> None:
        for row in _own(rows, rank):
            choice.log_scalar(row.metric, row.value, row.step)

    return Sink(
        log_each if hasattr(choice, "log_scalar") else lambda rows: rows and choice([*rows])
    )


class _EventFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        with _writing(self._folder):
            if self._writer is None:
                from torch.utils.tensorboard import SummaryWriter

                # Hides what an earlier start logged from this step on.
                self._writer = SummaryWriter(str(self._folder), purge_step=rows[0].step)
            _add_summaries(self._writer, rows, tags_ranks=True)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            with _writing(self._folder):
                self._writer.close()


def _statistics_file(folder: Path, rank: int) -> Sink:
    """Returns a sink that writes Transformer Engine's text file, line for line."""
    path = folder / "nvdlfw_inspect_statistics_logs" / f"nvdlfw_inspect_globalrank-{rank}.log"
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            # A kill may have cut the last line short.
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")

    def write(rows: Sequence[Row]) -> None:
        now = datetime.now().isoformat(" ", "milliseconds").replace(".", ",")
        lines = "".join(
            f"{now} - INFO - {_printable(row.metric)}{_GAP}iteration={row.step:06d}{_GAP}"
            f"value={row.value:.4f}\n"
            for row in _own(rows, rank)
        )
        if lines:
            with _writing(path), path.open("ab") as file:
                file.write(lines.encode())

    return Sink(write)


def _own(rows: Sequence[Row], rank: int) -> list[Row]:
    return [row for row in rows if row.rank in (None, rank)]


def _printable(name: str) -> str:
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def _add_summaries(writer: Any, rows: Sequence[Row], tags_ranks: bool) -> None:
    takes_histograms = hasattr(writer, "add_histogram_raw")
    histograms: dict[tuple[str, int], dict[int, float]] = {}
    for row in rows:
        suffix = f"/rank{row.rank}" if tags_ranks and row.rank is not None else ""
        metric = _printable(row.metric)
        if takes_histograms and metric.endswith("]") and (bin_ := _HISTOGRAM_BIN.fullmatch(metric)):
            histograms.setdefault((bin_[1] + suffix, row.step), {})[int(bin_[2])] = row.value
        else:
            writer.add_scalar(metric + suffix, row.value, row.step)
    for (tag, step), counts in histograms.items():
        # Each bucket is centred on its exponent.
        exponents = range(min(counts), max(counts) + 1)
        writer.add_histogram_raw(
            tag,
            min=exponents[0] - 0.5,
            max=exponents[-1] + 0.5,
            num=sum(counts.values()),
            sum=sum(exponent * count for exponent, count in counts.items()),
            sum_squares=sum(exponent**2 * count for exponent, count in counts.items()),
            bucket_limits=[exponent + 0.5 for exponent in exponents],
            bucket_counts=[counts.get(exponent, 0.0) for exponent in exponents],
            global_step=step,
        )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space, or name another log folder."
        ) from error
