"""The largest files and the deepest nesting that numgap takes.

docs/reference/compare.md lists them.
"""

from __future__ import annotations

import json
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numgap.errors import InputError

DEEPEST_INPUTS = 32
DEEPEST_MODULES = 64
LONGEST_ROW = 2**20


class Limit(NamedTuple):
    kind: str
    mebibytes: int
    advice: str


MODEL_FILE = Limit("a model file", 64, "Keep the weights in a file that build() loads.")
YAML = Limit("a recipe or a config", 8, "Check that it is the right file.")
DOCUMENT = Limit("a stored result", 1024, "Check that numgap wrote it.")
TEXTS = Limit("a file of texts", 1024, "Give a part of it.")


def read_within(path: Path, limit: Limit) -> bytes:
    most, status = limit.mebibytes * 2**20, path.stat()
    if status.st_size <= most:
        with path.open("rb") as file:
            # A pipe does not tell its size.
            content = file.read(-1 if stat.S_ISREG(status.st_mode) else most + 1)
        if len(content) <= most:
            return content
    raise InputError(
        f"{path} is larger than {limit.mebibytes:,} MiB, the limit for {limit.kind}. {limit.advice}"
    )


def read_json(path: Path) -> Any:
    return json.loads(read_within(path, DOCUMENT))


def check_nesting(nest: object, name: str, depth: int = 0) -> None:
    if depth > DEEPEST_INPUTS:
        raise InputError(f"{name} is nested more than {DEEPEST_INPUTS} deep. Flatten it.")
    if isinstance(nest, Mapping | tuple | list):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            check_nesting(item, name, depth + 1)
