"""Takes the names of the user's folders out of a page that is made for sharing."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from numgap.render.text import file_name, place
from numgap.results.report_contents import Contents
from numgap.results.report_lines import lines_in


def folder_remover(contents: Contents) -> Callable[[Any], Any]:
    """Paths also stand inside sentences, so every text is searched for them."""
    paths = {path for path in _paths(contents) if path != file_name(path)}
    # Any other absolute path, such as one in a runtime's message.
    choices = [
        *map(re.escape, sorted(paths, key=len, reverse=True)),
        r"(?<![\w.])(?:/[\w.@+-]+){2,}",
    ]
    pattern = re.compile("|".join(choices))

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        if isinstance(value, str) and ("/" in value or "\\" in value):
            return pattern.sub(lambda found: file_name(found[0]), value)
        return value

    return cleaned


def shared_command(command: str) -> str:
    """The model is named as it was typed and quoted, which no search for its path would find."""
    if not command.startswith("numgap "):
        return command
    return shlex.join(map(file_name, shlex.split(command)))


def _paths(contents: Contents) -> Iterator[str]:
    for run in contents.runs:
        for line in {line.file: line for line in lines_in(run)}.values():
            yield from (line.file, place(line).rpartition(":")[0])
        yield from (r.model for r in (run.comparison, run.delegation, run.repair) if r)
        if run.comparison and run.comparison.baseline:
            yield run.comparison.baseline.folder
        if run.profile:
            yield from filter(None, (run.profile.etdump, run.profile.baseline))
        if run.log_diff:
            yield from (run.log_diff.first.path, run.log_diff.second.path)
        if run.log:
            yield from (run.log.path, *run.log.other_groups)
