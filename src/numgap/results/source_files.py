"""Reads the user's source files, for a report to show lines in their context."""

from __future__ import annotations

import linecache
import math
from collections.abc import Iterable
from pathlib import Path

from numgap.results.outline import SourceFile
from numgap.results.provenance import SourceLine


def read_sources(lines: Iterable[SourceLine], since: float = math.inf) -> dict[str, SourceFile]:
    """`since` is the time at which the lines were recorded. Files that are gone are left out."""
    sources = {}
    for file in dict.fromkeys(line.file for line in lines):
        # A stored run could name any file, and a report is passed on. Notebook cells have no path.
        if not (file.endswith(".py") or (file.startswith("<") and file.endswith(">"))):
            continue
        try:
            linecache.checkcache(file)
            text = linecache.getlines(file)
        except ValueError:
            continue
        if text:
            is_newer = modified_at(Path(file), otherwise=-math.inf) > since
            sources[file] = SourceFile([line.rstrip("\r\n") for line in text], is_newer)
    return sources


def modified_at(path: Path, otherwise: float = math.inf) -> float:
    try:
        return path.stat().st_mtime
    except (OSError, ValueError):
        return otherwise
