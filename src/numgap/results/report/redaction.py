"""Shortens the paths in results, and takes out what `--no-source` withholds."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from numgap.results.comparison import Comparison
from numgap.results.profile import Profile
from numgap.results.report.contents import ReportRun, lines_in
from numgap.results.report.graph_summary import GraphSummary
from numgap.results.side_by_side import Failure
from numgap.results.workload import WorstSample

T = TypeVar("T")

_ABSOLUTE = r"(?<![\w.:/])(?:/[\w.@+-]+){2,}"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_NAMED_SAMPLE = re.compile(r"(?<=[Ss]ample )(\d+) \((?:[^()]|\([^()]*\))*\)")
_DATA_OPTIONS = ("--data", "--calibration")
_DATA_ARGUMENT = re.compile(r"""\b(data|calibration)=('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""")
_DATA, _WITHHELD = "DATA", "Its message was left out with --no-source."


class Redaction:
    """Paths also stand inside sentences, so every text is searched for them."""

    def __init__(self, runs: Iterable[ReportRun], *, source: bool, data_names: Iterable[str] = ()):
        runs = list(runs)
        self.has_source = source
        outlines = [run.comparison._outline or GraphSummary() for run in runs if run.comparison]
        names = [*data_names, *(name for outline in outlines for name in outline.data_names)]
        self._data_names = _any_of(() if source else names, r"(?<![\w.])(?:{})(?!\w)")
        self._known = {path for run in runs for path in _paths(run) if path != self.path(path)}
        self._paths = _any_of(self._known, r"(?<![\w./\\])(?:{})|" + _ABSOLUTE)

    def path(self, path: str) -> str:
        """Returns a path relative to the working folder or to a library's.

        Any other, and any path without source, becomes a file name.
        """
        name = PureWindowsPath(path).name or path
        if not self.has_source:
            return name
        if installed := _INSTALLED.match(path):
            return path[installed.end() :]
        shown = _from_here(path)
        return name if PureWindowsPath(shown).root or shown.startswith("..") else shown

    def text(self, text: str) -> str:
        # Only sentences name the data. A single word may be a module's name, or a field's value.
        if not self.has_source and " " in text:
            text = self._data_names.sub(_DATA, _NAMED_SAMPLE.sub(r"\1", text))
        return self._paths.sub(self._shortened, text) if "/" in text or "\\" in text else text

    def command(self, command: str) -> str:
        """Redacts a command word by word, since no search would find its paths as they were
        quoted.
        """
        if not command.startswith("numgap "):
            hidden = _DATA_ARGUMENT.sub(rf"\1='{_DATA}'", command)
            return self.text(command if self.has_source else hidden)
        words = shlex.split(command)
        return shlex.join(
            _DATA if option in _DATA_OPTIONS and not self.has_source else self.path(word)
            for option, word in zip(["", *words], words, strict=False)
        )

    def of(self, value: T) -> T:
        """Returns a copy of a result, or of any part of one, in which every text is redacted."""
        return self._copy(value)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._copy, value))
        if isinstance(value, dict):
            return {key: self._copy(each) for key, each in value.items()}
        if isinstance(value, type) or not dataclasses.is_dataclass(value):
            return value
        made, special = copy.copy(value), self._special_fields(value)
        for name in (field.name for field in dataclasses.fields(value)):
            own = special[name] if name in special else self._copy(getattr(value, name, None))
            object.__setattr__(made, name, own)
        return made

    def _special_fields(self, value: object) -> dict[str, Any]:
        """Returns the fields that need more than a search of their texts."""
        if isinstance(value, Profile):
            spans = value._spans
            return {"_spans": lambda: (s._replace(details=self.of(s.details)) for s in spans())}
        if self.has_source:
            return {}
        if isinstance(value, Comparison):
            return {"_tensors": {}}
        if isinstance(value, GraphSummary):
            commands = list(map(self.command, value.next_commands))
            return {"sources": {}, "data_names": [], "has_source": False, "next_commands": commands}
        if isinstance(value, WorstSample):
            return {"name": f"sample {value.sample}"}
        # Other libraries' messages quote code, and paths that are cut off anywhere.
        return {"message": _WITHHELD} if isinstance(value, Failure) else {}

    def _shortened(self, found: re.Match[str]) -> str:
        path = found[0]
        # A runtime's name for a tensor may look like a path.
        is_path = path in self._known or Path("/", path.split("/")[1][:255]).is_dir()
        return self.path(path) if is_path or not self.has_source else path


def _any_of(texts: Iterable[str], pattern: str) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True)))
    return re.compile(pattern.replace("{}", choices or "(?!)"))


def _from_here(path: str) -> str:
    """Returns the path relative to the working folder, if it is below that.

    From above the home folder, a relative path would tell as much as the whole.
    """
    # Unlike Path.home(), it does not fail for a user without one.
    here, home = Path.cwd(), Path(os.path.expanduser("~"))  # noqa: PTH111
    is_below = Path(path).is_relative_to(here) and here not in home.parents
    return str(Path(path).relative_to(here)) if is_below else path


def _paths(run: ReportRun) -> Iterator[str]:
    here = Path.cwd()
    for file in {line.file for line in lines_in(run)}:
        yield file
        # As a screen shows it.
        yield from [str(Path(file).relative_to(here))] if Path(file).is_relative_to(here) else []
    yield from (result.model for result in (run.comparison, run.delegation, run.repair) if result)
    yield from filter(None, [run.comparison and run.comparison.against])
    if run.comparison and (baseline := run.comparison.baseline):
        yield from filter(None, (baseline.folder, baseline.stored_in))
        yield from (line.file for site in baseline.removed for line in site.lines)
    if run.profile:
        yield from filter(None, (run.profile.etdump, run.profile.baseline))
    if run.log_diff:
        yield from (run.log_diff.first.path, run.log_diff.second.path)
    if run.log:
        yield from (run.log.path, *run.log.other_groups)
