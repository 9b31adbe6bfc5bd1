"""The source lines that a page names, and their files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numgap.render.text import file_name, place, short_place
from numgap.results.report.graph_summary import SourceFile
from numgap.results.source.provenance import SourceLine

_LONGEST_LINE = 1000


class Lines:
    """Numbers the source lines that a page names, and holds their files."""

    def __init__(self, lines: Iterable[SourceLine]) -> None:
        self._numbers = {line: number for number, line in enumerate(dict.fromkeys(lines))}
        self._named: dict[str, int | None] = {}
        for line, number in self._numbers.items():
            for name in {f"{line.file}:{line.line}", place(line), short_place(line)}:
                # Two files of one name leave it in doubt.
                self._named[name] = None if name in self._named else number

    def __getitem__(self, line: SourceLine) -> int:
        return self._numbers[line]

    def named(self, text: str) -> int | None:
        """Returns the line that a screen means by this text."""
        return self._named.get(text)

    def data(
        self, sources: Mapping[str, SourceFile], shortened: Callable[[str], str]
    ) -> dict[str, Any]:
        files = dict.fromkeys(line.file for line in self._numbers)
        indices = {file: index for index, file in enumerate(files)}
        return {
            "lines": [[indices[line.file], line.line] for line in self._numbers],
            "files": [_file(shortened(file), sources.get(file)) for file in files],
        }


def _file(path: str, source: SourceFile | None) -> dict[str, Any]:
    text = source and [line and line[:_LONGEST_LINE] for line in source.lines]
    may_differ = source is not None and source.may_differ
    return {"path": path, "name": file_name(path), "text": text, "mayDiffer": may_differ}
