"""Finds the schemas that ship in the ExecuTorch wheel, without importing it.

Using the installed release's own schemas lets one reader serve every supported release.
"""

import functools
import importlib.util
from pathlib import Path

from numgap.formats.flatbuffers.schema import FormatError, Schema, read_schema


def program_schema() -> Schema:
    return installed_schema("exir/_serialize/program.fbs")


def xnnpack_schema() -> Schema:
    return installed_schema("backends/xnnpack/serialization/schema.fbs")


@functools.cache
def installed_schema(relative_path: str) -> Schema:
    spec = importlib.util.find_spec("executorch")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, relative_path)).is_file():
            return read_schema(path)
    raise FormatError(f"the installed ExecuTorch has no {relative_path}")
