"""`numgap.report`: writes a result as one HTML page."""

from __future__ import annotations

import html
import math
import os
from pathlib import Path
from typing import Any

from numgap.api.report_runs import contents_of, joined, label_of, without_source
from numgap.errors import InputError
from numgap.render import model_explorer as explorer
from numgap.render.page.document import page
from numgap.results.comparison import Comparison
from numgap.results.report.contents import Contents
from numgap.results.stored.any_folder import Result, Stored, open_stored
from numgap.results.training.log import TrainingLog
from numgap.storage.atomic_file import check_replaceable, is_replaceable, write_whole
from numgap.storage.output_folder import OutputFolder
from numgap.storage.report_file import MARK, NAME

PathLike = str | os.PathLike[str]


def report(
    run: Result | PathLike,
    other: Result | PathLike | None = None,
    *,
    out: PathLike | None = None,
    source: bool = True,
    model_explorer: PathLike | None = None,
) -> Path:
    """Write one HTML file that needs no server and no network, and return its path.

    Args:
        run: A result, or the folder of a stored run or a training log.
        other: A second comparison or training log, to show beside the first.
        out: The file. By default `report.html`, in the folder if `run` is one and stands alone.
        source: False leaves out source text, folders, the data's names and tensors' values.
        model_explorer: A folder for a comparison's graph and node data, in that tool's formats.

    Raises:
        InputError: A run cannot be read, or a file is in the way that numgap did not write.
    """
    first, second = _opened(run), None if other is None else _opened(other)
    path = (first.folder if second is None else Path()) / NAME
    if out is not None:
        path = Path(out).expanduser()
        # A browser would not open a file without an ending, and other commands' --out is a folder.
        is_folder = path.is_dir() or not (path.suffix or path.exists())
        path = path / NAME if is_folder else path
    check_replaceable(path, MARK)
    if model_explorer is not None:
        if second is not None:
            raise InputError("Model Explorer's files are of one run. Leave the second one out.")
        _export(
            first.result if source else without_source(first.result),
            Path(model_explorer).expanduser(),
        )
    contents = contents_of(first.result, first.time, source=source and first.has_source)
    for each, label in zip(contents.runs, first.labels, strict=False):
        each.label = label
    if second is not None:
        beside = contents_of(second.result, second.time, source=source and second.has_source)
        contents = joined(contents, beside, (_label(run, first), _label(other, second)))
        if isinstance(first.result, TrainingLog) and isinstance(second.result, TrainingLog):
            from numgap.training.logs.diff import diff_logs

            contents.log_diff = diff_logs(first.result, second.result)
    _write(contents, path)
    return path


def add_report(result: Result, folder: Path, *, source: bool) -> None:
    """Writes the report into a command's `--out`, unless a file of that name is the user's."""
    if is_replaceable(folder / NAME, MARK):
        _write(contents_of(result, source=source), folder / NAME)


def report_note(folder: Path) -> str:
    """Returns what a command says after `add_report`."""
    if is_replaceable(folder / NAME, MARK):
        return f"report: {folder / NAME}"
    return (
        f"No report was written, since {folder / NAME} is not numgap's. "
        "numgap report writes one elsewhere, with --out."
    )


def notebook_frame(result: Any) -> str:
    """Returns the report in a frame, which keeps its styles and keys apart from the notebook's."""
    document = html.escape(page(contents_of(result)))
    style = "width:100%;height:720px;border:1px solid #8884;border-radius:8px"
    return (
        f'<iframe title="numgap report" sandbox="allow-scripts" style="{style}" '
        f'srcdoc="{document}"></iframe>'
    )


def _opened(given: Result | PathLike) -> Stored:
    if isinstance(given, str | os.PathLike):
        return open_stored(Path(given).expanduser())
    if not isinstance(given, Result):
        raise InputError(
            f"A value of type {type(given).__name__} has no report. Give what compare, fix, "
            "delegation, inspect or load_log returned, or a folder that --out wrote."
        )
    return Stored(given, Path(), math.inf)


def _label(given: object, stored: Stored) -> str:
    return label_of(stored.result) if given is stored.result else stored.folder.resolve().name


def _write(contents: Contents, path: Path) -> None:
    write_whole(path, MARK, [page(contents).encode()])


def _export(result: Result, folder: Path) -> None:
    result = getattr(result, "comparison", result)
    if not isinstance(result, Comparison) or result._outline is None:
        raise InputError(
            "Model Explorer's files need a comparison on one target, stored with its graph. "
            "Name the folder of one, or run compare with --out again."
        )
    OutputFolder(folder, "report").write('{"format": 1}', explorer.files(result, result._outline))
