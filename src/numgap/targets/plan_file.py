"""Stores a dataclass, such as a plan of probes, in a build's folder."""

import json
from pathlib import Path
from typing import TypeVar

from numgap.results import strict_json

T = TypeVar("T")


def load_plan(folder: Path, kind: type[T]) -> T:
    return strict_json.structure(json.loads(_path(folder, kind).read_bytes()), kind)


def store_plan(folder: Path, plan: object) -> None:
    # The old file may be linked to the cache's, so it is replaced and not rewritten.
    _path(folder, type(plan)).unlink(missing_ok=True)
    _path(folder, type(plan)).write_text(strict_json.dumps(plan), encoding="utf-8")


def _path(folder: Path, kind: type) -> Path:
    return folder / f"{kind.__name__}.json"
