"""Finds the names of the data's files in a result, so that `--no-source` can withhold them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from numgap.loading.choices import Workload
from numgap.results import strict_json


def data_names_in(parts: object, workload: Workload) -> list[str]:
    """Those that the texts in `parts` mention."""
    given = [p for p in (workload.data, workload.calibration) if isinstance(p, str | os.PathLike)]
    text = strict_json.dumps(parts, indent=None) if given else ""
    names = dict.fromkeys(name for path in given for name in _names(os.fspath(path)))
    return [name for name in names if strict_json.dumps(name)[1:-1] in text]


def _names(given: str) -> Iterator[str]:
    path = Path(given).expanduser()
    # A folder may be called "data" or "images", which are also words of numgap's sentences.
    common = re.compile(r"data|samples?|images|texts|sounds|tensors|inputs?|calibration|\.*")
    yield from (n for n in (given, str(path.absolute()), path.name) if not common.fullmatch(n))
    for folder, _, files in os.walk(path):
        for file in filter(lambda name: "." in name, files):
            yield from ((Path(folder) / file).relative_to(path).as_posix(), file)
