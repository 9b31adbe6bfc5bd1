"""Reads the functions that ran from the user's files, for a report to show lines in their context.

The rest of a file is never kept: it may hold a token or a password.
"""

from __future__ import annotations

import ast
import linecache
import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from numgap.results.report.graph_summary import SourceFile
from numgap.results.source.provenance import SourceLine

_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def read_sources(
    lines: Iterable[SourceLine],
    since: float = math.inf,
    stored: Mapping[str, SourceFile] | None = None,
) -> dict[str, SourceFile]:
    """`since` is the time at which the lines were recorded. Files that are gone are left out.

    A file that is among the `stored` is not read again.
    """
    numbers: dict[str, set[int]] = defaultdict(set)
    for line in lines:
        numbers[line.file].add(line.line)
    found = {file: (stored or {}).get(file) or _read(file, since) for file in numbers}
    return {file: _excerpt(source, numbers[file]) for file, source in found.items() if source}


def modified_at(path: Path, otherwise: float = math.inf) -> float:
    try:
        return path.stat().st_mtime
    except (OSError, ValueError):
        return otherwise


def _read(file: str, since: float) -> SourceFile | None:
    # A stored run could name any file, and a report is passed on. Notebook cells have no path.
    if not (file.endswith(".py") or (file.startswith("<") and file.endswith(">"))):
        return None
    try:
        linecache.checkcache(file)
        text = linecache.getlines(file)
    except ValueError:
        return None
    is_newer = modified_at(Path(file), otherwise=-math.inf) > since
    return SourceFile([line.rstrip("\r\n") for line in text], is_newer) if text else None


def _excerpt(source: SourceFile, ran: Collection[int]) -> SourceFile:
    if None in source.lines:
        return source
    # After an edit, a line outside every function may be any line.
    kept = set() if source.may_differ else set(ran)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("\n".join(line or "" for line in source.lines))
        kept |= set(_lines_to_keep(tree, ran))
    except (SyntaxError, ValueError, RecursionError):
        pass
    lines = [line if n in kept else None for n, line in enumerate(source.lines, start=1)]
    return SourceFile(lines[: max(kept, default=0)], source.may_differ)


def _lines_to_keep(scope: ast.AST, ran: Collection[int]) -> Iterator[int]:
    """Yields a function's own lines, if one of them ran, and the first line of the classes around
    it.
    """
    inner = list(_definitions(scope))
    for node in inner:
        if any(number in _span(node) for number in ran):
            yield from [node.lineno] if isinstance(node, ast.ClassDef) else []
            yield from _lines_to_keep(node, ran)
    if isinstance(scope, _FunctionNode):
        spans = {node: set(_span(node)) for node in inner}
        own = set(_span(scope)).difference(*spans.values())
        if not own.isdisjoint(ran):
            yield from own.union(*(spans[node] for node in inner if isinstance(node, ast.Lambda)))


def _definitions(scope: ast.AST) -> Iterator[_FunctionNode | ast.ClassDef]:
    """Yields the functions and classes directly in `scope`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _FunctionNode | ast.ClassDef):
            yield node
        else:
            yield from _definitions(node)


def _span(node: _FunctionNode | ast.ClassDef) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
