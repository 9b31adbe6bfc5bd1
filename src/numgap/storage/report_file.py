"""The report's file in a command's folder."""

from __future__ import annotations

from pathlib import Path

from numgap.storage.atomic_file import is_replaceable

NAME = "report.html"
MARK = b'<meta name="generator" content="numgap'


def remove_report(folder: Path) -> None:
    """Removes the report before its result is replaced. A user's file of that name stays."""
    path = (folder / NAME).resolve()
    if path.is_file() and path.stat().st_size and is_replaceable(path, MARK):
        path.unlink(missing_ok=True)
