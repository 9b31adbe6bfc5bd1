"""Numbers the source lines that a page names, and holds their files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from numgap.render.text import file_name, place, short_place
from numgap.results.outline import SourceFile
from numgap.results.provenance import SourceLine

# Of a larger file, only the surroundings of the named lines are kept.
_LARGEST_WHOLE_FILE, _CONTEXT, _LONGEST_LINE = 150_000, 15, 1000


class Lines:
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
        """The line that a screen means by this text."""
        return self._named.get(text)

    def data(self, sources: Mapping[str, SourceFile]) -> dict[str, Any]:
        used: dict[str, list[int]] = defaultdict(list)
        for line in self._numbers:
            used[line.file].append(line.line)
        indices = {file: index for index, file in enumerate(used)}
        return {
            "lines": [[indices[line.file], line.line] for line in self._numbers],
            "files": [_file(file, sources.get(file), numbers) for file, numbers in used.items()],
        }


def _file(path: str, source: SourceFile | None, used: list[int]) -> dict[str, Any]:
    text: list[str | None] | None = None
    if source is not None:
        is_whole = sum(map(len, source.lines)) <= _LARGEST_WHOLE_FILE
        near = {n for number in used for n in range(number - _CONTEXT, number + _CONTEXT + 1)}
        text = [
            line[:_LONGEST_LINE] if is_whole or number in near else None
            for number, line in enumerate(source.lines, start=1)
        ]
    may_differ = source is not None and source.may_differ
    return {"path": path, "name": file_name(path), "text": text, "mayDiffer": may_differ}
