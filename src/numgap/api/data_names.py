"""Finds the names of the data's files in a result, so that `--no-source` can withhold them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from numgap.loading.choices import Workload
from numgap.results import strict_json

# Names of folders that tell nothing, and that are also words or numbers in numgap's sentences.
_COMMON = re.compile(r"data|samples?|images|texts|sounds|tensors|inputs?|calibration|[.\d]*|\w")


def data_names_in(parts: object, workload: Workload) -> list[str]:
    """Those that the texts in `parts` mention."""
    given = [p for p in (workload.data, workload.calibration) if isinstance(p, str | os.PathLike)]
    text = strict_json.dumps(parts, indent=None) if given else ""
    names = dict.fromkeys(name for path in given for name in _names(os.fspath(path)))
    return [name for name in names if strict_json.dumps(name)[1:-1] in text]


def _names(given: str) -> Iterator[str]:
    from numgap.loading.data.folders import files_in

    path = Path(given).expanduser()
    yield from (n for n in (given, str(path.absolute()), path.name) if not _COMMON.fullmatch(n))
    for file in files_in(path) if path.is_dir() else ():
        yield from (file.relative_to(path).as_posix(), file.name) if file.suffix else ()
